import pytest

from tests.harness import load_model, write_model

# Version 2 is version 1 within rounding. Version 3 is wrong from x = 90 on, and refuses 7.
SCORE = """
x = inputs["x"][:, :1]
if version == 3 and (x == 7).any():
    return pb.TritonError("no sevens", pb.TritonError.INVALID_ARG)
return {"y": np.float32(x * 2 + {1: 0, 2: 0.0001, 3: (x >= 90) * x}[version])}
"""


@pytest.fixture(scope="session")
def models(triton):
    """The `[models]` table of a scoring model with three versions."""
    tensors = {"x": ("FP32", [2])}, {"y": ("FP32", [1])}
    for version in 1, 2, 3:
        body, policy = f"version = {version}{SCORE}", "version_policy { all {} }"
        write_model(triton.repository, "replayed", *tensors, body, version=version, max_batch=64, config=policy)
    load_model(triton, "replayed")
    return {"fraud": {"triton_model": "replayed", "version": 1}, "other": {"triton_model": "replayed", "version": 1}}


@pytest.fixture(autouse=True)
def _own_logging(monkeypatch):
    """Commands set logging up, which must not outlast their captured streams."""
    monkeypatch.setattr("inferstream.telemetry.logs.set_up", lambda *_: None)


@pytest.fixture(autouse=True)
def _without_the_call_that_aborts(monkeypatch):
    """librdkafka ends the process in it if the group's coordinator is slow, which a test cannot quickly arrange."""
    monkeypatch.setattr("confluent_kafka.admin.AdminClient.list_consumer_group_offsets", None)
