"""Users' own events: their fields, named by dotted paths, and the model input that those make."""

import re
import struct
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from functools import reduce
from operator import getitem, itemgetter
from typing import Any, TypedDict
from uuid import UUID

import numpy as np

from inferstream.config.sources import SourceConfig, paths_in
from inferstream.schemas.messages import Rejected
from inferstream.schemas.signature import TensorSpec
from inferstream.schemas.tensor import PackedInput

_KINDS: dict[type, str] = {str: "text", bytes: "bytes", dict: "an object"}
_LACKING = object()


def steps_of(path: str) -> tuple[str, ...]:
    """A backslash makes a dot part of a name."""
    return tuple(step.replace("\\.", ".") for step in re.split(r"(?<!\\)\.", path))


def field_names(source: SourceConfig) -> frozenset[str]:
    """The fields at the top of an event that the source reads."""
    return frozenset(steps_of(path)[0] for path in source.paths)


def tree_of(paths: Iterable[str]) -> dict[str, Any]:
    """Nested names, which end in None wherever a whole value is needed: at a path's end, or before an index."""
    groups: dict[str, list[str]] = {}
    for path in paths:
        first, *rest = re.split(r"(?<!\\)\.", path, maxsplit=1)
        groups.setdefault(steps_of(first)[0], []).append("".join(rest))
    return {
        name: None if any(not rest or steps_of(rest)[0].isdecimal() for rest in rests) else tree_of(rests)
        for name, rests in groups.items()
    }


class Fields:
    """Reads a source's fields from an event of dicts and lists. Its errors name fields and never quote their values."""

    def __init__(self, source: SourceConfig, *, takes_tensors: bool) -> None:
        self._source, self._takes_tensors, self._stand_ins = source, takes_tensors, source.stand_ins
        self._steps = {path: steps_of(path) for path in source.paths}
        self._features = list(dict.fromkeys(source.features))
        self.numeric: set[str] = set()
        """The inputs that are known to take numbers."""
        self._read_numbers: Callable[[Any], PackedInput] | None = None

    def fit(self, inputs: Sequence[TensorSpec]) -> None:
        """Takes note of the model's inputs."""
        self.numeric = {spec.name for spec in inputs if spec.datatype != "BYTES"}
        (name, paths), *others = self._source.input.items()
        takes_floats = any(spec.name == name and spec.datatype.startswith("FP") for spec in inputs)
        if takes_floats and not others and paths_in(paths) == paths and len(paths) > 1:
            self._read_numbers = _number_reader(name, [self._steps[path] for path in paths])

    def schema(self, leaf: Any = Any) -> Any:
        """The type with which msgspec decodes these fields, each as a `leaf`, and skips all others."""

        def only(tree: dict[str, Any]) -> Any:
            fields = {name: leaf if branch is None else only(branch) | None for name, branch in tree.items()}
            return TypedDict("Event", fields, total=False)  # type: ignore[operator]

        return only(tree_of(self._steps))

    def id(self, event: Any) -> str | int | None:
        value = self._get(event, self._source.id) if self._source.id else None
        if value is None or type(value) in (str, int):
            return value
        if isinstance(value, UUID | Decimal):
            return str(value)
        raise Rejected("malformed_request", f"the field {self._source.id!r} must be text or an integer to be the id")

    def meta(self, event: Any) -> dict[str, Any]:
        return {path: self._get(event, path) for path in self._source.keep}

    def has(self, event: Any, path: str) -> bool:
        """Whether the field is there, if only as null."""
        return self._get(event, path, _LACKING) is not _LACKING

    def input(self, event: Any) -> dict[str, Any] | PackedInput:
        if self._read_numbers:
            try:
                return self._read_numbers(event)
            except (LookupError, TypeError, struct.error):  # What follows finds a stand-in, or names the field.
                pass
        if self._stand_ins and self._get(event, self._features[0]) is None and self._lacks_all(event):
            raise Rejected("invalid_input", f"the event has none of its features, such as {self._features[0]!r}")
        read = self._tensor if self._takes_tensors else self._gather
        return {name: read(event, name, paths) for name, paths in self._source.input.items()}

    def _lacks_all(self, event: Any) -> bool:
        """Stand-ins alone would be scored as if they said something. A lone feature may be null, to have any use."""
        if len(self._features) == 1:
            return not self.has(event, self._features[0])
        return all(self._get(event, path) is None for path in self._features)

    def _tensor(self, event: Any, name: str, paths: Any) -> Any:
        value = self._gather(event, name, paths)
        return value if isinstance(value, list | dict) else [value]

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

    def _get(self, value: Any, path: str, default: Any = None) -> Any:
        for step in self._steps[path]:
            if type(value) is dict:
                value = value.get(step, default)
            elif type(value) is list and step.isdecimal() and int(step) < len(value):
                value = value[int(step)]
            else:
                return default
        return value


def _number_reader(name: str, paths: list[tuple[str, ...]]) -> Callable[[Any], PackedInput]:
    """Makes the function that takes a number from each of `paths` in an event. Booleans and decimals will do."""
    form, pack = (name, None, (len(paths),)), struct.Struct(f"<{len(paths)}d").pack
    if any(len(steps) > 1 for steps in paths):
        return lambda event: PackedInput(form, pack(*[reduce(getitem, steps, event) for steps in paths]))
    get = itemgetter(*(field for (field,) in paths))
    return lambda event: PackedInput(form, pack(*get(event)))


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
