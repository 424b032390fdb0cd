"""Checks that a graph gives a row of a batch the answer that the row gets alone.

Rounding differs between one row and several, and may then break a tie the other way. So there are two checks:

- A row keeps its place while its neighbour changes. The arithmetic stays the same, so its answer must too.
- Rows run alone and in the largest batch. A tie falls by chance, so only a place that differs for every input counts.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from inferstream.engines.graph import Source, has_half_weights, unbatchable, with_bodies
from inferstream.engines.interface import Ranges
from inferstream.engines.thresholds import with_low_thresholds
from inferstream.engines.trials import Arrays, Trial, Unchecked, distance, noise
from inferstream.errors import SetupError
from inferstream.schemas.tensor import Array
from inferstream.schemas.units import MiB

Shapes = dict[str, tuple[int, ...]]

# Of the four rows that are drawn. They differ, or a statistic of the batch would be that of each row.
_SCALES = (0.25, 0.5, 1, 2)
_EXTREMES = (10_000, -10_000)
"""For the neighbour's floats, since rows may mix only beyond a threshold."""
_ATTEMPTS = 12
_MOST_ROWS, _MOST_BYTES = 4096, 512 * MiB
# The change allowed in an answer, as a share of its length.
_EXACT, _ROUNDED, _COARSE = 1e-5, 1e-3, 5e-2
_REMEDY = "so requests cannot share a call; export the model for batches, or leave out --max-batch"


def check_rows(source: Source, max_batch: int, ranges: Ranges) -> None:
    _Check(Trial(source, source.model)).run(max_batch, ranges)
    if low := with_low_thresholds(source.model):
        # A constant that has other uses too may leave this copy unable to run, which is no fault of the model's.
        with suppress(Unchecked):
            _Check(Trial(source, low)).run(max_batch, ranges)


class _Check:
    def __init__(self, trial: Trial) -> None:
        self.trial, self.random = trial, np.random.default_rng(0)
        self.operators = {node.op_type for node in with_bodies(trial.model.graph.node)}

    def run(self, max_batch: int, ranges: Ranges) -> None:
        usual = {name: sizes.opt for name, sizes in ranges.items()}
        smallest = {name: sizes.min for name, sizes in ranges.items()}
        self._neighbours(usual)
        self._places(max_batch, [smallest, usual])

    def _neighbours(self, shapes: Shapes) -> None:
        rows, _ = self._draw([shapes])
        first, again = self._run(rows, [0, 1]), self._run(rows, [0, 1])
        if name := _differing(first[0], again[0], _EXACT):
            raise Unchecked(f"the output {name!r} changes from run to run")
        changed = [(0, self._run(rows, [0, 2])), (1, self._run(rows, [3, 1]))]
        for factor in _EXTREMES:
            extreme = {n: np.stack([v[0], v[1] * factor]) if v.dtype.kind == "f" else v for n, v in rows.items()}
            with suppress(SetupError):  # A graph need not take such values.
                changed.append((0, self._run(extreme, [0, 1])))
        for place, answers in changed:
            if name := _differing(first[place], answers[place], _EXACT):
                is_dynamic = any(operator.startswith("DynamicQuantize") for operator in self.operators)
                cause = ", which share the scale of its dynamic quantisation" if is_dynamic else ""
                raise SetupError(f"a row's output {name!r} depends on the other rows of its batch{cause}, {_REMEDY}")

    def _places(self, max_batch: int, choices: list[Shapes]) -> None:
        is_ranked = bool(self.operators & {"TopK", "NonMaxSuppression"})
        is_coarse = is_ranked or "QuantizeLinear" in self.operators or has_half_weights(self.trial.model)
        tolerance = _COARSE if is_coarse else _ROUNDED
        suspects = dict.fromkeys(range(min(max_batch, _MOST_ROWS)), "")
        for _ in range(_ATTEMPTS):
            rows, alone = self._draw(choices)
            row_bytes = sum(values[:1].nbytes for values in rows.values())
            count = min(max_batch, _MOST_ROWS, max(_MOST_BYTES // row_bytes, 2))
            together = self._run(rows, [place % len(alone) for place in range(count)])
            suspects = {
                place: name
                for place, answer in enumerate(together)
                if place in suspects
                and (name := _differing(alone[place % len(alone)], answer, tolerance, in_any_order=is_ranked))
            }
            if not suspects:
                return
        place, name = min(suspects.items())
        raise SetupError(f"row {place + 1} of {count} gets another output {name!r} than it does alone, {_REMEDY}")

    def _draw(self, choices: list[Shapes]) -> tuple[Arrays, list[Arrays]]:
        """The first rows that the graph takes, and the answer to each alone."""
        failures = []
        for rows in self._candidates(choices):
            try:
                return rows, [self._run(rows, [index])[0] for index in range(len(_SCALES))]
            except Unchecked as error:
                failures.append(error)
        raise failures[-1]

    def _candidates(self, choices: list[Shapes]) -> Iterator[Arrays]:
        """For each choice of shapes, rows that differ in every input, and then rows that differ only in floats."""
        for shapes in choices:
            rows = noise(self.trial.model, {name: (len(_SCALES), *s) for name, s in shapes.items()}, self.random)
            yield {name: self._vary(values) for name, values in rows.items()}
            yield rows

    def _vary(self, values: Array) -> Array:
        scales = np.reshape(_SCALES, (-1, *[1] * (values.ndim - 1)))
        if values.dtype.kind == "f":
            varied: Array = values * scales
        elif values.dtype == np.uint8:  # pixels
            varied = self.random.random(values.shape) * scales / scales.max() * 255
        else:  # Each element is 0 in two rows and 1 in the others.
            varied = self.random.permuted(np.broadcast_to(scales < 1, values.shape).astype(int), axis=0)
        return (varied.astype(str) if values.dtype == object else varied).astype(values.dtype)

    def _run(self, rows: Arrays, chosen: list[int]) -> list[Arrays]:
        try:
            outputs = self.trial.run({name: values[chosen] for name, values in rows.items()})
        except Unchecked as error:
            if len(chosen) == 1:
                raise
            raise SetupError(f"the graph fails on a batch of {len(chosen)}, {_REMEDY}: {error.reason}") from error
        for name, output in outputs.items():
            if output.shape[:1] != (len(chosen),):
                raise unbatchable(name)
        return [{name: output[place, ...] for name, output in outputs.items()} for place in range(len(chosen))]


def _differing(one: Arrays, other: Arrays, tolerance: float, *, in_any_order: bool = False) -> str | None:
    """The first output in which two answers differ."""
    for name in one:
        pair = [np.sort(answer[name], axis=None) if in_any_order else answer[name] for answer in (one, other)]
        if distance(*pair) > tolerance:
            return name
    return None
