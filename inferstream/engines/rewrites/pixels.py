"""Has a graph take UINT8 pixels, and scale and normalise them itself."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from inferstream.engines.graph import axes_of, inputs_of, with_bodies
from inferstream.engines.interface import Range
from inferstream.engines.recipe import ImageInput
from inferstream.errors import SetupError
from inferstream.schemas.tensor import Array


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
        if settings.bgr and channels == 1:
            raise SetupError(f"image_input.bgr does nothing to {name!r}, which has one channel; leave it out")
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
        for node in with_bodies(graph.node):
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
