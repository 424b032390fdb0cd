"""The `embedding` task, for texts and images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from inferstream.codecs.base import Call, Decoded, Misfit, Tensors
from inferstream.codecs.shared.binding import Role
from inferstream.codecs.shared.feed import FedCodec
from inferstream.codecs.shared.scores import NOT_FINITE, finite
from inferstream.config.models import ModelConfig
from inferstream.schemas.limits import Limits
from inferstream.schemas.messages import Failure
from inferstream.schemas.outputs import Embedding
from inferstream.schemas.signature import Signature
from inferstream.schemas.tensor import Array

_NOT_FINITE = Failure("invalid_output", NOT_FINITE)
_POOLED = ("sentence_embedding", "text_embeds", "image_embeds")
_PER_TOKEN = ("last_hidden_state", "token_embeddings")


class Embedder(FedCodec):
    roles = {"embedding": Role("float", names=(*_POOLED, "pooler_output", "last_hidden_state"))}
    takes_text = True

    def __init__(self, config: ModelConfig, model: Signature, limits: Limits) -> None:
        if config.tokenizer or config.pooling:  # BERT's `pooler_output` is not what sentence models pool.
            names = _PER_TOKEN + _POOLED if config.pooling else _POOLED + _PER_TOKEN
            self.roles = {"embedding": Role("float", names=names)}
        super().__init__(config, model, limits)
        settings = getattr(self.feed, "settings", config)
        self._name, dims = self.outputs["embedding"].name, self.outputs["embedding"].dims
        self._normalize, self._pooling = settings.normalize, None
        self._size, self._unpooled = getattr(settings, "truncate_dim", None), getattr(settings, "unpooled", 0)
        if sum(dim != 1 for dim in dims) <= 1:
            if config.pooling:
                raise Misfit(f"pooling: the output {self._name!r} is one vector already; remove it")
            if self._unpooled:
                raise Misfit("tokenizer: its pooling must leave out the prompt; export a vector for each token")
            return
        if len(dims) != 2:
            raise Misfit("task: embedding needs an output [size] or [tokens, size]")
        self._pooling = settings.pooling
        if not self._pooling:
            raise Misfit('pooling: the model gives a vector for each token; set "mean", "cls", "max" or "last"')
        if steps := set(getattr(settings, "modules", ())) - {"Transformer", "Pooling", "Normalize"}:
            raise Misfit(f"tokenizer: its modules.json has a {min(steps)} step; export the model with all its steps")

    def decode(self, outputs: Tensors, context: Any) -> Embedding:
        vector = finite(self._vectors(outputs[self._name][None], [context[0]])[0])
        return Embedding(vector, getattr(context[0], "truncated", False))  # type: ignore[arg-type]

    def decode_batch(self, call: Call, outputs: Tensors, sizes: Sequence[int]) -> Decoded:
        output, notes = outputs[self._name], [sample.context[0] for sample in call.samples]
        try:
            vectors = self._vectors(output if self.model.max_batch else output[None], notes)
        except (ValueError, IndexError):  # It may be the fault of one text.
            return super().decode_batch(call, outputs, sizes)
        results = [
            Embedding(vector.copy(), getattr(note, "truncated", False)) if is_finite else _NOT_FINITE
            for vector, note, is_finite in zip(vectors, notes, np.isfinite(vectors.sum(1)).tolist(), strict=True)
        ]
        return Decoded(results, [vectors[0].nbytes] * len(results))

    @np.errstate(all="ignore")
    def _vectors(self, output: Array, notes: list[Any]) -> Array:
        if not output.size:
            raise ValueError("the model's output is empty")
        vectors = self._pool(output, notes) if self._pooling else output.reshape(len(output), -1).astype(np.float32)
        # As in sentence-transformers, a model's own Normalize step precedes the cut, and one that is asked for follows.
        whole = vectors[:, : self._size] if self.config.normalize else vectors
        if self._normalize:
            whole /= np.maximum(np.sqrt(np.einsum("ij,ij->i", whole, whole)), 1e-12)[:, None]
        return np.ascontiguousarray(vectors[:, : self._size])

    def _pool(self, tokens: Array, notes: list[Any]) -> Array:
        """Padding is never read, so it cannot matter what the model makes of it."""
        lengths = [len(note.ids) if hasattr(note, "ids") else tokens.shape[1] for note in notes]
        if max(lengths) > tokens.shape[1]:
            raise ValueError(f"the model gave {tokens.shape[1]} vectors for {max(lengths)} tokens")
        if min(lengths) <= self._unpooled:
            raise ValueError("the text has no tokens beside those of the model's prompt")
        vectors = np.empty((len(tokens), tokens.shape[2]), np.float32)
        # Texts come sorted by length, so runs of equal length are few.
        starts = [row for row, length in enumerate(lengths) if not row or length != lengths[row - 1]]
        for start, stop in zip(starts, [*starts[1:], len(lengths)], strict=True):
            run, out = tokens[start:stop, self._unpooled : lengths[start]], vectors[start:stop]
            if self._pooling == "mean":
                np.add.reduce(run.astype(np.float32, copy=False), 1, out=out)
            else:
                out[...] = run.max(1) if self._pooling == "max" else run[:, 0 if self._pooling == "cls" else -1]
        if self._pooling == "mean":
            vectors /= np.array(lengths, np.float32)[:, None] - self._unpooled
        return vectors
