"""Brings the tables of keys in the manual up to date; `MARK` has the command.

They are made from the schema, and from the text under each of its keys. What stands above the mark is kept.
"""

import ast
import inspect
import json
import sys
from collections.abc import Iterator
from datetime import date, datetime
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from msgspec import NODEFAULT, Struct
from msgspec.structs import FieldInfo, fields

from inferstream.schemas.config import Config
from inferstream.schemas.units import Duration, Location, Secret, Size

MARK = "<!-- Generated from the schema: python -m inferstream.reference.config_keys docs/configuration.md -->"

_WORDS: dict[Any, str] = {
    str: "text",
    int: "integer",
    float: "number",
    bool: "boolean",
    date: "date",
    datetime: "time",
    Any: "any value",
    Path: "path",
    Location: "path or name",
    Size: "size",
    Duration: "duration",
    Secret: "secret",
}


def updated(page: str) -> str:
    return "\n".join([page.partition(MARK)[0] + MARK, *_tables_in(Config, "")]) + "\n"


def _tables_in(schema: type[Struct], prefix: str) -> Iterator[str]:
    for field in fields(schema):
        for name, table in _tables_of(field.type, prefix + field.encode_name):
            yield from ["", f"## `[{name}]`", ""]
            yield " ".join((table.__doc__ or "").split())
            notes = _notes(table)
            rows = [_row(key, notes.get(key.name, "")) for key in fields(table) if key.name in notes or _is_plain(key)]
            if rows:
                yield from ["", "| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows]
            yield from _tables_in(table, f"{name}.")


def _tables_of(kind: Any, name: str) -> Iterator[tuple[str, type[Struct]]]:
    """Tables within lists are values, and are described where their key is."""
    if _is_table(kind):
        yield name, kind
    elif get_origin(kind) is dict:
        yield from _tables_of(get_args(kind)[1], f"{name}.NAME")
    elif get_origin(kind) in (Union, UnionType):
        for option in get_args(kind):
            yield from _tables_of(option, name)


def _is_table(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Struct)


def _is_plain(field: FieldInfo) -> bool:
    return not any(_tables_of(field.type, ""))


def _notes(schema: type[Struct]) -> dict[str, str]:
    """The text under each key. Python keeps it nowhere but in the source."""
    notes = {}
    for owner in reversed(schema.__mro__[: schema.__mro__.index(Struct)]):
        (definition,) = ast.parse(inspect.getsource(owner)).body
        assert isinstance(definition, ast.ClassDef)
        for pair in pairwise(definition.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                    notes[key] = " ".join(text.split())
    return notes


def _row(field: FieldInfo, note: str) -> str:
    default = field.default if field.default_factory is NODEFAULT else field.default_factory()
    if field.required:
        shown = "required"
    elif isinstance(default, Size | Duration):
        shown = f'`"{default!s}"`'
    else:
        shown = "" if default in (None, [], {}) or isinstance(default, Struct) else f"`{json.dumps(default)}`"
    cells = f"`{field.encode_name}`", _describe(field.type), shown, note
    return f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |"


def _describe(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        low, high = arguments[1].ge, arguments[1].le
        bounds = "" if low is None else f" from {low}" if high is None else f" from {low} to {high}"
        return _describe(arguments[0]) + bounds
    if origin is Literal:
        return ", ".join(f"`{json.dumps(choice)}`" for choice in arguments)
    if origin in (Union, UnionType):
        return " or ".join(_describe(option) for option in arguments if option is not NoneType)
    if origin is tuple:
        return f"list of {len(arguments)}"
    if origin is list:
        return "list"
    if origin is dict:
        return "table of secrets" if arguments[1] is Secret else "table"
    return "table" if _is_table(kind) else _WORDS[kind]


if __name__ == "__main__":
    manual = Path(sys.argv[1])
    manual.write_text(updated(manual.read_text()))
