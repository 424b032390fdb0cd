"""Every task through real Kafka, one real worker and real Triton."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from PIL import Image, ImageDraw

from inferstream.config.loading import load_config
from tests.codecs import signatures
from tests.codecs.kit import blank, box, codec_for, read_rle, run, saved, signature, write_tokenizer
from tests.docs import ROOT, blocks
from tests.harness import load_model, unload_model, write_model

EXAMPLE = ROOT / "examples/custom_codec/inferstream.toml"
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


@pytest.fixture(scope="module")
def service(triton, deploy_for_module, tmp_path_factory):
    models = {}

    def add(name, model, settings=(), **table):
        write_model(triton.repository, f"codec_{name}", *model, **dict(settings))
        models[name] = {"triton_model": f"codec_{name}"} | table

    unbatched, tokenizer = {"max_batch": 0}, str(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))
    for task, model in signatures.ENSEMBLES.items():
        add(task, model, task=task)
    add("classifier", signatures.CLASSIFIER, task="classification")
    (triton.repository / "codec_classifier/labels.txt").write_text("a\nn01:cat:tabby\nc\n")
    add(
        "yolo",
        signatures.YOLO_SEGMENTER,
        unbatched,
        task="instance_segmentation",
        head="yolo",
        image={"resize": "letterbox"},
    )
    letterbox = {"resize": "letterbox"}
    add("yolov5", signatures.YOLO_V5, task="detection", head="yolo", image=letterbox)
    add("pose", signatures.YOLO_POSE, task="keypoint", head="yolo", image=letterbox)
    add("nms", signatures.EFFICIENT_NMS, task="detection", head="efficient_nms", image=letterbox)
    add("segformer", signatures.SEGFORMER, task="semantic_segmentation", head="logits", image=letterbox)
    add("gpt2", signatures.FASTER_TRANSFORMER, {"max_batch": 1}, task="text_generation")
    add("trtllm", signatures.TENSORRT_LLM, {"max_batch": 128}, task="text_generation", params={"output_len": 20})
    add("vllm", signatures.VLLM, unbatched | {"config": signatures.DECOUPLED}, task="text_generation")
    add("llmapi", signatures.LLM_API, unbatched | {"config": signatures.DECOUPLED}, task="text_generation")
    accumulating = {"config": f"{signatures.DECOUPLED} {signatures.ACCUMULATING}"}
    add("bls", signatures.TENSORRT_LLM_BLS, unbatched | accumulating, task="text_generation")
    add("diffusion", signatures.DIFFUSION, unbatched, task="text_to_image")
    add(
        "sentences",
        signatures.TOKEN_VECTORS,
        task="embedding",
        tokenizer=tokenizer,
        max_tokens=200,
        pooling="mean",
        normalize=False,
    )
    example = load_config(EXAMPLE).models["autoencoder"]
    add("own", signatures.AUTOENCODER, codec=str(example.codec), options=example.options)
    names = [table["triton_model"] for table in models.values()]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(partial(load_model, triton), names))
    service = deploy_for_module(models=models)
    service.start()
    yield service
    service.workers[0].stop(5)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(partial(unload_model, triton), names))


def ask(service, model, *inputs, params=None, **options):
    """The output of each input, or its error."""
    replies = service.ask_all([{"model": model, "input": input, "params": params} for input in inputs], **options)
    return [reply.body.get("output") or reply["error"] for reply in replies]


BOX = {"bounding_box": {"left": 1, "top": 2, "width": 3, "height": 6}}
POINTS = [{"x": 0, "y": 0, "v": 0}] + [{"x": 2, "y": 3, "v": 1}] * 16


@pytest.mark.parametrize(
    ("task", "key", "found"),
    [
        ("detection", "objects", {"category": "0", "score": 0.5} | BOX),
        ("keypoint", "objects", {"keypoints": POINTS, "score": 0.5} | BOX),
        ("ocr", "objects", {"text": "é", "score": -1} | BOX),
        ("instance_segmentation", "objects", {"rle": "0,18", "category": "dog", "score": 0.5} | BOX),
        ("semantic_segmentation", "stuffs", {"rle": "2,3,1", "category": "sky"}),
    ],
)
def test_an_ensembles_padding_is_dropped_whatever_shares_the_batch(service, task, key, found):
    for widths in ([5, 25, 15, 5, 35] * 4, [5] * 12):
        *answers, bad = ask(service, task, *(blank(width, 9) for width in widths), {"image": b"GIF89a"})
        assert answers == [{key: [found] * (width // 10), "image": {"width": width, "height": 9}} for width in widths]
        assert bad["code"] == "invalid_input"


@pytest.mark.parametrize(
    ("params", "count"), [({"top_k": 2}, 2), ({"min_score": 0.6}, 0), ({"classes": ["cat"]}, 0), ({"classes": [0]}, 3)]
)
def test_parameters_filter_an_ensembles_objects(service, params, count):
    assert len(ask(service, "detection", blank(30, 9), params=params)[0]["objects"]) == count


def test_an_ensembles_outputs_that_disagree_are_an_error_and_may_be_named():
    codec = codec_for("x BYTES 1 -> a FP32 -1, b BYTES -1, c FP32 4", task="ocr", tensors={"boxes": "c"})
    outputs = {"a": [[0.5]], "b": np.array([[b"hi"]], object), "c": [[[1, 2, 3, 6]]]}
    assert run(codec, lambda x: outputs, blank(9, 9))[0]["objects"] == [{"text": "hi", "score": 0.5} | BOX]
    assert run(codec, lambda x: outputs | {"a": [[0.5, 0.5]]}, blank(9, 9))[0].code == "invalid_output"


def test_tritons_label_file_names_the_classes(service):
    (answer,) = ask(service, "classifier", blank(9, 9), params={"top_k": 2})
    assert [entry["category"] for entry in answer["top"]] == ["n01:cat:tabby", "c"]
    assert answer["score"] == pytest.approx(np.exp(3) / np.exp([1, 2, 3]).sum())


def test_a_yolo_mask_lies_where_the_object_is_in_the_upright_photograph(service):
    picture = Image.new("L", (900, 1600))
    ImageDraw.Draw(picture).ellipse((100, 700, 499, 1399), 255)
    file = saved(picture.transpose(Image.Transpose.ROTATE_90), "JPEG", 6)
    for answer in ask(service, "yolo", *[{"image": file}] * 3):
        (found,) = answer["objects"]
        left, top, width, height = map(int, box(found))
        assert (found["category"], found["score"], answer["image"]) == ("15", 0.75, {"width": 900, "height": 1600})
        assert box(found) == pytest.approx([100, 700, 400, 700], abs=6)
        drawn = np.asarray(picture)[top : top + height, left : left + width] > 0
        assert (read_rle(found["rle"], width, height) == drawn).mean() > 0.98


def test_bare_engines_answer_in_the_originals_pixels(service):
    found = {"score": 0.5, "bounding_box": {"left": 5, "top": 10, "width": 10, "height": 20}}
    for model in ("yolov5", "nms"):
        answers = ask(service, model, *[blank(320, 160)] * 5)
        assert [answer["objects"] for answer in answers] == [[{"category": "2"} | found]] * 5
    (pose,) = ask(service, "pose", blank(320, 160))[0]["objects"]
    points = pose.pop("keypoints")
    assert (pose, len(points), points[0]) == (found, 17, {"x": 6, "y": 15, "v": 1})
    (scene,) = ask(service, "segformer", blank(2, 4))
    assert scene["stuffs"] == [{"rle": "0,2,2,2,2", "category": "2"}, {"rle": "2,2,2,2", "category": "9"}]


def test_texts_of_many_lengths_get_their_own_vectors(service):
    counts = np.random.default_rng(0).integers(0, 198, 60).tolist()
    for count, answer in zip(counts, ask(service, "sentences", *({"text": "a " * n} for n in counts)), strict=True):
        assert np.frombuffer(answer["embedding"]["data"], np.float32) == pytest.approx(
            [(5 + 4 * count) / (count + 2)] * 384
        )


def test_a_language_model_is_bound_by_position(service):
    full = {
        "prompt": "hi",
        "output_len": 7,
        "stop_words_list": ["a,b", "c"],
        "bad_words_list": "x,y",
        "topk": 3,
        "seed": 9,
    }
    answers = ask(service, "gpt2", {"prompt": "hi"}, full, {"prompt": "hi", "top_p": 0.5}, full | {"output_len": -1})
    plain, given = (list(json.loads(answer["text"]).items()) for answer in answers[:2])
    names = list(signatures.FASTER_TRANSFORMER[0])
    assert dict(plain) == {name: [[v]] for name, v in zip(names, ["hi", 100, "", "", 1, 0], strict=True)}
    assert dict(given) == {name: [[v]] for name, v in zip(names, ["hi", 7, "x,y", '"a,b",c', 3, 9], strict=True)}
    assert "no input for `top_p`" in answers[2]["message"]
    assert "output_len" in answers[3]["message"]


def test_tensorrt_llm_gets_one_prompt_a_call_by_name(service):
    inputs = [{"prompt": str(n), "stop_words_list": 'a,"b,c"', "temperature": 0.5, "seed": n} for n in range(4)]
    for n, answer in enumerate(ask(service, "trtllm", *inputs, params={"stream": True})):
        assert json.loads(answer["text"]) == {
            "text_input": [[str(n)]],
            "max_tokens": [[20]],
            "stop_words": [["a", "b,c"]],
            "exclude_input_in_output": [[True]],
            "temperature": [[0.5]],
            "seed": [[n]],
            "stream": [[False]],
        }


def test_vllm_gets_its_parameters_as_json_and_streams_only_when_asked(service):
    before = len(service.replies())
    (answer,) = ask(service, "vllm", {"prompt": "tell", "stop_words_list": ["."]}, params={"topk": 5, "seed": 1})
    assert json.loads(answer["text"]) == {"max_tokens": 100, "stop": ["."], "top_k": 5, "seed": 1}
    assert len(service.replies()) == before + 1


def test_streams_keep_characters_whole_and_a_long_one_holds_up_no_other(service, triton):
    service.send({"model": "vllm", "input": {"prompt": "wait"}}, key=b"slow")
    prompts = [f"聪 {number} 🙂" for number in range(8)]
    finals = service.ask_all([{"model": "vllm", "input": {"prompt": p}, "params": {"stream": True}} for p in prompts])
    so_far = service.replies()
    for prompt, final in zip(prompts, finals, strict=True):
        *partials, last = [reply for reply in so_far if reply.key == final.key]
        assert [(reply["sequence"], reply["output"]["text"]) for reply in partials] == list(enumerate(prompt))
        assert last["output"] == {"text": prompt}
    assert b"slow" not in [reply.key for reply in so_far]
    (triton.repository / "codec_vllm/go").touch()
    assert service.replies(len(so_far) + 1)[-1]["output"] == {"text": "wait"}


@pytest.mark.parametrize("model", ["llmapi", "bls"])
def test_tensorrt_llm_is_known_to_repeat_the_text_so_far(service, model):
    (final,) = service.ask_all([{"model": model, "input": {"prompt": "The fox ran", "stream": True}}])
    texts = [reply["output"]["text"] for reply in service.replies() if reply.key == final.key]
    assert texts == ["The", " fox", " ran", "The fox ran"]


def test_a_model_that_repeats_the_text_so_far():
    model = signature("text_input BYTES 1 -> text_output BYTES -1", decoupled=True)
    codec = codec_for(model, task="text_generation", cumulative=True)
    responses = ({"text_output": np.array([text.encode()], object)} for text in ("a", "a \ufffd", "a 聪", "a 聪!"))
    pieces = []
    assert codec.decode_stream(responses, True, pieces.append).text == "a 聪!"
    assert [piece.text for piece in pieces] == ["a", " ", "聪", "!"]


def test_generated_images_keep_their_shape_and_are_clamped(service):
    inputs = {"prompt": "a"}, {"prompt": "a", "samples": 2, "steps": 50, "cfg_scale": 99.6, "seed": 0, "format": "png"}
    default, chosen = (
        [Image.open(io.BytesIO(file)) for file in a["images"]] for a in ask(service, "diffusion", *inputs)
    )
    assert [(image.format, image.size) for image in default + chosen] == [("JPEG", (24, 16))] + [("PNG", (24, 16))] * 2
    assert default[0].getpixel((0, 0)) == pytest.approx((10, 7, 255), abs=2)
    assert chosen[1].getpixel((0, 0)) == (50, 100, 0)


def test_the_example_codec(service):
    assert blocks("custom-codecs.md", "toml")[0] in EXAMPLE.read_text()
    inputs = [{"readings": readings} for readings in ([10, 20, 30, 40], [10, 20, 30, 100], [1, 2, 3, 400], [1])]
    normal, odd, beyond, short = ask(service, "own", *inputs, encoding="json")
    assert normal == {"error": 0, "is_anomaly": False}
    assert odd == {"error": pytest.approx(0.6), "is_anomaly": True}
    assert (beyond["message"], short["code"]) == ("a reading is beyond the sensor's range", "invalid_input")
