"""Standard TensorRT and Triton's TensorRT backend, in the project's images. Needs Docker and an NVIDIA GPU."""

import os
import shutil
import subprocess
import uuid
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from tritonclient.grpc import InferenceServerClient

from inferstream.engines.nvidia import find_gpu
from inferstream.local.models import minilm_onnx, resnet_onnx
from inferstream.local.process import free_port
from tests.engines.kit import infer
from tests.engines.test_served import CASES
from tests.harness import wait_for

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(3600)]

RELEASE = os.environ.get("NVIDIA_RELEASE", "26.09")


def docker(*arguments):
    subprocess.run(["docker", *map(str, arguments)], check=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Triton's address, and a function that builds and loads a model."""
    if not find_gpu():
        pytest.exit("these tests need an NVIDIA GPU and its driver, and this machine has none", returncode=1)
    if not shutil.which("docker"):
        pytest.exit("these tests need Docker with the NVIDIA Container Toolkit", returncode=1)
    folder, port, container = tmp_path_factory.mktemp("gpu"), free_port(), f"inferstream-{uuid.uuid4().hex}"
    (folder / "models").mkdir()
    image, project = f"inferstream-builder:{RELEASE}", Path(__file__).parents[2]
    docker("build", "--target=builder", f"--build-arg=NVIDIA_RELEASE={RELEASE}", "--tag", image, project)
    run = "run", "--rm", "--gpus=all", f"--volume={folder}:/work", "--workdir=/work"
    triton = f"nvcr.io/nvidia/tritonserver:{RELEASE}-py3", "tritonserver", "--model-repository=/work/models"
    publish = f"--publish=127.0.0.1:{port}:8001"
    docker(*run, "--detach", "--name", container, publish, *triton, "--model-control-mode=explicit")
    url = f"127.0.0.1:{port}"

    def serve(model, name, *arguments):
        shutil.copy(model, folder / f"{name}.onnx")
        command = "inferstream", "engine", "build", f"{name}.onnx", "--repository=models", "--timing-cache=timings"
        docker(*run, f"--user={os.getuid()}", image, *command, "--max-batch=4", *arguments)
        with InferenceServerClient(url) as client:
            client.load_model(name)

    def is_up():
        logs = subprocess.run(["docker", "logs", container], capture_output=True, check=True)
        return b"Started GRPCInferenceService" in logs.stdout + logs.stderr

    try:
        wait_for(is_up, 300)
        yield url, serve
    finally:
        docker("rm", "--force", container)


def assert_close(found, model, inputs, tolerance):
    [expected] = onnxruntime.InferenceSession(model).run(None, inputs)
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("precision", ["no-fp16", "fp16"])
@pytest.mark.parametrize(("case", "source"), [("resnet", resnet_onnx), ("minilm", minilm_onnx)])
def test_a_served_plan_agrees_with_onnxruntime(server, case, source, precision):
    (url, serve), (_, arguments, inputs) = server, CASES[case]
    serve(source(), f"{case}-{precision}", f"--{precision}", *arguments)
    [found] = infer(url, f"{case}-{precision}", **inputs).values()
    assert_close(found, source(), inputs, 2e-2 if precision == "fp16" else 5e-3)  # TF32 is on by default


def test_a_served_plan_takes_pixels(server):
    url, serve = server
    serve(resnet_onnx(), "pixels", "--image-input", "--mean=0.5", "--std=0.25")
    pixels = np.random.default_rng(0).integers(0, 256, (3, 224, 224, 3), np.uint8)
    floats = ((pixels / 255 - 0.5) / 0.25).transpose(0, 3, 1, 2).astype(np.float32)
    assert_close(infer(url, "pixels", pixels=pixels)["logits"], resnet_onnx(), {"pixels": floats}, 5e-3)
