"""Stand-ins for GPU engines: they cost almost no CPU, yet their outputs depend on their inputs.

Triton runs this file as each model's `model.py`, under NumPy 1, so it imports nothing from the project. The checker
calls the same functions on inputs that it prepares with Pillow and NumPy.
"""

import json
import time
from functools import cache
from pathlib import Path

import numpy as np

BUSY_BATCH, BUSY_SECONDS = 64, 0.02
YOLO_BATCH, CATEGORIES, SIGHTINGS = 8, np.arange(10) * 8, 8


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


def encoder(input_ids, attention_mask):
    return {"last_hidden_state": weights(1021, 384).take(input_ids % 1021, axis=0)}


def objects(images):
    """For each picture and category: centre, size, score and 32 mask coefficients, which all follow its colours."""
    centres = [(110 + 105 * (n % 5), 255 + 130 * (n // 5)) for n in range(10)]
    colours = np.tanh((patches(images) - 0.45) @ weights(48, 10 * 37)).reshape(-1, 10, 37)
    boxes = np.hstack([centres, np.full((10, 2), 130)]) + 25 * colours[..., :4]
    return np.concatenate([boxes, 0.7 + 0.1 * colours[..., 4:5], colours[..., 5:]], axis=2)


def yolo(images, rows=84):
    """Rewrites only the candidates that hold an object, in an array that every call reuses."""
    seen, output = objects(images), _candidates(rows)[: len(images)]
    for sighting in range(SIGHTINGS):
        columns = np.arange(10) * 800 + sighting
        output[:, :4, columns] = seen[..., :4].transpose(0, 2, 1) + sighting
        output[:, 4 + CATEGORIES, columns] = seen[..., 4] - 0.03 * sighting
        output[:, 84:, columns] = seen[..., 5 : rows - 79].transpose(0, 2, 1)
    return {"output0": output}


def yolo_masks(images):
    return yolo(images, 116) | {"output1": prototypes()[: len(images)]}


@cache
def _candidates(rows):
    return np.tile(abs(weights(rows, 8400)) / 100, (YOLO_BATCH, 1, 1))


@cache
def prototypes():
    """Slow waves, so that masks have few edges, as real ones do."""
    across, down, phase = weights(3, 32, 1, 1)
    steps = np.arange(160, dtype=np.float32) / 12
    return np.tile(np.sin(across * steps + down * steps[:, None] + 3 * phase), (YOLO_BATCH, 1, 1, 1))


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
