"""MLServer's format, beside MLServer itself, and Seldon's, as its documentation and Triton's own messages have it."""

import json
import re
import sys
import uuid

import numpy as np
import pytest
from tritonclient.grpc import InferResult
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse
from tritonclient.utils import serialize_byte_tensor

from inferstream.local.cache import cached, uv
from inferstream.local.process import HOST, Process, free_port
from tests.harness import wait_for

MLSERVER = "1.7.1"
RUNTIMES = """
import numpy as np
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse, ResponseOutput

class Runtime(MLModel):
    async def predict(self, request):
        if self.name == "scorer":
            x = NumpyCodec.decode_input(request.inputs[0])
            outputs = {"y": ("FP32", x * 2), "total": ("FP32", x.sum(-1, keepdims=True))}
        else:
            texts = np.array(request.inputs[0].data.root, object).reshape(request.inputs[0].shape)
            outputs = {"same": ("BYTES", texts), "length": ("INT32", np.vectorize(lambda t: len(t.encode()))(texts))}
        return InferenceResponse(model_name=self.name, model_version=self.version, outputs=[
            ResponseOutput(name=name, datatype=datatype, shape=array.shape, data=array.ravel().tolist())
            for name, (datatype, array) in outputs.items()
            if not request.outputs or name in [output.name for output in request.outputs]
        ])
"""
SCORER = [("mlserver-model", b"scorer")]


def request(data=(1, 2, 0.1), shape=(1, 3), name="x", datatype="FP32", **more):
    return {"inputs": [{"name": name, "shape": shape, "datatype": datatype, "data": data}], **more}


def install_mlserver(folder):
    uv("venv", "--python", sys.executable, folder / "venv")
    uv("pip", "install", "--python", folder / "venv", f"mlserver=={MLSERVER}")


@pytest.fixture(scope="module")
def service(deploy_for_module, scorer, measurer):
    service = deploy_for_module(models={"scorer": scorer | {"concurrency": 1}, "measurer": measurer})
    topics = {name: service.create_topic(f"{service.name}.{name}") for name in ("input", "output", "errors")}
    versions = {model: {"v0.1.0": 1} for model in ("scorer", "measurer")}
    service.tables["formats"] = {"mlserver": topics | {"versions": versions}, "seldon": {"prefix": service.name}}
    for topic in (f"model.{model}.{side}" for model in versions for side in ("inputs", "outputs")):
        service.create_topic(f"{service.name}.default.{topic}", 3)
    service.create_topic(f"{service.name}.default.errors.errors", 2)
    service.write_config()
    service.start(ready=False)
    return service


@pytest.fixture(scope="module")
def mlserver(service, tmp_path_factory):
    """The topic on which real MLServer answers the same requests."""
    folder, output = tmp_path_factory.mktemp("mlserver"), service.create_topic(f"{service.name}.theirs")
    settings = {
        "host": HOST,
        "http_port": free_port(),
        "grpc_port": free_port(),
        "metrics_port": free_port(),
        "parallel_workers": 0,
        "kafka_enabled": True,
        "kafka_servers": service.bootstrap_servers,
        "kafka_topic_input": f"{service.name}.input",
        "kafka_topic_output": output,
    }
    (folder / "settings.json").write_text(json.dumps(settings))
    for name in ("scorer", "measurer"):
        model = {"name": name, "implementation": "runtimes.Runtime", "parameters": {"version": "v0.1.0"}}
        (folder / name).mkdir()
        (folder / name / "model-settings.json").write_text(json.dumps(model))
        (folder / name / "runtimes.py").write_text(RUNTIMES)
    command = [cached(f"mlserver-{MLSERVER}", install_mlserver) / "venv/bin/mlserver", "start", folder]
    server = Process("MLServer", command, folder / "log", directory=folder)

    def answers():  # It has no group, and misses what is sent before it has found the end of its topic.
        service.send(request(), encoding="json", topic=settings["kafka_topic_input"], headers=SCORER).get(10)
        return service.read(output)

    server.wait_until(lambda: server.output().count("Loaded model") == 2)
    server.wait_until(answers, 30)
    yield output
    server.kill()


def exchange(service, topic, value, replies, key=..., **record):
    """Sends one record, and returns the reply with its key from each of the topics `replies`."""
    key = uuid.uuid4().hex.encode() if key is ... else key
    service.send(value, encoding="json", topic=f"{service.name}.{topic}", key=key, **record).get(10)
    key = key or value["id"].encode()
    return [
        wait_for(lambda name=name: next((r for r in service.read(f"{service.name}.{name}") if r.key == key), None), 20)
        for name in replies
    ]


@pytest.mark.parametrize(
    ("value", "record"),
    [
        (request(), {}),
        (request([[1, 2, 3]], id="overridden by the key", parameters={"content_type": "np"}, unknown=1), {}),
        (request(id="from the body"), {"key": None}),
        (request(id="beside an empty key"), {"key": b""}),
        (request([[1, 2, 3], [4, 5, 6]], [2, 3]), {"headers": [*SCORER, ("mlserver-version", b"v0.1.0"), ("a", b"")]}),
        (request(list(range(60)), [-1, 3]), {}),
        (request(shape=[3]), {}),
        (request(outputs=[{"name": "total"}]), {}),
        (request(["naïve", ""], [2, 1], "text", "BYTES"), {"headers": [("mlserver-model", b"measurer")]}),
    ],
)
def test_replies_are_those_of_mlserver(service, mlserver, value, record):
    ours, theirs = exchange(service, "input", value, ["output", "theirs"], **{"headers": SCORER} | record)
    assert ours.body == theirs.body
    assert (ours.key, dict(ours.headers)) == (theirs.key, dict(theirs.headers))


def test_a_request_without_an_id_gets_a_uuid(service):
    service.send(request([7, 7, 7]), encoding="json", topic=f"{service.name}.input", headers=SCORER)
    replies = f"{service.name}.output"
    (reply,) = wait_for(lambda: [r for r in service.read(replies) if r["outputs"][0]["data"] == [14, 14, 14]])
    assert reply.key == reply.header("Ce-Id") == str(uuid.UUID(reply["id"])).encode()


@pytest.mark.parametrize(
    ("tensor", "text"),
    [
        ({"data": ["hello"], "shape": [5]}, "hello"),
        ({"data": ["aGk="], "parameters": {"content_type": "base64"}}, "hi"),
    ],
)
def test_texts_as_mlservers_callers_send_them(service, tensor, text):
    value = {"inputs": [{"name": "text", "datatype": "BYTES", "shape": [1]} | tensor]}
    headers = [("mlserver-model", b"measurer"), ("mlserver-method", b"infer"), ("kafka_correlationId", b"\xff")]
    (reply,) = exchange(service, "input", value, ["output"], key=b"\xff" + text.encode(), headers=headers)
    assert reply["outputs"][0]["data"] == [text]


@pytest.mark.parametrize(
    ("value", "headers", "code", "message"),
    [
        (request(), [], "malformed_request", "mlserver-model is missing"),
        (request(), [("mlserver-model", b"scorr")], "unknown_model", "'scorer'"),
        (request(), [*SCORER, ("mlserver-version", b"v9")], "unknown_model", "'v9'"),
        (request(), [*SCORER, ("mlserver-method", b"explain")], "malformed_request", "'explain'"),
        (request(shape=[2, 3]), SCORER, "invalid_input", "needs 6 values, got 3"),
        (request(datatype="FP64"), SCORER, "invalid_input", "expected datatype FP32, got FP64"),
        (request(outputs=[{"name": "z"}]), SCORER, "invalid_input", "unknown output 'z'"),
        (request(shape="3"), SCORER, "malformed_request", "inputs[0].shape"),
        ({"inputs": request()["inputs"] * 2}, SCORER, "malformed_request", "two inputs have one name"),
        (b"[1]", SCORER, "malformed_request", "Expected `object`"),
        (None, SCORER, "malformed_request", "null"),
    ],
)
def test_what_mlserver_drops_gets_an_error_event(service, value, headers, code, message):
    (reply,) = exchange(service, "input", value, ["errors"], headers=headers)
    assert (reply["id"].encode(), reply["error"]["code"]) == (reply.key, code)
    assert message in reply["error"]["message"]


X = {"name": "x", "datatype": "FP32", "shape": [1, 3]}
ROW = np.float32([1, 2, 3]).tobytes()
TYPED = ModelInferRequest(id="r", model_name="ignored", inputs=[X | {"contents": {"fp32_contents": [1, 2, 3]}}])
RAW = ModelInferRequest(id="r", model_version="9", inputs=[X], raw_input_contents=[ROW])
CHAINED = ModelInferResponse(id="r", outputs=[X], raw_output_contents=[ROW])
PIPELINE = [("pipeline", b"p"), ("x-request-id", b"\xff")]


def ask_seldon(service, value, kind=None, *, model="scorer", replies=None, partition=1):
    headers = PIPELINE + ([("seldon-infer-type", kind.encode())] if kind else [])
    value = value.SerializeToString() if hasattr(value, "SerializeToString") else value
    topic, replies = f"default.model.{model}.inputs", f"default.{replies or f'model.{model}.outputs'}"
    (reply,) = exchange(service, topic, value, [replies], headers=headers, partition=partition)
    assert reply.headers[: len(headers)] == headers
    return reply


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (RAW, None),
        (RAW, "proto/InferModelRequest"),
        (CHAINED, None),
        (CHAINED, "proto/InferModelResponse"),
        (b"\0\0\0\0\1\0" + RAW.SerializeToString(), None),
    ],
)
def test_seldon_raw_protobuf_is_answered_on_the_same_partition(service, value, kind):
    reply = ask_seldon(service, value, kind, partition=2)
    response = ModelInferResponse.FromString(reply.raw)
    assert (reply.partition, response.id, response.model_name, response.model_version) == (2, "r", "scorer", "1")
    assert InferResult(response).as_numpy("y").tolist() == [[2, 4, 6]]


@pytest.mark.parametrize("length", [127, 128, 16_384])
def test_seldon_replies_hold_ids_and_contents_of_any_length(service, length):
    rows = np.ones((length // 12 + 1, 3), np.float32)
    value = ModelInferRequest(id="r" * length, inputs=[X | {"shape": rows.shape}], raw_input_contents=[rows.tobytes()])
    response = ModelInferResponse.FromString(ask_seldon(service, value).raw)
    assert (response.id, InferResult(response).as_numpy("y").tolist()) == (value.id, (2 * rows).tolist())


def test_seldon_typed_contents_are_answered_in_kind(service):
    y, total = ModelInferResponse.FromString(ask_seldon(service, TYPED).raw).outputs
    assert (y.name, y.datatype, y.shape, y.contents.fp32_contents) == ("y", "FP32", [1, 3], [2, 4, 6])
    assert total.contents.fp32_contents == [6]


def test_seldon_bytes(service):
    tensor, texts = {"name": "text", "datatype": "BYTES", "shape": [2, 1]}, [b"\xff\0", b""]
    raw = ModelInferRequest(inputs=[tensor], raw_input_contents=[serialize_byte_tensor(np.array(texts, object)).item()])
    response = ModelInferResponse.FromString(ask_seldon(service, raw, model="measurer").raw)
    assert InferResult(response).as_numpy("same").ravel().tolist() == texts
    typed = ModelInferRequest(inputs=[tensor | {"contents": {"bytes_contents": texts}}])
    same, length = ModelInferResponse.FromString(ask_seldon(service, typed, model="measurer").raw).outputs
    assert (same.contents.bytes_contents, length.contents.int_contents) == (texts, [2, 0])


@pytest.mark.parametrize(
    ("field", "kind"), [("inputs", None), ("inputs", "json/inferModelRequest"), ("outputs", "json/inferModelResponse")]
)
def test_seldon_json_is_answered_in_json(service, field, kind):
    reply = ask_seldon(service, {"id": "r", field: [X | {"data": [1, 2, 3]}]}, kind)
    assert (reply["id"], reply["outputs"][0]) == ("r", X | {"name": "y", "data": [2, 4, 6]})


@pytest.mark.parametrize(
    ("value", "kind", "text"),
    [
        (ModelInferRequest(inputs=[X], raw_input_contents=[ROW[:8]]), None, "invalid_input: input 'x'"),
        (ModelInferRequest(inputs=[X], raw_input_contents=[ROW, ROW]), None, "raw contents for 2"),
        (b"\xff\xff", "proto/InferModelRequest", "not proto/InferModelRequest"),
        (b"[1]", None, "malformed_request"),
        (b"\0", None, "malformed_request"),
        (RAW, "proto/inferModelRequest", "unknown seldon-infer-type"),
    ],
)
def test_seldon_errors_are_text_on_its_error_topic(service, value, kind, text):
    reply = ask_seldon(service, value, kind, replies="errors.errors")
    assert (reply.partition, reply.header("seldon-pipeline-errors")) == (1, b"scorer")
    assert text in reply.raw.decode()


def test_a_seldon_error_keeps_its_cause_where_the_error_topic_lacks_the_partition(service):
    assert ask_seldon(service, b"[1]", replies="errors.errors", partition=2).raw.startswith(b"malformed_request")


def test_all_formats_share_batches(service, triton):
    folder, seldon = triton.repository / "scorer", "default.model.scorer.inputs"

    def batch_with(number):
        return wait_for(lambda: re.search(rf".*\b{number}.*", (folder / "batches").read_text()))[0].split()

    (folder / "hold").touch()
    try:
        service.send({"model": "scorer", "input": {"x": [900, 0, 0]}})
        batch_with(900)
        service.send({"model": "scorer", "input": {"x": [[901, 0, 0]]}})
        service.send(request([902, 0, 0]), encoding="json", topic=f"{service.name}.input", headers=SCORER)
        raw = ModelInferRequest(inputs=[X], raw_input_contents=[np.float32([903, 0, 0]).tobytes()])
        service.send(raw.SerializeToString(), topic=f"{service.name}.{seldon}", partition=0)
        # Once a bad record behind each is answered, all three are waiting.
        service.ask(b"bad")
        exchange(service, "input", b"bad", ["errors"])
        exchange(service, seldon, b"bad", ["default.errors.errors"], partition=0)
    finally:
        (folder / "hold").unlink()
    assert sorted(batch_with(901)) == ["901.0", "902.0", "903.0"]
