"""The `[web]` table of the configuration."""

from typing import Annotated

from msgspec import Meta, Struct

from inferstream.schemas.units import Secret


class WebConfig(Struct, frozen=True, kw_only=True):
    """The worker's HTTP server."""

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Meta(ge=0, le=65535)] | None = None
    """The port to listen on. By default 6066, or any free one if that is taken; the log says which."""
    infer: bool = False
    """Whether to answer `POST /v1/infer`."""
    token: Secret | None = None
    """The bearer token that such calls need. It is required unless `host` is a loopback address."""
