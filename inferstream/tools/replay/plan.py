"""Which offsets a replay covers, and how its processes come to agree on them.

The plan is kept as the committed offsets of a group that reads nothing: each partition's end as the offset, and the
rest as metadata. That needs no topic and no shared disk, and the broker forgets it by itself.
"""

import secrets
from collections.abc import Collection
from contextlib import nullcontext

import msgspec
from confluent_kafka import TopicPartition
from msgspec import Struct, field

from inferstream.errors import SetupError
from inferstream.schemas.times import parse_span, show_time
from inferstream.streams.admin import EARLIEST, LATEST
from inferstream.streams.log_reader import Log
from inferstream.streams.partition import PartitionKey
from inferstream.tools.replay.order import Order

Offsets = dict[PartitionKey, int]


class Plan(Struct, frozen=True):
    order: Order
    ranges: dict[PartitionKey, range]
    period: str = ""
    """The times that the order's were read as, for a message. Only the process that resolved them knows."""
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    """Names the group that does the work, so that no later plan of the same name inherits its progress."""

    @property
    def size(self) -> int:
        """In offsets, some of which may hold no request."""
        return sum(map(len, self.ranges.values()))

    def progress(self, log: Log, group: str) -> Offsets:
        return {key: found.offset for key, found in log.committed(group, self.ranges).items()}

    def left(self, committed: Offsets) -> dict[PartitionKey, range]:
        rests = {key: range(max(r.start, committed.get(key, 0)), r.stop) for key, r in self.ranges.items()}
        return {key: rest for key, rest in rests.items() if rest}


class _Note(Struct, omit_defaults=True):
    start: int
    id: str
    order: Order | None = None


def resolve(log: Log, order: Order, topics: Collection[str], *, is_partial: bool) -> Plan:
    since, until = parse_span(order.since, order.until)
    if (order.from_offset or 0) > (2**63 if order.until_offset is None else order.until_offset):
        raise SetupError("--from-offset is after --until-offset")
    keys = _partitions(log, order, topics)
    firsts, ends = log.offsets(keys, EARLIEST), log.offsets(keys, LATEST)

    def bounds(at: int | None, offset: int | None) -> list[Offsets]:
        by_time = [] if at is None else [{k: ends[k] if o < 0 else o for k, o in log.offsets(keys, at).items()}]
        return by_time + ([] if offset is None else [dict.fromkeys(keys, offset)])

    starts, stops = bounds(since, order.from_offset), [ends, *bounds(until, order.until_offset)]
    if starts and not is_partial:
        _refuse_deleted(log, firsts, since, order.from_offset)
    ranges = {}
    for key in keys:
        stop = min(offsets[key] for offsets in stops)
        ranges[key] = range(min(stop, max(offsets[key] for offsets in (firsts, *starts))), stop)
    times = {"since": since, "until": until}
    return Plan(order, ranges, "".join(f" {word} {show_time(at)}" for word, at in times.items() if at is not None))


def check_rest(log: Log, rest: dict[PartitionKey, range], *, is_partial: bool) -> None:
    """Raises `SetupError` if the log has lost what a replay that was interrupted has yet to read."""
    firsts, ends = log.offsets(rest, EARLIEST), log.offsets(rest, LATEST)
    for key, offsets in rest.items():
        if ends[key] < offsets.stop:
            raise SetupError(f"{key[0]} has been recreated or cut back since this replay began; use another --name")
        if offsets.start < firsts[key] and not is_partial:
            raise _deleted(key, firsts[key], f"this replay stopped at {offsets.start}")


def recall(log: Log, group: str) -> Plan | None:
    # The order is in the first partition's note, so a plan that is recorded meanwhile is seen whole or not at all.
    committed = sorted(log.committed(group, log.all_partitions()).items())
    notes = {key: msgspec.json.decode(found.metadata or "", type=_Note) for key, found in committed}
    ranges = {key: range(notes[key].start, found.offset) for key, found in committed}
    return next((Plan(note.order, ranges, id=note.id) for note in notes.values() if note.order is not None), None)


def record(log: Log, group: str, plan: Plan, *, is_contested: bool) -> Plan:
    """Returns the plan that holds: this one, unless another process has been quicker."""
    offsets: list[TopicPartition] = []
    for key, covered in plan.ranges.items():
        note = _Note(covered.start, plan.id, None if offsets else plan.order)
        offsets.append(TopicPartition(*key, covered.stop, msgspec.json.encode(note).decode()))
    with log.lock(group, min(plan.ranges)[0]) if is_contested else nullcontext(log.outsider(group)) as consumer:
        if earlier := recall(log, group):
            return earlier
        for result in consumer.commit(offsets=offsets, asynchronous=False):
            if result.error:
                raise SetupError(f"cannot record the replay in the group {group}: {result.error.str()}")
    return plan


def _partitions(log: Log, order: Order, topics: Collection[str]) -> list[PartitionKey]:
    found = {topic: log.partitions(topic) for topic in sorted(topics)}
    missing = [topic for topic, keys in found.items() if not keys]
    if missing and (order.topic or order.source or len(missing) == len(found)):
        raise SetupError(f"the topic {missing[0]} does not exist")
    keys = [key for keys in found.values() for key in keys]
    if strangers := set(order.partition) - {number for _, number in keys}:
        raise SetupError(f"there is no partition {min(strangers)}; the last is {max(number for _, number in keys)}")
    return [key for key in keys if not order.partition or key[1] in order.partition]


def _refuse_deleted(log: Log, firsts: Offsets, since: int | None, from_offset: int | None) -> None:
    cut = [key for key, first in firsts.items() if first > (from_offset or 0)]
    if cut and since is None:
        raise _deleted(cut[0], firsts[cut[0]], f"--from-offset is {from_offset}")
    # The times of deleted records are unknown. Only an older record that is still there shows that none is missed.
    for key, oldest in log.look_up(cut, 0).items():
        if since is not None and (oldest.offset < 0 or oldest.timestamp > since):
            kept = "it has no record left" if oldest.offset < 0 else f"its oldest is from {show_time(oldest.timestamp)}"
            raise _deleted(key, firsts[key], f"{kept} and --since is {show_time(since)}")


def _deleted(key: PartitionKey, first: int, detail: str) -> SetupError:
    return SetupError(
        f"the start is older than the retained log: {key[0]}:{key[1]} has deleted the records before offset {first}; "
        f"{detail}; start later, or add --partial to replay what is left"
    )
