"""The same calls to a worker's HTTP server, on kept-alive connections that one thread of ours serves."""

import asyncio
import random
import threading
import time
from collections.abc import Mapping
from concurrent.futures import CancelledError
from functools import cached_property
from typing import Any
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from inferstream.client.errors import InferenceError, TransportError
from inferstream.client.mailbox import Mailbox
from inferstream.client.replies import ModelInfo, read_reply, unwrap
from inferstream.client.transport import Call, Headers, Transport
from inferstream.errors import SetupError

_CONNECTIONS = 64
_SILENT_SECONDS = 60
_BUSY = (429, 503)


class HttpTransport(Transport):
    def __init__(self, url: str, token: str | None, limit: int) -> None:
        super().__init__()
        try:
            if not url.startswith(("http://", "https://")):
                raise ValueError
            self._origin, self._path = URL(url).origin(), URL(url).raw_path.rstrip("/")
        except ValueError:
            raise SetupError("`url` must be http:// or https:// and a host, as in http://127.0.0.1:6066") from None
        self._name, self._limit = self._origin.host_port_subcomponent, limit
        self._headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        self._waiting: asyncio.Queue[tuple[Call, bytes, Headers]] = asyncio.Queue()
        self._closing = asyncio.Event()

    def prepare(self, model: str | None, *, awaits_reply: bool, block: bool = True) -> int:
        self._check_open()
        if not awaits_reply:
            raise SetupError("`publish` needs Kafka; over HTTP, use `submit`")
        return self._limit

    def send(self, call: Call, value: bytes, key: bytes | None, headers: Headers) -> None:
        self._mailbox.post(self._waiting.put_nowait, (call, value, headers))

    def upload(self, content: bytes) -> str:
        return str(self._look_up("POST", "/v1/content", content)["ref"])

    def verify_input(self, ref: str) -> int:
        return int(self._look_up("GET", f"/v1/content/{quote(ref, safe=':')}")["size"])

    def verify_model(self, model: str) -> ModelInfo:
        return msgspec.convert(self._look_up("GET", f"/v1/models/{quote(model, safe=':')}"), ModelInfo)

    def close(self) -> None:
        super().close()
        if self._is_started_here:
            self._mailbox.post(asyncio.Event.set, self._closing)

    def _start(self) -> None:
        super()._start()
        self._mailbox = Mailbox(asyncio.new_event_loop())
        threading.Thread(target=self._run, name="inferstream-http", daemon=True).start()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._mailbox.loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        async with self._session, asyncio.TaskGroup() as group:
            callers = [group.create_task(self._keep_calling()) for _ in range(_CONNECTIONS)]
            await self._closing.wait()
            for caller in callers:
                caller.cancel()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": "inferstream", "Content-Type": "application/octet-stream"},
            timeout=aiohttp.ClientTimeout(sock_connect=10),
        )

    async def _keep_calling(self) -> None:
        while True:
            await self._infer(*await self._waiting.get())

    async def _infer(self, call: Call, value: bytes, headers: Headers) -> None:
        """A worker that is overloaded, or waits for Triton, is asked again for as long as the call has time."""
        texts, pause = {name: text.decode(errors="replace") for name, text in headers}, 0.02
        try:
            while call.token in self._calls and (left := call.expiry - time.monotonic()) > 0:
                async with asyncio.timeout(call.timeout and left + 1):  # The call's own timeout comes first.
                    status, reply = await self._request("POST", "/v1/infer", value, texts)
                if status not in _BUSY or (reply and left < 2 * pause):
                    self.receive(call.token, reply)
                    return
                await asyncio.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, 1)
        except Exception as error:
            self.fail(call, error if isinstance(error, InferenceError) else TransportError(str(error)))
        finally:
            self.release(len(value))

    def _look_up(self, method: str, path: str, body: bytes | None = None) -> Any:
        self._check_open()
        patience = aiohttp.ClientTimeout(sock_connect=10, sock_read=_SILENT_SECONDS)
        request = self._request(method, path, body, {}, timeout=patience)
        try:
            status, reply = asyncio.run_coroutine_threadsafe(request, self._mailbox.loop).result()
        except CancelledError:
            raise TransportError("the client was closed before the reply came") from None
        if not reply:
            raise TransportError(f"{self._name} is busy (status {status})")
        if status != 200:
            unwrap(read_reply(reply))
        return msgspec.json.decode(reply)

    async def _request(
        self, method: str, path: str, body: bytes | None, headers: Mapping[str, str], **options: Any
    ) -> tuple[int, bytes]:
        """The status and the worker's reply, which is empty if a proxy said that the worker is busy."""
        url = self._origin.with_path(self._path + path, encoded=True)
        options |= {"data": body, "headers": {**headers, **self._headers}, "allow_redirects": False}
        # Inference changes nothing, so a request may be repeated on a connection that the server had closed.
        for is_repeat in False, True:
            try:
                async with self._session.request(method, url, **options) as response:
                    status, kind, reply = (
                        response.status,
                        response.headers.get("Content-Type", ""),
                        await response.read(),
                    )
                break
            except aiohttp.ClientError as error:
                if is_repeat or self._is_closed:
                    raise TransportError(f"cannot reach the worker at {self._name}: {error}") from error
        if status == 401:
            raise _lasting(f"the worker at {self._name} refused the call; pass its `web.token` as `token=`")
        if "json" in kind or "msgpack" in kind:
            return status, reply
        if status in _BUSY:
            return status, b""
        if status in (404, 405):
            remedy = f"leave {self._path} out of the URL, or " if self._path else ""
            remedy += "set `infer = true` under the worker's [web]"
            raise _lasting(f"{self._name} does not answer {self._path}{path}; {remedy}")
        raise TransportError(f"{self._name} answered with status {status}, and not as a worker does")


def _lasting(message: str) -> TransportError:
    error = TransportError(message)
    error.retryable = False
    return error
