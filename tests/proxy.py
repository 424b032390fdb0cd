"""A TCP proxy on loopback whose link can be cut or made long."""

import asyncio
import threading
from contextlib import suppress

from inferstream.local.process import HOST, free_port


class Proxy:
    """While cut it lets nothing through and closes nothing, as a network that drops packets would."""

    def __init__(self, target_port=None, *, delay=0):
        self.port, self.target_port, self.delay = free_port(), target_port, delay
        self.url = f"{HOST}:{self.port}"
        self._loop, self._is_whole = asyncio.new_event_loop(), asyncio.Event()
        self._is_whole.set()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, HOST, self.port, limit=2**20))
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def cut(self):
        self._loop.call_soon_threadsafe(self._is_whole.clear)

    def mend(self):
        self._loop.call_soon_threadsafe(self._is_whole.set)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        async def close():
            self._server.close()
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)

    async def _serve(self, from_client, to_client):
        with suppress(OSError, asyncio.CancelledError):
            try:
                await self._is_whole.wait()
                from_server, to_server = await asyncio.open_connection(HOST, self.target_port, limit=2**20)
                await asyncio.gather(self._pump(from_client, to_server), self._pump(from_server, to_client))
            finally:
                to_client.close()

    async def _pump(self, reader, writer):
        def deliver(data):
            if not writer.is_closing():
                writer.write(data) if data else writer.close()

        data = True
        while data:
            try:
                data = await reader.read(2**20)
            except OSError:
                data = b""
            await self._is_whole.wait()
            self._loop.call_later(self.delay, deliver, data) if self.delay else deliver(data)
