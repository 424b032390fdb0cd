"""What a failed call to Triton says about whose fault it was."""

import grpc

_Status = grpc.StatusCode


class TritonError(Exception):
    """A call that gave no usable answer."""


class Unavailable(TritonError):
    """The server or the model is down, or went down during the call."""


class Busy(Unavailable):
    """The model's queue turned the call away unread."""


class Refused(TritonError):
    """The inputs were found wrong."""


class Failed(TritonError):
    """The model failed. The cause can be one row, or a sick server."""


class BadOutput(TritonError):
    """The model answered with tensors that cannot be shared out among the rows."""


_TEMPORARY = {
    _Status.UNAVAILABLE,
    _Status.DEADLINE_EXCEEDED,
    _Status.CANCELLED,
    _Status.RESOURCE_EXHAUSTED,
    _Status.UNAUTHENTICATED,
    _Status.PERMISSION_DENIED,
}


def classify(status: grpc.StatusCode, text: str) -> TritonError:
    if "maximum queue size" in text or "timeout expired" in text:
        return Busy(text)
    if status in _TEMPORARY or "Request for unknown model" in text:
        return Unavailable(text)
    return Refused(text) if status == _Status.INVALID_ARGUMENT else Failed(text)
