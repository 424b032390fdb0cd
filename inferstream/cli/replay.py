"""`inferstream replay`."""

import math
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

import click

from inferstream.cli import config_option
from inferstream.cli._text import print_table

if TYPE_CHECKING:
    from inferstream.streams.destination import Destination
    from inferstream.tools.replay.comparison import Summary
    from inferstream.tools.replay.session import Session

_BELOW_THRESHOLD, _INTERRUPTED = 3, 130
_LINE_SECONDS = 5
_Count = click.IntRange(0, 2**62)
_File = click.Path(dir_okay=False, path_type=Path, allow_dash=True)


class _Number(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number", param, ctx)
        return number


def _share(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    number: float = click.FLOAT(text.removesuffix("%"), option, context)
    share = round(number / 100, 12) if text.endswith("%") else number
    if not 0 <= share <= 1:
        raise click.BadParameter("write a share such as 0.995 or 99.5%")
    return share


@click.command()
@config_option
@click.option("--to", metavar="TOPIC", help="Write the replies to this topic, which is created if need be.")
@click.option("--output", "-o", type=_File, help="Write them to this JSON Lines file; - is standard output.")
@click.option("--compare", nargs=2, metavar="BASELINE CANDIDATE", help="Compare two models, each NAME[:VERSION].")
@click.option("--model", metavar="NAME[:VERSION]", help="Run the requests on this model, whichever they name.")
@click.option("--since", metavar="WHEN", help="Start at this time: 2027-01-31T14:00Z, local 2027-01-31 14:00, or 2h.")
@click.option("--until", metavar="WHEN", help="End before this time.")
@click.option("--from-offset", type=_Count, metavar="N", help="Start at this offset of each partition.")
@click.option("--until-offset", type=_Count, metavar="N", help="End before this offset.")
@click.option("--topic", multiple=True, metavar="TOPIC", help="Read this topic, not all that the worker reads.")
@click.option("--source", multiple=True, metavar="NAME", help="Read this source; with --topic, from that archive.")
@click.option("--partition", multiple=True, type=_Count, metavar="N", help="Read only this partition.")
@click.option("--only", multiple=True, metavar="MODEL", help="Take only the requests that were for this model.")
@click.option("--partial", is_flag=True, help="Accept a start that is older than the retained log.")
@click.option("--name", metavar="NAME", help="Name the replay, to resume it or to share it among processes.")
@click.option("--rate", type=_Number(0.001, 10**9), metavar="N", help="At most N requests a second.")
@click.option("--dry-run", is_flag=True, help="Only show the range.")
@click.option("--report", type=_File, help="With --compare: also write this HTML page.")
@click.option("--json", "as_json", is_flag=True, help="With --compare: print the result as JSON.")
@click.option("--tolerance", type=_Number(0), metavar="X", help="With --compare: the distance that agrees.")
@click.option(
    "--min-agreement", callback=_share, metavar="SHARE", help="With --compare: exit with 3 below this, such as 99%."
)
def command(
    config_path: Path,
    output: Path | None,
    compare: tuple[str, str] | None,
    partial: bool,
    name: str | None,
    rate: float | None,
    dry_run: bool,
    **options: Any,
) -> None:
    """Run a range of the log again, and exit.

    Live offsets, reply topics and dead letters are not touched. Ctrl-C stops it so that it can be resumed.
    """
    judging = {key: options.pop(key) for key in ("report", "as_json", "tolerance", "min_agreement")}
    destinations = sum(value is not None for value in (options["to"], output, compare))
    if destinations > 1 or not (destinations or dry_run or name):
        raise click.UsageError("give one of --to TOPIC, --output FILE and --compare BASELINE CANDIDATE")
    if compare and (name or options["model"]):
        raise click.UsageError("--compare names its models and runs in one process; leave out --model and --name")
    if not compare and any(value is not None and value is not False for value in judging.values()):
        raise click.UsageError("--report, --json, --tolerance and --min-agreement need --compare")

    from inferstream.config.loading import load_config
    from inferstream.streams.log_reader import explained
    from inferstream.telemetry import logs
    from inferstream.tools.replay.order import Order
    from inferstream.tools.replay.session import Session

    config = load_config(config_path)
    logs.set_up("warning")
    logs.hide_secrets(config)
    options |= {key: tuple(sorted(set(values))) for key, values in options.items() if type(values) is tuple}
    with explained(config.kafka):
        session = Session(config, Order(**options), name=name, compare=compare, is_partial=partial)
        if not dry_run and (session.plan.order.to is None) == (output is None and compare is None):
            raise click.UsageError(f"the replay {name} needs {'no' if output else '--to TOPIC or'} --output FILE")
        _print_plan(session, err=not dry_run)
        if dry_run:
            return
        if compare:
            _compare(session, rate, **judging)
        else:
            _replay(session, output, rate)


def _print_plan(session: "Session", *, err: bool) -> None:
    plan, left = session.plan, sum(map(len, session.left.values()))
    rows = [[topic, str(n), str(r.start), str(r.stop), len(r)] for (topic, n), r in plan.ranges.items() if r]
    if rows:
        print_table([["TOPIC", "PARTITION", "FROM", "UNTIL", "RECORDS"], *rows], align="<>>>>", err=err)
    total = f"{plan.size:,} records{plan.period}" if rows else f"The range is empty{plan.period}"
    click.echo(f"{total}." if session.is_new else f"{total}; {left:,} are left of the replay {session.name}.", err=err)


def _replay(session: "Session", path: Path | None, rate: float | None) -> None:
    from inferstream.tools.replay.outputs import JsonLines

    output = JsonLines(path, session.config.limits, is_new=session.is_new) if path else None
    if not session.left:
        return
    session.begin()
    resume = f"--name {session.name}"
    click.echo(f"To resume this replay, or to share it, repeat the command with {resume}", err=True)
    began = time.monotonic()
    is_complete = _run(session, output, rate)
    answered, failed = (sum(getattr(t, count) for t in session.tallies.values()) for count in ("answered", "failed"))
    totals = f"{answered - failed:,} results and {failed:,} errors in {time.monotonic() - began:.1f} s"
    click.echo(f"Done: {totals}." if is_complete else f"Interrupted after {totals}; resume with {resume}", err=True)
    if not is_complete:
        sys.exit(_INTERRUPTED)


def _compare(
    session: "Session",
    rate: float | None,
    report: Path | None,
    as_json: bool,
    tolerance: float | None,
    min_agreement: float | None,
) -> None:
    import msgspec

    from inferstream.tools.replay import page

    comparison, is_complete = session.open_comparison(tolerance), True
    if report:
        page.clear(report)
    if session.left:
        session.begin()
        is_complete = _run(session, comparison, rate)
    summary = comparison.finish(session.tallies, is_complete=is_complete)
    if as_json:
        click.echo(msgspec.json.encode(summary))
    else:
        _print_summary(summary)
    if report:
        page.write(report, comparison, min_agreement)
    if not is_complete:
        click.echo("Interrupted: only a part of the range was compared.", err=True)
        sys.exit(_INTERRUPTED)
    if session.left and not (summary.compared or summary.both_failed):
        click.echo("No request in the range is for these models; say whose to use with --only MODEL.", err=True)
    if min_agreement is not None and not summary.meets(min_agreement):
        click.echo(f"Failed: {summary.percentage} agree, and --min-agreement is {min_agreement * 100:g}%.", err=True)
        sys.exit(_BELOW_THRESHOLD)


def _print_summary(summary: "Summary") -> None:
    rows = [
        ("Agreement", f"{summary.percentage} ({summary.agreed:,} of {summary.compared:,})"),
        ("Rule", f"two answers agree if {summary.rule}"),
        ("Distance", f"mean {summary.mean_distance:.3g}, largest {summary.largest_distance:.3g}: {summary.measure}"),
        ("Objects", summary.objects and f"{summary.matched_objects:,} of {summary.objects:,} matched"),
        ("Failed", f"{summary.one_failed:,} on one side, which differ; {summary.both_failed:,} on both, left out"),
    ]
    print_table([row for row in rows if row[1]], align="<<")
    click.echo()
    print_table([["", "BASELINE", "CANDIDATE"], *([label, *cells] for label, cells in summary.rows())], align="<>>")
    if summary.changes:
        click.echo()
        print_table([["REQUESTS", "DIFFERENCE"], *((n, change) for change, n in summary.changes.items())], align="><")
    if summary.worst:
        click.echo()
        cases = [
            [c.source, str(c.id)[:40], "yes" if c.agrees else "no", f"{c.distance:.3g}", c.note] for c in summary.worst
        ]
        print_table([["WORST CASES", "ID", "AGREES", "DISTANCE", "HOW"], *cases], align="<<<><")


def _run(session: "Session", destination: "Destination | None", rate: float | None) -> bool:
    from inferstream.app import process

    stop = Event()

    def interrupt(number: int, _: object) -> None:
        stop.set()
        signal.signal(number, signal.SIG_DFL)  # A second one ends it at once.

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, interrupt)
    process.tune(session.config)
    with _progress(session.plan.size) as on_progress:
        return session.run(destination, rate, stop, on_progress)


@contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and elsewhere a line now and then."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    from inferstream.telemetry import logs

    console = Console(stderr=True)
    bar = Progress(
        BarColumn(), TextColumn("{task.description}"), console=console, transient=True, redirect_stdout=False
    )
    tasks: list[Any] = []
    print_at = time.monotonic() + _LINE_SECONDS

    def on_progress(done: int) -> None:
        nonlocal print_at
        if not tasks:  # What was done before this process began says nothing of the speed.
            tasks.append(bar.add_task("", total=total, completed=done))
        bar.update(tasks[0], completed=done)
        speed, left = bar.tasks[0].speed, bar.tasks[0].time_remaining
        text = f"{done:,} of {total:,}" + (f", {speed:,.0f} a second, {timedelta(seconds=left)} left" if left else "")
        bar.update(tasks[0], description=text)
        if not console.is_terminal and time.monotonic() > print_at:
            print_at += _LINE_SECONDS
            click.echo(text, err=True)

    if console.is_terminal:
        with bar:
            logs.set_up("warning")  # The bar has taken over standard error, to keep lines above itself.
            yield on_progress
    else:
        yield on_progress
