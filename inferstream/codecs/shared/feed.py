"""Codecs in two halves: a feed, which turns images or texts into inputs, and a task, which reads the outputs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from inferstream.codecs.base import Allocate, Codec, Load, Misfit, Sample, Tensors
from inferstream.codecs.pictures.preprocessor import image_config
from inferstream.codecs.shared.binding import Role, bind, check_roles
from inferstream.codecs.shared.labels import Labels
from inferstream.config.models import ModelConfig
from inferstream.errors import SetupError
from inferstream.schemas.limits import Limits
from inferstream.schemas.messages import Rejected
from inferstream.schemas.signature import Signature, TensorSpec
from inferstream.schemas.tensor import DTYPES, Array


class Feed(ABC):
    Input: Any
    model: Signature
    """With a batch axis where the model has one in all but name."""
    request_bytes: int
    """What the inputs of one request take."""
    extent: int = 1
    """A typical size of the inputs' variable axes."""
    batches_seen: int = 1
    """How many batches' worth of requests to group at once."""

    @abstractmethod
    def encode(self, input: Any, load: Load) -> Sample: ...

    @abstractmethod
    def stack(self, samples: list[Sample], allocate: Allocate) -> Tensors:
        """The model's inputs, with a batch axis."""

    def group(self, samples: list[Sample], rows: int) -> Iterator[list[int]]:
        """Says which samples share a call: those of one `kind`."""
        kinds: dict[Any, list[int]] = {}
        for index, sample in enumerate(samples):
            kinds.setdefault(self.kind(sample), []).append(index)
        return (indexes[start : start + rows] for indexes in kinds.values() for start in range(0, len(indexes), rows))

    def kind(self, sample: Sample) -> Any:
        return None


class FedCodec(Codec):
    """A sample's context is a pair: what the feed noted, such as where the picture lies, and the parameters."""

    roles: Mapping[str, Role]
    """The outputs that the task reads."""
    by_position = False
    takes_text = False
    copies_outputs = False

    def __init__(self, config: ModelConfig, model: Signature, limits: Limits) -> None:
        self.feed = self._make_feed(config, model, limits)
        self.Input = self.feed.Input
        self.outputs = bind(config, self.feed.model.outputs, self.roles, by_position=self.by_position)
        super().__init__(config, replace(self.feed.model, outputs=tuple(self.outputs.values())), limits)
        self.window *= self.feed.batches_seen
        self.request_bytes = self.feed.request_bytes + sum(map(self._output_bytes, self.outputs.values()))

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        super().check(config)
        Labels(config)
        image_config(config)
        if config.tokenizer and config.image:
            raise SetupError("tokenizer: a model takes text or images; remove it or `image`")
        if config.max_tokens and not config.tokenizer:
            raise SetupError("max_tokens: only a `tokenizer` has a use for it; remove it, or set one")
        if config.tokenizer:
            from inferstream.codecs.text.feed import TOKEN_ROLES
            from inferstream.codecs.text.settings import TextSettings

            TextSettings(config)
            check_roles(config, [*TOKEN_ROLES, *cls.roles])
        else:
            check_roles(config, ["image", "pixel_mask", *cls.roles])

    def encode(self, input: Any, params: Any, load: Load) -> Sample:
        sample = self.feed.encode(input, load)
        sample.context = sample.context, params
        return sample

    def group(self, samples: list[Sample]) -> Iterable[list[int]]:
        return self.feed.group(samples, self.batch_rows)

    def stack(self, samples: list[Sample], allocate: Allocate) -> Tensors:
        inputs = self.feed.stack(samples, allocate)
        if self.model.max_batch:
            return inputs
        ranks = {spec.name: len(spec.dims) for spec in self.model.inputs}
        return {name: tensor[0, ...] if tensor.ndim > ranks[name] else tensor for name, tensor in inputs.items()}

    def read(self, outputs: Tensors, role: str) -> Array:
        """The output in `role`, in a datatype that NumPy and OpenCV are quick with."""
        output = outputs[self.outputs[role].name]
        return output.astype(np.float32) if self.outputs[role].datatype in ("FP16", "BF16") else output

    def _make_feed(self, config: ModelConfig, model: Signature, limits: Limits) -> Feed:
        if config.tokenizer:
            from inferstream.codecs.text.feed import TokenFeed

            return TokenFeed(config, model, limits)
        from inferstream.codecs.pictures.feed import FileFeed, PixelFeed

        if any(spec.datatype == "BYTES" and not spec.optional for spec in model.inputs):
            return FileFeed(config, model, limits, takes_text=self.takes_text)
        if self.takes_text and all(len(spec.dims) < 3 for spec in model.inputs):
            raise Misfit(f"tokenizer: {config.task} needs one for text, or else an input [3, height, width] for images")
        return PixelFeed(config, model, limits)

    def _output_bytes(self, spec: TensorSpec) -> int:
        return (
            spec.fixed_elements * DTYPES[spec.datatype].itemsize * int(self.feed.extent ** min(spec.dims.count(-1), 2))
        )


def check_length(text: str, limits: Limits) -> None:
    if len(text) > limits.text:
        raise Rejected("too_large", f"the text has {len(text)} characters; the limit is {limits.text}")
