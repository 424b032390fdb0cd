"""`inferstream init`."""

import os
from pathlib import Path

import click

from inferstream.cli import DEFAULT_CONFIG
from inferstream.errors import SetupError


@click.command(context_settings={"show_default": True})
@click.option(
    "--config",
    "path",
    type=click.Path(dir_okay=False, readable=False, allow_dash=True, path_type=Path),
    default=DEFAULT_CONFIG,
    help="The file to write, or - for standard output.",
)
@click.option("--triton", metavar="HOST:PORT", show_default="127.0.0.1:8001", help="Triton's gRPC address.")
@click.option("--kafka", metavar="HOST:PORT", show_default="127.0.0.1:9092", help="The brokers, which are not called.")
@click.option("--force", is_flag=True, help="Replace the file if it exists. The new one has a new group.")
def command(path: Path, triton: str | None, kafka: str | None, force: bool) -> None:
    """Write a commented configuration for the models that a Triton serves.

    Each model takes and returns tensors at first; the tasks that would fit it are listed in comments. For a secured
    Triton, set variables such as INFERSTREAM_TRITON__TLS__CA; they are used but not written.
    """
    is_file = str(path) != "-"
    if is_file and not force and os.path.lexists(path):
        raise SetupError(f"{path} exists; name another file with --config, or replace it with --force")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")

    from inferstream.config.loading import load_config
    from inferstream.tools.catalog.starter import draft

    config = load_config(os.devnull, flags={"triton.url": triton, "kafka.bootstrap_servers": kafka})
    text, models = draft(config, path.absolute().parent.name)
    if not is_file:
        return click.echo(text, nl=False)
    try:
        with path.open("w" if force else "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from error
    click.echo(f"Wrote {path} for {', '.join(map(ascii, models))}. Next, run `inferstream doctor`.", err=True)
