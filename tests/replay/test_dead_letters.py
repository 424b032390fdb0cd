"""`inferstream dead-letters` on the letters of a real worker."""

import json
import subprocess

import msgpack
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient

from tests.harness import wait_for
from tests.replay.kit import call, command, examples, lines


def test_letters_are_inspected_and_redriven_once(deploy, models):
    service = deploy(models=models, partitions=2)
    events, private = (service.create_topic(f"{service.name}.{name}") for name in ("events", "private"))
    source = {"topic": events, "start": "earliest", "model": "fraud", "input": {"x": ["a", "b"]}, "pointer_only": True}
    service.tables["sources"] = {"pay": source | {"to": service.replies_topic, "dead_letters": private}}
    service.write_config()
    early = msgpack.packb({"model": "new", "id": "early\x1b[2J", "input": {"x": [1, 0]}, "meta": b"\xff"})
    service.send(early, key=b"\xff", headers=[("trace", b"t")], partition=1)
    for n in range(20):
        service.send({"model": "fraud", "id": n, "input": {"x": [1]}}, partition=0)
    for n in range(3):
        service.send({"a": n}, encoding="json", topic=events, key=b"event")
    worker = service.start()
    service.dead_letters(21)
    service.read(private, 3)
    worker.stop(10)
    service.send(b"no letter", topic=service.dead_topic)
    admin = AdminClient({"bootstrap.servers": service.bootstrap_servers})
    next(iter(admin.delete_records([TopicPartition(events, 0, 1)]).values())).result()

    def letters(*arguments, **options):
        return call(service, "dead-letters", *arguments, **options)

    summary = {(row["code"], row["model"]): row["waiting"] for row in lines(letters("--json").stdout)}
    assert summary == {("invalid_input", "fraud"): 23, ("unknown_model", None): 1}
    count, list_recent, show, redrive = examples("dead-letters.md")
    assert "unknown_model" in call(service, *count).stdout
    assert len(lines(call(service, *list_recent).stdout)) == 24
    assert json.loads(call(service, *show).stdout)["letter"] == f"{service.dead_topic}:0:17"
    listed = letters("list")
    assert len(listed.stdout.splitlines()) == 24
    assert "id=early\\u001b[2J" in listed.stdout
    assert "Passed over 1 " in listed.stderr
    assert not letters("list", "--until", "1h").stdout
    (letter,) = lines(letters("list", "--json", "--code", "unknown_model").stdout)
    shown = json.loads(letters("show", letter["letter"]).stdout)
    assert (shown["request"]["input"], shown["key"], shown["headers"]) == (
        {"x": [1, 0]},
        {"base64": "/w=="},
        [["trace", "t"]],
    )
    assert letters("show", letter["letter"], "--raw").stdout_bytes == early
    assert json.loads(letters("show", f"{private}:0:2").stdout)["request"] == {"a": 2}
    assert "no dead letter at" in letters("show", "0:999", status=1).stderr
    assert "not in a dead-letter topic" in letters("redrive", "mistyped:0:0", status=1).stderr
    assert "holds the letters" in letters("redrive", "--topic", service.dead_topic, status=1).stderr
    assert "no such dead letters" in letters("redrive", "--code", "not_found", "--dry-run").stderr
    assert "`show` takes no --json" in letters("--json", "show", "0:0", status=2).stderr

    assert "Would re-drive 1 " in call(service, *redrive, "--dry-run").stdout
    assert "Re-drove 1 " in call(service, *redrive).stdout
    again = max((r for r in service.read(service.requests) if r.partition == 1), key=lambda r: r.offset)
    origin = f"{service.requests}:1:0".encode()
    assert (again.raw, again.key, again.headers) == (early, b"\xff", [("trace", b"t"), ("inferstream-origin", origin)])

    arguments = command(service, "dead-letters", "redrive", "--topic", service.requests)
    rivals = [subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert sorted(int(rival.communicate(timeout=40)[0].split()[1]) for rival in rivals) == [0, 20]
    assert len(service.read(service.requests)) == 42

    report = letters("redrive", status=1).stdout
    assert "Re-drove 2 " in report
    assert "Left 1 that only point at records" in report
    assert [(r["a"], r.key, r.header("inferstream-format")) for r in service.read(events)[2:]] == [
        (n, b"event", b"source:pay") for n in (1, 2)
    ]

    service.tables["models"]["new"] = models["fraud"]
    service.write_config()
    service.start()
    wait_for(lambda: [r for r in service.replies() if r["status"] == "ok" and r["id"] == "early\x1b[2J"])
    service.dead_letters(42)
    report = letters("redrive", "--topic", service.requests).stdout
    assert "Re-drove 0 " in report
    assert "Left 20 that failed again" in report
    newest = lines(letters("list", "--json", "--topic", service.requests).stdout)[-1]
    assert "Re-drove 1 " in letters("redrive", "--again", newest["letter"]).stdout
    assert service.dead_letters(43)[-1].header("inferstream-origin").decode() == newest["origin"]
