"""Semantic segmentation by a bare engine: class logits for each pixel, or the class of each."""

from collections.abc import Iterable, Iterator
from typing import Any

import cv2
import numpy as np

from inferstream.codecs.base import Misfit, Tensors
from inferstream.codecs.pictures.placement import Placement
from inferstream.codecs.shared.binding import Role
from inferstream.codecs.shared.scores import finite
from inferstream.codecs.vision.head import Head
from inferstream.codecs.vision.masks import Enlarge, Grid, runs_of, write_rle
from inferstream.config.models import ModelConfig
from inferstream.schemas.inputs import StuffParams
from inferstream.schemas.limits import Limits
from inferstream.schemas.outputs import Stuff, Stuffs
from inferstream.schemas.signature import Signature
from inferstream.schemas.tensor import Array

_UNSEEN = -1  # The class of the pixels that a crop left out.


class PixelClassifier(Head):
    """Logits are enlarged bilinearly before the best is taken, as transformers and torchvision do."""

    Params = StuffParams
    roles = {"logits": Role("number", names=("logits", "out"))}

    def __init__(self, config: ModelConfig, model: Signature, limits: Limits) -> None:
        super().__init__(config, model, limits)
        spec = self.outputs["logits"]
        self._axis = 0 if self.feed.channels_first else 2
        if len(spec.dims) == 3 and len(self.labels.names) == spec.dims[2 - self._axis] != spec.dims[self._axis]:
            self._axis = 2 - self._axis
        classes = spec.dims[self._axis] if len(spec.dims) == 3 else 1
        self._is_chosen = "INT" in spec.datatype or spec.datatype == "BOOL"
        if len(spec.dims) not in (2, 3) or self._is_chosen != (classes == 1):
            raise Misfit("head: logits needs a float output [classes, height, width] or an integer one [height, width]")
        if not self._is_chosen:
            self.labels.check_count(classes)

    def decode(self, outputs: Tensors, context: Any) -> Stuffs:
        placement, params = context
        output = self.read(outputs, "logits")
        planes = output[None] if output.ndim == 2 else np.moveaxis(output, self._axis, 0)
        planes, strips = Grid(planes, placement).cover(0, 0, *placement.original)
        if self._is_chosen:
            chosen = planes[0].astype(np.float32)
            maps = (enlarge(chosen, interpolation=cv2.INTER_NEAREST).astype(np.int32) for enlarge in strips)
        else:
            # A class that is best in no cell could win only a sliver between cells, and most classes are such.
            best = finite(planes.max(0))
            rivals = {i: np.ascontiguousarray(plane) for i, plane in enumerate(planes) if (plane == best).any()}
            maps = (_best(rivals, enlarge) for enlarge in strips)
        edges, classes = runs_of(_blank_unseen(maps, placement))
        present = [i for i in np.unique(classes).tolist() if i >= 0 and (params.classes is None or i in params.classes)]
        return Stuffs([Stuff(write_rle(edges, classes == i), self.labels[i]) for i in present], placement.image)


def _blank_unseen(maps: Iterable[Array], placement: Placement) -> Iterator[Array]:
    (left, top), (right, bottom) = placement.to_original(np.reshape(placement.covered, (2, 2))).round().astype(int)
    for strip in maps:
        strip[: max(left, 0)] = strip[max(right, 0) :] = strip[:, :top] = strip[:, bottom:] = _UNSEEN
        left, right = left - len(strip), right - len(strip)
        yield strip


def _best(planes: dict[int, Array], enlarge: Enlarge) -> Array:
    (first, plane), *others = planes.items()
    highest = enlarge(plane)
    classes = np.full(highest.shape, first, np.int32)
    for index, plane in others:
        logits = enlarge(plane)
        np.copyto(classes, index, where=logits > highest)
        np.maximum(highest, logits, out=highest)
    return classes
