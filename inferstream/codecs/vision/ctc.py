"""Reads one line of text with a model trained by connectionist temporal classification."""

from typing import Any

import numpy as np

from inferstream.codecs.base import Tensors
from inferstream.codecs.shared.binding import Role
from inferstream.codecs.shared.labels import Labels
from inferstream.codecs.shared.scores import finite, probabilities
from inferstream.codecs.vision.head import Head
from inferstream.config.models import ModelConfig
from inferstream.errors import SetupError
from inferstream.schemas.inputs import LineParams
from inferstream.schemas.limits import Limits
from inferstream.schemas.outputs import BoundingBox, TextLine, TextLines
from inferstream.schemas.signature import Signature


class LineReader(Head):
    """The picture is the line, so it is also the box. The score is the mean probability of the characters."""

    Params = LineParams
    roles = {"scores": Role("float", ("steps", "classes"))}

    def __init__(self, config: ModelConfig, model: Signature, limits: Limits) -> None:
        super().__init__(config, model, limits)
        characters = self.labels.names + [" "] * config.append_space
        self._characters = ["", *characters] if config.blank == "first" else [*characters, ""]
        self._blank = 0 if config.blank == "first" else len(characters)
        if (classes := self.outputs["scores"].dims[1]) not in (-1, len(self._characters)):
            raise SetupError(f"labels: {self._mismatch(classes)}")

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        super().check(config)
        if not Labels(config, keep_spaces=True).names:
            raise SetupError("labels: a CTC model needs its characters, one a line, without the blank")
        if not config.blank:
            raise SetupError('blank: say whether the CTC blank is the "first" class, as in PaddleOCR, or the "last"')

    def decode(self, outputs: Tensors, context: Any) -> TextLines:
        placement, params = context
        scores = self.read(outputs, "scores")
        if scores.shape[1] != len(self._characters):
            raise ValueError(self._mismatch(scores.shape[1]))
        best = scores.argmax(1)
        finite(scores[np.arange(len(best)), best])
        steps = np.flatnonzero((best != self._blank) & (np.diff(best, prepend=-1) != 0))
        if not len(steps):
            return TextLines([], placement.image)
        score = float(
            probabilities(scores[steps], self.config.activation, self.outputs["scores"].datatype).max(1).mean()
        )
        text = "".join(map(self._characters.__getitem__, best[steps].tolist()))
        line = TextLine(text, score, BoundingBox(0.0, 0.0, *map(float, placement.original)))
        return TextLines([line] if score >= params.min_score else [], placement.image)

    def _mismatch(self, classes: int) -> str:
        hint = "; if its last is the space, set `append_space`" if classes == len(self._characters) + 1 else ""
        return f"the characters and the blank make {len(self._characters)} classes, but the model has {classes}{hint}"
