"""Inference over HTTP."""

from aiohttp import web

from inferstream.streams.worker import Worker


def add_routes(application: web.Application, worker: Worker) -> None:
    """Adds the routes under /v1 if `web.infer` asks for them."""
