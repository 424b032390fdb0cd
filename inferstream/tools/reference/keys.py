"""Brings the manual's tables of keys up to date: `python -m inferstream.tools.reference.keys`, in a checkout.

They are made from the schema, and from the text under each of its keys. What stands above the mark is kept.
"""

import ast
import inspect
import json
from collections.abc import Iterator
from datetime import date, datetime
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from msgspec import NODEFAULT, Struct
from msgspec.structs import FieldInfo, fields

from inferstream.config.tables import Config
from inferstream.engines.builder_options import Option
from inferstream.engines.recipe import Recipe
from inferstream.errors import one_line
from inferstream.schemas.units import Duration, Location, Secret, Size

PAGES: dict[str, type[Struct]] = {"docs/configuration.md": Config, "docs/engine-options.md": Recipe}
MARK = "<!-- Generated from the schema: python -m inferstream.tools.reference.keys -->"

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


def updated(page: str, schema: type[Struct]) -> str:
    return "\n".join([page.partition(MARK)[0] + MARK, *_section(schema, "")]) + "\n"


def _section(table: type[Struct], prefix: str) -> Iterator[str]:
    """The keys of `table`, and then a section for each table within it."""
    notes = _notes(table)
    if rows := [_row(key, notes.get(key.name, "")) for key in fields(table) if key.name in notes or _is_plain(key)]:
        yield from ["", "| Key | Type | Default | Meaning |", "|---|---|---|---|", *rows]
    for field in fields(table):
        for name, inner in _tables_of(field.type, prefix + field.encode_name):
            header = f"[[{name}]]" if get_origin(field.type) is list else f"[{name}]"
            yield from ["", f"## `{header}`", "", one_line(inner.__doc__)]
            yield from _section(inner, f"{name}.")


def _tables_of(kind: Any, name: str) -> Iterator[tuple[str, type[Struct]]]:
    origin, arguments = get_origin(kind), get_args(kind)
    if _is_table(kind):
        yield name, kind
    elif origin is list and _is_table(arguments[0]):
        yield name, arguments[0]
    elif origin is dict:
        yield from _tables_of(arguments[1], f"{name}.NAME")
    elif origin in (Union, UnionType):
        for option in arguments:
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
                    notes[key] = one_line(text)
    return notes


def _row(field: FieldInfo, note: str) -> str:
    default = field.default if field.default_factory is NODEFAULT else field.default_factory()
    if field.required:
        shown = "required"
    elif isinstance(default, Size | Duration):
        shown = f'`"{default!s}"`' if default else '`"0s"`'
    elif isinstance(default, float):
        shown = f"`{default:g}`"
    else:
        shown = "" if default in (None, [], {}) or isinstance(default, Struct) else f"`{json.dumps(default)}`"
    if isinstance(option := field.default_factory, Option):
        note += ("" if option.rtx else " Not in TensorRT-RTX.") + (f" *{option.members}*" if option.members else "")
    cells = f"`{field.encode_name}`", _describe(field.type), shown, note
    return f"| {' | '.join(cell.replace('|', '&#124;') for cell in cells)} |"


def _describe(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        low, high = arguments[1].ge, arguments[1].le
        bounds = "" if low is None else f" from {low}" if high in (None, 2**31 - 1) else f" from {low} to {high}"
        return _describe(arguments[0]) + bounds
    if origin is Literal:
        return ", ".join(f"`{json.dumps(choice)}`" for choice in arguments)
    if origin in (Union, UnionType):
        return " or ".join(_describe(option) for option in arguments if option is not NoneType)
    if origin is tuple:
        return f"list of {len(arguments)}"
    if origin in (list, dict):
        is_simple = arguments[-1] in (str, bool, float, Path, Size, Secret) or get_origin(arguments[-1]) is Literal
        return ("list" if origin is list else "table") + (f" of {_describe(arguments[-1])}" if is_simple else "")
    return "table" if _is_table(kind) else _WORDS[kind]


if __name__ == "__main__":
    for name, schema in PAGES.items():
        Path(name).write_text(updated(Path(name).read_text(), schema))
