"""What each back end of language models is sent and sends back, and settings that one has no use for."""

import json

import pytest

from inferstream.errors import SetupError
from tests.codecs.kit import calls, codec_for, run, signature

TEXT = " -> text_output BYTES -1"
ENSEMBLE = (
    "text_input BYTES 1, max_tokens INT32 1, top_k INT32 1 optional, top_p FP32 1 optional, "
    "temperature FP32 1 optional, seed UINT64 1 optional, stream BOOL 1 optional" + TEXT
)
LLM_API = (
    "text_input BYTES -1, streaming BOOL 1 optional, sampling_param_temperature FP32 1 optional, "
    "sampling_param_top_k INT32 1 optional, sampling_param_top_p FP32 1 optional" + TEXT
)
VLLM = "text_input BYTES 1, stream BOOL 1 optional, sampling_parameters BYTES 1 optional" + TEXT
PAINTER = "prompt BYTES 1 -> images BYTES -1"


def sampling(model, fields):
    codec = codec_for(signature(model, 0), task="text_generation")
    [batch] = calls(codec, {"prompt": "a"} | fields)
    sent = {name.removeprefix("sampling_param_"): tensor.item() for name, tensor in batch.inputs.items()}
    sent = json.loads(sent["sampling_parameters"]) if model == VLLM else sent
    return {name: sent[name] for name in ("temperature", "top_k", "top_p") if name in sent}


@pytest.mark.parametrize("model", [ENSEMBLE, LLM_API, VLLM], ids=["ensemble", "llm-api", "vllm"])
@pytest.mark.parametrize(
    ("fields", "sent"),
    [
        ({}, {"top_k": 1}),
        ({"temperature": 0.5}, {"temperature": 0.5, "top_p": 1}),
        ({"temperature": 0.5, "topk": 4}, {"temperature": 0.5, "top_k": 4}),
        ({"temperature": 0.5, "top_p": 0.25}, {"temperature": 0.5, "top_p": 0.25}),
        ({"top_p": 0.25}, {"top_p": 0.25}),
        ({"temperature": 0}, {"top_k": 1}),
        ({"temperature": 0, "topk": 4, "top_p": 0.25}, {"top_k": 1}),
    ],
)
def test_a_temperature_samples_and_zero_is_greedy(model, fields, sent):
    assert sampling(model, fields) == sent


def test_a_model_without_top_k_gets_its_zero():
    assert sampling("text_input BYTES 1, temperature FP32 1" + TEXT, {"temperature": 0}) == {"temperature": 0}


@pytest.mark.parametrize(
    ("model", "table", "complaint"),
    [
        (ENSEMBLE, {"params": {"stream": True}}, "^params: .*decoupled"),
        (ENSEMBLE, {"cumulative": True}, "^cumulative: .*decoupled"),
        (ENSEMBLE, {"params": {"stop_words_list": ["."]}}, "^params: .*no input for `stop_words_list`"),
        (PAINTER, {"task": "text_to_image", "params": {"steps": 5}}, "^params: .*no input for `steps`"),
        (PAINTER, {"task": "text_to_image", "params": {"format": "png"}}, "^params: .*`format`"),
    ],
)
def test_a_table_that_would_do_nothing_stops_the_start(model, table, complaint):
    with pytest.raises(SetupError, match=complaint):
        codec_for(model, **{"task": "text_generation"} | table)


def test_finished_image_files_take_no_format():
    (answer,) = run(codec_for(PAINTER, task="text_to_image"), None, {"prompt": "a", "format": "png"})
    assert (answer.code, "`format`" in answer.message) == ("invalid_input", True)
