"""The table `[limits]`, which every stage heeds. The text under each key is its entry in the manual."""

from typing import Annotated

from msgspec import Meta, Struct

from inferstream.schemas.units import Duration, MiB, Size

Count = Annotated[int, Meta(ge=1)]


class Limits(Struct, frozen=True, kw_only=True):
    """Bounds on memory, on waiting and on one request."""

    memory: Size = Size(512 * MiB)
    """What the worker may hold on top of its idle size."""
    outage_grace: Duration = Duration(60)
    """How long what is down may hold up a healthy model, and a failure of unknown cause is tried again."""
    drain: Duration = Duration(20)
    """How long a stopping worker waits for the batches that are under way."""
    record: Size = Size(64 * MiB)
    """The largest request, and the largest content that one may refer to."""
    rows: Count = 100_000
    """The most rows in one request."""
    pixels: Count = 120_000_000
    """The most pixels in one image."""
    text: Count = 1_000_000
    """The most characters in one text or prompt."""

    def __post_init__(self) -> None:
        if self.memory < 32 * MiB:
            raise ValueError('`memory` must be at least "32MiB"')
