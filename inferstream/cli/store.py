"""`inferstream store`."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import IO, Any

import click

from inferstream.cli import config_option, parsed_by
from inferstream.errors import SetupError
from inferstream.schemas.units import Duration
from inferstream.store import Damaged, Missing, Store, digest_of


def _with_store(use: Callable[..., None]) -> Callable[..., None]:
    @config_option
    @click.option("--url", metavar="FOLDER|s3://BUCKET/PREFIX", help="A store to use in place of the configured one.")
    @wraps(use)
    def run(config_path: Path, url: str | None, **arguments: Any) -> None:
        if url is not None:
            return use(Store(url), **arguments)

        from inferstream.config.loading import load_config

        config = load_config(config_path).store
        if config.url is None:
            raise SetupError(f'{config_path} names no store; add url = "./store" under [store], or give --url')
        use(Store(config.url, config.endpoint), **arguments)

    return run


@parsed_by
def _ref(text: str) -> str:
    return f"sha256:{digest_of(text.strip())}"


@click.group()
def command() -> None:
    """Keep content that requests and replies refer to by hash."""


@command.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@_with_store
def put(store: Store, files: tuple[str, ...]) -> None:
    """Store files, or standard input for -, and print each one's sha256:<hex>."""
    from concurrent.futures import ThreadPoolExecutor

    piped = click.get_binary_stream("stdin").read() if "-" in files else b""
    with ThreadPoolExecutor(8) as threads:  # Each put waits for the disk or the server.
        for ref in threads.map(lambda file: store.put(piped) if file == "-" else store.put_file(file), files):
            click.echo(ref)


@command.command()
@click.argument("ref", type=_ref)
@click.option("-o", "--output", type=click.File("wb", lazy=True), default="-", help="A file to write it to.")
@_with_store
def get(store: Store, ref: str, output: IO[bytes]) -> None:
    """Print content, once it has been checked against its hash."""
    content = store.get(ref)
    output.write(content)


@command.command()
@click.argument("refs", nargs=-1, type=_ref)
@_with_store
def verify(store: Store, refs: tuple[str, ...]) -> None:
    """Check the named content, or all, against its hash. Exits with 1 if any is missing or damaged."""
    if not (refs := refs or tuple(entry.ref for entry in store.entries())):
        raise SetupError(f"found no content in {store.url}")
    is_sound = True
    for ref in refs:
        try:
            store.verify(ref)
            click.echo(f"{ref} ok")
        except (Missing, Damaged) as error:
            click.echo(f"{ref} {type(error).__name__.lower()}")
            is_sound = False
    if not is_sound:
        raise SystemExit(1)


@command.command()
@click.option("--older-than", type=parsed_by(Duration.parse), metavar="AGE", required=True, help="Such as 7d or 12h.")
@click.option("--dry-run", is_flag=True, help="Only print what would be removed.")
@_with_store
def prune(store: Store, older_than: float, dry_run: bool) -> None:
    """Remove the content last put longer ago than that, and print its references.

    Choose an age above the retention of the topics whose records refer to it.
    """
    sizes = []
    for entry in store.prune(older_than, dry_run=dry_run):
        click.echo(entry.ref)
        sizes.append(entry.size)
    click.echo(f"{'Would remove' if dry_run else 'Removed'}: {len(sizes)}, with {sum(sizes):,} bytes.", err=True)
