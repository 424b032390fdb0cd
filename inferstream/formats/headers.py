"""The headers of a record, read safely."""

import gc
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from inferstream.schemas.batch import Headers

OWN_HEADERS = "inferstream-"
ERROR_HEADER = "inferstream-error"
ORIGIN_HEADER = "inferstream-origin"

UNREADABLE_HEADER = (OWN_HEADERS + "\udcff", None)
"""Stands for the headers whose names were not UTF-8. No record can have it, and none may be given it."""

_CREDENTIAL = re.compile(
    r"(authorization|authentication|cookies?|passw(or)?d|secret|credentials?|jwt|bearer|^x?(auth|token)"
    r"|(api|access|auth|private|secret|subscription)key"
    r"|(api|access|auth|authorization|bearer|csrf|id|jwt|private|refresh|security|session|vault|xsrf)token)$"
)
"""How their names end. A mere `key` or `token` is not enough, since callers find their replies by such headers."""


def headers_of_each(records: Sequence[Any]) -> list[Headers | None]:
    """The only safe way to call `headers` on confluent-kafka's messages.

    Given a name that is not UTF-8, that method sets an exception yet returns a list, in which the name is a null
    pointer that crashes Python when touched. Only a call through C, as by `map`, is sure to notice the exception.
    """
    found: list[Headers | None] = []
    remaining = map(type(records[0]).headers, records) if records else ()
    while len(found) < len(records):
        try:
            found.extend(remaining)
        except SystemError:
            record = records[len(found)]
            readable = [header for header in record.headers() if len(gc.get_referents(header)) == 2]
            found.append([*readable, UNREADABLE_HEADER])
            record.set_headers(found[-1])
    return found


def read_headers(record: Any) -> Headers:
    return headers_of_each([record])[0] or []


def is_credential(name: str) -> bool:
    return _ends_as_credential(name[-64:])


@lru_cache(1024)
def _ends_as_credential(name: str) -> bool:
    return _CREDENTIAL.search(re.sub("[^a-z]", "", name.lower())) is not None


def passed_on(headers: Headers) -> Headers:
    """Those that may be copied to another record: all but ours and credentials."""
    return [header for header in headers if not (header[0].startswith(OWN_HEADERS) or is_credential(header[0]))]


def origin_of(headers: Headers) -> str | None:
    """Where a dead letter that was sent back first was."""
    origin = dict(headers).get(ORIGIN_HEADER)
    return origin[:300].decode(errors="replace") if origin else None
