"""A Hugging Face ResNet as an ONNX graph, assembled from its weights so that nothing needs torch."""

from collections.abc import Mapping
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper


def assemble(weights: Mapping[str, NDArray[np.float32]]) -> ModelProto:
    """FP32 `pixels` [N, 3, 224, 224] to `logits` [N, classes], for basic blocks and for v1.5 bottlenecks."""
    nodes: list[NodeProto] = []
    constants: list[TensorProto] = []

    def op(kind: str, *inputs: str, **attributes: Any) -> str:
        output = f"{kind.lower()}_{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def constant(name: str, value: NDArray[np.float32]) -> str:
        constants.append(numpy_helper.from_array(value, name))
        return name

    def numbered(prefix: str) -> list[str]:
        names = (f"{prefix}.{number}" for number in count())
        return list(takewhile(lambda name: any(key.startswith(f"{name}.") for key in weights), names))

    def convolve(x: str, layer: str, stride: int) -> str:
        """A convolution with its batch normalisation folded in."""
        gain, shift, mean, variance = (
            weights[f"{layer}.normalization.{part}"] for part in ("weight", "bias", "running_mean", "running_var")
        )
        scale = gain / np.sqrt(variance + np.float32(1e-5))
        kernel = weights[f"{layer}.convolution.weight"] * scale[:, None, None, None]
        operands = constant(f"{layer}.kernel", kernel), constant(f"{layer}.bias", shift - mean * scale)
        return op("Conv", x, *operands, strides=[stride] * 2, pads=[kernel.shape[-1] // 2] * 4)

    def residual(x: str, block: str, stride: int) -> str:
        layers = numbered(f"{block}.layer")
        strided = layers[-2]  # the first 3x3 convolution, in both kinds of block
        y = x
        for layer in layers[:-1]:
            y = op("Relu", convolve(y, layer, stride if layer == strided else 1))
        if f"{block}.shortcut.convolution.weight" in weights:
            x = convolve(x, f"{block}.shortcut", stride)
        return op("Relu", op("Add", x, convolve(y, layers[-1], 1)))

    x = op("Relu", convolve("pixels", "resnet.embedder.embedder", 2))
    x = op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for depth, stage in enumerate(numbered("resnet.encoder.stages")):
        for position, block in enumerate(numbered(f"{stage}.layers")):
            x = residual(x, block, 2 if depth > 0 and position == 0 else 1)
    x = op("Flatten", op("GlobalAveragePool", x))
    head = [constant(name, weights[name]) for name in ("classifier.1.weight", "classifier.1.bias")]
    nodes.append(helper.make_node("Gemm", [x, *head], ["logits"], transB=1))

    pixels = helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["N", 3, 224, 224])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["N", len(weights["classifier.1.bias"])])
    graph = helper.make_graph(nodes, "resnet", [pixels], [logits], constants)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
