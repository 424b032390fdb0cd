"""The routes under /v1 of a real worker, called with the standard library."""

import base64
import gzip
import http.client
import json
import shlex
import socket
import struct
import subprocess
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest

from inferstream.config.web import WebConfig
from inferstream.errors import SetupError
from inferstream.web.guard import Guard
from tests.docs import blocks
from tests.harness import load_model, wait_for
from tests.store.kit import COLOUR, TIMES, VECTOR, Host, metric, npy, png, ref, rows_run

MiB = 2**20
WEIGHTS = ref(b"weights")
INPUT = npy(np.int8([1, -2, 3]))
NEGATE, PICTURES, STORED, UNSTORED = ("0x" + digits * 20 for digits in ("aB", "02", "03", "04"))
TIMES_TABLE = {"triton_model": "http_times", "concurrency": 1}


@pytest.fixture(scope="module")
def folder(triton):
    recorded = f'parameters {{ key: "inferstream.sha256.1" value {{ string_value: "{WEIGHTS[7:]}" }} }}'
    return load_model(triton, "http_times", *VECTOR, TIMES.format(2), max_batch=64, config=recorded)


@pytest.fixture(scope="module")
def host():
    with Host() as host:
        host.files["/a"] = b""
        yield host


@pytest.fixture(scope="module")
def service(deploy_for_module, triton, folder, host):
    load_model(triton, "http_colour", *COLOUR)
    load_model(triton, "http_negate", {"x": ("INT8", [3])}, {"y": ("INT8", [3])}, 'return {"y": -inputs["x"]}')
    models = {
        "times": TIMES_TABLE | {"version": 1, "sha256": WEIGHTS[7:]},
        "colour": {"triton_model": "http_colour", "task": "classification"},
        "negate": {"triton_model": "http_negate"},
        "double": TIMES_TABLE,
        "absent": {},
    }
    web = tomllib.loads(blocks("http.md", "toml")[-1])["web"]
    aliases = {NEGATE: "negate", PICTURES: "colour", STORED: ref(INPUT), UNSTORED: ref(b"never put")}
    return deploy_for_module(
        models=models,
        limits={"memory": "32MiB", "record": "4MiB"},
        store={"url": "./store", "wait": "0s", "image_hosts": [host.address], "image_timeout": "1h"},
        web=web | {"aliases": web["aliases"] | aliases, "wait": "3s"},
    )


@pytest.fixture(scope="module")
def worker(service):
    return service.start()


@pytest.fixture
def pool():
    with ThreadPoolExecutor(40) as pool:
        yield pool


@contextmanager
def model_held(worker, folder, pool, headers=None):
    """Fills the model's one slot with a call that ends when the block does."""
    calls = rows_run(folder)
    (folder / "closed").touch()
    try:
        first = pool.submit(infer, worker, times([0]), headers)
        wait_for(lambda: rows_run(folder) != calls)
        yield first
    finally:
        (folder / "closed").unlink()


def call(worker, path, body=None, headers=None):
    with closing(http.client.HTTPConnection("127.0.0.1", worker.port, timeout=30)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        read = msgpack.unpackb if response.headers["Content-Type"] == "application/msgpack" else json.loads
        body = read(response.read())
    return SimpleNamespace(
        status=response.status, headers=response.headers, body=body, code=body.get("error", {}).get("code")
    )


def infer(worker, request, headers=None):
    return call(worker, "/v1/infer", json.dumps(request).encode(), headers)


def times(x, **fields):
    return {"model": "times", "input": {"x": x}, **fields}


def cortex(worker, work):
    response = call(worker, "/v1/cortex", json.dumps(work).encode())
    assert (response.status, list(response.body), response.body["data"][:2]) == (200, ["data", "info"], "0x")
    return response.body["info"], bytes.fromhex(response.body["data"][2:])


def test_a_request_is_answered_in_its_own_encoding(worker):
    request = times([1, 2], id=7, meta={"a": 1})
    reply = {"id": 7, "status": "ok", "model": "times", "version": "1", "meta": {"a": 1}}
    tensor = {"datatype": "FP32", "shape": [2]}
    assert infer(worker, request).body == reply | {"output": {"y": tensor | {"data": [2, 4]}}}
    packed = call(worker, "/v1/infer", msgpack.packb(request))
    assert packed.body == reply | {"output": {"y": tensor | {"data": struct.pack("<2f", 2, 4)}}}
    assert metric(worker, "requests_total", model="times", outcome="ok") == 2


def test_the_manuals_call(worker):
    command, printed = blocks("http.md", "console")[0].replace("6066", str(worker.port)).splitlines()
    assert subprocess.check_output([*shlex.split(command)[1:], "--noproxy", "*"], text=True) == printed


def test_a_body_may_be_chunked_or_compressed(worker):
    body = json.dumps(times([1] * 100_000)).encode()
    for response in (
        call(worker, "/v1/infer", iter([body[:9], body[9:]])),
        call(worker, "/v1/infer", gzip.compress(body), {"Content-Encoding": "gzip"}),
    ):
        assert response.body["output"]["y"]["data"] == [2] * 100_000


@pytest.mark.parametrize(
    ("request_", "status", "code"),
    [
        (times([1], inptu=1), 400, "malformed_request"),
        (times([1], reply_to="x"), 400, "reply_topic_refused"),
        (times([1], model="tmies"), 404, "unknown_model"),
        (times({"ref": ref(b"never put")}), 404, "not_found"),
        (times(["a"]), 422, "invalid_input"),
        (times([666]), 500, "inference_failed"),
        (times([1], model="absent"), 503, "model_unavailable"),
        (times([1], deadline_ms=10**12), 504, "deadline_exceeded"),
        (times([1], model="absent", deadline_ms=10**12), 504, "deadline_exceeded"),
    ],
)
def test_errors_have_fitting_statuses(worker, request_, status, code):
    assert infer(worker, times([1])).status == 200
    response = infer(worker, request_ | {"id": "mine"})
    assert (response.status, response.code, response.body["id"]) == (status, code, "mine")


def test_bodies_that_are_no_requests(worker):
    for body in b"", b"{", b"\xff\xfe", b"[" * 100_000:
        assert call(worker, "/v1/infer", body).status == 400
    assert call(worker, "/v1/infer", b"", {"Content-Length": str(2**40)}).status == 413
    assert call(worker, "/v1/infer", iter([bytes(MiB)] * 5)).status == 413
    assert call(worker, "/v1/infer", gzip.compress(bytes(20 * MiB)), {"Content-Encoding": "gzip"}).status == 413


def test_content_is_put_verified_and_used_by_hash(worker):
    content = npy([4.0])
    assert call(worker, f"/v1/content/{ref(content)}").code == "not_found"
    facts = {"ref": ref(content), "size": len(content)}
    assert call(worker, "/v1/content", content).body == call(worker, f"/v1/content/{ref(content)}").body == facts
    assert infer(worker, times({"ref": ref(content)}, model=WEIGHTS)).body["output"]["y"]["data"] == [8]
    assert call(worker, "/v1/content/sha256:..%2Finferstream.toml").status == 400


def test_a_form_is_not_stored_as_content(worker):
    refused = call(worker, "/v1/content", b"--x--", headers={"Content-Type": "multipart/form-data; boundary=x"})
    assert (refused.status, refused.code) == (400, "malformed_request")


def test_models_are_verified(worker):
    pinned = {"model": "times", "version": "1", "task": "tensor", "sha256": WEIGHTS, "confirmed": True}
    assert call(worker, "/v1/models/times").body == call(worker, f"/v1/models/{WEIGHTS}").body == pinned
    assert call(worker, "/v1/models/negate").body == pinned | {"model": "negate", "sha256": None, "confirmed": False}
    assert [call(worker, f"/v1/models/{name}").status for name in (ref(b"other"), "absent")] == [404, 503]


def test_callers_share_batches_and_get_their_own_answers(worker, folder, pool):
    with model_held(worker, folder, pool):
        before = len(rows_run(folder))
        calls = [pool.submit(infer, worker, times([n])) for n in range(30)]
        time.sleep(0.3)
    assert [call.result().body["output"]["y"]["data"] for call in calls] == [[2 * n] for n in range(30)]
    assert max(rows_run(folder)[before:]) > 1


def test_overload_is_refused_and_passes(worker, folder, pool):
    body = msgpack.packb(times({"npy": npy(np.zeros(MiB // 4, np.float32))}))
    with model_held(worker, folder, pool):
        calls = [pool.submit(call, worker, "/v1/infer", body) for _ in range(16)]
        refused = wait_for(lambda: next((call.result() for call in calls if call.done()), None))
        assert (refused.status, refused.headers["Retry-After"], refused.body["error"]["retryable"]) == (429, "1", True)
        assert infer(worker, {"model": "negate", "input": {"x": [1, 2, 3]}}).status == 200
    assert {call.result().status for call in calls} == {200, 429}
    assert call(worker, "/v1/infer", body).status == 200


def test_a_backlog_on_kafka_leaves_room_for_calls(service, worker, folder, pool):
    with model_held(worker, folder, pool):
        for _ in range(24):
            service.send(times({"npy": npy(np.zeros(MiB // 8, np.float32))}))
        share = metric(worker, "budget_bytes", pool="requests") * 3 / 4
        wait_for(lambda: metric(worker, "budget_used_bytes", pool="requests") >= share)
        waiting = metric(worker, "waiting", model="times")
        calls = [pool.submit(infer, worker, times([1], deadline_ms=2**60)) for _ in range(5)]
        wait_for(lambda: any(c.done() for c in calls) or metric(worker, "waiting", model="times") >= waiting + 5)
    assert [call.result().status for call in calls] == [200] * 5
    assert {reply["status"] for reply in service.replies(24)} == {"ok"}


def test_calls_that_hang_up_or_wait_too_long_are_never_run(worker, folder, pool):
    body = json.dumps(times([1], deadline_ms=2**60)).encode()
    with model_held(worker, folder, pool) as first:
        before = rows_run(folder)
        with socket.create_connection(("127.0.0.1", worker.port)) as connection:
            connection.sendall(b"POST /v1/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body))
            connection.sendall(body)
            stalled = pool.submit(call, worker, "/v1/infer", b"{", {"Content-Length": "9"})
            patient = pool.submit(infer, worker, times([1]))
            assert infer(worker, times([1], deadline_ms=time.time() * 1000 + 100)).status == 504
        assert (patient.result().status, stalled.result().status) == (503, 400)
    assert first.result().status == infer(worker, times([1])).status == 200
    assert rows_run(folder) == [*before, 1]
    assert "Traceback" not in worker.output()


def test_a_caller_that_hangs_up_during_a_fetch_leaves_nothing_behind(worker, host):
    body = json.dumps({"model": "colour", "input": {"image_url": host.url("/a?trickle=1")}, "deadline_ms": 2**60})
    with closing(http.client.HTTPConnection("127.0.0.1", worker.port)) as connection:
        connection.request("POST", "/v1/infer", body)
        wait_for(lambda: host.seen and metric(worker, "budget_used_bytes", pool="requests"))
    wait_for(lambda: not metric(worker, "budget_used_bytes", pool="requests"), 10)
    assert "Traceback" not in worker.output()


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://page.test", "Content-Type": "text/plain"},
        {"Origin": "null"},
        {"Origin": "http://localhost:3000"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "rebound.test:6066"},
        {"Host": "127.0.0.1.rebound.test"},
    ],
)
def test_a_web_page_cannot_call(worker, headers):
    for path, body in ("infer", b"{}"), ("cortex", b"{}"), ("content", b"x"), ("models/times", None):
        assert call(worker, f"/v1/{path}", body, headers).status == 403


def test_off_loopback_a_token_is_required():
    for host in "127.0.0.2", "::1", "localhost":
        Guard(WebConfig(host=host))
    for host in "0.0.0.0", "::", "", "192.0.2.1", "worker.test", "::ffff:0.0.0.0":
        with pytest.raises(SetupError, match="set `token`"):
            Guard(WebConfig(host=host))
    with pytest.raises(ValueError, match="not empty"):
        WebConfig(token="")


def test_cortex_work(worker):
    call(worker, "/v1/content", INPUT)
    assert cortex(worker, {"type": 1, "model": NEGATE.upper(), "input": STORED}) == ("ok", b"\xff\x02\xfd")
    assert cortex(worker, {"type": 2, "model": NEGATE.lower(), "input": "0X01fE03"}) == ("ok", b"\xff\x02\xfd")
    info, data = cortex(worker, {"type": 2, "model": PICTURES, "input": "0x" + png("blue").hex()})
    assert (info, json.loads(data)["category"]) == ("ok", "2")


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"type": None}, b"malformed_request"),
        ({"type": 3}, b"malformed_request"),
        *(({"input": text}, b"malformed_request") for text in ("", "0x", "010203", "0x010", "0x01 02 03", "0xzz", 5)),
        ({"input": "0x0102"}, b"invalid_input"),
        ({"model": "0"}, b"unknown_model"),
        ({"type": 1, "input": "0x../../inferstream.toml"}, b"not_found"),
        ({"type": 1, "input": UNSTORED}, b"not_found"),
    ],
)
def test_bad_cortex_work(worker, change, code):
    info, text = cortex(worker, {"type": 2, "model": NEGATE, "input": "0x010203"} | change)
    assert (info, text.partition(b":")[0]) == ("error", code)


def test_a_token_guards_every_route_and_a_stop_answers_every_call(deploy, folder, pool):
    worker = deploy(models={"times": TIMES_TABLE}, web={"infer": True, "token": "open-sesame"}).start()
    as_password = {"Authorization": "Basic " + base64.b64encode(b"me:open-sesame").decode()}
    for wrong in {}, {"Authorization": "Bearer open-sesam"}, {"Authorization": "Bearer é"}, as_password:
        for path, body in ("infer", b"{}"), ("cortex", b"{}"), ("content", b"x"), ("models/times", None):
            assert call(worker, f"/v1/{path}", body, wrong).status == 401
    right = {"Authorization": "Bearer open-sesame", "Host": "worker.test"}
    assert infer(worker, times({"ref": ref(b"")}), right).code == "invalid_input"  # There is no store.
    with model_held(worker, folder, pool, right) as under_way:
        waiting = pool.submit(infer, worker, times([1]), right)
        time.sleep(0.2)
        worker.send_signal()
        wait_for(lambda: infer(worker, times([1], deadline_ms=10**12), right).status == 503)
    assert (under_way.result().status, waiting.result().status, worker.wait_exit()) == (200, 503, 0)
    assert "open-sesame" not in worker.output()


def test_a_caller_that_stops_reading_is_hung_up_on(deploy, triton):
    load_model(triton, "http_wide", *VECTOR, 'return {"y": np.ones((1, 2_000_000), np.float32)}')
    worker = deploy(models={"http_wide": {}}, web={"infer": True, "wait": "2s"}).start()
    with closing(http.client.HTTPConnection("127.0.0.1", worker.port, timeout=30)) as connection:
        connection.request("POST", "/v1/infer", msgpack.packb({"model": "http_wide", "input": {"x": [1]}}))
        response = connection.getresponse()
        wait_for(lambda: metric(worker, "budget_used_bytes") == 0)
        with pytest.raises((ConnectionError, http.client.IncompleteRead)):
            response.read()
    assert "Traceback" not in worker.output()
