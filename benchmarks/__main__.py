import signal
import sys
import tempfile
import time
import traceback
from contextlib import nullcontext, suppress
from pathlib import Path
from statistics import median

import click

from benchmarks import report
from benchmarks.cases import CASES, SUITES, Case
from benchmarks.contenders import HAS_JVM
from benchmarks.rig import Rig, serve
from benchmarks.trial import Bench
from benchmarks.workloads import WrongReplyError
from inferstream.errors import SetupError
from inferstream.local.process import interrupt_on_signals

PROFILES = Path(tempfile.gettempdir(), "inferstream-profiles")
_LISTING = "\n\n".join(f"{name}: {', '.join(cases)}" for name, cases in SUITES.items())


@click.command(epilog=f"The suites and their cases:\n\n{_LISTING}")
@click.argument("names", metavar="[CASE|SUITE|serve]...", nargs=-1, type=click.Choice([*SUITES, *CASES, "serve"]))
@click.option("--only", metavar="NAME,...", help="Run only these contenders, such as inferstream,hand_loop.")
@click.option("--scale", default=1.0, help="Multiply the number of requests by this.")
@click.option(
    "--repeat",
    default=1,
    type=click.IntRange(1),
    help="Take the median of this many rounds, in each of which every contender runs.",
)
@click.option("--minutes", default=60.0, help="How long `soak` holds its load.")
@click.option("--servers", type=click.Path(exists=True, path_type=Path), envvar="BENCH_SERVERS", help="See `serve`.")
@click.option("--profile", is_flag=True, help="Print the hottest lines of each contender, with py-spy.")
@click.option("--save", is_flag=True, help="Write the charts to docs/, and print the tables as Markdown.")
def main(
    names: tuple[str, ...],
    only: str | None,
    scale: float,
    repeat: int,
    minutes: float,
    servers: Path | None,
    profile: bool,
    save: bool,
) -> None:
    """Measure inferstream beside its rivals, and check every reply. By default, run the suite `main`.

    `serve` keeps the servers up for other runs. The exit status is 1 if a contender fails or a reply is wrong.
    """
    interrupt_on_signals()
    chosen = {case: CASES[case] for name in names or ["main"] if name != "serve" for case in SUITES.get(name, [name])}
    if not HAS_JVM:
        print("Skipping java_loop and flink: they need a JDK and Maven on PATH.", file=sys.stderr)
    results, failures = {}, []
    with nullcontext(servers) if servers else serve() as folder:
        if "serve" in names:
            print(f"export BENCH_SERVERS={folder}", flush=True)
            with suppress(KeyboardInterrupt):
                signal.pause()
        for name, case in chosen.items():
            with Bench(Rig(folder), scale, minutes) as bench:
                results[name], failed = measure(bench, name, case, only, repeat, profile)
            failures += [f"{name} ({label})" for label in failed]
            report.show(case, results[name], markdown=save)
    print(report.summarise(chosen, results))
    if save:
        from benchmarks import charts

        for chart in charts.save(results, Path(__file__).parents[1] / "docs"):
            print(f"Wrote {chart}", file=sys.stderr)
    if failures:
        sys.exit(f"Failed: {', '.join(failures)}")


def measure(
    bench: Bench, name: str, case: Case, only: str | None, repeat: int, profile: bool
) -> tuple[report.Results, list[str]]:
    """The medians, and the trials that failed. They take turns, so that a slow minute of the machine falls on all."""
    rounds = {label: [] for label in case.trials if not only or label.split()[0] in only.split(",")}
    failed = []
    for label in [*rounds] * repeat:
        if label in failed:
            continue
        bench.profile = PROFILES / f"{name}-{label}".replace(" ", "-") if profile else None
        started = time.monotonic()
        try:
            rounds[label].append(figures := case.trials[label](bench))
            outcome = ", ".join(f"{metric} {value:{report.METRICS[metric].form}}" for metric, value in figures.items())
        except Exception as error:  # the rest of a long run is still worth having
            outcome = f"FAILED: {error if isinstance(error, WrongReplyError | SetupError) else traceback.format_exc()}"
            failed.append(label)
            del rounds[label]
        print(f"{name}, {label} ({time.monotonic() - started:.0f} s): {outcome}", file=sys.stderr)
    medians = {label: {m: median(run[m] for run in runs) for m in runs[0]} for label, runs in rounds.items()}
    return medians, failed


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
