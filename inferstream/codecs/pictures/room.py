"""The memory that all models share for decoding pictures."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from PIL import Image, PngImagePlugin

from inferstream.schemas.limits import Limits
from inferstream.schemas.messages import Rejected
from inferstream.schemas.units import MiB

_SHARE = 3 / 8
"""The eighth of `limits.memory` that the budget leaves to codecs, and the quarter by which a worker may exceed it."""
_IS_GLIBC = platform.libc_ver()[0] == "glibc"


class Room:
    def __init__(self, size: int) -> None:
        self.size = self._free = size
        self._turn = threading.Lock()  # Keeps small tasks from starving a large one.
        self._freed = threading.Condition()

    @contextmanager
    def taken(self, size: int) -> Iterator[None]:
        """Waits until `size` bytes are free, and refuses the request if they never can be."""
        if size > self.size:
            raise Rejected(
                "too_large",
                f"decoding the image would take {size // MiB + 1}MiB; send a smaller one, "
                f"or raise `limits.memory` to {int(size / _SHARE) // MiB + 1}MiB",
            )
        with self._turn, self._freed:
            self._freed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            self._trim(size)
            yield
        finally:
            self._trim(size)
            with self._freed:
                self._free += size
                self._freed.notify()

    def _trim(self, size: int) -> None:
        """glibc keeps what is freed, and a large picture seldom fits the gaps that another has left."""
        if size > self.size // 4 and _IS_GLIBC:
            ctypes.CDLL(None).malloc_trim(0)


@cache
def decoding_room(limits: Limits) -> Room:
    """The one room of all models."""
    if Image.MAX_IMAGE_PIXELS:  # Pillow's own limit must not come before ours.
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.pixels)
    # Pillow unpacks a PNG's texts with its header, before we know what room to take.
    PngImagePlugin.MAX_TEXT_MEMORY = limits.memory // 128
    return Room(int(limits.memory * _SHARE))
