"""Entries through a client, and their replies as lines of JSON."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from inferstream.client import Client, DeadlineExceeded, InferenceError, Item, ReplyTopicRefused, Result, TransportError
from inferstream.config.models import ModelConfig
from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.schemas.encoding import ENCODE
from inferstream.schemas.names import unknown
from inferstream.tools.send.entries import Entry

_HOPELESS = 4


def model_table(name: str, config: Config, over_http: Client | None) -> ModelConfig:
    """The model's table in the configuration or, failing that, as much of it as a worker tells."""
    for known, table in config.models.items():
        if name in (known, f"sha256:{table.sha256}"):
            return table
    if not over_http:
        raise SetupError(unknown("model", name, config.models))
    try:
        return ModelConfig(task=over_http.verify_model(name).task)
    except InferenceError as error:
        raise SetupError(str(error)) from error


def send(
    client: Client, model: str, entries: Iterable[Entry], **options: Any
) -> Iterator[tuple[Entry, Result | InferenceError]]:
    """Raises `SetupError` rather than let every input of a long file wait for a worker that is not there."""
    sent: deque[Entry] = deque()

    def items() -> Iterator[Item]:
        for entry in entries:
            sent.append(entry)
            yield Item(entry.input, entry.id)

    unanswered = 0
    for outcome in client.map(model, items(), return_errors=True, **options):
        entry = sent.popleft()
        yield entry, outcome
        if isinstance(outcome, DeadlineExceeded | ReplyTopicRefused | TransportError):
            unanswered += 1
        elif not isinstance(entry.input, InferenceError):
            unanswered = 0
        if unanswered == _HOPELESS:
            raise SetupError(f"stopped at {entry.id}, after {_HOPELESS} inputs in a row got no answer: {outcome}")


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
