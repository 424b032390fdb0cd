"""Finds which of a model's tensors plays each role of a task."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from inferstream.codecs.base import Misfit
from inferstream.config.models import ModelConfig
from inferstream.errors import SetupError
from inferstream.schemas.names import unknown
from inferstream.schemas.signature import TensorSpec

_DATATYPES = {
    "float": ("FP", "BF"),
    "integer": ("INT", "UINT"),
    "number": ("FP", "BF", "INT", "UINT", "BOOL"),
    "BYTES": ("BYTES",),
    "any": ("",),
}


class Role(Struct, frozen=True):
    """What a task needs of one tensor."""

    kind: Literal["float", "integer", "number", "BYTES", "any"]
    axes: tuple[int | str, ...] | None = None
    """Without the batch axis; a word stands for any size."""
    names: tuple[str, ...] = ()
    """What such a tensor is usually called, in order of preference."""
    optional: bool = False
    has_position: bool = True
    """Whether it counts when tensors are bound by position."""

    def fits(self, spec: TensorSpec) -> bool:
        if not spec.datatype.startswith(_DATATYPES[self.kind]):
            return False
        if self.axes is None:
            return True
        sizes = zip(self.axes, spec.dims, strict=False)
        return len(self.axes) == len(spec.dims) and all(isinstance(axis, str) or n in (axis, -1) for axis, n in sizes)

    def __str__(self) -> str:
        return self.kind + (f" [{', '.join(map(str, self.axes))}]" if self.axes is not None else "")


def check_roles(config: ModelConfig, roles: Collection[str]) -> None:
    if strangers := [role for role in config.tensors if role not in roles]:
        raise SetupError(f"tensors: {unknown('role', strangers[0], roles)}")


def bind(
    config: ModelConfig, specs: Sequence[TensorSpec], roles: Mapping[str, Role], *, by_position: bool = False
) -> dict[str, TensorSpec]:
    """A role gets the tensor that is configured, else the one of a usual name, else the only one that fits.

    With `by_position`, it gets the first that fits instead of the only one.
    """
    free = {spec.name: spec for spec in specs}
    bound = {}
    for role in roles:
        if name := config.tensors.get(role):
            if name not in free:
                raise Misfit(f"tensors.{role}: {unknown('tensor', name, free)}")
            bound[role] = free.pop(name)
            if not roles[role].fits(bound[role]):
                raise Misfit(f"tensors.{role}: expected {roles[role]}, not {bound[role]}")
    for role, wanted in roles.items():
        if role not in bound and (usual := [name for name in wanted.names if name in free and wanted.fits(free[name])]):
            bound[role] = free.pop(usual[0])
    for role, wanted in roles.items():
        if role in bound or (wanted.optional and not (by_position and wanted.has_position)):
            continue
        fitting = [spec.name for spec in free.values() if wanted.fits(spec)]
        if len(fitting) > 1 and not by_position:
            raise Misfit(f"tensors: {' and '.join(fitting)} could each be the {role}; set `tensors.{role}` to one")
        if fitting:
            bound[role] = free.pop(fitting[0])
        elif not wanted.optional:
            needs = ", ".join(f"{name} {needed}" for name, needed in roles.items() if not needed.optional)
            raise Misfit(f"task: no tensor fits the role {role!r}; {config.head or config.task} needs ({needs})")
    return {role: bound[role] for role in roles if role in bound}


def bind_inputs(
    config: ModelConfig, specs: Sequence[TensorSpec], roles: Mapping[str, Role], *, by_position: bool = False
) -> dict[str, TensorSpec]:
    """Like `bind`, but no input that the model requires may be left over."""
    bound = bind(config, specs, roles, by_position=by_position)
    if unfilled := [spec for spec in specs if not spec.optional and spec not in bound.values()]:
        raise Misfit(f"tensors: nothing fills the input {unfilled[0].name!r}; the roles are {', '.join(roles)}")
    return bound
