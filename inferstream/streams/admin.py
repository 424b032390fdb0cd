"""An admin client that outlasts outages."""

from concurrent.futures import Future
from typing import TypeVar

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient

from inferstream.schemas.kafka_config import KafkaConfig
from inferstream.streams.clients import client_options, result_of

T = TypeVar("T")


class Admin:
    def __init__(self, kafka: KafkaConfig) -> None:
        self._kafka = kafka
        self.client = AdminClient(client_options(kafka, {}))

    def result(self, future: Future[T]) -> T:
        """Waits for the answer to a call of `client`."""
        try:
            return result_of(self.client, future)
        except KafkaException as error:
            if error.args[0].code() == KafkaError._TIMED_OUT:
                # Once all brokers have been down, librdkafka may wait for ever on a connection that it has given up.
                self.client = AdminClient(client_options(self._kafka, {}))
            raise
