"""What is sent, the model that answers it, and what a right answer is."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import numpy as np

from benchmarks import engines
from benchmarks.rig import Model, Record


class WrongReplyError(Exception):
    pass


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise WrongReplyError(otherwise)


class Reply(msgspec.Struct):
    id: str
    status: str
    model: str | None = None
    output: msgspec.Raw = msgspec.Raw()
    error: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Request `number` carries input `number % variants`, so a reply that went to a neighbour is seen to be wrong."""

    count: int
    variants: int
    encoding: str = "msgpack"
    partitions: int = 4
    reply_topics: int = 1
    compression: str = "none"
    models: int = 1
    """How many models the requests are spread over."""
    malformed_every: int = 0
    routed: bool = False
    """Whether a header names the reply's partition, as with our own clients and Spring's."""
    path = "/v1/infer"
    """Where it is posted, in the cases over HTTP."""

    @property
    def model(self) -> Model:
        raise NotImplementedError

    @property
    def table(self) -> dict[str, Any]:
        """The model's table in inferstream's configuration."""
        return {}

    @property
    def rival_settings(self) -> dict[str, str]:
        """For rivals/work.py."""
        return {"WORKLOAD": self.encoding}

    def input(self, variant: int) -> dict[str, Any]:
        raise NotImplementedError

    def verify(self, variant: int, output: Any) -> None:
        raise NotImplementedError

    def topics(self, run: str) -> tuple[str, str]:
        """The request topic and the first reply topic of a run."""
        return f"{run}.requests", f"{run}.replies"

    @property
    def shares_backlog(self) -> bool:
        """Whether several runs can read one request topic, since nothing ties it to their reply topics."""
        return self.reply_topics == 1

    def tables(self, requests: str, replies: str) -> dict[str, Any]:
        """inferstream's configuration, but for the servers."""
        return {
            "topics": {"requests": [requests], "replies": replies, "allowed_replies": [f"{replies}.*"]},
            "models": {name: {"triton_model": self.model.name, **self.table} for name in self.names},
        }

    @cached_property
    def names(self) -> list[str]:
        return [self.model.name] + [f"{self.model.name}-{n}" for n in range(1, self.models)]

    def key(self, number: int) -> bytes:
        return b"k%d" % number

    def input_of(self, number: int) -> Any:
        return self._inputs[number % self.variants]

    def value(self, number: int, replies: str) -> bytes:
        request = {"id": f"r{number}", "model": self.names[number % self.models]}
        if topic := number % self.reply_topics:
            request["reply_to"] = f"{replies}.{topic}"
        if not self._is_malformed(number):
            request["input"] = self.input_of(number)
        return self._codec.encode(request)

    def record(self, number: int, replies: str = "") -> Record:
        routing = [("kafka_replyPartition", (number % 4).to_bytes(4))] if self.routed else []
        return Record(self.value(number, replies), self.key(number), [("caller", b"c%d" % number), *routing])

    def check(self, number: int, record: Record) -> None:
        reply = self._decoder.decode(record.value)
        require(reply.id == f"r{number}", "wrong id")
        require(("caller", b"c%d" % number) in (record.headers or ()), "wrong header")
        if self._is_malformed(number):
            return require(reply.error and reply.error["code"] == "malformed_request", "not malformed_request")
        require(reply.status == "ok" and reply.model == self.names[number % self.models], "wrong status or model")
        if (answer := (number % self.variants, bytes(reply.output))) not in self._verified:
            self.verify(answer[0], self._codec.decode(answer[1]))
            self._verified.add(answer)

    def _is_malformed(self, number: int) -> bool:
        return bool(self.malformed_every) and (number + 1) % self.malformed_every == 0

    @cached_property
    def _codec(self) -> Any:
        return getattr(msgspec, self.encoding)

    @cached_property
    def _decoder(self) -> Any:
        return self._codec.Decoder(Reply)

    @cached_property
    def _inputs(self) -> list[msgspec.Raw]:
        encode = (lambda value: json.dumps(value).encode()) if self.encoding == "json" else self._codec.encode
        return [msgspec.Raw(encode(self.input(variant))) for variant in range(self.variants)]

    @cached_property
    def _verified(self) -> set[tuple[int, bytes]]:
        return set()


def values_of(tensor: dict[str, Any]) -> np.ndarray:
    require(tensor["datatype"] == "FP32", "wrong datatype")
    data = tensor["data"]
    return (np.frombuffer(data, "<f4") if isinstance(data, bytes) else np.float32(data)).reshape(tensor["shape"])


def require_close(found: np.ndarray, expected: np.ndarray, tolerance: float = 1e-4) -> None:
    is_close = found.shape == expected.shape and abs(found - expected).max() <= tolerance
    require(is_close, "wrong values")


@dataclass(frozen=True, kw_only=True)
class Floats(Workload):
    """`width` floats in, 4 out."""

    variants: int = 5003
    width: int = 32
    engine: str = "linear"

    @property
    def model(self) -> Model:
        batch = engines.BUSY_BATCH if self.engine == "busy" else 1024 if self.width < 1000 else 4
        return Model(
            f"{self.engine}{self.width}", self.engine, batch, {"x": ("FP32", [self.width])}, {"y": ("FP32", [4])}
        )

    @cached_property
    def x(self) -> np.ndarray:
        return np.random.default_rng(0).standard_normal((self.variants, self.width), np.float32)

    @cached_property
    def y(self) -> np.ndarray:
        return engines.linear(self.x)["y"]

    def input(self, variant: int) -> dict[str, Any]:
        if self.encoding == "json":
            return {"x": self.x[variant].tolist()}
        return {"x": {"datatype": "FP32", "shape": [self.width], "data": self.x[variant].tobytes()}}

    def verify(self, variant: int, output: Any) -> None:
        require_close(values_of(output["y"]), self.y[variant])


@dataclass(frozen=True, kw_only=True)
class Rows(Floats):
    """MessagePack requests that each hold several rows."""

    rows: int

    def input(self, variant: int) -> dict[str, Any]:
        x = self.x[self._rows(variant)]
        return {"x": {"datatype": "FP32", "shape": x.shape, "data": x.tobytes()}}

    def verify(self, variant: int, output: Any) -> None:
        require_close(values_of(output["y"]), self.y[self._rows(variant)])

    def _rows(self, variant: int) -> np.ndarray:
        return (variant + np.arange(self.rows)) % self.variants


@dataclass(frozen=True, kw_only=True)
class Copies(Floats):
    """For the loop that only copies each record."""

    @property
    def rival_settings(self) -> dict[str, str]:
        return {"WORKLOAD": "copy"}

    def check(self, number: int, record: Record) -> None:
        require(record == self.record(number), "no copy of the request")
