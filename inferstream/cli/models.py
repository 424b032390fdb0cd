"""`inferstream models`."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from inferstream.cli import DEFAULT_CONFIG, config_option
from inferstream.cli._text import print_table
from inferstream.errors import SetupError

if TYPE_CHECKING:
    from inferstream.config.tables import Config
    from inferstream.triton.control import Control

Row = dict[str, Any]

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
_url_option = click.option("--url", metavar="HOST:PORT", help="Triton's gRPC address, in place of those configured.")


def _server_options(function: Callable[..., None]) -> Callable[..., None]:
    return config_option(_url_option(_json_option(function)))


def _given(name: str) -> Any:
    """An option's value, whether it was written before the subcommand or after."""
    context = click.get_current_context()
    for place in filter(None, (context, context.parent)):
        if place.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            return place.params[name]
    return None


def _print_table(rows: list[Row]) -> None:
    if not rows:
        return click.echo("There are none.", err=True)
    columns = [key for key in rows[0] if key != "server" or len({row[key] for row in rows}) > 1]
    cells = [[_cell(row[key]) for key in columns] for row in rows]
    print_table([list(map(str.upper, columns)), *cells], align="<" * len(columns))


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "; ".join(value) if isinstance(value, list) else "" if value is None else str(value)


def _print(rows: list[Row], as_text: Callable[[list[Row]], None] = _print_table) -> None:
    if _given("as_json"):
        click.echo(json.dumps(rows, indent=2))
    else:
        as_text(rows)


def _ask_each_server(
    ask: Callable[["Control", "Config"], list[Any]], as_text: Callable[[list[Row]], None] = _print_table
) -> list[Row]:
    """Prints the answers. A server that fails does not keep the others from being asked."""
    import msgspec

    from inferstream.config.loading import load_config
    from inferstream.triton.control import Control

    path = _given("config_path") or (DEFAULT_CONFIG if DEFAULT_CONFIG.exists() else os.devnull)
    config = load_config(path, flags={"triton.url": _given("url")})
    rows, failures = [], []
    for server in config.triton.url:
        try:
            with Control(server, config.triton) as control:
                rows += [{"server": server, **answer} for answer in msgspec.to_builtins(ask(control, config))]
        except SetupError as error:
            failures.append(str(error))
    if len(failures) < len(config.triton.url):
        _print(rows, as_text)
    if failures:
        raise SetupError("\n".join(failures))
    return rows


@click.group(invoke_without_command=True)
@_server_options
def command(**_: Any) -> None:
    """List, inspect, load and unload Triton's models."""
    context = click.get_current_context()
    if not context.invoked_subcommand:
        context.invoke(list_models)


@command.command("list")
@_server_options
def list_models(**_: Any) -> None:
    """List each version of each model, with its state and the reason for it."""
    _ask_each_server(lambda control, _: control.index())


@command.command()
@_server_options
def status(**_: Any) -> None:
    """Say whether each server is live and ready. Exits with 1 unless all are."""
    if not all(health["ready"] for health in _ask_each_server(lambda control, _: [control.health()])):
        raise SystemExit(1)


@command.command()
@click.argument("name")
@_server_options
def load(name: str, **_: Any) -> None:
    """Load a model, or take up its new versions without interrupting it."""
    _ask_each_server(lambda control, config: control.load(config.in_triton(name)))


@command.command()
@click.argument("name")
@_server_options
def unload(name: str, **_: Any) -> None:
    """Unload all versions of a model. Its requests wait until it is loaded again."""
    _ask_each_server(lambda control, config: control.unload(config.in_triton(name)))


def _print_details(models: list[Row]) -> None:
    for model in models:
        click.echo(f"{model['name']} at {model['server']}\n")
        _print_table([{key: state[key] for key in ("version", "state", "reason")} for state in model["versions"]])
        if not (signature := model["signature"]):
            click.echo(f"\nLoad it to see its signature: inferstream models load {model['name']}")
            continue
        limit = signature["max_batch"]
        click.echo(f"\nBatches of up to {limit}; dims leave out that axis.\n" if limit else "\nNo batching.\n")
        _print_table(
            [
                {
                    "tensor": side + (" (optional)" if spec["optional"] else ""),
                    "name": spec["name"],
                    "datatype": spec["datatype"],
                    "dims": str(list(spec["dims"])),
                    "range": [
                        f"{list(bounds['min'])} to {list(bounds['max'])}"
                        for profile in signature["profiles"]
                        if side == "input" and (bounds := profile.get(spec["name"]))
                    ],
                }
                for side in ("input", "output")
                for spec in signature[f"{side}s"]
            ]
        )
        click.echo("\nCodecs that fit these shapes:\n")
        _print_table(model["fits"])
        for table, misfit in model["configured"].items():
            click.echo(f"\n[models.{table}] " + (f"does not fit: {misfit}" if misfit else "fits."))


@command.command()
@click.argument("name")
@_server_options
def show(name: str, **_: Any) -> None:
    """Show a model's versions and signature, and which codecs fit it."""
    from inferstream.tools.catalog.details import details_of

    _ask_each_server(lambda control, config: [details_of(name, control, config)], _print_details)


@command.command()
@click.argument("repository", type=click.Path(path_type=Path))
@_json_option
def verify(repository: Path, as_json: bool) -> None:
    """Check the files in REPOSITORY against their manifests. Exits with 1 if any differ."""
    import msgspec

    from inferstream import engines

    findings = engines.verify(repository)
    _print(msgspec.to_builtins(findings))
    if damaged := [f"{finding.model} version {finding.version}" for finding in findings if finding.state == "damaged"]:
        raise SetupError(f"not as built: {', '.join(damaged)}; restore the files, or build again")
