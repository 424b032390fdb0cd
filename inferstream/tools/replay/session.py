"""One process's part in a replay, from its options to its totals."""

import re
import secrets
from collections.abc import Callable
from threading import Event

from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.schemas.report import Tally
from inferstream.schemas.times import parse_span
from inferstream.schemas.topic import TOPIC_NAME
from inferstream.streams.destination import Destination
from inferstream.streams.log_reader import Log
from inferstream.telemetry import metrics
from inferstream.tools.replay import plan as plans
from inferstream.tools.replay.comparison import Comparison, targets_of
from inferstream.tools.replay.order import Order, Target
from inferstream.tools.replay.routes import formats_of
from inferstream.tools.replay.run import Replay, check_models, config_for


class Session:
    """Making one changes nothing on Kafka. Its methods raise `KafkaException`; see `streams.log_reader.explained`."""

    def __init__(
        self, config: Config, order: Order, *, name: str | None, compare: tuple[str, str] | None, is_partial: bool
    ) -> None:
        """A `name` that has been used before continues that replay, whose options may then be left out."""
        if name is not None and not re.fullmatch(r"[A-Za-z0-9_-]{1,100}", name):
            raise SetupError("--name takes up to 100 letters, digits, dashes and underscores")
        for topic in (*order.topic, *([] if order.to is None else [order.to])):
            if not re.fullmatch(TOPIC_NAME, topic):
                raise SetupError(f"{topic!r} is not a topic's name")
        parse_span(order.since, order.until)  # A mistyped time needs no broker to be refused.
        self.name, self._is_named, self._compare = name or secrets.token_hex(4), name is not None, compare
        self._plan_group = f"{config.kafka.group}.replay.{self.name}"
        self._log, self._is_partial = Log(config.kafka), is_partial
        earlier = plans.recall(self._log, self._plan_group) if name else None
        self.is_new = earlier is None
        order = earlier.order if earlier and order == Order() else order
        named = [] if order.model is None else [Target.parse(order.model, config)]
        self._targets = targets_of(config, compare) if compare else named
        self._formats = formats_of(config, order, self._targets)
        self.config = config_for(config, self._formats, self._targets)
        self.plan = earlier or plans.resolve(self._log, order, self._formats, is_partial=is_partial)
        self._require(order)
        self.left = self.plan.left(self.plan.progress(self._log, self._group) if earlier else {})
        if earlier:
            plans.check_rest(self._log, self.left, is_partial=is_partial)
        self.tallies: dict[str, Tally] = {}
        """What this process has done, by model."""

    def open_comparison(self, tolerance: float | None) -> Comparison:
        assert self._compare
        return Comparison(self._compare, self._targets, self.plan, tolerance)

    def begin(self) -> None:
        """Records the plan, once it is clear that it can be carried out."""
        check_models(self.config, are_named=bool(self._targets))
        if self.is_new and not self._compare:
            order = self.plan.order
            self.plan = plans.record(self._log, self._plan_group, self.plan, is_contested=self._is_named)
            self._require(order)

    def run(
        self, destination: Destination | None, rate: float | None, stop: Event, on_progress: Callable[[int], None]
    ) -> bool:
        """Says whether the whole plan is done. `on_progress` is told how many of its offsets are."""
        replay = Replay(self.config, self._formats, self.plan, group=self._group, destination=destination, rate=rate)
        if isinstance(destination, Comparison):
            destination.pipeline = replay.pipeline
        done = 0
        replay.start()
        try:
            for done in replay.follow(self._log):
                on_progress(done)
                if stop.is_set():
                    break
        finally:
            replay.stop()
        self.tallies = metrics.take_tallies()
        lost = next(iter(metrics.LOST.collect())).samples[0].value
        if lost and not self._is_partial:
            raise SetupError(f"the replay is incomplete: {lost:,.0f} records were deleted before it reached them")
        return done == self.plan.size

    @property
    def _group(self) -> str:
        return f"{self._plan_group}.{self.plan.id}"

    def _require(self, order: Order) -> None:
        if order != self.plan.order:
            raise SetupError(
                f"the replay {self.name} was begun with {self.plan.order}, not {order}; "
                "give the same options or none to continue it, or choose another --name"
            )
