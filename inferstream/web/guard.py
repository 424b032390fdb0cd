"""Who may call the routes under /v1."""

import hmac
from functools import lru_cache
from ipaddress import ip_address

from aiohttp import web

from inferstream.errors import SetupError
from inferstream.schemas.web_config import WebConfig


class Guard:
    """With a token, whoever has it. Without one, programs on this machine, but no page in a browser here.

    A browser says `Origin` on each post and `Sec-Fetch-Site` on each load. A page that has pointed its own name at this
    machine, to pass for the same origin, still sends that name as `Host`.
    """

    def __init__(self, config: WebConfig) -> None:
        if config.token is None and not _is_loopback(config.host):
            raise SetupError(
                f"web: with `infer` on {config.host or 'every address'}, anyone who can reach it could use the models; "
                "set `token`, for instance through INFERSTREAM_WEB__TOKEN"
            )
        self._token = config.token and config.token.encode()

    def refusal(self, request: web.Request) -> tuple[int, str] | None:
        """The status and reason, if the call is not allowed."""
        headers = request.headers
        if self._token:
            scheme, _, token = headers.get("Authorization", "").partition(" ")
            if scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode(errors="replace"), self._token):
                return None
            return 401, "send `web.token` in the header `Authorization: Bearer`"
        if "Origin" in headers or headers.get("Sec-Fetch-Site", "none") != "none":
            return 403, "web pages may not call this server"
        if not _is_loopback(headers.get("Host", "")):
            return 403, "without `web.token`, call this server as localhost or by a loopback address"
        return None


@lru_cache(64)
def _is_loopback(host: str) -> bool:
    """`host` may have a port."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0] or host
    try:
        return ip_address(name).is_loopback
    except ValueError:
        return name.lower() == "localhost"
