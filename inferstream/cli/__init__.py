"""The `inferstream` command. Each public module here defines `command`, and only parses and prints."""

import atexit
import ctypes
import importlib
import pkgutil
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import click

from inferstream.errors import SetupError

T = TypeVar("T")

DEFAULT_CONFIG = Path("inferstream.toml")
config_option = click.option(
    "--config",
    "config_path",
    type=click.Path(dir_okay=False, path_type=Path),
    default=DEFAULT_CONFIG,
    show_default=True,
    help="The configuration file.",
)


def parsed_by(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Shows the message of a ValueError. By itself, click only repeats the value."""

    @wraps(parse)
    def convert(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    return convert


class Commands(click.Group):
    """Imports only the command that runs, so that none pays for the libraries of another."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name.replace('-', '_')}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SetupError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="inferstream")
def main() -> None:
    """Run models on Triton behind Kafka."""
    atexit.register(_skip_exit_handlers)


def _skip_exit_handlers() -> None:
    """Has a process that used Kafka end, with its status, as soon as Python has shut down.

    After that, the OpenSSL inside librdkafka would free itself, and crash any client that is still in a handshake.
    A client that a failure left behind, or that another thread holds, cannot be closed first. Only our own command
    may do this: the handlers of a user's process are not ours to skip.
    """
    libc = ctypes.CDLL(None)
    if "confluent_kafka" in sys.modules and hasattr(libc, "on_exit"):  # glibc's; the last one added runs first
        libc.fflush(None)
        libc.on_exit(libc._exit, None)
