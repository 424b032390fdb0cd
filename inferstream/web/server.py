"""The worker's HTTP server: probes, metrics, the status page and, if it is turned on, inference."""

import asyncio
import socket
import time
from importlib.metadata import version
from importlib.resources import files

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from inferstream.web import exposition, infer
from inferstream.web.guard import check_viewer
from inferstream.web.listener import open_up
from inferstream.web.monitor import Monitor
from inferstream.web.summary import merge_models, summarise

_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/status.css": ("status.css", "text/css"),
    "/status.js": ("status.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class _Pages:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor, self._config = monitor, monitor.worker.config
        self._version = version("inferstream")

    async def healthz(self, request: web.Request) -> web.Response:
        """Under a supervisor, a process that is stuck is restarted by it."""
        reason = None if self._monitor.sibling else self._monitor.report().stuck
        return web.Response(text=reason or "ok", status=503 if reason else 200)

    async def readyz(self, request: web.Request) -> web.Response:
        reports = self._monitor.reports()
        if reasons := self._monitor.unready(reports):
            return web.Response(text="\n".join(reasons), status=503)
        missing = [f"model {name}: {model.problem}" for name, model in merge_models(reports).items() if model.problem]
        return web.Response(text="\n".join(["ok", *missing]))

    async def metrics(self, request: web.Request) -> web.Response:
        body = await asyncio.to_thread(exposition.render, self._monitor)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def page(self, request: web.Request) -> web.Response:
        check_viewer(request, self._config.web)
        name, content_type = _PAGE_FILES[request.path]
        text = files(__package__).joinpath("page", name).read_text("utf-8")
        return web.Response(text=text, content_type=content_type, headers=_PAGE_HEADERS)

    async def status(self, request: web.Request) -> web.Response:
        check_viewer(request, self._config.web)
        body = await asyncio.to_thread(self._status)
        return web.Response(body=body, content_type="application/json", headers=_PAGE_HEADERS)

    def _status(self) -> bytes:
        reports, kafka = self._monitor.reports(), self._config.kafka
        about = {
            "version": self._version,
            "group": kafka.group,
            "delivery": kafka.delivery,
            "processes": len(reports),
            "unready": self._monitor.unready(reports) + [report.stuck for report in reports if report.stuck],
        }
        return msgspec.json.encode(about | summarise(reports, time.time()))


async def serve(monitor: Monitor, listener: socket.socket) -> web.AppRunner:
    """Starts the server, which runs until the result's `cleanup`."""
    pages, application = _Pages(monitor), web.Application()
    handlers = {
        "/healthz": pages.healthz,
        "/readyz": pages.readyz,
        "/metrics": pages.metrics,
        "/status.json": pages.status,
        **dict.fromkeys(_PAGE_FILES, pages.page),
    }
    application.add_routes(web.get(path, handler) for path, handler in handlers.items())
    infer.add_routes(application, monitor.worker)
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    open_up(listener)
    await web.SockSite(runner, listener, backlog=1024).start()
    return runner
