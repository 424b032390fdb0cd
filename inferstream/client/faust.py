"""For a Faust app: a client for its agents to await, and a topic of replies for them to react to."""

from pathlib import Path
from typing import Any, Unpack

import faust
import mode
from faust.serializers.codecs import Codec

from inferstream.client.aio import AsyncClient
from inferstream.client.caller import Settings
from inferstream.client.replies import read_reply
from inferstream.config.tables import Config


def add_client(app: faust.App, config: Config | str | Path | None = None, **settings: Unpack[Settings]) -> AsyncClient:
    """A client that is flushed and closed with `app`, after its agents have finished the events that they hold."""
    client = AsyncClient(config, **settings)

    @app.service
    class InferstreamClient(mode.Service):
        async def on_stop(self) -> None:
            await client.close()

    return client


def reply_topic(app: faust.App, name: str = "inference.replies", *, task: str | None = None) -> faust.TopicT:
    """A topic whose values are each a `Result` or an `InferenceError`, whichever encoding they came in."""

    class Replies(Codec):
        def _loads(self, s: bytes) -> Any:
            return read_reply(s, task)

    return app.topic(name, key_serializer="raw", value_serializer=Replies())
