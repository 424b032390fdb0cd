"""A `model.py` for Triton's Python backend that serves the `model.onnx` beside it with onnxruntime, on the CPU.

Triton runs this file in an environment of its own, so it imports nothing from inferstream.
"""

import json
import os
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime otherwise reports to Microsoft once imported

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton  # type: ignore[import-not-found]


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        options = onnxruntime.SessionOptions()
        # Idle threads would otherwise spin on the cores that the worker and other models need.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self.session = onnxruntime.InferenceSession(
            str(Path(__file__).with_name("model.onnx")), options, providers=["CPUExecutionProvider"]
        )
        self.outputs = {
            output["name"]: triton.triton_string_to_numpy(output["data_type"])
            for output in json.loads(args["model_config"])["output"]
        }

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self.answer(request) for request in requests]

    def answer(self, request: Any) -> Any:
        try:
            inputs = {tensor.name(): _for_onnx(tensor.as_numpy()) for tensor in request.inputs()}
            arrays = self.session.run(list(self.outputs), inputs)
        except Exception as error:  # raising would fail every request that Triton batched with this one
            return triton.InferenceResponse(error=triton.TritonError(str(error)))
        return triton.InferenceResponse(
            [
                triton.Tensor(name, array.astype(dtype, copy=False))
                for (name, dtype), array in zip(self.outputs.items(), arrays, strict=True)
            ]
        )


def _for_onnx(array: Any) -> Any:
    """Triton holds text as bytes, and onnxruntime as `str`."""
    return np.vectorize(bytes.decode, otypes=[object])(array) if array.dtype == object else array
