"""What the `[kafka.tls]` and `[triton.tls]` tables have in common."""

from pathlib import Path

from msgspec import Struct


class TlsConfig(Struct, frozen=True, kw_only=True):
    ca: Path | None = None
    """A PEM file of the authorities that may sign the server's certificate. By default, those of the system."""
    certificate: Path | None = None
    """For mutual TLS, a PEM file with our own certificate, followed by any intermediate ones."""
    key: Path | None = None
    """Its private key, unless that is in the same file."""

    def __post_init__(self) -> None:
        if self.key and not self.certificate:
            raise ValueError("`key` belongs to a certificate; set `certificate` too")
