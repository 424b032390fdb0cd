"""The `[store]` table of the configuration."""

import re

from msgspec import Struct

from inferstream.config.idle_keys import check_needed
from inferstream.schemas.units import Duration, Location, MiB, Size

_HOST = r"((\*\.)?[\w-]+(\.[\w-]+)*|\[[0-9a-fA-F:]+\])(:(?P<port>\d+))?"


class StoreConfig(Struct, frozen=True, kw_only=True):
    """Content that requests and replies refer to rather than carry."""

    url: Location | None = None
    """A folder, such as `./store`, or `s3://bucket/prefix`."""
    endpoint: str | None = None
    """The address of an S3 server that is not Amazon's, such as `http://127.0.0.1:8333`."""
    wait: Duration = Duration(2)
    """How long content may be missing before its request fails as `not_found`."""
    image_hosts: list[str] = []
    """The hosts that an `image_url` may name: `example.com`, `*.example.com` or, off ports 80 and 443, `host:port`."""
    image_timeout: Duration = Duration(10)
    """How long one `image_url` may take to download, redirects included."""
    image_size: Size = Size(32 * MiB)
    """The largest file that an `image_url` may name. `limits.record` applies too."""

    def __post_init__(self) -> None:
        if self.url is not None and "://" not in self.url and not self.url.startswith("/"):
            raise ValueError(f'`url` must be s3://bucket/prefix or a path, such as "./{self.url or "store"}"')
        if self.endpoint is not None and not (self.url or "").startswith("s3://"):
            raise ValueError("`endpoint` is for a `url` of s3://bucket/prefix; remove it, or set such a `url`")
        check_needed(self, "url", "wait")
        check_needed(self, "image_hosts", "image_timeout", "image_size")
        for host in self.image_hosts:
            if not (match := re.fullmatch(_HOST, host)) or int(match["port"] or 0) > 65535:
                raise ValueError(f"`image_hosts` takes example.com, *.example.com or host:port, not {host!r}")
