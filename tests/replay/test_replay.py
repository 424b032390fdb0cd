"""`inferstream replay` on real Kafka and Triton."""

import json
import signal
import subprocess
import time

import pytest
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import AdminClient
from tritonclient.grpc.service_pb2 import ModelInferRequest

from inferstream.errors import SetupError
from inferstream.schemas.limits import Limits
from inferstream.tools.replay.outputs import JsonLines
from tests.docs import blocks
from tests.harness import wait_for
from tests.replay.kit import call, command, examples, lines, run

HOUR = 3_600_000
TO_A_TOPIC, TO_A_FILE, _ = examples("replay.md")


def request(x, **fields):
    return {"model": "fraud", "input": {"x": [x, 0]}} | fields


def test_replies_go_only_to_the_named_topic(deploy, models):
    service = deploy(models=models, kafka={"delivery": "exactly_once"}, topics={"partitions": 1})
    own = service.create_topic(f"{service.name}.out.own")
    service.send(request(1, id="late", deadline_ms=1, reply_to=own, version=3), key=b"k", headers=[("trace", b"t")])
    service.send(request(2, model="retired", reply_to="forbidden"))
    service.send(request(3), headers=[("kafka_replyTopic", own.encode()), ("kafka_replyPartition", b"\0\0\0\x09")])
    service.send(b"{")
    service.producer.flush()
    producer = Producer({"bootstrap.servers": service.bootstrap_servers, "transactional.id": service.name})
    producer.init_transactions()
    producer.begin_transaction()
    producer.produce(service.requests, json.dumps(request(4)))
    producer.flush()
    producer.abort_transaction()

    done = run(service, *TO_A_TOPIC)

    replies = {reply["id"]: reply for reply in service.read("rescored")}
    assert {id: reply.body.get("version") or reply["error"]["code"] for id, reply in replies.items()} == {
        "late": "2",
        f"{service.requests}:0:1": "2",
        f"{service.requests}:0:2": "2",
        f"{service.requests}:0:3": "malformed_request",
    }
    assert (replies["late"].key, replies["late"].headers) == (b"k", [("trace", b"t")])
    assert "3 results and 1 errors" in done.stderr
    assert (service.replies(), service.read(own), service.dead_letters(), service.committed()) == ([], [], [], {})


def test_a_file_holds_requests_and_sources_as_json(deploy, models):
    service = deploy(models=models)
    events = service.create_topic(f"{service.name}.events")
    source = {"topic": events, "start": "latest", "model": "fraud", "input": {"x": ["a", "b"]}, "max_age": "1s"}
    service.tables["sources"] = {"pay": source | {"id": "txn", "to": f"{service.name}.scored"}}
    service.tables["formats"] = {"seldon": {"prefix": service.name}}
    service.write_config()
    typed = {"name": "x", "datatype": "FP32", "shape": [1, 2], "contents": {"fp32_contents": [6, 0]}}
    seldon = service.create_topic(f"{service.name}.default.model.fraud.inputs")
    service.send(ModelInferRequest(id="seldon", inputs=[typed]).SerializeToString(), topic=seldon)
    service.send(request(1, id=1, meta={1: b"\xff"}), key=b"\xff")
    service.send(json.dumps(request(2, id=2, meta={"a": [1]}), indent=1).encode(), key=b"text")
    service.send(request(3, id=3, model="other"))
    service.send(request("three", id=4))
    service.send({"txn": 5, "a": 5, "b": 0}, topic=events, encoding="json", timestamp_ms=int(time.time() * 1000) - HOUR)
    service.send(None, topic=events, key=b"gone")

    run(service, *TO_A_FILE)

    file = service.config.with_name("out.jsonl")
    found = {line["id"]: line for line in lines(file.read_text())}
    assert found.pop(1) == {
        "id": 1,
        "status": "ok",
        "model": "fraud",
        "version": "1",
        "key": {"base64": "/w=="},
        "meta": {"1": "/w=="},
        "output": {"y": {"datatype": "FP32", "shape": [1], "data": [2]}},
        "source": {"topic": service.requests, "partition": 0, "offset": 0},
    }
    assert (found[2]["key"], found.pop(2)["meta"]) == ("text", {"a": [1]})
    assert found["seldon"]["output"]["y"]["data"] == [12]
    assert list(found.pop("seldon")) == list(json.loads(*blocks("replay.md", "json")))  # and so no meta
    assert found.pop(4)["error"]["code"] == "invalid_input"
    assert found.pop(5)["output"]["y"]["data"] == [10]
    assert [line["status"] for line in found.values()] == ["tombstone"]
    assert "exists" in call(service, "replay", "--output", file, status=1).stderr


def test_an_archive_is_read_as_the_source_that_is_named(deploy, models):
    service = deploy(models=models)
    events, archive = (service.create_topic(f"{service.name}.{name}") for name in ("events", "archive"))
    source = {"topic": events, "start": "latest", "model": "fraud", "input": {"x": ["a", "b"]}, "id": "txn"}
    service.tables["sources"] = {"pay": source | {"to": f"{service.name}.scored"}}
    service.write_config()
    for number, topic in enumerate([events, archive]):
        service.send({"txn": number, "a": 5, "b": 0}, topic=topic, encoding="json")

    (line,) = lines(run(service, "replay", "--topic", archive, "--source", "pay", "--output", "-").stdout)

    assert (line["id"], line["output"]["y"]["data"], line["source"]["topic"]) == (1, [10], archive)


def test_a_named_replay_is_paced_resumed_and_shared(deploy, models, tmp_path):
    service = deploy(models=models, partitions=4)
    for n in range(1200):
        service.send(request(n, id=n), partition=n % 4)
    service.producer.flush()
    files = [tmp_path / f"{n}.jsonl" for n in range(2)]

    def start(file, *options):
        arguments = command(service, "replay", "--name", "backfill", "--output", file, *options)
        return subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True)

    began = time.monotonic()
    processes = [start(file, "--since", "1h", "--rate", 50) for file in files]
    try:
        wait_for(lambda: all(file.exists() and file.stat().st_size for file in files), 30)
    finally:
        for process in processes:
            process.send_signal(signal.SIGINT)
    for process in processes:
        assert "resume with --name backfill" in process.communicate(timeout=30)[1]
        assert process.returncode == 130
    assert sum(len(lines(file.read_text())) for file in files) <= 2 * 50 * (time.monotonic() - began)

    service.send(request(0, id="after the end was fixed"))
    refused = call(service, "replay", "--name", "backfill", "--since", "2h", "-o", files[0], status=1)
    assert "was begun with --since 1h" in refused.stderr
    with files[0].open("a") as file:
        file.write('{"id":12,"sta')
    run(service, "replay", "--name", "backfill", "--output", files[0])
    assert sorted(line["id"] for file in files for line in lines(file.read_text())) == list(range(1200))
    assert "0 are left" in call(service, "replay", "--name", "backfill", "--output", files[0]).stderr


@pytest.fixture(scope="module")
def aged(deploy_for_module, models):
    """Each of two partitions had a record from each of the last 10 hours. Partition 1 has lost its first four."""
    service, now = deploy_for_module(models=models, partitions=2), int(time.time() * 1000)
    for partition in 0, 1:
        for hours in range(10, 0, -1):
            service.send(request(hours), partition=partition, timestamp_ms=now - hours * HOUR)
    service.producer.flush()
    admin = AdminClient({"bootstrap.servers": service.bootstrap_servers})
    for deleted in admin.delete_records([TopicPartition(service.requests, 1, 4)]).values():
        deleted.result()
    return service


@pytest.mark.parametrize(
    ("options", "ranges"),
    [
        ("", [(0, 0, 10), (1, 4, 10)]),
        ("--since 5.5h --until 90m", [(0, 5, 9), (1, 5, 9)]),
        ("--since 8.5h --partial", [(0, 2, 10), (1, 4, 10)]),
        ("--since 8.5h --partition 0", [(0, 2, 10)]),
        ("--from-offset 4 --until-offset 99", [(0, 4, 10), (1, 4, 10)]),
        ("--until-offset 3", [(0, 0, 3)]),
        ("--since 1m", []),
    ],
)
def test_a_dry_run_shows_the_range(aged, options, ranges):
    *table, total = call(aged, "replay", "--dry-run", *options.split()).stdout.splitlines()
    assert [tuple(map(int, row.split()[1:4])) for row in table[1:]] == ranges
    assert total.startswith(
        f"{sum(stop - start for _, start, stop in ranges)} records" if ranges else "The range is empty"
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--since 8.5h", "older than the retained log"),
        ("--from-offset 3", "older than the retained log"),
        ("--since 01/02/2027", "day or the month"),
        ("--since 1h --until 2h", "is after --until"),
        ("--partition 2", "no partition 2"),
        ("--topic nowhere.at.all", "does not exist"),
        ("--source pay", "unknown source"),
        ("--model frod:2", "nearest known one is 'fraud'"),
        ("--model fraud:9", "has not loaded version 9"),
    ],
)
def test_mistakes_are_named(aged, options, cause):
    assert cause in call(aged, "replay", "--to", f"{aged.name}.again", *options.split(), status=1).stderr


@pytest.mark.parametrize("option", ["--rate", "--tolerance"])
def test_nan_is_no_number(aged, option):
    assert "not a number" in call(aged, "replay", "--compare", "fraud:1", "fraud:2", option, "nan", status=2).stderr


@pytest.mark.parametrize("text", ["notes\n", "notes", 'notes\n{"id', '{"id":1}\nnotes'])
def test_a_resumed_replay_leaves_another_file_alone(tmp_path, text):
    path = tmp_path / "notes.txt"
    path.write_text(text)
    with pytest.raises(SetupError, match="not the output of a replay"):
        JsonLines(path, Limits(), is_new=False)
    assert path.read_text() == text


def test_live_topics_are_refused(aged):
    for topic in aged.requests, aged.replies_topic, aged.dead_topic, f"{aged.dead_topic}.redriven":
        assert "live topic" in call(aged, "replay", "--to", topic, status=1).stderr


def test_an_empty_range_finishes_at_once(aged):
    assert "empty" in call(aged, "replay", "--to", f"{aged.name}.again", "--since", "now").stderr
