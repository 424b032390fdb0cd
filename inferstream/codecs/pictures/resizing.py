"""From an image file to 8-bit RGB at the model's size.

Models are trained on pictures that Pillow or torchvision decoded whole and resized with anti-aliasing: one pass for
each axis, rounding after each. Even the other order of the passes changes a classifier's answer for one photograph in
fifty. So we make the same two as Pillow, for a JPEG with vector instructions.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from math import ceil, floor

import cv2
import numpy as np
from PIL import Image

from inferstream.codecs.pictures import shortcut
from inferstream.codecs.pictures.decoding import Picture
from inferstream.codecs.pictures.pixels import MIRRORED, Pixels, strips, turn, turned
from inferstream.codecs.pictures.placement import Pair, Placement, place
from inferstream.codecs.pictures.room import Room
from inferstream.config.models import ImageConfig
from inferstream.schemas.tensor import Array

cv2.setNumThreads(0)  # Batches run side by side already, and its idle threads spin.

_HAS_SIMD = bool(find_spec("cykooz_resizer"))  # It is not built for Linux on Arm.
if _HAS_SIMD:
    import cykooz_resizer as simd

_SIMD_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}
_REACH = 3  # Of the widest filter, in steps.
_SAFE_MARGIN = 4

Span = tuple[float, float]
Box = tuple[float, float, float, float]


def resize(picture: Picture, config: ImageConfig, smallest: Pair, largest: Pair, room: Room) -> tuple[Array, Placement]:
    """Returns what shows of the picture, as height x width x 3, and where it lies on the canvas."""
    orientations = [picture.orientation] if picture.is_jpeg else [1, 6]
    placements = {n > 4: place(turned(picture.stored_size, n), config, smallest, largest) for n in orientations}
    reductions = _reductions(config, min(placements[picture.orientation > 4].step)) if picture.is_jpeg else [1]
    extra = max(map(_working_bytes, placements.values()))
    may_shorten = picture.is_jpeg and config.fast and config.filter == "bilinear"
    if may_shorten:
        extra = max(extra, 3 * picture.pixels // reductions[0] ** 2)
    with picture.decoded(room, config.background, extra, reductions) as pixels:
        placement = placements[pixels.orientation > 4]
        if pixels.array is not None and pixels.orientation == 1 and placement == Placement.whole(pixels.size):
            return pixels.array, placement
        if may_shorten and (shortened := _resize_by_shortcut(pixels, placement)) is not None:
            return shortened, placement
        resample = _with_simd if picture.is_jpeg and _HAS_SIMD and not config.exact else _with_pillow
        return _resize(pixels, placement, partial(resample, config)), placement


def sample(source: Array, matrix: list[list[float]], size: Pair, interpolation: int = cv2.INTER_LINEAR) -> Array:
    """Makes an array of `size`. `matrix` maps its coordinates to those of `source`, both counted from the corner."""
    centres = np.array([[a, b, c + (a + b - 1) / 2] for a, b, c in matrix])
    flags = interpolation | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(source, centres, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _reductions(config: ImageConfig, step: float) -> list[int]:
    """What a JPEG's size may be divided by in decoding, the best first. A later one is for lack of memory."""
    if config.exact:
        return [1]
    if config.fast:  # The sharper filters keep detail that scaled decoding distorts.
        margin = 1 if config.filter == "bilinear" else 2
        return [next((n for n in (8, 4, 2) if n * margin <= step), 1)]
    return [1, *(n for n in (2, 4, 8) if n * _SAFE_MARGIN <= step)]


def _first_axis(placement: Placement) -> int:
    """The axis of the upright picture that Pillow resizes first: the height, if that shrinks by much more."""
    across, down = (old - new for old, new in zip(placement.original, placement.resized, strict=True))
    return int(down > max(2 * across, 0))


def _working_bytes(placement: Placement) -> int:
    """What the first pass makes."""
    left, top, right, bottom = placement.covered
    size, second = (right - left, bottom - top), 1 - _first_axis(placement)
    lines = min((size[second] + 2 * _REACH) * placement.step[second] + 2 * _REACH + 2, placement.original[second])
    return 3 * size[1 - second] * ceil(lines)


def _resize(pixels: Pixels, placement: Placement, resample: Callable[[Array, Pair, Box], Array]) -> Array:
    """Works on the picture as it is stored, and only on what shows: the whole of a long, thin one could be huge."""
    axis = _first_axis(placement)
    (first, first_size), (second, second_size) = _span(pixels, placement, axis), _span(pixels, placement, 1 - axis)
    is_down_first = bool(axis) != (pixels.orientation > 4)
    reach = _REACH * max((second[1] - second[0]) / second_size, 1)
    lines = range(max(floor(second[0] - reach), 0), min(ceil(second[1] + reach), pixels.size[not is_down_first]))

    def one_pass(read: Callable[..., Array], lines: range, old: int, span: Span, new: int, vertical: bool) -> Array:
        """Resizes each of `lines`, which are rows or columns, from `old` pixels to `new`."""
        result = np.empty((new, len(lines), 3) if vertical else (len(lines), new, 3), np.uint8)
        for strip in strips(lines.start, lines.stop, max(old, new)):
            count, into = strip.stop - strip.start, slice(strip.start - lines.start, strip.stop - lines.start)
            if vertical:
                result[:, into] = resample(read(slice(None), strip), (count, new), (0, span[0], count, span[1]))
            else:
                result[into] = resample(read(strip), (new, count), (span[0], 0, span[1], count))
        return result

    half_done = one_pass(pixels.read, lines, pixels.size[is_down_first], first, first_size, is_down_first)
    read = Pixels((half_done.shape[1], half_done.shape[0]), array=half_done).read
    second = second[0] - lines.start, second[1] - lines.start
    result = one_pass(read, range(first_size), len(lines), second, second_size, not is_down_first)
    return np.asarray(turn(Image.fromarray(result), pixels.orientation)) if pixels.orientation > 1 else result


def _resize_by_shortcut(pixels: Pixels, placement: Placement) -> Array | None:
    """None for a picture that it does not suit."""
    matrix, size = [], []
    for axis in (0, 1):
        (start, end), length = _span(pixels, placement, axis)
        if _is_mirrored(pixels, axis):
            start, end = end, start
        matrix.append([0 if axis else (end - start) / length, (end - start) / length if axis else 0, start])
        size.append(length)
    if pixels.orientation > 4:
        matrix.reverse()
    steps = [abs(a + b) for a, b, _ in matrix]
    if pixels.array is None or max(steps) > shortcut.MAX_STEP or max(pixels.size) > shortcut.MAX_SIDE:
        return None
    return sample(shortcut.corrected(pixels.array, pixels.reduction, steps), matrix, (size[0], size[1]))


def _is_mirrored(pixels: Pixels, axis: int) -> bool:
    return pixels.orientation in MIRRORED[axis ^ (pixels.orientation > 4)]


def _span(pixels: Pixels, placement: Placement, axis: int) -> tuple[Span, int]:
    """Along an axis of the upright picture: the decoded pixels that show, and how many they become."""
    edges, original = placement.covered[axis::2], placement.original[axis]
    span = [(edge - placement.offset[axis]) * original / placement.resized[axis] for edge in edges]
    if _is_mirrored(pixels, axis):
        span = [original - span[1], original - span[0]]
    return (span[0] / pixels.reduction, span[1] / pixels.reduction), edges[1] - edges[0]


def _with_pillow(config: ImageConfig, source: Array, size: Pair, box: Box) -> Array:
    return np.asarray(Image.fromarray(source).resize(size, Image.Resampling[config.filter.upper()], box))


def _with_simd(config: ImageConfig, source: Array, size: Pair, box: Box) -> Array:
    # For 8-bit pixels the weights have 16 bits, which with the sharper filters is coarse enough to change answers.
    is_wide = config.filter != "bilinear" and not config.fast
    kind, dtype = (simd.PixelType.U16x3, np.uint16) if is_wide else (simd.PixelType.U8x3, np.uint8)
    # In single precision, as Pillow takes it. So the box's start and length cannot add up to more than its end.
    left, top, right, bottom = np.array(box, np.float32).tolist()
    options = simd.ResizeOptions(
        simd.ResizeAlg.convolution(simd.FilterType[_SIMD_FILTERS[config.filter]]),
        crop_box=simd.CropBox(left, top, right - left, bottom - top),
    )
    given = simd.ImageData(source.shape[1], source.shape[0], kind, source.astype(dtype, copy=False).tobytes())
    result = simd.ImageData(*size, kind)
    simd.Resizer().resize(given, result, options)
    values = np.frombuffer(result.get_buffer(), dtype).reshape(size[1], size[0], 3)
    return np.minimum(values, 255) if is_wide else values
