"""What must hold whichever way a request comes, on one worker that reads every format."""

import json
import time

import pytest

from tests.harness import wait_for
from tests.http.test_infer import infer
from tests.replay.kit import call, lines

SECRET = b"hunter2-hunter2"
CREDENTIALS = [
    (name, SECRET)
    for name in ("authorization", "Proxy-Authorization", "Cookie", "X-API-Key", "x-amz-security-token", "accessToken")
]
HARMLESS = [("correlation-token", b"1"), ("idempotency-key", b"2"), ("authorization_code", b"3"), ("author", b"4")]
TRANSFORM = f"""
def features(event):
    if event["kind"] == "lookup":
        raise ConnectionError("postgres://me:{SECRET.decode()}@features")
    if event["kind"] == "exit":
        raise SystemExit("{SECRET.decode()}")
    raise ValueError("no such kind")
"""
FEATURES = [f"payload.after.{name}" for name in "abc"]


@pytest.fixture(scope="module")
def service(deploy_for_module, scorer):
    service = deploy_for_module(
        models={"scorer": scorer}, topics={"create": True, "partitions": 1}, web={"infer": True}
    )
    name = service.name
    (service.config.parent / "features.py").write_text(TRANSFORM)
    tables = {
        "plain": {"input": {"x": "x"}},
        "changes": {"input": {"x": FEATURES}, "missing": float("nan")},
        "custom": {"transform": "./features.py:features"},
        "private": {"transform": "./features.py:features", "pointer_only": True},
        "misspelt": {
            "input": {"x": ["a", "b", "cc"]},
            "missing": {"cc": 0},
            "id": "txm",
            "keep": ["shop", "card.nmae"],
        },
        "fresh": {"input": {"x": "x"}, "max_age": "1h"},
    }
    common = {"to": service.replies_topic, "start": "earliest", "model": "scorer"}
    service.tables["sources"] = {key: common | {"topic": f"{name}.{key}"} | table for key, table in tables.items()}
    service.tables["formats"] = {
        "mlserver": {"input": f"{name}.mlserver", "output": service.replies_topic, "errors": f"{name}.errors"},
        "seldon": {"prefix": name},
    }
    service.write_config()
    service.start()
    return service


def ask(service, source, event, **record):
    return service.ask(event, encoding="json", topic=f"{service.name}.{source}", **record)


def under(service, topic, key):
    """The first record with `key`."""
    service.producer.flush()
    return wait_for(lambda: [record for record in service.read(topic) if record.key == key])[0]


@pytest.mark.parametrize("format", ["native", "source", "mlserver", "seldon"])
def test_credentials_in_headers_go_no_further(service, format):
    name, replies = service.name, service.replies_topic
    seldon = f"{name}.default.model.scorer"
    topic, results, errors = {
        "native": (service.requests, replies, replies),
        "source": (f"{name}.plain", replies, replies),
        "mlserver": (f"{name}.mlserver", replies, f"{name}.errors"),
        "seldon": (f"{seldon}.inputs", f"{seldon}.outputs", f"{name}.default.errors.errors"),
    }[format]
    good, bad = f"{format}-good".encode(), f"{format}-bad".encode()
    for key, x in (good, [1, 2, 3]), (bad, [1]):
        tensors = {"inputs": [{"name": "x", "shape": [len(x)], "datatype": "FP32", "data": x}]}
        value = {"native": {"model": "scorer", "input": {"x": x}}, "source": {"x": x}}.get(format, tensors)
        headers = [*CREDENTIALS, *HARMLESS, ("mlserver-model", b"scorer")]
        service.send(value, encoding="json", topic=topic, key=key, headers=headers)
    result, error = under(service, results, good), under(service, errors, bad)
    letter = under(service, service.dead_topic, bad)
    assert (result.header("inferstream-error"), error.header("inferstream-error")) == (None, b"invalid_input")
    assert SECRET.decode() not in f"{result} {error} {letter}"
    for record in [letter] if format == "mlserver" else [result, error, letter]:
        assert record.headers[: len(HARMLESS)] == HARMLESS
    assert letter.header("inferstream-omitted") == b"headers"


def test_credentials_in_an_older_letter_are_neither_shown_nor_redriven(service):
    request = {"model": "scorer", "input": {"x": [1, 2, 3]}}
    notes = [("inferstream-error", b"unknown_model"), ("inferstream-source", f"{service.requests}:0:999".encode())]
    sent = service.send(request, topic=service.dead_topic, key=b"older", headers=[*CREDENTIALS, *HARMLESS, *notes])
    place = f"0:{sent.get(10).offset}"
    assert json.loads(call(service, "dead-letters", "show", place).stdout)["headers"] == [
        [name, value.decode()] for name, value in HARMLESS
    ]
    call(service, "dead-letters", "redrive", place)
    assert under(service, service.requests, b"older").headers[:-1] == HARMLESS
    assert under(service, service.replies_topic, b"older")["status"] == "ok"


@pytest.mark.parametrize(
    ("deadline", "unit"),
    [
        (lambda now: int(now) + 60, "seconds"),
        (lambda now: now + 60, "seconds"),
        (lambda now: 5000, "duration"),
        (lambda now: int(now * 1e6), "microseconds"),
        (lambda now: int(now * 1e9), "nanoseconds"),
    ],
)
def test_a_deadline_in_another_unit_is_malformed(service, deadline, unit):
    request = {"model": "scorer", "id": "d", "input": {"x": [1, 2, 3]}, "deadline_ms": deadline(time.time())}
    replies = [service.ask(request, encoding=encoding) for encoding in ("json", "msgpack")]
    for reply in *replies, infer(service.workers[0], request).body:
        assert (reply["id"], reply["error"]["code"]) == ("d", "malformed_request")
        assert all(word in reply["error"]["message"] for word in ("milliseconds", unit))
    letter = under(service, service.dead_topic, replies[0].key)
    assert (
        service.ask(letter.raw, headers=[("inferstream-origin", b"in:0:1")])["status"] == "ok"
    )  # as a re-drive sends it


def test_the_largest_integer_is_a_deadline_that_never_comes(service):
    assert service.ask({"model": "scorer", "input": {"x": [1, 2, 3]}, "deadline_ms": 2**63 - 1})["status"] == "ok"


def test_a_timestamp_in_seconds_is_not_taken_for_an_old_event(service):
    reply = ask(service, "fresh", {"x": [1, 2, 3]}, timestamp_ms=int(time.time()))
    assert (reply["error"]["code"], "seconds" in reply["error"]["message"]) == ("malformed_request", True)
    assert under(service, service.dead_topic, reply.key)


@pytest.mark.parametrize("source", ["custom", "private"])
@pytest.mark.parametrize("kind", ["lookup", "exit"])
def test_a_transform_tells_callers_only_its_value_errors(service, source, kind):
    reply = ask(service, source, {"kind": kind})
    assert (reply["error"]["code"], reply["error"]["retryable"]) == ("inference_failed", True)
    refused = ask(service, source, {"kind": "other"})["error"]
    assert (refused["code"], "no such kind" in refused["message"]) == ("invalid_input", source == "custom")
    letter = under(service, service.dead_topic, reply.key) if source == "custom" else None
    assert SECRET.decode() not in f"{reply} {letter}"


@pytest.mark.parametrize("after", [None, {}, {"id": 4, "a": None, "b": None, "c": None}])
def test_an_event_with_none_of_its_features_is_an_error(service, after):
    deletion = {"payload": {"before": {"id": 4, "a": 12.5, "b": 2, "c": 0.5}, "after": after, "op": "d"}}
    error = ask(service, "changes", deletion)["error"]
    assert (error["code"], "none of" in error["message"]) == ("invalid_input", True)
    assert ask(service, "changes", {"payload": {"after": {"b": 0}}})["output"]["y"]["data"] == [None, 0, None]


def test_the_log_names_the_paths_that_match_no_event(service):
    event = {"txn": "t", "a": 1, "b": 2, "c": 3, "shop": None, "card": {"name": "n"}}
    service.ask_all([event] * 120, encoding="json", topic=f"{service.name}.misspelt")
    said = [line for line in service.workers[0].output().splitlines() if "matched no event" in line]
    assert sorted(line.split("'")[1] for line in said if "sources.misspelt" in line) == ["card.nmae", "cc", "txm"]


@pytest.mark.parametrize("command", [[], ["list"], ["redrive"]])
def test_a_mistyped_filter_is_an_error(service, command):
    assert "'scorer'" in call(service, "dead-letters", *command, "--model", "scorre", status=1).stderr
    topic = service.requests
    assert repr(topic) in call(service, "dead-letters", *command, "--topic", topic + "n", status=1).stderr


def test_a_filter_may_name_what_only_the_letters_know(service):
    notes = {"error": b"invalid_input", "source": b"retired.topic:0:1", "model": b"retired"}
    service.send(b"{}", topic=service.dead_topic, headers=[(f"inferstream-{name}", v) for name, v in notes.items()])
    arguments = "dead-letters", "list", "--json", "--model", "retired", "--topic", "retired.topic"
    assert len(lines(call(service, *arguments).stdout)) == 1
    assert not call(service, *arguments, "--code", "too_large").stdout
