"""The Faust app that hosts the worker, and the way to add the worker to a Faust app of your own.

Requests bypass Faust's streams, which acknowledge events that failed and cost over 100 microseconds each.
"""

import asyncio
import logging
import signal
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import faust
import mode
from faust.app import BootStrategy

from inferstream.config import load_config
from inferstream.schemas.config import Config
from inferstream.streams.worker import Worker
from inferstream.web.server import serve

_FAUST_LOG = logging.getLogger("faust.inferstream")  # Services would log their every step as ours.


def add_worker(app: faust.App, config: Config | str | Path = "inferstream.toml") -> None:
    """Has `app` run an inferstream worker, which starts and stops with it. A fault in the worker crashes `app`."""
    settings = config if isinstance(config, Config) else load_config(config)

    @app.service
    class InferstreamService(mode.Service):
        logger = _FAUST_LOG
        worker: Worker | None = None

        async def on_start(self) -> None:
            worker = Worker(settings)
            self.server = await serve(worker)
            self.worker = worker
            worker.start()
            self.add_future(self._watch(worker))

        async def on_stop(self) -> None:
            if self.worker:
                try:
                    await asyncio.to_thread(self.worker.stop)
                except Exception as fault:
                    app.crash_reason = app.crash_reason or fault
                await self.server.cleanup()

        async def _watch(self, worker: Worker) -> None:
            with suppress(Exception):  # `on_stop` reports it.
                await asyncio.shield(asyncio.wrap_future(worker.ended))
            if not self.should_stop:
                await self.crash(worker.ended.exception() or RuntimeError("the worker ended"))


class _WithoutKafka(BootStrategy):
    enable_kafka = enable_web = enable_sensors = False


class _App(faust.App):
    BootStrategy = _WithoutKafka
    logger = _FAUST_LOG


async def run(config: Config) -> None:
    """Runs the worker until SIGTERM or SIGINT. Raises the fault that stopped it earlier, if one did."""
    with TemporaryDirectory() as scratch:  # Faust makes folders for tables that we do not have.
        app = _App(config.kafka.group, datadir=scratch, loop=asyncio.get_running_loop())
        add_worker(app, config)
        signalled = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            app.loop.add_signal_handler(number, signalled.set)
        await app.start()
    await app.wait(signalled.wait())
    await app.stop()
    if app.crash_reason:
        raise app.crash_reason
