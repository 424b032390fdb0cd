"""Figures as tables, with their ratios and targets."""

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
    "per_cpu": Metric("Per CPU second", ",.0f"),
    "memory": Metric("Peak MiB", ",.0f", False),
    "growth": Metric("Memory growth, %", ".1f", False),
    "mean": Metric("Mean delay, ms", ".2f", False),
    "p99": Metric("p99, ms", ".0f", False),
    "busy": Metric("Model busy, %", ".1f"),
    "batch": Metric("Mean batch", ".1f"),
    "window": Metric("Seconds", ".1f"),
}


def ratio(case: Case, results: Results, name: str, metric: str) -> float | None:
    """A trial's figure as a multiple of the second trial's."""
    baseline = results.get([*case.trials, ""][1], {}).get(metric)
    return results[name][metric] / baseline if baseline and metric in results.get(name, {}) else None


def verdicts(case: Case, results: Results) -> list[tuple[str, bool]]:
    """Each target that these results can judge, and whether it is met."""
    subject = next(iter(case.trials))
    judged = [(m, ratio(case, results, subject, m), target, "x") for m, target in case.ratios.items()]
    judged += [(m, results.get(subject, {}).get(m), target, "") for m, target in case.limits.items()]
    found = []
    for metric, value, target, unit in judged:
        if value is not None:
            heading, form, more_is_better = METRICS[metric]
            text = f"{heading}: {value:{'.2f' if unit else form}}{unit}, target {target:g}{unit}"
            found.append((text, value >= target if more_is_better else value <= target))
    return found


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
    multiple = ratio(case, results, name, metric) if metric in {"rate", "per_cpu", *case.ratios} else None
    return format(results[name][metric], METRICS[metric].form) + ("" if multiple is None else f" ({multiple:.2f}x)")
