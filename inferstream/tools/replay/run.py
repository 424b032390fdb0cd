"""The worker, bounded to a plan."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from confluent_kafka import KafkaException, Message
from msgspec.structs import replace

from inferstream.config.kafka import KafkaConfig
from inferstream.config.sources import FormatsConfig
from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.pipeline import Pipeline
from inferstream.schemas.units import Duration
from inferstream.streams.destination import Destination
from inferstream.streams.fetcher import MOST_RECORDS, Fetcher
from inferstream.streams.log_reader import Log
from inferstream.streams.partition import Route
from inferstream.streams.worker import Worker
from inferstream.tools.replay.order import Target
from inferstream.tools.replay.plan import Offsets, Plan
from inferstream.tools.replay.routes import Replayed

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
        topics=replace(live.topics, create=True, compacted=[]),
        models={name: replace(model, topic=None) for name, model in models.items()},
    )


def check_models(config: Config, *, are_named: bool) -> None:
    """Raises `SetupError` where a worker would wait: for a model that was asked for by name, or if none is up."""
    pipeline = Pipeline(config, lambda error: None)
    try:
        pipeline.start()
        problems = [model.problem for model in pipeline.models.values()]
        if any(problems) and (are_named or all(problems)):
            raise SetupError(f"cannot run the replay on Triton at {next(filter(None, problems))}")
    finally:
        pipeline.close()


class Replay(Worker):
    def __init__(
        self,
        config: Config,
        formats: Formats,
        plan: Plan,
        *,
        group: str,
        destination: Destination | None,
        rate: float | None,
    ) -> None:
        """`config` is from `config_for`. Without a `destination`, replies go to the formats' topic."""
        routes = {}
        for topic in {topic for (topic, _), offsets in plan.ranges.items() if offsets}:
            ranges = {number: offsets for (name, number), offsets in plan.ranges.items() if name == topic}
            routes[topic] = _route(formats[topic], ranges)
        every = [format for group in formats.values() for format in group]
        make_fetcher = partial(_PacedFetcher, rate=rate, formats=every) if rate else Fetcher
        config = replace(config, kafka=replace(config.kafka, group=group))
        super().__init__(config, routes, make_fetcher=make_fetcher, destination=destination)
        self._plan = plan

    def follow(self, kafka: Log) -> Iterator[int]:
        """Yields, often, how many offsets all processes have done. It ends with the plan, or when this worker does."""
        others: Offsets = {}
        ask_at = 0.0
        while not self.ended.done():
            if time.monotonic() > ask_at:
                with suppress(KafkaException):  # The worker reports an outage, and waits it out.
                    others = self._plan.progress(kafka, self.config.kafka.group)
                ask_at = time.monotonic() + _ASK_SECONDS
            own = self.writer.group.confirmed if self.writer else {}
            left = self._plan.left(others | {key: max(offset, others.get(key, 0)) for key, offset in own.items()})
            yield self._plan.size - sum(map(len, left.values()))
            if not left:
                return
            time.sleep(_LOOK_SECONDS)


def _route(formats: list[Replayed], ranges: dict[int, range]) -> Route:
    ends = {number: offsets.stop for number, offsets in ranges.items()}
    models = {format.name: format.live.default_model for format in formats}
    return Route(list(formats), models, lambda number, _: ranges.get(number, range(0)).start, end=ends)


class _PacedFetcher(Fetcher):
    """Counts requests rather than records, so that those which a filter skips cost no time."""

    def __init__(self, kafka: KafkaConfig, prefetch_bytes: int, rate: float, formats: list[Replayed]) -> None:
        super().__init__(kafka, prefetch_bytes, min(int(rate * _SLICE_SECONDS), MOST_RECORDS))
        self._rate, self._formats = rate, formats
        self._counted, self._due_at = 0, 0.0

    def read(self, timeout: float) -> list[Message]:
        made, now = sum(format.requests_read for format in self._formats), time.monotonic()
        # Time that went unused is not saved up for a burst.
        self._due_at = max(self._due_at, now - _SLICE_SECONDS) + (made - self._counted) / self._rate
        self._counted = made
        time.sleep(min(max(0, self._due_at - now), timeout))
        if self._due_at - now > timeout:
            return []
        return super().read(timeout)
