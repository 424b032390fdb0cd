"""The job that every rival does, written as a competent user of tritonclient, NumPy and Pillow would write it.

Settings come from the environment. No rival validates requests, isolates a bad one or publishes error events.
"""

import io
import json
import os
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np
import tritonclient.grpc as triton
from PIL import Image

BOOTSTRAP, TRITON, REQUESTS, REPLIES, GROUP, MODEL, WORKLOAD = (
    os.environ[name] for name in ("BOOTSTRAP", "TRITON", "REQUESTS", "REPLIES", "GROUP", "MODEL", "WORKLOAD")
)
BATCH, WIDTH, PIXELS = int(os.environ["BATCH"]), int(os.getenv("WIDTH", "32")), os.getenv("PIXELS", "FP32")
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

client = triton.InferenceServerClient(TRITON)


def answer(values: Sequence[bytes]) -> list[bytes]:
    """Turns at most BATCH request values into their reply values with one Triton call."""
    if WORKLOAD == "json":
        requests = [json.loads(value) for value in values]
        rows = infer("x", np.array([r["input"]["x"] for r in requests], np.float32), "y").tolist()
        return [json.dumps(reply(r, {"y": tensor(row)})).encode() for r, row in zip(requests, rows, strict=True)]
    requests = [msgpack.unpackb(value) for value in values]
    if WORKLOAD == "msgpack":
        x = np.frombuffer(b"".join(r["input"]["x"]["data"] for r in requests), np.float32).reshape(-1, WIDTH)
        return [
            msgpack.packb(reply(r, {"y": tensor(row.tobytes())}))
            for r, row in zip(requests, infer("x", x, "y"), strict=True)
        ]
    logits = infer("pixels", np.stack([pixels(r["input"]["image"]) for r in requests]), "logits")
    return [msgpack.packb(reply(r, best(row))) for r, row in zip(requests, logits, strict=True)]


def infer(input_name: str, batch: np.ndarray, output_name: str) -> np.ndarray:
    data = triton.InferInput(input_name, batch.shape, PIXELS)
    data.set_data_from_numpy(batch)
    return client.infer(MODEL, [data]).as_numpy(output_name)


def pixels(encoded: bytes) -> np.ndarray:
    image = Image.open(io.BytesIO(encoded)).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
    if PIXELS == "UINT8":
        return np.asarray(image)
    return ((np.asarray(image, np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1)


def best(logits: np.ndarray) -> dict[str, Any]:
    scores = np.exp(logits - logits.max())
    index = int(scores.argmax())
    return {"category": str(index), "score": float(scores[index] / scores.sum())}


def tensor(data: object) -> dict[str, Any]:
    return {"datatype": "FP32", "shape": [4], "data": data}


def reply(request: dict[str, Any], output: dict[str, Any]) -> dict[str, Any]:
    return {"id": request["id"], "status": "ok", "model": MODEL, "version": "1", "output": output}
