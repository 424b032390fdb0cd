"""From a model's coarse grid of scores to run lengths at the size of the original.

Runs go down each column in turn, so the enlarged mask is made transposed, and a strip of columns at a time, which
keeps memory small however large the original is.
"""

from collections.abc import Callable, Iterable
from functools import partial
from math import floor

import msgspec
import numpy as np

from inferstream.codecs.pictures.placement import Placement
from inferstream.codecs.pictures.resizing import sample
from inferstream.schemas.tensor import Array

_STRIP_PIXELS = 2**18

Enlarge = Callable[..., Array]
"""Interpolates one plane of the grid to one strip, with a row for each column of the original."""


class Grid:
    """Planes of values, as planes x height x width, that span the model's whole input."""

    def __init__(self, planes: Array, placement: Placement) -> None:
        self._planes = planes
        cells = planes.shape[2] / placement.canvas[0], planes.shape[1] / placement.canvas[1]
        self._scale = cells[0] / placement.step[0], cells[1] / placement.step[1]
        self._shift = cells[0] * placement.offset[0], cells[1] * placement.offset[1]

    def cover(self, left: int, top: int, width: int, height: int) -> tuple[Array, list[Enlarge]]:
        """The part of the planes that a box of the original depends on, and the strips that make up the box."""
        across, x = self._span(0, left, width)
        down, y = self._span(1, top, height)
        (x_scale, y_scale), columns = self._scale, max(_STRIP_PIXELS // height, 1)
        strips: list[Enlarge] = []
        for start in range(0, width, columns):
            matrix = [[0, x_scale, x + start * x_scale], [y_scale, 0, y]]
            strips.append(partial(sample, matrix=matrix, size=(height, min(columns, width - start))))
        return self._planes[:, down, across], strips

    def _span(self, axis: int, start: int, length: int) -> tuple[slice, float]:
        """The cells around some pixels of the original, and where the first pixel begins among them."""
        begin = start * self._scale[axis] + self._shift[axis]
        first = min(max(floor(begin - 0.5), 0), self._planes.shape[2 - axis] - 1)
        return slice(first, max(floor(begin + length * self._scale[axis] + 1.5), first + 1)), begin - first


def runs_of(strips: Iterable[Array]) -> tuple[Array, Array]:
    """The edges of the runs of equal values, from 0 to the number of pixels, and the value of each run."""
    edges, values, done, last = [], [], 0, None
    for strip in strips:
        flat = strip.ravel()
        is_new = np.empty(len(flat), bool)
        is_new[0] = flat[0] != last
        np.not_equal(flat[1:], flat[:-1], out=is_new[1:])
        starts = is_new.nonzero()[0]
        edges.append(starts + done)
        values.append(flat[starts])
        done, last = done + len(flat), flat[-1]
    return np.concatenate([*edges, [done]]), np.concatenate(values)


def write_rle(edges: Array, is_set: Array) -> str:
    """The lengths of the runs that are set and of the gaps around them. No two such runs may touch."""
    marks = np.empty(2 * np.count_nonzero(is_set) + 2, np.int64)
    marks[0], marks[1:-1:2], marks[2:-1:2], marks[-1] = 0, edges[:-1][is_set], edges[1:][is_set], edges[-1]
    counts = (marks[1:] - marks[:-1]).tolist()
    return msgspec.json.encode(counts if counts[-1] else counts[:-1])[1:-1].decode()


def rle_of(strips: Iterable[Array]) -> str:
    return write_rle(*runs_of(strips))
