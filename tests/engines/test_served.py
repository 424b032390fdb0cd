"""What the builder writes, on real Triton and through a real worker."""

import shutil
import threading
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from google.protobuf import text_format
from tritonclient.utils import InferenceServerException

import inferstream.local
from inferstream.local.models import minilm_onnx, resnet_onnx
from tests.engines.kit import build, config_of, convolution, infer, linear, run, save, sequence
from tests.harness import load_model, unload_model, wait_for

RANDOM = np.random.default_rng(0)
TOKENS = RANDOM.integers(1000, 2000, (2, 9))
CASES = {
    "resnet": (lambda _: resnet_onnx(), [], {"pixels": RANDOM.random((2, 3, 224, 224), np.float32)}),
    "minilm": (
        lambda _: minilm_onnx(),
        ["--shape", "input_ids=1:16:256"],
        {"input_ids": TOKENS, "attention_mask": np.ones_like(TOKENS), "token_type_ids": np.zeros_like(TOKENS)},
    ),
    "fixed": (convolution, ["--shape", "images=3x8x6"], {"images": RANDOM.random((2, 3, 8, 6), np.float32)}),
}


def serve_plan_configuration(triton, entry, model):
    """Loads a plan's configuration with only its backend changed: this Triton cannot run plans."""
    config, folder = config_of(entry), triton.repository / entry.name
    config.backend, config.platform = "python", ""
    config.instance_group[0].kind = "KIND_CPU"
    config.instance_group[0].ClearField("profile")
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(text_format.MessageToString(config))
    (folder / "1/model.onnx").symlink_to(model)
    shutil.copy(Path(inferstream.local.__file__).with_name("onnx_model.py"), folder / "1/model.py")
    load_model(triton, entry.name)


@pytest.mark.parametrize("case", CASES)
def test_triton_accepts_the_shapes_and_batching_of_a_real_plan(triton, tmp_path, repository, case):
    source, arguments, inputs = CASES[case]
    model, name = source(tmp_path / "m.onnx"), f"plan-{case}"
    build(model, repository, "--rtx", "--max-batch", 2, "--name", name, *arguments)
    assert (repository / name / "1/model.plan").stat().st_size > model.stat().st_size / 2
    serve_plan_configuration(triton, repository / name, model)
    [found] = infer(triton.url, name, **inputs).values()
    [expected] = onnxruntime.InferenceSession(model).run(None, inputs)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert config_of(repository / name).output[0].dims[-1] == expected.shape[-1]
    with pytest.raises(InferenceServerException, match="batch-size must be <= 2"):
        infer(triton.url, name, **{key: np.concatenate([array, array]) for key, array in inputs.items()})
    unload_model(triton, name)


def test_an_unbatched_model_with_text(triton, tmp_path):
    model = save(tmp_path / "words.onnx", "(string[n] x) => (string[n] y) { y = Identity(x) }")
    build(model, triton.repository, "--cpu", "--shape", "x=1:5")
    load_model(triton, "words")
    assert infer(triton.url, "words", x=np.array(["é".encode(), b""], object))["y"].tolist() == ["é".encode(), b""]
    unload_model(triton, "words")


@pytest.fixture(scope="module")
def service(deploy_for_module, triton, tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    pinned = build(linear(folder / "rolling.onnx"), triton.repository, "--cpu", "--max-batch", 8)
    ranged = sequence(folder / "ranged.onnx"), triton.repository, "--cpu", "--max-batch", 8, "--shape"
    narrow, wide = build(*ranged, "x=2:4"), build(*ranged, "x=2:6")
    load_model(triton, "rolling")
    load_model(triton, "ranged")
    models = {"rolling": {}, "pinned": pinned | {"triton_model": "rolling"}}
    models |= {"narrow": narrow | {"triton_model": "ranged"}, "wide": wide | {"triton_model": "ranged"}}
    service = deploy_for_module(models=models)
    service.start()
    yield service
    unload_model(triton, "rolling")
    unload_model(triton, "ranged")


def test_a_new_version_takes_traffic_without_a_failure_and_promotes_no_pinned_model(service, triton, tmp_path):
    replies, stop = [], threading.Event()

    def traffic():
        while not stop.is_set():
            requests = [{"model": name, "input": {"x": [1, 0, 0, 0]}} for name in ("rolling", "pinned") * 5]
            replies.extend(reply.body for reply in service.ask_all(requests))
            stop.wait(0.01)

    thread = threading.Thread(target=traffic)
    thread.start()
    try:
        wait_for(lambda: replies)
        for version in 2, 3:
            build(linear(tmp_path / "rolling.onnx", version + 1), triton.repository, "--cpu", "--max-batch", 8)
            assert run("models", "load", "rolling", "--config", service.config).exit_code == 0
            wait_for(lambda: any(reply.get("version") == str(version) for reply in replies[-10:]))  # noqa: B023
    finally:
        stop.set()
        thread.join()
    assert [reply for reply in replies if reply["status"] != "ok"] == []
    answers = {(r["model"], r["version"], np.frombuffer(r["output"]["y"]["data"], "<f4")[0]) for r in replies}
    assert answers == {("rolling", "1", 2), ("rolling", "2", 3), ("rolling", "3", 4), ("pinned", "1", 2)}


@pytest.mark.parametrize(("name", "longest"), [("narrow", 4), ("wide", 6)])
def test_the_worker_refuses_a_shape_outside_the_range_of_its_version(service, name, longest):
    # The CPU model would take any length, so a refusal can only be the worker's.
    lengths = 1, 2, longest, longest + 1
    requests = [{"model": name, "input": {"x": [2] * n, "mask": [3] * n, "shift": [5]}} for n in lengths]
    short, first, last, long = service.ask_all(requests, encoding="json")
    assert (first["output"]["y"]["data"], last["output"]["negated"]["data"]) == ([6, 6], [-5])
    assert short["error"]["code"] == long["error"]["code"] == "invalid_input"
    assert f"[2] to [{longest}]" in long["error"]["message"]
