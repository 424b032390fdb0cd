"""References, URLs and outputs too large for their topic, through real Kafka and Triton."""

import io
import os
import signal
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import psutil
import pytest

from inferstream.store import Store
from tests.harness import load_model, wait_for
from tests.store.kit import COLOUR, TIMES, VECTOR, Host, metric, npy, path_of, png, ref, rows_run

MiB = 2**20
PAIR = (
    {"a": ("UINT8", [-1]), "b": ("UINT8", [-1])},
    {"ends": ("UINT8", [2])},
    """
    while os.path.exists(folder + "/closed"):
        time.sleep(0.01)
    return {"ends": np.stack([inputs["a"][:, -1], inputs["b"][:, -1]], 1)}
    """,
)


@pytest.fixture(scope="module")
def hosts():
    with ExitStack() as stack:
        hosts = {name: stack.enter_context(Host()) for name in ("good", "slow", "unlisted")}
        for host in hosts.values():
            host.files |= {"/red": png("red"), "/blue": png("blue")}
        yield hosts


@pytest.fixture(scope="module")
def models(triton):
    load_model(triton, "fetch_double", *VECTOR, TIMES.format(2))
    load_model(triton, "fetch_colour", *COLOUR)
    return {
        "double": {"triton_model": "fetch_double"},
        "colour": {"triton_model": "fetch_colour", "task": "classification"},
    }


@pytest.fixture(scope="module")
def service(deploy_for_module, triton, hosts, models):
    load_model(triton, "fetch_pair", *PAIR)
    listed = [hosts["good"].address, hosts["slow"].address]
    service = deploy_for_module(
        models=models | {"pair": {"triton_model": "fetch_pair"}},
        limits={"memory": "32MiB", "record": "8MiB"},
        store={"url": "./store", "wait": "1s", "image_hosts": listed, "image_timeout": "2s", "image_size": "1MiB"},
    )
    service.folder = service.config.parent / "store"
    service.folder.with_name("volume").mkdir()
    service.folder.symlink_to("volume")
    service.store = Store(service.folder)
    service.small = service.create_topic(f"{service.name}.out.small", config={"max.message.bytes": "10000"})
    service.start()
    return service


def double(x, **fields):
    return {"model": "double", "input": {"x": x}, **fields}


def colour(**input):
    return {"model": "colour", "input": input}


def values(reply, name="y", dtype=np.float32):
    return np.frombuffer(reply["output"][name]["data"], dtype).tolist()


def replied(service, id):
    return next((reply for reply in service.replies() if reply["id"] == id), None)


def soon(seconds):
    return int((time.time() + seconds) * 1000)


@contextmanager
def store_outage(service):
    """The store's folder is a link, which is turned to a file."""

    def point(target):
        link = service.folder.with_name("link")
        link.symlink_to(target)
        link.replace(service.folder)

    point(service.config)
    try:
        yield
    finally:
        point("volume")


def test_tensors_and_images_by_reference(service):
    table = np.arange(6).reshape(2, 3)
    arrays = [table.astype(kind) for kind in ("<f4", ">f8", "u1", ">i2", "f2")] + [np.asfortranarray(table)]
    replies = service.ask_all([double({"ref": service.store.put(npy(array))}) for array in arrays])
    assert [values(reply) for reply in replies] == [[0, 2, 4, 6, 8, 10]] * len(arrays)
    reply = service.ask(colour(ref=service.store.put(png("green"))), encoding="json")
    assert reply["output"]["category"] == "1"


def test_bad_references(service):
    damaged = service.store.put(npy([1.0]))
    path_of(service.folder, damaged).write_bytes(npy([2.0]))
    lying = npy(np.zeros(4)).replace(b"(4,), }" + b" " * 12, b"(4000000000000,), }")
    cases = [
        (ref(b"never put"), "not_found", "has no"),
        (damaged, "not_found", "does not match"),
        ("sha256:../../inferstream.toml", "invalid_input", "not a reference"),
        (service.store.put(bytes(8 * MiB + 1)), "too_large", "the limit is 8MiB"),
        (service.store.put(npy(np.array([print], object))), "invalid_input", "holds object"),
        (service.store.put(lying), "invalid_input", "promises"),
        (service.store.put(b""), "invalid_input", "not a valid .npy"),
    ]
    for reply, (_, code, words) in zip(service.ask_all([double({"ref": c[0]}) for c in cases]), cases, strict=True):
        assert (reply["error"]["code"], reply["error"]["retryable"]) == (code, code == "not_found")
        assert words in reply["error"]["message"]


def test_content_that_comes_a_little_late_is_waited_for(service):
    content = npy([21.0])
    service.send(double({"ref": ref(content)}, id="early"))
    assert values(service.ask(double([1]))) == [2]
    service.store.put(content)
    assert values(wait_for(lambda: replied(service, "early"))) == [42]


def test_an_outage_of_the_store_delays_only_what_needs_it(service, hosts):
    reference, began = service.store.put(npy([3.0])), time.monotonic()
    with store_outage(service):
        service.send(double({"ref": reference}, id="waits"))
        service.send(double([1.0] * 5000, id="spills", reply_to=service.small))
        hurried, inline, by_url = service.ask_all(
            [
                double({"ref": reference}, deadline_ms=soon(0.5)),
                double([1]),
                colour(image_url=hosts["good"].url("/red")),
            ]
        )
        assert (hurried["error"]["code"], inline["status"], by_url["status"]) == ("deadline_exceeded", "ok", "ok")
        time.sleep(max(0, began + 1.6 - time.monotonic()))  # past `store.wait`
        assert not replied(service, "waits")
    assert values(wait_for(lambda: replied(service, "waits"))) == [6]
    assert service.read(service.small, 1)[0]["status"] == "ok"


@pytest.mark.parametrize("encoding", ["msgpack", "json"])
def test_an_output_too_large_for_its_topic_goes_to_the_store(service, encoding):
    before, x = len(service.read(service.small)), np.arange(0.25, 5000)
    for request in double(x.tolist()), double([1.0] * 500):
        service.send(request | {"reply_to": service.small}, encoding=encoding, key=b"in order")
    large, small = service.read(service.small, before + 2)[before:]
    assert small["output"]["y"]["shape"] == [500]
    stored = np.load(io.BytesIO(service.store.get(large["output"]["y"]["ref"])))
    assert (stored.dtype, stored.tolist()) == (np.float32, (2 * x).tolist())
    assert values(service.ask(double(large["output"]["y"]))) == (4 * x).tolist()


def test_a_backlog_of_large_content_stays_within_the_budget(service, triton):
    """It refers to 360 MiB, twice a request and under one key, while the model stands still and the budget is 32."""
    refs = [{"ref": service.store.put(npy(np.full(3 * MiB, n, np.uint8)))} for n in range(3)]
    worker, gate = psutil.Process(service.workers[0].pid), triton.repository / "fetch_pair/closed"
    service.ask({"model": "pair", "input": {"a": refs[0], "b": refs[0]}})
    before, idle = len(service.replies()), worker.memory_info().rss
    gate.touch()
    try:
        for n in range(60):
            service.send({"model": "pair", "input": {"a": refs[n % 3], "b": refs[n // 20]}}, key=b"one")
        assert service.ask(double({"ref": service.store.put(npy([1.0]))}))["status"] == "ok"
        time.sleep(0.5)
        assert worker.memory_info().rss - idle < 64 * MiB
    finally:
        gate.unlink()
    replies = service.replies(before + 61)[before + 1 :]
    assert [values(reply, "ends", np.uint8) for reply in replies] == [[n % 3, n // 20] for n in range(60)]


def test_image_urls(service, hosts):
    good, unlisted = hosts["good"], hosts["unlisted"]
    cases = {
        good.url("/red"): "0",
        good.url("/?to=/blue"): "2",
        good.url("/?to=" + hosts["slow"].url("/blue")): "2",
        good.url("/blue?flaky=1"): "2",
        good.url("/absent?secret=hush"): "not_found",
        good.url("/red?length=99999"): "not_found",
        good.url("/red?length=2000000"): "too_large",
        good.url("/red?endless=1"): "too_large",
        good.url("/red?trickle=1"): "not_found",
        good.url("/?to=itself"): "invalid_input",
        good.url("/?to=file:///red"): "invalid_input",
        good.url("/?to=" + unlisted.url("/red")): "invalid_input",
        good.url(f"/?to=//{unlisted.address}/red"): "invalid_input",
        unlisted.url("/red?secret=hush"): "invalid_input",
    }
    replies = service.ask_all([colour(image_url=url) for url in cases])
    outcomes = [reply["output"]["category"] if reply["status"] == "ok" else reply["error"]["code"] for reply in replies]
    assert dict(zip(cases, outcomes, strict=True)) == cases
    assert unlisted.seen == []
    assert not any("Cookie" in headers for _, headers in good.seen)
    assert "hush" not in str([reply.body for reply in replies]) + service.workers[0].output()


def test_a_slow_host_holds_up_no_other(service, hosts):
    before = len(service.replies())
    for _ in range(50):
        service.send(colour(image_url=hosts["slow"].url("/blue?held=1")))
    service.ask_all([colour(image_url=hosts["good"].url("/red")), colour(ref=service.store.put(png("red")))])
    hosts["slow"].go_on.set()
    assert [reply["output"]["category"] for reply in service.replies(before + 52)[before:]] == ["0"] * 2 + ["2"] * 50


def test_memory_is_given_back_however_a_fetch_ends(service, hosts):
    stored, trickle = {"ref": service.store.put(npy(np.uint8([1])))}, hosts["good"].url("/red?trickle=1")
    replies = service.ask_all(
        [
            {"model": "pair", "input": {"a": stored, "b": stored}},
            {"model": "pair", "input": {"a": stored, "b": {"ref": ref(b"never put")}}},
            colour(image_url=trickle) | {"deadline_ms": soon(0.3)},
            colour(image_url=hosts["good"].url("/red?endless=1")),
        ]
    )
    assert [reply["error"]["code"] for reply in replies[1:]] == ["not_found", "deadline_exceeded", "too_large"]
    wait_for(lambda: metric(service.workers[0], "budget_used_bytes", pool="requests") == 0, 10)
    assert metric(service.workers[0], "budget_bytes", pool="requests") > 0


def test_s3_serves_a_worker_and_when_it_hangs_blocks_neither_requests_nor_a_stop(deploy, s3, models, triton):
    service = deploy(models=models, store={"url": "s3://content/worker", "endpoint": s3.endpoint})
    store, worker = Store("s3://content/worker", s3.endpoint), service.start()
    x = np.arange(0.25, 300_000, dtype=np.float32)  # above Kafka's limit, both ways
    request = double({"ref": store.put(npy(x))})
    assert np.array_equal(np.load(io.BytesIO(store.get(service.ask(request)["output"]["y"]["ref"]))), 2 * x)
    calls = rows_run(triton.repository / "fetch_double")
    os.kill(s3.pid, signal.SIGSTOP)
    try:
        service.send(request)
        assert values(service.ask(double([1]))) == [2]
        worker.stop(10)
    finally:
        os.kill(s3.pid, signal.SIGCONT)
    assert worker.returncode == 0, worker.output()
    assert "Traceback" not in worker.output()
    assert service.committed() == {0: 1}
    assert rows_run(triton.repository / "fetch_double") == [*calls, 1]
