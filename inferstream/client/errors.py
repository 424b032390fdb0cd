"""Why a call has no result: one exception for each code of the contract, and those that only a client can tell."""

from typing import TYPE_CHECKING, Any, ClassVar

from inferstream.errors import SetupError
from inferstream.schemas.messages import Source

if TYPE_CHECKING:
    from inferstream.client.replies import Result


class InferenceError(Exception):
    """`retryable` says whether making the same call again could help; `source` is where its request is in the log."""

    BY_CODE: ClassVar[dict[str, type["InferenceError"]]] = {}

    code = "unknown"
    retryable = False
    id: str | int | None = None
    model: str | None = None
    meta: Any = None
    source: Source | None = None

    def __init_subclass__(cls) -> None:
        cls.BY_CODE.setdefault(cls.code, cls)

    @property
    def message(self) -> str:
        return str(self)


class MalformedRequest(InferenceError):
    code = "malformed_request"


class InvalidInput(InferenceError):
    code = "invalid_input"


class UnknownModel(InferenceError):
    code = "unknown_model"


class ReplyTopicRefused(InferenceError):
    code = "reply_topic_refused"


class TooLarge(InferenceError):
    code = "too_large"


class NotFound(InferenceError):
    code = "not_found"


class DeadlineExceeded(InferenceError, TimeoutError):
    """The timeout passed, whether the worker or the client noticed first."""

    code = "deadline_exceeded"
    retryable = True


class ModelUnavailable(InferenceError):
    code = "model_unavailable"


class InferenceFailed(InferenceError):
    code = "inference_failed"


class InvalidOutput(InferenceError):
    code = "invalid_output"


class TransportError(InferenceError):
    """Kafka, the HTTP server or the store failed the call, or the client was closed. The model may have run."""

    code = "transport_error"
    retryable = True


class CannotConnect(TransportError, SetupError):
    """Kafka is down or the settings are wrong; a client cannot tell which. The next call tries again."""


class TextChanged(InferenceError):
    """A streamed generation was run again, and its text no longer begins with the pieces that were already yielded."""

    code = "text_changed"
    result: "Result"
    """The final reply, which is authoritative."""
