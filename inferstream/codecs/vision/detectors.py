"""Detection heads that leave no overlaps to suppress: TensorRT's EfficientNMS plugin, and DETR."""

import numpy as np

from inferstream.codecs.base import Misfit, Tensors
from inferstream.codecs.pictures.placement import Placement
from inferstream.codecs.shared.binding import Role
from inferstream.codecs.shared.scores import probabilities
from inferstream.codecs.vision.base import NO_OVERLAPS
from inferstream.codecs.vision.head import Detector, Found, corners_of
from inferstream.config.models import ModelConfig
from inferstream.schemas.inputs import ObjectParams
from inferstream.schemas.limits import Limits
from inferstream.schemas.signature import Signature


class EfficientNms(Detector):
    """The first `count` rows hold objects, with corners in the input's pixels."""

    roles = {
        "count": Role("integer", names=("num_dets", "num_detections", "count")),
        "boxes": Role("float", ("objects", 4)),
        "scores": Role("float", ("objects",), ("det_scores", "detection_scores", "scores")),
        "classes": Role("number", ("objects",), ("det_classes", "detection_classes", "classes", "labels")),
    }
    by_position = True

    def __init__(self, config: ModelConfig, model: Signature, limits: Limits) -> None:
        super().__init__(config, model, limits)
        if self.outputs["count"].fixed_elements != 1:
            raise Misfit("tensors: the count must be an integer [1]; set `tensors.count`")
        self.refuse("iou", NO_OVERLAPS)

    def candidates(self, outputs: Tensors, placement: Placement, params: ObjectParams) -> Found:
        count, scores = self.read(outputs, "count").item(), self.read(outputs, "scores")
        if not 0 <= count <= len(scores):
            raise ValueError(f"the model counts {count} objects, but has rows for {len(scores)}")
        rows = self.likely(scores[:count], params)
        classes = self.read(outputs, "classes")[rows].astype(np.intp)
        return self.wanted(Found(self.read(outputs, "boxes")[rows], scores[rows], classes, rows), params)


class Detr(Detector):
    """Each query has logits, and a box as centre and size in fractions of the input.

    DETR's logits take a softmax, and their last class is "no object". Those of RT-DETR and its kin take a sigmoid.
    """

    roles = {
        "boxes": Role("float", ("queries", 4), ("pred_boxes", "boxes")),
        "logits": Role("float", ("queries", "classes"), ("logits", "pred_logits")),
    }
    min_score = 0.5

    def __init__(self, config: ModelConfig, model: Signature, limits: Limits) -> None:
        super().__init__(config, model, limits)
        self.refuse("iou", NO_OVERLAPS)
        classes, labels = self.outputs["logits"].dims[1], len(self.labels.names)
        if not config.activation and (not labels or classes == -1):
            raise Misfit('activation: set "softmax" for DETR or "sigmoid" for RT-DETR, or give `labels`')
        # A list of one name for each logit may as well end with "no object", so only a shorter one settles it.
        if not config.activation and labels == classes:
            raise Misfit('activation: set "sigmoid" for RT-DETR; for DETR leave "no object" out of `labels`')
        self._activation = config.activation or "softmax"
        self._classes = slice(-1 if self._activation == "softmax" else None)
        self.labels.check_count(classes - 1 if classes > 0 and self._activation == "softmax" else classes)

    def candidates(self, outputs: Tensors, placement: Placement, params: ObjectParams) -> Found:
        chances = probabilities(self.read(outputs, "logits"), self._activation)[:, self._classes]
        if self._activation == "softmax":
            scores = chances.max(1)
            rows = self.likely(scores, params)
            scores, classes = scores[rows], chances[rows].argmax(1)
        else:  # One query may be of several classes.
            rows, classes = np.divmod(self.likely(chances.ravel(), params), chances.shape[1])
            scores = chances[rows, classes]
        corners = corners_of(self.read(outputs, "boxes")[rows]) * (placement.canvas * 2)
        return self.wanted(Found(corners, scores, classes, rows), params)
