"""The requests that wait for one lane. Pure: callers bring their own lock.

There is no timer. Whoever has a free slot takes what is there, so batches are small when it is quiet and full when it
is not. Sources take turns, so that an HTTP call does not wait behind a topic's backlog.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain

from inferstream.schemas.batch import Requests
from inferstream.schemas.footprint import COPIES

Selector = Callable[[Requests], Sequence[object]]
"""Gives a column that is true for the requests that it selects."""

_RECALLED = object()


class _Queue:
    def __init__(self) -> None:
        self.batches: deque[Requests] = deque()
        self.count = 0

    def __len__(self) -> int:
        return self.count

    def add(self, requests: Requests) -> None:
        if requests:
            self.batches.append(requests)
            self.count += len(requests)

    def take(self, count: int) -> Requests:
        taken, wanted = [], min(count, self.count)
        self.count -= wanted
        while wanted:
            first = self.batches.popleft()
            if len(first) > wanted:
                # All cuts are made at once, or small batches would copy a large rest again and again.
                starts = range(wanted, len(first), count)
                self.batches.extendleft(first.take(range(at, min(at + count, len(first)))) for at in reversed(starts))
                first = first.take(range(wanted))
            taken.append(first)
            wanted -= len(first)
        return Requests.join(taken)

    def take_fitting(self, count: int, room: int, bytes_each: int) -> tuple[Requests, int]:
        requests = self.take(count)
        sizes = requests.sizes_with_content()
        needed = bytes_each * len(sizes) + COPIES * sum(sizes)
        if needed <= room or len(requests) <= 1:
            return requests, needed
        totals = list(accumulate(bytes_each + COPIES * size for size in sizes))
        fitting = max(1, bisect_right(totals, room))
        self.batches.appendleft(requests.take(range(fitting, len(requests))))
        self.count += len(requests) - fitting
        return requests.take(range(fitting)), totals[fitting - 1]

    def remove(self, selector: Selector) -> list[Requests]:
        parts = [requests.split(selector(requests)) for requests in self.batches]
        self.batches = deque(kept for _, kept in parts if kept)
        self.count = sum(map(len, self.batches))
        return [removed for removed, _ in parts if removed]


class _Turn:
    """One source's new requests: full batches, and then the rest."""

    def __init__(self) -> None:
        self.full, self.rest = _Queue(), _Queue()

    def __len__(self) -> int:
        return self.full.count + self.rest.count


class Batcher:
    def __init__(self) -> None:
        self._turns: dict[object, _Turn] = {}
        """By source, and for the requests that were recalled. In the order of their turns; none is empty."""
        self._returned, self._aside = _Queue(), _Queue()

    def __len__(self) -> int:
        # Other threads ask without the lock.
        return sum(map(len, list(self._turns.values()))) + self._returned.count + self._aside.count

    def __iter__(self) -> Iterator[Requests]:
        return chain.from_iterable(queue.batches for queue in self._queues())

    @property
    def aside(self) -> int:
        return len(self._aside)

    def add(self, requests: Requests, source: object) -> None:
        if requests:
            if source not in self._turns:
                self._turns[source] = _Turn()
            self._turns[source].rest.add(requests)

    def cut(self, source: object, count: int, prepare: Callable[[Requests], Requests]) -> None:
        """Makes the full batches of `source` now, on the thread that has their objects in its cache."""
        turn = self._turns.get(source)
        while turn and len(turn.rest) >= count:
            turn.full.add(prepare(turn.rest.take(count)))

    def is_filling(self, count: int) -> bool:
        """Whether all that waits is new, from one source, and less than a batch."""
        return len(self._turns) == 1 and _RECALLED not in self._turns and not self._returned and len(self) < count

    def put_back(self, requests: Requests) -> None:
        """Returns requests that were taken before. They go first, since finished ones may be waiting for them."""
        self._returned.add(requests)

    def set_aside(self, requests: Requests) -> None:
        """Returns requests that are not to be taken until they are recalled."""
        self._aside.add(requests)

    def recall(self, count: int | None = None) -> None:
        """Lets the requests that were set aside first, or all of them, take turns with the new ones."""
        self.add(self._aside.take(len(self._aside) if count is None else count), _RECALLED)

    def take(self, count: int, room: int, bytes_each: int, *, may_start_new: bool) -> tuple[Requests, int]:
        """Takes up to `count`, and at least one, that can be worked on in `room` bytes; says how many they need."""
        if self._returned or not self._turns:
            return self._returned.take_fitting(count, room, bytes_each)
        source = next(iter(self._turns)) if may_start_new else _RECALLED
        turn = self._turns.pop(source, None) or _Turn()
        if turn.full:  # To top up one that has lost some would cut all that follow it anew.
            count = min(count, len(turn.full.batches[0]))
        taken = (turn.full or turn.rest).take_fitting(count, room, bytes_each)
        if turn:
            self._turns[source] = turn
        return taken

    def remove(self, selector: Selector) -> Requests:
        removed = [requests for queue in self._queues() for requests in queue.remove(selector)]
        self._turns = {source: turn for source, turn in self._turns.items() if turn}
        return Requests.join(removed)

    def _queues(self) -> list[_Queue]:
        new = [queue for turn in self._turns.values() for queue in (turn.full, turn.rest)]
        return [self._returned, self._aside, *new]


def everyone(requests: Requests) -> Sequence[bool]:
    return [True] * len(requests)
