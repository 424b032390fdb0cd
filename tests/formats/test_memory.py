"""`limits.memory` against requests that are small on the wire and large once parsed, and callers that never read."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import msgpack
import numpy as np
import pytest
from confluent_kafka.schema_registry.common.protobuf import _schema_to_str
from google.protobuf import descriptor_pb2, descriptor_pool, text_format
from tritonclient.grpc.service_pb2 import ModelInferRequest

from inferstream.schemas.encoding import protobuf_head
from inferstream.schemas.units import MiB
from tests.chaos.deployment import memory_of
from tests.harness import load_model, wait_for
from tests.http.test_infer import call
from tests.store.kit import metric

LIMIT, COUNT = 64 * MiB, 4_000_000
WIDE = 3_000_000
"""Floats in one response: 12 MB."""
AVRO = {"type": "record", "name": "Event", "fields": [{"name": "x", "type": {"type": "array", "items": "long"}}]}
PROTO = """
name: "event.proto" syntax: "proto3"
message_type {
  name: "Event"
  field { name: "x" number: 1 type: TYPE_INT64 label: LABEL_REPEATED }
  field { name: "parts" number: 2 type: TYPE_MESSAGE type_name: ".Event" label: LABEL_REPEATED }
}
"""


class Registry(BaseHTTPRequestHandler):
    """Schema 1 is Avro's, and 2 Protobuf's."""

    def do_GET(self):
        file = descriptor_pool.DescriptorPool().Add(text_format.Parse(PROTO, descriptor_pb2.FileDescriptorProto()))
        protobuf = {"schemaType": "PROTOBUF", "schema": _schema_to_str(file)}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"schema": json.dumps(AVRO)} if "ids/1" in self.path else protobuf).encode())


@pytest.fixture(scope="module")
def service(deploy_for_module, scorer):
    with HTTPServer(("127.0.0.1", 0), Registry) as registry:
        threading.Thread(target=registry.serve_forever, daemon=True).start()
        service = deploy_for_module(
            models={"scorer": scorer},
            limits={"memory": "64MiB"},
            web={"infer": True, "aliases": {"0x" + "0" * 40: "scorer"}},
            topics={"create": True, "partitions": 1},
            schema_registry={"url": f"http://127.0.0.1:{registry.server_port}"},
        )
        name, out = service.name, service.replies_topic
        (service.config.parent / "features.py").write_text("def features(event): return {'x': [1, 2, 3]}")
        tables = {kind: {"value": kind, "input": {"x": "x"}} for kind in ("json", "msgpack", "avro", "protobuf")}
        tables["transform"] = {"transform": "./features.py:features"}
        common = {"to": out, "start": "earliest", "model": "scorer"}
        service.tables["sources"] = {key: common | {"topic": f"{name}.{key}"} | table for key, table in tables.items()}
        service.tables["formats"] = {
            "mlserver": {"input": f"{name}.mlserver", "output": out, "errors": out},
            "seldon": {"prefix": name},
        }
        service.topics = {key: f"{name}.{key}" for key in (*tables, "mlserver")}
        service.topics |= {"seldon": f"{name}.default.model.scorer.inputs", "native": f"{name}.large"}
        service.tables["topics"]["requests"] = [service.topics["native"]]
        for topic in service.topics.values():
            service.create_topic(topic, config={"max.message.bytes": str(LIMIT)})
        service.write_config()
        service.start()
        yield service
        registry.shutdown()


@contextmanager
def within(limit, worker):
    size = memory_of(worker.pid, "VmRSS")
    Path(f"/proc/{worker.pid}/clear_refs").write_text("5")  # Its peak starts anew.
    yield
    ratio = (memory_of(worker.pid, "VmHWM") - size) / limit
    print(f"{ratio:.2f} times the limit")
    assert ratio <= 1.25


def rows():
    return b"[" + b"[]," * COUNT + b"[]]"


def field(number, data):
    return protobuf_head(number, len(data)) + data


def tensor(datatype, data, more=b""):
    return b'{"inputs": [{"name": "x", "datatype": "%b", "shape": [-1], "data": %b%b}]}' % (datatype, data, more)


def raw_texts():
    request = ModelInferRequest(inputs=[{"name": "x", "datatype": "BYTES", "shape": [1]}])
    return request.SerializeToString() + field(7, b"\2\0\0\0ab" * (COUNT // 2))


LARGE = {
    "json": lambda: b'{"x": %b}' % rows(),
    "json with NaN": lambda: b'{"x": [1, 2, 3], "nan": NaN, "other": %b}' % rows(),
    "transform": lambda: b'{"other": %b}' % rows(),
    "msgpack": lambda: msgpack.packb({"x": [[]] * COUNT}),
    "avro": lambda: b"\0\0\0\0\1" + b"\x80\xa4\xe8\x03" + b"\xd0\x0f" * COUNT + b"\0",
    "protobuf": lambda: b"\0\0\0\0\2\0" + field(1, b"\xd0\x0f" * COUNT),
    "protobuf of messages": lambda: b"\0\0\0\0\2\0" + field(2, b"") * COUNT,
    "mlserver": lambda: tensor(b"FP32", rows()),
    "mlserver of base64": lambda: tensor(
        b"BYTES", b"[" + b'"AA==",' * 500_000 + b'""]', b', "parameters": {"content_type": "base64"}'
    ),
    "mlserver of names": lambda: b'{"outputs": [' + b'{"name":"y1"},' * 1_000_000 + b'{"name":""}]}',
    "seldon in JSON": lambda: tensor(b"FP32", rows()),
    "seldon typed": lambda: field(5, field(1, b"x") + field(2, b"INT64") + field(5, field(3, b"\xd0\x0f" * COUNT))),
    "seldon of tensors": lambda: field(5, b"") * COUNT,
    "seldon of raw texts": raw_texts,
    "native of unknown fields": lambda: msgpack.packb({"id": "mine"} | dict.fromkeys(map(str, range(1_500_000)))),
    "native with a long id": lambda: msgpack.packb({"model": "scorer", "input": {}, "id": "😀" + "a" * 14_000_000}),
    "native with meta": lambda: msgpack.packb({"model": "scorer", "input": {}, "meta": [{}] * 1_000_000}),
}


@pytest.mark.parametrize("case", LARGE)
def test_a_request_is_refused_before_it_is_parsed(service, case):
    kind, key = case.split()[0], case.encode()
    with within(LIMIT, service.workers[0]):
        service.send(LARGE[case](), topic=service.topics[kind], key=key, headers=[("mlserver-model", b"scorer")])
        service.producer.flush()
        topic = f"{service.name}.default.errors.errors" if kind == "seldon" else service.replies_topic
        (reply,) = wait_for(lambda: [record for record in service.read(topic) if record.key == key])
    assert (reply.header("inferstream-error"), b"`limits.memory`" in reply.raw) == (b"too_large", True)


@pytest.mark.parametrize("case", [case for case in LARGE if case.startswith("native")])
def test_so_is_a_call(service, case):
    with within(LIMIT, service.workers[0]):
        response = call(service.workers[0], "/v1/infer", LARGE[case]())
    assert (response.status, response.body["id"] == "mine") == (413, "unknown" in case)


def test_so_is_cortex_work(service):
    work = {"type": 2, "model": "0x" + "0" * 40, "input": "0x" + "00" * 15_000_000}
    with within(LIMIT, service.workers[0]):
        response = call(service.workers[0], "/v1/cortex", json.dumps(work).encode())
    assert bytes.fromhex(response.body["data"][2:]).startswith(b"too_large")


@pytest.mark.parametrize("kind", ["json", "msgpack"])
def test_a_large_field_that_is_not_read_does_no_harm(service, kind):
    with within(LIMIT, service.workers[0]):
        reply = service.ask({"x": [1, 2, 3], "other": [[]] * 2_000_000}, encoding=kind, topic=service.topics[kind])
    assert reply["status"] == "ok"


def test_callers_that_never_read_are_counted_bounded_and_dropped(deploy, triton):
    model = f'return {{"y": np.ones((len(inputs["x"]), {WIDE}), np.float32)}}'
    load_model(triton, "widener", {"x": ("FP32", [1])}, {"y": ("FP32", [WIDE])}, model)
    worker = deploy(models={"widener": {}}, limits={"memory": "256MiB"}, web={"infer": True, "wait": "1h"}).start()
    body = msgpack.packb({"model": "widener", "input": {"x": [1]}})

    def ask(_=None):
        return call(worker, "/v1/infer", body)

    def ask_and_never_read():
        caller = stack.enter_context(socket.create_connection(("127.0.0.1", worker.port), 90))
        caller.sendall(
            b"POST /v1/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
        )
        return caller

    def status_of(caller):
        return int(caller.recv(12, socket.MSG_PEEK | socket.MSG_WAITALL).split()[1])

    with within(256 * MiB, worker), ExitStack() as stack:
        assert status_of(ask_and_never_read()) == 200
        assert metric(worker, "budget_used_bytes") >= 4 * WIDE
        statuses = list(map(status_of, [ask_and_never_read() for _ in range(60)]))
        assert set(statuses) <= {200, 429}
        with ThreadPoolExecutor(4) as pool:
            for response in pool.map(ask, range(8)):
                assert np.frombuffer(response.body["output"]["y"]["data"], np.float32).sum() == WIDE
    wait_for(lambda: metric(worker, "budget_used_bytes") == 0)
    assert "Traceback" not in worker.output()
