"""A request on its way through the worker."""

from enum import Enum
from math import inf
from typing import Any, Protocol

from msgspec import Struct

from inferstream.schemas.columns import group
from inferstream.schemas.messages import Request

Headers = list[tuple[str, bytes | None]]

JOB_OVERHEAD = 800
"""The bytes that a job and the objects it holds take, beside those of its record."""
HEADER_OVERHEAD = 300


class Record(Protocol):
    """A record of the log, as confluent-kafka gives it. For its headers, see `formats.headers`."""

    def topic(self) -> Any: ...
    def partition(self) -> Any: ...
    def offset(self) -> Any: ...
    def timestamp(self) -> tuple[int, int]: ...
    def key(self) -> bytes | None: ...
    def value(self) -> bytes | None: ...


class Sink(Protocol):
    """Where the pipeline leaves what it has done. Both methods are called from its threads and must not block."""

    def finished(self, jobs: "list[Job]") -> None:
        """Takes jobs that have an outcome, in any order. It must pass each to `Pipeline.release` when done with it."""

    def partial(self, job: "Job", sequence: int, output: Any) -> None:
        """Takes a piece of a streamed result."""


class History(Struct, gc=False):
    """What is known of a request that has been in a failed call; see `pipeline.faults`. Times are monotonic."""

    fault: Enum | None = None
    """How it last failed alone."""
    tries: int = 0
    """How often it has failed alone in that way, with the model at work in between."""
    failing_since: float = inf
    failed_at: float = -inf
    crashes: int = 0
    """How often a working model went down while it was under way."""
    crashed_since: float = inf
    refusals: int = 0
    """How often a full queue turned it away."""


class Job(Struct, gc=False, eq=False):
    """The only object made for each request. The garbage collector does not see it, so it may stay in no cycle."""

    # Set by whoever made the job.
    request: Request
    is_json: bool
    """The encoding of the request's undecoded fields, and of its reply: JSON or MessagePack."""
    size: int
    """The bytes of memory that it holds while it waits."""
    model: str
    """The configured model that serves it, or "" if it failed before one was known."""
    record: Any = None
    """The `Record` that it was read from, if any."""
    key: bytes | None = None
    headers: Headers | None = None
    """The headers of its reply."""
    partition: int = -1
    """The partition of its reply, or -1 to choose by key."""

    # Set by the pipeline.
    outcome: Any = None
    """The output, or a `Failure`."""
    version: str = ""
    """The model version that answered."""
    outcome_size: int = 0
    content: dict[str, bytes | None] | None = None
    """What it refers to by hash or URL; None stands for content that is yet to be fetched."""
    is_spilled: bool = False
    """Whether its output has been sent to the store, or must never be, since its format could not refer to it."""
    history: History | None = None
    sink: Any = None

    # Set by the ledger.
    track: Any = None
    is_held: bool = False
    """Whether it is finished and waits in the ledger for an earlier request."""

    @property
    def lacks_content(self) -> bool:
        return self.content is not None and None in self.content.values()


def by_model(jobs: list[Job]) -> dict[str, list[Job]]:
    return group(jobs, [job.model for job in jobs])


def size_of(jobs: list[Job]) -> int:
    return sum([job.size for job in jobs])


def outcome_size_of(jobs: list[Job]) -> int:
    return sum([job.outcome_size for job in jobs])
