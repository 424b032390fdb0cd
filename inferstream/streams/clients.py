"""What all of the worker's confluent-kafka clients have in common."""

import logging
from typing import Any

from confluent_kafka import KafkaError

from inferstream.schemas.kafka_config import KafkaConfig

log = logging.getLogger("inferstream.kafka")

# librdkafka's own waits run to a minute. These notice a dead connection, and a broker that is back, within seconds.
_RECOVERY = {
    "reconnect.backoff.max.ms": 1000,
    "socket.timeout.ms": 10_000,
    "socket.connection.setup.timeout.ms": 5000,
    "socket.keepalive.enable": True,
}


def client_options(kafka: KafkaConfig, own: dict[str, Any]) -> dict[str, Any]:
    return {**_RECOVERY, "logger": log, "log_level": 3, "error_cb": _on_error, **kafka.confluent_options(), **own}


def consumer_options(kafka: KafkaConfig, own: dict[str, Any]) -> dict[str, Any]:
    options = {
        "group.id": kafka.group,
        "enable.auto.commit": False,
        "enable.auto.offset.store": False,
        "isolation.level": "read_committed",
    }
    return client_options(kafka, options | own)


def _on_error(error: KafkaError) -> None:
    if error.code() == KafkaError._ALL_BROKERS_DOWN:
        log.warning("Kafka is out of reach; requests wait")
