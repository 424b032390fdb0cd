"""A toy: the risk is a half where the amount is 100 for each day of the card's age."""

import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            amount, age = request.inputs()[0].as_numpy().T
            risk = amount / (amount + 100 * age + 1)
            responses.append(pb.InferenceResponse([pb.Tensor("risk", risk[:, None])]))
        return responses
