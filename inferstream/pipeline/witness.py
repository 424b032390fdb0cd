"""A request that a model has answered. Whether it still does tells a bad request from a sick model."""

import threading

from inferstream.pipeline.budget import Pool
from inferstream.schemas.batch import Content, Requests, Row
from inferstream.schemas.signature import Signature
from inferstream.schemas.units import KiB

_SMALL = 16 * KiB


class Witness:
    """The replicas of a lane share it, so that a server is seen to be sick if it fails what another has answered."""

    _lock = threading.Lock()

    def __init__(self, lane: str, pool: Pool) -> None:
        self._lane, self._pool = lane, pool
        self._kept: tuple[Signature, Row] | None = None
        self.has_failed = False

    def get(self, signature: Signature) -> Requests | None:
        kept = self._kept
        return Requests.of([kept[1]]) if kept and kept[0] == signature else None

    def offer(self, signature: Signature, request: Row) -> None:
        """Takes one that succeeded. A small one is quicker to run again, and one that does not fit is not kept."""
        content = request.content and Content(dict(request.content.files))
        size = request.size + (request.content.size if request.content else 0)
        with self._lock:
            if self._kept:
                old_signature, old = self._kept
                if size > max(old.size, _SMALL) and old_signature == signature and not self.has_failed:
                    return
                self._pool.add(self._lane, -old.size)
            self._kept, self.has_failed = None, False
            if size <= self._pool.room(self._lane):
                self._pool.add(self._lane, size)
                kept = Row(input=request.input, params=request.params, is_json=request.is_json, size=size)
                kept.content = content
                self._kept = signature, kept
