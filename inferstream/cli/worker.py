import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from inferstream.cli import config_option
from inferstream.errors import SetupError

if TYPE_CHECKING:
    from inferstream.config.tables import Config
    from inferstream.web.siblings import Sibling

log = logging.getLogger(__name__)


@click.command(context_settings={"show_default": True})
@config_option
@click.option(
    "--processes",
    type=click.IntRange(1, 256),
    default=1,
    metavar="N",
    help="Run N workers behind one port, and restart any that crashes. Each has a `limits.memory` of its own.",
)
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    envvar="INFERSTREAM_LOG_LEVEL",
    show_envvar=True,
    help="debug has no rate limit, and may quote inputs.",
)
@click.option(
    "--log-format",
    type=click.Choice(["plain", "json"], case_sensitive=False),
    default="plain",
    envvar="INFERSTREAM_LOG_FORMAT",
    show_envvar=True,
    help="json writes one object a line.",
)
def command(config_path: Path, processes: int, log_level: str, log_format: str) -> None:
    """Answer the requests on Kafka until stopped.

    SIGTERM or Ctrl-C finishes the batches under way, commits and exits.
    """
    from inferstream.app.supervisor import Supervisor
    from inferstream.config.loading import load_config
    from inferstream.telemetry import logs

    logs.set_up(log_level, log_format)
    try:
        config = load_config(config_path)
        if processes == 1:
            _work(config, None)
        else:
            Supervisor(config, partial(_work, config)).run(processes)
    except SetupError as error:
        if log_format == "plain":
            raise SetupError(logs.redact(str(error))) from None
        log.critical("%s", error)
        raise SystemExit(1) from None


def _work(config: "Config", sibling: "Sibling | None") -> None:
    import asyncio

    from confluent_kafka import KafkaException

    from inferstream.app import host, process
    from inferstream.telemetry import logs, watchdog

    process.tune(config, has_siblings=sibling is not None)
    logs.hold()
    status = 1
    try:
        asyncio.run(host.run(config, sibling))
        status = 0
    except SetupError:
        logs.release(discard=True)
        raise
    except Exception as error:
        logs.release()
        # The message of any other kind may quote an input.
        is_safe = isinstance(error, KafkaException | OSError | ImportError | TypeError | AttributeError)
        log.critical("The worker crashed: %s", error if is_safe else type(error).__name__, exc_info=error)
        raise SystemExit(1) from None
    finally:
        watchdog.exit_soon(status)
    logs.release(discard=sibling is not None)  # One that is stopped this early makes way for a sibling's set-up error.
