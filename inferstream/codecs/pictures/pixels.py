"""A decoded picture, read as 8-bit RGB a strip at a time so that it is never copied whole."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

from inferstream.codecs.pictures.placement import Pair
from inferstream.schemas.tensor import Array

Colour = tuple[int, int, int]

_STRIP_PIXELS = 2**17
STRIP_BYTES = 24 * _STRIP_PIXELS
"""All the copies that are made of one strip."""

MIRRORED = (2, 3, 7, 8), (3, 4, 6, 7)
"""The EXIF orientations in which the stored x, and the stored y, runs against the upright picture's."""
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass
class Pixels:
    """As the file holds them, in `array` or in `image`."""

    stored_size: Pair
    orientation: int = 1
    reduction: int = 1
    """What `stored_size` was divided by in decoding."""
    array: Array | None = None
    image: Image.Image | None = None
    background: Colour = (255, 255, 255)

    @property
    def size(self) -> Pair:
        return -(-self.stored_size[0] // self.reduction), -(-self.stored_size[1] // self.reduction)

    def read(self, rows: slice, columns: slice = slice(None)) -> Array:
        if self.array is not None:
            return self.array[rows, columns]
        assert self.image
        (left, right, _), (top, bottom, _) = columns.indices(self.image.width), rows.indices(self.image.height)
        strip = self.image.crop((left, top, right, bottom))
        if strip.mode.startswith("I;16"):
            strip = _to_8_bits(strip, self.image)
        return np.asarray(_to_rgb(strip, self.background))

    def upright(self) -> Image.Image:
        """A copy of the whole picture, which takes the place of these pixels."""
        width, height = self.size
        whole = Image.new("RGB", turned(self.size, self.orientation))
        for rows in strips(0, height, width):
            place = height - rows.stop if self.orientation in MIRRORED[1] else rows.start
            whole.paste(turn(Image.fromarray(self.read(rows)), self.orientation), turned((0, place), self.orientation))
        self.close()
        return whole

    def checksum(self) -> list[int]:
        return [zlib.crc32(self.read(rows).tobytes()) for rows in strips(0, self.size[1], self.size[0])]

    def close(self) -> None:
        """Frees the memory now, whoever still refers to this object."""
        if self.image:
            self.image.close()
        self.array = self.image = None


def strips(start: int, stop: int, length: int) -> Iterator[slice]:
    """Divides a range of lines, each of `length` pixels."""
    step = max(_STRIP_PIXELS // length, 1)
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def turn(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TRANSPOSITIONS[orientation]) if orientation > 1 else image


def turned(pair: Pair, orientation: int) -> Pair:
    """From the stored picture's axes to the upright one's, or back."""
    return (pair[1], pair[0]) if orientation > 4 else pair


def _to_8_bits(strip: Image.Image, whole: Image.Image) -> Image.Image:
    """Pillow's conversion clips, and knows neither a TIFF's depth nor whether 0 is white in it."""
    tags: Mapping[int, Any] = whole.tag_v2 if isinstance(whole, TiffImageFile) else {}
    values = np.asarray(strip)
    levels = (values >> (tags.get(Tag.BitsPerSample, [16])[0] - 8)).astype(np.uint8)
    grey = Image.fromarray(~levels if tags.get(Tag.PhotometricInterpretation) == 0 else levels)
    if "transparency" in whole.info:
        grey.putalpha(Image.fromarray(values != whole.info["transparency"]))
    return grey


def _to_rgb(image: Image.Image, background: Colour) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    blended = Image.new("RGB", image.size, background)
    blended.paste(layer, mask=layer)
    return blended
