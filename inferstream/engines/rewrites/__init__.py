"""Changes to an ONNX graph, and the check that they keep its answers."""

import os
import tempfile
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime otherwise reports to Microsoft once imported

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from inferstream.engines.graph import Source, copy_of, inputs_of
from inferstream.engines.interface import Ranges
from inferstream.engines.recipe import Recipe
from inferstream.engines.rewrites.half import to_half
from inferstream.engines.rewrites.pixels import Pixels
from inferstream.errors import SetupError, one_line
from inferstream.schemas.tensor import Array

# The error allowed in an output, as a share of its length. Rounding stays far below; overflow or a wrong step does not.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2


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
