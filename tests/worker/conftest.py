import pytest

from tests.worker.steerable import Steerable


@pytest.fixture(scope="session")
def _steerables(triton):
    return [Steerable(triton, config="instance_group { count: 2 kind: KIND_CPU }" if n else "") for n in range(2)]


@pytest.fixture
def models(_steerables):
    """Two models, well again after each test. The second can run two batches at once."""
    yield _steerables
    for model in _steerables:
        model.clear("stall", "stall-7", "sick", "busy", "calls")
