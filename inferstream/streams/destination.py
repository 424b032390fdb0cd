"""Where a worker's answers go: to Kafka or in a replay to a file or a comparison."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from confluent_kafka import TopicPartition

from inferstream.schemas.batch import Outcome, Outcomes
from inferstream.schemas.messages import Failure
from inferstream.streams.delivery import Offsets


class Destination(ABC):
    """The writer's thread alone calls it. Any method may block, or raise `Rewind`."""

    commit_seconds = 1.0

    @abstractmethod
    def answer(self, outcomes: Outcomes) -> Sequence[Failure | None]:
        """Writes outcomes, whose memory is then released. Returns their failures, with any that writing caused."""

    def answer_in_part(self, outcome: Outcome, sequence: int) -> None:
        """Takes a piece of a streamed result."""

    def is_too_large(self, outcome: Outcome) -> bool:
        """Whether an output must go to the store first."""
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
