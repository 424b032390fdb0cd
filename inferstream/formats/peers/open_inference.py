"""The Open Inference Protocol's JSON, which MLServer and Seldon both carry."""

from codecs import BOM_UTF8
from collections.abc import Mapping
from math import prod
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Raw, Struct

from inferstream.schemas.batch import Row
from inferstream.schemas.encoding import ENCODE, UNREADABLE
from inferstream.schemas.footprint import VALUE_BYTES, check_parse_size, check_size, size_of
from inferstream.schemas.limits import Limits
from inferstream.schemas.messages import Rejected
from inferstream.schemas.names import explain, quote
from inferstream.schemas.tensor import MAX_RANK, Tensor, write_tensor

MAX_TENSORS = 10_000
_TENSOR_OVERHEAD = 500

WireTensor = dict[str, object]
"""The fields of a `Tensor`, as one of our own requests has them once it is parsed."""


class _Parameters(Struct, gc=False):
    content_type: str | None = None


class _Tensor(Struct, gc=False):
    """Among the `outputs` that a request asks for, it has only its name."""

    name: str
    shape: Annotated[tuple[int, ...], Meta(max_length=MAX_RANK)] | None = None
    datatype: str | None = None
    data: Any = UNSET
    parameters: _Parameters | None = None


class _Message(Struct, gc=False):
    id: str | None = None
    inputs: Annotated[list[_Tensor], Meta(max_length=MAX_TENSORS)] | None = None
    outputs: Annotated[list[_Tensor], Meta(max_length=MAX_TENSORS)] | None = None


class _Identified(Struct):
    id: str | None = None


class _Output(Struct, gc=False):
    name: str
    shape: tuple[int, ...]
    datatype: str
    data: Any


class _Response(Struct, gc=False):
    model_name: str
    model_version: str
    id: str
    parameters: dict[str, Any]
    outputs: list[_Output]


_read_message, _read_id = msgspec.json.Decoder(_Message).decode, msgspec.json.Decoder(_Identified).decode


def read_json(request: Row, value: bytes, limits: Limits, *, may_be_response: bool = False) -> None:
    """Fills `request` from a request, or from a response whose outputs are to be its inputs. Raises `Rejected`."""
    value = value.removeprefix(BOM_UTF8)
    try:
        try:
            check_parse_size(value, True, limits)
            message = _read_message(value)
        except (msgspec.ValidationError, Rejected):
            request.id = _read_id(value).id or request.id
            raise
        request.id = message.id or request.id
        tensors, wanted = message.inputs, message.outputs or []
        if tensors is None and may_be_response:
            tensors, wanted = message.outputs, []
        inputs = [(tensor.name, _convert(tensor, limits)) for tensor in tensors or ()]
        fill(request, inputs, [output.name for output in wanted])
    except UNREADABLE as error:
        reason = explain(error, "field", None)
        raise Rejected("malformed_request", f"the request is not Open Inference Protocol JSON: {reason}") from None


def fill(request: Row, inputs: list[tuple[str, WireTensor]], outputs: list[str]) -> None:
    """Gives `request` its inputs, and the names of the outputs that it asks for, if not all."""
    by_name = dict(inputs)
    if not inputs or len(by_name) < len(inputs):
        raise Rejected("malformed_request", "two inputs have one name" if inputs else "the request has no `inputs`")
    request.input = by_name
    for name, tensor in inputs:
        request.size += _TENSOR_OVERHEAD + len(name) + size_of(tensor["data"])
    if outputs:
        request.params = Raw(ENCODE[request.is_json]({"outputs": outputs}))
        request.size += len(request.params)


def tensors_of(output: Any, is_json: bool) -> Mapping[str, Tensor]:
    """A tensor model's outputs. Their `data` is a flat list for JSON and for BYTES, and otherwise bytes."""
    return {name: out if type(out) is Tensor else write_tensor(out, is_json) for name, out in output.items()}


def write_json(id: str | int, model: str, version: str, output: object) -> bytes:
    outputs = [_Output(name, out.shape, out.datatype, out.data) for name, out in tensors_of(output, True).items()]
    return ENCODE[True](_Response(model, version, str(id), {}, outputs))


def _convert(tensor: _Tensor, limits: Limits) -> WireTensor:
    shape, datatype, data = tensor.shape, tensor.datatype, tensor.data
    if shape is None or datatype is None or data is UNSET:
        raise Rejected("malformed_request", f"the input {quote(tensor.name)} needs `shape`, `datatype` and `data`")
    if shape.count(-1) == 1 and prod(shape) < 0:
        length = _count(data) // -prod(shape)
        shape = tuple([length if size == -1 else size for size in shape])
    if datatype == "BYTES":
        texts = data if type(data) is list else [data]
        # MLServer's own examples give the length of a single text as its shape.
        if len(texts) == 1 and type(texts[0]) is str and shape in ((len(texts[0]),), (len(texts[0].encode()),)):
            shape = (1,)
        if tensor.parameters and tensor.parameters.content_type == "base64":
            check_size("decoding base64", 4 * VALUE_BYTES * _count(data), limits)  # Each text gets a dict.
            data = _as_base64(data)
    elif type(data) is list and len(data) == 1 and type(data[0]) is list:
        data = data[0]  # The codec is quickest with a flat list.
    return {"datatype": datatype, "shape": shape, "data": data}


def _as_base64(data: Any) -> Any:
    return list(map(_as_base64, data)) if type(data) is list else {"base64": data}


def _count(data: Any) -> int:
    return sum(map(_count, data)) if type(data) is list else 1
