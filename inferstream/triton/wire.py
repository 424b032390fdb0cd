"""Triton's protobuf messages, to and from signatures and arrays."""

from math import prod
from typing import Any

import msgspec
import numpy as np
from tritonclient.grpc import model_config_pb2, service_pb2

from inferstream.schemas.encoding import protobuf_head
from inferstream.schemas.signature import Bounds, Signature, TensorSpec
from inferstream.schemas.tensor import DTYPES, Array, join_elements, split_elements
from inferstream.triton.errors import BadOutput

_RAW_INPUT_CONTENTS = service_pb2.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER


def read_signature(config: Any) -> Signature:
    """Reads a `ModelConfig` message. Unlike the model's metadata, it has the batch limit and the optional inputs."""

    def datatype(tensor: Any) -> str:
        name: str = model_config_pb2.DataType.Name(tensor.data_type)
        return name.removeprefix("TYPE_").replace("STRING", "BYTES")

    bounds = config.parameters["inferstream.bounds"].string_value
    return Signature(
        inputs=tuple(TensorSpec(t.name, datatype(t), tuple(t.dims), optional=t.optional) for t in config.input),
        outputs=tuple(
            TensorSpec(t.name, datatype(t), tuple(t.dims), has_labels=bool(t.label_filename)) for t in config.output
        ),
        max_batch=config.max_batch_size,
        decoupled=config.model_transaction_policy.decoupled,
        profiles=msgspec.json.decode(bounds or "[]", type=tuple[dict[str, Bounds], ...]),
        cumulative=config.parameters["accumulate_tokens"].string_value.lower() in ("true", "yes", "1", "t"),
    )


def serialize(request: Any, contents: list[Array]) -> bytes:
    """Serializes a `ModelInferRequest` with `contents` as its raw inputs, copied once where protobuf copies thrice."""
    parts = [request.SerializeToString()]
    for array in contents:
        if array.dtype == object:
            data: Any = join_elements(array.flat)
        else:
            data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        parts += [protobuf_head(_RAW_INPUT_CONTENTS, len(data)), data]
    return b"".join(parts)


def read_outputs(response: Any, shared: dict[str, Array]) -> dict[str, Array]:
    """The tensors of a `ModelInferResponse`. Those named in `shared` were written there instead."""
    outputs = {}
    for tensor, data in zip(response.outputs, response.raw_output_contents, strict=False):
        shape = tuple(tensor.shape)
        try:
            if tensor.name in shared:
                flat = shared[tensor.name].reshape(-1).view(DTYPES[tensor.datatype])[: prod(shape)]
            elif tensor.datatype == "BYTES":
                flat = np.array(split_elements(data), object)
            else:
                flat = np.frombuffer(data, DTYPES[tensor.datatype])
            outputs[tensor.name] = flat.reshape(shape)
        except (KeyError, ValueError):
            raise BadOutput(f"output {tensor.name!r} does not hold {tensor.datatype} of shape {list(shape)}") from None
    return outputs
