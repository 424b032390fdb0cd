"""Tables that hold callers' text."""

from collections.abc import Iterable, Sequence

import click

from inferstream.schemas.plain import printable


def print_table(rows: Iterable[Sequence[object]], *, align: str, err: bool = False) -> None:
    """`align` has a `<` or a `>` for each column."""
    cells = [[printable(f"{cell:,}" if type(cell) is int else str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map("{:{}{}}".format, row, align, widths)).rstrip(), err=err)
