"""What to build from an ONNX file, and how Triton should run it. The text of each key is its entry in the manual."""

import math
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from inferstream.config.loading import parse, read_toml
from inferstream.engines.builder_options import BuilderOptions
from inferstream.errors import SetupError
from inferstream.schemas.units import Duration, Size


class Profile(Struct, frozen=True, kw_only=True):
    """A range of input shapes that the engine is tuned for. Two may overlap only to differ in `opt_batch`."""

    shapes: dict[str, str] = {}
    """By input, without the batch axis: `{ images = "3x640x640" }`. An axis may be `MIN:MAX` or `MIN:OPT:MAX`."""
    opt_batch: Annotated[int, Meta(ge=1)] | None = None
    """The batch size to tune for. By default, `max_batch`."""


class ImageInput(Struct, frozen=True, kw_only=True):
    """The model takes UINT8 RGB pixels, as height x width x channels, and computes `(pixel * scale - mean) / std`."""

    name: str | None = None
    """The input, where several could be an image."""
    scale: float = 1 / 255
    """What values in 0..255 are first multiplied by."""
    mean: list[float] = msgspec.field(default_factory=lambda: [0.0])
    """One value, or one for each channel in RGB order."""
    std: list[float] = msgspec.field(default_factory=lambda: [1.0])
    """Likewise."""
    bgr: bool = False
    """Whether the original model takes its channels in BGR order."""

    def __post_init__(self) -> None:
        if not all(map(math.isfinite, [self.scale, *self.mean, *self.std])) or 0 in [self.scale, *self.std]:
            raise ValueError("`scale`, `mean` and `std` must be finite, and `scale` and `std` not 0")
        if self.scale < 1 and min(self.mean, default=0) > 255 * self.scale > 0:
            raise ValueError("`mean` is for values in 0..1; divide it and `std` by 255, or set `scale = 1`")


class Serving(Struct, frozen=True, kw_only=True):
    """How Triton runs the model. A change here rewrites `config.pbtxt` and builds nothing."""

    instances: Annotated[int, Meta(ge=1, le=1024)] = 1
    """Copies of the model that run at once on each GPU."""
    queue_delay: Duration = Duration(0)
    """How long Triton may wait to fill a batch. At 0 it joins only the calls that are waiting already."""
    warmup: bool = True
    """Run each profile once, on zeros, before a version takes traffic."""
    cuda_graphs: bool = False
    """Capture CUDA graphs, which shorten a launch, for 1 to 16 rows and `max_batch` at each profile's `OPT` shape."""


class Recipe(Struct, frozen=True, kw_only=True):
    """What to build from an ONNX file."""

    max_batch: Annotated[int, Meta(ge=0, le=2**31 - 1)] = 0
    """The most rows in one call; the first axis of every tensor is the batch. 0 means no batching."""
    fp16: bool = False
    """Convert the graph to half precision. Inputs and outputs keep their types."""
    verify: bool | None = None
    """Whether to check under onnxruntime that rows stay apart, and that a rewrite keeps the answers. On by default."""
    profiles: list[Profile] = []
    image_input: ImageInput | None = None
    triton: Serving = Serving()
    builder: BuilderOptions = BuilderOptions()

    @property
    def verifies(self) -> bool:
        return self.verify is not False

    def tables(self) -> dict[str, Any]:
        """The recipe as its file would hold it."""
        tables: dict[str, Any] = _plain(self)
        return tables


def load_recipe(path: Path) -> Recipe:
    """Read a TOML recipe, whose paths are relative to it."""
    tables = read_toml(path)
    try:
        recipe = parse(tables, Recipe, path.absolute().parent)
    except SetupError as error:
        raise SetupError(f"{path}: {str(error).removeprefix('configuration: ')}") from error
    if isinstance(recipe.builder.profile_stream, int):
        raise SetupError(f'{path}: builder.profile_stream: expected "default", "legacy" or "per_thread"')
    return recipe


def amend(recipe: Recipe, changes: dict[str, Any]) -> Recipe:
    """Set values by dotted key, such as `builder.flags.refit`, and check the whole recipe."""
    tables = recipe.tables()
    for key, value in changes.items():
        *parents, last = key.split(".", 2)
        table = tables
        for parent in parents:
            table = table.setdefault(parent, {})
        table[last] = table.get(last, {}) | value if isinstance(value, dict) else value
    return parse(tables, Recipe, Path.cwd())


def _plain(value: Any) -> Any:
    if isinstance(value, Struct):
        fields = {name: getattr(value, name) for name in value.__struct_fields__}
        return {name: _plain(item) for name, item in fields.items() if item != getattr(type(value)(), name)}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return str(value) if isinstance(value, Size | Duration | Path) else value
