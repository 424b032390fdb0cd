"""Changes to an ONNX graph, and the check that they keep its answers."""

import numpy as np

from inferstream.engines.graph import Source, copy_of, has_half_weights
from inferstream.engines.interface import Ranges
from inferstream.engines.recipe import Recipe
from inferstream.engines.rewrites.half import to_half
from inferstream.engines.rewrites.pixels import Pixels
from inferstream.engines.trials import Arrays, Trial, distance, noise
from inferstream.errors import SetupError

# The error allowed in an output, as a share of its length. Rounding stays far below; a wrong step does not.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2


class Rewrite:
    """The source's model with the recipe's rewrites, and the profiles of its new inputs."""

    def __init__(self, source: Source, recipe: Recipe, profiles: list[Ranges]) -> None:
        self._source, self._recipe = source, recipe
        pixels = Pixels.find(source.model, recipe.image_input) if recipe.image_input else None
        random = np.random.default_rng(0)
        shapes = {name: (1,) * bool(recipe.max_batch) + sizes.opt for name, sizes in profiles[0].items()}
        self._inputs = noise(source.model, shapes, random)
        self._new_inputs: Arrays = {}
        if pixels:
            picture = random.integers(0, 256, pixels.channels_last(shapes[pixels.name]), np.uint8)
            self._new_inputs[pixels.name] = picture
            self._inputs[pixels.name] = pixels.prepare(picture).astype(self._inputs[pixels.name].dtype)

        self.model = to_half(source, self._inputs, must_run=recipe.verifies) if recipe.fp16 else copy_of(source.model)
        self.profiles = profiles
        if pixels:
            pixels.fold_into(self.model)
            self.profiles = [ranges | {pixels.name: pixels.reorder(ranges[pixels.name])} for ranges in profiles]

    def check(self) -> None:
        source, fp16 = self._source, self._recipe.fp16
        expected = Trial(source, source.model).run(self._inputs)
        found = Trial(source, self.model, "the rewritten graph").run(self._inputs | self._new_inputs)
        tolerance = _HALF_TOLERANCE if fp16 or has_half_weights(self.model) else _TOLERANCE
        for name, before in expected.items():
            # An index flips wherever two scores nearly tie.
            error = distance(before, found[name]) if before.dtype.kind == "f" else 0
            if error > tolerance:
                change = f"by {error:.1%}" if np.isfinite(error) else "beyond measure"
                raise SetupError(
                    f"on random input, {'--fp16' if fp16 else '--image-input'} changes the output {name!r} {change}; "
                    "build without it, or pass --no-verify and compare the answers on real data"
                )
