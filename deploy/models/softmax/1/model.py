"""An example model for Triton's Python backend: the softmax of each row."""

import numpy as np
import triton_python_backend_utils as triton


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        x = triton.get_input_tensor_by_name(request, "x").as_numpy()
        powers = np.exp(x - x.max(axis=1, keepdims=True))
        return triton.InferenceResponse([triton.Tensor("y", powers / powers.sum(axis=1, keepdims=True))])
