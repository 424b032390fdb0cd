"""The job that every rival does, written as a competent user of tritonclient, NumPy and Pillow would write it.

Settings come from the environment. `answer` turns at most BATCH request values into their reply values with one Triton
call. No rival validates requests, isolates a bad one or publishes error events.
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
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse
from tritonclient.utils import np_to_triton_dtype

BOOTSTRAP, TRITON, REQUESTS, REPLIES, GROUP, MODEL, WORKLOAD = (
    os.environ[name] for name in ("BOOTSTRAP", "TRITON", "REQUESTS", "REPLIES", "GROUP", "MODEL", "WORKLOAD")
)
BATCH, UINT8 = int(os.environ["BATCH"]), bool(os.getenv("UINT8"))
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

client = triton.InferenceServerClient(TRITON)


def answer_msgpack(values: Sequence[bytes]) -> list[bytes]:
    requests = [msgpack.unpackb(value) for value in values]
    x = np.frombuffer(b"".join(r["input"]["x"]["data"] for r in requests), np.float32).reshape(len(requests), -1)
    rows = infer(x=x).as_numpy("y")
    return [msgpack.packb(reply(r, {"y": tensor(row.tobytes())})) for r, row in zip(requests, rows, strict=True)]


def answer_json(values: Sequence[bytes]) -> list[bytes]:
    requests = [json.loads(value) for value in values]
    rows = infer(x=np.array([r["input"]["x"] for r in requests], np.float32)).as_numpy("y").tolist()
    return [json.dumps(reply(r, {"y": tensor(row)})).encode() for r, row in zip(requests, rows, strict=True)]


def answer_seldon(values: Sequence[bytes]) -> list[bytes]:
    requests = [ModelInferRequest.FromString(value) for value in values]
    x = np.frombuffer(b"".join(r.raw_input_contents[0] for r in requests), np.float32).reshape(len(requests), -1)
    y = ModelInferResponse.InferOutputTensor(name="y", datatype="FP32", shape=[1, 4])
    return [
        ModelInferResponse(
            model_name=MODEL, model_version="1", id=r.id, outputs=[y], raw_output_contents=[row.tobytes()]
        ).SerializeToString()
        for r, row in zip(requests, infer(x=x).as_numpy("y"), strict=True)
    ]


def answer_image(values: Sequence[bytes]) -> list[bytes]:
    requests = [msgpack.unpackb(value) for value in values]
    logits = infer(pixels=np.stack([pixels(r["input"]["image"]) for r in requests])).as_numpy("logits")
    return [msgpack.packb(reply(r, best(row))) for r, row in zip(requests, logits, strict=True)]


def answer_copy(values: Sequence[bytes]) -> Sequence[bytes]:
    """The floor: what Kafka alone costs."""
    return values


def infer(**batches: np.ndarray) -> triton.InferResult:
    inputs = [
        triton.InferInput(name, batch.shape, np_to_triton_dtype(batch.dtype)).set_data_from_numpy(batch)
        for name, batch in batches.items()
    ]
    return client.infer(MODEL, inputs)


def pixels(encoded: bytes) -> np.ndarray:
    image = Image.open(io.BytesIO(encoded)).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)
    if UINT8:
        return np.asarray(image)
    return ((np.asarray(image, np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1)


def best(logits: np.ndarray) -> dict[str, Any]:
    scores = np.exp(logits - logits.max())
    index = int(scores.argmax())
    return {"category": str(index), "score": float(scores[index] / scores.sum())}


def tensor(data: object, size: int = 4) -> dict[str, Any]:
    return {"datatype": "FP32", "shape": [size], "data": data}


def reply(request: dict[str, Any], output: dict[str, Any]) -> dict[str, Any]:
    return {"id": request["id"], "status": "ok", "model": MODEL, "version": "1", "output": output}


if WORKLOAD == "yolo":
    from work_yolo import answer
elif WORKLOAD == "text":
    from work_text import answer
elif WORKLOAD == "events":
    from work_events import answer
else:
    answer = globals()[f"answer_{WORKLOAD}"]
