"""Embedding and classification of text, with a model that is a table of vectors."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferstream.errors import SetupError
from inferstream.schemas.limits import Limits
from inferstream.schemas.signature import Bounds
from tests.codecs.kit import calls, codec_for, encoded, run, signature, write_tokenizer

MODEL = "input_ids INT64 -1, attention_mask INT32 -1 -> last_hidden_state FP32 -1 4"
VECTORS = np.random.default_rng(0).normal(size=(9, 4)).astype(np.float32)
IDS = {"a": 4, "b": 5, "c": 6}


def network(input_ids, attention_mask, **_):
    return np.where(attention_mask[..., None], VECTORS[input_ids], np.nan)


def tokens(words, limit=12):
    return VECTORS[[2, *[IDS[word] for word in words][: limit - 2], 3]]


def vector(answer):
    data = answer["embedding"]["data"]
    return np.frombuffer(data, np.float32) if isinstance(data, bytes) else np.float32(data)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("sentences"))
    modules = [
        {"type": f"sentence_transformers.models.{name}", "path": name}
        for name in ("Transformer", "Pooling", "Normalize")
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 12}')
    (folder / "Pooling").mkdir()
    (folder / "Pooling/config.json").write_text('{"pooling_mode_cls_token": false, "pooling_mode_mean_tokens": true}')
    return str(folder)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.lists(st.sampled_from("abc"), max_size=14), st.booleans()), min_size=1, max_size=20))
def test_a_vector_follows_the_models_files_and_not_its_neighbours(folder, requests):
    codec = codec_for(MODEL, task="embedding", tokenizer=folder)
    answers = run(codec, network, *(encoded({"text": " ".join(words)}, is_json=is_json) for words, is_json in requests))
    for (words, _), answer in zip(requests, answers, strict=True):
        mean = tokens(words).mean(0)
        np.testing.assert_allclose(vector(answer), mean / np.linalg.norm(mean), atol=1e-6)
        assert answer.get("truncated", False) == (len(words) > 10)


@pytest.mark.parametrize(
    ("pooling", "pool"), [("cls", lambda t: t[0]), ("last", lambda t: t[-1]), ("max", lambda t: t.max(0))]
)
def test_the_configuration_overrides_the_files(folder, pooling, pool):
    codec = codec_for(MODEL, task="embedding", tokenizer=folder, pooling=pooling, normalize=False, max_tokens=5)
    for words, answer in zip(("a", "abcab"), run(codec, network, {"text": "a"}, {"text": "a b c a b"}), strict=True):
        np.testing.assert_array_equal(vector(answer), pool(tokens(words, 5)))


@pytest.mark.parametrize(
    ("table", "key"),
    [({}, "max_tokens"), ({"max_tokens": 8}, "normalize"), ({"max_tokens": 8, "normalize": True}, "pooling")],
)
def test_nothing_is_guessed_from_the_tokenizer_alone(tmp_path, table, key):
    with pytest.raises(SetupError, match=f"^{key}: "):
        codec_for(MODEL, task="embedding", tokenizer=str(write_tokenizer(tmp_path) / "tokenizer.json"), **table)


def shapes_of_calls(codec, *lengths):
    requests = [encoded({"text": "a " * (length - 2)}) for length in lengths]
    return [call.inputs["input_ids"].shape for call in calls(codec, *requests)]


def test_texts_are_grouped_by_length_and_padded_only_under_a_mask(folder):
    masked = codec_for(MODEL, task="embedding", tokenizer=folder, max_tokens=500)
    assert shapes_of_calls(masked, 400, 5, 390, 7, 6) == [(3, 7), (2, 400)]
    bare = codec_for("input_ids INT64 -1 -> y FP32 -1 4", task="embedding", tokenizer=folder)
    assert shapes_of_calls(bare, 5, 6, 5) == [(2, 5), (1, 6)]


def test_an_engines_bounds_set_the_padding_and_the_limit(folder):
    profile = dict.fromkeys(("input_ids", "attention_mask"), Bounds((6,), (8,)))
    for model in (signature(MODEL, profiles=(profile,)), MODEL.replace("-1", "8")):
        codec = codec_for(model, task="embedding", tokenizer=folder, normalize=False)
        for words in ("a", "abcabcab"):
            (answer,) = run(codec, network, {"text": " ".join(words)})
            np.testing.assert_allclose(vector(answer), tokens(words, 8).mean(0), atol=1e-6)
            assert ("truncated" in answer) == (len(words) > 6)


def test_a_bad_text_or_vector_fails_alone(folder):
    codec = codec_for(MODEL, Limits(text=50), task="embedding", tokenizer=folder)

    def spoiled(input_ids, attention_mask):
        return np.where((input_ids == IDS["c"])[..., None], np.inf, VECTORS[input_ids])

    long, number, infinite, good = run(codec, spoiled, {"text": "a" * 51}, {"text": 5}, {"text": "c"}, {"text": "b"})
    assert [long.code, number.code, infinite.code] == ["too_large", "invalid_input", "invalid_output"]
    assert np.linalg.norm(vector(good)) == pytest.approx(1)


def test_a_pair_of_texts_is_classified_with_token_types(folder):
    model = "input_ids INT32 -1, attention_mask INT32 -1, token_type_ids INT32 -1 -> logits FP32 1"
    codec = codec_for(model, task="classification", tokenizer=folder, max_tokens=8, activation="none")
    inputs = {"text": "a", "text_pair": "b c"}, {"text": "a b"}, {"text": "a", "text_pair": "b " * 100}
    answers = run(codec, lambda token_type_ids, **_: token_type_ids.sum(1, keepdims=True), *inputs)
    assert [(answer["score"], "truncated" in answer) for answer in answers] == [(3, False), (0, False), (5, True)]


@pytest.fixture
def changed(folder, tmp_path):
    """A copy of the folder, with some files replaced."""

    def changed(**files):
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
        for name, content in files.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
        return str(tmp_path)

    return changed


@pytest.mark.parametrize("includes_prompt", [True, False])
def test_the_default_prompt_and_truncate_dim_are_applied(changed, includes_prompt):
    whole = {"prompts": {"query": "c b ", "document": "a "}, "default_prompt_name": "query", "truncate_dim": 3}
    pooling = {"Pooling/config": {"pooling_mode": "mean", "include_prompt": includes_prompt}}
    codec = codec_for(MODEL, task="embedding", tokenizer=changed(config_sentence_transformers=whole, **pooling))
    mean = tokens("cba")[0 if includes_prompt else 3 :].mean(0)
    (answer,) = run(codec, network, {"text": "a"})
    np.testing.assert_allclose(vector(answer), (mean / np.linalg.norm(mean))[:3], atol=1e-6)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"config_sentence_transformers": {"default_prompt_name": "query"}}, "default_prompt_name"),
        ({"sentence_bert_config": {"max_seq_length": 12, "modality_config": {"message": {}}}}, "chat template"),
        (
            {
                "config_sentence_transformers": {"prompts": {"q": "a "}, "default_prompt_name": "q"},
                "Pooling/config": {"pooling_mode": "mean", "include_prompt": False},
            },
            "leave out the prompt",
        ),
    ],
)
def test_settings_that_cannot_be_followed_are_refused(changed, files, cause):
    with pytest.raises(SetupError, match=cause):
        codec_for("input_ids INT64 -1 -> sentence_embedding FP32 4", task="embedding", tokenizer=changed(**files))


def test_pooling_chooses_the_tokens_over_a_pooled_output(folder):
    codec = codec_for(f"{MODEL}, sentence_embedding FP32 4", task="embedding", tokenizer=folder, pooling="cls")
    assert [spec.name for spec in codec.model.outputs] == ["last_hidden_state"]
