"""Every form of request, good and bad, through one worker."""

import base64
import io
import json
import struct
import time

import msgpack
import numpy as np
import pytest
from confluent_kafka import Producer

from tests.harness import load_model, wait_for

NUMERIC = {
    "BOOL": (np.bool_, [True, False]),
    **{f"UINT{n}": (np.dtype(f"u{n // 8}"), [0, 2**n - 1]) for n in (8, 16, 32, 64)},
    **{f"INT{n}": (np.dtype(f"i{n // 8}"), [-(2 ** (n - 1)), 2 ** (n - 1) - 1]) for n in (8, 16, 32, 64)},
    **{f"FP{n}": (np.dtype(f"f{n // 8}"), [-1.5, 1024.0]) for n in (16, 32, 64)},
}
LARGE = {"max.message.bytes": str(2**25)}
# Doubles its rows, unless one begins with a marked number.
DOUBLE = """
x = inputs["x"]
with open(folder + "/batches", "a") as log:
    print(len(x), file=log)
if (x[:, 0] == 666).any():
    raise RuntimeError("cursed row")
if (x[:, 0] == 400).any():
    return pb.TritonError("row out of range", pb.TritonError.INVALID_ARG)
if (x[:, 0] == 111).any():
    x = x[:1]
return {"y": x * 2, "total": x.sum(1, keepdims=True)}
"""
# The Python backend has no NumPy type for BF16, but can hand a tensor back under another name.
BF16 = """
import triton_python_backend_utils as pb
class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse(request.inputs()) for request in requests]
"""


@pytest.fixture(scope="module")
def service(deploy_for_module, triton):
    double = {"x": ("FP32", [2])}, {"y": ("FP32", [2]), "total": ("FP32", [1])}
    load_model(triton, "double", *double, DOUBLE, config="version_policy { all {} }")
    load_model(triton, "double", *double, DOUBLE.replace("* 2", "* 3"), version=2, config="version_policy { all {} }")
    types = [*NUMERIC, "BYTES"]
    dtypes = {name: np.dtype(dtype).str for name, (dtype, _) in NUMERIC.items()}
    load_model(
        triton,
        "echo",
        {name: (name, [-1], "optional: true") for name in types},
        {"text": ("BYTES", [-1]), **{f"{name}_out": (name, [-1]) for name in types}},
        f"""
        rows = len(next(iter(inputs.values())))
        dtypes = {dtypes}
        outputs = {{f"{{n}}_out": inputs.get(n, np.zeros((rows, 0), dtypes.get(n, object))) for n in {types}}}
        return outputs | {{"text": np.array([[",".join(sorted(inputs)).encode()]] * rows, object)}}
        """,
    )
    load_model(triton, "bf16", {"x": ("BF16", [2])}, {"x": ("BF16", [2])}, BF16)
    load_model(
        triton,
        "ints",
        {"a": ("INT8", [2, 2]), "b": ("FP16", [1])},
        {"y": ("FP32", [1])},
        'return {"y": np.float32(inputs["a"].sum((1, 2))[:, None] + inputs["b"])}',
    )
    load_model(
        triton, "whole", {"x": ("FP32", [-1, 2])}, {"y": ("FP32", [2])}, 'return {"y": inputs["x"].sum(0)}', max_batch=0
    )
    load_model(
        triton,
        "noise",
        {"n": ("INT32", [1])},
        {"y": ("UINT8", [-1])},
        'return {"y": np.random.randint(0, 255, inputs["n"][0], np.uint8)}',
        max_batch=0,
    )
    load_model(
        triton,
        "large",
        {"x": ("FP32", [3, 640, 640])},
        {"y": ("FP32", [3, 640, 640])},
        'return {"y": -inputs["x"]}',
        max_batch=2,
    )
    models = {name: {} for name in ("echo", "bf16", "ints", "whole", "noise", "large")}
    service = deploy_for_module(models=models | {"double": {"version": 1}, "latest": {"triton_model": "double"}})
    service.tables["models"]["double"]["topic"] = service.create_topic(f"{service.name}.double")
    service.tables["models"]["large"]["topic"] = service.create_topic(f"{service.name}.large", 1, LARGE)
    service.write_config()
    service.start()
    service.ask(double_request())
    return service


def double_request(x=(1, 2), **fields):
    return {"model": "double", "input": {"x": x}, **fields}


def floats(reply, name="y"):
    tensor = reply["output"][name]
    data = tensor["data"] if reply.is_json else np.frombuffer(tensor["data"], "<f4")
    return np.reshape(data, tensor["shape"]).tolist()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def letter_for(service, reply):
    source = "{topic}:{partition}:{offset}".format(**reply["source"]).encode()
    return wait_for(lambda: [x for x in service.dead_letters() if x.header("inferstream-source") == source])[0]


def test_a_reply_is_exactly_as_the_contract_says(service):
    headers = [("trace", b"\xff\x00"), ("trace", b"again"), ("inferstream-error", b"forged")]
    reply = service.ask(double_request(id=7, meta={"a": [1, None, b"\x00"]}), headers=headers)
    assert reply.body == {
        "id": 7,
        "status": "ok",
        "model": "double",
        "version": "1",
        "output": {
            "y": {"datatype": "FP32", "shape": [2], "data": struct.pack("<2f", 2, 4)},
            "total": {"datatype": "FP32", "shape": [1], "data": struct.pack("<f", 3)},
        },
        "meta": {"a": [1, None, b"\x00"]},
    }
    assert reply.headers == headers[:2]


@pytest.mark.parametrize("encoding", ["msgpack", "json"])
def test_every_form_of_a_tensor_gives_the_same_result(service, encoding):
    def binary(data):
        return data if encoding == "msgpack" else base64.b64encode(data).decode()

    forms = [
        [1, 2.0],
        {"datatype": "FP32", "shape": [2], "data": [1, 2]},
        {"datatype": "FP32", "shape": [2], "data": binary(struct.pack("<2f", 1, 2))},
        {"npy": binary(npy(np.array([1, 2], ">f8")))},
    ]
    replies = service.ask_all([double_request(form) for form in forms], encoding=encoding)
    assert [(floats(reply), reply.is_json) for reply in replies] == [([2, 4], encoding == "json")] * 4


@pytest.mark.parametrize("encoding", ["msgpack", "json"])
def test_every_datatype_comes_back_as_it_was_sent(service, encoding):
    inputs = {name: values for name, (_, values) in NUMERIC.items()}
    output = service.ask({"model": "echo", "input": inputs}, encoding=encoding)["output"]
    for name, (dtype, values) in NUMERIC.items():
        data = values if encoding == "json" else np.array(values, dtype).tobytes()
        assert output[f"{name}_out"] == {"datatype": name, "shape": [2], "data": data}
    bf16 = service.ask({"model": "bf16", "input": {"x": [1.0, -2.5]}}, encoding=encoding)["output"]["x"]
    assert bf16["data"] == ([1.0, -2.5] if encoding == "json" else b"\x80\x3f\x20\xc0")


def test_bytes_keep_their_nuls_and_are_text_or_base64_in_json(service):
    packed = service.ask({"model": "echo", "input": {"BYTES": ["é", b"\xff\0", b""]}})
    assert packed["output"]["BYTES_out"]["data"] == ["é".encode(), b"\xff\0", b""]
    elements = ["é\0", {"base64": "/wA="}]
    as_json = service.ask({"model": "echo", "input": {"BYTES": elements}}, encoding="json")
    assert as_json["output"]["BYTES_out"]["data"] == elements


def test_requests_with_other_shapes_or_optional_inputs_are_not_mixed_up(service):
    inputs = [{"INT32": list(range(n % 3 + 1))} | ({"BOOL": [True]} if n % 2 else {}) for n in range(30)]
    replies = service.ask_all([{"model": "echo", "input": each} for each in inputs], encoding="json")
    assert [r["output"]["INT32_out"]["data"] for r in replies] == [each["INT32"] for each in inputs]
    assert [r["output"]["text"]["data"] for r in replies] == [[",".join(sorted(each))] for each in inputs]


def test_rows_keep_their_axis_and_may_exceed_the_batch_limit(service, triton):
    rows = np.arange(40).reshape(20, 2)
    replies = service.ask_all([double_request(x.tolist()) for x in (rows, rows[:1], rows[0], rows[:3])])
    assert [floats(reply) for reply in replies] == [(2 * x).tolist() for x in (rows, rows[:1], rows[0], rows[:3])]


def test_an_unbatched_model_gets_each_request_whole(service):
    replies = service.ask_all([{"model": "whole", "input": {"x": [[1, 2]] * n}} for n in (1, 3, 3)])
    assert [floats(reply) for reply in replies] == [[1, 2], [3, 6], [3, 6]]


def test_a_backlog_is_served_in_full_batches_and_in_order(service, triton):
    log = triton.repository / "double/batches"
    log.write_text("")
    before = len(service.replies())
    producer = Producer({"bootstrap.servers": service.bootstrap_servers, "linger.ms": 1000})
    for n in range(800):
        producer.produce(service.requests, msgpack.packb(double_request([n + 1000, 0], id=n)), b"one key")
    producer.flush()
    replies = service.replies(before + 800)[before:]
    assert [(reply["id"], floats(reply)[0]) for reply in replies] == [(n, 2 * (n + 1000)) for n in range(800)]
    assert log.read_text().split().count("8") > 90


def test_large_tensors_pass_both_ways(service):
    x = np.random.default_rng(0).random((3, 3, 640, 640), np.float32)
    topic = service.create_topic(f"{service.name}.out.large", 1, LARGE)
    for rows in (x[0], x):
        service.send({"input": {"x": {"npy": npy(rows)}}, "reply_to": topic}, topic=f"{service.name}.large")
    for reply, rows in zip(sorted(service.read(topic, 2), key=lambda r: len(r.raw)), (x[0], x), strict=True):
        assert reply["output"]["y"] == {"datatype": "FP32", "shape": list(rows.shape), "data": (-rows).tobytes()}


def test_versions_and_outputs_are_chosen_by_each_request(service):
    requests = [
        double_request(),
        double_request(version=2),
        double_request(version="2", params={"outputs": ["total"]}),
        double_request(model="latest"),
    ]
    pinned, second, total, latest = service.ask_all(requests)
    assert [(r["version"], floats(r)) for r in (pinned, second, latest)] == [
        ("1", [2, 4]),
        ("2", [3, 6]),
        ("2", [3, 6]),
    ]
    assert list(total["output"]) == ["total"]


def test_on_a_models_own_topic_the_model_and_id_may_be_left_out(service):
    reply = service.ask({"input": {"x": [1, 2]}}, topic=f"{service.name}.double")
    assert (reply["id"], reply["model"], floats(reply)) == (f"{service.name}.double:0:0", "double", [2, 4])


def test_numbers_that_json_lacks_become_null(service):
    x = {"datatype": "FP32", "shape": [2], "data": base64.b64encode(struct.pack("<2f", np.nan, np.inf)).decode()}
    assert service.ask(double_request(x), encoding="json")["output"]["y"]["data"] == [None, None]


def test_json_may_be_indented_or_begin_with_a_byte_order_mark(service):
    text = json.dumps(double_request(), indent=2)
    assert [floats(r) for r in service.ask_all([text.encode("utf-8-sig"), f"\r\n {text}\n".encode()])] == [[2, 4]] * 2


def nested(depth):
    return b"[" * depth + b"]" * depth


BAD = [
    (b"{", "malformed_request", "JSON"),
    (b"[1]", "malformed_request", "Expected `object`, got `array`"),
    (b'"{}"', "malformed_request", "a request is one object"),
    (json.dumps(double_request([1, np.nan])).encode(), "malformed_request", "JSON has no NaN"),
    (json.dumps(double_request(id="\ud83d")).encode(), "malformed_request", "half of a surrogate pair"),
    (json.dumps(double_request()).encode("utf-16"), "malformed_request", "must be in UTF-8"),
    (double_request(b"a file"), "invalid_input", "bare bytes"),
    (msgpack.packb(double_request(meta=None))[:-1] + b"\xd4\xa1b", "malformed_request", "reserved"),
    (b"", "malformed_request", "empty"),
    (None, "malformed_request", "null"),
    (b"\xff\xfe", "malformed_request", "JSON"),
    (b"\x82\xa5model", "malformed_request", "MessagePack"),
    (b"\x81\xa5input\xdd\xff\xff\xff\xff", "malformed_request", "MessagePack"),
    (b'{"model": "double", "input": {"x": %s}}' % nested(100_000), "malformed_request", "nested"),
    (b'{"model": "double", "input": {"x": %s}}' % nested(50), "invalid_input", "nested"),
    (b'{"model": "double", "input": {"x": [1, 2]}, "meta": %s}' % nested(300), "malformed_request", "nested"),
    (b'{"model": "double", "input": {"x": [1, 2]}, "meta": "\xff"}', "malformed_request", "meta"),
    ({"input": {}}, "malformed_request", "`model`"),
    ({"model": "double"}, "malformed_request", "`input`"),
    (double_request(replyto="x"), "malformed_request", "'replyto'; the nearest known one is 'reply_to'"),
    (double_request(deadline_ms="soon"), "malformed_request", "deadline_ms"),
    (double_request(model="duble"), "unknown_model", "'duble'; the nearest known one is 'double'"),
    (double_request(version=9), "unknown_model", "version '9'"),
    (double_request(version="../1"), "unknown_model", "version"),
    (double_request(params={"output": []}), "invalid_input", "'output'; the nearest known one is 'outputs'"),
    (double_request(params={"outputs": ["z"]}), "invalid_input", "unknown output 'z'"),
    (double_request(input=None), "invalid_input", "Expected `object`"),
    (double_request(input={}), "invalid_input", "'x' is missing"),
    (double_request(input={"x": [1, 2], "X": [1, 2]}), "invalid_input", "unknown input 'X'"),
    (double_request([1, 2, 3]), "invalid_input", "expected shape [2] or [rows, 2], got [3]"),
    (double_request([]), "invalid_input", "got [0]"),
    (double_request([[1, 2], [3]]), "invalid_input", "differ"),
    (double_request([1, None]), "invalid_input", "FP32 cannot hold null"),
    (double_request([1, "2"]), "invalid_input", "FP32 cannot hold '2'"),
    (double_request([1, 1e39]), "invalid_input", "FP32 cannot hold 1e+39"),
    (double_request({"datatype": "FP64", "shape": [2], "data": [1, 2]}), "invalid_input", "FP32, got FP64"),
    (double_request({"datatype": "FP32", "shape": [2], "data": b"123"}), "invalid_input", "needs 8 bytes, got 3"),
    (double_request({"datatype": "FP32", "shape": [2**40, 2], "data": [1]}), "invalid_input", "values, got 1"),
    (double_request({"npy": npy(np.array([{}, {}]))}), "invalid_input", "object"),
    (double_request([[0, 0]] * 100_001), "too_large", "100001 rows"),
    ({"model": "ints", "input": {"a": [[1, 2], [3, 128]], "b": [0]}}, "invalid_input", "INT8 cannot hold 128"),
    ({"model": "ints", "input": {"a": [[1, 2], [3, 0.5]], "b": [0]}}, "invalid_input", "whole numbers, got 0.5"),
    ({"model": "ints", "input": {"a": [[1, 2], [3, 4]], "b": [1e5]}}, "invalid_input", "FP16 cannot hold"),
    ({"model": "ints", "input": {"a": [[1, 2], [3, 4]], "b": [[0], [0]]}}, "invalid_input", "number of rows"),
    (double_request([666, 0]), "inference_failed", "cursed row"),
    (double_request([400, 0]), "invalid_input", "row out of range"),
    (double_request([[111, 0], [111, 0]]), "invalid_output", "shape [1, 2] for 2 rows"),
    ({"model": "noise", "input": {"n": [2_000_000]}}, "too_large", "allows at most 1048588"),
    (double_request(reply_to="elsewhere"), "reply_topic_refused", "allowed_replies"),
]


def test_each_bad_request_gets_one_error_and_one_dead_letter_and_harms_no_neighbour(service):
    before = len(service.replies()), len(service.dead_letters())
    good = [double_request([111, 5]), {"model": "ints", "input": {"a": [[1, 2], [3, 4]], "b": [0.5]}}]
    replies = service.ask_all([each for bad, _, _ in BAD for each in (bad, *good)], headers=[("h", b"1")])
    assert [floats(reply) for reply in replies[1::3]] == [[222, 10]] * len(BAD)
    assert [floats(reply) for reply in replies[2::3]] == [[10.5]] * len(BAD)
    for (request, code, cause), reply in zip(BAD, replies[::3], strict=True):
        assert (reply["status"], reply["error"]["code"]) == ("error", code), reply.body
        assert cause in reply["error"]["message"]
        assert reply.headers == [("h", b"1"), ("inferstream-error", code.encode())]
        letter = letter_for(service, reply)
        assert letter.raw == (msgpack.packb(request) if isinstance(request, dict) else request)
        assert (letter.key, letter.header("h"), letter.header("inferstream-error")) == (reply.key, b"1", code.encode())
    assert (len(service.replies()), len(service.dead_letters())) == (before[0] + 3 * len(BAD), before[1] + len(BAD))


@pytest.mark.parametrize("encoding", ["msgpack", "json"])
def test_an_error_event_keeps_the_id_meta_encoding_and_reply_topic(service, encoding):
    topic = service.create_topic(f"{service.name}.out.{encoding}")
    position = service.send(double_request(id="r1", meta=[1], reply_to=topic, typo=1), encoding=encoding).get()
    (reply,) = service.read(topic, 1)
    assert reply.is_json == (encoding == "json")
    assert reply.body | {"error": None} == {
        "id": "r1",
        "status": "error",
        "model": "double",
        "error": None,
        "source": {"topic": service.requests, "partition": 0, "offset": position.offset},
        "meta": [1],
    }
    assert reply["error"].keys() == {"code", "message", "retryable"}


def test_a_missed_deadline_is_answered_without_the_model_or_a_dead_letter(service):
    letters, now = len(service.dead_letters()), int(time.time() * 1000)
    late, timely = service.ask_all(
        [double_request([666, 0], deadline_ms=now - 1), double_request(deadline_ms=now + 1e6)]
    )
    assert (late["error"]["code"], timely["status"]) == ("deadline_exceeded", "ok")
    assert len(service.dead_letters()) == letters


def test_headers_that_other_clients_can_write_are_survived(service):
    producer = Producer({"bootstrap.servers": service.bootstrap_servers})
    before = len(service.replies())
    producer.produce(service.requests, msgpack.packb(double_request(id="null")), b"k", headers=[("empty", None)])
    producer.flush()

    class NotUtf8(str):
        def encode(self, *_):
            return b"\xff\xfe"

    service.send(double_request(id="name"), key=b"k", headers=[(NotUtf8("x"), b"1"), ("good", b"2")])
    null, name = service.replies(before + 2)[before:]
    assert (null["status"], null.headers) == ("ok", [("empty", None)])
    assert (name["id"], name["error"]["code"]) == ("name", "malformed_request")
    assert name.header("good") == b"2"
    assert "not UTF-8" in name["error"]["message"]
    assert letter_for(service, name).raw == msgpack.packb(double_request(id="name"))


def test_a_reply_topic_that_does_not_exist_or_is_reserved_is_refused(service):
    topics = [f"{service.name}.out.missing", service.requests, service.dead_topic, f"{service.name}.out.a b"]
    replies = service.ask_all([*(double_request(reply_to=topic) for topic in topics), double_request()])
    assert [reply.body.get("error", {}).get("code") for reply in replies] == ["reply_topic_refused"] * 4 + [None]
    assert "does not exist" in replies[0]["error"]["message"]


def test_a_reply_topic_that_is_deleted_and_made_again_is_followed(service):
    topic = service.create_topic(f"{service.name}.out.brief")
    service.send(double_request(reply_to=topic))
    service.read(topic, 1)
    before = len(service.replies())
    service.admin.delete_topics([topic])
    refused, other = service.ask_all([double_request(reply_to=topic), double_request()])
    assert (refused["error"]["code"], other["status"]) == ("reply_topic_refused", "ok")
    service.create_topic(topic)
    time.sleep(0.5)
    service.send(double_request(reply_to=topic, id="again"))
    assert service.read(topic, 1)[0]["id"] == "again"
    assert len(service.replies()) == before + 2


def test_each_reply_that_bounces_fails_its_own_request(service):
    topic = service.create_topic(f"{service.name}.out.gone")
    service.send(double_request(reply_to=topic))
    service.read(topic, 1)
    before = len(service.replies())
    service.admin.delete_topics([topic])
    for number, key in enumerate([None, b"", b"key"] * 2):
        service.send(double_request(id=f"kept-{number}"), key=key)
        service.send(double_request(id="twin", reply_to=topic), key=key)
    replies = service.read(service.replies_topic, before + 12)
    refused = [reply for reply in replies if reply["id"] == "twin"]
    assert {reply["error"]["code"] for reply in refused} == {"reply_topic_refused"}
    assert len({tuple(reply["source"].values()) for reply in refused}) == len(refused) == 6
    assert [reply["status"] for reply in replies if str(reply["id"]).startswith("kept-")] == ["ok"] * 6


def test_small_replies_all_fit_a_topic_with_a_small_limit(service):
    topic = service.create_topic(f"{service.name}.out.small", 1, {"max.message.bytes": "10000"})
    for n in range(500):
        service.send(double_request(id=n, reply_to=topic), key=b"k")
    service.send(double_request(id="meta", reply_to=topic, meta="m" * 20_000), key=b"k", headers=[("h", b"1")])
    service.send(double_request(id="header", reply_to=topic), key=b"k", headers=[("h", b"h" * 20_000)])
    *small, meta, header = service.read(topic, 502)
    assert [(reply["id"], reply["status"]) for reply in small] == [(n, "ok") for n in range(500)]
    assert (meta["error"]["code"], "meta" in meta.body, meta.header("h")) == ("too_large", False, b"1")
    assert header.headers == [("inferstream-error", b"too_large")]


def test_a_record_too_large_for_a_dead_letter_leaves_one_that_points_at_it(service):
    reply = service.ask(bytes(2**21), topic=f"{service.name}.large")
    letter = letter_for(service, reply)
    assert (letter.raw, letter.header("inferstream-omitted")) == (None, b"record")


def test_spring_headers_choose_the_reply_topic_and_partition(service):
    topic = service.create_topic(f"{service.name}.out.spring", 3)
    correlation = ("kafka_correlationId", b"\xff" * 16)

    def headers(topic, partition):
        return [correlation, ("kafka_replyTopic", topic.encode()), ("kafka_replyPartition", partition.to_bytes(4))]

    service.send(double_request(), headers=headers(topic, 2))
    (reply,) = service.read(topic, 1)
    assert (reply["status"], reply.partition, reply.headers) == ("ok", 2, [correlation])
    for refused in (headers("elsewhere", 0), headers(topic, 3)):
        assert service.ask(double_request(), headers=refused)["error"]["code"] == "reply_topic_refused"


def test_metrics_count_outcomes_under_configured_names_only(service):
    service.ask(double_request(model="<script>"))
    text = service.workers[0].get("/metrics")[1]
    assert 'inferstream_requests_total{model="double",outcome="ok"}' in text
    assert "<script>" not in text
