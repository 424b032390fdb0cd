"""Where a partition is first read, when the group has no offset for it."""

import time
from functools import cached_property
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, IsolationLevel, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec

from inferstream.schemas.kafka_config import KafkaConfig
from inferstream.schemas.topic import Start, read_start
from inferstream.streams.clients import client_options

_SPECS: Any = OffsetSpec  # Its methods have no types.


class Starts:
    def __init__(self, kafka: KafkaConfig) -> None:
        self._kafka, self._began = kafka, time.time()

    def offset(self, topic: str, start: Start, partition: int) -> int:
        """Raises `KafkaException` if the broker does not say."""
        moment, place = read_start(start, self._began), TopicPartition(topic, partition)
        if moment == "earliest":
            return int(OFFSET_BEGINNING)
        self._admin.list_topics(topic, timeout=3)  # The client would not look for a partition that is new to it.
        # The end is asked for first, so that a record which arrives between the questions lies after it.
        end = self._ask(place, _SPECS.latest())
        since = round(self._began * 1000) if moment == "latest" else moment
        first_since = self._ask(place, _SPECS.for_timestamp(since))
        # A partition that was added while the worker ran is noticed late, and all that it holds is new.
        if moment == "latest" and first_since != self._ask(place, _SPECS.earliest()):
            return end
        return end if first_since < 0 else first_since

    def _ask(self, place: TopicPartition, spec: OffsetSpec) -> int:
        asked = self._admin.list_offsets(
            {place: spec}, isolation_level=IsolationLevel.READ_COMMITTED, request_timeout=3
        )
        return int(asked[place].result().offset)

    @cached_property
    def _admin(self) -> AdminClient:
        return AdminClient(client_options(self._kafka, {}))
