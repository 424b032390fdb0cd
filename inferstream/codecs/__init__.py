"""One codec for each task: inputs to tensors, and tensors to results."""

from inferstream.codecs.base import Codec, Misfit, Sample
from inferstream.codecs.tensor import TensorCodec
from inferstream.errors import SetupError
from inferstream.schemas.config import Limits
from inferstream.schemas.model_config import ModelConfig
from inferstream.schemas.names import unknown
from inferstream.schemas.signature import Signature

__all__ = ["Codec", "Misfit", "Sample", "check_config", "make_codec"]

_TASKS = {"tensor": TensorCodec}


def check_config(config: ModelConfig) -> None:
    """Raises `SetupError` for whatever is wrong with `config` that shows without the model's signature."""
    if config.task not in _TASKS:
        raise SetupError(f"task: {unknown('task', config.task, _TASKS)}")


def make_codec(config: ModelConfig, model: Signature, limits: Limits) -> Codec:
    return _TASKS[config.task](config, model, limits)
