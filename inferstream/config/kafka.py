"""The `[kafka]` table of the configuration: one set of settings for every client of the cluster."""

import re
from ssl import SSLContext
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from msgspec.structs import force_setattr

from inferstream.config.kafka_options import IN_KAFKA_PYTHON, vet
from inferstream.config.oauth import Tokens, tokens_of
from inferstream.config.tls import TlsConfig
from inferstream.schemas.units import Duration, Location, Secret

_ADDRESS = r"(?P<host>[\w.-]+|\[[\w:.%]+\])(:(?P<port>\d{1,5}))?"


class KafkaTls(TlsConfig, frozen=True, kw_only=True):
    """TLS to the brokers. Their certificates are always verified."""

    key_password: Secret | None = None
    """The password of an encrypted `key`."""
    verify_hostname: bool = True
    """Whether a broker's certificate must bear its name. If not, any holder of one from `ca` can pose as a broker."""

    def context(self) -> SSLContext:
        context = self._load("kafka.tls", self.key_password)
        context.check_hostname = self.verify_hostname
        return context


class SaslConfig(Struct, frozen=True, kw_only=True):
    """How to log in to the brokers."""

    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"]
    """One that the brokers have enabled."""
    username: str | None = None
    """For PLAIN and SCRAM."""
    password: Secret | None = None
    """For PLAIN and SCRAM."""
    token_provider: Location | None = None
    """For OAUTHBEARER: `module:function` or `./file.py:function`, which returns a token or `(token, expiry)`."""

    def __post_init__(self) -> None:
        needed = ("token_provider",) if self.mechanism == "OAUTHBEARER" else ("username", "password")
        for key in ("username", "password", "token_provider"):
            if bool(getattr(self, key)) != (key in needed):
                raise ValueError(f"{self.mechanism} {'needs' if key in needed else 'has no use for'} `{key}`")
        if self.token_provider and ":" not in self.token_provider:
            raise ValueError("`token_provider` must be module:function or ./file.py:function")

    def tokens(self) -> Tokens | None:
        """Raises `SetupError` if the provider gives no token; either library would only time out."""
        if not self.token_provider:
            return None
        tokens = tokens_of(self.token_provider)
        tokens.current()
        return tokens


class KafkaConfig(Struct, frozen=True, kw_only=True):
    """The cluster, and this worker's place in it."""

    bootstrap_servers: Annotated[list[str], Meta(min_length=1)] = field(default_factory=lambda: ["127.0.0.1:9092"])
    """Brokers to ask for the rest of the cluster, as host:port."""
    group: Annotated[str, Meta(min_length=1)] = "inferstream"
    """The consumer group. Workers that share it share the requests."""
    group_protocol: Literal["classic", "consumer"] = "classic"
    """`consumer` is the protocol that Kafka 4 added; the broker then sets the session timeout."""
    delivery: Literal["at_least_once", "exactly_once"] = "at_least_once"
    """With `exactly_once`, replies, dead letters and offsets commit in one transaction."""
    session_timeout: Duration = Duration(45)
    """How long a crashed worker keeps its partitions."""
    tls: bool | KafkaTls | None = None
    """Whether to use TLS; a table switches it on too. By default it is on with `sasl`, and off without."""
    sasl: SaslConfig | None = None
    options: dict[str, bool | int | float | Secret] = {}
    """Further options of librdkafka, such as `"compression.type" = "zstd"`. Any that breaks a promise is refused."""

    def __post_init__(self) -> None:
        # The value is not quoted, since it may be a URL with a password.
        if not all(
            (match := re.fullmatch(_ADDRESS, server)) and int(match["port"] or 0) < 2**16 for server in self.servers
        ):
            raise ValueError("`bootstrap_servers` takes host:port alone; security is set with `tls` and `sasl`")
        if not 0.1 <= self.session_timeout <= 3600:
            raise ValueError('`session_timeout` must be from "100ms" to "1h"')
        force_setattr(self, "options", vet(self.options))

    @property
    def servers(self) -> list[str]:
        """`bootstrap_servers`, any of which may be several with commas between them."""
        return [server.strip() for server in ",".join(self.bootstrap_servers).split(",")]

    @property
    def tls_in_use(self) -> KafkaTls | None:
        is_on = self.sasl is not None if self.tls is None else self.tls is not False
        return self.tls if isinstance(self.tls, KafkaTls) else KafkaTls() if is_on else None

    @property
    def security_protocol(self) -> str:
        return ("SASL_" if self.sasl else "") + ("SSL" if self.tls_in_use else "PLAINTEXT")

    def confluent_options(self) -> dict[str, Any]:
        """What any confluent-kafka client needs to reach the cluster. Raises `SetupError` for unusable credentials."""
        options: dict[str, Any] = {
            "bootstrap.servers": ",".join(self.servers),
            "client.id": "inferstream",
            "security.protocol": self.security_protocol,
        }
        if tls := self.tls_in_use:
            tls.context()  # Its complaints are clearer than librdkafka's.
            options |= {
                "ssl.ca.location": tls.ca,
                "ssl.certificate.location": tls.certificate,
                "ssl.key.location": tls.key or tls.certificate,
                "ssl.key.password": tls.key_password,
                "ssl.endpoint.identification.algorithm": "https" if tls.verify_hostname else "none",
            }
        if sasl := self.sasl:
            options |= {
                "sasl.mechanism": sasl.mechanism,
                "sasl.username": sasl.username,
                "sasl.password": sasl.password,
                "oauth_cb": tokens.for_librdkafka if (tokens := sasl.tokens()) else None,
            }
        return {name: value for name, value in options.items() if value is not None} | self.options

    def kafka_python_options(self) -> dict[str, Any]:
        """What any kafka-python client needs to reach the cluster. Raises `SetupError` for unusable credentials."""
        options: dict[str, Any] = {
            "bootstrap_servers": self.servers,
            "client_id": "inferstream",
            "security_protocol": self.security_protocol,
        }
        if tls := self.tls_in_use:
            options |= {"ssl_context": tls.context(), "ssl_check_hostname": tls.verify_hostname}
        if sasl := self.sasl:
            from kafka.net.sasl.oauth import AbstractTokenProvider

            AbstractTokenProvider.register(Tokens)
            options |= {
                "sasl_mechanism": sasl.mechanism,
                "sasl_plain_username": sasl.username,
                "sasl_plain_password": sasl.password,
                "sasl_oauth_token_provider": sasl.tokens(),
            }
        for name, own_name in IN_KAFKA_PYTHON.items():
            if value := self.options.get(name):  # librdkafka's 0 means "no limit" or "the system's".
                options[own_name] = int(value) if name.endswith(("ms", "bytes")) else str(value)
        return options
