"""Finds the tensors of an FP32 graph whose values half precision cannot hold.

Running the converted graph would not show them: onnxruntime's CPU kernels compute in FP32 whatever the graph says.
"""

from collections.abc import Iterator
from contextlib import suppress
from math import prod

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import _get_all_tensors

from inferstream.engines.graph import Source, copy_of, origins_of
from inferstream.engines.trials import Arrays, Trial, Unchecked
from inferstream.schemas.tensor import Array

_HALF = np.finfo(np.float16)
# Real input may go further than the trial's.
_LARGEST = float(_HALF.max) / 4
# An attention mask adds such a number to rule a position out, which the lowest FP16 number does as well.
_MASKED = -1e9
_VARIATIONS = 8


def extreme_weights(graph: onnx.GraphProto) -> set[str]:
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    return {
        name
        for name, tensor in tensors.items()
        if tensor.data_type == TensorProto.FLOAT and np.abs(_unmasked(tensor)).max(initial=0) > _LARGEST
    }


def extreme_activations(source: Source, typed: onnx.ModelProto, inputs: Arrays) -> set[str]:
    """`typed` is the source's model with the type of each tensor."""
    probe = copy_of(typed)
    for tensor in _get_all_tensors(probe):
        if tensor.data_type == TensorProto.FLOAT and prod(tensor.dims) == 1:
            tensor.CopyFrom(numpy_helper.from_array(_unmasked(tensor), tensor.name))
    values = [*probe.graph.value_info, *probe.graph.output]
    floats = {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT}
    names = [name for node in probe.graph.node if node.op_type != "Constant" for name in node.output if name in floats]
    for index, name in enumerate(names):
        size, peak = f"inferstream/size/{index}", f"inferstream/peak/{index}"
        probe.graph.node.extend(
            [helper.make_node("Abs", [name], [size]), helper.make_node("ReduceMax", [size], [peak])]
        )
        probe.graph.output.append(helper.make_tensor_value_info(peak, TensorProto.FLOAT, None))
    trial = Trial(source, probe)
    runs = [trial.run(inputs)]
    for varied in _variations(typed.graph, inputs):
        with suppress(Unchecked):  # A graph may refuse such values.
            runs.append(trial.run(varied))
    extremes = set()
    for index, name in enumerate(names):
        peak = max(np.fmax.reduce(run[f"inferstream/peak/{index}"], axis=None, initial=0) for run in runs)
        if peak > _LARGEST or 0 < peak < _HALF.smallest_normal:
            extremes.add(name)
    return extremes


def _variations(graph: onnx.GraphProto, inputs: Arrays) -> Iterator[Arrays]:
    """Floats as normalisation leaves them, and tokens of the whole vocabulary, the frequent low ones most often."""
    origins, tables = origins_of(graph.node), {tensor.name: tensor for tensor in graph.initializer}
    vocabularies = {
        origins.get(node.input[1], node.input[1]): tables[node.input[0]].dims[0]
        for node in graph.node
        if node.op_type == "Gather" and node.input[0] in tables
    }
    random = np.random.default_rng(0)
    for _ in range(_VARIATIONS):
        varied = dict(inputs)
        for name, values in inputs.items():
            if values.dtype.kind == "f":
                varied[name] = random.normal(size=values.shape).astype(values.dtype)
            elif name in vocabularies:
                varied[name] = ((vocabularies[name] + 1) ** random.random(values.shape) - 1).astype(values.dtype)
        yield varied


def _unmasked(tensor: onnx.TensorProto) -> Array:
    values = numpy_helper.to_array(tensor)
    return np.where(values <= _MASKED, np.float32(-1e4), values)
