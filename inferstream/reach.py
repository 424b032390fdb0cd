"""Why a server gives no answer. The client libraries report a wrong kind of listener as they do an outage."""

import re
import socket
import ssl
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from inferstream.schemas.kafka_config import KafkaConfig

REFUSING_ALERT = re.compile(
    r"alert ((bad |unsupported )?certificate( \w+)?|unknown ca|access denied|handshake failure)"
)
"""In OpenSSL's words. Other alerts can come from a server that is stopping."""

_PATIENCE_SECONDS = 2


class Obstacle(NamedTuple):
    text: str
    """What follows the server's name in a message."""
    is_certain: bool
    """If not, an outage would look the same."""


def why_kafka_fails(kafka: KafkaConfig, error: object = None) -> str:
    """The cause and the remedy, once a client of either library has given up with `error`. It blocks for a moment."""
    if "Sasl" in type(error).__name__:
        return login_refused(kafka, str(error))
    tls, problems = kafka.tls_in_use, []
    for server in kafka.servers:
        if not (found := obstacle("kafka", server, 9092, tls.context() if tls else None)):
            remedy = "check [kafka.sasl], and" if kafka.sasl else "if it wants a login, add [kafka.sasl]; else check"
            return (
                f"Kafka at {server} takes connections but does not answer; {remedy} that this is a broker's port and "
                "that its `advertised.listeners` can be reached from here"
            )
        problems.append(f"Kafka at {server} {found.text}")
        if found.is_certain:
            return problems[-1]
    return problems[0]


def login_refused(kafka: KafkaConfig, words: str) -> str:
    sasl = kafka.sasl
    if sasl is None or "mechanisms" in words or "SASL state" in words or "IllegalSasl" in words:
        remedy = "check `kafka.sasl.mechanism`, and that this listener uses SASL"
    elif sasl.token_provider:
        remedy = "check what `kafka.sasl.token_provider` returns"
    else:
        remedy = "check `username` and `password` under [kafka.sasl]"
    return f"Kafka refused the login ({words}); {remedy}"


def untrusted(table: str, words: str) -> str:
    return (
        f"has a certificate that cannot be verified ({words}); "
        f"set `{table}.tls.ca` to the authority that signed it, and use a host name that it bears"
    )


def unwelcome(table: str, words: str) -> str:
    return f"refused our side of TLS ({words}); set a `certificate` and `key` that it trusts under [{table}.tls]"


def obstacle(
    table: str, address: str, port: int, tls: ssl.SSLContext | None, name: str | None = None
) -> Obstacle | None:
    """What stands between us and `address`, as far as TCP and TLS go. It sends nothing but a handshake."""
    try:
        place = urlsplit(f"//{address}")
        connection = socket.create_connection((place.hostname, place.port or port), _PATIENCE_SECONDS)
    except (OSError, ValueError) as error:
        key = "kafka.bootstrap_servers" if table == "kafka" else "triton.url"
        return Obstacle(
            f"does not answer ({getattr(error, 'strerror', '') or error}); start it, or check `{key}`", False
        )
    context = tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"] if table == "triton" else [])
    try:
        with connection, context.wrap_socket(connection, server_hostname=name or place.hostname) as secured:
            secured.settimeout(0.3)
            with suppress(TimeoutError):
                secured.recv(1)  # In TLS 1.3, a client's certificate is refused after the handshake.
            return None
    except ssl.SSLCertVerificationError as error:
        text = untrusted(table, error.verify_message.rstrip("."))
    except OSError as error:
        reason = str(getattr(error, "reason", None)).lower().replace("_", " ")
        if not (alert := REFUSING_ALERT.search(reason)):
            text = f"does not answer in TLS; if that port has none, set `tls = false` under [{table}]"
            return Obstacle(text, reason == "wrong version number") if tls else None
        text = unwelcome(table, alert[1])
    return Obstacle(text if tls else f"expects TLS; set `tls = true` under [{table}], or add [{table}.tls]", True)
