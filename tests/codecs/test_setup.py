"""Mistakes in a model's table, and codecs of one's own."""

import subprocess
import sys

import numpy as np
import pytest

from inferstream.codecs import Codec, Misfit, Sample
from inferstream.errors import SetupError
from tests.codecs.kit import codec_for, encoded, run
from tests.docs import ROOT

PIXELS = "x FP32 3 640 640"
STRETCH = {"image": {"resize": "stretch"}}
YOLO = {"task": "detection", "head": "yolo"} | STRETCH


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"task": "detect"}, "task: .*'detection'"),
        ({"task": "detection", "head": "yolo8"}, "head: .*'yolov8'"),
        ({"labels": ["a"]}, "labels: the task 'tensor' has no use"),
        ({"task": "classification", "labels": "data/missing.txt"}, "labels: data/missing.txt is neither"),
        ({"task": "classification", "params": {"top_k": 0}}, "params: "),
        ({"task": "classification", "tensors": {"score": "y"}}, "tensors: .*'scores'"),
        ({"task": "classification", "image": {"mean": [123, 116, 103]}}, "image: .*divide"),
        ({"task": "embedding", "tokenizer": "./missing"}, "tokenizer: "),
        ({"task": "ocr", "head": "ctc", "labels": ["a"]}, "blank: "),
        (YOLO | {"labels": ["cat"], "params": {"classes": ["cot"]}}, "params: .*'cat'"),
        ({"codec": "no_such_module:Codec"}, "codec: .*No module"),
        ({"codec": "json:JSONDecoder"}, "codec: .*subclass"),
        ({"codec": "nothing"}, "codec: .*entry point"),
    ],
)
def test_a_mistake_in_the_table_names_its_key(table, message):
    with pytest.raises(SetupError, match=f"^{message}"):
        codec_for(f"{PIXELS} -> y FP32 2", **table)


@pytest.mark.parametrize(
    ("model", "table", "message"),
    [
        (f"{PIXELS} -> y FP32 2", {"task": "classification"}, "image: say how"),
        (f"{PIXELS} -> y FP32 7 9", {"task": "classification"} | STRETCH, r"\[classes\].*y FP32 \[7, 9\]"),
        (f"{PIXELS} -> y FP32 1", {"task": "classification"} | STRETCH, "activation"),
        (f"{PIXELS} -> y FP32 2, z FP32 2", {"task": "classification"} | STRETCH, "set `tensors.scores`"),
        (f"{PIXELS}, z FP32 1 -> y FP32 2", {"task": "classification", "tensors": {"image": "x"}} | STRETCH, "'z'"),
        ("x FP32 3 -1 -1 -> y FP32 2", {"task": "classification"} | STRETCH, "image.width"),
        ("x FP32 5 8 8 -> y FP32 2", {"task": "classification"} | STRETCH, r"\[3, height, width\].*\[5, 8, 8\]"),
        ("x UINT8 3 8 8 -> y FP32 2", {"task": "classification", "image": {"std": [2, 2, 2]}}, "as they are"),
        ("input_ids INT64 -1 -> y FP32 2", {"task": "embedding"}, "tokenizer"),
        (f"{PIXELS} -> y FP32 84 8400", {"task": "detection"} | STRETCH, "head: "),
        ("x BYTES 1 -> y FP32 84 8400", YOLO, "remove `head`"),
        (f"{PIXELS} -> y FP32 8400 85", YOLO, "which YOLO"),
        (f"{PIXELS} -> y FP32 84 6400", YOLO, "which YOLO"),
        (f"{PIXELS} -> y FP32 84 8400", YOLO | {"head": "yolov5"}, "do not fit yolov5"),
        (f"{PIXELS} -> y FP32 116 8400, z FP32 32 160 160", YOLO, "mask prototypes"),
        (f"{PIXELS} -> y FP32 84 8400", YOLO | {"task": "keypoint"}, "do not fit"),
        (f"{PIXELS} -> y FP32 84 8400", YOLO | {"task": "instance_segmentation"}, r"\[masks, height, width\]"),
        (f"{PIXELS} -> y FP32 100 92, z FP32 100 4", YOLO | {"head": "detr"}, "activation"),
        ("x BYTES 1 -> y FP32 -1 5", {"task": "detection"}, "labels BYTES"),
        ("x FP32 4 -> y BYTES 1", {"task": "text_generation"}, "'prompt'"),
    ],
)
def test_a_model_that_does_not_fit_is_reported_with_its_signature(model, table, message):
    with pytest.raises(Misfit, match=message) as raised:
        codec_for(model, **table)
    assert "; the model is (" in str(raised.value)


def test_a_codec_is_found_by_module_or_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "doubling.py").write_text(
        "import numpy, inferstream.codecs as c\n"
        "class Doubling(c.Codec):\n"
        "    def encode(self, input, params, load): return c.Sample({'x': numpy.float32([input])})\n"
        "    def decode(self, outputs, context): return outputs\n"
    )
    (metadata := tmp_path / "doubling-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: doubling\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[inferstream.codecs]\ntwice = doubling:Doubling\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("doubling:Doubling", "twice"):
        codec = codec_for("x FP32 1 -> y FP32 1", codec=name)
        good, bad = run(codec, lambda x: 2 * x, encoded(4, is_json=True), encoded("four"))
        assert (good["y"]["data"], bad.code) == ([8], "invalid_input")


SLIPS = {
    "must return Sample": {"x": np.float32([1])},
    "'x' as list": Sample({"x": [1]}),
    "'x' as float64; the model takes a NumPy array of float32": Sample({"x": np.ones(1)}),
    "unknown input 'X'": Sample({"X": np.float32([1])}),
    "`decode` returned None": Sample({"x": np.float32([1])}),
}


class Slipping(Codec):
    def encode(self, input, params, load):
        return SLIPS.get(input, Sample({"x": np.float32([1])}, input))

    def decode(self, outputs, context):
        return context and outputs


@pytest.mark.parametrize("cause", SLIPS)
def test_a_slip_in_a_codec_is_named_and_fails_its_request_alone(cause):
    codec = codec_for("x FP32 1 -> y FP32 1", codec=f"{__name__}:Slipping")
    bad, good = run(codec, lambda x: 2 * x, cause, encoded("fine", is_json=True))
    assert cause in bad.message
    assert good["y"] == {"datatype": "FP32", "shape": [1], "data": [2]}


def test_only_seeded_generation_is_repeatable():
    codec = codec_for("text_input BYTES 1, seed UINT64 1 optional -> text_output BYTES -1", task="text_generation")
    requests = (
        encoded({"prompt": "a"}),
        encoded({"prompt": "a", "seed": 0}),
        encoded({"prompt": "a"}, {"seed": 1}),
        encoded(5),
    )
    assert list(map(codec.is_repeatable, requests)) == [False, True, True, False]


def test_a_tensor_model_loads_no_image_or_text_library():
    program = (
        "import sys; from inferstream.codecs import check_config, ModelConfig; check_config(ModelConfig());"
        "print({'cv2', 'PIL', 'tokenizers'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("name", "cause"),
    [("", "file.py:name"), (":Anomoly", "has no 'Anomoly'; it has .*Anomaly"), (":Anomaly", "`full_scale` is missing")],
)
def test_a_slip_in_naming_a_codec_is_explained(name, cause):
    with pytest.raises(SetupError, match=cause):
        codec_for("x FP32 4 -> y FP32 4", codec=f"{ROOT}/examples/custom_codec/anomaly.py{name}")


def test_a_bare_tensor_for_a_model_of_images_is_named_as_such():
    codec = codec_for(f"{PIXELS} -> y FP32 4", task="classification", **STRETCH)
    (outcome,) = run(codec, lambda x: x, {"": [1, 2]})
    assert "a bare tensor was given" in outcome.message
