"""How `limits.memory` is shared out. Pure: callers bring their own lock."""

from collections import Counter


class Pool:
    """Bytes that models compete for.

    A model may hold three times what is still free. So one model can use three quarters of the pool however many are
    configured, and however many have stalled, some is left for the others.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.share = size * 3 // 4
        """The most that one model can have."""
        self.used = 0
        self.held: Counter[str] = Counter()

    def add(self, model: str, size: int) -> None:
        """Records that `model` holds `size` more bytes, or fewer if it is negative."""
        self.used += size
        self.held[model] += size

    def room(self, model: str) -> int:
        """How many more bytes `model` may take. One that holds none may take something, so that all make progress."""
        room = (3 * (self.size - self.used) - self.held[model]) // 4
        return room if self.held[model] else max(room, 1)


class Budget:
    """The parts are seldom all full, and the bound has a quarter of slack. That is for pictures being decoded."""

    def __init__(self, memory: int) -> None:
        self.requests = Pool(memory * 5 // 16)
        """Requests, from when they are read until their replies are handed to Kafka's client."""
        self.work = Pool(memory * 5 // 16)
        """The tensors of the batches that are under way. Each version of a model has a share of its own."""
        self.overdrafts: dict[object, str] = {}
        """The batches that hold more of `work` than there is, each with its lane."""
        self.witnesses = Pool(memory // 16)
        """Requests that are kept to try a model with."""
        self.outcomes = Pool(memory // 8)
        """Outputs that wait to be written. By version too, or those of one could wait for another that has no room."""
        self.prefetch = memory // 16
        """Records that Kafka's client has fetched ahead."""
        self.unsent = memory // 16
        """Replies that the broker has not yet acknowledged."""
