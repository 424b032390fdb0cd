"""Seldon Core 2's format: topics for each model, and the Open Inference Protocol as protobuf or JSON.

A reply keeps its request's partition number, since Seldon's pipeline gateway waits for it there.
"""

import struct
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from msgspec.structs import astuple
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

from inferstream.formats.base import Format, Reply, value_of
from inferstream.formats.blanks import blank_jobs, for_each
from inferstream.formats.headers import ERROR_HEADER, headers_of_each
from inferstream.formats.parse_size import check_protobuf_size, harmless_bytes
from inferstream.formats.peers.open_inference import MAX_TENSORS, fill, outputs_of, read_json, write_json
from inferstream.schemas.config import Config, Limits
from inferstream.schemas.encoding import protobuf_head
from inferstream.schemas.footprint import VALUE_BYTES, check_size
from inferstream.schemas.job import Headers, Job, Record
from inferstream.schemas.messages import Rejected, Request
from inferstream.schemas.names import quote, unknown
from inferstream.schemas.signature import Shape
from inferstream.schemas.source_config import SeldonConfig
from inferstream.schemas.tensor import DTYPES, Tensor, join_elements, split_elements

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


class _TypedRequest(Request):
    """One that came with typed contents."""


class SeldonFormat(Format):
    def __init__(self, config: Config, settings: SeldonConfig, model: str) -> None:
        super().__init__(config)
        self.name, self._model = "seldon", model
        self._outputs, self._errors, self._contents = settings.outputs(model), settings.errors, settings.contents
        self.topics = {self._outputs, self._errors, config.topics.dead_letters}
        self._frame = b"" if settings.schema_id is None else _FRAME.pack(settings.schema_id)

    @property
    def models(self) -> set[str]:
        return {self._model}

    def read(self, records: list[Record]) -> list[Job]:
        jobs = blank_jobs(records, headers_of_each(records), self._model)
        for_each(jobs, self._parse)
        return jobs

    def result(self, job: Job) -> Reply:
        value = write_json(job, job.version) if job.is_json else self._frame + self._write_protobuf(job)
        if job.request.reply_to:
            return job.request.reply_to, value, job.key, -1, job.headers
        return self._outputs, value, job.key, job.partition, job.headers

    def error(self, job: Job) -> Iterator[Reply]:
        topic, code = job.request.reply_to or self._errors, job.outcome.code
        text = f"{code}: {job.outcome.message}".encode()
        markers: Headers = [("seldon-pipeline-errors", self._model.encode()), (ERROR_HEADER, code.encode())]
        for partition in (job.partition, -1):  # All models share the topic, which may have too few.
            yield topic, text, job.key, partition, [*(job.headers or ()), *markers]
            yield topic, code.encode(), job.key, partition, [*(job.headers or ()), *markers]
            yield topic, text, job.key, partition, markers
            yield topic, code.encode(), None, partition, markers

    def _parse(self, job: Job) -> None:
        job.partition, limits = job.record.partition(), self.config.limits
        value = value_of(job.record, limits)
        kind = (dict(job.headers or ()).get(_TYPE_HEADER) or b"").decode(errors="replace")
        if kind not in _PROTOBUF_TYPES:
            raise Rejected("malformed_request", unknown(_TYPE_HEADER, kind, filter(None, _PROTOBUF_TYPES)))
        if value[0] == 0:
            value = value[_FRAME.size :]
        for message_type in _PROTOBUF_TYPES[kind]:
            if value.startswith(b"{"):  # In protobuf it would open a group, which these messages do not have.
                break
            check_protobuf_size(value, message_type.DESCRIPTOR, limits)
            try:
                if _read_protobuf(job, message_type.FromString(value), limits):
                    return
            except DecodeError:
                continue
        if kind.startswith("proto") or not (kind or b"{" in value[:100]):
            expected = kind or "a ModelInferRequest, a ModelInferResponse or JSON"
            raise Rejected("malformed_request", f"the request is not {expected} with tensors in it")
        read_json(job, value, limits, may_be_response=kind != "json/inferModelRequest")

    def _write_protobuf(self, job: Job) -> bytes:
        outputs, id = outputs_of(job), str(job.request.id)
        is_typed = self._contents == "typed" or (self._contents == "as_request" and type(job.request) is _TypedRequest)
        if is_typed and all(tensor.datatype in _CONTENTS for tensor in outputs.values()):
            response = ModelInferResponse(model_name=job.model, model_version=job.version, id=id)
            for name, tensor in outputs.items():
                output, data = (
                    response.outputs.add(name=name, datatype=tensor.datatype, shape=tensor.shape),
                    tensor.data,
                )
                items = data if tensor.datatype == "BYTES" else np.frombuffer(data, DTYPES[tensor.datatype]).tolist()
                getattr(output.contents, _CONTENTS[tensor.datatype]).extend(items)
            return bytes(response.SerializeToString())
        forms, own = [], [protobuf_head(_ID, len(encoded := id.encode())), encoded]
        for name, tensor in outputs.items():
            forms.append((name, tensor.datatype, tensor.shape))
            data = join_elements(tensor.data) if tensor.datatype == "BYTES" else tensor.data
            own += protobuf_head(_RAW_CONTENTS, len(data)), data
        return b"".join([_common_part(job.model, job.version, *forms), *own])


@lru_cache(1024)
def _common_part(model: str, version: str, *forms: tuple[str, str, Shape]) -> bytes:
    """What replies with raw contents share."""
    outputs = [{"name": name, "datatype": datatype, "shape": shape} for name, datatype, shape in forms]
    return bytes(ModelInferResponse(model_name=model, model_version=version, outputs=outputs).SerializeToString())


def _read_protobuf(job: Job, message: Any, limits: Limits) -> bool:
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
    job.is_json, job.request.id = False, message.id or job.request.id
    if not raw:
        job.request = _TypedRequest(*astuple(job.request))
    elif len(raw) != len(tensors):
        raise Rejected("malformed_request", f"the request has {len(tensors)} tensors but raw contents for {len(raw)}")
    inputs = []
    for index, tensor in enumerate(tensors[:]):
        name, datatype = tensor.name, tensor.datatype
        if raw:
            data = _split(raw[index], name, limits) if datatype == "BYTES" else raw[index]
        else:
            data = getattr(tensor.contents, _CONTENTS.get(datatype, "fp32_contents"))[:]
        inputs.append((name, Tensor(datatype, tensor.shape[:], data)))
    fill(job, inputs, [output.name for output in wanted[:]] if wanted else [])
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
