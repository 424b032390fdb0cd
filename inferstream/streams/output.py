"""Where answers go when they do not go to Kafka."""

from abc import ABC, abstractmethod
from typing import Any

from confluent_kafka import TopicPartition

from inferstream.schemas.job import Job
from inferstream.streams.delivery import Offsets


class Output(ABC):
    """Stands in for both the `Outbox` and the delivery of a `Writer`, whose thread alone calls it."""

    commit_seconds = 1.0

    @abstractmethod
    def answer(self, jobs: list[Job]) -> None:
        """Takes finished jobs. Their memory is released when it returns."""

    def commit(self, offsets: list[TopicPartition], group: Offsets, *, wait: bool) -> None:
        """Follows `flush`, which must have made the answers last."""
        if offsets:
            group.commit(offsets, wait=wait)

    def is_too_large(self, job: Job) -> bool:
        return False

    def _nothing(self, *_: Any) -> None:  # noqa: B027
        pass

    answer_in_part = hurry = flush = reset = close = _nothing
