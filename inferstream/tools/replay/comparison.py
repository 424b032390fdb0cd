"""Two models' answers to the same requests, summed up in a fixed amount of memory."""

import heapq
from collections import Counter
from collections.abc import Sequence
from math import floor, inf, log10
from typing import Any

from confluent_kafka import TopicPartition
from msgspec import Struct, field
from msgspec.structs import replace

from inferstream.codecs.compare import Difference, Measure, measure_for
from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.formats.records import source_of
from inferstream.pipeline import Pipeline
from inferstream.schemas.batch import Outcome, Outcomes
from inferstream.schemas.messages import Failure, Source
from inferstream.schemas.report import Tally
from inferstream.streams.delivery import Offsets
from inferstream.streams.destination import Destination
from inferstream.streams.ordering import record_of
from inferstream.tools.replay.order import Target
from inferstream.tools.replay.outputs import failure_of, is_tombstone
from inferstream.tools.replay.plan import Plan
from inferstream.tools.replay.routes import live_format

SIDES = ("baseline", "candidate")
WORST_CASES = 12
STRETCHES = 40
DECADES = range(-9, 4)
"""The powers of ten by which distances are counted. The first and the last take all beyond them."""
_MOST_CHANGES = 2000


class Side(Struct):
    model: str
    versions: set[str] = field(default_factory=set)
    errors: Counter[str] = field(default_factory=Counter)
    calls: int = 0
    requests_per_call: float = 0
    ms_per_call: float = 0
    ms_per_request: float = 0


class Case(Struct):
    source: Source
    id: str | int | None
    agrees: bool
    distance: float
    note: str


class Summary(Struct):
    """What `--json` prints."""

    task: str
    rule: str
    measure: str
    baseline: Side
    candidate: Side
    is_complete: bool = False
    compared: int = 0
    """The requests that at least one of the two answered."""
    agreed: int = 0
    agreement: float | None = None
    both_failed: int = 0
    one_failed: int = 0
    mean_distance: float = 0
    largest_distance: float = 0
    objects: int = 0
    matched_objects: int = 0
    changes: dict[str, int] = {}
    worst: list[Case] = []

    @property
    def percentage(self) -> str:
        """Rounded down, so that 100% means all."""
        return f"{self.agreed * 10_000 // self.compared / 100:g}%" if self.compared else "none"

    def meets(self, min_agreement: float) -> bool:
        return self.is_complete and self.agreement is not None and self.agreement >= min_agreement

    def rows(self) -> list[tuple[str, list[str]]]:
        """What is known of each side, for a table."""
        sides = self.baseline, self.candidate
        codes = sorted(self.baseline.errors | self.candidate.errors)
        return [
            ("model", [side.model for side in sides]),
            ("version", [", ".join(sorted(side.versions)) for side in sides]),
            ("errors", [f"{side.errors.total():,}" for side in sides]),
            *((f"  {code}", [f"{side.errors[code]:,}" for side in sides]) for code in codes),
            ("ms a request", [f"{side.ms_per_request:,.3f}" for side in sides]),
            ("ms a call", [f"{side.ms_per_call:,.1f}" for side in sides]),
            ("requests a call", [f"{side.requests_per_call:,.1f}" for side in sides]),
        ]


def targets_of(config: Config, models: tuple[str, str]) -> list[Target]:
    targets = [Target.parse(text, config, lane) for text, lane in zip(models, SIDES, strict=True)]
    tasks = [_task(target) for target in targets]
    if tasks[0] != tasks[1]:
        raise SetupError(f"cannot compare {models[0]}, whose task is {tasks[0]}, with {models[1]}'s {tasks[1]}")
    return [target._replace(model=replace(target.model, cache=None)) for target in targets]


def _task(target: Target) -> str:
    return "custom" if target.model.codec else target.model.task


class Comparison(Destination):
    """Pairs the two outcomes of each record. It commits nothing: what it has counted lives only in this process."""

    pipeline: Pipeline

    def __init__(self, models: tuple[str, str], targets: list[Target], plan: Plan, tolerance: float | None) -> None:
        baseline, candidate = targets
        self._must_differ_in_version = baseline.table == candidate.table and models[0] != models[1]
        self._models, self._task, self.plan = models, _task(baseline), plan
        self._measure: Measure = measure_for(baseline.model, tolerance)
        self._waiting: dict[tuple[Source, str], Outcome] = {}
        self._start()

    def reset(self, *_: Any) -> None:
        """The range is about to be read again from its start."""
        if self._waiting:
            self.pipeline.release(Outcomes.of(list(self._waiting.values())))
        self._waiting.clear()
        self._start()

    def commit(self, offsets: list[TopicPartition], group: Offsets, *, wait: bool) -> None:
        group.confirm(offsets)  # A comparison cannot be resumed, so only its own process need know.

    def answer(self, outcomes: Outcomes) -> Sequence[Failure | None]:
        # An outcome stays on the budget until its pair has come, which is what holds the faster model back.
        self.pipeline.retain(outcomes)
        paired: list[Outcome] = []
        for outcome in outcomes:
            source = source_of(record_of(outcome.request))
            key = source, live_format(outcome.request).name
            first = self._waiting.setdefault(key, outcome)
            if first is not outcome:
                paired += self._waiting.pop(key), outcome
                if not is_tombstone(outcome):
                    self._count(source, *((first, outcome) if first.request.model == SIDES[0] else (outcome, first)))
        if paired:
            self.pipeline.release(Outcomes.of(paired))
        return outcomes.failures

    def finish(self, tallies: dict[str, Tally], *, is_complete: bool) -> Summary:
        summary = self.summary
        summary.is_complete = is_complete
        summary.agreement = summary.agreed / summary.compared if summary.compared else None
        summary.mean_distance = self._total_distance / max(1, self._measured)
        summary.changes = dict(self._changes.most_common(10))
        summary.worst = [case for case, _ in self.worst()]
        for lane, side in zip(SIDES, (summary.baseline, summary.candidate), strict=True):
            if (tally := tallies.get(lane)) and tally.batches:
                ms = tally.stages["infer"] * 1000
                side.calls, side.requests_per_call = tally.batches, tally.batched / tally.batches
                side.ms_per_call, side.ms_per_request = ms / tally.batches, ms / tally.batched
        return summary

    def worst(self) -> list[tuple[Case, tuple[Outcome, Outcome]]]:
        return [(case, pair) for _, case, pair in sorted(self._worst, reverse=True)]

    def _start(self) -> None:
        measure = self._measure
        a, b = map(Side, self._models)
        self.summary = Summary(self._task, measure.describe(), measure.distance, a, b)
        self.distances: Counter[tuple[float, bool]] = Counter()
        """By decade, which is -inf for 0 and inf where there is no distance, and by whether the two agree."""
        self.stretches: Counter[tuple[int, bool]] = Counter()
        """By how far into its partition's range a request is, and by whether the two agree."""
        self._changes: Counter[str] = Counter()
        self._worst: list[tuple[tuple[bool, bool, float, int], Case, tuple[Outcome, Outcome]]] = []
        self._measured, self._total_distance = 0, 0.0

    def _count(self, source: Source, a: Outcome, b: Outcome) -> None:
        summary, failures = self.summary, (failure_of(a), failure_of(b))
        for side, outcome, failure in zip((summary.baseline, summary.candidate), (a, b), failures, strict=True):
            if failure:
                side.errors[failure.code] += 1
            else:
                side.versions.add(outcome.version)
        if all(failures):
            summary.both_failed += 1
            return
        if any(failures):
            summary.one_failed += 1
            difference = _failed(*failures)
        elif self._must_differ_in_version and a.version == b.version:
            # A name alone follows Triton's latest version, which is the candidate as soon as that is loaded.
            raise SetupError(
                f"{' and '.join(self._models)} are both version {a.version}, which would agree with itself; "
                "name two versions, each as NAME:VERSION"
            )
        else:
            difference = self._measure.compare(a.output, b.output, self._measure.tolerance)
        agrees, distance, note, change, (matched, objects) = difference
        summary.compared += 1
        summary.agreed += agrees
        summary.objects += objects
        summary.matched_objects += matched
        if distance < inf:
            self._measured += 1
            self._total_distance += distance
            summary.largest_distance = max(summary.largest_distance, distance)
        offsets = self.plan.ranges[source.topic, source.partition]
        self.stretches[(source.offset - offsets.start) * STRETCHES // len(offsets), agrees] += 1
        self.distances[_decade(distance), agrees] += 1
        if change and not agrees:
            self._changes[change[:200]] += 1
            if len(self._changes) > _MOST_CHANGES:
                self._changes = Counter(dict(self._changes.most_common(_MOST_CHANGES // 2)))
        # Errors are counted by their code, so a few examples do; more would crowd out the wrong answers.
        if (distance or not agrees) and not (any(failures) and summary.one_failed > WORST_CASES // 4):
            case = Case(source, a.request.id, agrees, distance, note[:300])
            heapq.heappush(self._worst, ((not agrees, any(failures), distance, -summary.compared), case, (a, b)))
            if len(self._worst) > WORST_CASES:
                heapq.heappop(self._worst)


def _failed(baseline: Failure | None, candidate: Failure | None) -> Difference:
    side, failure = (SIDES[0], baseline) if baseline else (SIDES[1], candidate)
    assert failure
    change = f"the {side} failed with {failure.code}"
    return Difference(False, inf, f"{change}: {failure.message}", change)


def _decade(distance: float) -> float:
    if distance in (0, inf):
        return distance or -inf
    return min(max(floor(log10(distance)), DECADES[0]), DECADES[-1])
