"""Detection and instance masks with a YOLOv8 engine, in Pillow and NumPy."""

import io
import math
from collections.abc import Sequence
from typing import Any

import msgpack
import numpy as np
from PIL import Image
from work import infer, reply

SIZE, CLASSES, MIN_SCORE, IOU = 640, 80, 0.25, 0.45


def answer(values: Sequence[bytes]) -> list[bytes]:
    requests = [msgpack.unpackb(value) for value in values]
    images = [Image.open(io.BytesIO(r["input"]["image"])).convert("RGB") for r in requests]
    batch = np.empty((len(images), 3, SIZE, SIZE), np.float32)
    for image, pixels in zip(images, batch, strict=True):
        np.multiply(letterbox(image).transpose(2, 0, 1), np.float32(1 / 255), out=pixels)
    result = infer(images=batch)
    predictions, prototypes = result.as_numpy("output0"), result.as_numpy("output1")
    return [
        msgpack.packb(reply(request, found(image, predictions[n], None if prototypes is None else prototypes[n])))
        for n, (request, image) in enumerate(zip(requests, images, strict=True))
    ]


def placement(image: Image.Image) -> tuple[float, int, int]:
    scale = SIZE / max(image.size)
    return scale, (SIZE - round(image.width * scale)) // 2, (SIZE - round(image.height * scale)) // 2


def letterbox(image: Image.Image) -> np.ndarray:
    scale, left, top = placement(image)
    canvas = Image.new("RGB", (SIZE, SIZE), (114, 114, 114))
    size = round(image.width * scale), round(image.height * scale)
    canvas.paste(image.resize(size, Image.Resampling.BILINEAR), (left, top))
    return np.asarray(canvas)


def found(image: Image.Image, predictions: np.ndarray, prototypes: np.ndarray | None) -> dict[str, Any]:
    rows = predictions[:, predictions[4 : 4 + CLASSES].max(0) > MIN_SCORE].T
    scores, classes = rows[:, 4 : 4 + CLASSES].max(1), rows[:, 4 : 4 + CLASSES].argmax(1)
    corners = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
    kept = suppress(corners + classes[:, None] * 4096, scores)
    scale, *margin = placement(image)
    boxes = ((corners[kept] - margin * 2) / scale).clip(0, image.size * 2).tolist()
    if prototypes is not None:
        planes = np.tensordot(rows[kept, 4 + CLASSES :], prototypes, 1)
    objects = []
    for n, (row, (left, top, right, bottom)) in enumerate(zip(kept, boxes, strict=True)):
        item = {"category": str(classes[row]), "score": float(scores[row])}
        if prototypes is not None:
            left, top, right, bottom = box = math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
            region = tuple((np.array(box) * scale + margin * 2) * len(planes[n]) / SIZE)
            mask = Image.fromarray(planes[n]).resize((right - left, bottom - top), Image.Resampling.BILINEAR, region)
            item["rle"] = rle(np.asarray(mask) > 0)
        objects.append(
            item | {"bounding_box": {"left": left, "top": top, "width": right - left, "height": bottom - top}}
        )
    return {"objects": objects, "image": {"width": image.width, "height": image.height}}


def suppress(boxes: np.ndarray, scores: np.ndarray) -> list[int]:
    order, areas, kept = scores.argsort()[::-1], (boxes[:, 2:] - boxes[:, :2]).prod(1), []
    while order.size:
        best, order = order[0], order[1:]
        kept.append(best)
        sides = np.minimum(boxes[best, 2:], boxes[order, 2:]) - np.maximum(boxes[best, :2], boxes[order, :2])
        overlap = sides.clip(0).prod(1)
        order = order[overlap / (areas[best] + areas[order] - overlap) <= IOU]
    return kept


def rle(mask: np.ndarray) -> str:
    flat = mask.ravel("F")
    changes = np.flatnonzero(np.diff(flat, prepend=False))
    return ",".join(map(str, np.diff(changes, prepend=0, append=flat.size).tolist()))
