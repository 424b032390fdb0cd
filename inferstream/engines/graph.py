"""Reads, describes and writes ONNX files."""

import ast
import re
from collections.abc import Iterable, Iterator
from math import prod
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo, _get_all_tensors, uses_external_data

from inferstream.engines.files import sha256
from inferstream.engines.interface import DYNAMIC, Port
from inferstream.errors import SetupError, one_line
from inferstream.schemas.tensor import DATATYPES

Axis = int | str
"""A size, or the name of a dynamic axis: "?" where it has none."""

# A prime, so that an axis which grows with the batch can be told from one of fixed size.
_PROBE_BATCH = 10_007
# Protobuf holds 2 GiB at most; the rest is room for rewrites.
_SINGLE_FILE_BYTES = 2_000_000_000

_YOLO = {"head": "yolo", "image": {"resize": "letterbox"}}
_ULTRALYTICS_TASKS: dict[str, dict[str, Any]] = {
    "classify": {"task": "classification", "image": {"resize": "crop"}},
    "detect": {"task": "detection", **_YOLO},
    "segment": {"task": "instance_segmentation", **_YOLO},
    "pose": {"task": "keypoint", **_YOLO},
}


class Source:
    """An ONNX file and the files of its external weights."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.model = onnx.load(path, format="protobuf", load_external_data=False)
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}") from error
        except DecodeError as error:
            raise SetupError(f"{path} is damaged or is not an ONNX file; export or download it again") from error
        if not (inputs_of(self.model) and self.model.graph.output and self.model.opset_import):
            raise SetupError(f"{path} holds no complete ONNX graph; export or download it again")
        tensors = filter(uses_external_data, _get_all_tensors(self.model))
        self.weights = sorted({path.parent / ExternalDataInfo(tensor).location for tensor in tensors})
        for weights in self.weights:
            if not weights.is_file():
                raise SetupError(f"{path} keeps its weights in {weights}, which is missing; copy it there")
        try:
            onnx.load_external_data_for_model(self.model, str(path.parent))
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise SetupError(f"cannot read the external weights of {path}: {one_line(error)}") from error
        self.sha256 = sha256(path, *self.weights)
        self.metadata = {entry.key: entry.value for entry in self.model.metadata_props}

    def task(self) -> dict[str, Any]:
        """The keys of the model's table in `inferstream.toml` that follow from its exporter's conventions."""
        description, task = self.metadata.get("description", ""), self.metadata.get("task", "")
        # RT-DETR's head, which may sit on a YOLO's body, gives the shape of a YOLO's with another meaning.
        is_detr = "rtdetr" in f"{description.partition(' model')[0]} {self.metadata.get('head')}".lower()
        if is_detr or not description.startswith("Ultralytics YOLO"):
            return {}
        has_no_visibility = re.search(r",\s*2\W*$", self.metadata.get("kpt_shape", ""))
        return _ULTRALYTICS_TASKS.get(task, {}) | ({"keypoint_values": 2} if has_no_visibility else {})

    def labels(self) -> list[str]:
        """Class names from the metadata: a list, or a map from index to name as Ultralytics writes it."""
        for key in "names", "labels", "id2label":
            try:
                names = ast.literal_eval(self.metadata[key])
                if isinstance(names, dict):
                    by_index = {int(index): name for index, name in names.items()}
                    names = [by_index[index] for index in range(len(by_index))]
            except (KeyError, ValueError, TypeError, SyntaxError):
                continue
            if isinstance(names, list):
                return [one_line(name) or str(index) for index, name in enumerate(names)]
        return []

    def save(self, model: onnx.ModelProto, folder: Path) -> Path:
        """Write this model or a rewrite of it, as one file where it fits in one."""
        path = folder / "model.onnx"
        large = sum(file.stat().st_size for file in [self.path, *self.weights]) > _SINGLE_FILE_BYTES
        onnx.save(copy_of(model) if large else model, path, save_as_external_data=large, location="model.onnx.data")
        return path


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def without_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that is quick to infer shapes on, and fits in a protobuf however large the model."""
    light = copy_of(model)
    for tensor in light.graph.initializer:
        if prod(tensor.dims) > 256 and tensor.HasField("raw_data"):
            tensor.ClearField("raw_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
    return light


def infer_types(model: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return onnx.shape_inference.infer_shapes(model, data_prop=True)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise SetupError(f"the ONNX graph is not valid: {one_line(error)}") from error


def inputs_of(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """What a caller must supply; older exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def has_half_weights(model: onnx.ModelProto) -> bool:
    return any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in model.graph.initializer)


def with_bodies(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those within their branches and loops."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for body in [attribute.g, *attribute.graphs]:
                yield from with_bodies(body.node)


def origins_of(nodes: Iterable[onnx.NodeProto]) -> dict[str, str]:
    """For each tensor that is another in a new type or shape, the first of that line."""
    origins: dict[str, str] = {}
    for node in nodes:
        if node.op_type in ("Cast", "CastLike", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Expand"):
            origins[node.output[0]] = origins.get(node.input[0], node.input[0])
    return origins


def axes_of(value: onnx.ValueInfoProto) -> list[Axis] | None:
    if not value.type.tensor_type.HasField("shape"):
        return None
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in value.type.tensor_type.shape.dim]


def infer_outputs(model: onnx.ModelProto, batched: bool) -> dict[str, list[Axis] | None]:
    """Work out the outputs' axes, and refuse to batch a model whose outputs are not one row for each input row."""
    probe = without_weights(model)
    del probe.graph.value_info[:]
    for value in probe.graph.output:
        value.type.tensor_type.ClearField("shape")
    for value in inputs_of(probe) if batched else []:
        value.type.tensor_type.shape.dim[0].dim_value = _PROBE_BATCH
    outputs = {}
    for declared, inferred in zip(model.graph.output, infer_types(probe).graph.output, strict=True):
        stated, axes = axes_of(declared), axes_of(inferred)
        if axes is None:
            axes = stated
        elif stated and len(stated) == len(axes):
            axes = [axis if isinstance(axis, int) else said for axis, said in zip(axes, stated, strict=True)]
        if batched and axes is not None:
            first_is_batch = axes and (isinstance(axes[0], str) or axes[0] == _PROBE_BATCH)
            if not first_is_batch or any(isinstance(axis, int) and axis % _PROBE_BATCH == 0 for axis in axes[1:]):
                raise unbatchable(declared.name)
            axes = ["batch", *axes[1:]]
        outputs[declared.name] = axes
    return outputs


def unbatchable(output: str) -> SetupError:
    return SetupError(
        f"the output {output!r} does not hold one row for each row of the batch, so requests cannot share a call; "
        "leave out --max-batch and give every axis with --shape"
    )


def port_of(value: onnx.ValueInfoProto, axes: list[Axis] | None) -> Port:
    element = value.type.tensor_type.elem_type
    if axes is None or not element:
        raise SetupError(f"{value.name!r} is not a tensor of known type and rank; export the model with plain tensors")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(element)
    if dtype not in DATATYPES:
        raise SetupError(f"{value.name!r} holds {dtype}, which Triton cannot serve")
    return Port(value.name, DATATYPES[dtype], tuple(axis if isinstance(axis, int) else DYNAMIC for axis in axes))
