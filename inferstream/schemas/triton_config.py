"""The `[triton]` table of the configuration."""

from typing import Annotated

from msgspec import Meta, Struct, field


class TritonConfig(Struct, frozen=True, kw_only=True):
    """The inference servers."""

    url: Annotated[list[str], Meta(min_length=1)] = field(default_factory=lambda: ["127.0.0.1:8001"])
    """The gRPC address, as host:port, or a list of them. Each batch goes to the least busy healthy one."""
    shared_memory: bool = True
    """Pass large tensors through shared memory where Triton is on this host and allows it."""
