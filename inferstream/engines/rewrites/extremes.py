"""Finds the tensors of an FP32 graph whose values half precision cannot hold.

Running the converted graph would not show them: onnxruntime's CPU kernels compute in FP32 whatever the graph says.
"""

from math import prod

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.external_data_helper import _get_all_tensors

from inferstream.engines.graph import Source, copy_of
from inferstream.engines.trials import Arrays, Trial
from inferstream.schemas.tensor import Array

_HALF = np.finfo(np.float16)
# Real input may go further than the trial's.
_LARGEST = float(_HALF.max) / 4
# An attention mask adds such a number to rule a position out, which the lowest FP16 number does as well.
_MASKED = -1e9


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
    outputs = Trial(source, probe).run(inputs)
    peaks = {name: outputs[f"inferstream/peak/{index}"].max(initial=0) for index, name in enumerate(names)}
    return {name for name, peak in peaks.items() if peak > _LARGEST or 0 < peak < _HALF.smallest_normal}


def _unmasked(tensor: onnx.TensorProto) -> Array:
    values = numpy_helper.to_array(tensor)
    return np.where(values <= _MASKED, np.float32(-1e4), values)
