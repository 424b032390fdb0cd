"""Where a picture lies in a model's input, and the way back."""

import numpy as np
from msgspec import Struct

from inferstream.config.models import ImageConfig
from inferstream.schemas.outputs import ImageSize
from inferstream.schemas.tensor import Array

Pair = tuple[int, int]
"""Width and height, or x and y."""


class Placement(Struct, frozen=True):
    """The upright `original` is resized to `resized`, and laid on `canvas` with its top left corner at `offset`.

    What overhangs is cropped, and what stays bare is padding. Coordinates count from the corner of the first pixel.
    """

    original: Pair
    resized: Pair
    canvas: Pair
    offset: Pair

    @classmethod
    def whole(cls, size: Pair) -> "Placement":
        return cls(size, size, size, (0, 0))

    @property
    def image(self) -> ImageSize:
        return ImageSize(*self.original)

    @property
    def step(self) -> tuple[float, float]:
        """The size of one of the model's pixels in those of the original."""
        return self.original[0] / self.resized[0], self.original[1] / self.resized[1]

    @property
    def covered(self) -> tuple[int, int, int, int]:
        """The left, top, right and bottom of the part of the canvas that shows the picture."""
        (x, y), (width, height) = self.offset, self.resized
        return max(x, 0), max(y, 0), min(x + width, self.canvas[0]), min(y + height, self.canvas[1])

    def to_original(self, points: Array) -> Array:
        """Maps points of the canvas, x and y along the last axis, to the nearest within the original."""
        mapped: Array = np.clip((points.astype(np.float64) - self.offset) * self.step, 0, self.original)
        return mapped


def place(original: Pair, config: ImageConfig, smallest: Pair, largest: Pair) -> Placement:
    """Fits a picture to a canvas between two sizes, which are the same unless `resize` is `fit`.

    Sizes are rounded as in the pipelines that each way is known from: transformers' and, for letterbox, YOLO's.
    """
    if config.resize == "stretch":
        return Placement(original, largest, largest, (0, 0))
    width, height = original
    ratios = largest[0] / width, largest[1] / height
    scale = config.shortest_edge / min(original) if config.shortest_edge else max(ratios)
    if config.resize != "crop":
        scale = min(ratios) if config.resize == "letterbox" else min(scale, *ratios)
    nudge = 0.5 if config.resize == "letterbox" else 1e-6
    resized = max(int(width * scale + nudge), 1), max(int(height * scale + nudge), 1)
    if config.resize == "fit" and config.shortest_edge and scale == ratios[width < height]:
        # The longer side is at its limit: transformers rounds the shorter, and works the longer out from that.
        shorter = largest[width < height] * min(original) / max(original)
        sides = max(round(shorter), 1), int(shorter * max(original) / min(original))
        resized = sides if width < height else sides[::-1]
    canvas = (max(resized[0], smallest[0]), max(resized[1], smallest[1])) if config.resize == "fit" else largest
    if config.align == "start":
        return Placement(original, resized, canvas, (0, 0))
    return Placement(original, resized, canvas, (int((canvas[0] - resized[0]) / 2), int((canvas[1] - resized[1]) / 2)))
