"""One input from a file, and what is known about how to read it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from inferstream.client import InvalidInput
from inferstream.config.models import ModelConfig

Note = Callable[[str], None]
"""Tells the user of a choice that was made for them."""
Takes = Literal["numbers", "text", "images", "either"]


class Entry(Struct, gc=False):
    """An `input` that is an `InvalidInput` stands for what could not be read."""

    input: Any
    id: str
    size: int = 0
    """About how much of its file it accounts for."""


class Reading(Struct, frozen=True, kw_only=True):
    takes: Takes
    limit: int
    """The most bytes in one input."""
    columns: tuple[str, ...] = ()
    """Each is `COLUMN,...` or `INPUT=COLUMN,...`."""
    id_column: str | None = None
    decimal: str | None = None
    encoding: str | None = None

    def of_text(self, text: str, folder: Path) -> Any:
        """For a model of images, a text says where one is."""
        if self.takes != "images":
            return text
        text = text.strip().strip('"')  # Windows copies a path with quotes.
        if text.startswith(("sha256:", "http://", "https://")):
            return {"ref" if text.startswith("sha256:") else "image_url": text}
        return self.of_file(folder / text.replace("\\", "/"))

    def of_file(self, path: Path) -> Path | InvalidInput:
        try:
            size = path.stat().st_size
        except (OSError, ValueError) as error:
            return InvalidInput(f"cannot read {path}: {getattr(error, 'strerror', error)}")
        if not path.is_file():
            return InvalidInput(f"{path} is not a file")
        return path if size <= self.limit else InvalidInput(f"it has {size} bytes; the limit is {self.limit}")


def takes_of(model: ModelConfig) -> Takes:
    if model.codec:
        return "images" if model.image else "text" if model.tokenizer else "numbers"
    if model.task in ("classification", "embedding"):
        return "text" if model.tokenizer else "images" if model.image else "either"
    return "numbers" if model.task == "tensor" else "text" if model.task.startswith("text_") else "images"
