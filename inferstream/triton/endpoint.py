"""One Triton server."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc

from inferstream.config.triton import TritonConfig
from inferstream.schemas.signature import Signature, TensorSpec
from inferstream.schemas.tensor import DATATYPES, DTYPES, Array, size_of_tensors
from inferstream.triton import wire
from inferstream.triton.channel import LARGEST_MESSAGE, open_channel
from inferstream.triton.errors import BadOutput, TooLarge, TritonError, Unavailable, classify
from inferstream.triton.shared_memory import Lease, RegionPool

Tensors = dict[str, Array]
Metadata = tuple[tuple[str, str], ...]

_SERVICE = "/inference.GRPCInferenceService/"
_QUICK_CALL_SECONDS = 5


class Target(NamedTuple):
    """A model to call, and how."""

    name: str
    version: str
    signature: Signature
    outputs: tuple[TensorSpec, ...]
    """Those to ask for."""
    class_counts: Mapping[str, int]
    timeout: float


class Response(NamedTuple):
    version: str
    outputs: Tensors


class Room(Protocol):
    """The memory for one call's answer, whose size only the model may know."""

    @property
    def expected(self) -> int:
        """The size of the model's latest answers."""

    def extend(self, size: int) -> None:
        """Waits until there is room for an answer of `size` bytes."""


class Endpoint:
    """Its methods block, may be called from any thread, and raise only `TritonError`."""

    def __init__(
        self, url: str, config: TritonConfig, shared_bytes: int = 0, largest_answer: int = LARGEST_MESSAGE
    ) -> None:
        self.url, self._config, self._largest_answer = url, config, largest_answer
        self._usual_answer = largest_answer // 8
        # Not through an interceptor: that registers a method on its first call, and crashes if the channel is closed.
        self._headers = tuple((name.lower(), str(value)) for name, value in config.headers.items())
        self._regions = RegionPool(self.rpc, shared_bytes if config.shared_memory else 0)
        self._connect()

    def rpc(self, method: str, request: Any, timeout: float = _QUICK_CALL_SECONDS) -> Any:
        """Calls any unary method of Triton's service."""
        return _call(getattr(self._stub, method), request, timeout, self._headers)

    def signature(self, model: str, version: str = "") -> Signature:
        request = service_pb2.ModelConfigRequest(name=model, version=version)
        return wire.read_signature(self.rpc("ModelConfig", request).config)

    def is_ready(self, model: str, version: str = "") -> bool:
        return bool(self.rpc("ModelReady", service_pb2.ModelReadyRequest(name=model, version=version)).ready)

    def abandon_if_hung(self) -> None:
        """Ends the calls to a server that has stopped answering, so that they can be tried again.

        Keepalive pings would do this, but Triton by default drops a client that sends more than one in five minutes.
        """
        try:
            self._stub.ServerLive(service_pb2.ServerLiveRequest(), timeout=_QUICK_CALL_SECONDS, metadata=self._headers)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                hung = self._channels
                self._connect()
                for channel in hung:
                    channel.close()

    def lease(self) -> Lease:
        return Lease(self._regions)

    def infer(
        self, target: Target, inputs: Tensors, lease: Lease, metadata: Metadata = (), room: Room | None = None
    ) -> Response:
        """Runs any number of rows: Triton refuses a call above the model's batch limit rather than split it."""
        limit = target.signature.max_batch
        rows = len(next(iter(inputs.values()))) if limit else 0
        if rows <= limit:
            return self._infer(target, inputs, rows, lease, metadata, room)
        parts, size = [], 0
        for start in range(0, rows, limit):
            piece = {name: array[start : start + limit] for name, array in inputs.items()}
            with self.lease() as own:
                version, outputs = self._infer(target, piece, min(limit, rows - start), own, metadata, room)
                size += size_of_tensors(outputs)
                if size > self._largest_answer:
                    raise TooLarge(f"the model's answer to the first {start + limit} rows has {size} bytes")
                if room:
                    room.extend(min(size * rows // min(start + limit, rows), self._largest_answer))
                parts.append({name: array.copy() for name, array in outputs.items()})
            target = target._replace(version=version)  # One reply comes from one version.
        try:
            return Response(version, {name: np.concatenate([part[name] for part in parts]) for name in outputs})
        except ValueError:
            raise BadOutput(f"the outputs for each {limit} rows differ in shape; send fewer rows at once") from None

    def stream(self, target: Target, inputs: Tensors, metadata: Metadata = ()) -> Iterator[Response]:
        """Runs one request on a decoupled model. It has a stream to itself, so that it can fail or time out alone."""
        request = _request(target)
        request.parameters["triton_enable_empty_final_response"].bool_param = True
        for name, array in inputs.items():
            request.inputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
        body = wire.serialize(request, list(inputs.values()))
        messages = _call(self._stream, iter([body]), target.timeout, self._headers + metadata)
        try:
            for message in messages:
                if message.error_message:
                    raise classify(None, message.error_message)
                response = message.infer_response
                if response.outputs:
                    yield Response(response.model_version, wire.read_outputs(response, {}))
                if response.parameters["triton_final_response"].bool_param:
                    return
            raise Unavailable("the stream ended before its final response")
        except grpc.RpcError as error:
            raise classify(error.code(), error.details() or "") from None
        finally:
            messages.cancel()

    def close(self) -> None:
        self._regions.clear()
        for channel in self._channels:
            channel.close()

    def _connect(self) -> None:
        # gRPC refuses an answer above a channel's limit before it takes any memory. A channel connects when it is used.
        limits = self._largest_answer, self._usual_answer
        self._channels = channel, _ = [open_channel(self.url, self._config, limit) for limit in limits]
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        # These take requests that are serialized already.
        self._unary, self._limited_unary = (
            each.unary_unary(_SERVICE + "ModelInfer", None, service_pb2.ModelInferResponse.FromString)
            for each in self._channels
        )
        self._stream = channel.stream_stream(
            _SERVICE + "ModelStreamInfer", None, service_pb2.ModelStreamInferResponse.FromString
        )

    def _infer(
        self, target: Target, inputs: Tensors, rows: int, lease: Lease | None, metadata: Metadata, room: Room | None
    ) -> Response:
        request, inline, shared = _request(target), [], {}
        for name, array in inputs.items():
            tensor = request.inputs.add(name=name, datatype=DATATYPES[array.dtype], shape=array.shape)
            if not (lease and _share(tensor, array, lease)):
                inline.append(array)
        for tensor, spec in zip(request.outputs, target.outputs, strict=True):
            if lease and spec.is_fixed and spec.name not in target.class_counts:
                space = lease.allocate_shared((rows or 1, *spec.dims), DTYPES[spec.datatype])
                if space is not None and _share(tensor, space, lease):
                    shared[spec.name] = space
        try:
            response = self._send(wire.serialize(request, inline), target.timeout, self._headers + metadata, room)
        except TritonError as error:
            if not ((shared or len(inline) < len(inputs)) and "shared memory" in str(error)):
                raise
            answer = self._infer(target, inputs, rows, None, metadata, room)
            self._regions.clear()  # So they were the cause: a server that has restarted knows none of them.
            return answer
        outputs = wire.read_outputs(response, shared)
        for spec in target.outputs:
            if spec.name not in outputs:
                raise BadOutput(f"the model returned no output {spec.name!r}")
            if rows and outputs[spec.name].shape[:1] != (rows,):
                raise BadOutput(f"output {spec.name!r} has shape {list(outputs[spec.name].shape)} for {rows} rows")
        return Response(response.model_version, {spec.name: outputs[spec.name] for spec in target.outputs})

    def _send(self, request: bytes, timeout: float, metadata: Metadata, room: Room | None) -> Any:
        """An answer that is far larger than expected is asked for again, once there is room for the largest."""
        if room and 2 * room.expected < self._usual_answer:
            with suppress(TooLarge):
                return _call(self._limited_unary, request, timeout, metadata)
            room.extend(self._largest_answer)
        return _call(self._unary, request, timeout, metadata)


def _call(method: Any, request: Any, timeout: float, metadata: Metadata) -> Any:
    try:
        return method(request, timeout=timeout, metadata=metadata)
    except grpc.RpcError as error:
        raise classify(error.code(), error.details() or "") from None
    except ValueError as error:  # The channel has just been closed.
        raise Unavailable(str(error)) from None


def _request(target: Target) -> Any:
    request = service_pb2.ModelInferRequest(model_name=target.name, model_version=target.version)
    for spec in target.outputs:
        output = request.outputs.add(name=spec.name)
        if spec.name in target.class_counts:
            output.parameters["classification"].int64_param = target.class_counts[spec.name]
    return request


def _share(tensor: Any, array: Array, lease: Lease) -> bool:
    """Points `tensor` at `array` in shared memory, copying it there if need be."""
    place = lease.locate(array)
    if not place and (copy := lease.allocate_shared(array.shape, array.dtype)) is not None:
        copy[...] = array
        place = lease.locate(copy)
    if place:
        tensor.parameters["shared_memory_region"].string_param = place[0]
        tensor.parameters["shared_memory_offset"].int64_param = place[1]
        tensor.parameters["shared_memory_byte_size"].int64_param = array.nbytes
    return bool(place)
