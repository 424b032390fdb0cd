"""The worker's formats, as a replay reads and answers with them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import cast

from msgspec.structs import replace

from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.formats.base import Format, Reading, Replies, Reply
from inferstream.formats.dead_letter import marks_topic
from inferstream.formats.native import NativeFormat
from inferstream.formats.records import Records
from inferstream.schemas.batch import Outcomes, Row
from inferstream.schemas.columns import where
from inferstream.schemas.messages import Failure
from inferstream.schemas.names import unknown
from inferstream.schemas.signature import Signature
from inferstream.streams.ordering import format_of
from inferstream.streams.routes import routes_of
from inferstream.tools.replay.order import Order, Target

_SOURCE = "source:"


class Replayed(Format):
    """Another format, without its deadlines, reply topics and dead letters."""

    def __init__(self, live: Format, to: str | None, only: Collection[str], target: Target | None) -> None:
        super().__init__(live.config)
        self.live, self._to, self._only, self._lane = live, to or "", only, target and target.lane
        self.name = f"{live.name}>{self._lane or ''}".replace("/", ">")
        self.topics, self.dead_letters = {to} if to else set(), ""
        self.requests_read, self.can_refer = 0, live.can_refer
        live.heeds_deadlines = False
        self._forgiven = {"reply_topic_refused", "unknown_model"} if target else {"reply_topic_refused"}

    @property
    def models(self) -> set[str]:
        return {self._lane} if self._lane else {m for m in self.live.models if not self._only or m in self._only}

    def check(self, signatures: Mapping[str, Signature]) -> None:
        self.live.check(dict.fromkeys(self.live.models, signatures[self._lane]) if self._lane else signatures)

    def read(self, records: Records) -> Reading:
        reading = self.live.read(records)
        if self._only:
            pairs = zip(reading.requests.models, reading.requests.names, strict=True)
            reading = reading.take(where((model or name) in self._only for model, name in pairs))
        requests, settled = reading
        unset = (None,) * len(requests)
        requests = replace(requests, deadlines_ms=unset, reply_topics=unset)
        if self._lane:
            requests = replace(requests, models=(self._lane,) * len(requests), versions=unset)
        self.requests_read += len(requests)
        return Reading(requests, {row: f for row, f in settled.items() if not (f and f.code in self._forgiven)})

    def write(self, outcomes: Outcomes) -> Replies:
        count = len(outcomes)
        return self.live.write(outcomes)._replace(topics=(self._to,) * count, partitions=(-1,) * count)

    def error(self, request: Row, failure: Failure) -> Iterator[Reply]:
        return (reply._replace(topic=self._to, partition=-1) for reply in self.live.error(request, failure))

    def censor(self, failure: Failure) -> Failure:
        return self.live.censor(failure)


def live_format(request: Row) -> Format:
    """The format in which the worker itself would have read a replayed request."""
    return cast(Replayed, format_of(request)).live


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
