"""What all of our confluent-kafka clients have in common.

A broker that says no to our credentials, or whose certificate we cannot trust, makes the client's next `poll` or
`flush` raise `SetupError`. A connection that merely breaks, in whatever state, is an outage, and is tried again.
So, for a while, is a login that has been accepted before: brokers refuse those for passing reasons too.
"""

import logging
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from functools import cache
from typing import Any, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient

from inferstream.config.connection_errors import is_about_login, refusal_in
from inferstream.config.kafka import KafkaConfig
from inferstream.errors import SetupError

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
_REFUSAL_SECONDS, _REFUSAL_GAP_SECONDS = 55, 35
"""A good login is given up once it is refused for so long, with no such gap. librdkafka reports that every 30 s."""
_accepted: set[Hashable] = set()


def _is_news(record: logging.LogRecord) -> bool:
    """Each client logs each failed connection as an error. `_Errors` says what matters of that."""
    if isinstance(record.args, tuple) and record.args[:1] == ("FAIL",):
        record.levelno, record.levelname = logging.DEBUG, "DEBUG"
    return log.isEnabledFor(record.levelno)


log.addFilter(_is_news)


def client_options(kafka: KafkaConfig, own: dict[str, Any]) -> dict[str, Any]:
    """The user's raw options have the last word. Raises `SetupError` if librdkafka would not take them."""
    options = {**_RECOVERY, "logger": log, "log_level": 3, "error_cb": _Errors(kafka)}
    options |= kafka.confluent_options() | own | kafka.options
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


def in_background(call: Callable[[], T]) -> Future[T]:
    """Makes a call that may never return on a thread of its own, which does not keep the process alive."""
    answer: Future[T] = Future()

    def run() -> None:
        try:
            answer.set_result(call())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return answer


def note_accepted(kafka: KafkaConfig) -> None:
    """Records that a broker has answered a client with these settings."""
    _accepted.add(_login_of(kafka))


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


class _Errors:
    """One client's error callback."""

    def __init__(self, kafka: KafkaConfig) -> None:
        self._kafka = kafka
        self._refused: dict[str, tuple[float, float]] = {}
        """For each broker, when its present run of refusals began and when the last one came."""

    def __call__(self, error: KafkaError) -> None:
        text = error.str()
        # A listener without SASL says this, but so does any broker if a login is renewed twice within a second.
        if "current SASL state" not in text and (refusal := refusal_in(text, self._kafka)):
            if not (is_about_login(text) and self._may_pass(text)):
                raise SetupError(refusal)
            log.warning("%s. It was accepted before, so it is tried again", refusal)
        if error.code() == KafkaError._ALL_BROKERS_DOWN:
            log.warning("Kafka is out of reach; requests wait. If it is up, `inferstream doctor` looks for the cause")

    def _may_pass(self, text: str) -> bool:
        if "re-authentication" in text:  # The broker closes the connection, and the next has a login of its own.
            return True
        now, broker = time.monotonic(), text.partition(": ")[0]
        first, last = self._refused.get(broker, (now, now))
        first = first if now - last < _REFUSAL_GAP_SECONDS else now
        self._refused[broker] = first, now
        return _login_of(self._kafka) in _accepted and now - first < _REFUSAL_SECONDS


def _login_of(kafka: KafkaConfig) -> Hashable:
    return tuple(kafka.servers), kafka.sasl
