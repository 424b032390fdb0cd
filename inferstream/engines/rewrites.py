"""Changes to an ONNX graph, and the check that they keep its answers."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime otherwise reports to Microsoft once imported

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16

from inferstream.engines.files import one_line
from inferstream.engines.graph import Source, axes_of, copy_of, infer_types, inputs_of, without_weights
from inferstream.engines.interface import Range, Ranges
from inferstream.engines.recipe import ImageInput, Recipe
from inferstream.errors import SetupError
from inferstream.schemas.tensor import Array

# The error allowed in an output, as a share of its length. Rounding stays far below; overflow or a wrong step does not.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2
_NORMALISATION_BACKWARDS = ("Sqrt", "Add", "ReduceMean", "Pow", "Sub", "ReduceMean")


def rewrite(source: Source, recipe: Recipe, profiles: list[Ranges]) -> tuple[onnx.ModelProto, list[Ranges]]:
    """The model with the recipe's rewrites, and the profiles of its new inputs."""
    model = to_half(source.model) if recipe.fp16 else copy_of(source.model)
    pixels = Pixels.find(model, recipe.image_input) if recipe.image_input else None
    if pixels:
        pixels.fold_into(model)
    if recipe.verify:
        _compare(source, model, recipe, profiles[0], pixels)
    if pixels:
        profiles = [ranges | {pixels.name: pixels.reorder(ranges[pixels.name])} for ranges in profiles]
    return model, profiles


def to_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """TensorRT 11 takes its precision from the graph alone, so the graph is what changes, for every version."""
    typed = infer_types(without_weights(model))
    del typed.graph.initializer[:]
    typed.graph.initializer.extend(model.graph.initializer)
    for index, node in enumerate(typed.graph.node):
        node.name = node.name or f"{node.op_type}_{index}"
    half: onnx.ModelProto = convert_float_to_float16(
        typed, keep_io_types=True, disable_shape_infer=True, node_block_list=list(_normalisation_nodes(typed.graph))
    )
    _skip_round_trips(half.graph, {name for node in model.graph.node for name in node.output})
    _sort(half.graph)
    return half


def _normalisation_nodes(graph: onnx.GraphProto) -> Iterator[str]:
    """Layer normalisations that are spelled out, as before opset 17. They stay FP32: 256 squared overflows FP16."""
    writers = {name: node for node in graph.node for name in node.output}
    for last in graph.node:
        chain = [last] if last.op_type in ("Div", "Reciprocal") else []
        for operator in _NORMALISATION_BACKWARDS if chain else ():
            earlier = [writers[name] for name in chain[-1].input if name in writers]
            chain += [node for node in earlier if node.op_type == operator][:1]
        if any(node.op_type == "Pow" for node in chain):
            yield from (node.name for node in chain)


def _skip_round_trips(graph: onnx.GraphProto, original: set[str]) -> None:
    """The converter casts to FP16 and back between two nodes that it left in FP32, which would undo their purpose."""
    casts = {node.output[0]: node for node in graph.node if node.op_type == "Cast"}
    shortcuts = {
        name: inner.input[0]
        for name, outer in casts.items()
        if name not in original and (inner := casts.get(outer.input[0])) and inner.input[0].endswith("_cast_to_fp16")
    }
    for node in graph.node:
        node.input[:] = [shortcuts.get(name, name) for name in node.input]
    for skipped in shortcuts, [casts[name].input[0] for name in shortcuts]:
        read = {name for node in _with_bodies(graph.node) for name in node.input} | {out.name for out in graph.output}
        for name in set(skipped) - read:
            graph.node.remove(casts[name])


def _sort(graph: onnx.GraphProto) -> None:
    """The converter leaves its casts at the end, but in ONNX a node follows those that it reads from."""
    nodes = list(graph.node)
    writers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    earlier = {
        index: [writers[name] for inner in _with_bodies([node]) for name in inner.input if name in writers]
        for index, node in enumerate(nodes)
    }
    del graph.node[:]
    try:
        graph.node.extend(nodes[index] for index in TopologicalSorter(earlier).static_order())
    except CycleError:
        raise SetupError("the ONNX graph is not valid: it has a cycle") from None


@dataclass(frozen=True)
class Pixels:
    """A model's image input, and the steps that lead to it from UINT8 pixels."""

    name: str
    channels_first: bool
    channels: int
    settings: ImageInput

    @classmethod
    def find(cls, model: onnx.ModelProto, settings: ImageInput) -> "Pixels":
        images = {
            value.name: axes
            for value in inputs_of(model)
            if settings.name in (None, value.name)
            and value.type.tensor_type.elem_type in (TensorProto.FLOAT, TensorProto.FLOAT16)
            and len(axes := axes_of(value) or []) == 4
            and {axes[1], axes[3]} & {1, 3}
        }
        if len(images) > 1:
            raise SetupError(f"any of {', '.join(images)} could be the image; choose one with `image_input.name`")
        if not images:
            raise SetupError(
                f"--image-input needs a float input {settings.name or ''} ".rstrip()
                + " with four axes, the second or last of them 1 or 3 channels"
            )
        [(name, axes)] = images.items()
        channels_first = axes[1] in (1, 3)
        channels = int(axes[1 if channels_first else 3])
        if not {len(settings.mean), len(settings.std)} <= {1, channels}:
            raise SetupError(f"{name!r} has {channels} channels; give `mean` and `std` one value, or one for each")
        return cls(name, channels_first, channels, settings)

    def fold_into(self, model: onnx.ModelProto) -> None:
        graph, settings = model.graph, self.settings
        [value] = [value for value in graph.input if value.name == self.name]
        mean, std = (np.broadcast_to(values, self.channels) for values in (settings.mean, settings.std))
        # TensorRT takes UINT8 only as the input of a cast.
        steps: list[tuple[str, Array | None, dict[str, Any]]] = [
            ("Cast", None, {"to": TensorProto.FLOAT}),
            ("Mul", (settings.scale / std).astype(np.float32), {}),
            ("Sub", (mean / std).astype(np.float32), {}),
        ]
        if settings.bgr:
            steps.append(("Gather", np.arange(self.channels)[::-1], {"axis": 3}))
        if self.channels_first:
            steps.append(("Transpose", None, {"perm": [0, 3, 1, 2]}))
            dims = value.type.tensor_type.shape.dim
            dims.append(dims.pop(1))
        if value.type.tensor_type.elem_type != TensorProto.FLOAT:
            steps.append(("Cast", None, {"to": value.type.tensor_type.elem_type}))
        value.type.tensor_type.elem_type = TensorProto.UINT8

        names = [self.name, *(f"inferstream/image/{index}" for index in range(len(steps)))]
        for node in _with_bodies(graph.node):
            node.input[:] = [names[-1] if name == self.name else name for name in node.input]
        for stale in [info for info in graph.value_info if info.name == self.name]:
            graph.value_info.remove(stale)
        for index, (operator, constant, attributes) in enumerate(steps):
            inputs, output = [names[index]], names[index + 1]
            if constant is not None:
                inputs.append(f"{output}/constant")
                graph.initializer.append(numpy_helper.from_array(constant, inputs[1]))
            graph.node.insert(index, helper.make_node(operator, inputs, [output], output, **attributes))

    def prepare(self, pixels: Array) -> Array:
        """What a caller of the original model would send for these pixels."""
        values: Array = (pixels * self.settings.scale - self.settings.mean) / self.settings.std
        values = values[..., ::-1] if self.settings.bgr else values
        return values.transpose(0, 3, 1, 2) if self.channels_first else values

    def reorder(self, shapes: Range) -> Range:
        return Range(*map(self.channels_last, (shapes.min, shapes.opt, shapes.max)))

    def channels_last(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-3], *shape[-2:], shape[-3]) if self.channels_first else shape


def _with_bodies(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The nodes, and those within their branches and loops."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for body in [attribute.g, *attribute.graphs]:
                yield from _with_bodies(body.node)


def _compare(source: Source, model: onnx.ModelProto, recipe: Recipe, ranges: Ranges, pixels: Pixels | None) -> None:
    random = np.random.default_rng(0)
    original: dict[str, Array] = {}
    changed: dict[str, Array] = {}
    for value in inputs_of(source.model):
        shape = (1,) * bool(recipe.max_batch) + ranges[value.name].opt
        dtype = helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        if pixels and value.name == pixels.name:
            changed[value.name] = random.integers(0, 256, pixels.channels_last(shape), np.uint8)
            original[value.name] = pixels.prepare(changed[value.name]).astype(dtype)
        else:  # 1 is valid as a token, a mask and a count alike
            original[value.name] = (random.random(shape) if dtype.kind == "f" else np.ones(shape)).astype(dtype)

    is_half = any(tensor.data_type == TensorProto.FLOAT16 for tensor in model.graph.initializer)
    tolerance = _HALF_TOLERANCE if recipe.fp16 or is_half else _TOLERANCE
    expected, found = _run(source, source.model, original), _run(source, model, original | changed)
    for value, before, after in zip(model.graph.output, expected, found, strict=True):
        if before.dtype.kind != "f":  # an index flips wherever two scores nearly tie
            continue
        error = np.inf
        if before.shape == after.shape:
            finite = np.isfinite(before)
            before, after = before[finite].astype(float), after[finite].astype(float)
            error = float(np.linalg.norm(after - before) / (np.linalg.norm(before) + 1e-6))
        if not error <= tolerance:
            change = f"by {error:.1%}" if np.isfinite(error) else "beyond measure"
            raise SetupError(
                f"on random input, {'--fp16' if recipe.fp16 else '--image-input'} changes the output {value.name!r} "
                f"{change}; build without it, or pass --no-verify and compare the answers on real data"
            )


def _run(source: Source, model: onnx.ModelProto, inputs: dict[str, Array]) -> list[Array]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # what matters is raised
    with tempfile.TemporaryDirectory() as folder:
        path = source.save(model, Path(folder))
        try:
            return list(onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, inputs))
        except Exception as error:  # its errors share no base class
            raise SetupError(
                f"onnxruntime cannot run the {'original' if model is source.model else 'rewritten'} graph, so the "
                f"rewrite is unchecked: {one_line(error)}; pass --no-verify to build all the same"
            ) from error
