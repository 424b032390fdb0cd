"""Lowers a graph's score thresholds, so that a detector finds objects in noise."""

import numpy as np
import onnx
from onnx import numpy_helper

from inferstream.engines.graph import copy_of, origins_of, with_bodies

# The inputs of each operator that may be a threshold.
_PLACES = dict.fromkeys(["Greater", "GreaterOrEqual", "Less", "LessOrEqual"], slice(2))
_PLACES["NonMaxSuppression"] = slice(4, 5)
# Both fit half precision. The first is not 0, since a box that overlaps no other must still survive suppression.
_LOWEST_SCORE, _LOWEST_LOGIT = 1e-7, -6e4


def with_low_thresholds(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """A copy in which the float constants that values are compared with are as low as can be, if it has any."""
    low = copy_of(model)
    nodes = list(with_bodies(low.graph.node))
    constants = {tensor.name: tensor for tensor in low.graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in nodes if node.op_type == "Constant"}
    origins = origins_of(nodes)
    compared = {origins.get(name, name) for node in nodes for name in node.input[_PLACES.get(node.op_type, slice(0))]}
    is_changed = False
    for tensor in [constants[name] for name in compared if name in constants and constants[name].data_type]:
        values = numpy_helper.to_array(tensor)
        if values.dtype.kind == "f" and values.any():
            lowest = np.where(values > 0, _LOWEST_SCORE, _LOWEST_LOGIT).astype(values.dtype)
            tensor.CopyFrom(numpy_helper.from_array(lowest, tensor.name))
            is_changed = True
    return low if is_changed else None
