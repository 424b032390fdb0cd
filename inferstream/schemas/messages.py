"""Requests and replies, as they are on the wire."""

import logging
from typing import Any, Literal

from msgspec import Raw, Struct

from inferstream.errors import Interruption

log = logging.getLogger(__name__)

Code = Literal[
    "malformed_request",
    "invalid_input",
    "unknown_model",
    "reply_topic_refused",
    "too_large",
    "not_found",
    "deadline_exceeded",
    "model_unavailable",
    "inference_failed",
    "invalid_output",
]

ABSENT = Raw()
MAX_MESSAGE = 1000


class Request(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """One inference request.

    `input` and `params` stay encoded until the model's codec reads them, so a waiting request takes no more memory than
    its record, and is judged by the model that will run it.
    """

    input: Raw
    model: str | None = None
    id: str | int | None = None
    version: str | int | None = None
    params: Raw = ABSENT
    reply_to: str | None = None
    deadline_ms: int | float | None = None
    meta: Raw = ABSENT


class Failure(Struct, frozen=True):
    """Why a request has no result. `retryable` says whether sending it again unchanged could help."""

    code: Code
    message: str
    retryable: bool = False


class Rejected(Exception):
    """Fails the one request that is being worked on."""

    def __init__(self, code: Code, message: str, *, retryable: bool = False) -> None:
        super().__init__(message)
        # Messages quote callers and servers, and must fit any topic and any encoding.
        self.failure = Failure(code, message[:MAX_MESSAGE].encode(errors="replace").decode(), retryable)


def failure_from(error: BaseException, code: Code, origin: str = "the model's codec") -> Failure:
    """The outcome of a request for which `origin`, which may be a user's code, raised `error`.

    Only `Rejected` and ValueError are written for callers. Any other may hold a secret, and is not the request's fault.
    """
    if isinstance(error, Interruption):
        raise error
    if isinstance(error, Rejected):
        return error.failure
    if isinstance(error, ValueError):
        return Rejected(code, str(error)).failure
    kind = type(error).__name__
    log.error("%s raised %s", origin.capitalize(), kind, exc_info=error)
    return Failure("inference_failed", f"{origin} raised {kind}; the worker's log has more", retryable=True)


class Source(Struct, frozen=True):
    """Where a request is in the log."""

    topic: str
    partition: int
    offset: int

    def __str__(self) -> str:
        return f"{self.topic}:{self.partition}:{self.offset}"


class Result(Struct, omit_defaults=True, gc=False):
    """A reply with an output. A partial one, of a streamed generation, has a `sequence`."""

    id: str | int
    status: Literal["ok", "partial"]
    model: str
    version: str
    output: Any
    meta: Raw = ABSENT
    sequence: int | None = None


class ErrorEvent(Struct, omit_defaults=True):
    """The reply to a request that failed."""

    id: str | int
    status: Literal["error"]
    model: str | None
    error: Failure
    source: Source | None = None
    meta: Raw = ABSENT
