"""Users' own events: their fields, named by dotted paths, and the model input that those make."""

import io
import math
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from itertools import accumulate
from operator import attrgetter
from typing import Any, TypedDict
from uuid import UUID

import msgspec
import numpy as np
from msgspec import Raw

from inferstream.schemas.encoding import ENCODE
from inferstream.schemas.messages import ABSENT, Rejected
from inferstream.schemas.signature import TensorSpec
from inferstream.schemas.source_config import SourceConfig, paths_in

_NUMERAL = b"0123456789.-+eE"
_NULL = Raw(b"null")
_KINDS: dict[type, str] = {str: "text", bytes: "bytes", dict: "an object"}


def steps_of(path: str) -> tuple[str, ...]:
    """A backslash makes a dot part of a name."""
    return tuple(step.replace("\\.", ".") for step in re.split(r"(?<!\\)\.", path))


def _tree(paths: Iterable[str]) -> dict[str, Any]:
    """Nested names, which end in None wherever a whole value is needed: at a path's end, or before an index."""
    groups: dict[str, list[str]] = {}
    for path in paths:
        first, *rest = re.split(r"(?<!\\)\.", path, maxsplit=1)
        groups.setdefault(steps_of(first)[0], []).append("".join(rest))
    return {
        name: None if any(not rest or steps_of(rest)[0].isdecimal() for rest in rests) else _tree(rests)
        for name, rests in groups.items()
    }


class Fields:
    """Reads a source's fields from an event of dicts and lists. Its errors name fields and never quote their values."""

    def __init__(self, source: SourceConfig, *, takes_tensors: bool) -> None:
        self._source, self._takes_tensors, self._stand_ins = source, takes_tensors, source.stand_ins
        self._steps = {path: steps_of(path) for path in (*source.features, *source.keep, *filter(None, [source.id]))}
        self.numeric: set[str] = set()
        """The inputs that are known to take numbers."""

    @property
    def schema(self) -> Any:
        """The type with which msgspec decodes these fields, and skips all others."""

        def only(tree: dict[str, Any]) -> Any:
            fields = {name: Any if branch is None else only(branch) | None for name, branch in tree.items()}
            return TypedDict("Event", fields, total=False)  # type: ignore[operator]

        return only(_tree(self._steps))

    def id(self, event: Any) -> str | int | None:
        value = self._get(event, self._source.id) if self._source.id else None
        if value is None or type(value) in (str, int):
            return value
        if isinstance(value, UUID | Decimal):
            return str(value)
        raise Rejected("malformed_request", f"the field {self._source.id!r} must be text or an integer to be the id")

    def meta(self, event: Any) -> dict[str, Any]:
        return {path: self._get(event, path) for path in self._source.keep}

    def input(self, event: Any) -> dict[str, Any]:
        input = {name: self._gather(event, name, paths) for name, paths in self._source.input.items()}
        if not self._takes_tensors:
            return input
        return {name: value if isinstance(value, list | dict) else [value] for name, value in input.items()}

    def _gather(self, event: Any, name: str, paths: Any) -> Any:
        if type(paths) is list:
            return [self._gather(event, name, path) for path in paths]
        value = self._get(event, paths)
        if value is None:
            value = self._stand_ins.get(paths)
        if value is None:
            raise Rejected("invalid_input", f"the field {paths!r} is missing or null")
        return self._feature(value, name, paths) if self._takes_tensors and type(value) is not float else value

    def _feature(self, value: Any, name: str, path: str) -> Any:
        kind = type(value)
        if kind in (int, float, bool, Decimal):
            return int(value) if kind in (int, bool) else float(value)
        if kind is list:
            return value if set(map(type, value)) <= {int, float} else [self._feature(v, name, path) for v in value]
        if value is None:
            raise Rejected("invalid_input", f"the field {path!r} has a null among its items")
        if kind in (str, bytes) and name not in self.numeric:
            return value
        found, wanted = _KINDS.get(kind, f"a {kind.__name__}"), "numbers" if name in self.numeric else "numbers or text"
        raise Rejected("invalid_input", f"the field {path!r} holds {found}, but the input {name!r} takes {wanted}")

    def _get(self, value: Any, path: str) -> Any:
        for step in self._steps[path]:
            if type(value) is dict:
                value = value.get(step)
            elif type(value) is list and step.isdecimal() and int(step) < len(value):
                value = value[int(step)]
            else:
                return None
        return value


def misfit(paths: Any, spec: TensorSpec, *, is_batched: bool) -> str | None:
    """Says why a list of fields cannot be the input `spec`, if it cannot. Fields that hold lists add further axes."""
    if isinstance(paths, str):
        return None
    try:
        shape = np.shape(paths)
    except ValueError:
        return "its lists differ in length or depth"
    lacks_row_axis = not is_batched and shape != (1,) and spec.fits((1, *shape))
    whole = (*shape, *spec.dims[len(shape) :])
    if not lacks_row_axis and (spec.fits(whole) or (is_batched and spec.fits(shape[1:]))):
        return None
    hint = "; put the list inside another" if lacks_row_axis else ""
    return f"its {len(paths_in(paths))} fields have shape {list(shape)}, but the model takes {spec}{hint}"


def tensor_for_json(value: Any) -> Any:
    """A tensor in a form that JSON carries without loss, though it has neither bytes nor NaN."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    elif isinstance(value, dict):
        return value
    items = [value]
    while items and all(isinstance(item, list | tuple) for item in items):
        items = [item for nested in items for item in nested]
    kinds = set(map(type, items))
    if bytes in kinds:
        return _wrap_bytes(value)
    if kinds <= {int, float, np.float32, np.float64} and not all(map(math.isfinite, items)):
        np.save(file := io.BytesIO(), np.array(value, np.float64))
        return {"npy": file.getvalue()}
    return value


def _wrap_bytes(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_wrap_bytes, value))
    return {"base64": value} if isinstance(value, bytes) else value


def number_reader(source: SourceConfig) -> Callable[[Any], tuple[Raw, Any, Raw]] | None:
    """Makes the quick way from a JSON event to its input, id and meta, for the usual event whose features are numbers.

    Their text is copied, so that the codec is the first to parse them. For any other event the
    function raises, and `Fields` must be used. There is none for nested lists, or paths that overlap or hold an index.
    """
    features, stand_ins = source.features, source.stand_ins
    paths = {steps_of(path): path for path in (*features, *source.keep, *filter(None, [source.id]))}
    inputs = {name: [paths] if isinstance(paths, str) else paths for name, paths in source.input.items()}
    attributes: dict[str, str] = {}

    def struct(tree: dict[str, Any], above: tuple[str, ...], prefix: str) -> Any:
        fields: list[Any] = []
        for index, (name, branch) in enumerate(tree.items()):
            steps, field = (*above, name), f"field{index}"
            if branch is not None:
                fields.append((field, struct(branch, steps, f"{prefix}{field}.")))
            elif path := paths.get(steps):
                attributes[path] = prefix + field
                if path not in features:
                    fields.append((field, str | int | None if path == source.id else Any, None))
                else:
                    fields.append((field, Raw, _NULL))
        names = {f"field{index}": name for index, name in enumerate(tree)}
        return msgspec.defstruct("Event", fields, rename=names, kw_only=True, gc=False)

    try:
        decode = msgspec.json.Decoder(struct(_tree(paths.values()), (), "")).decode
    except ValueError:  # A name with a quote or a backslash.
        return None
    if not attributes.keys() >= {*features, *source.keep, *filter(None, [source.id])} or source.id in features:
        return None
    if any(type(path) is list for paths in inputs.values() for path in paths):
        return None
    encode, keep = ENCODE[True], source.keep
    ends = list(accumulate(map(len, inputs.values()), initial=0))
    spans = list(zip(inputs, map(slice, ends, ends[1:]), strict=True))
    skeleton = encode({name: [0] * len(paths) for name, paths in inputs.items()}).translate(None, _NUMERAL)
    get_features = attrgetter(*map(attributes.__getitem__, [*features, features[0]]))  # One more, to get a tuple.
    fallbacks = [Raw(encode(stand_ins.get(path))) for path in features]
    get_id = attrgetter(attributes[source.id]) if source.id else None
    get_kept = [(path, attrgetter(attributes[path])) for path in keep]

    def read(value: Any) -> tuple[Raw, Any, Raw]:
        event = decode(value)
        numbers: Any = get_features(event)
        input = encode({name: numbers[span] for name, span in spans})
        if input.translate(None, _NUMERAL) != skeleton:
            if stand_ins:
                numbers = [fallback if raw == _NULL else raw for raw, fallback in zip(numbers, fallbacks, strict=False)]
                input = encode({name: numbers[span] for name, span in spans})
            input = input.replace(b"true", b"1").replace(b"false", b"0")
            if input.translate(None, _NUMERAL) != skeleton:
                raise ValueError("not all features are numbers")
        meta = Raw(encode({path: get(event) for path, get in get_kept})) if keep else ABSENT
        return Raw(input), get_id and get_id(event), meta

    return read
