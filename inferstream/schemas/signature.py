"""What a model takes and returns."""

from collections.abc import Mapping, Sequence
from math import prod

from msgspec import Struct
from msgspec.structs import replace

from inferstream.errors import SetupError
from inferstream.schemas.names import unknown

Shape = tuple[int, ...]


class Bounds(Struct, frozen=True):
    """The shapes that an engine accepts for one input, without the batch axis."""

    min: Shape
    max: Shape

    def __post_init__(self) -> None:
        if len(self.min) != len(self.max):
            raise ValueError("`min` and `max` must have the same number of axes")

    def allow(self, shape: Shape) -> bool:
        sides = zip(self.min, shape, self.max, strict=False)
        return len(shape) == len(self.min) and all(low <= size <= high for low, size, high in sides)


class TensorSpec(Struct, frozen=True):
    """One input or output. `dims` leave out the batch axis, and -1 stands for any size."""

    name: str
    datatype: str
    dims: Shape
    optional: bool = False
    has_labels: bool = False

    @property
    def is_fixed(self) -> bool:
        return self.datatype != "BYTES" and -1 not in self.dims

    @property
    def fixed_elements(self) -> int:
        """The number of elements in one row, counting a variable axis as 1."""
        return abs(prod(self.dims))

    def fits(self, shape: Shape) -> bool:
        return len(shape) == len(self.dims) and all(dim in (-1, n) for dim, n in zip(self.dims, shape, strict=True))

    def __str__(self) -> str:
        return f"{self.name} {self.datatype} {list(self.dims)}"


class Signature(Struct, frozen=True):
    """A model's tensors, in Triton's order. With a `max_batch` of 0 they have no batch axis."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    max_batch: int = 0
    decoupled: bool = False
    profiles: tuple[dict[str, Bounds], ...] = ()
    cumulative: bool = False
    """Whether Triton's configuration says that each response repeats the text so far."""

    def with_batch_axis(self) -> "Signature":
        """Treats an unbatched model whose tensors all begin with an axis of 1, as many exports do, as batching 1."""
        if self.max_batch or not all(spec.dims[:1] in ((1,), (-1,)) for spec in self.inputs + self.outputs):
            return self
        return replace(
            self,
            inputs=tuple(replace(spec, dims=spec.dims[1:]) for spec in self.inputs),
            outputs=tuple(replace(spec, dims=spec.dims[1:]) for spec in self.outputs),
            max_batch=1,
            profiles=tuple(
                {name: Bounds(bounds.min[1:], bounds.max[1:]) for name, bounds in profile.items()}
                for profile in self.profiles
            ),
        )

    def within(self, profiles: Sequence[dict[str, Bounds]]) -> "Signature":
        """With these profiles in place of its own, if any. Raises `SetupError` for bounds that could never apply."""
        inputs = {spec.name: spec for spec in self.inputs}
        for name, bounds in (entry for profile in profiles for entry in profile.items()):
            if name not in inputs:
                raise SetupError(f"bounds: {unknown('input', name, inputs)}")
            if len(bounds.min) != len(inputs[name].dims):
                raise SetupError(f"bounds: {name} needs a size for each axis of {list(inputs[name].dims)}")
        return replace(self, profiles=tuple(profiles) or self.profiles)

    def out_of_bounds(self, shapes: Mapping[str, Shape]) -> str | None:
        """Says why no optimization profile takes a call with these shapes, if none does."""
        axis = 1 if self.max_batch else 0
        complaints = []
        for profile in self.profiles:
            misses = [name for name in profile if name in shapes and not profile[name].allow(shapes[name][axis:])]
            if not misses:
                return None
            name, bounds = misses[0], profile[misses[0]]
            complaints.append(
                f"input {name!r} has shape {list(shapes[name][axis:])}, "
                f"outside the engine's range of {list(bounds.min)} to {list(bounds.max)}"
            )
        return "; ".join(complaints) or None

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.inputs))}) -> ({', '.join(map(str, self.outputs))})"
