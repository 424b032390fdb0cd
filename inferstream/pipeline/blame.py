"""Decides whose fault a failed call was: one request's, or the server's.

- A batch that fails is halved until the culprits stand alone.
- A culprit is blamed only if the model works: the witness, a request that succeeded before, still succeeds. With no
  witness the model's readiness must do, but only when there is no other request to try, and for a few in a row.
- Requests that were under way when the server went down get a strike. After two they run one at a time, and one that
  takes a working server down three more times is blamed.
"""

import threading
from contextlib import suppress

from msgspec.structs import replace

from inferstream.pipeline.runner import Runner, failure_for
from inferstream.schemas.job import Job
from inferstream.schemas.messages import Rejected
from inferstream.triton.errors import Busy, Failed, TritonError, Unavailable

_TRIES_ALONE = 2
_STRIKES_TO_RUN_ALONE = 2
_STRIKES_TO_FAIL = 5
_LONGEST_RUN_WITHOUT_WITNESS = 5

_one_trial_at_a_time = threading.Lock()  # across models, or one's crash would count against the other's request


class Undecided(Unavailable):
    """The `suspects` fail, but so might any request."""

    def __init__(self, suspects: dict[Job, Exception]) -> None:
        super().__init__(f"it has answered nothing since it failed: {next(iter(suspects.values()))}")
        self.suspects = suspects


class Judge:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._failed_without_witness: set[Job] = set()

    def serve(self, jobs: list[Job]) -> None:
        """Runs `jobs`, and fails those that are at fault. Raises `Unavailable` if the rest must wait."""
        if accused := [job for job in jobs if job.strikes >= _STRIKES_TO_RUN_ALONE]:
            jobs = [job for job in jobs if job.strikes < _STRIKES_TO_RUN_ALONE]
        for job in accused:
            is_alone = _one_trial_at_a_time.acquire(timeout=5)  # A model that hangs may not hold up the others.
            try:
                self._put_on_trial(job)
            finally:
                if is_alone:
                    _one_trial_at_a_time.release()
        try:
            self._run(jobs)
        except (Busy, Undecided):
            raise
        except Unavailable:
            for job in jobs:
                job.strikes += 1
            raise

    def works(self) -> bool | None:
        """Whether the model answers what it answered before, or None if it has answered nothing yet."""
        if self.runner.witness is None:
            return None
        try:
            return not self.runner.run([replace(self.runner.witness)])
        except Unavailable:
            return False

    def _run(self, jobs: list[Job]) -> None:
        culprits: dict[Job, Exception] = {}
        setbacks = self.runner.run(jobs)
        if setbacks:
            self._check_model(setbacks[0][1])
        while setbacks:
            group, error = setbacks.pop()
            if len(group) == 1:
                culprits[group[0]] = error
            elif group:
                middle = len(group) // 2
                setbacks += self.runner.run(group[:middle]) + self.runner.run(group[middle:])
        doubtful = {job: culprits[job] for job in culprits if isinstance(culprits[job], Failed)}
        for job in culprits.keys() - doubtful.keys():
            job.outcome = failure_for(culprits[job])
        if doubtful:
            self._try_alone(doubtful)

    def _try_alone(self, culprits: dict[Job, Exception]) -> None:
        """The model must be seen to work both before and after, since it may fall sick or recover at any moment."""
        first_error = next(iter(culprits.values()))
        worked_before = self._check_model(first_error)
        for _ in range(_TRIES_ALONE):
            culprits = {job: error for job in culprits for _, error in self.runner.run([job])}
        if not culprits:
            return
        works = self._check_model(first_error)
        if not (worked_before if works else self._may_blame_unseen(list(culprits))):
            raise Undecided(culprits)
        for job, error in culprits.items():
            job.outcome = failure_for(error)

    def _put_on_trial(self, job: Job) -> None:
        worked = self.works()
        try:
            self._run([job])
        except (Busy, Undecided):
            raise
        except Unavailable as error:
            if not (worked or (worked is None and not self._is_ready())):
                raise Undecided({job: error}) from None
            job.strikes += 1
            if job.strikes < _STRIKES_TO_FAIL:
                raise
            if not (worked or self._may_blame_unseen([job])):
                raise Undecided({job: error}) from None
            message = f"the model went down each of the {job.strikes} times that it was given this request: {error}"
            job.outcome = Rejected("inference_failed", message).failure
            raise

    def _check_model(self, error: Exception) -> bool:
        """Raises `Unavailable` if the model may be the cause of `error`. Returns whether a witness shows otherwise."""
        if not isinstance(error, TritonError):
            return False
        target = self.runner.target
        if not self._is_ready() or self.runner.endpoint.signature(target.name, target.version) != target.signature:
            raise Unavailable(str(error))
        works = self.works()
        if works is False:
            raise Unavailable(f"it fails what it answered before: {error}")
        return bool(works)

    def _is_ready(self) -> bool:
        with suppress(TritonError):
            return self.runner.endpoint.is_ready(self.runner.target.name, self.runner.target.version)
        return False

    def _may_blame_unseen(self, jobs: list[Job]) -> bool:
        """Not the first time: suspects come again only after every other request has had its turn."""
        failed = self._failed_without_witness
        is_second_time = failed.issuperset(jobs)
        if len(failed) <= _LONGEST_RUN_WITHOUT_WITNESS:
            failed.update(jobs[: _LONGEST_RUN_WITHOUT_WITNESS + 1])
        return is_second_time and len(failed) <= _LONGEST_RUN_WITHOUT_WITNESS
