"""Which replies are sent alone, to see whether the broker takes them. Pure.

A broker refuses a batch whole, and a transaction with it, without saying which record it objects to.

- The replies that shared a refusal are suspects. They are known by topic and request id, which outlast a rewind.
- If a topic refuses others before those are settled, all replies to it are suspects until one of them is committed.
- A reply that the broker has taken alone is not tried again, so that each rewind leaves less to try.
"""

from collections.abc import Hashable, Iterable

_MEMORY_SECONDS = 3600
"""A suspect may never come again, as when its partition has moved."""


class Suspects:
    def __init__(self) -> None:
        self._ids: dict[str, set[Hashable]] = {}
        self._topics: set[str] = set()
        self._taken: set[tuple[str, Hashable, Hashable]] = set()
        self._forget_at = 0.0

    def __bool__(self) -> bool:
        return bool(self._ids or self._topics)

    def add(self, topic: str, ids: Iterable[Hashable], now: float) -> None:
        if self._ids.get(topic):
            self._topics.add(topic)
        self._ids.setdefault(topic, set()).update(ids)
        self._taken = {taken for taken in self._taken if taken[0] != topic or taken[1] not in self._ids[topic]}
        self._forget_at = now + _MEMORY_SECONDS

    def add_topic(self, topic: str, now: float) -> None:
        self._topics.add(topic)
        self._forget_at = now + _MEMORY_SECONDS

    def includes(self, topic: str, id: Hashable, reply: Hashable = None) -> bool:
        """`reply` tells apart the replies that have the same id."""
        is_suspect = topic in self._topics or id in self._ids.get(topic, ())
        return is_suspect and (topic, id, reply) not in self._taken

    def clear(self, topic: str, id: Hashable, reply: Hashable) -> None:
        """Records that the broker has taken a reply alone."""
        self._taken.add((topic, id, reply))

    def settle(self, now: float) -> None:
        """Follows a commit."""
        for topic, id, _ in self._taken:
            self._topics.discard(topic)
            self._ids.get(topic, set()).discard(id)
        self._taken.clear()
        self._ids = {topic: ids for topic, ids in self._ids.items() if ids and now < self._forget_at}
        if now >= self._forget_at:
            self._topics.clear()
