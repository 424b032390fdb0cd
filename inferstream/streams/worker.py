"""The worker: a reader, the pipeline and a writer.

Kafka -> reader -> format -> lane -> codec -> Triton -> codec -> ledger -> format -> Kafka -> commit
"""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial

from inferstream.config.kafka import KafkaConfig
from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.pipeline import Pipeline
from inferstream.streams.admin import Admin
from inferstream.streams.delivery import Delivery, ExactlyOnce
from inferstream.streams.destination import Destination
from inferstream.streams.fetcher import Fetcher
from inferstream.streams.kafka_destination import KafkaDestination
from inferstream.streams.origins import Origins
from inferstream.streams.partition import Route
from inferstream.streams.reader import Reader
from inferstream.streams.routes import routes_of
from inferstream.streams.topics import COMPACTED, Topics
from inferstream.streams.watch import ClusterWatch
from inferstream.streams.writer import Writer
from inferstream.telemetry import watchdog

log = logging.getLogger(__name__)

_LAST_COMMIT_SECONDS, _LEAVE_SECONDS = 15, 6
_NO_LAST_COMMIT = "stopped without a last commit, since Kafka is out of reach; replies may repeat"
_BOUNDED_COMMIT_SECONDS = 0.2
"""Commits are how a bounded run sees its progress and its end, so they come sooner."""


class Worker:
    """Runs on threads of its own from `start` until `stop`, or until a fault that waiting cannot cure."""

    def __init__(
        self,
        config: Config,
        routes: Mapping[str, Route] | None = None,
        *,
        make_fetcher: Callable[[KafkaConfig, int], Fetcher] = Fetcher,
        destination: Destination | None = None,
    ) -> None:
        """A replay brings `routes` that end, and may bring a paced fetcher and a `destination` in place of topics."""
        if not config.models:
            raise SetupError("no model is configured; add a [models.NAME] table, which may be empty")
        self.config = config
        self.routes = routes_of(config) if routes is None else routes
        self.ended: Future[None] = Future()
        """Done once it has stopped. If a fault stopped it, that is the exception."""
        self.pipeline = Pipeline(config, self._crash)
        self.writer: Writer | None = None
        """None until Kafka has been reached."""
        self._make_fetcher, self._destination = make_fetcher, destination
        self._is_bounded = any(route.end is not None for route in self.routes.values())
        self._reader: Reader | None = None
        self._watch: ClusterWatch | None = None
        self._is_stopping = False
        self._starting = threading.Lock()

    def start(self) -> None:
        """Returns at once: either server may be down for now."""
        self._spawn("writer", self._run)

    def stop(self) -> None:
        """Finishes the batches under way, commits and leaves the group. Raises what ended the worker, if anything."""
        with self._starting:
            self._is_stopping = True
        if self.writer and self._reader and not self.ended.done():
            self._reader.stop()
            self.pipeline.drain(self.config.limits.drain)
            self.writer.stop()
            with suppress(TimeoutError):
                self.ended.exception(_LAST_COMMIT_SECONDS)
            if not self.writer.has_finished.is_set():
                self._crash(SetupError(_NO_LAST_COMMIT))
            with suppress(TimeoutError):
                self.ended.exception(_LEAVE_SECONDS)
        if self._watch:
            self._watch.stop()
        self.pipeline.close()
        with suppress(InvalidStateError):
            self.ended.set_result(None)
        self.ended.result()

    def _run(self) -> None:
        kafka = self.config.kafka
        # No caller waits for a bounded run, so a model that is down is waited for, whichever others it holds up.
        self.pipeline.start(may_evict=not self._is_bounded)
        formats = [format for route in self.routes.values() for format in route.formats]
        signatures = {
            n: r.codec.model for n, lane in self.pipeline.lanes.items() for r in lane.replicas if not r.problem
        }
        for format in formats:
            format.check(signatures)
        topics = Topics(Admin(kafka))
        written = {topic for format in formats for topic in format.topics}
        topics.prepare(self.routes.keys(), written, {format.dead_letters for format in formats}, self.config.topics)
        if not self._is_bounded:
            self._refuse_compacted(topics)
        origins = Origins(kafka, self.routes, topics)
        with self._starting:
            if self._is_stopping:
                return
            self._watch = watch = ClusterWatch(kafka, self.routes)
        self._spawn("cluster", watch.run)
        destination = self._destination or self._open_destination(topics, written, watch)
        if self._is_bounded:
            destination.commit_seconds = min(destination.commit_seconds, _BOUNDED_COMMIT_SECONDS)
        with self._starting:
            if self._is_stopping:
                return
            fetcher = self._make_fetcher(kafka, self.pipeline.budget.prefetch)
            self._reader = reader = Reader(fetcher, self.pipeline, watch)
            self.writer = Writer(kafka, self.routes, self.pipeline, reader, destination, origins=origins, watch=watch)
        reading = self._spawn("reader", partial(reader.run, self.writer))
        log.info("Reading %s as the group %s", ", ".join(self.routes), kafka.group)
        self.writer.run()
        reading.join(1)
        with suppress(InvalidStateError):
            self.ended.set_result(None)

    def _refuse_compacted(self, topics: Topics) -> None:
        for topic in sorted(self.config.uncompacted_topics & self.routes.keys()):
            if topics[topic].needs_key:
                raise SetupError(f"the topic {topic} {COMPACTED}")
            if topics[topic].is_hidden:
                log.info("Without DescribeConfigs on %s, this worker cannot check that it is not compacted", topic)

    def _open_destination(self, topics: Topics, written: set[str], watch: ClusterWatch) -> Destination:
        kind = ExactlyOnce if self.config.kafka.delivery == "exactly_once" else Delivery
        delivery = kind(self.config.kafka, self.pipeline.budget.unsent, moves=lambda: watch.moves)
        return KafkaDestination(delivery, topics, written)

    def _spawn(self, name: str, work: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=watchdog.guard, args=(self._crash, work), name=name, daemon=True)
        thread.start()
        return thread

    def _crash(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.ended.set_exception(error)
        if self._reader:
            self._reader.stop()
