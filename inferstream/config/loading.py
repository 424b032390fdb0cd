"""Between TOML and the typed configuration, with the environment variables that override it."""

import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, NamedTuple, TypeVar, Union, get_args, get_origin

import msgspec

from inferstream.config.tables import Config
from inferstream.errors import SetupError
from inferstream.schemas.names import unknown
from inferstream.schemas.units import Duration, Location, Secret, Size

T = TypeVar("T")

_PREFIX = "INFERSTREAM_"
_OF_KUBERNETES = re.compile(r"^\w+_(SERVICE_(HOST=|PORT)|PORT_\d+_(TCP|UDP|SCTP)|PORT=(tcp|udp|sctp)://)")
"""What it sets for each service, which may well be called inferstream-web."""


class _Variable(str):
    """The text of an environment variable, whose type only the schema can tell."""


class _Surroundings(NamedTuple):
    folder: Path
    environment: Mapping[str, str]

    def path(self, text: str) -> Path:
        return self.folder / os.path.expanduser(text)  # noqa: PTH111 (pathlib raises for a user who is unknown)


def load_config(
    path: str | Path = "inferstream.toml",
    environment: Mapping[str, str] = os.environ,
    flags: Mapping[str, str | None] = {},
) -> Config:
    """Reads a configuration, in which `INFERSTREAM_KAFKA__GROUP` overrides `group` under `[kafka]`, and so on.

    `flags`, by dotted key, override both, and are checked like the rest.
    """
    tables = read_toml(Path(path), "; name the configuration with --config, or write one with `inferstream init`")
    others = []
    for variable, text in environment.items():
        if variable.startswith(_PREFIX) and "__" in variable:
            _override(tables, variable.removeprefix(_PREFIX).lower().split("__"), text)
        elif not _OF_KUBERNETES.search(f"{variable}={text}"):
            others.append(variable)
    for variable in set(others) - set(_secret_variables(tables)):
        _check_spelling(variable)
    for key, flag in flags.items():
        if flag:
            _override(tables, key.split("."), flag)
    return _parse(tables, Config, _Surroundings(Path(path).absolute().parent, environment), "")


def read_toml(path: Path, remedy: str = "") -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}{remedy}") from error
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not TOML in UTF-8: {error}") from None


def inline_toml(value: object) -> str:
    """For a file that people will edit. TOML libraries write only whole documents, without comments."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{toml_key(key)} = {inline_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(inline_toml, value))}]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")


def toml_key(key: str) -> str:
    return key if re.fullmatch(r"[\w-]+", key, re.ASCII) else inline_toml(key)


def parse(value: Any, schema: type[T], folder: Path, key: str = "") -> T:
    """Converts what TOML gave into `schema`. Unlike `msgspec.convert`, it names the whole key of a mistake."""
    return _parse(value, schema, _Surroundings(folder, os.environ), key)


def _parse(value: Any, schema: type[T], around: _Surroundings, key: str) -> T:
    try:
        converted: T = _convert(value, schema, around, key)
    except (ValueError, msgspec.ValidationError) as error:
        hint = " (set by an environment variable)" if isinstance(value, _Variable) else ""
        raise SetupError(f"{key}{hint}: {error}" if key else str(error)) from error
    return converted


def _secret_variables(table: dict[str, Any]) -> Iterator[str]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _secret_variables(value)
        elif key == "env":
            yield str(value)


def _check_spelling(variable: str) -> None:
    """Refuses a variable that has the words of a key but would not set it."""
    words = re.findall("[a-z0-9]+", variable.lower())
    if words[:1] == ["inferstream"] and (keys := next(_keys_spelt(words[1:], Config), None)):
        raise SetupError(f"the variable {variable} sets nothing; name it {_PREFIX}{'__'.join(keys).upper()}")


def _keys_spelt(words: list[str], schema: Any) -> Iterator[list[str]]:
    """Each way to join `words` into the names of nested tables and a key of `schema`."""
    origin, arguments = get_origin(schema), get_args(schema)
    is_table = isinstance(schema, type) and issubclass(schema, msgspec.Struct)
    if origin in (Union, UnionType):
        yield from (keys for option in arguments for keys in _keys_spelt(words, option))
    elif not words or (schema is Secret and words in (["env"], ["file"])):
        yield from [] if is_table else [words]
    elif is_table or origin is dict:
        types = {field.encode_name: field.type for field in msgspec.structs.fields(schema)} if is_table else {}
        for count in range(1, len(words) + 1):
            name = "_".join(words[:count])
            if name in types or not is_table:
                yield from ([name, *keys] for keys in _keys_spelt(words[count:], types.get(name) or arguments[1]))


def _override(table: dict[str, Any], keys: list[str], text: str) -> None:
    # A variable's name cannot hold the dots, dashes or letter case of a model's.
    key = next((name for name in table if re.sub(r"\W", "_", name.lower()) == keys[0]), keys[0])
    if len(keys) == 1:
        table[key] = _Variable(text)
    else:
        if not isinstance(table.get(key), dict) or {*table[key], keys[1]} == {"env", "file"}:  # a secret has one
            table[key] = {}
        _override(table[key], keys[1:], text)


def _convert(value: Any, schema: Any, around: _Surroundings, key: str) -> Any:
    origin, arguments = get_origin(schema), get_args(schema)
    if isinstance(value, dict) and _may_be_secret(schema):
        return _read_secret(value, around)
    if origin in (Union, UnionType):
        return _convert_union(value, [option for option in arguments if option is not NoneType], around, key)
    if origin is Annotated and get_origin(arguments[0]) is list:
        return msgspec.convert(_convert(value, arguments[0], around, key), schema)
    if isinstance(value, _Variable):
        value = _read_variable(value, arguments[0] if origin is Annotated else schema)
    if origin is list:
        return [_parse(item, arguments[0], around, key) for item in (value if isinstance(value, list) else [value])]
    if origin is dict:
        items = _dotted(_table(value)) if _may_be_secret(arguments[1]) else _table(value).items()
        return {name: _parse(item, arguments[1], around, f"{key}.{name}") for name, item in items}
    if isinstance(schema, type) and issubclass(schema, msgspec.Struct):
        return _convert_table(_table(value), schema, around, key)
    if schema in (Size, Duration):
        return schema.parse(value)
    if schema in (Path, Location, Secret):
        text = msgspec.convert(value, str)
        if schema is Secret:
            return Secret(text)
        path = around.path(text)
        is_path = schema is Path or text.startswith((".", "~")) or os.path.exists(path)  # noqa: PTH110 (never raises)
        return schema(path if is_path else text)
    try:
        return msgspec.convert(value, schema)
    except msgspec.ValidationError:
        if choices := [choice for choice in arguments if isinstance(choice, str)]:
            if alike := [choice for choice in choices if choice.lower() == str(value).lower()]:
                return alike[0]
            raise ValueError(f"expected one of {', '.join(map(repr, choices))}, not {value!r}") from None
        raise


def _convert_union(value: Any, options: list[Any], around: _Surroundings, key: str) -> Any:
    """Takes the first option whose outline, a list, a table or a single value, is that of `value`."""

    def outline(option: Any) -> type | None:
        origin = get_origin(option) or option
        is_table = origin is dict or (isinstance(origin, type) and issubclass(origin, msgspec.Struct))
        return dict if is_table else list if origin in (list, tuple) else None

    if isinstance(value, _Variable) and value.startswith(("[", "{")) and any(map(outline, options)):
        value = _read_variable(value, Any)
    *others, last = [option for option in options if outline(option) is outline(type(value))] or options[:1]
    for option in others:
        try:
            return _convert(value, option, around, key)
        except (ValueError, SetupError):
            continue
    return _convert(value, last, around, key)


def _convert_table(
    table: dict[str, Any], schema: type[msgspec.Struct], around: _Surroundings, key: str
) -> msgspec.Struct:
    fields = {field.encode_name: field for field in msgspec.structs.fields(schema)}
    if strangers := [name for name in table if name not in fields]:
        raise ValueError(unknown("key", strangers[0], fields))
    if missing := [name for name, field in fields.items() if field.required and name not in table]:
        raise ValueError(f"`{missing[0]}` is required")
    prefix = f"{key}." if key else ""
    return schema(
        **{fields[name].name: _parse(v, fields[name].type, around, prefix + name) for name, v in table.items()}
    )


def _table(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("expected a table")
    return value


def _may_be_secret(schema: Any) -> bool:
    return schema is Secret or (get_origin(schema) in (Union, UnionType) and Secret in get_args(schema))


def _read_secret(source: dict[str, Any], around: _Surroundings) -> Secret:
    match list(source.items()):
        case [("env", str(variable))]:
            if not around.environment.get(variable):
                raise ValueError(f"the environment variable {variable} is not set")
            return Secret(around.environment[variable].rstrip("\r\n"))
        case [("file", str(name))]:
            try:
                text = around.path(name).read_text("utf-8-sig").rstrip("\n")
            except OSError as error:
                raise ValueError(f"cannot read {around.path(name)}: {error.strerror}") from None
            except UnicodeError:
                raise ValueError(f"{around.path(name)} is not text in UTF-8") from None
            if not text:
                raise ValueError(f"{around.path(name)} is empty")
            return Secret(text)
    raise ValueError('expected { env = "NAME" }, { file = "PATH" } or the text itself')


def _dotted(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads an option such as linger.ms, if it is not quoted, as nested tables."""
    for name, value in table.items():
        is_nested = isinstance(value, dict) and not value.keys() <= {"env", "file"}
        yield from _dotted(value, f"{prefix}{name}.") if is_nested else [(prefix + name, value)]


def _read_variable(text: str, schema: Any) -> Any:
    if isinstance(schema, type) and issubclass(schema, str | Path):
        return str(text)
    if get_origin(schema) is list and not text.startswith(("[", "{")):
        return [_Variable(item.strip()) for item in text.split(",") if item.strip()]
    try:
        return tomllib.loads(f"value = {text.lower() if schema is bool else text}")["value"]
    except ValueError:
        return str(text)
