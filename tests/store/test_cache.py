"""The result cache, and models named by the hash of their weights."""

import shutil
from contextlib import closing

import numpy as np
import pytest

from inferstream.config.loading import load_config
from inferstream.errors import SetupError
from inferstream.pipeline import Pipeline
from inferstream.store import Store
from tests.codecs import signatures
from tests.engines.kit import build, linear
from tests.harness import load_model, unload_model, wait_for
from tests.store.kit import COLOUR, TIMES, VECTOR, Host, metric, npy, png, ref, rows_run

ENSEMBLE = """
platform: "ensemble" max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: [-1] }
output { name: "y" data_type: TYPE_FP32 dims: [-1] }
ensemble_scheduling { step {
    model_name: "cache_times" model_version: -1 input_map { key: "x" value: "x" } output_map { key: "y" value: "y" }
} }
"""
ALL_VERSIONS = "version_policy { all {} }"


@pytest.fixture(scope="module")
def host():
    with Host() as host:
        yield host


@pytest.fixture(scope="module")
def service(deploy_for_module, triton, host, tmp_path_factory):
    load_model(triton, "cache_times", *VECTOR, TIMES.format(2), config=ALL_VERSIONS)
    (triton.repository / "cache_ensemble/1").mkdir(parents=True)
    (triton.repository / "cache_ensemble/config.pbtxt").write_text(ENSEMBLE)
    load_model(triton, "cache_ensemble")
    load_model(triton, "cache_colour", *COLOUR)
    load_model(triton, "cache_writer", *signatures.FASTER_TRANSFORMER, max_batch=1)
    built = build(linear(tmp_path_factory.mktemp("onnx") / "pinned.onnx"), triton.repository, "--cpu", "--max-batch", 8)
    load_model(triton, "pinned")
    cached = {"triton_model": "cache_times", "cache": "1MiB"}
    models = {
        "times": cached,
        "first": cached | {"version": 1},
        "tiny": cached | {"cache": "4KiB"},
        "plain": {"triton_model": "cache_times"},
        "ensemble": cached | {"triton_model": "cache_ensemble"},
        "colour": cached | {"triton_model": "cache_colour", "task": "classification"},
        "writer": cached | {"triton_model": "cache_writer", "task": "text_generation"},
        "pinned": built,
    }
    service = deploy_for_module(models=models, store={"url": "./store", "image_hosts": [host.address]})
    service.start()
    return service


def hits(service, model):
    return metric(service.workers[0], "cache_total", model=model, result="hit")


def y(service, model, x, **fields):
    reply = service.ask({"model": model, "input": {"x": x}, **fields}, encoding="json")
    return reply["output"]["y"]["data"], reply["version"]


def test_a_repeated_request_is_not_run_again(service, triton):
    folder, request = triton.repository / "cache_times", {"model": "times", "input": {"x": [7]}}
    first = service.ask(request | {"id": 1})
    calls = rows_run(folder)
    assert service.ask(request | {"id": 2, "meta": "mine"}).body == first.body | {"id": 2, "meta": "mine"}
    assert (rows_run(folder), hits(service, "times")) == (calls, 1)
    assert y(service, "times", [7]) == y(service, "plain", [7]) == y(service, "plain", [7]) == ([14], "1")
    assert len(rows_run(folder)) == len(calls) + 3


def test_parameters_are_part_of_the_key(service):
    request = {"model": "colour", "input": {"image": png("red")}}
    tops = [len(service.ask(request | {"params": {"top_k": k}})["output"]["top"]) for k in (1, 2, 1, 2)]
    assert (tops, hits(service, "colour")) == ([1, 2, 1, 2], 2)


def test_a_url_is_fetched_each_time_and_a_reference_is_not(service, host):
    request, before = {"model": "colour", "input": {"image_url": host.url("/camera")}}, hits(service, "colour")
    for name, category in ("red", "0"), ("blue", "2"), ("red", "0"):
        host.files["/camera"] = png(name)
        assert service.ask(request)["output"]["category"] == category
    assert hits(service, "colour") == before + 1
    reference = {"ref": Store(service.config.parent / "store").put(npy([4.0]))}
    assert y(service, "times", reference) == ([8], "1")
    shutil.rmtree(service.config.parent / "store")
    assert y(service, "times", reference) == ([8], "1")


def test_errors_and_unseeded_generation_are_not_kept(service, triton):
    for _ in range(2):
        calls = rows_run(triton.repository / "cache_times")
        assert service.ask({"model": "times", "input": {"x": [666]}})["status"] == "error"
        assert rows_run(triton.repository / "cache_times") != calls
    for seed, expected in ({}, 0), ({"seed": 5}, 1):
        for _ in range(2):
            assert service.ask({"model": "writer", "input": {"prompt": "hi", **seed}})["status"] == "ok"
        assert hits(service, "writer") == expected


def test_the_cache_is_bounded(service):
    service.ask_all([{"model": "tiny", "input": {"x": [n]}} for n in range(30)])
    for x in [0], [0], [1] * 2000, [1] * 2000:
        assert y(service, "tiny", x)[0] == [2 * n for n in x]
    assert hits(service, "tiny") == 1


def test_no_result_outlives_its_weights(service, triton):
    for model in 2 * ["times", "first", "ensemble"]:
        assert y(service, model, [5]) == ([10], "1")
    assert hits(service, "ensemble") == 1

    load_model(triton, "cache_times", *VECTOR, TIMES.format(3), version=2, config=ALL_VERSIONS)
    assert y(service, "times", [5]) == ([15], "2")
    assert y(service, "ensemble", [5]) == ([15], "1")
    assert y(service, "first", [5]) == y(service, "times", [5], version=1) == ([10], "1")

    assert y(service, "times", [5]) == ([15], "2")
    load_model(triton, "cache_times", *VECTOR, TIMES.format(4), version=2, config=ALL_VERSIONS)
    assert y(service, "times", [5]) == ([20], "2")


def test_a_hash_pins_a_request_to_those_weights(service, triton, tmp_path):
    pin, folder, x = "sha256:" + service.tables["models"]["pinned"]["sha256"], triton.repository / "pinned", [1] * 4
    assert pin == ref((folder / "1/model.onnx").read_bytes())
    assert y(service, pin, x) == ([2] * 4, "1")
    for stranger in {"model": ref(b"other")}, {"model": pin, "version": 2}:
        assert service.ask({"input": {"x": x}} | stranger)["error"]["code"] == "unknown_model"

    # The repository is built anew, so that version 1 is something else.
    original = shutil.move(folder, tmp_path / "original")
    build(linear(tmp_path / "pinned.onnx", factor=9), triton.repository, "--cpu", "--max-batch", 8)
    load_model(triton, "pinned")
    before = len(service.replies())
    service.send({"model": pin, "input": {"x": x}})
    wait_for(lambda: "has other weights" in service.workers[0].output())
    assert len(service.replies()) == before
    next_start = Pipeline(load_config(service.config), print)
    with closing(next_start), pytest.raises(SetupError, match="has other weights"):
        next_start.start()

    unload_model(triton, "pinned")
    shutil.rmtree(folder)
    shutil.move(original, folder)
    load_model(triton, "pinned")
    assert np.frombuffer(service.replies(before + 1)[-1]["output"]["y"]["data"], np.float32).tolist() == [2] * 4
