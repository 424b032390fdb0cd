"""The `[models.NAME]` tables of the configuration."""

from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from inferstream.schemas.signature import Bounds
from inferstream.schemas.units import Duration, Location


class ImageConfig(Struct, frozen=True, kw_only=True):
    """How a picture becomes the model's input."""

    resize: Literal["stretch", "crop", "letterbox"]
    """How the picture is fitted to the model's size."""
    mean: tuple[float, float, float] = (0, 0, 0)
    """Subtracted from RGB values in 0..1."""
    std: tuple[float, float, float] = (1, 1, 1)
    """What they are then divided by."""


class ModelConfig(Struct, frozen=True, kw_only=True):
    """A model that requests may name. Its shapes, datatypes and batch limit are read from Triton."""

    task: str = "tensor"
    """What requests and results look like."""
    triton_model: str | None = None
    """The model's name in Triton, if it is not the name of this table."""
    version: Annotated[int, Meta(ge=0)] | None = None
    """The version for requests that name none. By default, the latest that Triton has loaded."""
    sha256: Annotated[str, Meta(pattern="^[0-9a-f]{64}$")] | None = None
    """The hash of that version's weights, by which requests may name it: `sha256:<hex>`."""
    topic: str | None = None
    """A further request topic, on which `model` may be left out."""
    params: dict[str, Any] = {}
    """Defaults for the `params` of requests."""
    bounds: list[dict[str, Bounds]] = []
    """For each optimization profile of the engine, the smallest and largest shape of each input."""
    concurrency: Annotated[int, Meta(ge=1, le=1024)] | None = None
    """How many batches may be under way at once for each Triton server. By default the task decides."""
    timeout: Duration = Duration(600)
    """How long one call to Triton may take before it is given up and tried again."""
    labels: list[str] | Path | None = None
    """Class names: a list, or a file with one a line."""
    image: ImageConfig | None = None
    tokenizer: Location | None = None
    """A `tokenizer.json`, a folder that holds one, or the name of a model on the Hugging Face hub."""

    def __post_init__(self) -> None:
        if self.sha256 and self.version is None:
            raise ValueError("`sha256` is the hash of one version; set `version` too")
