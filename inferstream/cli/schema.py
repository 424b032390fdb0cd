"""`inferstream schema`."""

from pathlib import Path

import click

from inferstream.errors import SetupError
from inferstream.schemas.names import unknown


@click.command()
@click.argument("name", required=False)
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="Write files into this folder.")
def command(name: str | None, out: Path | None) -> None:
    """Print the JSON Schema of a request, a reply or a task.

    Without NAME it lists the names or, with --out, writes them all.
    """
    from inferstream.tools.reference.json_schemas import NAMES, json_schema

    if name and name not in NAMES:
        raise SetupError(unknown("schema", name, NAMES))
    if not out:
        return click.echo(json_schema(name) if name else "\n".join(NAMES), nl=not name)
    try:
        out.mkdir(parents=True, exist_ok=True)
        for each in [name] if name else NAMES:
            (out / f"{each}.json").write_bytes(json_schema(each))
    except OSError as error:
        raise SetupError(f"cannot write into {out}: {error.strerror}") from error
