"""The worker as a program: its Faust host, the supervisor of several processes, and the settings of each."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from inferstream.app.host import add_worker

__all__ = ["add_worker"]


def __getattr__(name: str) -> object:
    """Imports Faust on demand, so that the supervisor and a replay do not pay for it."""
    if name not in __all__:
        raise AttributeError(f"module 'inferstream.app' has no attribute {name!r}")
    from inferstream.app.host import add_worker

    return add_worker
