"""The worker, doctor and the other commands on a cluster that enforces ACLs, and on a guarded Triton."""

import json
import re
from contextlib import ExitStack
from itertools import count

import pytest

from tests.docs import ROOT
from tests.harness import Service, wait_for
from tests.security.kit import PASSWORD, TRITON_KEY, run

REQUEST = {"model": "double", "input": {"x": [1.0, 2.0]}}
WRONG = "not-the-password"
RIGHTS = [
    ("Read", "requests"),
    ("Write", "replies_topic"),
    ("DescribeConfigs", "dead_topic"),
    ("Read", "name"),
    ("Write", "transactional id"),
]


@pytest.fixture(scope="module")
def deploy(cluster, guarded_triton, tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("secured"), count()

    def make(user="worker", **kafka):
        tables = {"kafka": cluster.login(user) | kafka, "triton": guarded_triton.settings, "models": {"double": {}}}
        return services.enter_context(Service(cluster, guarded_triton, folder / str(next(numbers)), **tables))

    with ExitStack() as services:
        yield make


def documented_rights(service, who="worker"):
    """The rows of the table of ACLs in the manual, so that it cannot ask for too little."""
    names = {
        "request topics": service.requests,
        "reply topics": service.replies_topic,
        "dead-letter topics": service.dead_topic,
        "`<group>`": service.name,
        "prefix `<group>-`": f"{service.name}-*",
    }
    manual = (ROOT / "docs/security.md").read_text()
    rows = re.findall(rf"^\| {who}\b[^|]*\| (\w+) \| ([^|]+) \| ([\w, ]+) \|", manual, re.MULTILINE)
    return [(right, kind, names[name]) for kind, name, rights in rows if name in names for right in rights.split(", ")]


def only_line(worker):
    wait_for(lambda: not worker.running, 40)
    assert worker.returncode == 1
    (line,) = worker.output().splitlines()
    return line


def test_exactly_once_with_the_least_rights(cluster, deploy, tmp_path, monkeypatch):
    (tmp_path / "password").write_text(f"{PASSWORD}\n")
    service = deploy(delivery="exactly_once", options={"compression.type": "zstd"})
    service.tables["kafka"]["sasl"]["password"] = {"file": str(tmp_path / "password")}
    service.write_config()
    hidden, readable, small = (
        service.create_topic(f"{service.replies_topic}.{name}", config={"max.message.bytes": "5000"}) for name in "abc"
    )
    more = [("Read", "Topic", readable), ("DescribeConfigs", "Topic", readable), ("Write", "Topic", small)]
    cluster.allow("worker", [*documented_rights(service), *more])
    examined = run("doctor", "--config", service.config)
    assert examined.exit_code == 0, examined.output

    worker = service.start("--log-level", "debug")
    large = {"model": "double", "input": {"x": [number / 7 for number in range(20_000)]}}
    requests = [large | {"reply_to": topic} for topic in (hidden, readable)] + [{"model": "absent"}, REQUEST]
    for request in large, *[REQUEST] * 100:  # The worker may write to it, but not learn its limit.
        service.send(request | {"reply_to": small}, encoding="json")
    *refused, unknown, answered = service.ask_all(requests, encoding="json")
    assert [reply["error"]["code"] for reply in refused] == ["reply_topic_refused"] * 2
    assert unknown["status"] == "error"
    assert answered["output"]["y"]["data"] == [2, 4]
    assert sorted(reply["status"] for reply in service.read(small, 101)) == ["error"] + ["ok"] * 100
    assert len(service.dead_letters(4)) == 4
    assert len(service.replies()) == 4

    cluster.allow("caller", documented_rights(service, "caller"))
    monkeypatch.setenv("INFERSTREAM_KAFKA__SASL__USERNAME", "caller")
    (tmp_path / "x.json").write_text('{"x": [3.0]}')
    sent = run("send", "double", tmp_path / "x.json", "--config", service.config)
    assert json.loads(sent.stdout)["output"]["y"]["data"] == [6]
    shown = worker.output() + examined.output + "".join(worker.get(page)[1] for page in ("/", "/metrics", "/readyz"))
    assert PASSWORD not in shown
    assert TRITON_KEY not in shown
    worker.stop()
    assert worker.returncode == 0


@pytest.fixture(scope="module")
def lacking(cluster, deploy):
    """For each right, a service that has all but that one, and the resource's name. The workers start together."""
    services = {}
    for missing, resource in RIGHTS:
        service = deploy(delivery="exactly_once")
        name = getattr(service, resource, f"{service.name}-*")
        cluster.allow("worker", [right for right in documented_rights(service) if right[::2] != (missing, name)])
        service.start(ready=False)
        services[missing, resource] = service, name
    return services


@pytest.mark.parametrize(("missing", "resource"), RIGHTS)
def test_a_missing_right_stops_the_worker_and_doctor_names_it(lacking, missing, resource):
    service, name = lacking[missing, resource]
    examined = run("doctor", "--config", service.config)
    (fault,) = [line for line in examined.stdout.splitlines() if line.startswith("fault")]
    for message in only_line(service.workers[0]), fault:
        assert re.search(f"(grant|needs) .*{missing}", message)
        assert name.rstrip("*") in message
    assert examined.exit_code == 1


def test_a_login_that_was_good_is_tried_again(cluster, deploy):
    """MSK, for one, refuses to renew a login whose principal has changed, and takes it on a new connection."""
    cluster.set_password("rotated", PASSWORD)
    service = deploy("rotated", options={"connections.max.idle.ms": 300})
    cluster.allow("rotated", documented_rights(service))
    worker = service.start()
    cluster.set_password("rotated", WRONG)
    service.send(REQUEST)
    wait_for(lambda: "It was accepted before" in worker.output())
    cluster.set_password("rotated", PASSWORD)
    assert service.replies(1)[0]["status"] == "ok"
    assert worker.running


def test_a_wrong_password_or_header_is_the_only_line_of_the_worker(deploy):
    service = deploy("admin")
    mistakes = {
        "KAFKA__SASL__PASSWORD": "Kafka refused the login",
        "TRITON__HEADERS__TRITON_GRPC_PROTOCOL_KEY": "triton.headers",
    }
    workers = [service.start(ready=False, environment={f"INFERSTREAM_{key}": WRONG}) for key in mistakes]
    for worker, cause in zip(workers, mistakes.values(), strict=True):
        assert cause in only_line(worker)
        assert WRONG not in worker.output()


@pytest.mark.parametrize(
    ("user", "password", "remedy"),
    [("worker", WRONG, "`username` and `password`"), ("guest", PASSWORD, "grant")],
)
def test_each_command_names_a_refusal(cluster, deploy, tmp_path, user, password, remedy):
    service = deploy(sasl=cluster.login(user, password)["sasl"], options={"socket.connection.setup.timeout.ms": 1500})
    (tmp_path / "x.json").write_text('{"x": [1.0]}')
    commands = [
        ["doctor"],
        ["replay", "--to", service.create_topic(f"{service.name}.again")],
        ["dead-letters", "list"],
        ["dead-letters", "redrive"],
        ["send", "double", tmp_path / "x.json"],
    ]
    for command in commands:
        result = run(*command, "--config", service.config)
        assert result.exit_code == 1, command
        assert re.search(remedy, result.output), (command, result.output)
        assert password not in result.output
