"""Entries through a client, and their replies as lines of JSON."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from inferstream.client import Client, InferenceError, Item, Result
from inferstream.schemas.encoding import ENCODE
from inferstream.send.entries import Entry


def send(
    client: Client, model: str, entries: Iterable[Entry], **options: Any
) -> Iterator[tuple[Entry, Result | InferenceError]]:
    sent: deque[Entry] = deque()

    def items() -> Iterator[Item]:
        for entry in entries:
            sent.append(entry)
            yield Item(entry.input, entry.id)

    for outcome in client.map(model, items(), return_errors=True, **options):
        yield sent.popleft(), outcome


def reply_line(outcome: Result | InferenceError) -> bytes:
    """The reply as the worker would have written it in JSON."""
    reply: dict[str, Any] = {"id": outcome.id, "status": "ok", "model": outcome.model}
    if isinstance(outcome, Result):
        reply["version"], reply["output"] = outcome.version, outcome.output
    else:
        message = outcome.message.encode(errors="replace").decode()  # It may quote a file's name.
        reply["status"] = "error"
        reply["error"] = {"code": outcome.code, "message": message, "retryable": outcome.retryable}
        if outcome.source:
            reply["source"] = outcome.source
    return ENCODE[True](reply) + b"\n"
