"""The Faust app that hosts the worker, and the way to add the worker to a Faust app of your own.

Requests bypass Faust's streams, which acknowledge events that failed and cost over 100 microseconds each.
"""

import asyncio
import logging
import signal
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import faust
import mode
from faust.app import BootStrategy

from inferstream.config.loading import load_config
from inferstream.config.tables import Config
from inferstream.streams.worker import Worker
from inferstream.telemetry import logs, tracing
from inferstream.web.listener import announce, reserve
from inferstream.web.monitor import Monitor
from inferstream.web.server import serve
from inferstream.web.siblings import Sibling

_FAUST_LOG = logging.getLogger("faust.inferstream")  # Services would log their every step as ours.
_QUIET_START_SECONDS = 5


def add_worker(app: faust.App, config: Config | str | Path = "inferstream.toml") -> None:
    """Has `app` run an inferstream worker, which starts and stops with it. A fault in the worker crashes `app`."""
    _add_service(app, config if isinstance(config, Config) else load_config(config), None)


def _add_service(app: faust.App, config: Config, sibling: Sibling | None) -> None:
    @app.service
    class InferstreamService(mode.Service):
        logger = _FAUST_LOG
        monitor: Monitor | None = None

        async def on_start(self) -> None:
            logs.hide_secrets(config)
            tracing.start()
            worker = Worker(config)
            monitor, listener = Monitor(worker, sibling), sibling.listener if sibling else reserve(config.web)
            self.server = await serve(monitor, listener)
            if sibling is None or (sibling.number == 1 and not sibling.is_restart):
                announce(listener)
            self.monitor = monitor
            monitor.start()
            worker.start()
            self.add_future(self._watch(worker))
            self.add_future(_release_logs(worker))

        async def on_stop(self) -> None:
            if monitor := self.monitor:
                monitor.is_stopping = True
                try:
                    await asyncio.to_thread(monitor.worker.stop)
                except Exception as fault:
                    app.crash_reason = app.crash_reason or fault
                await self.server.cleanup()
                monitor.close()
                await asyncio.to_thread(tracing.stop)

        async def _watch(self, worker: Worker) -> None:
            with suppress(Exception):  # `on_stop` reports it.
                await asyncio.shield(asyncio.wrap_future(worker.ended))
            if not self.should_stop:
                await self.crash(worker.ended.exception() or RuntimeError("the worker ended"))


async def _release_logs(worker: Worker) -> None:
    """Until the worker has joined its group, a mistake may yet turn up that should be the only thing said."""
    give_up_at = time.monotonic() + _QUIET_START_SECONDS
    while not (worker.writer and worker.writer.group.has_joined) and time.monotonic() < give_up_at:
        await asyncio.sleep(0.02)
    logs.release()


class _WithoutKafka(BootStrategy):
    enable_kafka = enable_web = enable_sensors = False


class _App(faust.App):
    BootStrategy = _WithoutKafka
    logger = _FAUST_LOG


async def run(config: Config, sibling: Sibling | None = None) -> None:
    """Runs the worker until SIGTERM or SIGINT. Raises the fault that stopped it earlier, if one did."""
    with TemporaryDirectory() as scratch:  # Faust makes folders for tables that we do not have.
        app = _App(config.kafka.group, datadir=scratch, loop=asyncio.get_running_loop())
        _add_service(app, config, sibling)
        signalled = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            app.loop.add_signal_handler(number, signalled.set)
        await app.start()
    await app.wait(signalled.wait())
    await app.stop()
    if app.crash_reason:
        raise app.crash_reason
