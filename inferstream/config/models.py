"""The `[models.NAME]` tables of the configuration."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from inferstream.schemas.signature import Bounds
from inferstream.schemas.units import Duration, Location, Size

Pixels = Annotated[int, Meta(ge=1, le=16384)]
Level = Annotated[int, Meta(ge=0, le=255)]

_UNUSED = {
    "stretch": ["shortest_edge", "longest_edge", "align", "fill"],
    "crop": ["longest_edge"],
    "letterbox": ["shortest_edge", "longest_edge"],
    "fit": [],
}
"""The keys that each `resize` does not read."""


class ImageConfig(Struct, frozen=True, kw_only=True):
    """How a picture becomes the model's input."""

    resize: Literal["stretch", "crop", "letterbox", "fit"] | None = None
    """How the picture is fitted to the model's size. `fit` keeps its proportions, for a model of variable size."""
    mean: tuple[float, float, float] = (0, 0, 0)
    """Subtracted from the scaled red, green and blue values."""
    std: tuple[float, float, float] = (1, 1, 1)
    """What they are then divided by."""
    scale: Annotated[float, Meta(gt=0)] = 1 / 255
    """What values in 0..255 are first multiplied by."""
    channels: Literal["rgb", "bgr"] = "rgb"
    """The order in which the model takes the colours."""
    filter: Literal["bilinear", "bicubic", "lanczos"] = "bilinear"
    """The resampling filter, anti-aliased as in Pillow and torchvision."""
    fast: bool = False
    """Decode JPEG files at a fraction of their size. It is quicker, and changes some answers."""
    exact: bool = False
    """Resize JPEG files with Pillow itself, which is slower and changes about one value in a thousand by one level."""
    width: Pixels | None = None
    """The width to use where the model's is variable."""
    height: Pixels | None = None
    """The height to use where the model's is variable."""
    shortest_edge: Pixels | None = None
    """For `crop` and `fit`, the length that the shorter side is resized to."""
    longest_edge: Pixels = 4096
    """For `fit`, the most that a variable side may measure."""
    align: Literal["center", "start"] = "center"
    """Where a picture lies within its padding: in the middle, or at the top left."""
    fill: Level = 114
    """The grey of the padding."""
    background: tuple[Level, Level, Level] = (255, 255, 255)
    """The colour that shows through a transparent picture."""
    file: Literal["png", "jpeg"] = "png"
    """For a model that takes image files, the format for those that are not upright RGB JPEG already."""

    def __post_init__(self) -> None:
        if 0 in self.std:
            raise ValueError("`std` cannot be 0")
        if self.scale < 1 and min(self.mean) > 255 * self.scale:
            raise ValueError("`mean` is for values in 0..1; divide it and `std` by 255, or set `scale = 1`")
        if self.fast and self.exact:
            raise ValueError("set `fast` or `exact`, not both")
        resize = self.resize or "stretch"
        if given := self.given(_UNUSED[resize]):
            raise ValueError(f"`{given[0]}` does nothing with `{resize}`; remove it, or set another `resize`")

    def given(self, keys: list[str]) -> list[str]:
        """Those of `keys` that differ from their defaults."""
        defaults = dict(zip(self.__struct_fields__, self.__struct_defaults__, strict=True))
        return [key for key in keys if getattr(self, key) != defaults[key]]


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
    """How many batches may be under way at once for each version and Triton server. By default the task decides."""
    timeout: Duration = Duration(600)
    """How long one call to Triton may take before it is given up and tried again."""
    cache: Size | None = None
    """Memory for remembering results, such as "64MiB", on top of `limits.memory`. Off by default."""
    codec: Location | None = None
    """A codec of your own in place of `task`: `module:Class`, `./file.py:Class` or the name of an entry point."""
    options: dict[str, Any] = {}
    """Settings for that codec."""
    head: str | None = None
    """The layout of a bare engine's outputs. A model that takes image files needs none."""
    tensors: dict[str, str] = {}
    """The model's tensor for each role of the task, where name and position do not tell."""
    labels: list[str] | Location | None = None
    """Class names: a list, a file with one a line, a JSON or YAML file, or a Hugging Face model's folder or name."""
    activation: Literal["softmax", "sigmoid", "none"] | None = None
    """What makes probabilities of the model's scores. By default softmax, unless they add up to 1 already."""
    image: ImageConfig | Location | None = None
    """A table, or a `preprocessor_config.json`, its folder, or the name of a model on the Hugging Face hub."""
    keypoint_values: Literal[2, 3] = 3
    """Whether a YOLO pose model gives x and y for each point, or its visibility too."""
    blank: Literal["first", "last"] | None = None
    """Which class of a CTC model is the blank. It is not among the `labels`."""
    append_space: bool = False
    """Whether a CTC model has a class for the space after those in `labels`, as PaddleOCR's do."""
    tokenizer: Location | None = None
    """A `tokenizer.json`, a folder that holds one, or the name of a model on the Hugging Face hub."""
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    """The length, special tokens included, at which a text is cut. By default from the files beside the tokenizer."""
    pooling: Literal["mean", "cls", "max", "last"] | None = None
    """How one vector is made from those of the tokens. By default from the sentence-transformers files."""
    normalize: bool | None = None
    """Whether an embedding is scaled to length 1. By default from the sentence-transformers files."""
    cumulative: bool = False
    """Whether each response of a streaming language model repeats the text so far."""

    def __post_init__(self) -> None:
        if self.sha256 and self.version is None:
            raise ValueError("`sha256` is the hash of one version; set `version` too")
