"""The worker's formats, as a replay reads and answers with them."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec.structs import replace

from inferstream.errors import SetupError
from inferstream.formats.base import Format, Reply
from inferstream.formats.dead_letter import marks_topic
from inferstream.formats.native import NativeFormat
from inferstream.replay.order import Order, Target
from inferstream.schemas.config import Config
from inferstream.schemas.job import Job, Record
from inferstream.schemas.messages import Failure
from inferstream.schemas.names import unknown
from inferstream.schemas.signature import Signature
from inferstream.streams.routes import routes_of

_SOURCE = "source:"


class Replayed(Format):
    """Another format, without its deadlines, reply topics and dead letters."""

    def __init__(self, live: Format, to: str | None, only: Collection[str], target: Target | None) -> None:
        super().__init__(live.config)
        self.live, self._to, self._only, self._lane = live, to or "", only, target and target.lane
        self.name = f"{live.name}>{self._lane or ''}".replace("/", ">")
        self.topics, self.dead_letters = {to} if to else set(), ""
        self.jobs_made = 0
        live.heeds_deadlines = False
        self._forgiven = {"reply_topic_refused", "unknown_model"} if target else {"reply_topic_refused"}

    @property
    def models(self) -> set[str]:
        return {self._lane} if self._lane else {m for m in self.live.models if not self._only or m in self._only}

    def check(self, signatures: Mapping[str, Signature]) -> None:
        self.live.check(dict.fromkeys(self.live.models, signatures[self._lane]) if self._lane else signatures)

    def read(self, records: list[Record]) -> list[Job]:
        jobs, lane = self.live.read(records), self._lane
        if self._only:
            jobs = [job for job in jobs if (job.model or job.request.model) in self._only]
        for job in jobs:
            request = job.request
            request.deadline_ms = request.reply_to = None
            if lane:
                job.model, request.version = lane, None
            if job.outcome is not None and type(job.outcome) is Failure and job.outcome.code in self._forgiven:
                job.outcome = None
        self.jobs_made += len(jobs)
        return jobs

    def result(self, job: Job) -> Reply | None:
        reply = self.live.result(job)
        return reply and (self._to, reply[1], reply[2], -1, reply[4])

    def error(self, job: Job) -> Iterator[Reply]:
        return ((self._to, value, key, -1, headers) for _, value, key, _, headers in self.live.error(job))


def formats_of(config: Config, order: Order, targets: Sequence[Target]) -> dict[str, list[Replayed]]:
    """The formats of each topic that `order` selects: one for each target, if there are any."""
    _check(config, order, targets)
    # A comparison is about the two models' own traffic, unless it is told whose.
    is_open = len(targets) == 2 and not (order.only or order.source)
    only = frozenset([target.table for target in targets] if is_open else order.only)
    formats: dict[str, list[Replayed]] = {}
    each: Sequence[Target | None] = targets or (None,)
    for target in each:
        for topic, live in _selected(config, order, target):
            source = config.sources.get(live.name.removeprefix(_SOURCE)) if live.name.startswith(_SOURCE) else None
            if not (source and only) or source.model in only:
                formats.setdefault(topic, []).append(Replayed(live, order.to, () if source else only, target))
    if not formats:
        raise SetupError(f"nothing that is selected has requests for {' or '.join(sorted(only))}; see --only")
    return formats


def _selected(config: Config, order: Order, target: Target | None) -> Iterator[tuple[str, Format]]:
    # A source makes its inputs to suit its model, so it must know of the change.
    changes = {"max_age": None} | ({"model": target.table, "version": None} if target else {})
    routes = routes_of(replace(config, sources={name: replace(s, **changes) for name, s in config.sources.items()}))
    named = {_SOURCE + name for name in order.source}
    archives = [topic for topic in order.topic if topic not in routes]
    for topic, route in routes.items():
        for format in route.formats:
            if format.name in named:  # An archive stands in for the source's own topic.
                yield from ((archive, format) for archive in archives)
            if topic in order.topic or (format.name in named and not archives) or not (order.topic or order.source):
                yield topic, format
    if not named:
        yield from ((archive, NativeFormat(config)) for archive in archives)


def _check(config: Config, order: Order, targets: Sequence[Target]) -> None:
    if strangers := [name for name in order.source if name not in config.sources]:
        raise SetupError(unknown("source", strangers[0], config.sources))
    # With another model to run them on, the requests may be for one that has been retired.
    if not targets and (strangers := [name for name in order.only if name not in config.models]):
        raise SetupError(unknown("model", strangers[0], config.models))
    replies = {topic for route in routes_of(config).values() for format in route.formats for topic in format.topics}
    if order.to in {*config.reserved_topics, *map(marks_topic, config.reserved_topics), *replies, *order.topic}:
        raise SetupError(f"{order.to} is a live topic, which a replay never writes; give --to a topic of its own")
