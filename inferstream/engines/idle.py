"""Refuses the settings of a recipe that would do nothing. It sees the whole recipe, after flags have amended it."""

from collections.abc import Iterator

from inferstream.engines.recipe import Recipe
from inferstream.errors import SetupError


def refuse_idle(recipe: Recipe, *, on_cpu: bool) -> None:
    for setting, case in _idle(recipe, on_cpu):
        raise SetupError(f"{setting} does nothing {case}; leave it out")


def _idle(recipe: Recipe, on_cpu: bool) -> Iterator[tuple[str, str]]:
    builder, serving = recipe.builder, recipe.triton
    if on_cpu:
        yield from ((f"builder.{name}", "with --cpu") for name in builder.given())
        if serving.cuda_graphs:
            yield "triton.cuda_graphs", "with --cpu"
        if any(profile.opt_batch for profile in recipe.profiles):
            yield "opt_batch", "with --cpu"
    if recipe.max_batch < 2:
        if serving.queue_delay:
            yield "triton.queue_delay", "without a --max-batch above 1"
        if recipe.verify is not None and not (recipe.fp16 or recipe.image_input):
            yield (
                "--verify" if recipe.verify else "--no-verify",
                "without --fp16, --image-input or a --max-batch above 1",
            )
    if not (builder.timing_cache or builder.timing_cache_imports):
        if builder.timing_cache_ignore_mismatch:
            yield "builder.timing_cache_ignore_mismatch", "without a timing cache"
        if "editable_timing_cache" in builder.flags_on:
            yield "the flag editable_timing_cache", "without a timing cache"
    if "gpu_fallback" in builder.flags_on and not builder.uses_dla:
        yield "the flag gpu_fallback", "without DLA"
