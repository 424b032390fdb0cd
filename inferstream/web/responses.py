"""Writes large responses, which stay in memory for as long as their callers take to read them."""

import asyncio
from contextlib import suppress
from typing import Any

from aiohttp import web

from inferstream.pipeline import Pipeline
from inferstream.schemas.units import KiB

PIECE = 256 * KiB
"""A response up to this size is left to aiohttp and the socket's buffer."""
_LOOKS = 100
"""In a second. They are counted, not timed, since a busy event loop would make every caller look slow."""


class Responses:
    """They count as requests in the budget, and may fill half of that pool."""

    def __init__(self, pipeline: Pipeline, patience: float) -> None:
        self._pipeline, self._patience = pipeline, patience
        self._held = 0
        self._written: dict[asyncio.Transport, int] = {}

    @property
    def is_full(self) -> bool:
        return self._held > self._pipeline.budget.requests.size // 2

    def takes(self, body: bytes | None) -> bool:
        return len(body or b"") <= PIECE or not self.is_full

    async def wait_for_room(self) -> None:
        """For about two seconds. After the first, it hangs up on the callers that have read nothing meanwhile."""
        before = self._written.copy()
        for look in range(2 * _LOOKS):
            if not self.is_full:
                return
            if look == _LOOKS:
                for transport, _ in before.items() & self._written.items():
                    transport.abort()
            await asyncio.sleep(1 / _LOOKS)

    async def write(self, request: web.Request, response: web.Response) -> web.StreamResponse:
        """aiohttp would copy the whole body, and keep it until the connection's next request."""
        body: Any = response.body
        transport = request.transport
        if len(body) <= PIECE or transport is None:
            return response
        stream = web.StreamResponse(status=response.status, headers=response.headers)
        stream.content_length = len(body)
        self._pipeline.reserve(len(body))
        self._held += len(body)
        try:
            with suppress(ConnectionError):
                await stream.prepare(request)
                for start in range(0, len(body), PIECE):
                    self._written[transport] = start
                    async with asyncio.timeout(self._patience):
                        await stream.write(body[start : start + PIECE])
        except TimeoutError:
            transport.abort()
        finally:
            self._written.pop(transport, None)
            self._held -= len(body)
            self._pipeline.reserve(-len(body))
        return stream
