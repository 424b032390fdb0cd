"""The wire format in JSON Schema, made from the types that the worker itself decodes and encodes."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from inferstream.schemas.messages import ABSENT, ErrorEvent, Request, Result
from inferstream.schemas.tasks import TASKS
from inferstream.schemas.tensor import DTYPES, Tensor

NAMES = ["request", "reply", *TASKS]


class Stored(Struct, forbid_unknown_fields=True):
    """Content in the store, in place of the thing itself."""

    ref: Annotated[str, Meta(pattern="^sha256:[0-9a-fA-F]{64}$")]


class Npy(Struct, forbid_unknown_fields=True):
    """A tensor as an .npy file."""

    npy: bytes


def json_schema(name: str) -> bytes:
    definitions: dict[str, Any] = {}

    def of(kind: Any) -> dict[str, Any]:
        (schema,), components = msgspec.json.schema_components([kind])
        definitions.update(components)
        return schema

    if name == "request":
        body = of(_without_raw(Request))
        definitions["Request"]["description"] = "One inference request. Its model's task says what `input` holds."
    elif name == "reply":
        body = {"oneOf": [of(_without_raw(Result)), of(_without_raw(ErrorEvent))]}
    else:
        _, forms, params, output, _ = TASKS[name]
        input: dict[str, Any] = {"anyOf": list(map(of, forms))}
        if not forms:
            literal = {"type": ["array", "number", "boolean", "string", "null"]}
            input = {"type": "object", "additionalProperties": {"anyOf": [literal, of(Tensor), of(Npy), of(Stored)]}}
        body = {
            "description": f"What a request or a reply of the task {name} must satisfy besides its own schema.",
            "type": "object",
            "properties": {"input": input, "params": of(params), "output": {"anyOf": [of(output), of(Stored)]}},
        }
    _refine(definitions)
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": name, **body, "$defs": definitions}
    return msgspec.json.format(msgspec.json.encode(schema), indent=2) + b"\n"


def _without_raw(kind: type[Struct]) -> type[Struct]:
    """The same fields, but for a default of `Raw`, which msgspec cannot put in a schema."""
    fields: list[Any] = [
        (field.name, Any, msgspec.UNSET) if field.default is ABSENT else (field.name, field.type, field.default)
        for field in msgspec.structs.fields(kind)
    ]
    is_strict = kind.__struct_config__.forbid_unknown_fields
    return msgspec.defstruct(
        kind.__name__, fields, namespace={"__doc__": kind.__doc__}, forbid_unknown_fields=is_strict
    )


def _refine(definitions: dict[str, Any]) -> None:
    """Adds what the worker checks, or does, outside its types."""
    stored = {"$ref": "#/$defs/Stored"}
    if tensor := definitions.get("Tensor"):
        data = {"type": ["array", "string"], "description": "The values in row-major order, or their bytes in base64."}
        tensor["properties"] |= {"datatype": {"enum": list(DTYPES)}, "data": data}
        definitions["Tensor"] = {"anyOf": [tensor, stored]}
    if generated := definitions.get("GeneratedImages"):
        images = generated["properties"]["images"]
        images["items"] = {"anyOf": [images["items"], stored]}
    if image := definitions.get("ImageInput"):
        image |= {"minProperties": 1}
