"""The `[triton]` table of the configuration."""

import re
from ssl import SSLContext
from typing import Annotated

from msgspec import Meta, Struct, field

from inferstream.config.tls import TlsConfig
from inferstream.schemas.names import quote
from inferstream.schemas.units import Secret

_ON_THIS_HOST = r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?|unix:.*"


class TritonTls(TlsConfig, frozen=True, kw_only=True):
    """TLS to Triton. Its certificate and name are always verified."""

    server_name: str | None = None
    """The name that its certificate bears, if not the host in `url`."""

    def context(self) -> SSLContext:
        return self._load("triton.tls")


class TritonConfig(Struct, frozen=True, kw_only=True):
    """The inference servers."""

    url: Annotated[list[str], Meta(min_length=1)] = field(default_factory=lambda: ["127.0.0.1:8001"])
    """The gRPC address, as host:port, or a list of them. Each batch goes to the least busy healthy one."""
    shared_memory: bool = True
    """Pass large tensors through shared memory where Triton is on this host and allows it."""
    tls: bool | TritonTls | None = None
    """Whether to use TLS; a table switches it on too. It is off by default."""
    headers: dict[str, Secret] = {}
    """gRPC metadata for every call, such as `authorization`. Off this host, `tls` must then be stated."""

    def __post_init__(self) -> None:
        if any(re.match(r"(https?|grpcs?)://|.*[@,\s]|$", url) for url in self.url):
            raise ValueError('`url` takes the gRPC port as "host:8001", or a list; security is set with `tls`')
        for name, value in self.headers.items():
            if not re.fullmatch(r"(?!grpc-)[a-z0-9_.-]+(?<!-bin)", name.lower()):
                raise ValueError(f"`headers` cannot have the name {quote(name)} in gRPC")
            if not (value.isascii() and value.isprintable()):
                raise ValueError(f"`headers.{name}` must be one line of ASCII")
        if self.headers and self.tls is None and not all(re.fullmatch(_ON_THIS_HOST, url) for url in self.url):
            raise ValueError("`headers` would cross the network unencrypted; set `tls = true`, or `false` to allow it")

    @property
    def tls_in_use(self) -> TritonTls | None:
        return self.tls if isinstance(self.tls, TritonTls) else TritonTls() if self.tls else None
