"""Downloads what an `image_url` names, from listed hosts only.

Messages name the host and never the whole URL, whose query or user name may be a secret.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from http import HTTPStatus

import aiohttp
from yarl import URL

from inferstream.config.tables import Config
from inferstream.schemas.messages import Rejected
from inferstream.schemas.names import quote

_REDIRECTS = 5
_CONNECTIONS = 512


class Transient(Exception):
    """The download failed in a way that may pass."""


class Downloader:
    """It is used on one event loop."""

    def __init__(self, config: Config) -> None:
        self._hosts = [URL(f"//{host}") for host in config.store.image_hosts]
        self._seconds = config.store.image_timeout
        self._limit = min(config.store.image_size, config.limits.record)
        self._session: aiohttp.ClientSession | None = None

    def check(self, address: str, base: URL | None = None) -> URL:
        """Parses an address, or raises `Rejected`. The result is what is requested, so no second parser can differ."""
        what = "`image_url`" if base is None else "the redirect of `image_url`"
        try:
            # A signed URL must not be escaped anew, but one typed with spaces or accents has to be.
            url = URL(address, encoded=re.fullmatch("[!-~]*", address) is not None)
            url = url if base is None else base.join(url)
            host, port = (url.raw_host or "").lower(), url.port
        except ValueError:
            raise Rejected("invalid_input", f"{what} is not a valid URL") from None
        if url.scheme not in ("http", "https") or not re.fullmatch(r"[a-z0-9_.-]+|[0-9a-f:]+", host):
            raise Rejected("invalid_input", f"{what} is not an http:// or https:// URL with a host")
        for listed in self._hosts:
            name = listed.raw_host or ""
            is_host = host.endswith(name[1:]) if name.startswith("*.") else host == name
            if is_host and (port == listed.explicit_port if listed.explicit_port else url.is_default_port()):
                return url
        raise Rejected("invalid_input", f"{what} names {_host(url)}, which is not in `store.image_hosts`")

    async def get(self, address: str, make_room: Callable[[int], Awaitable[None]]) -> bytes:
        """Raises `Rejected` or `Transient`. It awaits `make_room` for each piece that it keeps."""
        url = self.check(address)
        try:
            async with asyncio.timeout(self._seconds) as clock:
                for _ in range(_REDIRECTS + 1):
                    async with self._open().get(url, allow_redirects=False) as response:
                        if response.status not in (301, 302, 303, 307, 308) or "Location" not in response.headers:
                            return await self._read(response, make_room, clock)
                    url = self.check(response.headers["Location"], url)
        except TimeoutError:
            message = f"{_host(url)} took over {self._seconds} (`store.image_timeout`) to send the image"
            raise Rejected("not_found", message, retryable=True) from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise Transient(f"cannot fetch the image from {_host(url)}: {type(error).__name__}") from None
        raise Rejected("invalid_input", f"`image_url` redirects more than {_REDIRECTS} times")

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _read(
        self, response: aiohttp.ClientResponse, make_room: Callable[[int], Awaitable[None]], clock: asyncio.Timeout
    ) -> bytes:
        if response.status != HTTPStatus.OK:
            message = f"{_host(response.url)} answered {response.status} for the image"
            if response.status >= HTTPStatus.INTERNAL_SERVER_ERROR or response.status == HTTPStatus.TOO_MANY_REQUESTS:
                raise Transient(message)
            raise Rejected("not_found", message, retryable=response.status == HTTPStatus.NOT_FOUND)
        pieces: list[bytes] = []
        size, now = 0, asyncio.get_running_loop().time
        while max(size, response.content_length or 0) <= self._limit:
            if not (piece := await response.content.readany()):
                return b"".join(pieces)
            # A wait for memory is not the host's fault.
            left = (clock.when() or 0) - now()
            clock.reschedule(None)
            await make_room(len(piece))
            clock.reschedule(now() + left)
            pieces.append(piece)
            size += len(piece)
        raise Rejected("too_large", f"the image at {_host(response.url)} is larger than {self._limit}")

    def _open(self) -> aiohttp.ClientSession:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_CONNECTIONS),
            cookie_jar=aiohttp.DummyCookieJar(),  # One caller's cookies must not go out with another's request.
            headers={"User-Agent": "inferstream", "Accept-Encoding": "identity"},
            timeout=aiohttp.ClientTimeout(),
        )
        return self._session


def _host(url: URL) -> str:
    return quote(url.host_port_subcomponent)
