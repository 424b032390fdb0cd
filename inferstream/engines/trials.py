"""Runs a graph under onnxruntime, for the checks of a build."""

import os
import tempfile
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime otherwise reports to Microsoft once imported

import numpy as np
import onnx
import onnxruntime

from inferstream.engines.graph import Source, inputs_of
from inferstream.errors import SetupError, one_line
from inferstream.schemas.tensor import Array

Arrays = dict[str, Array]


class Unchecked(SetupError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"the build cannot be checked: {reason}; pass --no-verify to build all the same")
        self.reason = reason


class Trial:
    """The source's model, or a changed copy, ready to run."""

    def __init__(self, source: Source, model: onnx.ModelProto, what: str = "the graph") -> None:
        self.model, self._what = model, what
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # what matters is raised
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        with tempfile.TemporaryDirectory() as folder:
            path = source.save(model, Path(folder))
            try:
                self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
            except Exception as error:  # its errors share no base class
                raise Unchecked(f"onnxruntime cannot load {what} ({one_line(error)})") from error

    def run(self, inputs: Arrays) -> Arrays:
        try:
            outputs = self._session.run(None, inputs)
        except Exception as error:
            raise Unchecked(f"onnxruntime cannot run {self._what} on random input ({one_line(error)})") from error
        return {value.name: output for value, output in zip(self.model.graph.output, outputs, strict=True)}


def noise(model: onnx.ModelProto, shapes: dict[str, tuple[int, ...]], random: np.random.Generator) -> Arrays:
    """Inputs whose floats lie in 0..1. All else is 1, which is valid as a token, a mask and a count alike."""
    inputs = {}
    for value in inputs_of(model):
        shape, dtype = shapes[value.name], onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        if dtype.kind == "O":
            inputs[value.name] = np.full(shape, "1", object)
        else:
            inputs[value.name] = (random.random(shape) if dtype.kind == "f" else np.ones(shape)).astype(dtype)
    return inputs


def distance(expected: Array, found: Array) -> float:
    """How far an output is from the expected one, as a share of that one's length."""
    if expected.shape != found.shape:
        return np.inf
    if expected.dtype == object:
        return float((expected != found).any())
    finite = np.isfinite(expected)
    if not np.isfinite(found[finite]).all():
        return np.inf
    expected, found = expected[finite].astype(float), found[finite].astype(float)
    return float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) + 1e-6))
