"""Converts a graph to half precision."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16

from inferstream.engines.graph import infer_types, with_bodies, without_weights
from inferstream.errors import SetupError

_NORMALISATION_BACKWARDS = ("Sqrt", "Add", "ReduceMean", "Pow", "Sub", "ReduceMean")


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
        read = {name for node in with_bodies(graph.node) for name in node.input} | {out.name for out in graph.output}
        for name in set(skipped) - read:
            graph.node.remove(casts[name])


def _sort(graph: onnx.GraphProto) -> None:
    """The converter leaves its casts at the end, but in ONNX a node follows those that it reads from."""
    nodes = list(graph.node)
    writers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    earlier = {
        index: [writers[name] for inner in with_bodies([node]) for name in inner.input if name in writers]
        for index, node in enumerate(nodes)
    }
    del graph.node[:]
    try:
        graph.node.extend(nodes[index] for index in TopologicalSorter(earlier).static_order())
    except CycleError:
        raise SetupError("the ONNX graph is not valid: it has a cycle") from None
