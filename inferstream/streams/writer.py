"""Writes replies and commits offsets.

Only the thread that has the writer's turn touches the ledgers, the producer and the group. So between two events the
ledgers say exactly what has been produced, and a commit is: flush, take checkpoints, commit them.

The writer has a thread of its own, so that a reply leaves at once while the reader waits for records. While there is a
backlog, the reader takes its turns instead. Two threads that share the interpreter would share no cache, and each
would run a third slower.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial as bind
from queue import Empty, SimpleQueue

from confluent_kafka import OFFSET_BEGINNING, KafkaException, TopicPartition
from msgspec.structs import replace

from inferstream.config.kafka import KafkaConfig
from inferstream.errors import SetupError
from inferstream.pipeline import Pipeline
from inferstream.schemas.batch import Outcome, Outcomes, Requests
from inferstream.streams.checkpoint import Checkpoint
from inferstream.streams.destination import Destination
from inferstream.streams.group import Group
from inferstream.streams.ordering import TrackTicket, format_of, put_in_order, records_of, tickets_of
from inferstream.streams.origins import Origins
from inferstream.streams.partition import Partition, PartitionKey, Route
from inferstream.streams.reader import Reader
from inferstream.streams.rewind import Rewind
from inferstream.streams.watch import ClusterWatch
from inferstream.telemetry import metrics, watchdog

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05
_SMALL_OUTCOME = 1024
"""An output with no more bytes than this is not worth a trip to the store, whatever its topic's limit."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_MOST_LASTING_REWINDS = 10
"""With no commit between them, so many end the worker."""


class Writer:
    """Any thread may call its public methods. All but `run` and `catch_up` only leave an event for it."""

    def __init__(
        self,
        kafka: KafkaConfig,
        routes: Mapping[str, Route],
        pipeline: Pipeline,
        reader: Reader,
        destination: Destination,
        *,
        origins: Origins,
        watch: ClusterWatch,
    ) -> None:
        self._origins, self._watch, self._known_moves = origins, watch, watch.moves
        self._routes, self._pipeline, self._reader, self._destination = routes, pipeline, reader, destination
        self.group = Group(kafka, on_assigned=self._open, on_revoked=self._revoke)
        self.partitions: dict[PartitionKey, Partition] = {}
        self.has_finished = threading.Event()
        """Set after the last commit."""
        self._committed: dict[PartitionKey, Checkpoint] = {}
        self._blocking: set[str] = set()
        self._ids: dict[str, int] = {}
        self._deleted_ids: set[int | None] = {None}
        self._rewinds = self._lasting_rewinds = 0
        """Since a reply was last committed."""
        self._turn = threading.Lock()
        self._turn.acquire()  # until the group has been joined
        self._is_alone = threading.Event()
        """Whether the reader has left the turns to the writer's own thread."""
        self._is_alone.set()
        self._fault: BaseException | None = None
        self._poll_at = self._commit_at = 0.0
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._admitted: deque[tuple[Partition, int, Sequence[Requests]]] = deque()
        """No reason to wake the writer, which enters them in the ledgers before its next event."""
        self._is_busy = self._is_stopping = self._has_news = self._has_answered = False

    def admit(self, partition: Partition, position: int, tracks: Sequence[Requests]) -> None:
        self._admitted.append((partition, position, tracks))

    def finished(self, outcomes: Outcomes) -> None:
        self._events.put(bind(self._finish_or_spill if self._pipeline.can_spill else self._finish, outcomes))

    def partial(self, outcome: Outcome, sequence: int) -> None:
        self._events.put(bind(self._answer_in_part, outcome, sequence))

    def restart(self, partition: Partition, offset: int | None) -> None:
        self._events.put(bind(self._restart, partition, offset))

    def catch_up(self, may_read: Callable[[], bool], timeout: float) -> None:
        if self._events.empty() and not self._is_busy and may_read():
            return
        give_up_at = time.monotonic() + timeout
        self._is_alone.clear()
        with self._taking_turn(timeout) as has_turn:
            while has_turn and not self._is_stopping and time.monotonic() < give_up_at:
                if self._events.empty() and may_read():
                    return
                self._step(_POLL_SECONDS)

    def carry_on(self) -> None:
        self._is_alone.set()

    def stop(self) -> None:
        """Makes `run` write and commit what has finished so far, leave the group and return."""
        self._events.put(bind(setattr, self, "_is_stopping", True))

    def run(self) -> None:
        self.group.join(self._routes)
        self._turn.release()
        while not self.has_finished.is_set():
            # Even while the reader takes the turns, since it may be held up, as by a slow transform.
            patience = _POLL_SECONDS if self._is_alone.wait(_POLL_SECONDS) else 0
            watchdog.beat()
            if self._fault:
                raise self._fault
            with self._taking_turn(patience) as has_turn:
                if has_turn and self._is_stopping:
                    self._finish_run()
                elif has_turn:
                    self._step(patience)

    @contextmanager
    def _taking_turn(self, timeout: float) -> Iterator[bool]:
        """After an exception no thread gets a turn, since the ledgers may count replies that were never written."""
        if not self._turn.acquire(timeout=timeout):
            yield False
            return
        try:
            yield True
        except BaseException as fault:
            self._fault = fault
            raise
        self._turn.release()

    def _finish_run(self) -> None:
        self._revoke(list(self.partitions), False)
        self.has_finished.set()
        self.group.leave()
        self._destination.close()

    def _step(self, timeout: float) -> None:
        """Handles the events that are there, or the first to come within `timeout`, and then what else is due."""
        watchdog.beat()
        with self._rewinding():
            with suppress(Empty):
                self._handle(self._events.get(timeout=timeout))
                give_up_at = time.monotonic() + _POLL_SECONDS
                while time.monotonic() < give_up_at:
                    self._handle(self._events.get_nowait())
            self._enter_admitted()
            self._destination.hurry()
            now = time.monotonic()
            if now >= self._poll_at:
                self._poll_at = now + _POLL_SECONDS
                self._poll_group()
            if now >= self._commit_at and (self._has_news or self.group.unsure):
                self._commit(wait=False)
                self._commit_at = time.monotonic() + self._destination.commit_seconds

    def _handle(self, event: Callable[[], None]) -> None:
        self._is_busy = self._has_news = True
        try:
            self._enter_admitted()
            event()
        finally:
            self._is_busy = False

    def _poll_group(self) -> None:
        if self._known_moves != self._watch.moves:
            self._known_moves = self._watch.moves
            self.group.start_over()
        self.group.poll()

    def _enter_admitted(self) -> None:
        while self._admitted:
            partition, position, tracks = self._admitted.popleft()
            for requests in tracks:
                partition.ledger.admit(tickets_of(requests)[0].track, requests.models[0], records_of(requests))
            partition.ledger.read, self._has_news = position, True

    def _finish_or_spill(self, outcomes: Outcomes) -> None:
        kept = []
        for row, size in enumerate(outcomes.sizes):
            if size > _SMALL_OUTCOME and self._must_spill(outcomes[row]):
                self._pipeline.spill(outcomes[row], lambda stored: self._events.put(bind(self._finish, stored)))
            else:
                kept.append(row)
        if kept:
            self._finish(outcomes if len(kept) == len(outcomes) else outcomes.take(kept))

    def _must_spill(self, outcome: Outcome) -> bool:
        return not outcome.failure and format_of(outcome.request).can_refer and self._destination.is_too_large(outcome)

    def _finish(self, outcomes: Outcomes) -> None:
        due, dropped = put_in_order(outcomes)
        try:
            for batch in due:
                began, self._has_answered = time.perf_counter(), True
                metrics.answered(replace(batch, failures=self._destination.answer(batch)))
                metrics.spent("write", time.perf_counter() - began)
        finally:
            for batch in due + dropped:
                self._pipeline.release(batch)
            self._pipeline.acknowledge(outcomes)

    def _answer_in_part(self, outcome: Outcome, sequence: int) -> None:
        ticket = outcome.request.ticket
        if isinstance(ticket, TrackTicket) and not ticket.ledger.is_closed:
            self._destination.answer_in_part(outcome, sequence)

    def _commit(self, *, wait: bool) -> None:
        began, self._has_news = time.perf_counter(), False
        self._destination.flush()
        checkpoints = {key: partition.ledger.checkpoint() for key, partition in self.partitions.items()}
        # The offsets of a deleted topic would be refused, and a transaction with them.
        checkpoints = {key: each for key, each in checkpoints.items() if self._watch.ids.get(key[0], 0) is not None}
        # A commit that was not waited for may yet fail, so the last one before a handover repeats them all.
        unsure = checkpoints.keys() if wait else self.group.unsure
        offsets = [
            TopicPartition(*key, checkpoint.offset, checkpoint.metadata())
            for key, checkpoint in checkpoints.items()
            if checkpoint.read >= 0 and (checkpoint != self._committed.get(key) or key in unsure)
        ]
        self.group.unsure = set()
        self._destination.commit(offsets, self.group, wait=wait)
        self._committed = checkpoints
        self._report_blocking()
        if self._has_answered:
            self._has_answered, self._rewinds, self._lasting_rewinds = False, 0, 0
        metrics.spent("commit", time.perf_counter() - began)

    def _report_blocking(self) -> None:
        """Nobody waits for a bounded run, so there a model is waited for whichever others it holds up."""
        blocking = {model for p in self.partitions.values() if p.end is None for model in p.ledger.blocking}
        if blocking != self._blocking:
            self._blocking = blocking
            self._pipeline.set_blocking(blocking)

    def _open(self, key: PartitionKey, checkpoint: Checkpoint | None) -> None:
        partition = self.partitions[key] = self._origins.open(key, checkpoint)
        if self._ids.setdefault(key[0], partition.topic_id) != partition.topic_id:
            self._deleted_ids.add(self._ids[key[0]])
            self._ids[key[0]] = partition.topic_id
            self._reader.renew()  # Its client would hold on to the old topic's leaders.
        self._reader.open([partition])
        self._has_news = True

    def _restart(self, partition: Partition, offset: int | None) -> None:
        if self.partitions.get(partition.key) is not partition:
            return
        topic_id = self._origins.id_of(partition.key[0])
        # A broker that lags may still give the id of a topic that we have seen replaced.
        if topic_id != partition.topic_id and topic_id not in self._deleted_ids:
            self._replace(partition)
        elif offset is None or topic_id != partition.topic_id:
            self._reader.open([partition])
        else:
            log.error(
                "The log of %s ends before the group's offset %d: it was recreated or cut back, and is read anew",
                *(partition, partition.position),
            )
            self._commit(wait=False)
            self._close([partition.key])
            self._open_at(partition.key, offset)

    def _replace(self, old: Partition) -> None:
        """Reads a topic that was created again from its start, and still answers what was read of the old one."""
        if old.end is not None:
            raise SetupError(f"the topic {old.key[0]} was deleted and created again during the run")
        log.warning("The topic %s was deleted and created again; partition %d is read anew", *old.key)
        if new := self._open_at(old.key, OFFSET_BEGINNING):
            new.old_ledgers = [each for each in (*old.old_ledgers, old.ledger) if each.oldest()]

    def _open_at(self, key: PartitionKey, offset: int) -> Partition | None:
        try:
            self._open(key, Checkpoint(offset))
        except KafkaException:  # The topic is gone for now.
            self._close([key])
            self.group.reopen([key])
        return self.partitions.get(key)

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
            for each in partition.ledger, *partition.old_ledgers:
                for held in each.close():
                    self._pipeline.release(held.outcomes)
            self._committed.pop(partition.key, None)
        self._report_blocking()

    @contextmanager
    def _rewinding(self) -> Iterator[None]:
        try:
            yield
        except Rewind as rewind:
            metrics.REWINDS.inc()
            self._lasting_rewinds += rewind.may_last
            if self._lasting_rewinds >= _MOST_LASTING_REWINDS:
                raise SetupError(f"Kafka keeps refusing this worker's replies or commits: {rewind}") from rewind
            pause = min(_FIRST_PAUSE * (2 ** min(self._rewinds, 10) - 1), _LONGEST_PAUSE)
            self._has_answered, self._rewinds = False, self._rewinds + 1
            log.warning("Going back to the last commit%s: %s", f" in {pause:.2g} s" if pause else "", rewind)
            keys = list(self.partitions)
            self._close(keys)
            self._destination.reset()
            self.group.reopen(keys, pause)
