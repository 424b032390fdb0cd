"""The Open Inference Protocol's JSON, which MLServer and Seldon both carry."""

import re
from codecs import BOM_UTF8
from collections.abc import Mapping
from math import prod
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from inferstream.schemas.config import Limits
from inferstream.schemas.encoding import DECODE, ENCODE, UNREADABLE
from inferstream.schemas.footprint import check_parse_size, check_size
from inferstream.schemas.job import Job
from inferstream.schemas.messages import Rejected
from inferstream.schemas.names import explain, quote
from inferstream.schemas.tensor import MAX_RANK, Tensor, write_tensor

MAX_TENSORS = 10_000
_ONE_ROW = re.compile(rb"\[\s*(\[[^]]*+\])\s*\]")


class _Parameters(Struct, gc=False):
    content_type: str | None = None


class _Tensor(Struct, gc=False):
    """Among the `outputs` that a request asks for, it has only its name."""

    name: str
    shape: Annotated[tuple[int, ...], Meta(max_length=MAX_RANK)] | None = None
    datatype: str | None = None
    data: Raw = Raw()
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


def read_json(job: Job, value: bytes, limits: Limits, *, may_be_response: bool = False) -> None:
    """Fills a job from a request, or from a response whose outputs are to be its inputs. Raises `Rejected`."""
    value = value.removeprefix(BOM_UTF8)
    try:
        try:
            check_parse_size(value, True, limits)
            message = _read_message(value)
        except (msgspec.ValidationError, Rejected):
            job.request.id = _read_id(value).id or job.request.id
            raise
        job.request.id = message.id or job.request.id
        tensors, wanted = message.inputs, message.outputs or []
        if tensors is None and may_be_response:
            tensors, wanted = message.outputs, []
        inputs = [(tensor.name, _convert(tensor, limits)) for tensor in tensors or ()]
        fill(job, inputs, [output.name for output in wanted])
    except UNREADABLE as error:
        reason = explain(error, "field", None)
        raise Rejected("malformed_request", f"the request is not Open Inference Protocol JSON: {reason}") from None


def fill(job: Job, inputs: list[tuple[str, Tensor]], outputs: list[str]) -> None:
    """Gives a job its inputs, and the names of the outputs that it asks for, if not all."""
    by_name, encode = dict(inputs), ENCODE[job.is_json]
    if not inputs or len(by_name) < len(inputs):
        raise Rejected("malformed_request", "two inputs have one name" if inputs else "the request has no `inputs`")
    job.request.input = Raw(encode(by_name))
    if outputs:
        job.request.params = Raw(encode({"outputs": outputs}))
    job.size += len(job.request.input) + len(job.request.params)
    job.is_spilled = True  # The protocol cannot refer to the store, so an output that is too large is an error.


def outputs_of(job: Job) -> Mapping[str, Tensor]:
    """A tensor model's outputs. Their `data` is a flat list for a JSON job and for BYTES, and otherwise bytes."""
    return {name: out if type(out) is Tensor else write_tensor(out, job.is_json) for name, out in job.outcome.items()}


def write_json(job: Job, version: str) -> bytes:
    outputs = [_Output(name, out.shape, out.datatype, out.data) for name, out in outputs_of(job).items()]
    return ENCODE[True](_Response(job.model, version, str(job.request.id), {}, outputs))


def _convert(tensor: _Tensor, limits: Limits) -> Tensor:
    shape, datatype = tensor.shape, tensor.datatype
    if shape is None or datatype is None or not tensor.data:
        raise Rejected("malformed_request", f"the input {quote(tensor.name)} needs `shape`, `datatype` and `data`")
    data: Any = tensor.data
    if datatype == "BYTES":
        is_base64 = tensor.parameters and tensor.parameters.content_type == "base64"
        if is_base64:  # Each text gets a dict.
            check_size("decoding base64", 4 * check_parse_size(data, True, limits), limits)
        data = DECODE[True](data)
        texts = data if type(data) is list else [data]
        # MLServer's own examples give the length of a single text as its shape.
        if len(texts) == 1 and type(texts[0]) is str and shape in ((len(texts[0]),), (len(texts[0].encode()),)):
            shape = (1,)
        if is_base64:
            data = _as_base64(data)
    elif row := _ONE_ROW.fullmatch(data):
        data = Raw(row[1])  # The codec is quickest with a flat list.
    if shape.count(-1) == 1 and (others := -prod(shape)) > 0:
        count = _count(DECODE[True](tensor.data))
        shape = tuple([count // others if size == -1 else size for size in shape])
    return Tensor(datatype, shape, data)


def _as_base64(data: Any) -> Any:
    return list(map(_as_base64, data)) if type(data) is list else {"base64": data}


def _count(data: Any) -> int:
    return sum(map(_count, data)) if type(data) is list else 1
