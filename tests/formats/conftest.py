import pytest

from tests.harness import load_model

# Doubles its rows and sums them. It quotes a row that it refuses, as models do.
SCORER = """
x = inputs["x"]
with open(folder + "/batches", "a") as log:
    print(*x[:, 0], file=log)
if (x[:, 0] == 400).any():
    return pb.TritonError(f"cannot score {x.tolist()}", pb.TritonError.INVALID_ARG)
time.sleep(0.3 * (x[:, 0] == 300).any())
while os.path.exists(folder + "/hold"):
    time.sleep(0.01)
return {"y": x * 2, "total": x.sum(1, keepdims=True)}
"""


@pytest.fixture(scope="package")
def scorer(triton):
    """The `[models]` table of a model from x [3] to y [3] and total [1]."""
    load_model(triton, "scorer", {"x": ("FP32", [3])}, {"y": ("FP32", [3]), "total": ("FP32", [1])}, SCORER)
    return {"triton_model": "scorer"}


@pytest.fixture(scope="package")
def measurer(triton):
    """The table of a model that returns its texts, and their lengths in bytes."""
    body = 'return {"same": inputs["text"], "length": np.int32([[len(row[0])] for row in inputs["text"]])}'
    load_model(triton, "measurer", {"text": ("BYTES", [1])}, {"same": ("BYTES", [1]), "length": ("INT32", [1])}, body)
    return {"triton_model": "measurer"}
