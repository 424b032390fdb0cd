"""Why a server gives no answer. The client libraries report a wrong kind of listener as they do an outage."""

import re
import socket
import ssl
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from inferstream.config.kafka import KafkaConfig
from inferstream.config.triton import TritonConfig

# In OpenSSL's words. Other alerts can come from a server that is stopping.
_REFUSING_ALERT = re.compile(
    r"alert ((bad |unsupported )?certificate( \w+)?|unknown ca|access denied|handshake failure)"
)
# librdkafka gives a refusal the same code as a connection that broke during the login; only its words differ.
_REFUSED_LOGIN = re.compile(
    r"(?:SASL authentication error: |mechanism handshake failed: Broker: )"
    r"(?!.*(?:Local: |Disconnected|could not be verified))(.*?)[: ]*\(after"
)
_PATIENCE_SECONDS = 2


class Obstacle(NamedTuple):
    text: str
    """What follows the server's name in a message."""
    is_certain: bool
    """If not, an outage would look the same."""


def why_kafka_fails(kafka: KafkaConfig, error: object = "it timed out") -> str:
    """The cause and the remedy, once a client of either library has given up with `error`. It blocks for a moment."""
    obstacles = {}
    for server in kafka.servers:
        if not (found := kafka_obstacle(kafka, server)):
            return _log_in(kafka, server) or f"Kafka at {server} answers now, but a call failed: {error}"
        obstacles[server] = found
    server = max(obstacles, key=lambda server: obstacles[server].is_certain)
    return f"Kafka at {server} {obstacles[server].text}"


def refusal_in(error: str, kafka: KafkaConfig) -> str | None:
    """The cause and the remedy, if one of librdkafka's errors is a refusal that waiting would not cure."""
    broker = "Kafka at " + re.findall(r"(?:\w+://)?([^/ ]*)", error)[0]
    if "certificate verify failed" in error:
        return f"{broker} {_untrusted('kafka', 'certificate verify failed')}"
    if alert := _REFUSING_ALERT.search(error):
        return f"{broker} {_unwelcome('kafka', alert[1])}"
    if not (refused := _REFUSED_LOGIN.search(error)):
        return None
    if "mechanism handshake" in error:
        remedy = "check `kafka.sasl.mechanism`, and that this listener uses SASL"
    elif kafka.sasl and kafka.sasl.token_provider:
        remedy = "check what `kafka.sasl.token_provider` returns"
    else:
        remedy = "check `username` and `password` under [kafka.sasl]"
    return f"Kafka refused the login ({refused[1]}); {remedy}"


def is_about_login(error: str) -> bool:
    """Whether one of librdkafka's errors is a broker's refusal of a SASL login."""
    return _REFUSED_LOGIN.search(error) is not None


def kafka_obstacle(kafka: KafkaConfig, address: str) -> Obstacle | None:
    tls = kafka.tls_in_use
    return _obstacle("kafka", address, 9092, tls.context() if tls else None)


def triton_obstacle(triton: TritonConfig, address: str) -> Obstacle | None:
    tls = triton.tls_in_use
    return _obstacle("triton", address, 443, tls.context() if tls else None, tls.server_name if tls else None)


def _obstacle(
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
                # In TLS 1.3, a client's certificate is refused after the handshake. gRPC then sends no alert.
                if not secured.recv(1) and table == "triton":
                    return Obstacle(_unwelcome(table, "it hung up after the handshake"), True)
            return None
    except ssl.SSLCertVerificationError as error:
        text = _untrusted(table, error.verify_message.rstrip("."))
    except OSError as error:
        reason = str(getattr(error, "reason", None)).lower().replace("_", " ")
        if not (alert := _REFUSING_ALERT.search(reason)):
            text = f"does not answer in TLS; if that port has none, set `tls = false` under [{table}]"
            return Obstacle(text, reason == "wrong version number") if tls else None
        text = _unwelcome(table, alert[1])
    return Obstacle(text if tls else f"expects TLS; set `tls = true` under [{table}], or add [{table}.tls]", True)


def knock(admin: Any, topic: str, seconds: float) -> Future[Any]:
    """Asks something that any broker answers, if only with a refusal; see `is_silence`.

    `describe_cluster` would abort the process if the answer names no broker, as it does just after one was fenced.
    """
    from confluent_kafka import TopicCollection

    asked: Future[Any] = admin.describe_topics(TopicCollection([topic]), request_timeout=seconds)[topic]
    return asked


def is_silence(exception: Any) -> bool:
    """Whether a `KafkaException` means that no broker answered."""
    return exception.args[0].name() in ("_TIMED_OUT", "_TIMED_OUT_QUEUE", "_TRANSPORT", "_ALL_BROKERS_DOWN")


def _log_in(kafka: KafkaConfig, server: str) -> str | None:
    """Asks through librdkafka, since kafka-python takes a refused login for a time-out."""
    from confluent_kafka.admin import AdminClient

    errors: list[Any] = []
    options: dict[str, Any] = {**kafka.confluent_options(), "log_level": 0, "error_cb": errors.append}
    admin = AdminClient(options)
    asked = knock(admin, "inferstream", _PATIENCE_SECONDS)
    while not asked.done():
        admin.poll(0.05)
        if refusal := next(filter(None, (refusal_in(error.str(), kafka) for error in errors)), None):
            return refusal
    remedy = "check" if kafka.sasl else "if it wants a login, add [kafka.sasl]; else check"
    silence = (
        f"Kafka at {server} takes connections but does not answer; {remedy} that this is a broker's port and that "
        "its `advertised.listeners` can be reached from here"
    )
    return silence if asked.exception() and is_silence(asked.exception()) else None


def _untrusted(table: str, words: str) -> str:
    return (
        f"has a certificate that cannot be verified ({words}); "
        f"set `{table}.tls.ca` to the authority that signed it, and use a host name that it bears"
    )


def _unwelcome(table: str, words: str) -> str:
    return f"refused our side of TLS ({words}); set a `certificate` and `key` that it trusts under [{table}.tls]"
