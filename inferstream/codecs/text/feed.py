"""Texts for a model that takes token ids."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import tokenizers
from msgspec import Struct

from inferstream.codecs.base import Allocate, Load, Misfit, Sample, Tensors
from inferstream.codecs.shared.binding import Role, bind_inputs
from inferstream.codecs.shared.feed import Feed, check_length
from inferstream.codecs.text.settings import TextSettings
from inferstream.config.models import ModelConfig
from inferstream.schemas.inputs import TextInput
from inferstream.schemas.limits import Limits
from inferstream.schemas.signature import Signature
from inferstream.schemas.tensor import DTYPES

tokenizers.set_max_threads(1)  # Batches run side by side already.

TOKEN_ROLES = {
    "input_ids": Role("integer", ("tokens",), ("input_ids",)),
    "attention_mask": Role("number", ("tokens",), ("attention_mask", "input_mask"), optional=True),
    "token_type_ids": Role("integer", ("tokens",), ("token_type_ids", "segment_ids"), optional=True),
    "position_ids": Role("integer", ("tokens",), ("position_ids",), optional=True),
}
_CALL_TOKENS = 512  # The padding that costs about as much as one more call.
_TYPICAL_TOKENS = 64  # What memory is reserved for. Requests with longer texts are spread over more calls.


class Tokens(Struct, gc=False):
    text: str | list[str]
    """One text, or a pair."""
    ids: list[int] = []
    types: list[int] | None = None
    """Given for a pair."""
    truncated: bool = False


class TokenFeed(Feed):
    """Texts of different lengths share a call only where an attention mask hides the padding."""

    Input = TextInput
    batches_seen = 8

    def __init__(self, config: ModelConfig, model: Signature, limits: Limits) -> None:
        self.model = model.with_batch_axis() if all(len(spec.dims) == 2 for spec in model.inputs) else model
        self.settings, self._limits = TextSettings(config), limits
        self._inputs = bind_inputs(config, self.model.inputs, TOKEN_ROLES)
        ids = self._inputs["input_ids"]
        self._ranges = sorted((p[ids.name].min[0], p[ids.name].max[0]) for p in self.model.profiles if ids.name in p)
        """The lengths that the engine takes."""
        if ids.is_fixed:
            self._ranges = [(ids.dims[0], ids.dims[0])]
        self._limit = self.settings.max_tokens or 0
        if self._ranges:
            self._limit = min(self._limit, max(high for _, high in self._ranges))
        self._tokenizer = self.settings.tokenizer
        self._special_tokens = len(self._tokenizer.encode(""))
        if self._limit <= self._special_tokens:
            raise Misfit(f"max_tokens: {self._limit} leaves no room beside the special tokens")
        self._cut = tokenizers.Truncation(self._limit, direction=self.settings.cut_side)
        self._cut_later = tokenizers.Truncation(self._limit + 1)
        self.extent = self._limit if ids.is_fixed else min(self._limit, _TYPICAL_TOKENS)
        self.request_bytes = self._limit * (40 + 8 * len(self._inputs))

    def encode(self, input: TextInput, load: Load) -> Sample:
        texts = [input.text] if input.text_pair is None else [input.text, input.text_pair]
        for text in texts:
            check_length(text, self._limits)
        texts[0] = self.settings.prompt + texts[0]
        given = texts[0] if input.text_pair is None else texts
        if not self._special_tokens and not len(self._tokenizer.encode(given, truncation=self._cut)):
            raise ValueError("input: the text is empty")
        return Sample({}, Tokens(given))

    def group(self, samples: list[Sample], rows: int) -> Iterator[list[int]]:
        lengths = self._tokenize([sample.context[0] for sample in samples])
        if self._ranges:
            lengths = list(map(self._padded, lengths))
        allowance = _CALL_TOKENS if "attention_mask" in self._inputs else 0
        most_tokens = self.extent * max(len(samples), 32)
        group: list[int] = []
        longest = 0
        for index in sorted(range(len(samples)), key=lengths.__getitem__):
            is_full = len(group) == rows or lengths[index] * (len(group) + 1) > most_tokens
            if group and (is_full or (lengths[index] - longest) * len(group) > allowance):
                yield group
                group = []
            group.append(index)
            longest = lengths[index]
        if group:
            yield group

    def stack(self, samples: list[Sample], allocate: Allocate) -> Tensors:
        texts: list[Tokens] = [sample.context[0] for sample in samples]
        lengths = [len(text.ids) for text in texts]
        positions = np.arange(self._padded(max(lengths)))
        mask = positions < np.array(lengths)[:, None]
        inputs = {role: np.zeros(mask.shape, DTYPES[spec.datatype]) for role, spec in self._inputs.items()}
        inputs["input_ids"][...] = self.settings.pad_id
        inputs["input_ids"][mask] = np.fromiter(chain.from_iterable([t.ids for t in texts]), np.int64, sum(lengths))
        if "attention_mask" in inputs:
            inputs["attention_mask"][...] = mask
        if "position_ids" in inputs:
            inputs["position_ids"][...] = positions
        if "token_type_ids" in inputs:
            for row, text in enumerate(texts):
                if text.types:
                    inputs["token_type_ids"][row, : len(text.types)] = text.types
        return {self._inputs[role].name: tensor for role, tensor in inputs.items()}

    def _tokenize(self, texts: list[Tokens]) -> list[int]:
        """Fills in all texts with one call, since each call hands over the GIL. Returns their lengths."""
        encodings = self._tokenizer.encode_batch([text.text for text in texts], truncation=self._cut_later)
        for text, encoding in zip(texts, encodings, strict=True):
            if len(encoding) > self._limit:
                text.truncated, encoding = True, self._tokenizer.encode(text.text, truncation=self._cut)
            text.ids, text.types = encoding.ids, None if isinstance(text.text, str) else encoding.type_ids
        return [len(text.ids) for text in texts]

    def _padded(self, length: int) -> int:
        """The shortest length that the engine takes for a text of `length` tokens."""
        return next((max(low, length) for low, high in self._ranges if length <= high), length)
