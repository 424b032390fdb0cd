"""Puts outcomes in the order in which their ledgers let them be written. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from inferstream.formats.base import Format
from inferstream.schemas.batch import Outcomes, Record, Requests, Row, Sink
from inferstream.schemas.columns import groups, join, pick, runs
from inferstream.streams.ledger import Ledger


class Held:
    """Outcomes that wait in a ledger for earlier requests."""

    def __init__(self, outcomes: Outcomes) -> None:
        self.outcomes = outcomes
        self.offsets = [record.offset() for record in records_of(outcomes.requests)]

    def remove(self, offsets: Sequence[int]) -> Outcomes:
        outcomes = self.outcomes
        if offsets == self.offsets:
            return outcomes
        rows = {offset: row for row, offset in enumerate(self.offsets)}
        removed = outcomes.take([rows.pop(offset) for offset in offsets])
        self.outcomes, self.offsets = outcomes.take(list(rows.values())), list(rows)
        return removed


@dataclass(eq=False, slots=True)
class TrackTicket:
    """The ticket of the requests that one read has found for one track."""

    sink: Sink
    partition: tuple[str, int]
    ledger: Ledger[Held]
    track: str
    format: Format


class Ordered(NamedTuple):
    due: list[Outcomes]
    """To be written now, in this order. Earlier outcomes may be among them."""
    dropped: list[Outcomes]
    """Those whose ledger is closed."""


def put_in_order(outcomes: Outcomes) -> Ordered:
    """Enters outcomes in their ledgers, which keep those that must wait."""
    records, in_turn, others = records_of(outcomes.requests), [], []
    for ticket, rows in runs(tickets_of(outcomes.requests)):
        if ticket.ledger.finish_in_turn(ticket.track, pick(records, rows)):
            in_turn.append(rows)
        else:
            others.append(rows)
    if not others:
        return Ordered([outcomes], [])
    ordered, early = Ordered([outcomes.take(join(in_turn))] if in_turn else [], []), outcomes.take(join(others))
    for (ledger, track), own in groups([(each.ledger, each.track) for each in tickets_of(early.requests)]).items():
        if ledger.is_closed:
            ordered.dropped.append(early.take(own))
            continue
        held = Held(early.take(own))
        for due in ledger.finish(track, dict.fromkeys(held.offsets, held)):
            ordered.due.extend(_collect(due))
    return ordered


def tickets_of(requests: Requests) -> Sequence[TrackTicket]:
    """For requests that came from Kafka, as are the functions that follow."""
    return cast(Sequence[TrackTicket], requests.tickets)


def records_of(requests: Requests) -> Sequence[Record]:
    return cast(Sequence[Record], requests.records)


def format_of(request: Row) -> Format:
    return cast(TrackTicket, request.ticket).format


def record_of(request: Row) -> Record:
    return cast(Record, request.record)


def _collect(due: dict[int, Held]) -> list[Outcomes]:
    offsets, places = list(due), groups(list(due.values()))
    parts = [held.remove(pick(offsets, rows)) for held, rows in places.items()]
    order = join(places.values())
    if order == sorted(order):
        return parts
    return [Outcomes.join(parts).take(sorted(range(len(order)), key=order.__getitem__))]
