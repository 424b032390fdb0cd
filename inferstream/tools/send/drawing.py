"""Results drawn on their pictures."""

import colorsys
import zlib
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from inferstream.schemas.outputs import BoundingBox, Classification, Keypoint

Colour = tuple[int, int, int]

_VISIBLE = 0.5
_COCO_LIMBS = [
    *[(0, 1), (0, 2), (1, 3), (2, 4), (5, 6), (5, 7), (7, 9), (6, 8), (8, 10)],
    *[(5, 11), (6, 12), (11, 12), (11, 13), (13, 15), (12, 14), (14, 16)],
]


def draw(original: Image.Image, output: Any) -> Image.Image:
    canvas = _Canvas(original)
    if isinstance(output, Classification):
        canvas.legend([(f"{top.category} {top.score:.0%}", (255, 255, 255)) for top in output.top[:5]])
    if stuffs := getattr(output, "stuffs", None):
        for index, stuff in enumerate(stuffs):
            canvas.mask(stuff.rle, BoundingBox(0, 0, output.image.width, output.image.height), _colour(index))
        canvas.legend([(stuff.category, _colour(index)) for index, stuff in enumerate(stuffs)])
    # The best come first, and are drawn last.
    objects = [(item, _colour_of(item, index)) for index, item in enumerate(getattr(output, "objects", []))][::-1]
    for item, colour in objects:
        if hasattr(item, "rle"):
            canvas.mask(item.rle, item.bounding_box, colour)
    for item, colour in objects:
        canvas.box(item.bounding_box, colour)
        canvas.pose(getattr(item, "keypoints", []), colour)
    for item, colour in objects:
        words = [getattr(item, "category", getattr(item, "text", "")), f"{item.score:.0%}" if item.score >= 0 else ""]
        canvas.label(" ".join(words).strip(), item.bounding_box.left, item.bounding_box.top, colour)
    return canvas.picture


class _Canvas:
    def __init__(self, original: Image.Image) -> None:
        upright = ImageOps.exif_transpose(original)
        if upright.mode.startswith("I;16"):
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        self.picture = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
        self.picture = self.picture.convert("RGB")
        self._pen = ImageDraw.Draw(self.picture)
        self._stroke = max(round(max(upright.size) / 300), 1)
        self._font = _font(max(7 * self._stroke, 10))
        self._line_height = max(9 * self._stroke, 13)

    def mask(self, rle: str, box: BoundingBox, colour: Colour) -> None:
        counts = np.array(rle.split(","), np.int64)
        opacity = np.repeat(np.resize(np.array([0, 115], np.uint8), len(counts)), counts)
        mask = Image.fromarray(opacity.reshape(round(box.width), round(box.height)).T)
        self.picture.paste(colour, (round(box.left), round(box.top)), mask)

    def box(self, box: BoundingBox, colour: Colour) -> None:
        corners = box.left, box.top, box.left + max(box.width - 1, 0), box.top + max(box.height - 1, 0)
        self._pen.rectangle(corners, outline=colour, width=self._stroke)

    def pose(self, points: list[Keypoint], colour: Colour) -> None:
        seen = {index: (point.x, point.y) for index, point in enumerate(points) if point.v >= _VISIBLE}
        for start, end in _COCO_LIMBS if len(points) == 17 else []:
            if start in seen and end in seen:
                self._pen.line([seen[start], seen[end]], colour, self._stroke)
        for point in seen.values():
            self._pen.circle(point, 1.5 * self._stroke + 1, "white", colour, self._stroke)

    def label(self, text: str, left: float, bottom: float, colour: Colour) -> None:
        """Stands on the point given, or as near to it as the picture's edges allow."""
        text = " ".join(text.split())[:100]
        width = self._font.getlength(text) + 2 * self._stroke
        left, top = max(min(left, self.picture.width - width), 0), max(bottom - self._line_height, 0)
        self._pen.rectangle((left, top, left + width, top + self._line_height), colour)
        self._pen.text((left + self._stroke, top + self._line_height / 2), text, "black", self._font, "lm")

    def legend(self, entries: list[tuple[str, Colour]]) -> None:
        for row, (text, colour) in enumerate(entries, 1):
            self.label(text, 0, row * self._line_height, colour)


@cache
def _font(size: int) -> Any:
    """Pillow's own has little more than ASCII, so the usual one of Linux, macOS or Windows is preferred."""
    for name in "DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf":
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return ImageFont.load_default(size)


def _colour_of(item: Any, index: int) -> Colour:
    """A class keeps its colour from picture to picture; masks and poses each get their own."""
    is_plain_box = hasattr(item, "category") and not hasattr(item, "rle")
    return _colour(zlib.crc32(item.category.encode()) if is_plain_box else index)


def _colour(index: int) -> Colour:
    """Steps of the golden ratio keep neighbours far apart in hue. All are light enough for black text."""
    red, green, blue = colorsys.hsv_to_rgb((0.3 + index * 0.618034) % 1, 0.65, 1)
    return round(255 * red), round(255 * green), round(255 * blue)
