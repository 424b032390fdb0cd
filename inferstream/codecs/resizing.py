"""From an image file to 8-bit RGB at the model's size.

Models are trained on pictures that Pillow or torchvision decoded whole and resized with anti-aliasing. For a JPEG most
of that work can be skipped: libjpeg decodes at 1/2, 1/4 or 1/8 of the size, and OpenCV interpolates linearly. Between
the two, a short filter makes the three steps together pass each spatial frequency as strongly as Pillow would.
"""

from functools import lru_cache

import cv2
import numpy as np
from PIL import Image

from inferstream.codecs.picture import Picture, Room
from inferstream.codecs.placement import Pair, Placement, place
from inferstream.schemas.model_config import ImageConfig
from inferstream.schemas.tensor import Array

cv2.setNumThreads(0)  # Batches run side by side already, and its idle threads spin.

_MAX_STEP = 20


def resize(picture: Picture, config: ImageConfig, smallest: Pair, largest: Pair, room: Room) -> tuple[Array, Placement]:
    """Returns what shows of the picture, as height x width x 3, and where it lies on the canvas."""
    pixels = None
    if picture.is_plain_jpeg and not config.exact:
        width, height = picture.stored_size
        placement = place((height, width) if picture.orientation > 4 else (width, height), config, smallest, largest)
        pixels = _resize_jpeg(picture, placement, config.filter, room)
    if pixels is None:
        with room.taken(picture.memory()):
            image = picture.upright(config.background)
            placement = place(image.size, config, smallest, largest)
            pixels = _resize_exactly(image, placement, config.filter)
            del image
    return pixels, placement


def sample(source: Array, matrix: list[list[float]], size: Pair, interpolation: int = cv2.INTER_LINEAR) -> Array:
    """Makes an array of `size`. `matrix` maps its coordinates to those of `source`, both counted from the corner."""
    centres = np.array([[a, b, c + (a + b - 1) / 2] for a, b, c in matrix])
    flags = interpolation | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(source, centres, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _resize_exactly(image: Image.Image, placement: Placement, filter: str) -> Array:
    # Only what shows is resized: the whole of a long, thin picture could be huge.
    sides = zip(placement.covered, placement.offset * 2, placement.original * 2, placement.resized * 2, strict=True)
    x0, y0, x1, y1 = ((edge - offset) * original / resized for edge, offset, original, resized in sides)
    left, top, right, bottom = placement.covered
    return np.asarray(image.resize((right - left, bottom - top), Image.Resampling[filter.upper()], (x0, y0, x1, y1)))


def _resize_jpeg(picture: Picture, placement: Placement, filter: str, room: Room) -> Array | None:
    """None where this way would not come close to Pillow's."""
    steps = placement.step
    # The sharper filters keep detail that scaled decoding distorts, unless it stops well short of the final size.
    reduction = next((n for n in (8, 4, 2) if n * (1 if filter == "bilinear" else 1.5) <= min(steps)), 1)
    if max(steps) > _MAX_STEP * reduction or max(picture.stored_size) > 32_000 * reduction:
        return None
    if min(steps) < 1 and filter != "bilinear":
        return None
    left, top, right, bottom = placement.covered
    size = right - left, bottom - top
    with room.taken(picture.memory(reduction)):
        pixels = picture.reduced(reduction)
        if pixels is None or (picture.orientation == 1 and size == placement.resized == placement.original):
            return pixels
        # One row for each axis of the upright picture, then put in the order and direction of the stored one.
        matrix = [
            [steps[0], 0, (left - placement.offset[0]) * steps[0]],
            [0, steps[1], (top - placement.offset[1]) * steps[1]],
        ]
        if picture.orientation > 4:
            matrix, steps = matrix[::-1], steps[::-1]
        for row, side, mirrored in zip(matrix, picture.stored_size, ((2, 3, 7, 8), (3, 4, 6, 7)), strict=True):
            if picture.orientation in mirrored:
                row[:] = -row[0], -row[1], side - row[2]
        if max(steps) > 1:
            across, down = (_correction(filter, reduction, round(step / reduction, 2)) for step in steps)
            pixels = cv2.sepFilter2D(pixels, -1, across, down, borderType=cv2.BORDER_REPLICATE)
        return sample(pixels, [[value / reduction for value in row] for row in matrix], size)


@lru_cache(4096)
def _correction(filter: str, reduction: int, step: float) -> Array:
    """The filter to apply to a reduced picture before interpolating it every `step` of its pixels."""
    if step * reduction <= 1:
        return np.ones(1, np.float32)
    frequencies = np.linspace(0, 0.5, 129)[1:]
    x = np.linspace(-3, 3, 121)
    distance = abs(x)
    kernel = {
        "bilinear": np.maximum(1 - distance, 0),
        "bicubic": np.where(distance < 1, (1.5 * distance - 2.5) * x**2 + 1, (1 - distance) * (distance - 2) ** 2 / 2)
        * (distance < 2),
        "lanczos": np.sinc(x) * np.sinc(x / 3),
    }[filter]
    wanted = np.cos(2 * np.pi * np.outer(frequencies * step, x)) @ kernel / kernel.sum()
    # Scaled decoding averages blocks of pixels. Interpolation blurs by how far between pixels it lands.
    given = np.sinc(frequencies) / np.sinc(frequencies / reduction)
    given *= np.sinc(frequencies) ** 2 if step % 1 else 1 if step % 2 else np.cos(np.pi * frequencies)
    radius = max(round(step * (1 if filter == "bilinear" else 2)), 1)
    effects = (2 * np.cos(2 * np.pi * np.outer(frequencies, range(1, radius + 1))) - 2) * given[:, None]
    # The amplitudes in photographs fall with frequency.
    taps = np.linalg.lstsq(effects / frequencies[:, None], (wanted - given) / frequencies)[0]
    return np.array([*taps[::-1], 1 - 2 * taps.sum(), *taps], np.float32)
