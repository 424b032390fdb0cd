"""The bilinear filter under `fast`, for a JPEG that was decoded at 1/2, 1/4 or 1/8 of its size.

OpenCV interpolates linearly. Before that, a short filter makes the three steps together pass each spatial frequency as
strongly as Pillow would.
"""

from functools import lru_cache

import cv2
import numpy as np

from inferstream.schemas.tensor import Array

MAX_STEP = 20  # Beyond it the filter is no longer short.
MAX_SIDE = 32_000  # OpenCV may hold coordinates in 16 bits.


def corrected(pixels: Array, reduction: int, steps: list[float]) -> Array:
    """Filters a reduced picture that will be interpolated every `steps` pixels, across and down."""
    if max(steps) * reduction <= 1:
        return pixels
    across, down = (_correction(reduction, round(step, 2)) for step in steps)
    return cv2.sepFilter2D(pixels, -1, across, down, borderType=cv2.BORDER_REPLICATE)


@lru_cache(4096)
def _correction(reduction: int, step: float) -> Array:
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
