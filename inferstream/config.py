"""Reads `inferstream.toml` and the environment variables that override it."""

import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import msgspec

from inferstream.errors import SetupError
from inferstream.schemas.config import Config
from inferstream.schemas.names import unknown
from inferstream.schemas.units import Duration, Location, Secret, Size

T = TypeVar("T")

_PREFIX = "INFERSTREAM_"


class _Variable(str):
    """The text of an environment variable, whose type only the schema can tell."""


def load_config(path: str | Path = "inferstream.toml", environment: Mapping[str, str] = os.environ) -> Config:
    """Reads a configuration, in which `INFERSTREAM_KAFKA__GROUP` overrides `group` under `[kafka]`, and so on."""
    path = Path(path)
    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}; name the configuration with --config") from error
    except ValueError as error:
        raise SetupError(f"{path} is not TOML in UTF-8: {error}") from error
    for variable, text in environment.items():
        # Kubernetes sets variables such as INFERSTREAM_PORT for a service of that name; they have no "__".
        if variable.startswith(_PREFIX) and "__" in variable:
            _override(tables, variable.removeprefix(_PREFIX).lower().split("__"), text)
    return parse(tables, Config, path.absolute().parent)


def parse(value: Any, schema: type[T], folder: Path, key: str = "") -> T:
    """Converts what TOML gave into `schema`. Unlike `msgspec.convert`, it names the whole key of a mistake."""
    try:
        converted: T = _convert(value, schema, folder, key)
    except (ValueError, msgspec.ValidationError) as error:
        raise SetupError(f"{key or 'configuration'}: {error}") from error
    return converted


def _override(table: dict[str, Any], keys: list[str], text: str) -> None:
    # A variable's name cannot hold the dots, dashes or letter case of a model's.
    key = next((name for name in table if re.sub(r"\W", "_", name.lower()) == keys[0]), keys[0])
    if len(keys) == 1:
        table[key] = _Variable(text)
    else:
        if not isinstance(table.get(key), dict):
            table[key] = {}
        _override(table[key], keys[1:], text)


def _convert(value: Any, schema: Any, folder: Path, key: str) -> Any:
    origin, arguments = get_origin(schema), get_args(schema)
    if origin in (Union, UnionType):
        return _convert_union(value, [option for option in arguments if option is not NoneType], folder, key)
    if origin is Annotated and get_origin(arguments[0]) is list:
        return msgspec.convert(_convert(value, arguments[0], folder, key), schema)
    if isinstance(value, _Variable):
        value = _read_variable(value, arguments[0] if origin is Annotated else schema)
    if origin is list:
        return [parse(item, arguments[0], folder, key) for item in (value if isinstance(value, list) else [value])]
    if origin is dict:
        return {name: parse(item, arguments[1], folder, f"{key}.{name}") for name, item in _table(value).items()}
    if isinstance(schema, type) and issubclass(schema, msgspec.Struct):
        return _convert_table(_table(value), schema, folder, key)
    if schema in (Size, Duration):
        return schema.parse(value)
    if schema in (Path, Location, Secret):
        text = msgspec.convert(value, str)
        if schema is Secret:
            return Secret(text)
        path = folder / Path(text).expanduser()
        return schema(path if schema is Path or text.startswith((".", "~")) or path.exists() else text)
    try:
        return msgspec.convert(value, schema)
    except msgspec.ValidationError:
        if choices := [choice for choice in arguments if isinstance(choice, str)]:
            raise ValueError(f"expected one of {', '.join(map(repr, choices))}, not {value!r}") from None
        raise


def _convert_union(value: Any, options: list[Any], folder: Path, key: str) -> Any:
    """Takes the first option whose outline, a list, a table or a single value, is that of `value`."""

    def outline(option: Any) -> type | None:
        origin = get_origin(option) or option
        is_table = origin is dict or (isinstance(origin, type) and issubclass(origin, msgspec.Struct))
        return dict if is_table else list if origin in (list, tuple) else None

    if isinstance(value, _Variable) and value.startswith(("[", "{")):
        value = _read_variable(value, Any)
    *others, last = [option for option in options if outline(option) is outline(type(value))] or options[:1]
    for option in others:
        try:
            return _convert(value, option, folder, key)
        except (ValueError, SetupError):
            continue
    return _convert(value, last, folder, key)


def _convert_table(table: dict[str, Any], schema: type[msgspec.Struct], folder: Path, key: str) -> msgspec.Struct:
    fields = {field.encode_name: field for field in msgspec.structs.fields(schema)}
    if strangers := [name for name in table if name not in fields]:
        raise ValueError(unknown("key", strangers[0], fields))
    if missing := [name for name, field in fields.items() if field.required and name not in table]:
        raise ValueError(f"`{missing[0]}` is required")
    prefix = f"{key}." if key else ""
    return schema(
        **{fields[name].name: parse(v, fields[name].type, folder, prefix + name) for name, v in table.items()}
    )


def _table(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("expected a table")
    return value


def _read_variable(text: str, schema: Any) -> Any:
    if isinstance(schema, type) and issubclass(schema, str | Path):
        return str(text)
    if get_origin(schema) is list and not text.startswith(("[", "{")):
        return [_Variable(item.strip()) for item in text.split(",") if item.strip()]
    try:
        return tomllib.loads(f"value = {text.lower() if schema is bool else text}")["value"]
    except ValueError:
        return str(text)
