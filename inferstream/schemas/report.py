"""What a worker process says of itself. Probes, gauges and the status page are made from it. It holds no payloads."""

from msgspec import Struct
from msgspec.structs import replace


class Tally(Struct):
    """The work that was done for one model in some span of time."""

    answered: int = 0
    failed: int = 0
    batches: int = 0
    batched: int = 0
    """The requests in those batches."""
    timed: int = 0
    delay: float = 0
    """The sum, over the `timed` requests, of the seconds from request to reply."""
    stages: dict[str, float] = {}
    """Seconds by stage."""


class Incident(Struct):
    """A run of error events of one kind."""

    at: float
    model: str
    code: str
    count: int
    source: str
    """Where the last of the requests came from."""

    def after(self, earlier: "Incident | None") -> "Incident":
        """Joins it with an earlier one of its kind, unless a minute has passed between them."""
        return replace(self, count=self.count + earlier.count) if earlier and self.at - earlier.at < 60 else self


class ModelState(Struct):
    task: str
    problem: str | None
    """Why no server can run it."""
    waiting: int
    running: int
    """Batches under way."""
    oldest: float
    """The age in seconds of the oldest request that was read for it and is unanswered."""


class Lag(Struct):
    """How far the answers to one partition are behind its end."""

    topic: str
    partition: int
    records: int
    seconds: float
    """The age of its oldest unanswered request."""


class Report(Struct):
    process: int
    kafka_problem: str | None
    triton_problems: dict[str, str | None]
    """By server."""
    unready: list[str]
    """Why it cannot answer requests now."""
    stuck: str | None
    """Why it needs a restart."""
    models: dict[str, ModelState]
    partitions: list[Lag]
    memory: dict[str, tuple[int, int]]
    """The bytes in use, and those allowed, in each part of the budget."""
    incidents: list[Incident]
    history: dict[int, dict[str, Tally]]
    """By Unix second, then by model. Work for no model in particular is under ""."""
