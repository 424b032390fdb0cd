"""Gives every dynamic axis of a graph's inputs a range, from what the recipe says of some of them."""

from itertools import combinations

import onnx

from inferstream.engines.graph import Axis, axes_of, inputs_of
from inferstream.engines.interface import Range, Ranges, parse_range
from inferstream.engines.recipe import Profile, Recipe
from inferstream.errors import SetupError


def resolve_profiles(model: onnx.ModelProto, recipe: Recipe) -> list[Ranges]:
    inputs = {value.name: _sample_axes(value, recipe.max_batch) for value in inputs_of(model)}
    return [_resolve(inputs, profile, recipe.max_batch) for profile in recipe.profiles or [Profile()]]


def refuse_overlap(recipe: Recipe, profiles: list[Ranges]) -> None:
    """Triton picks among profiles that fit by a distance which pairs each axis with the one before it.

    Only its term for the batch is right, so that is all that overlapping profiles may differ in.
    """
    batches = [profile.opt_batch or recipe.max_batch for profile in recipe.profiles]
    for (first, one), (second, other) in combinations(enumerate(profiles), 2):
        differ_in_batch = batches[first] != batches[second] and all(one[n].opt == other[n].opt for n in one)
        if all(one[name].overlaps(other[name]) for name in one) and not differ_in_batch:
            raise SetupError(
                f"profiles {first} and {second} overlap, and Triton would not pick the nearer; "
                "give them ranges that do not, as in 1:64 and 65:256"
            )


def fix_axes(model: onnx.ModelProto, profiles: list[Ranges]) -> None:
    """Make static each axis that has one size in all profiles, so that Triton and the codecs can see that size."""
    for value in inputs_of(model):
        shapes = [shape for ranges in profiles for shape in (ranges[value.name].min, ranges[value.name].max)]
        for dim, *sizes in zip(reversed(value.type.tensor_type.shape.dim), *map(reversed, shapes), strict=False):
            if len(set(sizes)) == 1:
                dim.dim_value = sizes[0]


def _sample_axes(value: onnx.ValueInfoProto, max_batch: int) -> list[Axis]:
    axes = axes_of(value)
    if axes is None:
        raise SetupError(f"the input {value.name!r} is not a tensor of known rank; export the model with its shapes")
    if not max_batch:
        return axes
    if not axes or isinstance(axes[0], int):
        raise SetupError(
            f"the input {value.name!r} {axes} has no dynamic first axis to batch on; "
            "leave out --max-batch, or export the model with a dynamic batch axis"
        )
    return axes[1:]


def _resolve(inputs: dict[str, list[Axis]], profile: Profile, max_batch: int) -> Ranges:
    if (profile.opt_batch or 0) > max_batch:
        raise SetupError(f"opt_batch {profile.opt_batch} is above max_batch {max_batch}")
    ranges = {name: parse_range(name, text) for name, text in profile.shapes.items()}
    # ONNX gives axes of equal size the same name, so one input's range settles those of its companions.
    named: dict[Axis, tuple[int, ...]] = {}
    for name, given in ranges.items():
        if name not in inputs:
            raise SetupError(f"the model has no input {name!r}; it has {', '.join(inputs)}")
        if len(given.min) != len(inputs[name]):
            raise _misfit(name, given, inputs[name], max_batch)
        for axis, *sizes in zip(inputs[name], given.min, given.opt, given.max, strict=True):
            if isinstance(axis, int) and set(sizes) != {axis}:
                raise _misfit(name, given, inputs[name], max_batch)
            if axis != "?":
                named[axis] = tuple(sizes)
    for name, axes in inputs.items():
        if name not in ranges:
            if any(isinstance(axis, str) and axis not in named for axis in axes):
                raise _unbounded(name, axes, max_batch)
            known = [(axis,) * 3 if isinstance(axis, int) else named[axis] for axis in axes]
            ranges[name] = Range(*(tuple(sizes[bound] for sizes in known) for bound in range(3)))
    return {name: ranges[name] for name in inputs}


def _misfit(name: str, given: Range, axes: list[Axis], max_batch: int) -> SetupError:
    note = " (the batch axis is left out)" if max_batch else " (without --max-batch, every axis is given)"
    return SetupError(f"the shape {given} does not fit the input {name!r}, whose axes are {axes}{note}")


def _unbounded(name: str, axes: list[Axis], max_batch: int) -> SetupError:
    remedies = []
    rest = axes
    if not max_batch and isinstance(axes[0], str):
        remedies.append("--max-batch N")
        rest = axes[1:]
    if any(isinstance(axis, str) for axis in rest):
        remedies.append(f"--shape {name}=" + "x".join("MIN:MAX" if isinstance(a, str) else str(a) for a in rest))
    return SetupError(f"the input {name!r} {axes} has a dynamic axis without a range; give {' and '.join(remedies)}")
