"""YOLO's outputs, for boxes, poses and masks. Each candidate is, in the input's pixels:

    yolov5            a row:     centre x, centre y, width, height, objectness, a score for each class, extras
    yolov8 (and 11)   a column:  centre x, centre y, width, height, a score for each class, extras
    yolo_end_to_end   a row:     left, top, right, bottom, score, class, extras

The extras are a pose's points, or the weights with which prototypes add up to a mask.
"""

from math import ceil
from typing import Any

import cv2
import numpy as np

from inferstream.codecs.base import Misfit, Tensors
from inferstream.codecs.pictures.placement import Pair, Placement
from inferstream.codecs.shared.binding import Role
from inferstream.codecs.shared.scores import finite
from inferstream.codecs.vision.base import NO_OVERLAPS
from inferstream.codecs.vision.head import Detector, Found, bounding_boxes, corners_of
from inferstream.codecs.vision.masks import Grid, rle_of
from inferstream.config.models import ModelConfig
from inferstream.schemas.inputs import ObjectParams
from inferstream.schemas.limits import Limits
from inferstream.schemas.outputs import BoundingBox, Instance, Instances, Keypoint, Pose, Poses
from inferstream.schemas.signature import Shape, Signature
from inferstream.schemas.tensor import Array

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_IOU = 0.45
_MAX_CANDIDATES = 10_000  # Suppression takes quadratic time.
_WHICH = (
    'head: the output does not tell which YOLO this is; set "yolov5" for [candidates, 5 + classes], '
    '"yolov8" for [4 + classes, candidates] or "yolo_end_to_end" for [objects, 6]'
)


class YoloDetector(Detector):
    roles = {"predictions": Role("float", ("values", "candidates"), ("output0", "output"))}
    min_score = 0.25

    def __init__(self, config: ModelConfig, model: Signature, limits: Limits) -> None:
        super().__init__(config, model, limits)
        dims = self.outputs["predictions"].dims
        others = [spec for spec in self.feed.model.outputs if spec not in self.outputs.values()]
        if len(others) == 1 and len(others[0].dims) == 3:
            raise Misfit('task: the model has mask prototypes; set "instance_segmentation"')
        self._head = _recognise(dims, self.feed.largest) if config.head == "yolo" else config.head
        if not self._head:
            raise Misfit(_WHICH)
        if self._head == "yolo_end_to_end":
            self.refuse("iou", NO_OVERLAPS)
        values = dims[0 if self._head == "yolov8" else 1]
        self._first_class = 4 if self._head == "yolov8" else 5
        self._first_extra = 6 if self._head == "yolo_end_to_end" else self._class_end(values)
        if values == -1:
            return
        # No model has more values than candidates, unless the head has the two axes the wrong way round.
        is_turned = values == max(dims) > 1000 and -1 not in dims
        if is_turned or self._first_extra <= self._first_class or not self._takes(values - self._first_extra):
            if config.head == "yolo" and self._head == "yolo_end_to_end" and values > dims[0]:
                raise Misfit(_WHICH)
            raise Misfit(f"head: {values} values for each candidate do not fit {self._head} for {config.task}")
        if self._head != "yolo_end_to_end":
            self.labels.check_count(self._first_extra - self._first_class)

    def _extras(self) -> int | None:
        """How many values follow the classes, or None if the labels must tell."""
        return 0

    def _takes(self, extras: int) -> bool:
        return extras == self._extras()

    def _class_end(self, values: int) -> int:
        extras = self._extras()
        if extras is not None and values != -1:
            return values - extras
        if extras is not None and not self.labels.names:
            raise Misfit("labels: the model's output does not show how many classes it has; list them")
        return self._first_class + (len(self.labels.names) or 1)

    def table(self, outputs: Tensors) -> Array:
        """The predictions with a row for each candidate."""
        predictions = self.read(outputs, "predictions")
        table = predictions.T if self._head == "yolov8" else predictions
        if not self._takes(table.shape[1] - self._first_extra):
            raise ValueError(f"an output of shape {list(predictions.shape)} does not fit {self._head} and the labels")
        return table

    def candidates(self, outputs: Tensors, placement: Placement, params: ObjectParams) -> Found:
        table, spec = self.table(outputs), self.outputs["predictions"]
        is_guessed = self.config.head == "yolo" and not spec.is_fixed
        if is_guessed and _recognise(outputs[spec.name].shape, placement.canvas) != self._head:
            raise ValueError(_WHICH)
        if self._head == "yolo_end_to_end":
            rows = self.likely(table[:, 4], params)
            classes = table[rows, 5].astype(np.intp)
            if (classes != table[rows, 5]).any():
                raise ValueError("the model's sixth value is no whole number, so no class; it does not fit the `head`")
            return self.wanted(Found(table[rows, :4], table[rows, 4], classes, rows), params)
        chances = table[:, self._first_class : self._first_extra]
        if _exceed_fractions(chances[:, -1]):
            raise ValueError("the model's last score is not in 0..1; if it is an angle, no head reads oriented boxes")
        if self._head == "yolov8":
            scores = chances.max(1)
        else:  # Few candidates have the objectness to be worth a look at their classes.
            scores, rows = np.zeros(len(table), table.dtype), self.likely(table[:, 4], params)
            scores[rows] = table[rows, 4] * chances[rows].max(1)
        rows = self.likely(scores, params)
        found = Found(finite(corners_of(table[rows, :4])), scores[rows], chances[rows].argmax(1), rows)
        found, iou = self.wanted(found, params), _IOU if params.iou is None else params.iou
        return found[_suppress(found.corners[:_MAX_CANDIDATES], found.classes[:_MAX_CANDIDATES], iou)]

    def extras(self, outputs: Tensors, found: Found) -> Array:
        return finite(self.table(outputs)[found.rows, self._first_extra :])


class YoloPoser(YoloDetector):
    def _extras(self) -> None:
        return None

    def _takes(self, extras: int) -> bool:
        return extras > 0 and extras % self.config.keypoint_values == 0

    def decode(self, outputs: Tensors, context: Any) -> Poses:
        placement, found = context[0], self.find(outputs, *context)
        values, width = self.extras(outputs, found), self.config.keypoint_values
        self._check_points(self.table(outputs)[:, self._first_extra], values)
        values = values.reshape(len(values), values.shape[1] // width, width)
        points = np.ones((*values.shape[:2], 3))
        points[..., :width] = values
        points[..., :2] = placement.to_original(values[..., :2]).round(2)
        keypoints = [list(map(Keypoint, *pose)) for pose in points.transpose(0, 2, 1).tolist()]
        return Poses(list(map(Pose, keypoints, found.scores.tolist(), bounding_boxes(found.corners))), placement.image)

    def _check_points(self, first_of_all: Array, found: Array) -> None:
        """The output's width does not tell classes, coordinates and visibilities apart, but only pixels exceed 1."""
        if self._head != "yolo_end_to_end" and np.ptp(first_of_all) and not _exceed_fractions(first_of_all):
            raise ValueError("the model has a score where its first point should be; give `labels` for all its classes")
        thirds = found[:, 2::3]
        if self.config.keypoint_values == 3:
            if _exceed_fractions(thirds):
                raise ValueError(
                    "a point's visibility is not in 0..1; if the model gives none, set `keypoint_values = 2`"
                )
        elif found.shape[1] % 3 == 0 and thirds.any() and not _exceed_fractions(thirds):
            raise ValueError("every third value of the model's points is a visibility; remove `keypoint_values`")


class YoloSegmenter(YoloDetector):
    roles = YoloDetector.roles | {"prototypes": Role("float", ("masks", "height", "width"), ("output1",))}

    def _extras(self) -> int:
        if (masks := self.outputs["prototypes"].dims[0]) == -1:
            raise Misfit("head: the number of mask prototypes must be fixed")
        return masks

    def decode(self, outputs: Tensors, context: Any) -> Instances:
        placement, found = context[0], self.find(outputs, *context)
        grid = Grid(self.read(outputs, "prototypes"), placement)
        # A mask is made of whole pixels, and so is its box.
        boxes = np.hstack([np.floor(found.corners[:, :2] + 0.01), np.ceil(found.corners[:, 2:] - 0.01)]).astype(int)
        boxes[:, 2:] = np.maximum(boxes[:, 2:] - boxes[:, :2], 1)
        boxes[:, :2] = np.minimum(boxes[:, :2], placement.original - boxes[:, 2:])
        objects = []
        rows = zip(
            boxes.tolist(), self.extras(outputs, found), found.classes.tolist(), found.scores.tolist(), strict=True
        )
        for box, weights, index, score in rows:
            prototypes, strips = grid.cover(*box)
            logits = finite(np.einsum("m,myx->yx", weights, prototypes))
            rle = rle_of(enlarge(logits) > 0 for enlarge in strips)
            objects.append(Instance(rle, self.labels[index], score, BoundingBox(*map(float, box))))
        return Instances(objects, placement.image)


def _recognise(dims: Shape, canvas: Pair) -> str | None:
    """Tells the layouts apart by the number of candidates: v8 has one for each cell of its grids, and v5 three."""
    cells = [sum(ceil(canvas[0] / stride) * ceil(canvas[1] / stride) for stride in strides) for strides in _STRIDES]
    if dims[1] in cells or dims[1] == -1 != dims[0]:
        return "yolov8"
    if dims[0] in [3 * count for count in cells]:
        return "yolov5"
    if 0 < dims[0] <= 1000 and dims[0] not in cells:
        return "yolo_end_to_end"
    return None


def _exceed_fractions(values: Array) -> bool:
    """Whether any lies outside 0..1 by more than an engine of low precision errs."""
    return bool(values.min(initial=0) < -0.01 or values.max(initial=0) > 1.01)


def _suppress(corners: Array, classes: Array, iou: float) -> Array:
    """The indexes of the boxes, given best first, that overlap no better one of their class by more than `iou`."""
    if len(corners) < 2:
        return np.arange(len(corners))
    boxes = corners.astype(np.float64)
    span = np.ptp(boxes) + 1
    boxes[:, 2:] -= boxes[:, :2]
    boxes[:, 0] += classes * span  # Each class gets a place of its own.
    ranks = np.arange(len(boxes), 0, -1)
    return np.asarray(cv2.dnn.NMSBoxes(boxes.tolist(), ranks.tolist(), 0, iou), np.intp)
