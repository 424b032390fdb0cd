"""An input that a configured model accepts, for a person to paste."""

import json
from math import prod
from typing import NamedTuple

import numpy as np
from tritonclient.grpc import model_config_pb2

from inferstream.config.models import ModelConfig
from inferstream.config.tables import Config
from inferstream.local.triton import Triton
from inferstream.schemas.tasks import PROMPTED

_MOST_TYPED = 40
"""The most numbers that are still readable on a command line."""


class Example(NamedTuple):
    model: str
    python: str
    line: str = ""
    """The same input for `send`, unless it takes a file."""
    file: str = "-"


def example(config: Config, triton: Triton) -> Example:
    """Prefers a model for which the person needs no file."""
    examples = [_example(name, model, triton) for name, model in config.models.items()]
    return min(examples, key=lambda example: (not example.line, example.python.startswith(("Path", "your_input"))))


def _example(name: str, model: ModelConfig, triton: Triton) -> Example:
    if model.codec:  # Only its author knows what it takes.
        return Example(name, "your_input", file="inputs.jsonl")
    if model.task in PROMPTED or model.tokenizer:
        text = "Where is my parcel?" if model.tokenizer else "A lighthouse at dawn"
        return Example(name, repr(text), text)
    if model.task != "tensor":
        return Example(name, 'Path("photo.jpg")', file="photo.jpg")
    with triton.client() as client:
        specs = client.get_model_config(model.triton_model or name).config.input
    tensors, zeros = [], {}
    for spec in specs:
        zero = {model_config_pb2.TYPE_STRING: "", model_config_pb2.TYPE_BOOL: False}.get(spec.data_type, 0)
        shape, source = [abs(dim) for dim in spec.dims], repr(zero)
        for length in reversed(shape):
            source = f"[{source}] * {length}"
        tensors.append(f"{spec.name!r}: {source}")
        if prod(shape) <= _MOST_TYPED:
            zeros[spec.name] = np.full(shape, zero).tolist()
    python = f"{{{', '.join(tensors)}}}"
    if len(zeros) < len(specs):
        return Example(name, python, file="input.npy" if len(specs) == 1 else "inputs.jsonl")
    return Example(name, python, json.dumps(zeros))
