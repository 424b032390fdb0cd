"""Stand-ins for GPU engines: they cost almost no CPU, yet their outputs depend on their inputs.

Triton runs this file as each model's `model.py`, under NumPy 1, so it imports nothing from the project. The checker
calls the same functions on inputs that it prepares with Pillow and NumPy.
"""

import json
import time
from functools import cache
from pathlib import Path

import numpy as np

BUSY_BATCH, BUSY_SECONDS = 64, 0.01


@cache
def weights(*shape):
    return np.random.RandomState(0).standard_normal(shape).astype(np.float32)


def patches(pixels):
    """The mean colour of 16 parts of each picture, from a sparse grid of its pixels."""
    step = pixels.shape[-1] // 28
    grid = pixels[:, :, step // 2 :: step, step // 2 :: step][:, :, :28, :28]
    return grid.reshape(-1, 3, 4, 7, 4, 7).mean((3, 5), dtype=np.float32).reshape(-1, 48)


def linear(x):
    return {"y": x[:, :32] @ weights(32, 4)[: x.shape[1]] + x[:, -1:]}


def busy(x):
    """Takes as long for one row as for a full batch, as a GPU nearly does."""
    time.sleep(BUSY_SECONDS)
    return linear(x)


def classifier(pixels):
    if pixels.dtype == np.uint8:
        return {"logits": (patches(pixels.transpose(0, 3, 1, 2)) / 128 - 1) @ weights(48, 1000)}
    return {"logits": patches(pixels) @ weights(48, 1000) / 2}


class TritonPythonModel:
    def initialize(self, args):
        self.engine = globals()[json.loads(args["model_config"])["parameters"]["engine"]["string_value"]]
        self.calls = Path(args["model_repository"], "calls.txt").open("a", buffering=1)  # noqa: SIM115

    def execute(self, requests):
        import triton_python_backend_utils as triton

        responses = []
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
            start = time.time()
            outputs = self.engine(**inputs)
            if self.engine is busy:
                print(start, time.time(), len(inputs["x"]), file=self.calls)
            responses.append(triton.InferenceResponse([triton.Tensor(*output) for output in outputs.items()]))
        return responses
