"""The charts of the manual, on a ground that suits light and dark pages."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from benchmarks.cases import HEADLINE
from benchmarks.report import Results

_NAMES = {
    "hand_loop": "Hand-written Python loop",
    "bytewax": "Bytewax",
    "quix": "Quix Streams",
    "faust": "Faust",
    "java_loop": "Hand-written Java loop",
    "flink": "Flink, hand-written operator",
}
_OURS, _OTHERS = "#1f6feb", "#a8b1bb"
_COLOURS = {"inferstream": _OURS, "bytewax": "#d9822b", "hand_loop": "#6e7781"}
_STYLE = {
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _OTHERS,
    "svg.hashsalt": "inferstream",  # the same figures give the same file
}


def save(results: Mapping[str, Results], folder: Path) -> Iterator[Path]:
    """Writes each chart for which all cases were run."""
    for name, cases, draw in ("throughput", HEADLINE, _throughput), ("delay", ["load"], _delay):
        if all(results.get(case) for case in cases):
            with matplotlib.rc_context(_STYLE):
                draw(results).savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})
            yield folder / f"{name}.svg"


def _throughput(results: Mapping[str, Results]) -> Figure:
    figure = Figure((11, 5.6), layout="constrained")
    rows = figure.subplots(2, len(HEADLINE), sharey=True)
    for row, (metric, unit) in zip(rows, [("rate", "requests a second"), ("per_cpu", "per CPU second")], strict=True):
        for axes, (name, case) in zip(row, HEADLINE.items(), strict=True):
            values = [figures[metric] for figures in results[name].values()]
            colours = [_OURS if label == "inferstream" else _OTHERS for label in results[name]]
            bars = axes.barh([_NAMES.get(label, label) for label in results[name]], values, 0.7, color=colours)
            axes.bar_label(bars, fmt="{:,.0f}", padding=3)
            axes.set(xlim=(0, 1.3 * max(values)), xticks=[], title=case.title if metric == "rate" else "")
            axes.set_xlabel(unit, loc="left", color="#57606a")
            axes.spines["bottom"].set_visible(False)
            axes.tick_params(length=0)
    rows[0, 0].invert_yaxis()
    figure.get_layout_engine().set(hspace=0.08)
    return figure


def _delay(results: Mapping[str, Results]) -> Figure:
    figure = Figure((10, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (metric, title) in zip(panels, [("mean", "Mean delay"), ("p99", "99th percentile")], strict=True):
        for name, colour in _COLOURS.items():
            if points := [(f["load"], f[metric]) for label, f in results["load"].items() if label.startswith(name)]:
                axes.loglog(*zip(*points, strict=True), "o-", color=colour, label=_NAMES.get(name, name))
        axes.set(title=f"{title}, from request to reply in Kafka", xlabel="requests a second")
        axes.grid(color="#eaeef2", which="both")
        for axis, marks in (axes.xaxis, (1, 3)), (axes.yaxis, (1, 2, 5)):
            axis.set_major_locator(LogLocator(subs=marks))
            axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
            axis.set_minor_formatter(NullFormatter())
    panels[0].set_ylabel("ms")
    panels[0].legend(frameon=False, loc="upper left")
    return figure
