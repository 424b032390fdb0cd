"""What a failed call to Triton says about whose fault it was."""

import re

import grpc

_Status = grpc.StatusCode


class TritonError(Exception):
    """A call that gave no usable answer."""


class Unavailable(TritonError):
    """The server or the model is down, or went down during the call."""


class Busy(Unavailable):
    """The model's queue turned the call away unread."""


class TimedOut(Unavailable):
    """The model did not answer in time."""


class TooLarge(TritonError):
    """The answer is larger than the worker may hold."""


class Refused(TritonError):
    """The inputs were found wrong."""


class Failed(TritonError):
    """The model failed. The cause can be one row, or a sick server."""


class BadOutput(TritonError):
    """The model answered with tensors that cannot be shared out among the rows."""


_TEMPORARY = {_Status.UNAVAILABLE, _Status.CANCELLED, _Status.UNAUTHENTICATED, _Status.PERMISSION_DENIED}
_QUEUE_FULL = re.compile(
    r"(in ensemble '[^']*', )*(\[request id: [^\]]*\] )?(Exceeds maximum queue size|Request timeout expired)"
)
_PYTHON_PREAMBLE = re.compile(r"Failed to process the request\(s\) for model (instance )?'[^']*', message: ")
_PLACE = re.compile(r"\b\w+://\S+|(?<![\w/])(/[\w.@+-]+){2,}/?|\b\d+(\.\d+){3}:\d+")
_LONGEST_QUOTE = 2000


def classify(status: grpc.StatusCode | None, text: str) -> TritonError:
    """An error in a stream has no `status`. A model's error may quote its input, so no mere part of `text` counts."""
    if status in (_Status.UNAVAILABLE, None) and _QUEUE_FULL.fullmatch(text):
        return Busy(text)
    if status == _Status.DEADLINE_EXCEEDED:
        return TimedOut(text)
    if status == _Status.RESOURCE_EXHAUSTED:
        is_ours = "Received message larger than max" in text
        return TooLarge("the model's answer is very large") if is_ours else Unavailable(text)
    if status in _TEMPORARY or (status != _Status.INTERNAL and text.startswith("Request for unknown model")):
        return Unavailable(text)
    return Refused(text) if status == _Status.INVALID_ARGUMENT else Failed(text)


def for_callers(text: str) -> str:
    """A server's error without what is the operator's: its traceback, and its paths, URLs and addresses."""
    before, is_traceback, after = text.partition("Traceback (most recent call last):")
    if is_traceback:
        text = before + next((line for line in after.splitlines() if line[:1].strip()), "")
    line = _PYTHON_PREAMBLE.sub("", text.strip().partition("\n")[0][:_LONGEST_QUOTE])
    return _PLACE.sub("...", line)
