"""The `classification` task, for images and texts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from inferstream.codecs.base import Call, Decoded, Misfit, Tensors
from inferstream.codecs.shared.binding import Role
from inferstream.codecs.shared.feed import FedCodec
from inferstream.codecs.shared.labels import Labels
from inferstream.codecs.shared.scores import NOT_FINITE, probabilities
from inferstream.config.models import ModelConfig
from inferstream.schemas.inputs import ClassificationParams
from inferstream.schemas.limits import Limits
from inferstream.schemas.messages import failure_from
from inferstream.schemas.outputs import Category, Classification
from inferstream.schemas.signature import Signature
from inferstream.schemas.tensor import Array

_ALL_CLASSES = 1_000_000  # Triton returns no more than there are.
_ONE_SCORE = 'the softmax of one score is always 1; set "sigmoid" if it is a logit, and otherwise "none"'


class Classifier(FedCodec):
    Params = ClassificationParams
    roles = {"scores": Role("number", names=("logits",))}
    takes_text = True

    def __init__(self, config: ModelConfig, model: Signature, limits: Limits) -> None:
        super().__init__(config, model, limits)
        self._spec = spec = self.outputs["scores"]
        if sum(dim != 1 for dim in spec.dims) > 1:
            raise Misfit("task: classification needs an output [classes]")
        classes = -1 if -1 in spec.dims else spec.fixed_elements
        self._labels = Labels(config)
        self._labels.check_count(classes)
        self._activation = config.activation or ("sigmoid" if self._labels.is_multi_label else None)
        if classes == 1 and self._activation in (None, "softmax"):
            raise Misfit(f"activation: {_ONE_SCORE}")
        if not self._activation and "INT" in spec.datatype:
            raise Misfit('activation: set "sigmoid" or "softmax" if the model gives logits, and otherwise "none"')
        # An ensemble does not show the label files of the models within it.
        may_have_labels = spec.has_labels or model.inputs[0].datatype == "BYTES"
        if may_have_labels and not config.labels and spec.datatype not in ("FP16", "BF16", "BOOL"):
            self.class_counts = {spec.name: _ALL_CLASSES}  # Softmax needs them all.
            self.request_bytes += 200 * spec.fixed_elements
            if not model.max_batch:  # Triton's list then has no batch axis, even if the output has.
                self.model = model

    def decode(self, outputs: Tensors, context: Any) -> Classification:
        scores, labels = outputs[self._spec.name].ravel(), self._labels
        if scores.dtype == object:
            # Triton's classification extension gives score:index[:label], and a label may hold colons.
            entries = [entry.split(b":", 2) for entry in scores.tolist()]
            scores = np.array([float(entry[0]) for entry in entries])
            labels = Labels(ModelConfig(labels=[(entry[-1] or entry[1]).decode(errors="replace") for entry in entries]))
        (ranking,) = self._rank(scores[None], context[1].top_k)
        return self._result(ranking, labels, *context)

    def decode_batch(self, call: Call, outputs: Tensors, sizes: Sequence[int]) -> Decoded:
        scores, count = outputs[self._spec.name], max(sample.context[1].top_k for sample in call.samples)
        if scores.dtype == object or not scores.size or count > 16:  # Rows then have labels or rankings of their own.
            return super().decode_batch(call, outputs, sizes)
        results: list[object] = []
        for sample, ranking in zip(call.samples, self._rank(scores.reshape(len(call.rows), -1), count), strict=True):
            try:
                results.append(self._result(ranking, self._labels, *sample.context))
            except ValueError as error:
                results.append(failure_from(error, "invalid_output"))
        return Decoded(results, sizes)

    def _rank(self, scores: Array, count: int) -> list[tuple[list[int], list[float]] | str]:
        """For each row its best classes, the first of equals first, and their probabilities; or what is wrong."""
        classes = scores.shape[1]
        if not classes or len(self._labels.names) not in (0, classes):
            return [f"the model gave {classes} scores, and there are {len(self._labels.names)} labels"] * len(scores)
        if classes == 1 and self._activation in (None, "softmax"):
            return [f"the model's `activation` does not suit it: {_ONE_SCORE}"] * len(scores)
        chances = probabilities(scores, self._activation, self._spec.datatype)
        # Sigmoid rounds large scores to the same probability, so the order is that of the scores.
        rows, keys = np.arange(len(scores)), scores.astype(np.float32)
        if count > 16:
            best = np.argsort(-keys, kind="stable")[:, :count]
        else:
            best = np.empty((len(scores), min(count, classes)), np.intp)
            keys = np.maximum(keys, np.finfo(np.float32).min)
            for place in best.T:
                place[:] = keys.argmax(1)
                keys[rows, place] = -np.inf
        ranked = zip(best.tolist(), chances[rows[:, None], best].tolist(), strict=True)
        return [row if ok else NOT_FINITE for row, ok in zip(ranked, np.isfinite(chances.sum(1)), strict=True)]

    def _result(
        self, ranking: tuple[list[int], list[float]] | str, labels: Labels, note: Any, params: ClassificationParams
    ) -> Classification:
        if isinstance(ranking, str):
            raise ValueError(ranking)
        top = [
            Category(labels[index], score) for index, score in zip(ranking[0][: params.top_k], ranking[1], strict=False)
        ]
        return Classification(top[0].category, top[0].score, top, getattr(note, "truncated", False))
