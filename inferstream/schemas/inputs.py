"""The `input` and `params` of each task's requests."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Fraction = Annotated[float, Meta(ge=0, le=1)]
Seed = Annotated[int, Meta(ge=0, le=2**63 - 1)]
# Bytes or base64 text, which msgspec cannot hold in one union.
File = Annotated[Any, Meta(extra_json_schema={"type": "string", "contentEncoding": "base64"})]
Classes = Annotated[list[str | Annotated[int, Meta(ge=0)]], Meta(max_length=10_000)]
Words = (
    Annotated[list[Annotated[str, Meta(min_length=1, max_length=1000)]], Meta(max_length=1000)]
    | Annotated[str, Meta(max_length=100_000)]
)


class ImageInput(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """Exactly one of these."""

    image: File = None
    image_base64: File = None
    image_url: str | None = None
    ref: str | None = None


class TextInput(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """`text_pair` is the second text for a model that compares two, such as a reranker."""

    text: str
    text_pair: str | None = None


class ImageOrTextInput(ImageInput, gc=False):
    text: str | None = None


class NoParams(Struct, forbid_unknown_fields=True):
    pass


class TensorParams(Struct, forbid_unknown_fields=True):
    outputs: list[str] | None = None
    """The outputs to return; by default, all."""


class ClassificationParams(Struct, forbid_unknown_fields=True):
    top_k: Annotated[int, Meta(ge=1)] = 1
    """How many classes `top` lists."""


class ObjectParams(Struct, forbid_unknown_fields=True):
    min_score: Fraction | None = None
    """The lowest score to report. By default 0.25 for YOLO, 0.5 for DETR, and otherwise all that the model reports."""
    iou: Fraction | None = None
    """The overlap above which the lesser of two objects of a class is dropped, by default 0.45. For YOLO v5 and v8."""
    classes: Classes | None = None
    """The classes to report, by name or index."""
    top_k: Annotated[int, Meta(ge=1, le=10_000)] = 300
    """The most objects to report."""


class LineParams(Struct, forbid_unknown_fields=True):
    min_score: Fraction = 0
    """The lowest score to report."""


class StuffParams(Struct, forbid_unknown_fields=True):
    classes: Classes | None = None
    """The classes to report, by name or index."""


class GenerationParams(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    output_len: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    """The most tokens to generate; 100 by default."""
    bad_words_list: Words | None = None
    """Words never to generate: a list, or one row of CSV."""
    stop_words_list: Words | None = None
    """Words that end the text: a list, or one row of CSV."""
    topk: Annotated[int, Meta(ge=1, le=1_000_000)] | None = None
    """How many of the likeliest tokens to sample from; 1 unless `temperature` or `top_p` is given."""
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    """At 0 the likeliest token is taken."""
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    seed: Seed | None = None
    stream: bool | None = None
    """Whether to send partial replies, which takes a decoupled model."""


class GenerationInput(GenerationParams, kw_only=True):
    """A prompt, and any of the parameters, which here take precedence."""

    prompt: str


class PaintingParams(Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    negative_prompt: str | None = None
    steps: Annotated[int, Meta(ge=1, le=1000)] | None = None
    """10 by default."""
    cfg_scale: Annotated[float, Meta(ge=0, le=100)] | None = None
    """7 by default."""
    seed: Seed | None = None
    """1024 by default."""
    samples: Annotated[int, Meta(ge=1, le=16)] | None = None
    """How many images; 1 by default."""
    format: Literal["jpeg", "png"] | None = None
    """JPEG by default."""


class PaintingInput(PaintingParams, kw_only=True):
    """A prompt, and any of the parameters, which here take precedence."""

    prompt: str
