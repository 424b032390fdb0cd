"""Where a worker's answers go: to Kafka, through the `Outbox`, or in a replay to a file or a comparison."""

from abc import ABC, abstractmethod
from typing import Any

from confluent_kafka import TopicPartition

from inferstream.schemas.job import Job
from inferstream.streams.delivery import Offsets


class Output(ABC):
    """The writer's thread alone calls it. Any method may block, or raise `Rewind`."""

    commit_seconds = 1.0

    @abstractmethod
    def answer(self, jobs: list[Job]) -> None:
        """Takes finished jobs. Their memory is released when it returns."""

    def answer_in_part(self, job: Job, sequence: int, output: Any) -> None:
        """Takes a piece of a streamed result."""

    def is_too_large(self, job: Job) -> bool:
        """Whether the output of `job` must go to the store first."""
        return False

    def hurry(self) -> None:
        """Says that no more answers are ready for now."""

    def flush(self) -> None:
        """Makes the answers so far last."""

    def commit(self, offsets: list[TopicPartition], group: Offsets, *, wait: bool) -> None:
        """Follows `flush`."""
        if offsets:
            group.commit(offsets, wait=wait)

    def reset(self) -> None:
        """Follows a `Rewind`."""

    def close(self) -> None:
        """Follows the last commit."""
