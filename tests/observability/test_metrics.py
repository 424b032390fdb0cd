import json
import re
import shutil
import subprocess
import time
import urllib.parse
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from inferstream.config.loading import load_config
from inferstream.local.cache import cached
from inferstream.local.process import Process, free_port
from tests.harness import load_model, wait_for
from tests.observability.kit import DOUBLE, measure, request, status

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def test_requests_are_counted_by_model_outcome_and_code(used):
    worker = used.worker
    assert measure(worker, "requests_total", model="double", outcome="ok") == 40
    assert measure(worker, "requests_total", model="double", outcome="error") == 3
    assert measure(worker, "errors_total", model="double", code="invalid_input") == 3
    assert measure(worker, "errors_total", model="", code="unknown_model") == 300
    assert measure(worker, "requests_total") == 346
    assert measure(worker, "batch_size_sum", model="double") == 40
    assert measure(worker, "retries_total", model="quoting") == 1
    assert (measure(worker, "model_up", model="double"), measure(worker, "model_up", model="<i>absent</i>")) == (1, 0)
    for stage in "read", "encode", "infer", "decode", "write", "commit":
        assert measure(worker, "stage_seconds_sum", stage=stage) > 0
    assert measure(worker, "delay_seconds_sum", model="double") > 0
    assert measure(worker, "lag_records") == measure(worker, "budget_used_bytes") == 0


def test_nothing_that_a_caller_sent_is_in_the_metrics_the_probes_or_the_page(used):
    for path in "/metrics", "/readyz", "/status.json":
        code, text = used.worker.get(path)
        assert code == 200
        assert not re.search(r"onerror|(?<![\d.])424242", text)


def test_the_manual_lists_every_metric_and_alert(used):
    names = re.findall(r"^# TYPE inferstream_(\w+)", used.worker.get("/metrics")[1], re.MULTILINE)
    assert [name for name in names if f"`{name}`" not in (ROOT / "docs/monitoring.md").read_text()] == []
    assert [rule for rule in alert_rules() if rule["alert"] not in (ROOT / "docs/operations.md").read_text()] == []


def test_lag_is_the_age_of_the_oldest_request_even_on_a_paused_partition(deploy, triton, double):
    service = deploy(partitions=3, models={"observed_late": {}, "double": double}, limits={"memory": "32MiB"})
    worker = service.start()

    def send(partition, count, age):
        for _ in range(count):
            sent_at = int((time.time() - age) * 1000)
            service.send(request("observed_late", meta="x" * 100_000), partition=partition, timestamp_ms=sent_at)
        wait_for(lambda: measure(worker, "lag_records", partition=str(partition)) == count)

    send(0, 120, age=1000)  # more than the model's share of memory, so that none of the next can be taken in

    def settled():
        """The lag can show before the worker has read all that it has room for."""
        before = measure(worker, "waiting")
        time.sleep(2.5)
        return before == measure(worker, "waiting") and before

    waiting = wait_for(settled)
    assert 0 < waiting < 120
    send(1, 7, age=5000)
    assert measure(worker, "waiting") == waiting
    assert 1000 < measure(worker, "lag_seconds", partition="0") < 1100
    assert 5000 < measure(worker, "lag_seconds", partition="1") < 5100
    assert measure(worker, "lag_seconds", partition="2") == 0
    assert measure(worker, "budget_used_bytes", pool="requests") > waiting * 100_000
    assert "observed_late, which Triton cannot run" in status(worker)["bottleneck"]["advice"]
    assert worker.get("/readyz")[0] == worker.get("/healthz")[0] == 200

    load_model(triton, "observed_late", *DOUBLE)
    wait_for(lambda: measure(worker, "lag_records") == 0)
    assert measure(worker, "lag_seconds") == 0
    assert measure(worker, "delay_seconds_bucket", model="observed_late", le="300.0") == 0
    assert status(worker)["bottleneck"] is None


def alert_rules():
    return yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]


@pytest.fixture(scope="module")
def prometheus_program():
    if installed := shutil.which("prometheus"):
        return installed
    if not shutil.which("micromamba"):
        pytest.skip("needs Prometheus on PATH, or micromamba to install it")

    def install(folder):
        command = ["micromamba", "create", "-y", "-p", folder / "env", "-c", "conda-forge", "prometheus"]
        subprocess.run(command, check=True, capture_output=True)

    return cached("prometheus", install) / "env/bin/prometheus"


def test_prometheus_takes_the_rules_and_has_data_for_every_panel(used, prometheus_program, tmp_path):
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "200ms", "evaluation_interval": "200ms"}
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"][0]["targets"] = [f"127.0.0.1:{used.worker.port}"]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    options = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
    server = Process("Prometheus", [prometheus_program, *options, f"--web.listen-address={address}"], tmp_path / "log")

    def ask(path, **parameters):
        with urllib.request.urlopen(f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}") as answer:
            return json.load(answer)["data"]

    def query(expression):
        for variable, value in {"$job": ".*", "$model": ".*", "$__rate_interval": "1m"}.items():
            expression = expression.replace(variable, value)
        # The worker is at rest, so its rates are 0.
        return ask("query", query=expression.removesuffix(" > 0"))["result"]

    def has_rates():
        with suppress(OSError):
            return query("count_over_time(inferstream_ready[1m]) > 3")

    try:
        server.wait_until(has_rates, 60)
        dashboard = json.loads((DEPLOY / "grafana/inferstream.json").read_text())
        expressions = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
        assert [text for text in expressions if not query(text) and "cache_total" not in text] == []  # It has no cache.
        assert {rule["health"] for rule in ask("rules")["groups"][0]["rules"]} == {"ok"}
        for rule in alert_rules():
            assert all(map(query, re.findall(r"\binferstream_\w+", rule["expr"]))), rule["alert"]
        alerts = {(alert["labels"]["alertname"], alert["labels"].get("model")) for alert in ask("alerts")["alerts"]}
        assert alerts == {("InferstreamModelDown", "<i>absent</i>")}
    finally:
        server.kill()


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool, which Debian's prometheus package has")
@pytest.mark.parametrize("arguments", ["check config prometheus.yml", "test rules alerts.test.yml"])
def test_promtool_passes(arguments):
    run = subprocess.run(["promtool", *arguments.split()], cwd=DEPLOY / "prometheus", capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_kubernetes_example_agrees_with_its_own_configuration(tmp_path):
    documents = [doc for path in DEPLOY.glob("kubernetes/*.yml") for doc in yaml.safe_load_all(path.read_text())]
    objects = {document["kind"]: document for document in documents}
    (tmp_path / "inferstream.toml").write_text(objects["ConfigMap"]["data"]["inferstream.toml"])
    config = load_config(tmp_path / "inferstream.toml", {})
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    trigger = objects["ScaledObject"]["spec"]["triggers"][0]["metadata"]
    assert pod["containers"][0]["ports"][0]["containerPort"] == config.web.port
    assert pod["terminationGracePeriodSeconds"] > config.limits.drain + 25
    assert (trigger["consumerGroup"], [trigger["topic"]]) == (config.kafka.group, config.topics.requests)
