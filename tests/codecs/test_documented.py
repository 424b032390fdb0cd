"""The examples of docs/tasks.md, from the page."""

import base64
import json
import tomllib

import numpy as np
import pytest

from inferstream.schemas.messages import Failure
from inferstream.schemas.tensor import DTYPES
from tests.codecs.kit import blank, codec_for, encoded, run, write_tokenizer
from tests.docs import blocks

PICTURE = "x FP32 3 64 64"
MODELS = {
    "fraud": "x FP32 3 -> y FP32 1, z FP32 1",
    "resnet": f"{PICTURE} -> logits FP32 2",
    "minilm": "input_ids INT64 -1 -> last_hidden_state FP32 -1 384",
    "yolo": f"{PICTURE} -> output0 FP32 6 84",
    "pose": f"{PICTURE} -> output0 FP32 56 84",
    "masks": f"{PICTURE} -> output0 FP32 38 84, output1 FP32 32 16 16",
    "scene": f"{PICTURE} -> logits FP32 2 16 16",
    "lines": "x FP32 3 48 -1 -> y FP32 -1 4",
    "llm": "text_input BYTES 1, max_tokens INT32 1, stop_words BYTES -1 -> text_output BYTES 1",
    "diffusion": "a BYTES 1, b BYTES 1, c INT32 1, d BYTES 1, e INT32 1 -> images FP32 1 8 8 3",
}
EXAMPLES = list(zip(blocks("tasks.md", "toml"), blocks("tasks.md", "json"), strict=True))


@pytest.mark.parametrize(("configuration", "exchange"), EXAMPLES, ids=MODELS)
def test_each_table_answers_its_request_with_the_fields_shown(configuration, exchange, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("imagenet.txt", "characters.txt"):
        (tmp_path / name).write_text("a\nb\n")
    (tmp_path / "coco.yaml").write_text("names: [cat, dog]")
    # Folders stand in for the models on the hub.
    for folder in (
        resnet := tmp_path / "microsoft/resnet-50",
        minilm := tmp_path / "sentence-transformers/all-MiniLM-L6-v2",
    ):
        folder.mkdir(parents=True)
    (resnet / "preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 64}')
    (write_tokenizer(minilm) / "sentence_bert_config.json").write_text('{"max_seq_length": 16}')
    (minilm / "modules.json").write_text('[{"type": "Pooling", "path": "."}]')
    (minilm / "config.json").write_text('{"pooling_mode": "mean"}')

    picture = base64.b64encode(blank(128, 64)["image"]).decode()
    request, shown = map(json.loads, exchange.replace("<base64>", picture).split("\n", 1))
    codec = codec_for(MODELS[request["model"]], **tomllib.loads(configuration)["models"][request["model"]])

    def model(**inputs):
        return {
            spec.name: np.full(
                [1, *(16 if n < 0 else n for n in spec.dims)],
                b"" if spec.datatype == "BYTES" else 1,
                DTYPES[spec.datatype],
            )
            for spec in codec.model.outputs
        }

    (output,) = run(codec, model, encoded(request["input"], request.get("params"), is_json=True))
    assert not isinstance(output, Failure)
    assert output.keys() == shown.keys()


def test_the_mask_is_read_as_described():
    names = {"numpy": np, "rle": "2,3,1", "width": 3, "height": 2}
    exec(*blocks("tasks.md", "python"), names)
    assert names["mask"].tolist() == [[0, 1, 1], [0, 1, 0]]
