"""`inferstream demo`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from inferstream.local import check_machine

if TYPE_CHECKING:
    from rich.console import Console
    from rich.text import Text

    from inferstream.local.tour import Tour


@click.command()
def command() -> None:
    """Try real models on a local Kafka, Triton and worker.

    Classifies photographs, matches sentences by meaning and sends one bad request, then stops all that it started.
    The first run downloads the servers and the models into your cache folder.
    """
    check_machine()
    from rich.console import Console

    from inferstream.local.process import interrupt_on_signals
    from inferstream.local.stack import local_stack
    from inferstream.local.tour import take_tour

    interrupt_on_signals()
    console = Console(highlight=False)
    with local_stack() as stack:
        tour = take_tour(stack.worker.settings())
        _show_photographs(console, tour)
        _show_sentences(console, tour)
        _show_mistake(console, tour)
    console.print(
        f"\n{tour.requests} requests went through Kafka and Triton, and each got its reply.\n"
        "To keep this stack up and send your own: [bold]inferstream dev"
    )


def _show_photographs(console: "Console", tour: "Tour") -> None:
    from rich.console import Group
    from rich.table import Table

    from inferstream.local.models import DEMO_DEPTH, PHOTOGRAPHS, photographs

    console.print(f"\n[bold]What is in the photograph?[/] [dim]ResNet-{DEMO_DEPTH}, task = classification\n")
    table = Table(box=None, show_header=False, padding=(0, 0, 1, 2))
    for path in photographs():
        scores = [f"{top.category:<18} {top.score:4.0%} {_bar(top.score)}" for top in tour.classes[path.name]]
        caption = Group(f"[bold]{path.name}[/] [dim]{PHOTOGRAPHS[path.name]}", *scores)
        table.add_row(*([_thumbnail(path)] if console.color_system and not console.no_color else []), caption)
    console.print(table)


def _show_sentences(console: "Console", tour: "Tour") -> None:
    console.print("[bold]Which help article answers the question?[/] [dim]all-MiniLM-L6-v2, task = embedding\n")
    for question, (article, cosine) in tour.matches.items():
        console.print(f"  {question:<21} → {article:<37} [dim]cosine[/] {cosine:.2f}")


def _show_mistake(console: "Console", tour: "Tour") -> None:
    from rich.markup import escape

    console.print("\n[bold]And a bad request?[/] [dim]it gets an error event, and harms no other\n")
    console.print(f"  [red]{tour.error.code}[/]: {escape(tour.error.message)}")
    console.print(f"  Its {len(tour.dead_letter)} bytes are kept as a dead letter.")


def _bar(fraction: float) -> str:
    return f"[green]{'━' * round(20 * fraction)}[/]"


def _thumbnail(path: Path, width: int = 20, lines: int = 7) -> "Text":
    """The picture in half blocks: a cell shows one pixel in its foreground and the one below in its background."""
    import numpy as np
    from PIL import Image, ImageOps
    from rich.text import Text

    with Image.open(path) as image:
        pixels = np.asarray(ImageOps.fit(image.convert("RGB"), (width, 2 * lines), centering=(0.5, 0)))
    return Text("\n").join(
        Text.assemble(*(("▀", f"#{a.tobytes().hex()} on #{b.tobytes().hex()}") for a, b in zip(*pair, strict=True)))
        for pair in pixels.reshape(lines, 2, width, 3)
    )
