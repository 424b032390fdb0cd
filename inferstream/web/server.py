"""Health, readiness and metrics over HTTP."""

import logging

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from inferstream.errors import SetupError
from inferstream.streams.worker import Worker

log = logging.getLogger(__name__)

DEFAULT_PORT = 6066


async def serve(worker: Worker) -> web.AppRunner:
    """Starts the server, which runs until the result's `cleanup`."""

    async def healthz(request: web.Request) -> web.Response:
        return web.Response(text="stopped", status=503) if worker.ended.done() else web.Response(text="ok")

    async def readyz(request: web.Request) -> web.Response:
        problems = [f"model {name}: {lane.problem}" for name, lane in worker.pipeline.lanes.items() if lane.problem]
        if not (worker.writer and worker.writer.group.is_settled):
            return web.Response(text="not yet a member of the consumer group", status=503)
        is_ready = len(problems) < len(worker.pipeline.lanes)
        return web.Response(text="\n".join(problems) or "ok", status=200 if is_ready else 503)

    async def metrics(request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    application = web.Application()
    application.add_routes([web.get("/healthz", healthz), web.get("/readyz", readyz), web.get("/metrics", metrics)])
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    config = worker.config.web
    for port in (DEFAULT_PORT, 0) if config.port is None else (config.port,):
        try:
            await web.TCPSite(runner, config.host, port).start()
        except OSError as error:
            failure = error
            continue
        log.info("Status at http://%s:%d/", *runner.addresses[0][:2])
        return runner
    raise SetupError(f"web: cannot listen on {config.host}:{port} ({failure.strerror}); set another `host` or `port`")
