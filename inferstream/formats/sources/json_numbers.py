"""The quick way through a JSON event whose features are single numbers, as most are.

Their text is copied from the event to the input, so that the codec is the first to parse them.
"""

from collections.abc import Callable
from itertools import accumulate
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import astuple

from inferstream.formats.sources.event_fields import steps_of, tree_of
from inferstream.schemas.encoding import ENCODE
from inferstream.schemas.messages import ABSENT
from inferstream.schemas.source_config import SourceConfig

_NUMERAL = b"0123456789.-+eE"
_NULL = Raw(b"null")


def number_reader(source: SourceConfig) -> Callable[[bytes], tuple[Raw, Any, Raw]] | None:
    """Makes the function from an event to its input, id and meta. It raises for an event that `Fields` must read.

    There is none for nested lists, or for paths that overlap or hold an index.
    """
    inputs = {name: [paths] if isinstance(paths, str) else paths for name, paths in source.input.items()}
    try:
        event_type, attributes = _event_type(source)
        decode = msgspec.json.Decoder(event_type).decode
    except ValueError:  # A name with a quote or a backslash.
        return None
    is_nested = any(type(path) is list for paths in inputs.values() for path in paths)
    if is_nested or source.id in source.features or not attributes.keys() >= set(source.paths):
        return None
    encode, features, stand_ins = ENCODE[True], source.features, source.stand_ins
    ends = list(accumulate(map(len, inputs.values()), initial=0))
    spans = list(zip(inputs, map(slice, ends, ends[1:]), strict=True))
    skeleton = encode({name: [0] * len(paths) for name, paths in inputs.items()}).translate(None, _NUMERAL)
    names = tuple(attributes[path] for path in features)
    # Either gives a tuple that begins with the features. `astuple` takes a seventh of the time.
    get_features: Any = astuple if event_type.__struct_fields__[: len(names)] == names else attrgetter(*names, names[0])
    fallbacks = [Raw(encode(stand_ins.get(path))) for path in features]
    get_id = attrgetter(attributes[source.id]) if source.id else None
    get_kept = [(path, attrgetter(attributes[path])) for path in source.keep]

    sole, span = spans[0]
    nulls = (_NULL,) * len(features)

    def encode_input(numbers: Any) -> bytes:
        return encode({name: numbers[part] for name, part in spans})

    def read(value: bytes) -> tuple[Raw, Any, Raw]:
        event = decode(value)
        numbers = get_features(event)
        input = encode({sole: numbers[span]}) if len(spans) == 1 else encode_input(numbers)
        if input.translate(None, _NUMERAL) != skeleton:
            if stand_ins and numbers[: len(nulls)] != nulls:
                numbers = [fallback if raw == _NULL else raw for raw, fallback in zip(numbers, fallbacks, strict=False)]
                input = encode_input(numbers)
            input = input.replace(b"true", b"1").replace(b"false", b"0")
            if input.translate(None, _NUMERAL) != skeleton:
                raise ValueError("not all features are numbers")
        meta = Raw(encode({path: get(event) for path, get in get_kept})) if get_kept else ABSENT
        return Raw(input), get_id and get_id(event), meta

    return read


def _event_type(source: SourceConfig) -> tuple[Any, dict[str, str]]:
    """Nested Structs of the source's fields, with the features undecoded; and the dotted attribute of each path."""
    paths, features = {steps_of(path): path for path in source.paths}, set(source.features)
    attributes: dict[str, str] = {}

    def struct(tree: dict[str, Any], above: tuple[str, ...], prefix: str) -> Any:
        fields: list[Any] = []
        for index, (name, branch) in enumerate(tree.items()):
            steps, field = (*above, name), f"field{index}"
            if branch is not None:
                fields.append((field, struct(branch, steps, f"{prefix}{field}.")))
            elif path := paths.get(steps):
                attributes[path] = prefix + field
                if path in features:
                    fields.append((field, Raw, _NULL))
                else:
                    fields.append((field, str | int | None if path == source.id else Any, None))
        names = {f"field{index}": name for index, name in enumerate(tree)}
        return msgspec.defstruct("Event", fields, rename=names, kw_only=True, gc=False)

    return struct(tree_of(paths.values()), (), ""), attributes
