"""Whether Kafka is in reach, and how far this worker's answers are behind each of its partitions' ends."""

import logging
import time
from collections.abc import Collection
from functools import cached_property

from confluent_kafka import OFFSET_BEGINNING

from inferstream.config.kafka import KafkaConfig
from inferstream.schemas.report import Lag
from inferstream.streams.admin import EARLIEST, LATEST, Admin
from inferstream.streams.partition import Partition, PartitionKey

log = logging.getLogger(__name__)

_REQUEST_SECONDS = 3


class LagMeter:
    """It has a client of its own, so that it can tell while the worker's are blocked. One thread calls `refresh`."""

    def __init__(self, kafka: KafkaConfig, any_topic: str) -> None:
        self.problem: str | None = None
        """Why Kafka is out of reach, if it is."""
        self._kafka, self._any_topic = kafka, any_topic
        self._ends: dict[PartitionKey, int] = {}
        self._starts: dict[PartitionKey, int] = {}
        self._caught_up_at: dict[PartitionKey, float] = {}
        self._noticed_at: dict[PartitionKey, float] = {}

    @cached_property
    def _admin(self) -> Admin:
        return Admin(self._kafka)

    def refresh(self, partitions: Collection[Partition]) -> None:
        asked_at = time.time()
        ends = self._offsets([partition.key for partition in partitions], LATEST)
        if not (ends or self._admin.is_in_reach(self._any_topic, _REQUEST_SECONDS)):
            self.problem = f"Kafka at {', '.join(self._kafka.bootstrap_servers)} is out of reach"
            return
        if self.problem:
            log.info("Kafka is in reach again")
        self.problem = None
        self._starts = self._offsets([p.key for p in partitions if p.position == OFFSET_BEGINNING], EARLIEST)
        self._ends |= ends
        self._noticed_at = {p.key: self._noticed_at.get(p.key, asked_at) for p in partitions}
        self._caught_up_at |= {p.key: asked_at for p in partitions if p.key in ends and p.ledger.read >= ends[p.key]}

    def measure(self, partition: Partition) -> Lag:
        key, ledger, now = partition.key, partition.ledger, time.time()
        read, oldest = ledger.read, [record for _, record in ledger.oldest()]
        end = max(self._ends.get(key, 0), read)
        if read < 0:
            read = self._starts.get(key, end)
        first = min([read, *(record.offset() for record in oldest)])
        if first >= end:
            return Lag(*key, 0, 0)
        offset, timestamp = partition.last_seen
        stamps = [record.timestamp()[1] for record in oldest] or ([timestamp] if offset >= read else [])
        if min(stamps, default=0) > 0:
            since = min(stamps) / 1000
        else:
            # The next record has not been fetched. It came after the last that was, and after the log was last empty.
            since = max(timestamp / 1000, self._caught_up_at.get(key, 0))
            since = since if since > 0 else self._noticed_at.get(key, now)
        return Lag(*key, end - first, round(max(0, now - since), 3))

    def _offsets(self, keys: list[PartitionKey], at: int) -> dict[PartitionKey, int]:
        """A partition that has no leader for now is left out."""
        answers = self._admin.look_up(keys, at, _REQUEST_SECONDS, partly=True)
        return {key: answer.offset for key, answer in answers.items()}


def oldest_by_model(partitions: Collection[Partition]) -> dict[str, float]:
    """The age of each model's oldest unanswered request, among those that have been read."""
    stamps = [(record.timestamp()[1], model) for each in partitions for model, record in each.ledger.oldest()]
    return {model: max(0, time.time() - stamp / 1000) for stamp, model in sorted(stamps, reverse=True) if stamp > 0}
