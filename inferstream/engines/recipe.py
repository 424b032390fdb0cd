"""What to build from an ONNX file, and how Triton should run it."""

from typing import Annotated

from msgspec import Meta, Struct


class Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A table of the recipe file."""


class Profile(Table):
    shapes: dict[str, str] = {}
    opt_batch: Annotated[int, Meta(ge=1)] | None = None


class ImageInput(Table):
    mean: tuple[float, ...] = (0.0,)


class Serving(Table):
    instances: int = 1
    warmup: bool = True
    cuda_graphs: bool = False
    queue_delay: float = 0


class Recipe(Table):
    max_batch: int = 0
    profiles: list[Profile] = []
    triton: Serving = Serving()
