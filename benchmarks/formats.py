"""Workloads in wire formats other than our own: users' events, and the requests of other servers."""

import base64
import io
import json
import threading
from dataclasses import dataclass
from functools import cache, cached_property
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import fastavro
import msgspec
import numpy as np
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message_factory import GetMessages
from tritonclient.grpc import InferResult
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

from benchmarks.rig import Record
from benchmarks.tasks import Classification
from benchmarks.workloads import Floats, require, require_close, values_of

FEATURES = [f"feature_{n}" for n in range(32)]
_TYPES = {"id": "string"} | {f"note_{n}": ["string", "long", "boolean"][n % 3] for n in range(17)}
_TYPES |= dict.fromkeys(FEATURES, "double")
_AVRO = {"type": "record", "name": "Event", "fields": [{"name": name, "type": type} for name, type in _TYPES.items()]}
_PROTO_TYPES = {"string": "TYPE_STRING", "long": "TYPE_INT64", "boolean": "TYPE_BOOL", "double": "TYPE_DOUBLE"}
_PROTO_FIELDS = [{"name": name, "number": n, "type": _PROTO_TYPES[_TYPES[name]]} for n, name in enumerate(_TYPES, 1)]
_PROTO = FileDescriptorProto(name="event", syntax="proto3", message_type=[{"name": "Event", "field": _PROTO_FIELDS}])
_SCHEMAS = {"avro": json.dumps(_AVRO), "protobuf": base64.b64encode(_PROTO.SerializeToString()).decode()}


def _source_tables(tables: dict[str, Any], **source: Any) -> dict[str, Any]:
    """`tables`, with a source in place of the request topic."""
    (requests,), replies, (model,) = tables["topics"]["requests"], tables["topics"]["replies"], tables["models"]
    source |= {"topic": requests, "start": "earliest", "model": model, "to": replies}
    return tables | {"topics": {"requests": [], "replies": replies}, "sources": {"events": source}}


@dataclass(frozen=True, kw_only=True)
class Events(Floats):
    """A company's own events of 50 fields, 32 of which the model takes."""

    encoding: str = "json"

    @property
    def rival_settings(self) -> dict[str, str]:
        return {"WORKLOAD": "events", "EVENTS": self.encoding}

    def tables(self, requests: str, replies: str) -> dict[str, Any]:
        return _source_tables(super().tables(requests, replies), value=self.encoding, id="id", input={"x": FEATURES})

    def event(self, number: int) -> dict[str, Any]:
        return {"id": f"r{number}"} | self._fields[number % self.variants]

    def value(self, number: int, replies: str) -> bytes:
        if self.encoding == "json":
            return b'{"id": "r%d", %s' % (number, bytes(self.input_of(number))[1:])
        return self._codec.encode(self.event(number))

    def input(self, variant: int) -> dict[str, Any]:
        others = {f"note_{n}": [f"text {variant}", variant * n, n % 2 == 0][n % 3] for n in range(17)}
        return others | {name: round(x, 6) for name, x in zip(FEATURES, self.x[variant].tolist(), strict=True)}

    @cached_property
    def _fields(self) -> list[dict[str, Any]]:
        return list(map(self.input, range(self.variants)))


@dataclass(frozen=True, kw_only=True)
class RegisteredEvents(Events):
    """The same in Avro or Protobuf, behind the id of their schema. They are answered in JSON."""

    kind: str

    @property
    def rival_settings(self) -> dict[str, str]:
        return {"WORKLOAD": "events", "EVENTS": self.kind, "SCHEMA": _SCHEMAS[self.kind]}

    def tables(self, requests: str, replies: str) -> dict[str, Any]:
        tables = super().tables(requests, replies) | {"schema_registry": {"url": _registry(self.kind)}}
        tables["sources"]["events"]["value"] = self.kind
        return tables

    def value(self, number: int, replies: str) -> bytes:
        if self.kind == "protobuf":
            return b"\0\0\0\0\1\0" + self._schema(**self.event(number)).SerializeToString()
        fastavro.schemaless_writer(file := io.BytesIO(), self._schema, self.event(number))
        return b"\0\0\0\0\1" + file.getvalue()

    @cached_property
    def _schema(self) -> Any:
        return GetMessages([_PROTO])["Event"] if self.kind == "protobuf" else fastavro.parse_schema(_AVRO)


@cache
def _registry(kind: str) -> str:
    """The address of a stand-in that has one schema. A worker asks for it once, so a real one would be no slower."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            body = json.dumps({"schemaType": kind.upper(), "schema": _SCHEMAS[kind]})
            self.wfile.write(f"HTTP/1.0 200 OK\r\n\r\n{body}".encode())

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


@dataclass(frozen=True, kw_only=True)
class Frames(Classification):
    """Bare image files, as from a camera. Their replies are JSON, and only the key tells whose they are."""

    def tables(self, requests: str, replies: str) -> dict[str, Any]:
        return _source_tables(super().tables(requests, replies), value="image")

    def value(self, number: int, replies: str) -> bytes:
        return self.picture(number % self.variants)

    def check(self, number: int, record: Record) -> None:
        self.verify(number % self.variants, json.loads(record.value)["output"])


@dataclass(frozen=True, kw_only=True)
class MlserverRequests(Floats):
    """The Open Inference Protocol in JSON, whose replies take their id from the key and drop the request's headers."""

    encoding: str = "json"

    def tables(self, requests: str, replies: str) -> dict[str, Any]:
        formats = {"mlserver": {"input": requests, "output": replies, "errors": f"{replies}.errors"}}
        topics = {"requests": [], "replies": replies, "create": True}
        return super().tables(requests, replies) | {"topics": topics, "formats": formats}

    def input(self, variant: int) -> dict[str, Any]:
        return {
            "inputs": [{"name": "x", "datatype": "FP32", "shape": [1, self.width], "data": self.x[variant].tolist()}]
        }

    def record(self, number: int, replies: str = "") -> Record:
        return Record(bytes(self.input_of(number)), self.key(number), [("mlserver-model", self.model.name.encode())])

    def check(self, number: int, record: Record) -> None:
        reply = self._codec.decode(record.value)
        require(reply["id"] == f"k{number}", "wrong id")
        require_close(values_of(reply["outputs"][0]), self.y[None, number % self.variants])


@dataclass(frozen=True, kw_only=True)
class SeldonRequests(Floats):
    """The Open Inference Protocol in protobuf, with raw contents."""

    shares_backlog = False

    @property
    def rival_settings(self) -> dict[str, str]:
        return {"WORKLOAD": "seldon"}

    def topics(self, run: str) -> tuple[str, str]:
        stem = f"seldon.{run}.model.{self.model.name}"
        return f"{stem}.inputs", f"{stem}.outputs"

    def tables(self, requests: str, replies: str) -> dict[str, Any]:
        formats = {"seldon": {"namespace": requests.split(".")[1]}}
        topics = {"requests": [], "replies": replies, "create": True}
        return super().tables(requests, replies) | {"topics": topics, "formats": formats}

    def value(self, number: int, replies: str) -> bytes:
        x, data = {"name": "x", "datatype": "FP32", "shape": [1, self.width]}, self.x[number % self.variants].tobytes()
        return ModelInferRequest(id=f"r{number}", inputs=[x], raw_input_contents=[data]).SerializeToString()

    def check(self, number: int, record: Record) -> None:
        response = ModelInferResponse.FromString(record.value)
        require(response.id == f"r{number}", "wrong id")
        require(("caller", b"c%d" % number) in (record.headers or ()), "wrong header")
        require_close(InferResult(response).as_numpy("y"), self.y[None, number % self.variants])


@dataclass(frozen=True, kw_only=True)
class CortexWork(Floats):
    """Over HTTP, with tensors in hexadecimal. Its replies have no id."""

    path = "/v1/cortex"
    alias = "0x" + "11" * 20

    def value(self, number: int, replies: str) -> bytes:
        data = self.x[number % self.variants].tobytes().hex()
        return msgspec.json.encode({"type": 2, "model": self.alias, "input": f"0x{data}"})

    def check(self, number: int, record: Record) -> None:
        data = bytes.fromhex(msgspec.json.decode(record.value)["data"][2:])
        require_close(np.frombuffer(data, "<f4"), self.y[number % self.variants])
