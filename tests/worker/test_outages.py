"""Triton or Kafka in trouble: requests wait, and only a request that is to blame fails."""

import time
from pathlib import Path

import numpy as np
import pytest
from tritonclient.grpc import InferenceServerClient

from inferstream.local.triton import Triton
from tests.harness import load_model, unload_model, wait_for, write_model
from tests.proxy import Proxy
from tests.worker.steerable import Steerable, results


@pytest.fixture
def own_triton(tmp_path):
    """A server that is not started yet, and that the test may kill."""
    (tmp_path / "models").mkdir()
    server = Triton(tmp_path / "models")
    yield server
    server.kill()


def send(service, model, numbers, **fields):
    for number in numbers:
        service.send(model.request(number, **fields))
    service.producer.flush()


def test_a_request_that_crashes_the_server_is_isolated_and_the_others_wait(deploy, own_triton):
    model = Steerable(own_triton)
    service = deploy(server=own_triton, models={model.name: {}})
    worker = service.start(ready=False)
    send(service, model, [1, 2, -1, 3, 4])
    send(service, model, [5], deadline_ms=time.time() * 1000 + 500)
    assert service.replies(1)[0]["error"]["code"] == "deadline_exceeded"  # The server has never been up.
    assert worker.get("/readyz")[0] == 503
    starts = 0
    while len(service.replies()) < 6:
        if not own_triton.running:
            own_triton.start()
            starts += 1
    replies = {reply["id"]: reply for reply in service.replies()[1:]}
    assert replies.pop(-1)["error"]["code"] == "inference_failed"
    assert results(list(replies.values())) == [1, 2, 3, 4]
    assert starts <= 7
    assert len(service.dead_letters(1)) == 1


def test_a_server_that_fails_everything_or_is_overloaded_is_an_outage(deploy, models):
    model, _ = models
    service = deploy(models={model.name: {}})
    model.set("sick")
    send(service, model, range(20))
    service.start(ready=False)
    wait_for(lambda: len(model.calls()) > 60)  # It has answered nothing yet.
    model.clear("sick")
    service.replies(20)
    for start, state in [(20, "sick"), (40, "busy")]:
        model.set(state)
        send(service, model, range(start, start + 20))
        time.sleep(2)
        assert len(service.replies()) == start
        model.clear(state)
        service.replies(start + 20)
    assert (results(service.replies()), service.dead_letters()) == (list(range(60)), [])

    assert {reply["error"]["code"] for reply in service.ask_all([model.request(-3)] * 20)} == {"inference_failed"}


def test_a_request_that_spoils_the_gpu_is_tried_a_bounded_number_of_times(deploy, models):
    model, _ = models
    service = deploy(models={model.name: {}})
    service.start()
    service.ask(model.request(1))
    send(service, model, [2, -2, 3])
    for _ in range(20):
        wait_for(lambda: (model.folder / "sick").exists() or len(service.replies()) == 4)
        if len(service.replies()) == 4:
            break
        time.sleep(0.3)
        model.clear("sick")  # as a restart would
    assert {reply["id"]: reply["status"] for reply in service.replies()} == {1: "ok", 2: "ok", -2: "error", 3: "ok"}


def test_a_missing_model_delays_no_other_and_may_come_back_changed(deploy, triton, models):
    other, model = models[0], Steerable(triton)
    service = deploy(models={model.name: {}, other.name: {}})
    service.start()
    service.ask(model.request(0))
    unload_model(triton, model.name)
    send(service, model, [1], version=1)
    send(service, model, [2])
    assert results([service.ask(other.request(3))]) == [3]
    inputs = {"x": ("FP32", [1]), "extra": ("FP32", [1], "optional: true")}
    load_model(triton, model.name, inputs, {"y": ("INT32", [1])}, 'return {"y": np.int32(inputs["x"] * 2)}')
    assert results(service.replies(4)) == [0, 1, 2, 3]
    load_model(
        triton, model.name, {"z": ("FP32", [1])}, {"y": ("INT32", [1])}, 'return {"y": np.int32(inputs["z"] * 2)}'
    )
    assert results([service.ask(model.request(4, input={"z": [4]}))]) == [4]


def test_a_model_that_stays_down_may_block_a_shared_topic_only_for_the_grace(deploy, models):
    model, _ = models
    service = deploy(limits={"memory": "32MiB", "outage_grace": "2s"}, models={"absent": {}, model.name: {}})
    worker = service.start()
    for number in range(150):
        service.send({"model": "absent", "id": number, "input": {"x": bytes(100_000)}})
    assert results([service.ask(model.request(1))]) == [1]
    errors = [reply["error"] for reply in service.replies() if reply["status"] == "error"]
    assert {(error["code"], error["retryable"]) for error in errors} == {("model_unavailable", True)}
    assert "holds up other models" in worker.output()
    assert len(service.dead_letters(len(errors))[0].raw) > 100_000


def test_with_two_servers_both_work_and_one_may_hang(deploy, triton, models, own_triton):
    near = models[0]
    far = Steerable(own_triton, near.name)
    own_triton.start()
    with Proxy(own_triton.port) as link:
        service = deploy(triton={"url": [triton.url, link.url]}, models={near.name: {}})
        service.start()
        send(service, near, range(200))
        service.replies(200)
        assert near.calls()
        assert far.calls()
        link.cut()
        send(service, near, range(200, 400))
        assert results(service.replies(400)) == list(range(400))


def test_shared_memory_survives_a_restart_of_either_side_and_leaks_nothing(deploy, own_triton):
    size = 100_000
    write_model(
        own_triton.repository, "big", {"x": ("FP32", [size])}, {"y": ("FP32", [size])}, 'return {"y": -inputs["x"]}'
    )
    own_triton.start()
    service = deploy(server=own_triton, models={"big": {}})

    def regions_after_asking():
        x = np.random.default_rng().random(size, np.float32)
        reply = service.ask(
            {"model": "big", "input": {"x": {"datatype": "FP32", "shape": [size], "data": x.tobytes()}}}
        )
        assert reply["output"]["y"]["data"] == (-x).tobytes()
        return regions()

    def regions():
        with InferenceServerClient(own_triton.url) as client:
            return set(client.get_system_shared_memory_status().regions)

    worker = service.start()
    seen = regions_after_asking()
    own_triton.kill()
    own_triton.start()
    regions_after_asking()
    before_crash = regions_after_asking()
    wait_for(lambda: service.committed() == {0: 3})
    worker.kill()
    worker = service.start()
    after_crash = regions_after_asking()
    assert len(seen) == len(before_crash) == len(after_crash) == 2
    assert not before_crash & after_crash
    worker.stop()
    assert not regions()
    assert not any(Path("/dev/shm", name).exists() for name in seen | before_crash | after_crash)


def test_a_full_queue_a_call_that_hangs_and_refused_shared_memory_fail_nothing(deploy, own_triton):
    model = Steerable(own_triton, config="dynamic_batching { default_queue_policy { max_queue_size: 1 } }")
    write_model(
        own_triton.repository, "big", {"x": ("UINT8", [-1])}, {"y": ("UINT8", [-1])}, 'return {"y": inputs["x"]}'
    )
    own_triton.arguments = ["--grpc-restricted-protocol=shared-memory:key=value"]
    own_triton.start()
    service = deploy(server=own_triton, models={model.name: {"concurrency": 8, "timeout": "1s"}, "big": {}})
    worker = service.start()
    model.set("stall")
    send(service, model, range(100))
    tensor = {"datatype": "UINT8", "shape": [300_000], "data": np.random.default_rng(0).bytes(300_000)}
    assert service.ask({"model": "big", "input": {"x": tensor}})["output"]["y"] == tensor
    assert "shared memory was refused" in worker.output()
    wait_for(lambda: "waits for Triton" in worker.output())
    model.clear("stall")
    assert results(service.replies(101)[1:]) == list(range(100))
