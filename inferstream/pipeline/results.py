"""What has become of the requests of one batch, while it is being served."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from inferstream.schemas.batch import NO_REQUESTS, Headers, History, Outcomes, Requests
from inferstream.schemas.columns import Rows, merge, pick, where
from inferstream.schemas.messages import Failure


class Answer(NamedTuple):
    """The outputs of some rows."""

    rows: Rows
    outputs: Sequence[object]
    sizes: Sequence[int]
    version: str


class Served(NamedTuple):
    """A batch that has been served, in three parts."""

    outcomes: Outcomes | None
    lacking: Sequence[tuple[Requests, str]] = ()
    """Single requests, each with the address of the content that it lacks."""
    left: Requests = NO_REQUESTS
    """Those to be tried again."""


class Results:
    """Only the thread that serves the batch uses it. Everything is by row."""

    def __init__(self, requests: Requests) -> None:
        self.requests = requests
        self.answers: list[Answer] = []
        self.failures: dict[int, Failure] = {}
        self.lacking: dict[int, str] = {}
        self.traced_headers: dict[int, Headers] = {}
        self.histories: dict[int, History] = defaultdict(History)
        if any(requests.histories):
            self.histories.update((row, history) for row, history in enumerate(requests.histories) if history)

    def add(self, answer: Answer) -> None:
        """A list of outputs may have a `Failure` in the place of any."""
        rows, outputs, sizes, version = answer
        if isinstance(outputs, list) and Failure in map(type, outputs):
            self.failures |= {row: each for row, each in zip(rows, outputs, strict=True) if type(each) is Failure}
            good = where(type(each) is not Failure for each in outputs)
            answer = Answer(pick(rows, good), pick(outputs, good), pick(sizes, good), version)
        self.answers.append(answer)

    def untried(self, rows: Rows) -> list[int]:
        """Those of `rows` that have no outcome, and are not known to lack content."""
        settled = set(self.failures).union(self.lacking, *(answer.rows for answer in self.answers))
        return [row for row in rows if row not in settled]

    def forget(self, rows: Rows) -> None:
        """Takes back all answers, and the failures of `rows`."""
        self.answers.clear()
        for row in rows:
            self.failures.pop(row, None)

    def close(self) -> Served:
        requests, answers, everyone = self.requests, self.answers, range(len(self.requests))
        if self.histories:
            requests = replace(requests, histories=list(map(self.histories.get, everyone)))
        if self.traced_headers:
            requests = replace(requests, headers=list(map(self.traced_headers.get, everyone, requests.headers)))
        outcomes = Outcomes(
            requests,
            merge(len(everyone), [(answer.rows, answer.outputs) for answer in answers], None),
            list(map(self.failures.get, everyone)) if self.failures else (None,) * len(everyone),
            merge(len(everyone), [(answer.rows, (answer.version,) * len(answer.rows)) for answer in answers], ""),
            merge(len(everyone), [(answer.rows, answer.sizes) for answer in answers], 0),
        )
        if len(self.failures) + sum(len(answer.rows) for answer in answers) == len(everyone):
            return Served(outcomes)
        left = self.untried(everyone)
        done = sorted(set(everyone).difference(left, self.lacking))
        lacking = [(requests.take([row]), address) for row, address in self.lacking.items()]
        return Served(outcomes.take(done) if done else None, lacking, requests.take(left))
