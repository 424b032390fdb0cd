"""Lowers a graph's score thresholds, so that a detector finds objects in noise."""

import numpy as np
import onnx
from onnx import numpy_helper

from inferstream.engines.graph import copy_of, with_bodies

# The inputs of each operator that may be a threshold.
_PLACES = {
    "Greater": (0, 1),
    "GreaterOrEqual": (0, 1),
    "Less": (0, 1),
    "LessOrEqual": (0, 1),
    "NonMaxSuppression": (4,),
}
_CARRIERS = ("Cast", "CastLike", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Expand")
# Both fit half precision. The first is not 0, since a box that overlaps no other must still survive suppression.
_LOWEST_SCORE, _LOWEST_LOGIT = 1e-7, -6e4


def with_low_thresholds(model: onnx.ModelProto) -> onnx.ModelProto | None:
    """A copy in which the float constants that values are compared with are as low as can be, if it has any."""
    low = copy_of(model)
    nodes = list(with_bodies(low.graph.node))
    constants = {tensor.name: tensor for tensor in low.graph.initializer}
    for node in nodes:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type in _CARRIERS and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
    compared = [name for node in nodes for place in _PLACES.get(node.op_type, ()) for name in node.input[place:][:1]]
    is_changed = False
    for tensor in [constants[name] for name in compared if name in constants]:
        values = numpy_helper.to_array(tensor)
        if values.dtype.kind == "f" and values.any():
            lowest = np.where(values > 0, _LOWEST_SCORE, _LOWEST_LOGIT).astype(values.dtype)
            tensor.CopyFrom(numpy_helper.from_array(lowest, tensor.name))
            is_changed = True
    return low if is_changed else None
