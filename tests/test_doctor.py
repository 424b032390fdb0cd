"""`inferstream init` and `inferstream doctor`. What needs credentials is in tests/security."""

import json
import os
import re
import signal
import time
import tomllib

import pytest
from click.testing import CliRunner

from inferstream.cli import main
from inferstream.config.loading import load_config
from inferstream.local.process import HOST, free_port
from inferstream.local.triton import Triton
from inferstream.tools import doctor
from tests.harness import write_model

PICTURES = "res-net.v2"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A Triton of its own, since `init` lists all that one serves."""
    repository = tmp_path_factory.mktemp("examined")
    write_model(repository, "fraud", {"x": ("FP32", [2])}, {"y": ("FP32", [1])}, 'return {"y": inputs["x"][:, :1]}')
    write_model(repository, PICTURES, {"image": ("FP32", [3, 224, 224])}, {"logits": ("FP32", [1000])}, "return {}")
    write_model(repository, "broken", {"x": ("FP32", [1])}, {"y": ("FP32", [1])}, "class TritonPythonModel: (")
    with Triton(repository) as server:
        yield server
        server.kill()


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def examine(path):
    """The exit status, and the findings by subject."""
    result, findings = run("doctor", "--json", "--config", path), {}
    for finding in map(json.loads, result.stdout.splitlines()):
        findings[finding["subject"]] = (
            f"{findings.get(finding['subject'], '')}{finding['status']}: {finding['message']}"
        )
    return result.exit_code, findings


def source(service, **keys):
    events, scored = (service.create_topic(f"{service.name}.{name}") for name in ("events", "scored"))
    return {"topic": events, "to": scored, "start": "earliest", "model": "fraud", **keys}


def test_init_writes_what_triton_serves_and_guesses_nothing(server, tmp_path):
    path = tmp_path / "inferstream.toml"
    assert run("init", "--config", path, "--triton", server.url, "--kafka", "a:1,b:2").exit_code == 0
    text, config = path.read_text(), load_config(path, {})
    assert tomllib.loads(text)["models"] == {"fraud": {}, PICTURES: {}}
    assert (config.triton.url, config.kafka.servers) == ([server.url], ["a:1", "b:2"])
    assert config.kafka.group.startswith("inferstream-")
    assert "# [models.broken]" in text

    path.write_text(re.sub(r'# (task = "classification"\n)# (image = .*)', r"\1\2", text))
    assert "models.res-net.v2.image.resize: expected one of" in examine(path)[1]["configuration"]


def test_init_replaces_a_file_only_if_told_to(server, tmp_path):
    path, init = tmp_path / "inferstream.toml", ("init", "--triton", server.url, "--config")
    path.write_text(first := run(*init, "-").stdout)
    refused = run(*init, path)
    assert (refused.exit_code, path.read_text()) == (1, first)
    assert "--force" in refused.stderr
    assert run("init", "--triton", f"{HOST}:{free_port()}", "--config", path, "--force").exit_code == 1
    assert path.read_text() == first
    assert run(*init, path, "--force").exit_code == 0
    assert load_config(path, {}).kafka.group != tomllib.loads(first)["kafka"]["group"]


def test_a_sound_set_up_passes_and_is_left_alone(deploy, server):
    service = deploy(server=server, models={"fraud": {}}, store={"url": "./store"}, kafka={"delivery": "exactly_once"})
    service.tables["sources"] = {"payments": source(service, input={"x": ["amount", "age"]})}
    service.tables["limits"] = {"memory": "32MiB"}
    service.write_config()
    status, findings = examine(service.config)
    assert status == 0
    assert all(text.startswith("ok") for text in findings.values()), findings
    topics = {f"topic {service.name}.{name}" for name in ("in", "out", "dead", "events", "scored")}
    others = {"configuration", "kafka", "transactions", "triton", "model fraud", "shared memory", "source payments"}
    assert findings.keys() == {*topics, *others, f"group {service.name}", "store"}
    assert service.replies() == []
    assert service.committed() == {}
    with server.client() as client:
        assert not client.get_system_shared_memory_status().regions


def test_every_fault_is_found_in_one_run_each_with_its_remedy(deploy, server, tmp_path):
    models = {
        "fraud": {},
        "frad": {},
        "broken": {},
        "old": {"triton_model": "fraud", "version": 7},
        "typo": {"task": "clasification"},
        PICTURES: {"task": "classification"},
    }
    (tmp_path / "file").touch()
    service = deploy(server=server, models=models, store={"url": str(tmp_path / "file/store")})
    large = service.create_topic(f"{service.name}.large", config={"max.message.bytes": "5000000"})
    compacted = service.create_topic(f"{service.name}.compacted", config={"cleanup.policy": "compact"})
    tiny = service.create_topic(f"{service.name}.tiny", config={"max.message.bytes": "200"})
    absent, down = f"{service.name}.absent", f"{HOST}:{free_port()}"
    service.tables["topics"] |= {"requests": [large, compacted, absent], "replies": tiny}
    service.tables["sources"] = {"payments": source(service, input={"x": ["amount"]})}
    service.tables["schema_registry"] = {"url": f"http://{down}"}
    service.write_config()
    expected = {
        f"topic {absent}": "fault: .*`create = true`",
        f"topic {compacted}": "fault: .*cleanup.policy.*topics.compacted",
        f"topic {tiny}": "fault: .*raise its max.message.bytes",
        f"topic {service.dead_topic}": ".*warning: .*max.message.bytes to 5016384",
        "model fraud": "ok",
        "model frad": "fault: .*nearest known one is 'fraud'",
        "model broken": "fault: .*SyntaxError.*models load broken",
        "model old": "fault: .*only 1; change `version`",
        "model typo": "fault: .*'classification'",
        f"model {PICTURES}": f"fault: models.{PICTURES}: image",
        "source payments": "fault: sources.payments",
        "schema registry": r"fault: .*check \[schema_registry\]",
        "store": r"fault: .*check \[store\]",
    }
    status, findings = examine(service.config)
    assert status == 1
    assert {
        subject: findings.get(subject)
        for subject in expected
        if not re.match(expected[subject], findings.get(subject, ""))
    } == {}


def test_a_coordinator_that_is_slow_is_a_fault_and_no_crash(deploy, server, kafka, monkeypatch):
    service = deploy(server=server, models={"fraud": {}})
    service.write_config()
    findings = doctor.examine(service.config)
    for _ in range(3):
        next(finding for finding in findings if finding.subject.startswith("topic"))
    monkeypatch.setattr("inferstream.tools.doctor.kafka._PATIENCE_SECONDS", 0.3)
    os.kill(kafka.nodes[0].pid, signal.SIGSTOP)
    try:
        group = next(findings)
    finally:
        os.kill(kafka.nodes[0].pid, signal.SIGCONT)
    time.sleep(0.3)  # for the answer that comes too late
    assert (group.status, group.subject) == ("fault", f"group {service.name}")
    assert {finding.status for finding in findings} <= {"ok", "warning"}


def test_servers_that_are_down_are_both_named(tmp_path):
    path = tmp_path / "inferstream.toml"
    path.write_text(
        f'kafka.bootstrap_servers = "{HOST}:{free_port()}"\ntriton.url = "{HOST}:{free_port()}"\n[models.m]'
    )
    result = run("doctor", "--config", path)
    assert result.exit_code == 1
    assert re.search(
        r"^fault +kafka: .*check `kafka.bootstrap_servers`\nfault +triton: .*start it", result.stdout, re.M
    )
    assert result.stderr == "Faults: 2. Warnings: 0.\n"
