"""Who may see the status page, and who may call the routes under /v1."""

import hmac
from base64 import b64decode
from contextlib import suppress
from functools import lru_cache
from ipaddress import ip_address

from aiohttp import web

from inferstream.config.web import WebConfig
from inferstream.errors import SetupError


def check_viewer(request: web.Request, config: WebConfig) -> None:
    """A program sends the token as a bearer token, and a browser as the password of any user."""
    if config.token is not None and not _has_token(request, config.token, as_password_too=True):
        challenge = {"WWW-Authenticate": 'Basic realm="inferstream", charset="UTF-8"'}
        raise web.HTTPUnauthorized(text="give `web.token` as the password or as a bearer token", headers=challenge)


class Guard:
    """With a token, whoever has it may call. Without one, programs on this machine may, but no page in a browser.

    A browser says `Origin` on each post and `Sec-Fetch-Site` on each load. A page that has pointed its own name at this
    machine, to pass for the same origin, still sends that name as `Host`.
    """

    def __init__(self, config: WebConfig) -> None:
        if config.token is None and not _is_loopback(config.host):
            raise SetupError(
                f"web: with `infer` on {config.host or 'every address'}, anyone who can reach it could use the models; "
                "set `token`, for instance through INFERSTREAM_WEB__TOKEN"
            )
        self._token = config.token

    def refusal(self, request: web.Request) -> tuple[int, str] | None:
        """The status and reason, if the call is not allowed."""
        headers = request.headers
        if self._token:
            # A browser that was given the password for the status page would add it to any page's post.
            if _has_token(request, self._token, as_password_too=False):
                return None
            return 401, "send `web.token` in the header `Authorization: Bearer`"
        if "Origin" in headers or headers.get("Sec-Fetch-Site", "none") != "none":
            return 403, "web pages may not call this server"
        if not _is_loopback(headers.get("Host", "")):
            return 403, "without `web.token`, call this server as localhost or by a loopback address"
        return None


def _has_token(request: web.Request, token: str, *, as_password_too: bool) -> bool:
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    given = credentials.strip().encode(errors="replace")
    if as_password_too and scheme.lower() == "basic":
        with suppress(ValueError):
            return hmac.compare_digest(b64decode(given).partition(b":")[2], token.encode())
    return scheme.lower() == "bearer" and hmac.compare_digest(given, token.encode())


@lru_cache(64)
def _is_loopback(host: str) -> bool:
    """`host` may have a port."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0] or host
    try:
        return ip_address(name).is_loopback
    except ValueError:
        return name.lower() == "localhost"
