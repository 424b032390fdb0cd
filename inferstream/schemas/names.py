"""Messages about names that someone mistyped."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache


def quote(text: object) -> str:
    """A caller's text, short enough for a message."""
    text = str(text)
    return repr(text if len(text) <= 80 else text[:77] + "...")


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Says that `name` is no known `kind`, and which one is nearest."""
    return f"unknown {kind} {quote(name)}; {_suggest(str(name)[:80].lower(), tuple(known))}"


@lru_cache(1024)  # A broken producer repeats its mistake, and difflib is slow.
def _suggest(name: str, known: tuple[str, ...]) -> str:
    if not known:
        return "there are none"
    (nearest,) = get_close_matches(name, known, n=1, cutoff=0)
    is_no_typo = 1 < len(known) <= 12 and not get_close_matches(name, known, n=1, cutoff=0.5)
    return f"the nearest known one is {nearest!r}" + (f", of {', '.join(known)}" if is_no_typo else "")


def explain(error: Exception, kind: str, schema: object) -> str:
    """Words msgspec's complaint about a value that should have been a `schema`, whose fields are called `kind`."""
    if isinstance(error, RecursionError):
        return "nested too deeply"
    match = re.fullmatch(r"Object contains unknown field `([^`]*)`", str(error))
    if match and hasattr(schema, "__struct_encode_fields__"):
        if not match[1]:  # What the clients make of a bare array, unless they know the model's task.
            return f"a bare tensor was given, where this model takes {', '.join(schema.__struct_encode_fields__)}"
        return unknown(kind, match[1], schema.__struct_encode_fields__)
    return str(error).replace("`$.", "`")
