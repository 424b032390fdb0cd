"""A request that a model has answered. Whether it still does tells a bad request from a sick model."""

import threading

from msgspec.structs import replace

from inferstream.pipeline.budget import Pool
from inferstream.schemas.job import Job
from inferstream.schemas.signature import Signature
from inferstream.schemas.units import KiB

_SMALL = 16 * KiB


class Witness:
    """The replicas of a lane share it, so that a server is seen to be sick if it fails what another has answered."""

    _lock = threading.Lock()

    def __init__(self, lane: str, pool: Pool) -> None:
        self._lane, self._pool = lane, pool
        self._kept: tuple[Signature, Job] | None = None
        self.has_failed = False

    def copy(self, signature: Signature) -> Job | None:
        kept = self._kept
        return replace(kept[1]) if kept and kept[0] == signature else None

    def offer(self, signature: Signature, job: Job) -> None:
        """Takes a job that succeeded. A small one is quicker to run again, and one that does not fit is not kept."""
        with self._lock:
            if self._kept:
                old_signature, old = self._kept
                if job.size > max(old.size, _SMALL) and old_signature == signature and not self.has_failed:
                    return
                self._pool.add(self._lane, -old.size)
            self._kept, self.has_failed = None, False
            if job.size <= self._pool.room(self._lane):
                self._pool.add(self._lane, job.size)
                self._kept = signature, Job(job.request, job.is_json, job.size, job.model, content=job.content)
