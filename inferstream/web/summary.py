"""Merges the reports of several processes, and works out what the status page shows. Pure."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from inferstream.schemas.report import Incident, Lag, ModelState, Report, Tally

_STEP_SECONDS, _STEPS = 2, 60
CHART_SECONDS = _STEP_SECONDS * _STEPS
_RECENT_SECONDS = 10
"""Headline figures are means over this time."""
_BEHIND_SECONDS = 2
_SHARED_STAGES = ("read", "write", "commit")
_ADVICE = {
    "read": "Parsing records takes all of the reader's time. Run more processes.",
    "fetch": "Requests arrive from Kafka more slowly than they could be answered. Check the network and limits.memory.",
    "encode": "Preparing inputs for {} takes most of the time. Run more processes, on more cores.",
    "infer": "Triton takes most of the time for {}. Give the model more instances or more GPUs.",
    "decode": "Decoding the outputs of {} takes most of the time. Run more processes, on more cores.",
    "write": "Encoding and sending replies takes all of the writer's time. Run more processes.",
    "commit": "Kafka is slow to acknowledge replies. Check the brokers and their in-sync replicas.",
}


def merge_models(reports: list[Report]) -> dict[str, ModelState]:
    merged = {}
    for name, first in reports[0].models.items():
        states = [report.models[name] for report in reports]
        problem = next((state.problem for state in states if state.problem), None)
        waiting, running = sum(state.waiting for state in states), sum(state.running for state in states)
        merged[name] = ModelState(first.task, problem, waiting, running, max(state.oldest for state in states))
    return merged


def merge_partitions(reports: list[Report]) -> list[Lag]:
    """While a partition changes hands two reports may have it, and the new owner is the further ahead."""
    lags = sorted((lag for report in reports for lag in report.partitions), key=attrgetter("records"), reverse=True)
    return [lag for _, lag in sorted({(lag.topic, lag.partition): lag for lag in lags}.items())]


def merge_memory(reports: list[Report]) -> dict[str, tuple[int, int]]:
    return {
        pool: (sum(report.memory[pool][0] for report in reports), sum(report.memory[pool][1] for report in reports))
        for pool in reports[0].memory
    }


def merge_servers(reports: list[Report]) -> dict[str, str | None]:
    return {
        url: next(filter(None, (report.triton_problems[url] for report in reports)), None)
        for url in reports[0].triton_problems
    }


def summarise(reports: list[Report], now: float) -> dict[str, Any]:
    last = int(now) - 1  # Not every process has reported the second that has just ended.
    steps: dict[str, dict[int, list[Tally]]] = defaultdict(lambda: defaultdict(list))
    for report in reports:
        for second, tallies in report.history.items():
            for name, tally in tallies.items() if second <= last else ():
                steps[name][(last - second) // _STEP_SECONDS].append(tally)
    recent = {
        name: _total(tally for age in range(_RECENT_SECONDS // _STEP_SECONDS) for tally in steps[name][age])
        for name in ("", *reports[0].models)
    }
    models, partitions, overall = merge_models(reports), merge_partitions(reports), _total(recent.values())
    return {
        "now": now,
        "chart_seconds": CHART_SECONDS,
        "kafka_problem": next(filter(None, (report.kafka_problem for report in reports)), None),
        "servers": merge_servers(reports),
        "overall": _figures(overall, _RECENT_SECONDS),
        "bottleneck": _bottleneck(models, partitions, recent, len(reports)),
        "stages": overall.stages,
        "memory": merge_memory(reports),
        "models": [
            {
                "name": name,
                "state": state,
                "recent": _figures(recent[name], _RECENT_SECONDS),
                "charts": _charts(steps[name]),
            }
            for name, state in models.items()
        ],
        "partitions": partitions,
        "incidents": _merge_incidents(reports)[:20],
    }


def _merge_incidents(reports: list[Report]) -> list[Incident]:
    merged: dict[tuple[str, str], Incident] = {}
    for incident in sorted((incident for report in reports for incident in report.incidents), key=attrgetter("at")):
        kind = incident.model, incident.code
        merged[kind] = incident.after(merged.pop(kind, None))
    return list(reversed(merged.values()))


def _charts(steps: dict[int, list[Tally]]) -> dict[str, list[float | None]]:
    points = [_figures(_total(steps[age]), _STEP_SECONDS) if steps.get(age) else _IDLE for age in range(_STEPS)]
    return {name: [point[name] for point in reversed(points)] for name in ("rate", "batch", "delay")}


def _figures(tally: Tally, seconds: float) -> dict[str, float | None]:
    return {
        "rate": tally.answered / seconds,
        "errors": tally.failed / seconds,
        "batch": round(tally.batched / tally.batches, 1) if tally.batches else None,
        "delay": round(tally.delay / tally.timed, 5) if tally.timed else None,
    }


_IDLE = _figures(Tally(), 1)


def _total(tallies: Iterable[Tally]) -> Tally:
    total, stages = Tally(), Counter[str]()
    for tally in tallies:
        total.answered += tally.answered
        total.failed += tally.failed
        total.batches += tally.batches
        total.batched += tally.batched
        total.timed += tally.timed
        total.delay += tally.delay
        stages.update(tally.stages)
    total.stages = dict(stages)
    return total


def _bottleneck(
    models: dict[str, ModelState], partitions: list[Lag], recent: dict[str, Tally], processes: int
) -> dict[str, str] | None:
    """The stage that holds requests up, or None while the worker keeps up."""
    if not any(lag.seconds > _BEHIND_SECONDS for lag in partitions):
        return None
    busy = {stage: recent[""].stages.get(stage, 0) / _RECENT_SECONDS / processes for stage in _SHARED_STAGES}
    name, model = max(models.items(), key=lambda item: item[1].oldest)
    if model.waiting and model.problem:
        return {"stage": "infer", "advice": f"Requests wait for {name}, which Triton cannot run now."}
    if busy["write"] + busy["commit"] > 0.8:
        stage = max("write", "commit", key=busy.__getitem__)
    elif model.waiting:
        stage = _longest(recent[name])
    elif busy["read"] > 0.6:
        stage = "read"
    else:
        stage = _longest(recent[name]) if model.running else "fetch"
    return {"stage": stage, "advice": _ADVICE[stage].format(name)}


def _longest(tally: Tally) -> str:
    """A model that has finished nothing of late is taken to be in Triton's hands."""
    return max("infer", "encode", "decode", key=lambda stage: tally.stages.get(stage, 0))
