"""An admin client that outlasts outages."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar

from confluent_kafka import OFFSET_INVALID, IsolationLevel, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec

from inferstream.config.connection_errors import is_silence, knock
from inferstream.config.kafka import KafkaConfig
from inferstream.streams.clients import client_options, result_of
from inferstream.streams.partition import PartitionKey

T = TypeVar("T")

EARLIEST, LATEST = -2, -1
"""In place of a time, as in Kafka's protocol."""
_LOST = ("_TIMED_OUT", "FENCED_LEADER_EPOCH", "UNKNOWN_LEADER_EPOCH", "NOT_LEADER_FOR_PARTITION")
"""After these a client may wait for ever on a connection that it has given up, or keep asking an old leader."""


class Admin:
    def __init__(self, kafka: KafkaConfig) -> None:
        self._kafka = kafka
        self.client = self._connect()

    def is_in_reach(self, topic: str, seconds: float) -> bool:
        try:
            self.result(knock(self.client, topic, seconds))
        except KafkaException as exception:
            return not is_silence(exception)
        return True

    def look_up(
        self, keys: Iterable[PartitionKey], at: int, seconds: float, *, partly: bool = False
    ) -> dict[PartitionKey, Any]:
        """The `offset` and `timestamp` of the first record from the time `at` on; they are -1 if none is.

        `LATEST` stops at open transactions. A partition without an answer raises or, with `partly`, is left out.
        """
        spec: Any = {EARLIEST: OffsetSpec.earliest(), LATEST: OffsetSpec.latest()}.get(at)
        wanted = {TopicPartition(*key): spec or OffsetSpec.for_timestamp(at) for key in keys}
        if not wanted:
            return {}
        found, client = {}, self.client
        answers = client.list_offsets(wanted, isolation_level=IsolationLevel.READ_COMMITTED, request_timeout=seconds)
        for asked, future in answers.items():
            with suppress(KafkaException) if partly else nullcontext(), self._renewing(client):
                answer = result_of(client, future)
                if answer.offset == OFFSET_INVALID:  # How librdkafka says that time ran out, once it knows the leader.
                    raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
                found[asked.topic, asked.partition] = answer
        return found

    def result(self, future: Future[T]) -> T:
        """Waits for the answer to a call of `client`."""
        with self._renewing(self.client):
            return result_of(self.client, future)

    @contextmanager
    def _renewing(self, client: AdminClient) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            if error.args[0].name() in _LOST and client is self.client:
                self.client = self._connect()
            raise

    def _connect(self) -> AdminClient:
        return AdminClient(client_options(self._kafka, {"allow.auto.create.topics": False}))
