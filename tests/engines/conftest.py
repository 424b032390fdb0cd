import pytest

from tests.engines.kit import linear


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "models"


@pytest.fixture
def model(tmp_path):
    return linear(tmp_path / "m.onnx")
