"""Decides whose fault a failed call was: one request's, or the model's. Pure: it only yields steps.

A call that fails is halved until the requests that fail stand alone. What becomes of each depends on how it fails, and
on what the model does meanwhile with other requests or with the *witness*, one that it has answered before.

    Fault       The model answers others    It has answered nothing    It is down, or fails the witness
    LOCAL       fail                        fail                       fail
    REFUSED     fail after 3 tries          fail after 3 tries         wait
    FAILED      fail after 25 tries         retryable after the grace  wait
    TEMPORARY   retryable after the grace   retryable after the grace  wait
    TIMED_OUT   retryable after the grace   as if it went down         wait
    BUSY        retryable after the grace   wait                       wait

- A FAILED try counts only if the model has answered another request since the last one. So a model that fails half of
  its calls at random gets a good request blamed once in 10**15 trials.
- 6 tries do for an error that begins like one that was proven so, unless failures have lately come and gone. If the
  grace runs out before the tries do, the request fails as retryable.
- A request that was under way twice when a working model went down runs alone from then on. After three more times it
  fails as retryable, since another worker's request may have been the cause.
"""

from collections import deque
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from math import inf
from typing import Any, Generic, TypeVar

from msgspec.structs import replace

from inferstream.schemas.batch import History
from inferstream.schemas.messages import Failure

_TRIES, _TRIES_IF_FAMILIAR, _TRIES_IF_REFUSED = 25, 6, 3
_DOUBT_SECONDS = 600
_PROBES = 8
"""A model that fails the witness this often in a row is sick, not just unreliable."""
_BUSY_TRIES = 20
"""A full queue is taken at its word this often, since to look into it adds to the load."""
_CRASHES_TO_RUN_ALONE, _CRASHES_TO_FAIL = 2, 5

_CRASHED = Failure("inference_failed", "the model went down each time that it was given this request", retryable=True)


R = TypeVar("R", bound=Hashable)
T = TypeVar("T")


class Fault(Enum):
    LOCAL = auto()
    """The worker itself found the fault."""
    REFUSED = auto()
    """The model calls the input invalid, or its answer does not fit the rows."""
    FAILED = auto()
    TEMPORARY = auto()
    """The call was cut off, or the model says that it is unavailable."""
    TIMED_OUT = auto()
    BUSY = auto()


class Health(Enum):
    WORKS = auto()
    """It answered the witness."""
    UNPROVEN = auto()
    """It is ready, but there is no witness."""
    BUSY = auto()
    SICK = auto()
    """It is ready, but failed the witness."""
    HUNG = auto()
    """It is ready, but does not answer."""
    DOWN = auto()


@dataclass
class Setback(Generic[R]):
    """Rows that failed together. `failure` is the outcome of one that turns out to be the cause."""

    rows: Sequence[R]
    fault: Fault
    failure: Failure


@dataclass
class Run(Generic[R]):
    """Try these rows once, and send back a list of `Setback`. The other rows are done."""

    rows: Sequence[R]
    is_dangerous: bool = False
    """Whether it may take the server down, so that no other such run should be under way."""


@dataclass
class Probe:
    """Send back the model's `Health`."""


@dataclass
class Fail(Generic[R]):
    row: R
    failure: Failure


@dataclass
class Wait:
    """The last step: bring the rows that are left again later. WORKS or UNPROVEN mean that other rows may run."""

    health: Health


Steps = Generator[Run[R] | Probe | Fail[R] | Wait, Any, T]


class Evidence:
    """What is known of one version of a model on one server. The isolators of all its batches share it."""

    def __init__(self, grace: float, clock: Callable[[], float]) -> None:
        self.grace, self.clock = grace, clock
        self.is_down = False
        self.answered_at = self.recovered_at = self.doubted_at = -inf
        self.familiar: deque[str] = deque(maxlen=32)
        """The beginnings of errors that were proven to be a request's fault."""

    def answered(self, began: float) -> None:
        """Records that a call succeeded, be it a run or a probe. It shows that the model worked when it began."""
        self.answered_at = max(self.answered_at, began)


class FaultIsolator(Generic[R]):
    """Steers one batch. `histories` has those of its rows that have failed before, and makes one for any other."""

    def __init__(self, model: Evidence, histories: Mapping[R, History]) -> None:
        self._model, self._histories, self._clock = model, histories, model.clock

    def serve(self, rows: Sequence[R]) -> Steps[R, None]:
        if self._model.is_down:
            rows = yield from self._recover(rows)
        resting, dangerous, histories = [], [], self._histories
        if histories:
            known = [row for row in rows if row in histories]
            # Nothing has changed for these, so one at a time is enough to notice when the model starts to work.
            resting = sorted(filter(self._is_resting, known), key=lambda row: histories[row].failed_at)[1:]
            dangerous = list(set(filter(self._is_dangerous, known)) - set(resting))
            dangerous.sort(key=lambda row: histories[row].crashes)
            left_out = {*resting, *dangerous}
            rows = [row for row in rows if row not in left_out]
        is_undecided = False
        for group in filter(None, [rows, *([row] for row in dangerous)]):
            suspects = yield from self._search(group, must_probe=True)
            is_undecided |= yield from self._decide(suspects)
        if is_undecided or resting:
            yield Wait(Health.WORKS if self._model.answered_at > -inf else Health.UNPROVEN)

    def _recover(self, rows: Sequence[R]) -> Steps[R, Sequence[R]]:
        """Goes on only if the model works again. Returns the rows that are left."""
        health = yield Probe()
        if health is Health.SICK:
            # The model may have been replaced by one that fails only the witness. A row that succeeds takes its place.
            row = min(rows, key=lambda row: self._histories[row].failed_at)
            self._histories[row].failed_at = self._clock()
            if not (yield Run([row], self._is_dangerous(row))):
                rows = [other for other in rows if other != row]
                health = yield Probe()
        if health not in (Health.WORKS, Health.UNPROVEN):
            yield Wait(health)
        self._model.is_down, self._model.recovered_at = False, self._clock()
        return rows

    def _search(self, rows: Sequence[R], *, must_probe: bool = False) -> Steps[R, list[Setback[R]]]:
        """Runs `rows`, and returns those that fail alone."""
        setbacks: list[Setback[R]] = yield Run(rows, len(rows) == 1 and self._is_dangerous(rows[0]))
        for setback in setbacks:
            if len(setback.rows) == 1:
                self._count_try(setback)
            if setback.fault is Fault.BUSY and self._count_refusal(setback.rows) < _BUSY_TRIES:
                yield Wait(Health.BUSY)
        faults = {setback.fault for setback in setbacks} - {Fault.LOCAL}
        if faults and (must_probe or faults - {Fault.FAILED, Fault.REFUSED}):
            under_way = [row for setback in setbacks for row in setback.rows]
            yield from self._check_model(under_way, Fault.TIMED_OUT in faults)
        suspects = []
        for setback in setbacks:
            found, middle = [setback], len(setback.rows) // 2
            if middle:
                found = yield from self._search(setback.rows[:middle])
                found += yield from self._search(setback.rows[middle:])
            elif setback.fault is Fault.LOCAL:
                yield Fail(setback.rows[0], setback.failure)
                continue
            if not found and setback.fault is Fault.FAILED:
                self._model.doubted_at = self._clock()
            suspects += found
        return suspects

    def _decide(self, suspects: list[Setback[R]]) -> Steps[R, bool]:
        """Tries each suspect until it succeeds or fails for good. Returns whether some must wait."""
        is_undecided = False
        while suspects:
            if latest := [suspect.rows[0] for suspect in suspects if not self._has_answered_since(suspect.rows[0])]:
                yield from self._check_model(latest)
            again = []
            for suspect in suspects:
                (row,) = suspect.rows
                if failure := self._verdict(suspect):
                    yield Fail(row, failure)
                elif suspect.fault is Fault.REFUSED or (
                    suspect.fault is Fault.FAILED and self._has_answered_since(row)
                ):
                    again.append(row)
                else:
                    is_undecided = True
            suspects = []
            for row in again:
                found = yield from self._search([row])
                if not found:
                    self._model.doubted_at = self._clock()
                suspects += found
        return is_undecided

    def _verdict(self, suspect: Setback[R]) -> Failure | None:
        (row,), fault = suspect.rows, suspect.fault
        tries = self._histories[row].tries
        if fault is Fault.REFUSED:
            return suspect.failure if tries >= _TRIES_IF_REFUSED else None
        if fault is Fault.FAILED and self._has_answered_since(row):
            beginning = "".join(filter(str.isalpha, suspect.failure.message))[:20]
            if tries >= _TRIES and beginning not in self._model.familiar:
                self._model.familiar.append(beginning)
            is_familiar = beginning in self._model.familiar and self._clock() > self._model.doubted_at + _DOUBT_SECONDS
            if tries >= (_TRIES_IF_FAMILIAR if is_familiar else _TRIES):
                return suspect.failure
            if tries < _TRIES_IF_FAMILIAR:
                return None
        if fault is Fault.BUSY and tries < _TRIES:
            return None
        # Not by the time now: the probe since its failure may have waited out an outage.
        is_overdue = self._is_overdue(row, self._histories[row].failed_at)
        return replace(suspect.failure, retryable=True) if is_overdue else None

    def _check_model(self, under_way: list[R], has_timed_out: bool = False) -> Steps[R, None]:
        """Goes on only if the model is not the cause. If it has gone down, the rows `under_way` may be."""
        health = yield Probe()
        for _ in range(_PROBES - 1):
            if health is Health.SICK:
                health = yield Probe()
                if health is Health.WORKS:
                    self._model.doubted_at = self._clock()
        if health is Health.UNPROVEN and has_timed_out:  # To halve the batch would take one time-out after another.
            health = Health.HUNG
        if health in (Health.SICK, Health.HUNG, Health.DOWN):
            self._model.is_down = True
            for row in under_way:
                history = self._histories[row]
                history.crashes += 1
                history.crashed_since = min(history.crashed_since, self._clock())
                is_certain = (
                    self._model.answered_at > -inf or self._clock() >= history.crashed_since + self._model.grace
                )
                if len(under_way) == 1 and history.crashes >= _CRASHES_TO_FAIL and is_certain:
                    yield Fail(row, _CRASHED)
        if health not in (Health.WORKS, Health.UNPROVEN):
            yield Wait(health)

    def _count_try(self, alone: Setback[R]) -> None:
        (row,) = alone.rows
        history = self._histories[row]
        if history.fault is not alone.fault:
            history.fault, history.tries = alone.fault, 0
        history.tries += alone.fault is Fault.REFUSED or self._has_answered_since(row)
        history.failed_at = self._clock()
        history.failing_since = min(history.failing_since, history.failed_at)

    def _has_answered_since(self, row: R) -> bool:
        return self._model.answered_at > self._histories[row].failed_at

    def _is_overdue(self, row: R, at: float) -> bool:
        """The grace starts again after an outage, but not for ever: a model may keep going down and coming back."""
        history = self._histories[row]
        since = (
            history.failing_since if history.tries >= _TRIES else max(history.failing_since, self._model.recovered_at)
        )
        return at >= since + self._model.grace

    def _is_resting(self, row: R) -> bool:
        has_failed_alone = self._histories[row].failed_at > self._model.recovered_at
        return has_failed_alone and not self._has_answered_since(row) and not self._is_overdue(row, self._clock())

    def _is_dangerous(self, row: R) -> bool:
        return row in self._histories and self._histories[row].crashes >= _CRASHES_TO_RUN_ALONE

    def _count_refusal(self, rows: Sequence[R]) -> int:
        """Returns how often a full queue has turned away the row that it has turned away most."""
        for row in rows:
            self._histories[row].refusals += 1
        return max(self._histories[row].refusals for row in rows)
