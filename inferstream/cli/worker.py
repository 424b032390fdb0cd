from pathlib import Path

import click

from inferstream.cli import config_option


@click.command()
@config_option
@click.option("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info")
def command(config_path: Path, log_level: str) -> None:
    """Answer the requests on Kafka until stopped.

    SIGTERM or Ctrl-C finishes the batches under way, commits and exits.
    """
    import asyncio

    from inferstream import logs, runtime
    from inferstream.config import load_config

    config = load_config(config_path)
    logs.set_up(log_level)

    from inferstream import app

    runtime.tune()
    asyncio.run(app.run(config))
