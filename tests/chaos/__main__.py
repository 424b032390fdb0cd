"""`make chaos`: the long run, on three brokers."""

import random
import tempfile
from dataclasses import astuple
from pathlib import Path

import click
from rich import print
from rich.table import Table

from tests.chaos.rig import FAULTS, MODES, Rig


@click.command()
@click.option("--requests", default=1_000_000, help="For each mode.")
@click.option("--faults", default=50)
@click.option("--seed", default=0)
@click.option("--mode", "modes", type=click.Choice(list(MODES)), multiple=True, default=list(MODES)[:2])
@click.option("--protocol", type=click.Choice(["classic", "consumer"]), default="classic")
@click.option("--keep", type=click.Path(path_type=Path), help="A new folder to keep the logs and data in.")
def main(requests, faults, seed, modes, protocol, keep):
    schedule = ((FAULTS + FAULTS[:3]) * faults)[:faults]
    random.Random(seed).shuffle(schedule)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Rig(keep or Path(scratch), modes, brokers=3, workers=3, seed=seed, protocol=protocol) as rig,
    ):
        verdicts = rig.run(requests, schedule)
    table = Table("mode", "faults", "requests", "lost", "repeated", "wrong", "out of order")
    for mode, verdict in verdicts.items():
        table.add_row(mode, str(faults), *(f"{count:,}" for count in astuple(verdict)))
    recoveries = Table("outage", "times", "slowest recovery")
    for outage, seconds in sorted(rig.recoveries.items()):
        recoveries.add_row(outage, str(len(seconds)), f"{max(seconds):.1f} s")
    print(table, recoveries)
    if any(
        v.lost or v.wrong or v.out_of_order or (v.repeated and mode == "exactly_once") for mode, v in verdicts.items()
    ):
        raise click.ClickException("a promise was broken")


main()
