"""`inferstream doctor`."""

import logging
import os
from collections import Counter
from pathlib import Path

import click

from inferstream.cli import config_option

_COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}


@click.command()
@config_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each finding.")
def command(config_path: Path, as_json: bool) -> None:
    """Check a set-up, and say how to mend each fault.

    It checks the configuration, Kafka and the credentials, topics and their size limits, the group, Triton, each model
    against its task, shared memory and the store. It is safe beside running workers. The exit status is 1 if it finds
    a fault; warnings alone leave it 0.
    """
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # The libraries would say, less clearly, what the findings do.
    logging.disable()
    click.get_current_context().call_on_close(lambda: logging.disable(logging.NOTSET))

    import msgspec

    from inferstream.schemas.plain import printable
    from inferstream.tools.doctor import examine

    counts: Counter[str] = Counter()
    for finding in examine(config_path):
        counts[finding.status] += 1
        status = click.style(finding.status.ljust(7), _COLOURS[finding.status])
        text = printable(f"{finding.subject}: {finding.message}")
        click.echo(msgspec.json.encode(finding) if as_json else f"{status}  {text}")
    click.echo(f"Faults: {counts['fault']}. Warnings: {counts['warning']}.", err=True)
    raise SystemExit(1 if counts["fault"] else 0)
