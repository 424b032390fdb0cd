"""`make chaos`: the long run, on three brokers, once for each group protocol."""

import random
import tempfile
from pathlib import Path

import click
import rich
from rich.table import Table

from tests.chaos.checker import FINDINGS
from tests.chaos.deployment import EXITED
from tests.chaos.rig import CHECKOUT, FAULTS, MODES, Rig
from tests.chaos.traffic import BURSTS

PROTOCOLS = ["classic", "consumer"]


def draw(chance, names, count):
    """Every name comes once before any comes again."""
    return [name for _ in range(count) for name in chance.sample(names, len(names))][:count]


def report(protocol, verdicts, recoveries):
    table = Table("", *verdicts, title=f"group protocol {protocol}")
    table.add_row("requests", *(f"{verdict.requests:,}" for verdict in verdicts.values()))
    for finding in (*FINDINGS, EXITED):
        table.add_row(finding, *(f"{verdict.findings[finding]:,}" for verdict in verdicts.values()))
    table.add_row("peak memory, times the limit", *(f"{verdict.memory:.2f}" for verdict in verdicts.values()))
    times = Table("fault", "times", "slowest catching up")
    for fault, seconds in sorted(recoveries.items()):
        times.add_row(fault, str(len(seconds)), f"{max(seconds):.1f} s")
    rich.print(table, times)
    for mode, verdict in verdicts.items():
        for line in verdict.broken_promises():
            print(f"{mode}: {line}")


def several(flag, name, choices, default=None):
    kind = click.Choice(list(choices))
    return click.option(flag, name, type=kind, multiple=True, default=default or list(choices), help="May be repeated.")


@click.command()
@click.option("--requests", default=1_000_000, help="For each mode, besides those of the bursts.")
@click.option("--faults", "count", type=click.IntRange(1), default=50)
@click.option("--seed", default=0)
@several("--mode", "modes", MODES, default=list(MODES)[:2])
@several("--protocol", "protocols", PROTOCOLS)
@several("--fault", "faults", FAULTS)
@several("--burst", "bursts", BURSTS)
@click.option("--brokers", type=click.IntRange(1), default=3)
@click.option("--workers", type=click.IntRange(1), default=3, help="For each mode.")
@click.option(
    "--checkout",
    type=click.Path(exists=True, resolve_path=True, path_type=Path),
    default=CHECKOUT,
    help="Another copy of this repository, to run the workers from.",
)
@click.option("--keep", type=click.Path(path_type=Path), help="A new folder to keep the logs and all records in.")
def main(requests, count, seed, modes, protocols, faults, bursts, keep, checkout, **sizes):
    if not (checkout / "inferstream/__main__.py").exists():
        raise click.BadParameter(f"{checkout} has no package inferstream", param_hint="--checkout")
    chance = random.Random(seed)
    steps = list(zip(draw(chance, bursts, count), draw(chance, faults, count), strict=True))
    is_broken = False
    for protocol in protocols:
        options = {"seed": seed, "protocol": protocol, "checkout": checkout, "keeps_records": bool(keep)}
        with (
            tempfile.TemporaryDirectory() as scratch,
            Rig((keep or Path(scratch)) / protocol, modes, **sizes, **options) as rig,
        ):
            verdicts = rig.run(requests, bursts[0], steps)
        report(protocol, verdicts, rig.recoveries)
        is_broken |= any(verdict.broken_promises() for verdict in verdicts.values())
    if is_broken:
        raise click.ClickException("a promise was broken")


main()
