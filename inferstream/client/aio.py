"""The client for asyncio. Its methods are those of `Client`, and none blocks the loop."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

from inferstream.client.caller import Caller, Options, Settings
from inferstream.client.inputs import Ref, check_several
from inferstream.client.mailbox import Mailbox
from inferstream.client.replies import ModelInfo, Pieces, Result, unwrap
from inferstream.client.transport import Call, Outcome, Window, WouldBlock
from inferstream.config.tables import Config

_TURN = 64
"""How many requests `map` sends before other tasks get a turn."""


class AsyncClient:
    """Make one and share it between tasks. It connects at its first call, and takes the arguments of `Client`."""

    def __init__(self, config: Config | str | Path | None = None, **settings: Unpack[Settings]) -> None:
        self._caller = Caller(config, settings)
        self._mailbox: Mailbox | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def connect(self) -> Self:
        await asyncio.to_thread(self._caller.transport.prepare, None, awaits_reply=True)
        return self

    async def infer(self, model: str, input: Any, **options: Unpack[Options]) -> Result:
        call, future = await self._ask(model, input, options)
        try:
            return unwrap(await future)
        finally:
            self._caller.transport.forget(call)

    async def submit(self, model: str, input: Any, **options: Unpack[Options]) -> asyncio.Future[Result]:
        """Returns once the request is on its way, with the future of its result."""
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        await self._start(partial(_settle, future), model, input, options)
        return future

    async def map(
        self,
        model: str,
        inputs: Iterable[Any] | AsyncIterable[Any],
        *,
        return_errors: bool = False,
        window: int | None = None,
        **options: Unpack[Options],
    ) -> AsyncIterator[Any]:
        """A result is yielded as soon as it is due, even while `inputs` waits for its next."""
        check_several(inputs)
        pace = Window(options.get("timeout", self._caller.timeout), window)
        waiting: deque[tuple[Call, asyncio.Future[Outcome]]] = deque()
        changed, has_room = asyncio.Event(), asyncio.Event()

        async def feed() -> None:
            sent = 0
            async for input in inputs if isinstance(inputs, AsyncIterable) else _each(inputs):
                waiting.append(await self._ask(model, input, options))
                changed.set()
                if not (sent := sent + 1) % _TURN:
                    await asyncio.sleep(0)
                while len(waiting) >= pace.size:
                    has_room.clear()
                    await has_room.wait()

        feeder = asyncio.create_task(feed())
        feeder.add_done_callback(lambda _: changed.set())
        try:
            while waiting or not feeder.done():
                if not waiting:
                    changed.clear()
                    await changed.wait()
                    continue
                outcome = await waiting[0][1]
                call, _ = waiting.popleft()
                pace.note(call.ended - call.started, call.size)
                has_room.set()
                yield outcome if return_errors else unwrap(outcome)
            feeder.result()
        finally:
            feeder.cancel()
            for call, _ in waiting:
                self._caller.transport.forget(call)

    async def stream(self, model: str, input: Any, **options: Unpack[Options]) -> AsyncIterator[str]:
        box: asyncio.Queue[Outcome] = asyncio.Queue()
        call, pieces = await self._start(box.put_nowait, model, input, {**options, "_streams": True}), Pieces()
        try:
            while not pieces.is_complete:
                if piece := pieces.take(unwrap(await box.get())):
                    yield piece
        finally:
            self._caller.transport.forget(call)

    async def publish(self, model: str, input: Any, *, reply_to: str | None = None, **options: Unpack[Options]) -> None:
        try:
            return self._caller.publish(model, input, False, reply_to, options)
        except WouldBlock:
            pass
        await asyncio.to_thread(self._caller.publish, model, input, True, reply_to, options)

    async def flush(self) -> None:
        await asyncio.to_thread(self._caller.flush)

    async def put(self, content: Any) -> Ref:
        return await asyncio.to_thread(self._caller.put, content)

    async def verify_input(self, ref: str) -> int:
        return await asyncio.to_thread(self._caller.verify_input, ref)

    async def verify_model(self, model: str) -> ModelInfo:
        return await asyncio.to_thread(self._caller.verify_model, model)

    async def close(self) -> None:
        await asyncio.to_thread(self._caller.close)

    async def _ask(self, model: str, input: Any, options: Options) -> tuple[Call, asyncio.Future[Outcome]]:
        future: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        return await self._start(partial(_fill, future), model, input, options), future

    async def _start(self, take: Callable[[Outcome], None], model: str, input: Any, options: Any) -> Call:
        loop, mailbox = asyncio.get_running_loop(), self._mailbox
        if not mailbox or mailbox.loop is not loop:
            mailbox = self._mailbox = Mailbox(loop)
        deliver = partial(mailbox.post, take)
        try:
            return self._caller.start(deliver, model, input, False, **options)
        except WouldBlock:
            pass
        return await asyncio.to_thread(self._caller.start, deliver, model, input, **options)


def _fill(future: asyncio.Future[Outcome], outcome: Outcome) -> None:
    if not future.done():
        future.set_result(outcome)


def _settle(future: asyncio.Future[Any], outcome: Outcome) -> None:
    if isinstance(outcome, Result):
        _fill(future, outcome)
    elif not future.done():
        future.set_exception(outcome)


async def _each(inputs: Iterable[Any]) -> AsyncIterator[Any]:
    for input in inputs:
        yield input
