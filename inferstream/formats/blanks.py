"""Where a format starts: jobs that know their records, but not yet their requests."""

from collections.abc import Callable

from inferstream.formats.base import source_of
from inferstream.formats.headers import OWN_HEADERS, UNREADABLE_HEADER, headers_size, origin_of, read_headers
from inferstream.schemas.job import HEADER_OVERHEAD, JOB_OVERHEAD, Headers, Job, Record
from inferstream.schemas.messages import ABSENT, Failure, Rejected, Request


def blank_job(record: Record) -> Job:
    """A job that has the record's key, headers and size, and an id, but no request yet.

    Its id is where the record is in the log or, for a dead letter that was sent back, where it first was.
    """
    key = record.key()
    size = JOB_OVERHEAD + len(record.value() or b"") + len(key or b"")
    job = Job(Request(ABSENT, id=str(source_of(record))), True, size, "", record, key)
    headers = read_headers(record)
    if UNREADABLE_HEADER in headers:
        job.outcome = Failure("malformed_request", "a header's name is not UTF-8")
    job.size += headers_size(headers)
    job.headers = [header for header in headers if not header[0].startswith(OWN_HEADERS)]
    job.request.id = origin_of(headers) or job.request.id
    return job


def blank_jobs(records: list[Record], headers: list[Headers | None], model: str = "") -> list[Job]:
    """`blank_job` for each record, at a third of the cost. A job has the very list of headers unless one was ours."""
    jobs = []
    for record, own in zip(records, headers, strict=True):
        key = record.key()
        size = JOB_OVERHEAD + len(record.value() or b"") + len(key or b"")
        for name, content in own or ():
            size += HEADER_OVERHEAD + len(name) + len(content or b"")
            if name.startswith(OWN_HEADERS):
                job = blank_job(record)
                job.model, job.request.model = model, model or None
                break
        else:
            request = Request(ABSENT, model or None, f"{record.topic()}:{record.partition()}:{record.offset()}")
            job = Job(request, True, size, model, record, key, own)
        jobs.append(job)
    return jobs


def for_each(jobs: list[Job], step: Callable[[Job], None]) -> None:
    """Also for jobs that have failed, since a step may find what their error event needs. The first failure stands."""
    for job in jobs:
        try:
            step(job)
        except Rejected as rejection:
            job.outcome = job.outcome or rejection.failure
