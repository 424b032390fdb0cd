"""The thread that writes replies and commits offsets.

It alone touches the ledgers, the producer and the group. So whenever it is between two events, the ledgers say exactly
what has been produced, and a commit is: flush, take checkpoints, commit them.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial as bind
from queue import Empty, SimpleQueue
from typing import Any

from confluent_kafka import TopicPartition

from inferstream.pipeline import Pipeline
from inferstream.schemas.job import Job
from inferstream.schemas.kafka_config import KafkaConfig
from inferstream.streams import ledger
from inferstream.streams.checkpoint import Checkpoint
from inferstream.streams.delivery import FENCED, Rewind
from inferstream.streams.group import Group
from inferstream.streams.output import Output
from inferstream.streams.partition import Partition, PartitionKey, Route
from inferstream.streams.reader import Reader, Tracks
from inferstream.telemetry import metrics, watchdog

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_SMALL_OUTCOME = 1024
"""An output with no more bytes than this is not worth a trip to the store, whatever its topic's limit."""


class Writer:
    """Its public methods, but for `run`, may be called from any thread; they only leave an event for it."""

    def __init__(
        self, kafka: KafkaConfig, routes: Mapping[str, Route], pipeline: Pipeline, reader: Reader, output: Output
    ) -> None:
        self._routes, self._pipeline, self._reader, self._output = routes, pipeline, reader, output
        self.group = Group(kafka, on_assigned=self._open, on_revoked=self._revoke)
        self.partitions: dict[PartitionKey, Partition] = {}
        self.committed: dict[PartitionKey, Checkpoint] = {}
        self._is_idle = threading.Event()
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._admitted: deque[tuple[Partition, int, Tracks]] = deque()
        """No reason to wake the writer, which enters them in the ledgers before its next event."""
        self._is_stopping = self._has_news = False

    def admit(self, partition: Partition, position: int, tracks: Tracks, failed: list[Job]) -> None:
        self._admitted.append((partition, position, tracks))
        if failed:
            self._events.put(bind(self._finish, failed))

    def finished(self, jobs: list[Job]) -> None:
        self._events.put(bind(self._finish_or_spill, jobs))

    def partial(self, job: Job, sequence: int, output: Any) -> None:
        self._events.put(bind(self._answer_in_part, job, sequence, output))

    def restart(self, partition: Partition, offset: int) -> None:
        self._events.put(bind(self._restart, partition, offset))

    def wait_until_idle(self, timeout: float) -> None:
        self._is_idle.wait(timeout)

    def stop(self) -> None:
        """Makes `run` write and commit what has finished so far, leave the group and return."""
        self._events.put(bind(setattr, self, "_is_stopping", True))

    def run(self) -> None:
        self.group.join(self._routes)
        poll_at = commit_at = 0.0
        while not self._is_stopping:
            watchdog.beat()
            with self._rewinding():
                event = self._next_event()
                self._enter_admitted()
                if event:
                    self._has_news = True
                    event()
                if self._events.empty():
                    self._output.hurry()
                if (now := time.monotonic()) >= poll_at:
                    poll_at = now + _POLL_SECONDS
                    self.group.poll()
                if now >= commit_at and (self._has_news or self.group.unsure):
                    self._commit(wait=False)
                    commit_at = time.monotonic() + self._output.commit_seconds
        self._revoke(list(self.partitions), False)
        self.group.leave()
        self._output.close()

    def _next_event(self) -> Callable[[], None] | None:
        if self._events.empty():
            self._is_idle.set()
        try:
            event = self._events.get(timeout=_POLL_SECONDS)
        except Empty:
            return None
        self._is_idle.clear()
        return event

    def _enter_admitted(self) -> None:
        while self._admitted:
            partition, position, tracks = self._admitted.popleft()
            for name, format, jobs in tracks:
                partition.ledger.admit(name, format, jobs)
            partition.ledger.read, self._has_news = position, True

    def _finish_or_spill(self, jobs: list[Job]) -> None:
        if self._pipeline.can_spill:
            large = [job for job in jobs if job.outcome_size > _SMALL_OUTCOME and not job.is_spilled]
            for job in filter(self._output.is_too_large, large):
                job.is_spilled = True
                jobs.remove(job)
                self._pipeline.spill(job)
        self._finish(jobs)

    def _finish(self, jobs: list[Job]) -> None:
        released, dropped = ledger.finish(jobs)
        try:
            if released:
                began = time.perf_counter()
                self._output.answer(released)
                metrics.answered(released)
                metrics.spent("write", time.perf_counter() - began)
        finally:
            self._pipeline.release(released + dropped)

    def _answer_in_part(self, job: Job, sequence: int, output: Any) -> None:
        if not job.track.ledger.is_closed:
            self._output.answer_in_part(job, sequence, output)

    def _commit(self, *, wait: bool) -> None:
        began, self._has_news = time.perf_counter(), False
        self._is_idle.set()  # From here it mostly waits for the broker.
        self._output.flush()
        checkpoints = {key: partition.ledger.checkpoint() for key, partition in self.partitions.items()}
        # A commit that was not waited for may yet fail, so the last one before a handover repeats them all.
        unsure = checkpoints.keys() if wait else self.group.unsure
        offsets = [
            TopicPartition(*key, checkpoint.offset, checkpoint.metadata())
            for key, checkpoint in checkpoints.items()
            if checkpoint.read >= 0 and (checkpoint != self.committed.get(key) or key in unsure)
        ]
        self.group.unsure = set()
        self._output.commit(offsets, self.group, wait=wait)
        self.committed = checkpoints
        metrics.spent("commit", time.perf_counter() - began)

    def _open(self, key: PartitionKey, checkpoint: Checkpoint | None) -> None:
        route, number = self._routes[key[0]], key[1]
        checkpoint = checkpoint or Checkpoint(route.start(number, number >= route.partitions))
        self.partitions[key] = Partition(key, route, checkpoint)
        self._reader.open([self.partitions[key]])
        self._has_news = True

    def _restart(self, partition: Partition, offset: int) -> None:
        if not partition.ledger.is_closed:
            self._commit(wait=False)
            self._close([partition.key])
            self._open(partition.key, Checkpoint(offset))

    def _revoke(self, keys: list[PartitionKey], is_lost: bool) -> None:
        """Nothing is waited for: a request whose reply is not written yet is left to the next owner."""
        with self._rewinding():
            if is_lost and self.partitions:
                raise Rewind("the group has given this worker's partitions to others")
            self._commit(wait=True)
        self._close(keys)

    def _close(self, keys: list[PartitionKey]) -> None:
        partitions = [self.partitions.pop(key) for key in keys if key in self.partitions]
        self._reader.close(partitions)
        for partition in partitions:
            self._pipeline.release(partition.ledger.close())
            self.committed.pop(partition.key, None)

    @contextmanager
    def _rewinding(self) -> Iterator[None]:
        try:
            yield
        except (Rewind, *FENCED) as reason:
            log.warning("Going back to the last commit: %s", str(reason) or "the producer was fenced")
            keys = list(self.partitions)
            self._close(keys)
            self._output.reset()
            self.group.reopen(keys)
