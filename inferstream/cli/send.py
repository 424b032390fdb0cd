"""`inferstream send`."""

import gc
import io
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import click

from inferstream.cli import config_option, parsed_by
from inferstream.errors import SetupError
from inferstream.schemas.units import Duration

_note = partial(click.echo, err=True)


@parsed_by
def _parameter(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"expected NAME=VALUE, such as top_k=5, not {text!r}")
    with suppress(ValueError):
        return name, json.loads(value)
    return name, value


@parsed_by
def _encoding(name: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(), name).encoding
    except LookupError as error:
        raise ValueError(error) from None


@click.command()
@click.argument("model")
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, allow_dash=True, path_type=Path))
@config_option
@click.option("-p", "--param", "params", type=_parameter, multiple=True, metavar="NAME=VALUE", help="Such as top_k=5.")
@click.option("--draw", type=click.Path(file_okay=False, path_type=Path), help="Save pictures of the results here.")
@click.option("--column", "columns", multiple=True, metavar="[INPUT=]A,B", help="The columns of a table to send.")
@click.option("--id", "id_column", metavar="COLUMN", help="The column that names each row.  [default: id]")
@click.option("--decimal", type=click.Choice(".,"), help="The decimal mark, where a table leaves it in doubt.")
@click.option("--encoding", type=_encoding, metavar="NAME", help="For text that is neither Unicode nor Windows-1252.")
@click.option(
    "--timeout", type=parsed_by(Duration.parse), default="60s", metavar="TIME", help="For each input.  [default: 60s]"
)
@click.option("--reply-to", metavar="TOPIC", help="Have the replies sent to this topic instead of the default one.")
@click.option("--url", help="Call this worker over HTTP instead of using Kafka.")
def command(
    model: str,
    files: tuple[Path, ...],
    config_path: Path,
    params: tuple[tuple[str, Any], ...],
    draw: Path | None,
    timeout: float,
    reply_to: str | None,
    url: str | None,
    **how: Any,
) -> None:
    """Send files to MODEL[:VERSION], and print one JSON reply a line, in order.

    FILES are images, folders, .npy, JSON, JSON Lines, CSV or lines of text; - is standard input. The exit status is 1
    if any input failed.
    """
    from inferstream.client import Client, InferenceError
    from inferstream.config.loading import load_config
    from inferstream.config.tables import Config
    from inferstream.tools.send.entries import Reading, takes_of
    from inferstream.tools.send.files import check_options, list_files, read_file
    from inferstream.tools.send.sending import model_table, reply_line, send

    gc.freeze()  # Collections would otherwise walk all that was imported.
    config = Config() if url and not config_path.exists() else load_config(config_path)
    name, _, version = (model, "", "") if model in config.models or "sha256:" in model else model.partition(":")
    settings: Any = {key: value for key, value in {"url": url, "reply_to": reply_to}.items() if value}
    if url and (token := os.environ.get("INFERSTREAM_WEB__TOKEN")):
        settings["token"] = token
    count, failures, first_failure, started = 0, 0, "", time.monotonic()
    with Client(config, timeout=timeout, **settings) as client:
        table = model_table(name, config, client if url else None)
        reading = Reading(takes=takes_of(table), limit=config.limits.record, **how)
        paths = list_files(files, reading, _note)
        check_options(paths, reading)
        if draw:
            from inferstream.tools.send.gallery import Gallery

            if table.codec or table.tokenizer or table.task in ("tensor", "embedding", "text_generation"):
                raise SetupError(f"--draw is for results that can be drawn, and those of {name} cannot")
            gallery = Gallery(draw, _note)
        entries = chain.from_iterable(read_file(path, reading, _note) for path in paths)
        options = {"params": dict(params) or None, "version": version or None}
        with _flushing(), _output(paths) as show:
            for entry, outcome in send(client, name, entries, task=None if table.codec else table.task, **options):
                show(reply_line(outcome), entry.size)
                count += 1
                if isinstance(outcome, InferenceError):
                    failures += 1
                    first_failure = first_failure or f"{entry.id}: {outcome.code}: {outcome}"
                elif draw:
                    gallery.add(outcome, entry.input)
    if draw:
        _note(f"Saved {gallery.count} pictures in {draw}")
    if failures:
        raise SetupError(f"{failures} of {count} inputs failed; the first was {first_failure}")
    if not count:
        raise SetupError(f"found nothing to send in {', '.join(map(str, files))}")
    if sys.stderr.isatty():
        _note(f"{count} answered in {time.monotonic() - started:.1f} s")


@contextmanager
def _flushing() -> Iterator[None]:
    """Passes the output on many times a second. To flush each line would cost a tenth of the rate."""
    out, has_ended = sys.stdout.buffer, threading.Event()

    def keep_flushing() -> None:
        with suppress(OSError):  # The next write meets it too.
            while not has_ended.wait(0.05):
                out.flush()

    (thread := threading.Thread(target=keep_flushing)).start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()
        out.flush()


@contextmanager
def _output(paths: list[Path]) -> Iterator[Callable[[bytes, int], object]]:
    """Gives the function that prints a reply and moves the bar on by its input's size."""
    out = sys.stdout.buffer
    if not sys.stderr.isatty():
        yield lambda line, size: out.write(line)
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    columns = BarColumn(), TaskProgressColumn(), "{task.fields[count]} answered", TimeRemainingColumn()
    shares_terminal, count = sys.stdout.isatty(), 0
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=sum(path.stat().st_size for path in paths if path.is_file()) or None, count=0)

        def show(line: bytes, size: int) -> None:
            nonlocal count
            if shares_terminal:
                bar.console.out(line.decode(), end="", highlight=False)
            else:
                out.write(line)
            bar.update(task, advance=size, count=(count := count + 1))

        yield show
