"""What a wire format is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from inferstream.config.tables import Config
from inferstream.formats.records import Records
from inferstream.schemas.batch import Headers, Outcome, Outcomes, Requests, Row, Version
from inferstream.schemas.columns import Rows, pick
from inferstream.schemas.encoding import encoding_output
from inferstream.schemas.footprint import check_output_size, check_size
from inferstream.schemas.limits import Limits
from inferstream.schemas.messages import Failure, Rejected
from inferstream.schemas.names import unknown
from inferstream.schemas.signature import Signature
from inferstream.schemas.units import KiB

NO_ID = "(none)"
"""For a template. A request that keeps this very object gets its default id."""
_LARGE_OUTPUT = 64 * KiB


class Reply(NamedTuple):
    """A record to write."""

    topic: str
    value: bytes | None
    key: bytes | None
    partition: int
    """-1 leaves the choice to the key."""
    headers: Headers | None


class Replies(NamedTuple):
    """A column for each field of `Reply`."""

    topics: Sequence[str]
    values: Sequence[bytes | None]
    keys: Sequence[bytes | None]
    partitions: Sequence[int]
    headers: Sequence[Headers | None]

    @classmethod
    def of(cls, reply: Reply) -> "Replies":
        return cls._make(zip(reply, strict=True))

    def row(self, row: int) -> Reply:
        return Reply._make(column[row] for column in self)

    def take(self, rows: Rows) -> "Replies":
        return Replies._make([pick(column, rows) for column in self])


class Reading(NamedTuple):
    """The requests that a format has found in some records, in their order."""

    requests: Requests
    settled: Mapping[int, Failure | None]
    """The rows that need no model: bad ones, each with its failure, and tombstones."""

    def take(self, rows: Rows) -> "Reading":
        settled = self.settled
        kept = {new: settled[old] for new, old in enumerate(rows) if old in settled} if settled else {}
        return Reading(self.requests.take(rows), kept)

    def split(self) -> tuple[Requests, Outcomes | None]:
        """The requests for a model, and the outcomes of the others."""
        if not self.settled:
            return self.requests, None
        settled, fresh = self.requests.split([row in self.settled for row in range(len(self.requests))])
        return fresh, Outcomes.unserved(settled, [self.settled[row] for row in sorted(self.settled)])


class NotNow(Exception):
    """Something that the format needs is out of reach. The same records are offered again shortly."""


class Format(ABC):
    """Reads the records of one topic, on one thread, and writes their replies, on another."""

    name: str
    """Tells it from others on the same topic. Commits record it, so it changes only if records would be read anew."""
    topics: set[str]
    """The topics that it writes whatever its requests say. They must exist before the worker starts."""
    default_model = ""
    """The model of a request that names none."""
    can_refer = True
    """Whether its replies can refer to the store for an output that is too large."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.dead_letters = config.topics.dead_letters
        self.keeps_dead_bytes = True
        """Whether a dead letter holds the record, or only points at it."""
        self.heeds_deadlines = True
        """Whether a request's deadline counts. If not, a wrong one is no fault."""
        hashes = {f"sha256:{model.sha256}": name for name, model in reversed(config.models.items()) if model.sha256}
        self._models: dict[str | None, str] = dict((hashes | {name: name for name in config.models}).items())

    @property
    def models(self) -> set[str]:
        """The models that its requests can be for."""
        return set(self.config.models)

    @abstractmethod
    def read(self, records: Records) -> Reading:
        """Makes a request of each record that it does not skip. Those with the same `name` have the same `model`."""

    @abstractmethod
    def write(self, outcomes: Outcomes) -> Replies:
        """The replies to requests that have not failed. Call it through `results`."""

    @abstractmethod
    def error(self, request: Row, failure: Failure) -> Iterator[Reply]:
        """A request's error event, then ever smaller forms of it. The first that fits is sent."""

    def partial(self, outcome: Outcome, sequence: int) -> Reply | None:
        """A piece of a streamed result, if the format has such a thing."""
        return None

    def censor(self, failure: Failure) -> Failure:
        """`failure` as others may read it."""
        return failure

    def check(self, signatures: Mapping[str, Signature]) -> None:
        """Raises `SetupError` at the start if it cannot feed a model. Those that Triton lacks for now are left out."""

    def results(self, outcomes: Outcomes) -> Replies:
        """`write`, or `Rejected` if an output cannot be encoded, or not within the limit on memory."""
        with encoding_output():
            if len(outcomes) == 1 or max(outcomes.sizes) >= _LARGE_OUTPUT:
                for output, is_json in zip(outcomes.outputs, outcomes.requests.are_json, strict=True):
                    check_output_size(output, is_json, self.config.limits)
            return self.write(outcomes)

    def resolve(self, name: str | None, version: Version = None) -> str:
        """The configured model with that name or hash. Raises `Rejected`."""
        if name is None:
            raise Rejected("malformed_request", "the field `model` is missing")
        if name not in self._models:
            raise Rejected("unknown_model", unknown("model", name, self.config.models))
        model = self._models[name]
        pinned = self.config.models[model].version
        if model != name and version not in (None, pinned, str(pinned)):
            raise Rejected("unknown_model", f"that hash is version {pinned} of {model!r}; name no other")
        return model


def read_each(records: Records, template: Row, fill: Callable[[Row, Records, int], bool]) -> Reading:
    """Reads a format that must be parsed record by record.

    `fill` completes a copy of `template` from the record in a row, and says whether it is to be answered. If it raises
    `Rejected`, the error event has what it has filled in so far. An input of None makes a tombstone.
    """
    requests: list[Row] = []
    settled: dict[int, Failure | None] = {}
    unreadable = records.failures()
    for row, request in enumerate(records.requests(template)):
        try:
            if not fill(request, records, row):
                continue
            if request.input is None:
                settled[len(requests)] = None
        except Rejected as rejection:
            settled[len(requests)] = rejection.failure
        if request.id is NO_ID:
            request.id = records.default_id(row)
        if row in unreadable:
            settled[len(requests)] = unreadable[row]
        requests.append(request)
    return Reading(Requests.of(requests), settled)


def checked_value(value: bytes | None, limits: Limits) -> bytes:
    """Raises `Rejected` if a record's value is null, empty or too large."""
    if not value:
        raise Rejected("malformed_request", f"the request is {'null' if value is None else 'empty'}")
    if len(value) > limits.record:
        raise Rejected("too_large", f"the request has {len(value)} bytes; the limit is {limits.record}")
    return value


def convertible_value(value: bytes | None, limits: Limits) -> bytes:
    """`checked_value`, for a format that makes a copy of what the value holds."""
    value = checked_value(value, limits)
    check_size("converting the request", 2 * len(value), limits)
    return value
