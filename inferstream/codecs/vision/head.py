"""What the heads that find objects share: choosing among candidates, and boxes in the original's pixels."""

from abc import abstractmethod
from typing import Any

import numpy as np
from msgspec import Struct

from inferstream.codecs.base import Misfit, Tensors
from inferstream.codecs.pictures.feed import PixelFeed
from inferstream.codecs.pictures.placement import Placement
from inferstream.codecs.shared.scores import NOT_FINITE, finite
from inferstream.codecs.vision.base import VisionCodec
from inferstream.config.models import ModelConfig
from inferstream.schemas.inputs import ObjectParams
from inferstream.schemas.limits import Limits
from inferstream.schemas.outputs import BoundingBox, DetectedObject, Detections
from inferstream.schemas.signature import Signature
from inferstream.schemas.tensor import Array


class Head(VisionCodec):
    """A codec for a bare engine that takes pixels."""

    feed: PixelFeed

    def __init__(self, config: ModelConfig, model: Signature, limits: Limits) -> None:
        if any(spec.datatype == "BYTES" for spec in model.inputs):
            raise Misfit("head: a model that takes image files returns finished results; remove `head`")
        super().__init__(config, model, limits)


class Found(Struct):
    """Objects, one a row."""

    corners: Array
    """Left, top, right and bottom."""
    scores: Array
    classes: Array
    rows: Array
    """Where each is in the model's output."""

    def __getitem__(self, chosen: Array) -> "Found":
        return Found(self.corners[chosen], self.scores[chosen], self.classes[chosen], self.rows[chosen])


class Detector(Head):
    Params = ObjectParams
    min_score = 0.0
    """For requests that give none."""

    @abstractmethod
    def candidates(self, outputs: Tensors, placement: Placement, params: ObjectParams) -> Found:
        """The objects that `params` ask for, best first, with their corners on the canvas."""

    def decode(self, outputs: Tensors, context: Any) -> Any:
        found = self.find(outputs, *context)
        categories = map(self.labels.__getitem__, found.classes.tolist())
        objects = map(DetectedObject, categories, found.scores.tolist(), bounding_boxes(found.corners))
        return Detections(list(objects), context[0].image)

    def find(self, outputs: Tensors, placement: Placement, params: ObjectParams) -> Found:
        """The objects to report, with their corners in the original. One that lies in the padding is left out."""
        found = self.candidates(outputs, placement, params)
        # As pixels, these would be specks in the picture's corner.
        if len(found.corners) and np.abs(finite(found.corners)).max() < 1.5:
            raise ValueError(
                "the model gives its boxes as fractions of the input, as Ultralytics' RT-DETR does, "
                f"but the head {self.config.head} reads pixels"
            )
        found.corners = placement.to_original(found.corners.reshape(-1, 2, 2)).reshape(-1, 4)
        return found[np.flatnonzero((found.corners[:, 2:] > found.corners[:, :2]).all(1))[: params.top_k]]

    def likely(self, scores: Array, params: ObjectParams) -> Array:
        """The indexes of the scores that are high enough, best first."""
        if scores.size and not np.isfinite(scores.max()):
            raise ValueError(NOT_FINITE)
        least = self.min_score if params.min_score is None else params.min_score
        rows = np.flatnonzero(scores >= least if least else scores > 0)
        return rows[np.argsort(-scores[rows], kind="stable")]

    def wanted(self, found: Found, params: ObjectParams) -> Found:
        return found if params.classes is None else found[np.isin(found.classes, params.classes)]


def corners_of(boxes: Array) -> Array:
    """From rows of centre x, centre y, width and height."""
    centres, halves = boxes[:, :2], boxes[:, 2:4] / 2
    return np.hstack([centres - halves, centres + halves])


def bounding_boxes(corners: Array) -> list[BoundingBox]:
    """To a hundredth of a pixel, which keeps JSON short."""
    corners = corners.astype(np.float64).round(2)
    corners[:, 2:] -= corners[:, :2]
    return list(map(BoundingBox, *corners.round(2).T.tolist()))
