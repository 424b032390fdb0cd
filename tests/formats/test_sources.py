"""Users' own topics, through one worker."""

import io
import json
import time
import uuid

import msgpack
import pytest
from confluent_kafka import Producer
from PIL import Image

from tests.harness import load_model, wait_for

TRANSFORM = """
import numpy as np

def features(event):
    if event.get("kind") == "refund":
        return None
    return {"x": np.array([int(event["card"]), 1, 2])}
"""
PAYMENT = {"txn": "t1", "amount": 1.5, "card": {"age": 20, "foreign": True}, "shop": {"name": "Zoë"}, "other": [{}]}
FIELDS = {"input": {"x": ["amount", "card.age", "card.foreign"]}, "id": "txn", "keep": ["shop.name"]}


class Sources:
    """Each source writes to a topic named after it."""

    def __init__(self, service):
        self.service, self._seen = service, {}

    def topic(self, name):
        return f"{self.service.name}.{name}"

    def send(self, topic, event, **record):
        return self.service.send(event, encoding="json", topic=self.topic(topic), **record).get(10)

    def next(self, source, count=1):
        first = self._seen.get(source, 0)
        self._seen[source] = first + count
        return self.service.read(self.topic(f"{source}.out"), first + count)[first : first + count]

    def ask(self, source, event, **record):
        self.send(source, event, **record)
        return self.next(source)[0]


@pytest.fixture(scope="module")
def sources(deploy_for_module, triton, scorer, measurer):
    load_model(
        triton, "hue", {"x": ("FP32", [3, 4, 4])}, {"y": ("FP32", [3])}, 'return {"y": inputs["x"].mean((2, 3))}'
    )
    hue = {"task": "classification", "labels": ["red", "green", "blue"], "image": {"resize": "stretch"}}
    service = deploy_for_module(models={"scorer": scorer, "measurer": measurer, "hue": hue}, topics={"create": True})
    sources, transform = Sources(service), {"transform": "./features.py:features"}
    (service.config.parent / "features.py").write_text(TRANSFORM)
    private = {"pointer_only": True, "dead_letters": sources.topic("private.dead"), "id": "txn"}
    tables = {
        "plain": FIELDS,
        "lenient": FIELDS | {"missing": {"card": {"age": -1}, "amount": float("nan")}},
        "packed": FIELDS | {"value": "msgpack"},
        "shared": FIELDS,
        "sibling": {"topic": sources.topic("shared"), "model": "measurer", "input": {"text": "shop.name"}},
        "custom": transform,
        "private": transform | private,
        "camera": {"value": "image", "model": "hue", "max_age": "60s", "params": {"top_k": 2}},
        "texts": {"value": "text", "model": "measurer", "input": {"text": "text"}},
        "latest": FIELDS | {"start": "latest"},
        "timed": FIELDS | {"start": "1h"},
    }
    service.tables["sources"] = {
        name: {"topic": sources.topic(name), "to": sources.topic(f"{name}.out"), "start": "earliest", "model": "scorer"}
        | table
        for name, table in tables.items()
    }
    service.tables["topics"]["partitions"] = 1
    service.write_config()
    for name in ("latest", "timed"):
        service.create_topic(sources.topic(name))
        for txn, age in ("old", 7200), ("recent", 60):
            sources.send(name, PAYMENT | {"txn": txn}, timestamp_ms=int((time.time() - age) * 1000))
    service.start()
    return sources


def test_an_event_is_scored_and_keeps_its_key_and_headers(sources):
    reply = sources.ask("plain", PAYMENT, key=b"\xff", headers=[("tenant", b"a"), ("kafka_replyTopic", b"other")])
    assert reply.body == {
        "id": "t1",
        "status": "ok",
        "model": "scorer",
        "version": "1",
        "output": {
            "y": {"datatype": "FP32", "shape": [3], "data": [3, 40, 2]},
            "total": {"datatype": "FP32", "shape": [1], "data": [22.5]},
        },
        "meta": {"shop.name": "Zoë"},
    }
    assert (reply.key, reply.headers) == (b"\xff", [("tenant", b"a"), ("kafka_replyTopic", b"other")])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"card": {"foreign": 0}}, "'card.age' is missing or null"),
        ({"card": None}, "'card.age' is missing or null"),
        ({"amount": None}, "'amount' is missing or null"),
        ({"amount": "1.5"}, "'amount' holds text"),
        ({"amount": {"ref": "sha256:00"}}, "'amount' holds an object"),
        ({"amount": 1e300}, "FP32 cannot hold"),
    ],
)
def test_a_bad_feature_is_named_and_the_error_keeps_id_and_meta(sources, change, message):
    reply = sources.ask("plain", PAYMENT | change)
    assert (reply["id"], reply["meta"], reply["error"]["code"]) == ("t1", {"shop.name": "Zoë"}, "invalid_input")
    assert message in reply["error"]["message"]


def test_unreadable_events_fail_alone_and_become_dead_letters(sources):
    bad = [b"{", b"[1]", b"", b"\xff\xfe", b'{"txn": [1]}', b'{"card": 5}', b'{"x":' + b"[" * 100_000]
    places = [sources.send("plain", value, headers=[("batch", b"unreadable")]).offset for value in bad]
    sources.send("plain", PAYMENT)
    replies = {reply["id"]: reply for reply in sources.next("plain", len(bad) + 1)}
    assert replies.pop("t1")["status"] == "ok"
    assert list(replies) == [f"{sources.topic('plain')}:0:{offset}" for offset in places]
    assert {reply["error"]["code"] for reply in replies.values()} == {"malformed_request"}

    def letters():
        return [letter for letter in sources.service.dead_letters() if letter.header("batch") == b"unreadable"]

    wait_for(lambda: len(letters()) == len(bad))
    assert [(letter.raw, letter.header("inferstream-format")) for letter in letters()] == [
        (value, b"source:plain") for value in bad
    ]


def test_missing_stands_in_only_for_the_fields_it_names(sources):
    assert sources.ask("lenient", PAYMENT | {"card": {"foreign": 0}})["output"]["y"]["data"] == [3, -2, 0]
    assert sources.ask("lenient", PAYMENT | {"amount": None})["output"]["y"]["data"] == [None, 40, 2]
    assert "'card.foreign'" in sources.ask("lenient", PAYMENT | {"card": {}})["error"]["message"]


def test_messagepack_is_answered_in_messagepack(sources):
    reply = sources.ask("packed", msgpack.packb(PAYMENT))
    assert (reply.is_json, reply["meta"]) == (False, {"shop.name": "Zoë"})
    assert reply["output"]["total"]["data"] == b"\x00\x00\xb4\x41"  # 22.5


def test_sources_share_a_topic_but_a_redriven_letter_is_for_one(sources):
    sources.send("shared", PAYMENT)
    assert sources.next("shared")[0]["output"]["total"]["data"] == [22.5]
    assert sources.next("sibling")[0]["output"]["length"]["data"] == [4]
    redriven = [("inferstream-origin", b"shared:0:7"), ("inferstream-format", b"source:sibling")]
    sources.send("shared", PAYMENT, key=b"k", headers=redriven)
    sources.send("shared", PAYMENT | {"txn": "t2"}, key=b"k")
    again, _ = sources.next("sibling", 2)
    assert (again["id"], again.headers) == ("shared:0:7", [])
    assert sources.next("shared")[0]["id"] == "t2"


def test_a_tombstone_waits_for_the_result_before_it(sources):
    for event in (PAYMENT | {"amount": 300}, None, PAYMENT):
        sources.send("plain", event, key=b"document")
    slow, tombstone, last = sources.next("plain", 3)
    assert (slow["output"]["y"]["data"][0], last["output"]["y"]["data"][0]) == (600, 3)
    assert (tombstone.key, tombstone.raw) == (b"document", None)


def test_a_transform_may_skip_or_fail_one_event(sources):
    for event in ({"kind": "refund"}, {"card": "x"}, {"card": "7"}, {"kind": "refund"}):
        last = sources.send("custom", event, key=b"k")
    failed, scored = sources.next("custom", 2)
    assert "invalid literal" in failed["error"]["message"]
    assert scored["output"]["total"]["data"] == [10]
    service = sources.service

    def committed():
        return {tp.topic: at.offset for tp, at in service.admin.list_group_offsets(service.name)[service.name].items()}

    wait_for(lambda: committed().get(sources.topic("custom")) == last.offset + 1)


def test_a_pointer_only_source_copies_no_data(sources):
    secret = uuid.uuid4().hex
    sources.send("private", {"txn": "a", "card": f"card {secret}"}, key=secret.encode(), headers=[(secret, b"")])
    sources.send("private", {"txn": "b", "card": "400"})  # which the model quotes
    replies = sources.next("private", 2)
    letters = sources.service.read(sources.topic("private.dead"), 2)
    assert [reply["error"]["code"] for reply in replies] == ["invalid_input"] * 2
    assert [(letter.raw, letter.key, letter.header("inferstream-source").decode()) for letter in letters] == [
        (None, None, f"{sources.topic('private')}:0:{offset}") for offset in (0, 1)
    ]
    written = f"{letters} {[reply.raw for reply in replies]} {sources.service.workers[0].output()}"
    assert secret not in written
    assert "400.0" not in written


def test_stale_frames_are_not_decoded_unless_redriven(sources):
    Image.new("RGB", (16, 16), "blue").save(frame := io.BytesIO(), "JPEG")
    long_ago = {"timestamp_ms": int(time.time() * 1000) - 61_000}
    fresh = sources.ask("camera", frame.getvalue())
    assert (fresh.is_json, fresh["output"]["category"], len(fresh["output"]["top"])) == (True, "blue", 2)
    assert sources.ask("camera", b"no picture", **long_ago)["error"]["code"] == "deadline_exceeded"
    assert sources.ask("camera", None, key=b"k", **long_ago).raw is None
    redriven = sources.ask("camera", frame.getvalue(), headers=[("inferstream-origin", b"c:0:1")], **long_ago)
    assert (redriven["id"], redriven["status"]) == ("c:0:1", "ok")


@pytest.mark.parametrize(
    ("value", "text"), [("naïve".encode(), "naïve"), ("a\n".encode("utf-8-sig"), "a\n"), (b"", "")]
)
def test_bare_text(sources, value, text):
    assert sources.ask("texts", value)["output"]["same"]["data"] == [text]


def test_text_that_is_not_utf8_is_refused(sources):
    assert "not UTF-8" in sources.ask("texts", "naïve".encode("latin-1"))["error"]["message"]


def test_null_header_values_are_passed_on_and_a_null_without_a_key_deletes_nothing(sources):
    producer = Producer({"bootstrap.servers": sources.service.bootstrap_servers})
    producer.produce(sources.topic("plain"), json.dumps(PAYMENT), headers=[("empty", None)])
    producer.produce(sources.topic("plain"), None)
    producer.flush()
    replies = {reply["status"]: reply for reply in sources.next("plain", 2)}
    assert (replies["ok"].headers, replies["error"]["error"]["code"]) == ([("empty", None)], "malformed_request")


def test_start_says_where_a_new_group_begins(sources):
    assert sources.ask("latest", PAYMENT)["id"] == "t1"
    assert sources.next("timed")[0]["id"] == "recent"


def test_a_partition_added_to_a_latest_source_is_read_whole(sources):
    service, topic = sources.service, sources.topic("latest")
    answered = len(service.read(f"{topic}.out"))
    service.admin.create_partitions({topic: 2})
    producer = Producer({"bootstrap.servers": service.bootstrap_servers})
    wait_for(lambda: len(producer.list_topics(topic).topics[topic].partitions) == 2)
    producer.produce(
        topic, json.dumps(PAYMENT | {"txn": "added"}), partition=1, timestamp=int(time.time() - 3600) * 1000
    )
    producer.flush()
    assert service.read(f"{topic}.out", answered + 1, 30)[-1]["id"] == "added"
