"""The `[web]` table of the configuration."""

import re
from typing import Annotated

from msgspec import Meta, Struct

from inferstream.config.idle_keys import check_needed
from inferstream.schemas.units import Duration, Secret


class WebConfig(Struct, frozen=True, kw_only=True):
    """The worker's HTTP server."""

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Meta(ge=0, le=65535)] | None = None
    """The port to listen on. By default 6066, or any free one if that is taken; the log says which."""
    stuck_after: Duration = Duration(120)
    """How long a thread may make no progress, while it waits for no server, before `/healthz` fails."""
    infer: bool = False
    """Whether to answer `POST /v1/infer` and the other routes under `/v1`."""
    token: Secret | None = None
    """The bearer token that those routes and the status page need. `infer` requires it off loopback."""
    wait: Duration = Duration(30)
    """How long a call may take to send its body, leave its response unread or, without a `deadline_ms`, queue."""
    aliases: dict[str, str] = {}
    """For `POST /v1/cortex`, the model or `sha256:<hex>` content that each `0x<40 digits>` stands for."""

    def __post_init__(self) -> None:
        if self.token is not None and not re.fullmatch("[!-~]+", self.token):
            raise ValueError("`token` must be printable ASCII, with no space or line break, and not empty")
        if strangers := [alias for alias in self.aliases if not re.fullmatch("0[xX][0-9a-fA-F]{40}", alias)]:
            raise ValueError(f"a key of `aliases` is 0x and 40 hexadecimal digits, not {strangers[0]!r}")
        check_needed(self, "infer", "aliases", "wait")
