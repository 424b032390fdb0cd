"""Where a format starts: jobs that know their records, but not yet their requests."""

from collections.abc import Callable
from itertools import repeat

from inferstream.formats.headers import UNREADABLE_HEADER, marked, names_in, origin_of, passed_on, without_credentials
from inferstream.schemas.job import HEADER_OVERHEAD, JOB_OVERHEAD, Headers, Job, Record
from inferstream.schemas.messages import ABSENT, Failure, Rejected, Request


def blank_jobs(records: list[Record], headers: list[Headers | None], model: str = "") -> list[Job]:
    """Each has its record's key and size, and the headers that its reply may have.

    Its id is where the record is in the log or, for a dead letter that was sent back, where it first was.
    """
    keys = [record.key() for record in records]
    sizes = sizes_of([record.value() or b"" for record in records], keys, headers)
    requests = [Request(ABSENT, model or None, f"{r.topic()}:{r.partition()}:{r.offset()}") for r in records]
    names = names_in(headers)
    kept = without_credentials(headers, names)
    jobs = list(map(Job, requests, repeat(True), sizes, repeat(model), records, keys, kept))
    for index in marked(headers, names):
        job, own = jobs[index], headers[index] or []
        if UNREADABLE_HEADER in own:
            job.outcome = Failure("malformed_request", "a header's name is not UTF-8")
        job.headers = passed_on(own)
        job.request.id = origin_of(own) or job.request.id
    return jobs


def sizes_of(values: list[bytes], keys: list[bytes | None], headers: list[Headers | None]) -> list[int]:
    """The memory that the job of each record takes."""
    sizes = []
    for value, key, own in zip(values, keys, headers, strict=True):
        size = len(value) + len(key or b"")
        for name, content in own or ():
            size += len(name) + len(content or b"") + HEADER_OVERHEAD
        sizes.append(size + JOB_OVERHEAD)
    return sizes


def for_each(jobs: list[Job], step: Callable[[Job], None]) -> None:
    """Also for jobs that have failed, since a step may find what their error event needs. The first failure stands."""
    for job in jobs:
        try:
            step(job)
        except Rejected as rejection:
            job.outcome = job.outcome or rejection.failure
