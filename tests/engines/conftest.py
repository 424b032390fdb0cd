import pytest

from tests.engines.kit import linear


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "models"


@pytest.fixture
def model(tmp_path):
    return linear(tmp_path / "m.onnx")


@pytest.fixture
def recipe(tmp_path):
    def write(text):
        (tmp_path / "recipe.toml").write_text(text)
        return "--recipe", tmp_path / "recipe.toml"

    return write
