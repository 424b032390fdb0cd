"""Where a partition is first read, when the group has no offset for it."""

import time
from functools import cached_property

from confluent_kafka import OFFSET_BEGINNING

from inferstream.config.kafka import KafkaConfig
from inferstream.schemas.topic import Start, read_start
from inferstream.streams.admin import EARLIEST, LATEST, Admin
from inferstream.streams.partition import PartitionKey

_REQUEST_SECONDS = 3


class Starts:
    def __init__(self, kafka: KafkaConfig) -> None:
        self._kafka, self._began = kafka, time.time()

    def offset(self, topic: str, start: Start, partition: int, is_added: bool) -> int:
        """`is_added` since the group began. Raises `KafkaException` if the broker does not say."""
        moment, key = read_start(start, self._began), (topic, partition)
        is_from_now = moment == "latest" or moment != read_start(start, self._began + 1)
        if moment == "earliest" or (is_from_now and is_added):
            return int(OFFSET_BEGINNING)
        # The client would not look for a partition that is new to it.
        self._admin.client.list_topics(topic, timeout=_REQUEST_SECONDS)
        # The end is asked for first, so that a record which arrives between the questions lies after it.
        end = self._ask(key, LATEST)
        first_since = self._ask(key, moment if isinstance(moment, int) else round(self._began * 1000))
        # One that was empty when the worker began holds only what is new.
        if moment == "latest" and first_since != self._ask(key, EARLIEST):
            return end
        return end if first_since < 0 else first_since

    def _ask(self, key: PartitionKey, at: int) -> int:
        return int(self._admin.look_up([key], at, _REQUEST_SECONDS)[key].offset)

    @cached_property
    def _admin(self) -> Admin:
        return Admin(self._kafka)
