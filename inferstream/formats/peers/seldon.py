"""Seldon Core 2's format: topics for each model, and the Open Inference Protocol as protobuf or JSON.

A reply keeps its request's partition number, since Seldon's pipeline gateway waits for it there.
"""

import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

from inferstream.config.sources import SeldonConfig
from inferstream.config.tables import Config
from inferstream.formats.base import NO_ID, Format, Reading, Replies, Reply, convertible_value, read_each
from inferstream.formats.headers import ERROR_HEADER
from inferstream.formats.parse_size import check_protobuf_size, harmless_bytes
from inferstream.formats.peers.open_inference import MAX_TENSORS, WireTensor, fill, read_json, tensors_of, write_json
from inferstream.formats.records import Records
from inferstream.schemas.batch import Headers, Outcomes, Row
from inferstream.schemas.encoding import protobuf_head
from inferstream.schemas.footprint import LISTED_BYTES, VALUE_BYTES, check_size
from inferstream.schemas.limits import Limits
from inferstream.schemas.messages import Failure, Rejected
from inferstream.schemas.names import quote, unknown
from inferstream.schemas.signature import Shape
from inferstream.schemas.tensor import DTYPES, PackedInput, join_elements, split_elements

_TYPE_HEADER = "seldon-infer-type"
_PROTOBUF_TYPES: dict[str, list[Any]] = {
    "": [ModelInferRequest, ModelInferResponse],
    "proto/InferModelRequest": [ModelInferRequest],
    "proto/InferModelResponse": [ModelInferResponse],
    "json/inferModelRequest": [],
    "json/inferModelResponse": [],
}
"""The messages to try for each value of that header."""
_CONTENTS = {
    **{name: f"{name.lower()}_contents" for name in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
    **{f"{sign}INT{bits}": f"{sign.lower()}int_contents" for sign in ("", "U") for bits in (8, 16, 32)},
}
"""The field for typed contents of each datatype. Floats of 16 bits have none."""
_ID, _RAW_CONTENTS = ModelInferResponse.ID_FIELD_NUMBER, ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_FRAME = struct.Struct(">xIx")
"""Schema Registry's marker, the schema's id and the index of its first message."""


class _TypedInputs(dict[str, WireTensor]):
    """The inputs of a request that came with typed contents."""


class SeldonFormat(Format):
    """The topics of one model."""

    can_refer = False

    def __init__(self, config: Config, settings: SeldonConfig, model: str) -> None:
        super().__init__(config)
        self.name, self._model = "seldon", model
        self._outputs, self._errors, self._contents = settings.outputs(model), settings.errors, settings.contents
        self.topics = {self._outputs, self._errors, config.topics.dead_letters}
        self._harmless_bytes = harmless_bytes(config.limits)
        self._frame = b"" if settings.schema_id is None else _FRAME.pack(settings.schema_id)

    @property
    def models(self) -> set[str]:
        return {self._model}

    def read(self, records: Records) -> Reading:
        first = records.records[0]
        partition = -1 if first is None else first.partition()
        return read_each(
            records, Row(NO_ID, name=self._model, model=self._model, reply_partition=partition), self._fill
        )

    def write(self, outcomes: Outcomes) -> Replies:
        requests = outcomes.requests
        columns = requests.ids, requests.models, outcomes.versions, outcomes.outputs, requests.inputs, requests.are_json
        values = [
            write_json(id, model, version, output)
            if is_json
            else self._frame + self._write_protobuf(str(id), model, version, output, type(input) is _TypedInputs)
            for id, model, version, output, input, is_json in zip(*columns, strict=True)
        ]
        return Replies(
            [self._outputs] * len(values), values, requests.keys, requests.reply_partitions, requests.headers
        )

    def error(self, request: Row, failure: Failure) -> Iterator[Reply]:
        topic, code, text = self._errors, failure.code.encode(), f"{failure.code}: {failure.message}".encode()
        markers: Headers = [("seldon-pipeline-errors", self._model.encode()), (ERROR_HEADER, code)]
        headers = [*(request.headers or ()), *markers]
        for partition in (request.reply_partition, -1):  # All models share the topic, which may have too few.
            yield Reply(topic, text, request.key, partition, headers)
            yield Reply(topic, code, request.key, partition, headers)
            yield Reply(topic, text, request.key, partition, markers)
            yield Reply(topic, code, None, partition, markers)

    def _fill(self, request: Row, records: Records, row: int) -> bool:
        self._parse(request, convertible_value(records.values[row], self.config.limits))
        return True

    def _parse(self, request: Row, value: bytes) -> None:
        limits = self.config.limits
        kind = (dict(request.headers or ()).get(_TYPE_HEADER) or b"").decode(errors="replace")
        if kind not in _PROTOBUF_TYPES:
            raise Rejected("malformed_request", unknown(_TYPE_HEADER, kind, filter(None, _PROTOBUF_TYPES)))
        if value[0] == 0:
            value = value[_FRAME.size :]
        for message_type in _PROTOBUF_TYPES[kind]:
            if value.startswith(b"{"):  # In protobuf it would open a group, which these messages do not have.
                break
            if len(value) > self._harmless_bytes:
                check_protobuf_size(value, message_type.DESCRIPTOR, limits)
            try:
                if _read_protobuf(request, message_type.FromString(value), limits):
                    return
            except DecodeError:
                continue
        if kind.startswith("proto") or not (kind or b"{" in value[:100]):
            expected = kind or "a ModelInferRequest, a ModelInferResponse or JSON"
            raise Rejected("malformed_request", f"the request is not {expected} with tensors in it")
        read_json(request, value, limits, may_be_response=kind != "json/inferModelRequest")

    def _write_protobuf(self, id: str, model: str, version: str, output: object, came_typed: bool) -> bytes:
        outputs = tensors_of(output, False)
        is_typed = self._contents == "typed" or (self._contents == "as_request" and came_typed)
        if is_typed and all(tensor.datatype in _CONTENTS for tensor in outputs.values()):
            response = ModelInferResponse(model_name=model, model_version=version, id=id)
            for name, tensor in outputs.items():
                contents = response.outputs.add(name=name, datatype=tensor.datatype, shape=tensor.shape).contents
                data = tensor.data
                items = data if tensor.datatype == "BYTES" else np.frombuffer(data, DTYPES[tensor.datatype]).tolist()
                getattr(contents, _CONTENTS[tensor.datatype]).extend(items)
            return bytes(response.SerializeToString())
        forms, own = [], [protobuf_head(_ID, len(encoded := id.encode())), encoded]
        for name, tensor in outputs.items():
            forms.append((name, tensor.datatype, tensor.shape))
            data = join_elements(tensor.data) if tensor.datatype == "BYTES" else tensor.data
            own += protobuf_head(_RAW_CONTENTS, len(data)), data
        return b"".join([_common_part(model, version, *forms), *own])


@lru_cache(1024)
def _common_part(model: str, version: str, *forms: tuple[str, str, Shape]) -> bytes:
    """What replies with raw contents share."""
    outputs = [{"name": name, "datatype": datatype, "shape": shape} for name, datatype, shape in forms]
    return bytes(ModelInferResponse(model_name=model, model_version=version, outputs=outputs).SerializeToString())


def _read_protobuf(request: Row, message: Any, limits: Limits) -> bool:
    """Says whether the message has tensors with data. Bytes of another kind often parse, but have none.

    A slice of a repeated field is a list, and far quicker to make than by iterating.
    """
    if type(message) is ModelInferRequest:
        tensors, raw, wanted = message.inputs, message.raw_input_contents, message.outputs
    else:
        tensors, raw, wanted = message.outputs, message.raw_output_contents, []
    if len(tensors) > MAX_TENSORS or len(wanted) > MAX_TENSORS:
        raise Rejected("too_large", f"the request names more than {MAX_TENSORS} tensors")
    if not tensors or not (raw or any(tensor.HasField("contents") for tensor in tensors[:])):
        return False
    request.is_json, request.id = False, message.id or request.id
    if raw and len(raw) != len(tensors):
        raise Rejected("malformed_request", f"the request has {len(tensors)} tensors but raw contents for {len(raw)}")
    first = tensors[0]
    if len(raw) == 1 and not wanted and first.datatype != "BYTES":
        shape, data = tuple(first.shape[:]), raw[0]
        request.input = PackedInput((first.name, first.datatype, shape), data)
        request.size += len(data) + LISTED_BYTES * len(shape)
        return True
    inputs: list[tuple[str, WireTensor]] = []
    for index, tensor in enumerate(tensors[:]):
        name, datatype = tensor.name, tensor.datatype
        if raw:
            data = _split(raw[index], name, limits) if datatype == "BYTES" else raw[index]
        else:
            data = getattr(tensor.contents, _CONTENTS.get(datatype, "fp32_contents"))[:]
        inputs.append((name, {"datatype": datatype, "shape": tensor.shape[:], "data": data}))
    fill(request, inputs, [output.name for output in wanted[:]] if wanted else [])
    if not raw:
        request.input = _TypedInputs(inputs)
    return True


def _split(data: bytes, name: str, limits: Limits) -> list[bytes]:
    at = size = 0
    while len(data) - at > harmless_bytes(limits):
        at, size = at + 4 + int.from_bytes(data[at : at + 4], "little"), size + VALUE_BYTES
        check_size("parsing the request", size, limits)
    try:
        return split_elements(data)
    except ValueError as error:
        raise Rejected("invalid_input", f"input {quote(name)}: {error}") from None
