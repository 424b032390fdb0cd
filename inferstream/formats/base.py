"""What a wire format is."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from inferstream.schemas.config import Config, Limits
from inferstream.schemas.footprint import check_size
from inferstream.schemas.job import Headers, Job, Record
from inferstream.schemas.messages import Rejected, Source
from inferstream.schemas.names import unknown
from inferstream.schemas.signature import Signature

Reply = tuple[str, bytes | None, bytes | None, int, Headers | None]
"""Topic, value, key, partition (-1 to choose by key) and headers."""


class NotNow(Exception):
    """Something that the format needs is out of reach. The same records are offered again shortly."""


class Format(ABC):
    """Reads the records of one topic, on one thread, and writes their replies, on another."""

    name: str
    """Tells it from others on the same topic. Commits record it, so it changes only if records would be read anew."""
    topics: set[str]
    """The topics that it writes whatever its requests say. They must exist before the worker starts."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.dead_letters = config.topics.dead_letters
        self.keeps_dead_bytes = True
        """Whether a dead letter holds the record, or only points at it."""
        self.heeds_deadlines = True
        """Whether a request's deadline counts. If not, a wrong one is no fault."""
        hashes = {f"sha256:{model.sha256}": name for name, model in reversed(config.models.items()) if model.sha256}
        self._models = hashes | {name: name for name in config.models}

    @property
    def models(self) -> set[str]:
        """The models that its requests can be for."""
        return set(self.config.models)

    @abstractmethod
    def read(self, records: list[Record]) -> list[Job]:
        """Makes a job of each record that it does not skip, in order. A bad record's job has a `Failure` as outcome.

        Jobs with the same `request.model` must have the same `model`, those that failed too; see `resolve`.
        """

    @abstractmethod
    def result(self, job: Job) -> Reply | None:
        """The reply to a job whose outcome is an output, or None if it gets none."""

    @abstractmethod
    def error(self, job: Job) -> Iterator[Reply]:
        """The error event of a job that failed, then ever smaller forms of it. The first that fits is sent."""

    def partial(self, job: Job, sequence: int, output: Any) -> Reply | None:
        """A piece of a streamed result, if the format has such a thing."""
        return None

    def check(self, signatures: Mapping[str, Signature]) -> None:
        """Raises `SetupError` at the start if it cannot feed a model. Those that Triton lacks for now are left out."""

    def resolve(self, job: Job) -> None:
        """Sets the model that `job.request` names, by name or by hash, or raises `Rejected`."""
        request = job.request
        if request.model not in self._models:
            raise Rejected("unknown_model", unknown("model", request.model, self.config.models))
        job.model = self._models[request.model]
        if job.model != request.model:
            version = self.config.models[job.model].version
            if request.version not in (None, version, str(version)):
                raise Rejected("unknown_model", f"that hash is version {version} of {job.model!r}; name no other")


def source_of(record: Record) -> Source:
    return Source(record.topic(), record.partition(), record.offset())


def value_of(record: Record, limits: Limits) -> bytes:
    """Raises `Rejected` if the record's value is null, empty or too large."""
    if not (value := record.value()):
        raise Rejected("malformed_request", f"the request is {'null' if value is None else 'empty'}")
    if len(value) > limits.record:
        raise Rejected("too_large", f"the request has {len(value)} bytes; the limit is {limits.record}")
    check_size("converting the request", 2 * len(value), limits)
    return value
