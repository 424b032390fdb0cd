"""A logistic regression with made-up weights, in the place of your own model."""

import numpy as np
import triton_python_backend_utils as triton

WEIGHTS = np.float32([[0.002], [-0.004], [1.5], [0.6]])
BIAS = -3


class TritonPythonModel:
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        x = triton.get_input_tensor_by_name(request, "x").as_numpy()
        return triton.InferenceResponse([triton.Tensor("risk", 1 / (1 + np.exp(-(x @ WEIGHTS + BIAS))))])
