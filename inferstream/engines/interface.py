"""What callers see of a model: its tensors, and the shapes that it accepts."""

import re

from msgspec import Struct

from inferstream.errors import SetupError

DYNAMIC = -1


class Port(Struct, frozen=True):
    """An input or an output. Its shape includes the batch axis."""

    name: str
    datatype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name} {self.datatype}{list(self.shape)}"


class Range(Struct, frozen=True):
    """The shapes that one profile allows for one input, without the batch axis. The engine is tuned for `opt`."""

    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]

    def covers(self, other: "Range") -> bool:
        return all(a <= b for a, b in zip(self.min + other.max, other.min + self.max, strict=True))

    def overlaps(self, other: "Range") -> bool:
        return all(a <= b for a, b in zip(self.min + other.min, other.max + self.max, strict=True))

    def __str__(self) -> str:
        axes = zip(self.min, self.max, strict=True)
        return "x".join(str(low) if low == high else f"{low}:{high}" for low, high in axes)


Ranges = dict[str, Range]
"""One optimization profile: a range for every input."""


class Interface(Struct, frozen=True):
    backend: str
    max_batch: int
    inputs: list[Port]
    outputs: list[Port]
    profiles: list[Ranges]
    dla_core: int | None = None

    def __post_init__(self) -> None:
        for port in self.inputs + self.outputs:
            if not port.shape:
                raise SetupError(f"{port.name!r} is a scalar, which Triton cannot serve; export it with one axis")

    def bounds(self) -> list[dict[str, dict[str, list[int]]]]:
        """What the worker needs to refuse a shape that Triton's dims allow and no profile does."""
        varying = [port.name for port in self.inputs if DYNAMIC in port.shape[bool(self.max_batch) :]]
        return [
            {name: {"min": list(ranges[name].min), "max": list(ranges[name].max)} for name in varying}
            for ranges in self.profiles
            if varying
        ]

    def shortfall(self, earlier: "Interface") -> str | None:
        """Why this model cannot run under the Triton configuration of an earlier one, if it cannot."""
        if self.backend != earlier.backend:
            return f"the backend would change from {earlier.backend} to {self.backend}"
        if self.dla_core != earlier.dla_core:
            return f"the DLA core would change from {earlier.dla_core} to {self.dla_core}"
        for old, new in (earlier.inputs, self.inputs), (earlier.outputs, self.outputs):
            if set(old) != set(new):
                return f"{', '.join(map(str, old))} would become {', '.join(map(str, new))}"
        if self.max_batch < earlier.max_batch or bool(self.max_batch) != bool(earlier.max_batch):
            return f"the batch limit would go from {earlier.max_batch} to {self.max_batch}"
        if len(self.profiles) < len(earlier.profiles):
            return f"{len(earlier.profiles)} profiles would become {len(self.profiles)}"
        for before, after in zip(earlier.profiles, self.profiles, strict=False):
            for name in before:
                if not after[name].covers(before[name]):
                    return f"the range of {name} would go from {before[name]} to {after[name]}"
        return None


def parse_range(name: str, text: str) -> Range:
    """Read `3x640x640`, in which any axis may be `MIN:MAX` or `MIN:OPT:MAX`."""
    axes = []
    for axis in re.split("[x,\N{MULTIPLICATION SIGN}]", "".join(text.lower().split())):
        if not re.fullmatch(r"[1-9][0-9]{0,8}(:[1-9][0-9]{0,8}){0,2}", axis):
            raise SetupError(
                f"cannot read the shape {text!r} of {name!r}; write sizes of at least 1 as in 3x640x640, "
                "any of them as MIN:MAX or MIN:OPT:MAX"
            )
        sizes = [int(size) for size in axis.split(":")]
        if sizes != sorted(sizes):
            raise SetupError(f"the range {axis} of {name!r} must rise: write MIN:MAX or MIN:OPT:MAX")
        axes.append((sizes[0], sizes[len(sizes) // 2], sizes[-1]))
    return Range(*zip(*axes, strict=True))
