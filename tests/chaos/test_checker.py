"""The checker is shown each way in which a worker could go wrong."""

from types import SimpleNamespace

import msgpack
import pytest

from tests.chaos import checker, traffic
from tests.chaos.sender import Sent

Y = b"\1\0\0\0"
KINDS = traffic.QUICK, traffic.QUICK, traffic.INVALID, traffic.SLOW, traffic.SLOW


def record(number, value, key=b"1", partition=0, headers=()):
    headers = [("n", b"%d" % number), *headers]
    return SimpleNamespace(value=value, key=key, headers=headers, partition=partition, offset=0)


def reply(number, fields, topic="out", **place):
    return topic, record(number, msgpack.packb({"id": number, "model": KINDS[number].model, **fields}), **place)


def result(number, data=Y, **place):
    return reply(number, {"status": "ok", "output": {"y": {"shape": [1], "data": data}}}, **place)


def failure(number, code, *, retryable=False, message="", kept=b"request"):
    """An error event and its dead letter."""
    error = {"code": code, "retryable": retryable, "message": message}
    named = {"error": code, "retryable": str(retryable).lower(), "message": ""}
    headers = [(f"inferstream-{name}", text.encode()) for name, text in named.items()]
    return [reply(number, {"status": "error", "error": error}), ("dead", record(number, kept, headers=headers))]


RIGHT = [[result(0)], [result(1)], failure(2, "invalid_input"), [result(3)], [result(4)]]
CASES = {
    "all is well": ({}, []),
    "no reply, though committed": ({0: []}, [checker.LOST]),
    "no reply, and not committed": ({4: []}, [checker.STALLED]),
    "no dead letter": ({2: RIGHT[2][:1]}, [checker.LOST]),
    "another result": ({0: [result(0, bytes(4))]}, [checker.WRONG]),
    "another key": ({0: [result(0, key=b"2")]}, [checker.WRONG]),
    "another topic": ({0: [result(0, topic="out.side")]}, [checker.WRONG]),
    "another code": ({2: failure(2, "too_large")}, [checker.WRONG]),
    "other bytes in the dead letter": ({2: failure(2, "invalid_input", kept=b"other")}, [checker.WRONG]),
    "a result for a bad request": ({2: [result(2)]}, [checker.WRONG]),
    "an unreadable reply": ({0: [("out", record(0, b"\xc1"))]}, [checker.WRONG, checker.LOST]),
    "two replies": ({0: RIGHT[0] * 2}, [checker.REPEATED]),
    "two dead letters": ({2: RIGHT[2] + RIGHT[2][1:]}, [checker.REPEATED]),
    "overtaken": ({0: RIGHT[1], 1: RIGHT[0]}, [checker.OUT_OF_ORDER]),
    "a late repeat, read first": ({0: RIGHT[1], 1: [result(0), result(0, partition=1)]}, [checker.REPEATED]),
    "failed for good": ({0: failure(0, "inference_failed")}, [checker.FAILED]),
    "unavailable for good": ({3: failure(3, "model_unavailable")}, [checker.FAILED]),
    "a healthy model": ({1: failure(1, "model_unavailable", retryable=True)}, [checker.RETRYABLE]),
    "during its outage": ({3: failure(3, "model_unavailable", retryable=True)}, [checker.EXCUSED]),
    "after its outage": ({4: failure(4, "model_unavailable", retryable=True)}, [checker.RETRYABLE]),
    "a secret": ({2: failure(2, "invalid_input", message="the password")}, [checker.LEAKED]),
}


@pytest.mark.parametrize(("changes", "expected"), CASES.values(), ids=CASES)
def test_the_checker_finds(changes, expected):
    sent, findings = Sent(), checker.Findings()
    for number, kind in enumerate(KINDS):
        sent.add(traffic.Request(kind, 1, {}, traffic.digest([1], Y)), b"request", generation=0)
        sent.written(number, partition=0, offset=number)
    judge = checker.Checker(sent, [b"password"], findings)
    judge.outages.append(("slow", range(4)))
    for number, right in enumerate(RIGHT):
        for topic, each in changes.get(number, right):
            judge.take(topic, each)
    judge.finish(committed={(0, 0): 4})
    assert {name: findings[name] for name in checker.FINDINGS if findings[name]} == dict.fromkeys(expected, 1)
