"""The same calls to a worker's HTTP server, each on a kept-alive connection from a pool."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import quote

import msgspec
import urllib3

from inferstream.client.errors import InferenceError, TransportError
from inferstream.client.replies import ModelInfo, read_reply, unwrap
from inferstream.client.transport import Call, Headers, Transport
from inferstream.errors import SetupError

_CONNECTIONS = 64
_LOOK_UP_SECONDS = 60
_BUSY = (429, 503)


class HttpTransport(Transport):
    def __init__(self, url: str, token: str | None, limit: int) -> None:
        super().__init__()
        if not url.startswith(("http://", "https://")):
            raise SetupError("`url` must begin with http:// or https://, as in http://127.0.0.1:6066")
        parts = urllib3.util.parse_url(url)
        self._name, self._path, self._limit = parts.netloc, (parts.path or "").rstrip("/"), limit
        self._headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        # Inference changes nothing, so a request may be repeated on a connection that the server had closed.
        retries = urllib3.Retry(1, allowed_methods=None, redirect=False, respect_retry_after_header=False)
        self._pool = urllib3.connection_from_url(url, maxsize=_CONNECTIONS, retries=retries)
        self._threads = ThreadPoolExecutor(_CONNECTIONS, "inferstream-http")

    def prepare(self, model: str | None, *, awaits_reply: bool, block: bool = True) -> int:
        self._check_open()
        if not awaits_reply:
            raise SetupError("`publish` needs Kafka; over HTTP, use `submit`")
        return self._limit

    def send(self, call: Call, value: bytes, key: bytes | None, headers: Headers) -> None:
        self._threads.submit(self._infer, call, value, dict(headers))

    def upload(self, content: bytes) -> str:
        return str(self._look_up("POST", "/v1/content", content)["ref"])

    def verify_input(self, ref: str) -> int:
        return int(self._look_up("GET", f"/v1/content/{quote(ref, safe=':')}")["size"])

    def verify_model(self, model: str) -> ModelInfo:
        return msgspec.convert(self._look_up("GET", f"/v1/models/{quote(model, safe=':')}"), ModelInfo)

    def close(self) -> None:
        super().close()
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._pool.close()

    def _infer(self, call: Call, value: bytes, headers: dict[str, Any]) -> None:
        """A worker that is overloaded, or waits for Triton, is asked again for as long as the call has time."""
        pause = 0.02
        try:
            while call.token in self._calls and (left := call.expiry - time.monotonic()) > 0:
                # The call's own timeout comes first.
                response = self._request("POST", "/v1/infer", value, headers, call.timeout and left + 1)
                if response.status not in _BUSY or left < 2 * pause:
                    self.receive(call.token, response.data)
                    return
                time.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, 1)
        except Exception as error:
            self.fail(call, error if isinstance(error, InferenceError) else TransportError(str(error)))
        finally:
            self.release(len(value))

    def _look_up(self, method: str, path: str, body: bytes | None = None) -> Any:
        response = self._request(method, path, body, {}, _LOOK_UP_SECONDS)
        if response.status != 200:
            unwrap(read_reply(response.data))
        return response.json()

    def _request(
        self, method: str, path: str, body: bytes | None, headers: dict[str, Any], timeout: float | None
    ) -> urllib3.BaseHTTPResponse:
        try:
            response = self._pool.urlopen(
                method,
                self._path + path,
                body,
                {"Content-Type": "application/octet-stream", **headers, **self._headers},
                redirect=False,
                timeout=urllib3.Timeout(connect=10, read=timeout),
            )
        except urllib3.exceptions.HTTPError as error:
            reason = getattr(error, "reason", error)
            raise TransportError(f"cannot reach the worker at {self._name}: {reason}") from error
        if response.status == 401:
            raise _lasting(f"the worker at {self._name} refused the call; pass its `web.token` as `token=`")
        is_ours = any(kind in response.headers.get("Content-Type", "") for kind in ("json", "msgpack"))
        if not is_ours and response.status in (404, 405):
            remedy = f"leave {self._path} out of the URL, or " if self._path else ""
            remedy += "set `infer = true` under the worker's [web]"
            raise _lasting(f"{self._name} does not answer {self._path}{path}; {remedy}")
        if not is_ours and response.status not in _BUSY:
            raise TransportError(f"{self._name} answered with status {response.status}, and not as a worker does")
        return response


def _lasting(message: str) -> TransportError:
    error = TransportError(message)
    error.retryable = False
    return error
