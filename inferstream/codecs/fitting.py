"""Finds the tasks that a model could serve, by asking each codec."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from inferstream.codecs import make_codec
from inferstream.config.models import ImageConfig, ModelConfig
from inferstream.errors import SetupError
from inferstream.schemas.limits import Limits
from inferstream.schemas.signature import Signature
from inferstream.schemas.tasks import TASKS
from inferstream.schemas.units import Location

_TOKENIZER = {"version": "1.0", "added_tokens": [], "model": {"type": "WordLevel", "vocab": {"?": 0}, "unk_token": "?"}}


class Fit(Struct, frozen=True):
    task: str
    head: str | None
    needs: list[str]
    """The keys that the model's table must also set."""


def fitting_codecs(model: Signature) -> list[Fit]:
    """Goes by shapes and types alone, so an output of 1000 numbers may be classes or an embedding."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.json").write_text(json.dumps(_TOKENIZER))
        return [fit for task in TASKS for head in TASKS[task].codecs if (fit := _try(task, head, model, folder))]


def why_unfit(config: ModelConfig, model: Signature, limits: Limits) -> str | None:
    try:
        make_codec(config, model, limits)
    except SetupError as error:
        return str(error)
    return None


def _try(task: str, head: str | None, model: Signature, tokenizer: str) -> Fit | None:
    """A codec's complaint begins with the key at fault, so each key that it misses is given a stand-in."""
    sizes = [{}, {"width": 640, "height": 640}, {"width": 640}, {"height": 640}]
    stand_ins: dict[str, Iterator[Any]] = {
        "image": iter([replace(ImageConfig(resize="stretch"), **size) for size in sizes]),
        "tokenizer": iter([Location(tokenizer)]),
        "max_tokens": iter([8]),
        "normalize": iter([True]),
        "pooling": iter(["mean"]),
        "activation": iter(["none"]),
        "blank": iter(["first"]),
        "labels": iter([["?"] * max(output.dims[-1] - 1, 1) for output in model.outputs if output.dims]),
    }
    given: dict[str, Any] = {}
    while True:
        try:
            make_codec(ModelConfig(task=task, head=head, **given), model, Limits())
        except SetupError as error:
            key = str(error).partition(":")[0]
            given[key] = next(stand_ins.get(key, iter(())), None)
            if given[key] is None:
                return None
        else:
            # A tokenizer's folder usually settles the rest.
            settled = ("max_tokens", "normalize", "pooling") if "tokenizer" in given else ()
            return Fit(task, head, [key for key in given if key not in settled])
