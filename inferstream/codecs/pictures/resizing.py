"""From an image file to 8-bit RGB at the model's size.

Models are trained on pictures that Pillow or torchvision decoded whole and resized with anti-aliasing. For a JPEG most
of that work can be skipped: libjpeg decodes at 1/2, 1/4 or 1/8 of the size, and OpenCV interpolates linearly. Between
the two, a short filter makes the three steps together pass each spatial frequency as strongly as Pillow would.

That suits the bilinear filter. The sharper ones keep detail that this distorts, so for them decoding stops at twice the
final size and Pillow does the rest.
"""

from functools import lru_cache

import cv2
import numpy as np
from PIL import Image

from inferstream.codecs.pictures.decoding import Picture, Room, turn
from inferstream.codecs.pictures.placement import Pair, Placement, place
from inferstream.schemas.model_config import ImageConfig
from inferstream.schemas.tensor import Array

cv2.setNumThreads(0)  # Batches run side by side already, and its idle threads spin.

_MAX_STEP = 20  # Beyond it the filter is no longer short.
_MAX_SIDE = 32_000  # OpenCV may hold coordinates in 16 bits.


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
    """None for a file that Pillow must decode."""
    margin = 1 if filter == "bilinear" else 2
    reduction = next((n for n in (8, 4, 2) if n * margin <= min(placement.step)), 1)
    left, top, right, bottom = placement.covered
    size = right - left, bottom - top
    with room.taken(picture.memory(reduction)):
        pixels = picture.reduced(reduction)
        if pixels is None or (picture.orientation == 1 and size == placement.resized == placement.original):
            return pixels
        matrix = [[value / reduction for value in row] for row in _to_stored(picture, placement)]
        steps = [abs(a + b) for a, b, _ in matrix]
        if filter == "bilinear" and max(steps) <= _MAX_STEP and max(pixels.shape) <= _MAX_SIDE:
            if max(steps) * reduction > 1:
                across, down = (_correction(reduction, round(step, 2)) for step in steps)
                pixels = cv2.sepFilter2D(pixels, -1, across, down, borderType=cv2.BORDER_REPLICATE)
            return sample(pixels, matrix, size)
        corners = np.array([[0, 0, 1], [*size, 1]]) @ np.transpose(matrix)
        x0, y0, x1, y1 = np.sort(corners, 0).clip(0, pixels.shape[1::-1]).ravel()
        stored = size[::-1] if picture.orientation > 4 else size
        image = Image.fromarray(pixels).resize(stored, Image.Resampling[filter.upper()], (x0, y0, x1, y1))
        return np.asarray(turn(image, picture.orientation))


def _to_stored(picture: Picture, placement: Placement) -> list[list[float]]:
    """The matrix from the part of the canvas that shows the picture, to the picture as its file holds it."""
    (across, down), (x, y) = placement.step, placement.offset
    matrix = [[across, 0, max(-x, 0) * across], [0, down, max(-y, 0) * down]]
    if picture.orientation > 4:
        matrix.reverse()
    for row, side, mirrored in zip(matrix, picture.stored_size, ((2, 3, 7, 8), (3, 4, 6, 7)), strict=True):
        if picture.orientation in mirrored:
            row[:] = -row[0], -row[1], side - row[2]
    return matrix


@lru_cache(4096)
def _correction(reduction: int, step: float) -> Array:
    """The filter to apply to a reduced picture before interpolating it every `step` of its pixels."""
    if step * reduction <= 1:
        return np.ones(1, np.float32)
    frequencies = np.linspace(0, 0.5, 129)[1:]
    wanted = np.sinc(frequencies * step) ** 2  # Pillow's filter is a triangle.
    # Scaled decoding averages blocks of pixels. Interpolation blurs by how far between pixels it lands.
    given = np.sinc(frequencies) / np.sinc(frequencies / reduction)
    given *= np.sinc(frequencies) ** 2 if step % 1 else 1 if step % 2 else np.cos(np.pi * frequencies)
    offsets = range(1, max(round(step), 1) + 1)
    effects = (2 * np.cos(2 * np.pi * np.outer(frequencies, offsets)) - 2) * given[:, None]
    # The amplitudes in photographs fall with frequency.
    taps = np.linalg.lstsq(effects / frequencies[:, None], (wanted - given) / frequencies)[0]
    return np.array([*taps[::-1], 1 - 2 * taps.sum(), *taps], np.float32)
