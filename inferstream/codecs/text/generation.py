"""The tasks that take a prompt: `text_generation` and `text_to_image`."""

import codecs
import csv
import io
import secrets
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from PIL import Image

from inferstream.codecs.base import Codec, Load, Misfit, Sample, Tensors
from inferstream.codecs.shared.binding import Role, bind, bind_inputs, check_roles
from inferstream.codecs.shared.feed import check_length
from inferstream.codecs.shared.scores import finite
from inferstream.config.models import ModelConfig
from inferstream.schemas.batch import Row
from inferstream.schemas.inputs import GenerationInput, GenerationParams, PaintingInput, PaintingParams
from inferstream.schemas.limits import Limits
from inferstream.schemas.outputs import GeneratedImages, GeneratedText
from inferstream.schemas.signature import Signature
from inferstream.schemas.tensor import read_tensor
from inferstream.schemas.units import MiB


class _Unfilled(ValueError):
    """The model has an input that neither the request nor the configuration fills."""


class Prompted(Codec):
    """One prompt a call, many calls at once: these models batch by themselves, and some refuse stacked prompts."""

    input_roles: Mapping[str, Role]
    """In the order of a model that is bound by position."""
    output_role: tuple[str, Role]

    def __init__(self, config: ModelConfig, model: Signature, limits: Limits) -> None:
        # TensorRT-LLM and vLLM have many more inputs, in no fixed order.
        self.by_position = all(spec.name != "text_input" for spec in model.inputs)
        self.inputs = bind_inputs(config, model.inputs, self.input_roles, by_position=self.by_position)
        (self.output,) = bind(config, model.outputs, dict([self.output_role]), by_position=True).values()
        if wide := [spec for spec in self.inputs.values() if spec.fixed_elements != 1]:
            raise Misfit(f"task: {config.task} gives each input one value, which does not fit {wide[0]}")
        super().__init__(config, replace(model, outputs=(self.output,)), limits)
        self.batch_rows = self.window = 1
        try:
            if config.params:  # Those that the model has no use for would fail every request.
                self.encode(self.Input(prompt=""), self._default_params, str.encode)
        except _Unfilled:
            pass
        except ValueError as error:
            raise Misfit(f"params: {error}") from error

    @classmethod
    def check(cls, config: ModelConfig) -> None:
        super().check(config)
        check_roles(config, [*cls.input_roles, cls.output_role[0]])

    def is_repeatable(self, request: Row) -> bool:
        try:
            input, params = self._input(request.input, request.is_json), self._params(request.params, request.is_json)
            return "seed" in self.fields(input, params)
        except ValueError:
            return False

    def fields(self, input: Any, params: Any) -> dict[str, Any]:
        """What the request and the configuration set."""
        return {**msgspec.to_builtins(params), **msgspec.to_builtins(input)}

    def tensors(self, given: dict[str, Any], defaults: dict[str, Any]) -> Tensors:
        """A default is sent if the model has an input for it. For a value that was given, it must have one."""
        if ignored := [role for role in given if role not in self.inputs]:
            raise ValueError(f"this model has no input for `{ignored[0]}`")
        check_length(given["prompt"], self.limits)
        tensors, values = {}, defaults | given
        for role, spec in self.inputs.items():
            if role not in values:
                if not spec.optional:
                    raise _Unfilled(f"this model needs `{role}`")
                continue
            try:
                tensor = read_tensor(values[role], spec.datatype)
            except ValueError as error:
                raise ValueError(f"`{role}`: {error}") from None
            tensors[spec.name] = tensor.reshape((*[1] * len(spec.dims), tensor.size)[1:])
        return tensors


def _optional(kind: Any, *names: str) -> Role:
    return Role(kind, names=names, optional=True)


def _by_name(kind: Any, *names: str) -> Role:
    return Role(kind, names=names, optional=True, has_position=False)


_WORD_LISTS = ("bad_words_list", "stop_words_list")
_SAMPLING = ("temperature", "topk", "top_p")
_VLLM_NAMES = {
    "output_len": "max_tokens",
    "bad_words_list": "bad_words",
    "stop_words_list": "stop",
    "topk": "top_k",
    "seed": "seed",
    "temperature": "temperature",
    "top_p": "top_p",
}


class TextGenerator(Prompted):
    Input = GenerationInput
    Params = GenerationParams
    concurrency = 64
    input_roles = {
        "prompt": Role("BYTES", names=("text_input", "prompt")),
        "output_len": _optional("integer", "max_tokens", "sampling_param_max_tokens"),
        "bad_words_list": _optional("BYTES", "bad_words"),
        "stop_words_list": _optional("BYTES", "stop_words", "sampling_param_stop"),
        "topk": _optional("integer", "top_k", "runtime_top_k", "sampling_param_top_k"),
        "seed": _optional("integer", "seed", "random_seed", "sampling_param_seed"),
        "temperature": _by_name("float", "temperature", "sampling_param_temperature"),
        "top_p": _by_name("float", "top_p", "runtime_top_p", "sampling_param_top_p"),
        "stream": _by_name("number", "stream", "streaming"),
        "exclude_prompt": _by_name("number", "exclude_input_in_output", "sampling_param_exclude_input_from_output"),
        "sampling_parameters": _by_name("BYTES", "sampling_parameters"),
    }
    output_role = "text", Role("BYTES", names=("text_output", "text"))

    def __init__(self, config: ModelConfig, model: Signature, limits: Limits) -> None:
        super().__init__(config, model, limits)
        if config.cumulative and not model.decoupled:
            raise Misfit("cumulative: it does nothing, since the model is not decoupled and answers once; remove it")
        if config.params.get("stream") and not model.decoupled:
            raise Misfit("params: `stream` does nothing, since the model is not decoupled and answers once; remove it")
        is_llm_api = any(spec.name.startswith("sampling_param_") for spec in model.inputs)  # TensorRT-LLM's
        self._is_cumulative = config.cumulative or model.cumulative or is_llm_api

    def encode(self, input: GenerationInput, params: GenerationParams, load: Load) -> Sample:
        given = self.fields(input, params)
        streams = given.pop("stream", False) and self.model.decoupled  # Any other's text comes in one piece.
        defaults: dict[str, Any] = {"output_len": 100, "stream": streams, "exclude_prompt": True}
        # TensorRT-LLM's ensemble mishandles a temperature of 0, and is greedy without `top_k` or `top_p`.
        if given.get("temperature") == 0 and self.inputs.keys() & {"topk", "sampling_parameters"}:
            given = {role: value for role, value in given.items() if role not in _SAMPLING}
            defaults |= {role: 1 for role in _SAMPLING if role in self.inputs and not self.inputs[role].optional}
        if not given.keys() & {"topk", "top_p"}:
            defaults |= {"top_p": 1.0} if "temperature" in given else {"topk": 1}
        # A back end that is given no seed may use the same one every time.
        defaults["seed"] = 0 if (defaults | given).get("topk") == 1 else secrets.randbits(31)
        for role in _WORD_LISTS:
            words = _read_words(given.pop(role, []))
            is_row = role in self.inputs and (self.by_position or -1 not in self.inputs[role].dims)
            if words:
                given[role] = _csv_row(words) if is_row else words
            elif role in self.inputs and (self.by_position or not self.inputs[role].optional):
                defaults[role] = ""
        if "sampling_parameters" in self.inputs:
            values = defaults | given
            options = {name: values[role] for role, name in _VLLM_NAMES.items() if role in values}
            given = {"prompt": input.prompt, "sampling_parameters": msgspec.json.encode(options)}
        return Sample(self.tensors(given, defaults), streams)

    def decode(self, outputs: Tensors, context: bool) -> GeneratedText:
        if not outputs[self.output.name].size:
            raise ValueError("the model gave no text")
        return GeneratedText(outputs[self.output.name].flat[0].decode(errors="replace"))

    def decode_stream(self, responses: Iterator[Tensors], context: bool, emit: Callable[[Any], None]) -> GeneratedText:
        # A token may end in the middle of a character, which is then held back.
        decoder, text, seen = codecs.getincrementaldecoder("utf-8")("replace"), io.StringIO(), 0
        whole = b""
        for response in responses:
            beams = response.get(self.output.name)
            if beams is None or not beams.size:
                continue
            chunk = beams.flat[0]
            if self._is_cumulative:
                # A server that decodes all tokens so far writes a replacement mark for such a character.
                whole, complete = chunk, chunk.decode(errors="replace").rstrip("\ufffd")
                piece, seen = complete[seen:], max(seen, len(complete))
            else:
                text.write(piece := decoder.decode(chunk))
            if context and piece:
                emit(GeneratedText(piece))
        return GeneratedText(text.getvalue() + decoder.decode(whole, final=True))


def _read_words(words: list[str] | str) -> list[str]:
    if isinstance(words, list):
        return words
    return [word for row in csv.reader(io.StringIO(words, newline="")) for word in row if word]


def _csv_row(words: list[str]) -> str:
    row = io.StringIO()
    csv.writer(row).writerow(words)
    return row.getvalue().removesuffix("\r\n")


_PAINTING_DEFAULTS = {
    "negative_prompt": "NONE",
    "samples": 1,
    "scheduler": "DPMSolverMultistepScheduler",  # Never a request's text: some models evaluate it as Python.
    "steps": 10,
    "cfg_scale": 7,
    "seed": 1024,
}


class ImageGenerator(Prompted):
    Input = PaintingInput
    Params = PaintingParams
    input_roles = {
        "prompt": Role("BYTES", names=("PROMPT", "prompt")),
        "negative_prompt": _optional("BYTES", "NEGATIVE_PROMPT", "negative_prompt"),
        "samples": _optional("integer", "SAMPLES", "samples"),
        "scheduler": _optional("BYTES", "SCHEDULER", "scheduler"),
        "steps": _optional("integer", "STEPS", "steps"),
        "cfg_scale": _optional("float", "GUIDANCE_SCALE", "guidance_scale"),
        "seed": _optional("integer", "SEED", "seed"),
    }
    output_role = "images", Role("any")

    def __init__(self, config: ModelConfig, model: Signature, limits: Limits) -> None:
        super().__init__(config, model, limits)
        if self.output.datatype != "BYTES" and len(self.output.dims) not in (3, 4):
            raise Misfit("task: text_to_image needs an output [samples, height, width, 3], or image files as BYTES")
        self.request_bytes = max(self.request_bytes, 16 * MiB)

    def encode(self, input: PaintingInput, params: PaintingParams, load: Load) -> Sample:
        given = self.fields(input, params)
        if "format" in given and self.output.datatype == "BYTES":
            raise ValueError("this model returns finished image files, so `format` does nothing")
        format = given.pop("format", "jpeg")
        check_length(given.get("negative_prompt", ""), self.limits)
        return Sample(self.tensors(given, _PAINTING_DEFAULTS), format)

    def decode(self, outputs: Tensors, context: str) -> GeneratedImages:
        images = outputs[self.output.name]
        if images.dtype == object:
            return GeneratedImages(images.ravel().tolist())
        if images.ndim < 3 or 3 not in (images.shape[-1], images.shape[-3]):
            raise ValueError(f"the model gave shape {list(images.shape)}, not [samples, height, width, 3]")
        files = []
        for image in images.reshape(-1, *images.shape[-3:]):
            pixels = image if image.shape[2] == 3 else image.transpose(1, 2, 0)
            if pixels.dtype != np.uint8:
                pixels = (finite(pixels.astype(np.float32)).clip(0, 1) * 255).round().astype(np.uint8)
            Image.fromarray(pixels).save(file := io.BytesIO(), context, quality=95, subsampling=0)
            files.append(file.getvalue())
        return GeneratedImages(files)
