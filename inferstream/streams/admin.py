"""An admin client that outlasts outages."""

from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec

from inferstream.schemas.kafka_config import KafkaConfig
from inferstream.streams.clients import client_options, result_of
from inferstream.streams.partition import PartitionKey

T = TypeVar("T")

EARLIEST, LATEST = -2, -1
"""In place of a time, as in Kafka's protocol."""


class Admin:
    def __init__(self, kafka: KafkaConfig) -> None:
        self._kafka = kafka
        self.client = AdminClient(client_options(kafka, {}))

    def ask_offsets(self, keys: Iterable[PartitionKey], at: int, seconds: float) -> dict[PartitionKey, Future[Any]]:
        """Asks for the `offset` and `timestamp` of the first record from the time `at` on; they are -1 if none is.

        `LATEST` stops at open transactions.
        """
        spec: Any = {EARLIEST: OffsetSpec.earliest(), LATEST: OffsetSpec.latest()}.get(at)
        wanted = {TopicPartition(*key): spec or OffsetSpec.for_timestamp(at) for key in keys}
        if not wanted:
            return {}
        answers = self.client.list_offsets(
            wanted, isolation_level=IsolationLevel.READ_COMMITTED, request_timeout=seconds
        )
        return {(asked.topic, asked.partition): answer for asked, answer in answers.items()}

    def result(self, future: Future[T]) -> T:
        """Waits for the answer to a call of `client`."""
        try:
            return result_of(self.client, future)
        except KafkaException as error:
            if error.args[0].code() == KafkaError._TIMED_OUT:
                # Once all brokers have been down, librdkafka may wait for ever on a connection that it has given up.
                self.client = AdminClient(client_options(self._kafka, {}))
            raise
