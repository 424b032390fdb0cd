"""What all of our confluent-kafka clients have in common.

A broker that says no to our credentials, or whose certificate we cannot trust, makes the client's next `poll` or
`flush` raise `SetupError`. A connection that merely breaks, in whatever state, is an outage, and is tried again.
"""

import atexit
import ctypes
import logging
from concurrent.futures import Future, wait
from functools import cache, partial
from typing import Any, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient

from inferstream.errors import SetupError
from inferstream.reach import refusal_in
from inferstream.schemas.kafka_config import KafkaConfig

T = TypeVar("T")

log = logging.getLogger("inferstream.kafka")

# librdkafka's own waits run to a minute. These notice a dead connection, and a broker that is back, within seconds.
_RECOVERY = {
    "reconnect.backoff.max.ms": 1000,
    "socket.timeout.ms": 10_000,
    "socket.connection.setup.timeout.ms": 5000,
    "socket.keepalive.enable": True,
    # Bootstrapping anew, after all brokers were down, can leave a client waiting on a connection that it gave up.
    "metadata.recovery.strategy": "none",
}


def _is_news(record: logging.LogRecord) -> bool:
    """Each client logs each failed connection as an error. `_on_error` says what matters of that."""
    if isinstance(record.args, tuple) and record.args[:1] == ("FAIL",):
        record.levelno, record.levelname = logging.DEBUG, "DEBUG"
    return log.isEnabledFor(record.levelno)


log.addFilter(_is_news)


def client_options(kafka: KafkaConfig, own: dict[str, Any]) -> dict[str, Any]:
    """The user's raw options have the last word. Raises `SetupError` if librdkafka would not take them."""
    options = {**_RECOVERY, "logger": log, "log_level": 3, "error_cb": partial(_on_error, kafka)}
    options |= kafka.confluent_options() | own | kafka.options
    if kafka.security_protocol != "PLAINTEXT":
        _skip_exit_handlers()
    if kafka.options:
        # With these, the trial would connect.
        left_out = ("bootstrap.", "security.", "sasl.", "ssl.ca.", "ssl.certificate.", "ssl.key.")
        _try_out(*(o for o in options.items() if isinstance(o[1], str | int | float) and not o[0].startswith(left_out)))
    return options


def consumer_options(kafka: KafkaConfig, own: dict[str, Any]) -> dict[str, Any]:
    options = {
        "group.id": kafka.group,
        "enable.auto.commit": False,
        "enable.auto.offset.store": False,
        "isolation.level": "read_committed",
    }
    return client_options(kafka, options | own)


def result_of(admin: AdminClient, future: Future[T]) -> T:
    """Waits for the answer to a call of `admin`, which tells of a refusal only while it is polled."""
    while not wait([future], 0.1).done:
        admin.poll(0)
    admin.poll(0)
    return future.result()


@cache
def _try_out(*settings: tuple[str, Any]) -> None:
    options = dict(settings) | {"log_level": 0}
    try:
        Consumer(options).close() if "group.id" in options else Producer(options)
    except KafkaException as error:
        raise SetupError(f"kafka.options: {error.args[0].str()}") from None


@cache
def _skip_exit_handlers() -> None:
    """Has the process end, with its status, as soon as Python has shut down.

    After that, the OpenSSL inside librdkafka would free itself, and crash any client that is still in a handshake.
    A client that a failure left behind, or that another thread holds, cannot be closed first.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # glibc's; the handler that is added last runs first
        atexit.register(libc.on_exit, libc._exit, None)
        atexit.register(libc.fflush, None)


def _on_error(kafka: KafkaConfig, error: KafkaError) -> None:
    # A listener without SASL says this, but so does any broker if a login is renewed twice within a second.
    if "current SASL state" not in error.str() and (refusal := refusal_in(error.str(), kafka)):
        raise SetupError(refusal)
    if error.code() == KafkaError._ALL_BROKERS_DOWN:
        log.warning("Kafka is out of reach; requests wait. If it is up, `inferstream doctor` looks for the cause")
