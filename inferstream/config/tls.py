"""What the `[kafka.tls]` and `[triton.tls]` tables have in common."""

import ssl
from pathlib import Path

from msgspec import Struct

from inferstream.errors import SetupError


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

    def _load(self, table: str, password: str | None = None) -> ssl.SSLContext:
        """Raises `SetupError`, with the key of `table` that is at fault, for files that no client could use."""
        for name, path in {"ca": self.ca, "certificate": self.certificate, "key": self.key}.items():
            try:
                if path:
                    path.open("rb").close()
            except OSError as error:
                raise SetupError(f"{table}.{name}: cannot read {path}: {error.strerror}") from None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            context.load_verify_locations(self.ca) if self.ca else context.load_default_certs()
        except ssl.SSLError:
            raise SetupError(f"{table}.ca: {self.ca} holds no certificate; it must be in PEM format") from None
        try:
            if self.certificate:
                context.load_cert_chain(self.certificate, self.key, password or "")  # With None, OpenSSL would prompt.
        except ssl.SSLError:
            locked = "encrypted with `key_password`" if password else "unencrypted"
            raise SetupError(
                f"{table}: cannot use {self.certificate} with {self.key or 'the key in it'}; both must be in PEM "
                f"format and belong together, and the key must be {locked}"
            ) from None
        return context
