"""The worker, bounded to a plan."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from confluent_kafka import KafkaException, Message
from msgspec.structs import replace

from inferstream.errors import SetupError
from inferstream.pipeline import Pipeline
from inferstream.replay.order import Target
from inferstream.replay.outputs import COMMIT_SECONDS, Output
from inferstream.replay.plan import Offsets, Plan
from inferstream.replay.routes import Replayed
from inferstream.schemas.config import Config
from inferstream.schemas.kafka_config import KafkaConfig
from inferstream.schemas.source_config import FormatsConfig
from inferstream.schemas.units import Duration
from inferstream.streams.delivery import AtLeastOnce
from inferstream.streams.fetcher import Fetcher
from inferstream.streams.log import Log
from inferstream.streams.outbox import Outbox
from inferstream.streams.partition import Route
from inferstream.streams.topics import Topics
from inferstream.streams.worker import Worker

Formats = dict[str, list[Replayed]]

_LOOK_SECONDS = 0.02
_ASK_SECONDS = 0.5
_SLICE_SECONDS = 0.02
"""At a set rate, as many records are read at once as are due in this time."""


def config_for(live: Config, formats: Formats, targets: Sequence[Target]) -> Config:
    """The live configuration, with only the models that the replay runs."""
    used = {model for group in formats.values() for format in group for model in format.models}
    models = {t.lane: t.model for t in targets} or {name: m for name, m in live.models.items() if name in used}
    return replace(
        live,
        sources={},
        formats=FormatsConfig(),
        # A replay that was killed is soon started again, and would wait this long for its own partitions.
        kafka=replace(live.kafka, session_timeout=Duration(min(10, live.kafka.session_timeout))),
        topics=replace(live.topics, create=True),
        models={name: replace(model, topic=None) for name, model in models.items()},
    )


def check_models(config: Config, *, are_named: bool) -> None:
    """Raises `SetupError` where a worker would wait: for a model that was asked for by name, or if none is up."""
    pipeline = Pipeline(config, lambda error: None)
    try:
        pipeline.start()
        problems = [lane.problem for lane in pipeline.lanes.values()]
        if any(problems) and (are_named or all(problems)):
            raise SetupError(f"cannot run the replay on Triton at {next(filter(None, problems))}")
    finally:
        pipeline.close()


def positions(kafka: Log, group: str) -> Offsets:
    return {key: found.offset for key, found in kafka.committed(group).items()}


class Replay(Worker):
    def __init__(
        self, config: Config, formats: Formats, plan: Plan, *, group: str, output: Output | None, rate: float | None
    ) -> None:
        """`config` is from `config_for`. Without an `output`, replies go to the formats' topic."""
        routes = {}
        for topic in {topic for (topic, _), offsets in plan.ranges.items() if offsets}:
            ranges = {number: offsets for (name, number), offsets in plan.ranges.items() if name == topic}
            routes[topic] = _route(formats[topic], ranges)
        super().__init__(replace(config, kafka=replace(config.kafka, group=group)), routes)
        self._plan, self._output, self._rate = plan, output, rate
        self._formats = [format for group in formats.values() for format in group]

    def follow(self, kafka: Log) -> Iterator[int]:
        """Yields, often, how many offsets all processes have done. It ends with the plan, or when this worker does."""
        others: Offsets = {}
        ask_at = 0.0
        while not self.ended.done():
            if time.monotonic() > ask_at:
                with suppress(KafkaException):  # The worker reports an outage, and waits it out.
                    others = positions(kafka, self.config.kafka.group)
                ask_at = time.monotonic() + _ASK_SECONDS
            own = dict(self.writer.committed) if self.writer else {}
            left = self._plan.left(others | {key: checkpoint.offset for key, checkpoint in own.items()})
            yield self._plan.size - sum(map(len, left.values()))
            if not left:
                return
            time.sleep(_LOOK_SECONDS)

    def _neighbours(self) -> dict[str, set[str]]:
        """No caller waits, so a model that is down is waited for, whichever others it holds up."""
        return {}

    def _open_input(self) -> Fetcher:
        if self._rate is None:
            return super()._open_input()
        return _PacedFetcher(
            self.config.kafka,
            self.pipeline.budget.prefetch,
            self._rate,
            lambda: sum(f.jobs_made for f in self._formats),
        )

    def _open_output(self, topics: Topics, written: set[str]) -> tuple[AtLeastOnce, Outbox]:
        if self._output:
            both: Any = self._output
            return both, both
        delivery, outbox = super()._open_output(topics, written)
        delivery.commit_seconds = min(delivery.commit_seconds, COMMIT_SECONDS)
        return delivery, outbox


def _route(formats: list[Replayed], ranges: dict[int, range]) -> Route:
    ends = {number: offsets.stop for number, offsets in ranges.items()}
    return Route(list(formats), lambda number: ranges.get(number, range(0)).start, ends)


class _PacedFetcher(Fetcher):
    """Counts jobs rather than records, so that those which a filter skips cost no time."""

    def __init__(self, kafka: KafkaConfig, prefetch_bytes: int, rate: float, jobs_made: Callable[[], int]) -> None:
        super().__init__(kafka, prefetch_bytes)
        self._rate, self._jobs_made = rate, jobs_made
        self._counted, self._due_at = 0, 0.0

    def read(self, timeout: float) -> list[Message]:
        made, now = self._jobs_made(), time.monotonic()
        # Time that went unused is not saved up for a burst.
        self._due_at = max(self._due_at, now - _SLICE_SECONDS) + (made - self._counted) / self._rate
        self._counted = made
        time.sleep(min(max(0, self._due_at - now), timeout))
        if self._due_at - now > timeout:
            return []
        self._count = min(self._count, int(self._rate * _SLICE_SECONDS))
        return super().read(timeout)
