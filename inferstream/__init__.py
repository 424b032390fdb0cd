"""Run models on Triton behind Kafka. Callers need only `Client` or `AsyncClient`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from inferstream.client import AsyncClient, Client, InferenceError, Result

__all__ = ["AsyncClient", "Client", "InferenceError", "Result"]


def __getattr__(name: str) -> Any:
    """Imports the client on demand, so that the command line and the worker do not pay for it."""
    if name not in __all__:
        raise AttributeError(f"module 'inferstream' has no attribute {name!r}")
    from inferstream import client

    return getattr(client, name)
