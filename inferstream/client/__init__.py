"""For callers: ask a model over Kafka or HTTP, blocking or with asyncio. See docs/clients.md."""

from inferstream.client.aio import AsyncClient
from inferstream.client.blocking import Client
from inferstream.client.errors import (
    CannotConnect,
    DeadlineExceeded,
    InferenceError,
    InferenceFailed,
    InvalidInput,
    InvalidOutput,
    MalformedRequest,
    ModelUnavailable,
    NotFound,
    ReplyTopicRefused,
    TextChanged,
    TooLarge,
    TransportError,
    UnknownModel,
)
from inferstream.client.inputs import Item, Ref
from inferstream.client.replies import Embedding, ModelInfo, Result, read_reply

__all__ = [
    "AsyncClient",
    "CannotConnect",
    "Client",
    "DeadlineExceeded",
    "Embedding",
    "InferenceError",
    "InferenceFailed",
    "InvalidInput",
    "InvalidOutput",
    "Item",
    "MalformedRequest",
    "ModelInfo",
    "ModelUnavailable",
    "NotFound",
    "Ref",
    "ReplyTopicRefused",
    "Result",
    "TextChanged",
    "TooLarge",
    "TransportError",
    "UnknownModel",
    "read_reply",
]
