"""Converts a graph to half precision."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16

from inferstream.engines.graph import Source, infer_types, with_bodies, without_weights
from inferstream.engines.rewrites.extremes import extreme_activations, extreme_weights
from inferstream.engines.trials import Arrays, Unchecked
from inferstream.errors import SetupError

_NORMALISATION_BACKWARDS = ("Sqrt", "Add", "ReduceMean", "Pow", "Sub", "ReduceMean")


def to_half(source: Source, inputs: Arrays, *, must_run: bool) -> onnx.ModelProto:
    """TensorRT 11 takes its precision from the graph alone, so the graph is what changes, for every version.

    `inputs` are for a trial, which shows the nodes that must stay FP32.
    """
    typed = infer_types(without_weights(source.model))
    graph = typed.graph
    del graph.initializer[:]
    graph.initializer.extend(source.model.graph.initializer)
    if all(value.type.tensor_type.elem_type != onnx.TensorProto.FLOAT for value in [*graph.value_info, *graph.output]):
        raise SetupError("--fp16 does nothing to a graph that computes nothing in FP32; leave it out")
    for index, node in enumerate(graph.node):
        node.name = node.name or f"{node.op_type}_{index}"
    extremes = extreme_weights(graph)
    try:
        extremes |= extreme_activations(source, typed, inputs)
    except Unchecked:
        if must_run:
            raise
    kept = [*_normalisation_nodes(graph), *_nodes_around(graph, extremes)]
    original = {node.name for node in graph.node}
    half: onnx.ModelProto = convert_float_to_float16(
        typed, keep_io_types=True, disable_shape_infer=True, node_block_list=kept
    )
    _skip_round_trips(half.graph, original)
    _sort(half.graph)
    return half


def _nodes_around(graph: onnx.GraphProto, tensors: set[str]) -> list[str]:
    """Those that write or read the tensors, and their constants, which may be as small as the tensors are large."""
    nodes = [node for node in graph.node if tensors.intersection([*node.input, *node.output])]
    read = {name for node in nodes for name in node.input}
    nodes += [node for node in graph.node if node.op_type == "Constant" and node.output[0] in read]
    return [node.name for node in nodes]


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
    """The converter casts to FP16 and back between the nodes, inputs and outputs that it left in FP32.

    That would undo their purpose. `original` names the nodes that it did not add.
    """
    casts = [node for node in graph.node if node.op_type == "Cast" and node.name not in original]
    narrowing = {node.output[0]: node for node in casts if node.attribute[0].i == onnx.TensorProto.FLOAT16}
    for node in casts:
        if node.input[0] in narrowing:
            node.CopyFrom(onnx.helper.make_node("Identity", narrowing[node.input[0]].input, node.output, node.name))
    read = {name for node in with_bodies(graph.node) for name in node.input} | {out.name for out in graph.output}
    for name in narrowing.keys() - read:
        graph.node.remove(narrowing[name])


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
