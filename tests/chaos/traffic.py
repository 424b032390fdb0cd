"""The requests of a run, and how each may end. Every generator draws from the `random.Random` that it is given."""

import zlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tests.chaos.models import SECRET, WIDTH

KEYS = 500
SMALL = 24
"""The bytes of input that make a request of about 100."""
REPLY_TOPICS = {"out.side": {}, "out.probe": {}, "out.recreated": {}, "out.small": {"max.message.bytes": "1000"}}
UNWRITABLE_TOPICS = {"out.tiny": {"max.message.bytes": "1"}}
QUOTES = ["timeout expired", "Exceeds maximum queue size", "Request for unknown model", "shared memory region"]


@dataclass(frozen=True)
class Kind:
    """What the checker knows of a request. It is good if it has no `errors`."""

    name: str
    model: str
    errors: tuple[str, ...] = ()
    """The codes that it may be answered with."""
    may_succeed: bool = False
    """Despite its `errors`."""
    retryable: bool | None = None
    """What its error must say, if only one is right."""
    reply_to: str | None = None
    """The topic's name, after the deployment's prefix."""
    may_vanish: bool = False


_MODEL_FAILED = "inference_failed", "model_unavailable"
_NOT_DELIVERED = "reply_topic_refused", "too_large"

QUICK, SLOW, PICKY, WIDE, CODED = (Kind("good", model) for model in ("quick", "slow", "picky", "wide", "coded"))
ELSEWHERE = Kind("good, with reply_to", "quick", reply_to="out.side")
PROBE = Kind("good, behind a hung model", "quick", reply_to="out.probe")
TO_RECREATED = Kind("good, with a reply_to that is re-created", "quick", reply_to="out.recreated")
DOOMED = Kind("good, on a topic that is deleted", "quick", may_vanish=True)
INVALID = Kind("text for a number", "quick", ("invalid_input",), retryable=False)
FAILING = Kind("failing row", "picky", _MODEL_FAILED)
QUOTED = Kind("failing row that is quoted", "picky", _MODEL_FAILED)
REFUSED = Kind("refused row that is quoted", "picky", ("invalid_input", *_MODEL_FAILED))
BROKEN_VERSION = Kind("broken version", "picky", _MODEL_FAILED, retryable=True)
UNKNOWN_VERSION = Kind("unknown version", "picky", ("unknown_model",))
LONG_LIST = Kind("long list", "quick", ("too_large",), may_succeed=True)
TOO_WIDE = Kind("too many wide rows", "wide", ("too_large",), retryable=False)
CODEC_TEXTS = {
    "reject": Kind("codec rejects", "coded", ("invalid_input",), retryable=False),
    "raise in encode": Kind("codec raises in encode", "coded", ("inference_failed",), retryable=True),
    "raise in decode": Kind("codec raises in decode", "coded", ("inference_failed",), retryable=True),
    "return an object": Kind("codec returns an object", "coded", ("invalid_output",)),
    "return complex numbers": Kind("codec returns complex numbers", "coded", ("invalid_output",)),
}
BAD_REPLY_TOPICS = [
    Kind(f"reply_to {topic}", "quick", _NOT_DELIVERED, reply_to=topic)
    for topic in ("out.missing", "out.no such name", "out.tiny", "out.small", "forbidden", "in")
]


class Request(NamedTuple):
    kind: Kind
    key: int
    """0 stands for no key."""
    fields: dict
    answer: int = 0
    """The `digest` of the right output."""
    is_json: bool = False
    headers: tuple = ()


def digest(shape, data):
    """Of a UINT32 tensor, whose `data` is little-endian bytes."""
    return zlib.crc32(data, zlib.crc32(repr(list(shape)).encode()))


def _checksum(data):
    return digest([1], zlib.crc32(data).to_bytes(4, "little"))


def row(chance, kind, key, size=SMALL, text="", **fields):
    """A request whose one row begins with `text`, which tells the model `picky` what to do."""
    data = f"{text};".encode()
    data += chance.randbytes(max(0, size - len(data)))
    tensor = {"datatype": "UINT8", "shape": [len(data)], "data": data}
    return Request(kind, key, {"input": {"x": tensor}, **fields}, _checksum(data))


def _json_row(chance, kind, key, size):
    data = chance.randbytes(size)
    return Request(kind, key, {"input": {"x": list(data)}}, _checksum(data), is_json=True)


def _wide_rows(chance, kind, key, count, *, is_json=False):
    x = np.frombuffer(chance.randbytes(count), np.uint8).reshape(count, 1)
    answer = 0 if kind.errors else digest([count, WIDTH], (x + np.arange(WIDTH)).astype("<u4").tobytes())
    return Request(kind, key, {"input": {"x": x.tolist()}}, answer, is_json)


def _text(key, text):
    return Request(CODEC_TEXTS.get(text, CODED), key, {"input": {"text": text}}, _checksum(text.encode()))


def _key(chance):
    return chance.randrange(1, KEYS)


def steady(chance):
    """Small requests without end, nearly all good."""
    while True:
        key, draw = chance.randrange(KEYS), chance.random()
        if draw < 0.002:
            yield Request(INVALID, key, {"input": {"x": ["bad"]}})
        elif draw < 0.0025:
            yield row(chance, FAILING, key, text="fail")
        elif draw < 0.02:
            yield row(chance, PICKY, key)
        elif draw < 0.03:
            yield _text(key, chance.randbytes(8).hex())
        elif draw < 0.04:
            yield row(chance, ELSEWHERE, key)
        elif draw < 0.1:
            yield _json_row(chance, QUICK, key, SMALL)
        else:
            yield row(chance, QUICK if draw < 0.55 else SLOW, key)


def for_each_model(chance):
    """Good requests, with keys enough for every partition."""
    for _ in range(40):
        yield from (row(chance, kind, _key(chance)) for kind in (QUICK, SLOW, PICKY))
    yield _wide_rows(chance, WIDE, _key(chance), 2)
    yield _text(_key(chance), "good")
    yield from (row(chance, TO_RECREATED, _key(chance)) for _ in range(5))


def backlog(chance, kind, key, text=""):
    """More for one partition than a model's share of memory holds."""
    return (row(chance, kind, key, 200_000, text) for _ in range(200))


def failing_backlog(chance):
    key = _key(chance)
    yield from backlog(chance, FAILING, key, "fail")
    yield from (row(chance, kind, key) for kind in (PICKY, QUICK) * 10)


def failing_runs(chance):
    for length in (2, 7, 40, 200):
        key = _key(chance)
        yield from (row(chance, FAILING, key, text="fail") for _ in range(length))
        yield from (row(chance, PICKY, key) for _ in range(20))


def quoted_errors(chance):
    for quote in QUOTES:
        for size in (64, 300_000):  # The larger goes through shared memory.
            key = _key(chance)
            for kind, text in [(QUOTED, f"fail: {quote}"), (REFUSED, f"refuse: {quote}")]:
                yield row(chance, kind, key, size, text)
                yield from (row(chance, PICKY, key, size) for _ in range(3))


def large_requests(chance):
    key = _key(chance)
    for _ in range(7):
        yield row(chance, PICKY, key, 1_200_000)
        yield row(chance, FAILING, key, 1_200_000, "fail")
    for _ in range(40):
        kind, text = chance.choice([(QUICK, ""), (PICKY, ""), (FAILING, "fail")])
        yield row(chance, kind, _key(chance), int(100 * 40_000 ** chance.random()), text)
    yield row(chance, QUICK, key, 5_000_000)
    yield row(chance, FAILING, key, 5_000_000, "fail")
    yield _json_row(chance, LONG_LIST, key, 1_000_000)


def large_failures(chance):
    """Failures that keep hold of their requests add up to more than the limit."""
    key = _key(chance)
    for number in range(100):
        if number % 10 == 0:
            yield row(chance, FAILING, key, 500_000, "fail")
        elif number % 10 < 4:
            yield row(chance, UNKNOWN_VERSION, key, 500_000, version=9)
        else:
            yield row(chance, PICKY, key, 500_000)


def wide_outputs(chance):
    key = _key(chance)
    yield from (_wide_rows(chance, WIDE, key, chance.choice([1, 30, 300, 1500])) for _ in range(40))
    yield _wide_rows(chance, WIDE, key, 300, is_json=True)
    for count, is_json in [(10_000, False), (100_000, False), (100_000, True)]:
        yield _wide_rows(chance, TOO_WIDE, key, count, is_json=is_json)
        yield _wide_rows(chance, WIDE, key, 30)


def broken_version(chance):
    key = _key(chance)
    for number in range(400):
        if number % 20 == 0:
            yield row(chance, BROKEN_VERSION, key, 100_000, version=2)
        else:
            yield row(chance, PICKY, key, 100_000)


def raising_codec(chance):
    for text in [*CODEC_TEXTS] * 5:
        key = _key(chance)
        yield _text(key, text)._replace(headers=(("authorization", f"Bearer {SECRET}".encode()),))
        yield from (_text(key, chance.randbytes(8).hex()) for _ in range(5))


def bad_reply_topics(chance):
    for kind in BAD_REPLY_TOPICS * 5:
        key = _key(chance)
        yield row(chance, kind, key, meta=chance.randbytes(1000).hex())
        yield from (row(chance, good, key) for good in (QUICK, ELSEWHERE) * 3)


BURSTS = {
    burst.__name__: burst
    for burst in (
        *(failing_backlog, failing_runs, quoted_errors, large_requests, large_failures),
        *(wide_outputs, broken_version, raising_codec, bad_reply_topics),
    )
}
