"""Regions of system shared memory, through which large tensors reach a Triton on the same host.

Each region is a file that its worker keeps locked. A file that can be locked belongs to a worker that has died, and is
swept away by the next, as is the server's registration of any region that has no file.
"""

import fcntl
import logging
import mmap
import os
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any, Self

import numpy as np
from tritonclient.grpc import service_pb2

from inferstream.schemas.signature import Shape
from inferstream.schemas.tensor import Array
from inferstream.schemas.units import KiB
from inferstream.triton.errors import TritonError, Unavailable

log = logging.getLogger(__name__)

WORTHWHILE = 256 * KiB
"""Smaller tensors go as fast through gRPC."""

_FOLDER = Path("/dev/shm")
_PREFIX = "inferstream-region-"
_RETRY_SECONDS = 300


class Region:
    def __init__(self, size: int) -> None:
        self.name, self.size = _PREFIX + uuid.uuid4().hex, size
        self._descriptor = os.open(_FOLDER / self.name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
            # Touching a page that a full /dev/shm cannot give would kill the process; this only raises.
            os.posix_fallocate(self._descriptor, 0, size)
            self.memory = np.frombuffer(mmap.mmap(self._descriptor, size), np.uint8)
        except OSError:
            self.remove()
            raise

    def remove(self) -> None:
        """The memory stays readable for as long as an array uses it."""
        (_FOLDER / self.name).unlink(missing_ok=True)
        os.close(self._descriptor)


class RegionPool:
    """The regions registered with one server, `capacity` bytes at most. `rpc` calls that server."""

    def __init__(self, rpc: Callable[[str, Any], Any], capacity: int) -> None:
        self._rpc, self._capacity = rpc, capacity if _FOLDER.is_dir() else 0
        self._lock = threading.Lock()
        self._regions: set[Region] = set()
        self._free: list[Region] = []
        self._refused_until = 0.0

    def take(self, size: int) -> Region | None:
        """A region of at least `size` bytes, or None if gRPC must do."""
        with self._lock:
            if fitting := [region for region in self._free if region.size >= size]:
                region = min(fitting, key=lambda region: region.size)
                self._free.remove(region)
                return region
            step = 1 << size.bit_length() - 3  # A few sizes must serve batches of every length.
            size = -(-size // step) * step
            in_use = sum(region.size for region in self._regions.difference(self._free))
            if in_use + size > self._capacity or time.monotonic() < self._refused_until:
                return None
            if self._free:  # Every free region is too small: replace one rather than collect more.
                self._remove(self._free.pop(0))
            while sum(region.size for region in self._regions) + size > self._capacity:
                self._remove(self._free.pop(0))
            return self._create(size)

    def give_back(self, region: Region, *, is_reusable: bool) -> None:
        with self._lock:
            if is_reusable and region in self._regions:
                self._free.append(region)
            elif region in self._regions:
                self._remove(region)

    def clear(self) -> None:
        """Gives up every region, because the worker stops or the server has forgotten them."""
        with self._lock:
            self._free.clear()
            if regions := list(self._regions):
                for region in regions:
                    self._remove(region)
                self._sweep()

    def _create(self, size: int) -> Region | None:
        region = None
        try:
            region = Region(size)
            request = service_pb2.SystemSharedMemoryRegisterRequest(
                name=region.name, key=f"/{region.name}", byte_size=size
            )
            self._rpc("SystemSharedMemoryRegister", request)
        except (OSError, TritonError) as error:
            if region:
                region.remove()
            is_outage = isinstance(error, Unavailable) and "restricted" not in str(error)
            if not is_outage:
                log.info("Large tensors go through gRPC, since shared memory was refused: %s", error)
                self._refused_until = time.monotonic() + _RETRY_SECONDS
            return None
        self._regions.add(region)
        self._sweep()
        return region

    def _remove(self, region: Region) -> None:
        self._regions.remove(region)
        region.remove()

    def _sweep(self) -> None:
        """Call it only once a region has been registered, which shows that the server has the same /dev/shm."""
        for path in _FOLDER.glob(f"{_PREFIX}*"):
            with suppress(OSError), path.open("rb") as file:
                if path.stat().st_size:  # An empty one is about to be locked by its maker.
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
        with suppress(TritonError):  # What is left, the next sweep finds.
            for name in self._rpc("SystemSharedMemoryStatus", service_pb2.SystemSharedMemoryStatusRequest()).regions:
                if name.startswith(_PREFIX) and not (_FOLDER / name).exists():
                    self._rpc(
                        "SystemSharedMemoryUnregister", service_pb2.SystemSharedMemoryUnregisterRequest(name=name)
                    )


class Lease:
    """The regions that one batch uses."""

    def __init__(self, pool: RegionPool) -> None:
        self._pool = pool
        self._regions: list[Region] = []

    def allocate(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """An uninitialised array, in shared memory if that is possible and worthwhile."""
        array = self.allocate_shared(shape, dtype)
        return np.empty(shape, dtype) if array is None else array

    def allocate_shared(self, shape: Shape, dtype: np.dtype[Any]) -> Array | None:
        dtype = np.dtype(dtype)
        size = prod(shape) * dtype.itemsize
        region = self._pool.take(size) if size >= WORTHWHILE and not dtype.hasobject else None
        if region is None:
            return None
        self._regions.append(region)
        return region.memory[:size].view(dtype).reshape(shape)

    def locate(self, array: Array) -> tuple[str, int] | None:
        """The region that holds `array`, and its offset there."""
        for region in self._regions:
            offset = array.ctypes.data - region.memory.ctypes.data
            if 0 <= offset < region.size and array.flags.c_contiguous:
                return region.name, offset
        return None

    def release(self, *, is_reusable: bool = True) -> None:
        while self._regions:
            self._pool.give_back(self._regions.pop(), is_reusable=is_reusable)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        # Triton may yet write to the regions of a call that was given up.
        self.release(is_reusable=error is None)
