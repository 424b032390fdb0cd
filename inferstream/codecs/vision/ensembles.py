"""Models that take image files and return finished results, in tensors padded to the most objects in the batch.

Padding is told by an empty box, text or mask, never by a label or by a score alone: models differ in those.
Declared shapes are often wrong, so only those of the response count.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from inferstream.codecs.base import Misfit, Tensors
from inferstream.codecs.shared.binding import Role
from inferstream.codecs.shared.scores import finite
from inferstream.codecs.vision.base import NO_OVERLAPS, VisionCodec
from inferstream.config.models import ModelConfig
from inferstream.errors import SetupError
from inferstream.schemas.inputs import LineParams, ObjectParams, StuffParams
from inferstream.schemas.limits import Limits
from inferstream.schemas.outputs import (
    BoundingBox,
    DetectedObject,
    Detections,
    Instance,
    Instances,
    Keypoint,
    Pose,
    Poses,
    Stuff,
    Stuffs,
    TextLine,
    TextLines,
)
from inferstream.schemas.signature import Signature
from inferstream.schemas.tensor import Array

_NUMBERS, _TEXTS = Role("number"), Role("BYTES")
_BOXES = Role("number", names=("boxes", "box", "bounding_boxes"))
_SCORES = Role("number", names=("scores", "score"))
_LABELS = Role("BYTES", names=("labels", "categories"))
_RLES = Role("BYTES", names=("rles",))


class Ensemble(VisionCodec):
    Params: Any = ObjectParams
    by_position = True

    def __init__(self, config: ModelConfig, model: Signature, limits: Limits) -> None:
        if not any(spec.datatype == "BYTES" for spec in model.inputs):
            raise Misfit(
                f"head: this model takes no image files, so say how its outputs are laid out for {config.task}"
            )
        super().__init__(config, model, limits)
        if self.Params is ObjectParams:
            self.refuse("iou", NO_OVERLAPS)
            if "labels" not in self.roles:
                self.refuse("classes", "the model tells no classes")
        if self.Params is LineParams and "scores" not in self.outputs:
            self.refuse("min_score", "the model gives no scores")

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        super().check(config)
        if config.labels and "labels" not in cls.roles:
            raise SetupError(f"labels: an ensemble for {config.task} tells no classes; remove it, or set a `head`")

    def numbers(self, outputs: Tensors, role: str, count: int, width: int) -> Array:
        values = outputs[self.outputs[role].name]
        if values.size != count * width:
            raise ValueError(f"{self.outputs[role].name!r} has shape {list(values.shape)}, not [{count}, {width}]")
        return finite(values.astype(np.float64).reshape(count, width))

    def texts(self, outputs: Tensors, role: str, count: int | None = None) -> list[str]:
        values = outputs[self.outputs[role].name]
        if count not in (None, values.size):
            raise ValueError(f"{self.outputs[role].name!r} has shape {list(values.shape)}, not [{count}]")
        return [text.decode(errors="replace") for text in values.flat]

    def categories(self, outputs: Tensors, count: int | None = None) -> list[str]:
        """With `labels`, the model's are indexes into them."""
        texts = self.texts(outputs, "labels", count)
        return [self.labels[int(text)] if self.labels.names and text.isdecimal() else text for text in texts]

    def wanted(self, objects: Sequence[Any], params: Any) -> list[Any]:
        if getattr(params, "classes", None) is not None:
            names = {self.labels[name] if isinstance(name, int) else name for name in params.classes}
            objects = [found for found in objects if found.category in names]
        if getattr(params, "min_score", None):
            objects = [found for found in objects if found.score >= params.min_score or found.score == -1]
        if hasattr(params, "top_k"):
            objects = sorted(objects, key=lambda found: -found.score)[: params.top_k]
        return list(objects)


class DetectionEnsemble(Ensemble):
    roles = {"boxes": _BOXES, "labels": _LABELS}

    def decode(self, outputs: Tensors, context: Any) -> Detections:
        categories = self.categories(outputs)
        rows = self.numbers(outputs, "boxes", len(categories), 5)
        rows[:, 2:4] -= rows[:, :2]
        objects = map(DetectedObject, categories, rows[:, 4].tolist(), _boxes(rows[:, :4]))
        return Detections(self.wanted(list(filter(_has_area, objects)), context[1]), context[0].image)


class KeypointEnsemble(Ensemble):
    roles = {"keypoints": _NUMBERS, "boxes": _BOXES, "scores": _SCORES}

    def decode(self, outputs: Tensors, context: Any) -> Poses:
        count, size = (outputs[self.outputs[role].name].size for role in ("scores", "keypoints"))
        each = size // (3 * count) if count else 0
        points = self.numbers(outputs, "keypoints", count, 3 * each).reshape(count, each, 3)
        points[(points == -1).all(2)] = 0  # A missing point keeps its place, as in COCO.
        objects = map(
            Pose,
            [list(map(Keypoint, *pose)) for pose in points.transpose(0, 2, 1).tolist()],
            self.numbers(outputs, "scores", count, 1).ravel().tolist(),
            _boxes(self.numbers(outputs, "boxes", count, 4)),
        )
        return Poses(self.wanted(list(filter(_has_area, objects)), context[1]), context[0].image)


class OcrEnsemble(Ensemble):
    Params = LineParams
    roles = {"boxes": _BOXES, "texts": _TEXTS, "scores": Role("number", names=_SCORES.names, optional=True)}

    def decode(self, outputs: Tensors, context: Any) -> TextLines:
        texts = self.texts(outputs, "texts")
        count = len(texts)
        scores = self.numbers(outputs, "scores", count, 1) if "scores" in self.outputs else np.full(count, -1.0)
        lines = map(TextLine, texts, scores.ravel().tolist(), _boxes(self.numbers(outputs, "boxes", count, 4)))
        return TextLines(self.wanted([x for x in lines if x.text and _has_area(x)], context[1]), context[0].image)


class InstanceEnsemble(Ensemble):
    roles = {"rles": _RLES, "boxes": _BOXES, "labels": _LABELS, "scores": _SCORES}

    def decode(self, outputs: Tensors, context: Any) -> Instances:
        rles = self.texts(outputs, "rles")
        objects = map(
            Instance,
            rles,
            self.categories(outputs, len(rles)),
            self.numbers(outputs, "scores", len(rles), 1).ravel().tolist(),
            _boxes(self.numbers(outputs, "boxes", len(rles), 4)),
        )
        return Instances(self.wanted([found for found in objects if found.rle], context[1]), context[0].image)


class SemanticEnsemble(Ensemble):
    Params = StuffParams
    roles = {"rles": _RLES, "labels": _LABELS}

    def decode(self, outputs: Tensors, context: Any) -> Stuffs:
        rles = self.texts(outputs, "rles")
        stuffs = map(Stuff, rles, self.categories(outputs, len(rles)))
        return Stuffs(self.wanted([stuff for stuff in stuffs if stuff.rle], context[1]), context[0].image)


def _boxes(rows: Array) -> list[BoundingBox]:
    return list(map(BoundingBox, *rows.round(2).T.tolist()))


def _has_area(found: Any) -> bool:
    return bool(found.bounding_box.width > 0 and found.bounding_box.height > 0)
