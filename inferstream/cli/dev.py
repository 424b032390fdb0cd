"""`inferstream dev`."""

import shlex
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from inferstream.errors import SetupError
from inferstream.local import check_machine

if TYPE_CHECKING:
    from inferstream.local.stack import Stack

_GUIDE = """
Kafka          {kafka}
Triton         {triton} (gRPC)
Worker         http://127.0.0.1:{web}
Models         {models}
Configuration  {config}
Logs           {directory}

Send a request from another terminal:

{send}

or from Python:

from pathlib import Path
from inferstream import Client

with Client({path!r}) as client:
    print(client.infer({model!r}, {input}).output)

Ctrl-C stops everything and deletes the topics."""


def _port_option(server: str, default: int) -> Callable[[Any], Any]:
    help = "The loopback port; 0 takes any free one."
    return click.option(
        f"--{server}-port", type=click.IntRange(0, 65535), default=default, show_default=True, help=help
    )


@click.command()
@click.option(
    "--repository",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A Triton repository to serve instead of the demo's models.",
)
@click.option(
    "--config",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Tasks and other settings. A model that it does not name is served as a tensor model.",
)
@_port_option("kafka", 9092)
@_port_option("triton", 8001)
@_port_option("web", 6066)
def command(repository: Path | None, config: Path | None, **ports: int) -> None:
    """Keep a local Kafka, Triton and worker up until Ctrl-C."""
    check_machine()
    from inferstream.local.process import interrupt_on_signals, is_free
    from inferstream.local.stack import local_stack

    for name, port in ports.items():
        if port and (not is_free(port) or list(ports.values()).count(port) > 1):
            raise SetupError(f"port {port} is taken; free it, or choose another with --{name.replace('_', '-')}")
    interrupt_on_signals()
    with suppress(KeyboardInterrupt), local_stack(repository, config, **ports) as stack:
        click.echo(_guide(stack))
        stack.watch()


def _guide(stack: "Stack") -> str:
    from inferstream.local.examples import example

    config = stack.worker.settings()
    chosen = example(config, stack.triton)
    send = ["inferstream", "send", "--config", str(stack.worker.config), chosen.model, chosen.file]
    return _GUIDE.format(
        kafka=stack.kafka.bootstrap_servers,
        triton=stack.triton.url,
        web=stack.worker.port,
        models=", ".join(
            f"{name} ({'own codec' if model.codec else model.task})" for name, model in config.models.items()
        ),
        config=stack.worker.config,
        directory=stack.directory,
        send=(f"echo {shlex.quote(chosen.line)} | " if chosen.line else "") + shlex.join(send),
        path=str(stack.worker.config),
        model=chosen.model,
        input=chosen.python,
    )
