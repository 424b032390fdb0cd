"""The client for threads."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal, Self, Unpack, overload

from inferstream.client.caller import Caller, Options, Settings
from inferstream.client.errors import InferenceError
from inferstream.client.inputs import Ref, check_several
from inferstream.client.replies import ModelInfo, Pieces, Result, unwrap
from inferstream.client.transport import Call, Outcome, Window
from inferstream.config.tables import Config


class Client:
    """Make one and share it between threads. It connects at its first call.

    `config` is the worker's configuration or its path: by default `./inferstream.toml`, unless `bootstrap_servers` or
    `url` is given. A call raises an `InferenceError` for its own failure, and `SetupError` if it cannot connect.
    """

    def __init__(self, config: Config | str | Path | None = None, **settings: Unpack[Settings]) -> None:
        self._caller = Caller(config, settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def connect(self) -> Self:
        """Connects now, so that the first call need not."""
        self._caller.transport.prepare(None, awaits_reply=True)
        return self

    def infer(self, model: str, input: Any, **options: Unpack[Options]) -> Result:
        """`input` is an array, a dict of them, an image as bytes or a `Path`, a text, or a request's own `input`."""
        box: SimpleQueue[Outcome] = SimpleQueue()
        self._caller.start(box.put, model, input, **options)
        return unwrap(box.get())

    def submit(self, model: str, input: Any, **options: Unpack[Options]) -> Future[Result]:
        """Like `infer`, without waiting for the reply. The future's callbacks run on our thread, and must not block."""
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()  # A request cannot be called back.
        self._caller.start(partial(_settle, future), model, input, **options)
        return future

    @overload
    def map(
        self,
        model: str,
        inputs: Iterable[Any],
        *,
        return_errors: Literal[False] = False,
        window: int | None = None,
        **options: Unpack[Options],
    ) -> Iterator[Result]: ...
    @overload
    def map(
        self,
        model: str,
        inputs: Iterable[Any],
        *,
        return_errors: bool,
        window: int | None = None,
        **options: Unpack[Options],
    ) -> Iterator[Outcome]: ...
    def map(
        self,
        model: str,
        inputs: Iterable[Any],
        *,
        return_errors: bool = False,
        window: int | None = None,
        **options: Unpack[Options],
    ) -> Iterator[Outcome]:
        """Yields a result for each input, in order, with up to `window` under way and in bounded memory.

        An input may be an `Item`. With `return_errors` a failure is yielded in its place, rather than raised.
        """
        check_several(inputs)
        pace = Window(options.get("timeout", self._caller.timeout), window)
        waiting: deque[tuple[Call, SimpleQueue[Outcome]]] = deque()

        def take() -> Outcome:
            call, box = waiting.popleft()
            outcome = box.get()
            pace.note(call.ended - call.started, call.size)
            return outcome if return_errors else unwrap(outcome)

        try:
            for input in inputs:
                box: SimpleQueue[Outcome] = SimpleQueue()
                waiting.append((self._caller.start(box.put, model, input, **options), box))
                while waiting and (len(waiting) >= pace.size or not waiting[0][1].empty()):
                    yield take()
            while waiting:
                yield take()
        finally:
            for call, _ in waiting:
                self._caller.transport.forget(call)

    def stream(self, model: str, input: Any, **options: Unpack[Options]) -> Iterator[str]:
        """Yields generated text as it comes. The pieces add up to the final text, or `TextChanged` is raised."""
        box: SimpleQueue[Outcome] = SimpleQueue()
        call, pieces = self._caller.start(box.put, model, input, _streams=True, **options), Pieces()
        try:
            while not pieces.is_complete:
                if piece := pieces.take(unwrap(box.get())):
                    yield piece
        finally:
            self._caller.transport.forget(call)

    def publish(self, model: str, input: Any, *, reply_to: str | None = None, **options: Unpack[Options]) -> None:
        """Sends a request whose reply someone else will read. It has no deadline unless given a `timeout`."""
        self._caller.publish(model, input, True, reply_to, options)

    def flush(self) -> None:
        """Waits until Kafka has all that was published, and raises the error of the first request that it lacks."""
        self._caller.flush()

    def put(self, content: Any) -> Ref:
        """Stores an image or an array, and returns its hash, which any call takes in its place."""
        return self._caller.put(content)

    def verify_input(self, ref: str) -> int:
        """Returns the size of stored content once it is seen to match its hash, or raises `NotFound`."""
        return self._caller.verify_input(ref)

    def verify_model(self, model: str) -> ModelInfo:
        """Says which weights answer for a name or a hash, or raises `UnknownModel`. Over HTTP only."""
        return self._caller.verify_model(model)

    def close(self) -> None:
        """Flushes, then fails the calls that still await a reply."""
        self._caller.close()


def _settle(future: Future[Result], outcome: Outcome) -> None:
    if isinstance(outcome, InferenceError):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)
