"""Figures as tables, with their ratios and targets."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.cases import Case
from benchmarks.trial import Figures

Results = dict[str, Figures]
"""By the name of the trial."""


class Metric(NamedTuple):
    heading: str
    form: str
    more_is_better: bool = True


METRICS = {
    "load": Metric("Sent a second", ",.0f"),
    "rate": Metric("Requests a second", ",.0f"),
    "rows": Metric("Rows a second", ",.0f"),
    "per_cpu": Metric("Per CPU second", ",.0f"),
    "memory": Metric("Peak MiB", ",.0f", False),
    "growth": Metric("Memory growth, %", ".1f", False),
    "mean": Metric("Mean delay, ms", ".2f", False),
    "p99": Metric("p99, ms", ".0f", False),
    "caller": Metric("Caller's CPU, µs", ",.0f", False),
    "start": Metric("ms", ".0f", False),
    "busy": Metric("Model busy, %", ".1f"),
    "batch": Metric("Mean batch", ".1f"),
    "window": Metric("Seconds", ".1f"),
}


def ratio(case: Case, results: Results, name: str, metric: str) -> float | None:
    """A trial's figure as a multiple of the second trial's."""
    baseline = results.get([*case.trials, ""][1], {}).get(metric)
    return results[name][metric] / baseline if baseline and metric in results.get(name, {}) else None


def verdicts(case: Case, results: Results) -> Iterator[tuple[str, bool]]:
    """Each target that these results can judge, and whether it is met."""
    first, second = [*case.trials, ""][:2]
    rival = case.rival or second
    if first in results and rival in results:
        for metric, target in case.ratios.items():
            multiple = results[first][metric] / results[rival][metric]
            yield _verdict(metric, multiple, target, f"{{:.2f}}x {case.rival}".strip())
        for metric, target in case.margins.items():
            yield _verdict(metric, results[first][metric] - results[rival][metric], target, "{:+.2f}")
    if ours := [figures for label, figures in results.items() if label.startswith("inferstream")]:
        for metric, target in case.limits.items():
            worst = (min if METRICS[metric].more_is_better else max)(figures[metric] for figures in ours)
            yield _verdict(metric, worst, target, f"{{:{METRICS[metric].form}}}")


def _verdict(metric: str, value: float, target: float, form: str) -> tuple[str, bool]:
    heading, _, more_is_better = METRICS[metric]
    bound, is_met = ("at least", value >= target) if more_is_better else ("at most", value <= target)
    return f"{heading}: {form.format(value)}, target {bound} {form.format(target)}", is_met


def show(case: Case, results: Results, *, markdown: bool) -> None:
    console = Console(highlight=False, width=200, force_terminal=False if markdown else None)
    metrics = [metric for metric in METRICS if any(metric in figures for figures in results.values())]
    table = Table("", box=box.MARKDOWN if markdown else box.SIMPLE_HEAD)
    for metric in metrics:
        table.add_column(METRICS[metric].heading, justify="right")
    for name in results:
        table.add_row(name, *(_cell(case, results, name, metric) for metric in metrics))
    console.print(f"### {case.title}" if markdown else f"[bold]{case.title}")
    console.print(table)
    for text, is_met in verdicts(case, results):
        console.print(f"- {text}: {'[green]met' if is_met else '[red]missed'}")
    console.print()


def _cell(case: Case, results: Results, name: str, metric: str) -> str:
    if metric not in results[name]:
        return ""
    multiple = ratio(case, results, name, metric) if metric in {"rate", "rows", "per_cpu", *case.ratios} else None
    return format(results[name][metric], METRICS[metric].form) + ("" if multiple is None else f" ({multiple:.2f}x)")


def summarise(cases: Mapping[str, Case], results: Mapping[str, Results]) -> str:
    judged = [(name, *verdict) for name in results for verdict in verdicts(cases[name], results[name])]
    missed = [f"- {name}: {text}" for name, text, is_met in judged if not is_met]
    return "\n".join(
        [f"{len(judged) - len(missed)} of {len(judged)} targets met.{' Missed:' if missed else ''}", *missed]
    )
