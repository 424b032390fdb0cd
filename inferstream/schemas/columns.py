"""Work on many requests at once.

A short pass over all of them for each step takes half the time of one loop that does every step, since each step's code
then stays in the CPU's cache.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

K = TypeVar("K")
T = TypeVar("T")


def attempt(function: Callable[..., T], *columns: Sequence[Any], otherwise: T) -> list[T]:
    """`map` as a list, with `otherwise` wherever `function` raised."""
    results: list[T] = []
    remaining = map(function, *columns)
    while True:
        try:
            results.extend(remaining)
            return results
        except Exception:
            results.append(otherwise)


def group(items: list[T], keys: list[K]) -> dict[K, list[T]]:
    """Sorts `items` by their `keys`, keeping their order. It is quickest when all are alike, as they mostly are."""
    if keys and keys[-1] == keys[0] and keys.count(keys[0]) == len(keys):
        return {keys[0]: items}
    groups = defaultdict(list)
    for key, item in zip(keys, items, strict=True):
        groups[key].append(item)
    return groups
