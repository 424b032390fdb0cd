"""The `[store]` table of the configuration."""

from msgspec import Struct

from inferstream.schemas.units import Location


class StoreConfig(Struct, frozen=True, kw_only=True):
    """Content that requests and replies refer to rather than carry."""

    url: Location | None = None
    """A folder, or `s3://bucket/prefix`."""
    image_hosts: list[str] = []
    """The hosts that an `image_url` may name."""
