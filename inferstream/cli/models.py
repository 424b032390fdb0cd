"""`inferstream models`."""

import json
import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from inferstream.cli import config_option
from inferstream.errors import SetupError

if TYPE_CHECKING:
    from inferstream.schemas.config import Config
    from inferstream.triton.control import Control

Row = dict[str, Any]

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
_url_option = click.option("--url", metavar="HOST:PORT", help="Triton's gRPC address, in place of those configured.")


def _given(name: str) -> Any:
    """An option's value, whether it was written before the subcommand or after."""
    context = click.get_current_context()
    for place in filter(None, (context, context.parent)):
        if place.get_parameter_source(name) is ParameterSource.COMMANDLINE:
            return place.params[name]
    return None


def _print_table(rows: list[Row]) -> None:
    from rich.console import Console
    from rich.table import Table

    if not rows:
        click.echo("There are no models.", err=True)
        return
    columns = [key for key in rows[0] if key != "server" or len({row[key] for row in rows}) > 1]
    table = Table(*map(str.upper, columns), box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(_cell(row[key]) for key in columns))
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 10_000  # a pipe gets one line a row
    with console.capture() as capture:
        console.print(table)
    click.echo("\n".join(map(str.rstrip, capture.get().splitlines())))


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "; ".join(value) if isinstance(value, list) else "" if value is None else str(value)


def _print(rows: list[Row], as_text: Callable[[list[Row]], None] = _print_table) -> None:
    if _given("as_json"):
        click.echo(json.dumps(rows, indent=2))
    else:
        as_text(rows)


def _on_each_server(
    as_text: Callable[[list[Row]], None] = _print_table,
) -> Callable[[Callable[..., list[Any]]], Callable[..., None]]:
    """Makes a command of a function that takes one server. A server that fails does not keep it from the others."""

    def decorate(ask: Callable[..., list[Any]]) -> Callable[..., None]:
        @config_option
        @_url_option
        @_json_option
        @wraps(ask)
        def run(config_path: Path, url: str | None, as_json: bool, **arguments: str) -> None:
            import msgspec

            from inferstream.config import load_config
            from inferstream.triton.control import Control

            config = load_config(_given("config_path") or (config_path if config_path.exists() else os.devnull))
            servers = [_given("url")] if _given("url") else config.triton.url
            rows, failures = [], []
            for server in servers:
                try:
                    with Control(server, config.triton) as control:
                        answers = msgspec.to_builtins(ask(control, config, **arguments))
                    rows += [{"server": server, **answer} for answer in answers]
                except SetupError as error:
                    failures.append(str(error))
            if len(failures) < len(servers):
                _print(rows, as_text)
            if failures:
                raise SetupError("\n".join(failures))
            if any(row.get("ready") is False for row in rows):
                raise SystemExit(1)

        return run

    return decorate


def _in_triton(config: "Config", name: str) -> str:
    return (config.models[name].triton_model if name in config.models else None) or name


@click.group(invoke_without_command=True)
@config_option
@_url_option
@_json_option
@click.pass_context
def command(context: click.Context, /, **_: Any) -> None:
    """List, inspect, load and unload Triton's models."""
    if not context.invoked_subcommand:
        context.invoke(list_models)


@command.command("list")
@_on_each_server()
def list_models(control: "Control", config: "Config") -> list[Any]:
    """List each version of each model, with its state and the reason for it."""
    return control.index()


@command.command()
@_on_each_server()
def status(control: "Control", config: "Config") -> list[Any]:
    """Say whether each server is live and ready. Exits with 1 unless all are."""
    return [control.health()]


@command.command()
@click.argument("name")
@_on_each_server()
def load(control: "Control", config: "Config", name: str) -> list[Any]:
    """Load a model, or take up its new versions without interrupting it."""
    return control.load(_in_triton(config, name))


@command.command()
@click.argument("name")
@_on_each_server()
def unload(control: "Control", config: "Config", name: str) -> list[Any]:
    """Unload all versions of a model. Its requests wait until it is loaded again."""
    return control.unload(_in_triton(config, name))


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
@_on_each_server(_print_details)
def show(control: "Control", config: "Config", name: str) -> list[Any]:
    """Show a model's versions and signature, and which codecs fit it."""
    from inferstream.codecs.fitting import fitting_codecs, why_unfit

    name = _in_triton(config, name)
    versions = control.versions(name)
    details: Row = {"name": name, "versions": versions, "signature": None, "fits": [], "configured": {}}
    if ready := [state.version or 0 for state in versions if state.state == "READY"]:
        details["signature"] = signature = control.signature(name, max(ready))
        details["fits"] = fitting_codecs(signature)
        details["configured"] = {
            table: why_unfit(model, signature, config.limits)
            if model.version in (None, *ready)
            else f"its version {model.version} is not loaded"
            for table, model in config.models.items()
            if _in_triton(config, table) == name
        }
    return [details]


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
