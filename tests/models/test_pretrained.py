"""Real pretrained models behind Kafka and Triton, against the pipelines that they were published with.

Run with `make test-models`. Each test prints the agreement that it measured.
"""

import hashlib
import json
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from inferstream.local.cache import cached
from inferstream.local.models import minilm_onnx, resnet_onnx
from tests.codecs.kit import IMAGENET, box
from tests.codecs.signatures import DECOUPLED, VLLM_TENSORS
from tests.harness import load_model
from tests.models.references import SIZES

pytestmark = [pytest.mark.models, pytest.mark.timeout(900)]

SCRIPT = Path(__file__).with_name("references.py")
PYTHON = os.environ.get("REFERENCE_PYTHON", SCRIPT.parents[2] / ".venv-models/bin/python")
ONNX_MODEL = Path(find_spec("inferstream.local.onnx_model").origin)
PHOTOGRAPHS = (
    "astronaut.png camera.png chelsea.png coffee.png coins.png grass.png hubble_deep_field.jpg motorcycle_left.png "
    "retina.jpg rocket.jpg"
)

# Greedy generation that sends each token's bytes as they come, whole characters or not.
GPT2 = """
import json, os
import numpy as np
import onnxruntime
import triton_python_backend_utils as pb

class TritonPythonModel:
    def initialize(self, args):
        folder = os.path.dirname(__file__)
        self.session = onnxruntime.InferenceSession(folder + "/model.onnx")
        with open(folder + "/tokens.json") as file:
            self.prompts, self.pieces = json.load(file)

    def execute(self, requests):
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy()[0] for tensor in request.inputs()}
            ids, sender = list(self.prompts[inputs["text_input"].decode()]), request.get_response_sender()
            for _ in range(json.loads(inputs["sampling_parameters"])["max_tokens"]):
                given = {"input_ids": np.int64([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}
                ids.append(int(self.session.run(None, given)[0][0, -1].argmax()))
                piece = np.array([bytes.fromhex(self.pieces[ids[-1]])], object)
                sender.send(pb.InferenceResponse([pb.Tensor("text_output", piece)]))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@pytest.fixture(scope="module")
def folder():
    data = Path(find_spec("skimage").origin).with_name("data")

    def record(into):
        subprocess.run([PYTHON, SCRIPT, into, *(data / name for name in PHOTOGRAPHS.split())], check=True)

    return cached(f"references-{hashlib.sha256(SCRIPT.read_bytes()).hexdigest()[:12]}", record)


def tokens(*names):
    return dict.fromkeys(("input_ids", "attention_mask", *names), ("INT64", [-1]))


@pytest.fixture(scope="module")
def service(folder, triton, deploy_for_module):
    models = {}

    def add(name, onnx, inputs, outputs, **table):
        version = triton.repository / name / "1"
        version.mkdir(parents=True)
        (version / "model.onnx").symlink_to(onnx)
        outputs = {output: ("FP32", dims) for output, dims in outputs.items()}
        load_model(triton, name, inputs, outputs, ONNX_MODEL.read_text(), max_batch=4)
        models[name] = table

    def hub(task, name, *keys):
        return {"task": task} | dict.fromkeys(keys, name)

    resnet = hub("classification", "microsoft/resnet-50", "image", "labels")
    add("resnet", resnet_onnx(50), {"pixels": ("FP32", [3, 224, 224])}, {"logits": [1000]}, **resnet)
    stretch = {"triton_model": "resnet", "image": {"resize": "stretch"} | IMAGENET}
    models["stretch"] = resnet | stretch
    detr = hub("detection", "facebook/detr-resnet-50", "image", "labels") | {"head": "detr"}
    pixels = {"pixel_values": ("FP32", [3, -1, -1])}
    add("detr", folder / "detr.onnx", pixels, {"logits": [100, 92], "pred_boxes": [100, 4]}, **detr)
    dinov2 = hub("embedding", "facebook/dinov2-small", "image") | {"pooling": "cls"}
    add("dinov2", folder / "dinov2.onnx", pixels, {"last_hidden_state": [257, 384]}, **dinov2)
    minilm = hub("embedding", "sentence-transformers/all-MiniLM-L6-v2", "tokenizer")
    add("minilm", minilm_onnx(), tokens("token_type_ids"), {"last_hidden_state": [-1, 384]}, **minilm)
    models["prompted"] = minilm | {"triton_model": "minilm", "tokenizer": str(folder / "prompted")}
    sst2 = hub("classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "labels")
    add("sentiment", folder / "sentiment.onnx", tokens(), {"logits": [2]}, tokenizer=str(folder / "sst2"), **sst2)
    reranker = hub("classification", "cross-encoder/ms-marco-MiniLM-L6-v2", "tokenizer") | {"activation": "none"}
    add("reranker", folder / "reranker.onnx", tokens("token_type_ids"), {"logits": [1]}, **reranker)

    characters = folder / "characters.txt"
    line = {"resize": "fit", "align": "start", "fill": 128, "channels": "bgr", "mean": [0.5] * 3, "std": [0.5] * 3}
    ocr = {"task": "ocr", "head": "ctc", "labels": str(characters), "blank": "first", "append_space": True}
    ocr["bounds"] = [{"x": {"min": [3, 48, 320], "max": [3, 48, 2048]}}]
    output = json.loads((folder / "ocr-output.json").read_bytes())
    add("ocr", folder / "ocr.onnx", {"x": ("FP32", [3, 48, -1])}, output, image=line, **ocr)

    (version := triton.repository / "gpt2/1").mkdir(parents=True)
    (version / "model.onnx").symlink_to(folder / "distilgpt2.onnx")
    (version / "tokens.json").symlink_to(folder / "tokens.json")
    load_model(triton, "gpt2", *VLLM_TENSORS, GPT2, max_batch=0, config=DECOUPLED)
    models["gpt2"] = {"task": "text_generation"}

    service = deploy_for_module(models=models)
    service.requests = service.create_topic(f"{service.name}.large", config={"max.message.bytes": str(2**24)})
    service.tables["topics"]["requests"] = [service.requests]
    service.write_config()
    service.start()
    return service


def expected(folder, name):
    return json.loads((folder / f"{name}.json").read_bytes())


def ask(service, model, inputs, **params):
    replies = service.ask_all([{"model": model, "input": input, "params": params} for input in inputs])
    assert [reply.body.get("error") for reply in replies] == [None] * len(replies)
    return [reply["output"] for reply in replies]


def files(folder, names):
    return [{"image": (folder / name).read_bytes()} for name in names]


def vectors(answers):
    return np.stack([np.frombuffer(answer["embedding"]["data"], np.float32) for answer in answers])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("model", ["resnet", "stretch"])
def test_resnet_agrees_with_transformers(service, folder, model, size):
    recorded = expected(folder, "resnet")[model]
    references = {name: top for name, top in recorded.items() if name.startswith(size)}
    answers = ask(service, model, files(folder / "photographs", references), top_k=10)
    same, errors = 0, []
    for (first, second), answer in zip(references.values(), answers, strict=True):
        same += answer["category"] == first["label"]
        errors.append(abs(next(e["score"] for e in answer["top"] if e["category"] == first["label"]) - first["score"]))
        assert answer["category"] == first["label"] or first["score"] - second["score"] < 0.03
    print(f"\n{model} {size}: same class {same}/{len(answers)}; score off by {np.mean(errors):.4f} / {max(errors):.4f}")
    assert np.mean(errors) < 0.005


def test_detr_agrees_with_transformers(service, folder):
    references, score_errors, box_errors = expected(folder, "detr"), [], []
    answers = ask(service, "detr", files(folder / "photographs", references), min_score=0.3)
    for objects, answer in zip(references.values(), answers, strict=True):
        size = np.tile([answer["image"]["width"], answer["image"]["height"]], 2)
        for label, score, corners in (found for found in objects if found[1] > 0.8):
            left, top, right, bottom = np.clip(corners, 0, size)
            distance, ours = min(
                ((abs(np.subtract(box(found), [left, top, right - left, bottom - top])) / size).max(), found["score"])
                for found in answer["objects"]
                if found["category"] == label
            )
            score_errors.append(abs(ours - score))
            box_errors.append(distance)
        assert sum(found["score"] > 0.8 for found in answer["objects"]) <= len(objects)
    print(f"\n{len(box_errors)} objects; score off by at most {max(score_errors):.4f}, box by {max(box_errors):.2%}")
    assert max(score_errors) < 0.05
    assert np.median(box_errors) < 0.001
    assert max(box_errors) < 0.02


def test_dinov2_agrees_with_transformers(service, folder):
    references = expected(folder, "dinov2")
    ours, theirs = vectors(ask(service, "dinov2", files(folder / "photographs", references))), [*references.values()]
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    print(f"\ncosine at least {cosines.min():.4f}")
    assert cosines.min() > 0.99


@pytest.mark.parametrize("model", ["minilm", "prompted"])
def test_minilm_agrees_with_sentence_transformers(service, folder, model):
    texts, theirs = zip(*expected(folder, model), strict=True)
    answers = ask(service, model, [{"text": text} for text in texts])
    print(f"\nvalues off by at most {abs(vectors(answers) - theirs).max():.1e}")
    np.testing.assert_allclose(vectors(answers), theirs, atol=1e-5)
    assert ["truncated" in answer for answer in answers] == [len(text) > 1000 for text in texts]


def test_text_classification_agrees_with_transformers(service, folder):
    texts, theirs = zip(*expected(folder, "sentiment"), strict=True)
    answers = ask(service, "sentiment", [{"text": text} for text in texts])
    assert [answer["category"] for answer in answers] == [answer["label"] for answer in theirs]
    assert [answer["score"] for answer in answers] == pytest.approx([answer["score"] for answer in theirs], abs=1e-4)
    pairs, logits = zip(*expected(folder, "reranker"), strict=True)
    answers = ask(service, "reranker", [{"text": text, "text_pair": pair} for text, pair in pairs])
    assert [answer["score"] for answer in answers] == pytest.approx(logits, abs=1e-3)


def test_line_recognition_agrees_with_rapidocr(service, folder):
    references = expected(folder, "ocr")
    lines = [answer["objects"][0] for answer in ask(service, "ocr", files(folder, references))]
    texts, scores = zip(*references.values(), strict=True)
    print(f"\n{texts}; score off by at most {abs(np.subtract([line['score'] for line in lines], scores)).max():.4f}")
    assert tuple(line["text"] for line in lines) == texts
    assert [line["score"] for line in lines] == pytest.approx(scores, abs=0.05)  # It resizes with OpenCV.


def test_a_streamed_generation_is_what_transformers_generates(service, folder):
    references, before = expected(folder, "distilgpt2"), len(service.replies())
    requests = [{"model": "gpt2", "input": {"prompt": p, "output_len": 16, "stream": True}} for p in references]
    for final, text in zip(service.ask_all(requests), references.values(), strict=True):
        *partials, _ = [reply["output"]["text"] for reply in service.replies()[before:] if reply.key == final.key]
        print(f"\n{len(partials)} pieces of {text!r}")
        assert final["output"]["text"] == text
        assert "".join(partials) == text.removesuffix("\ufffd")  # The last token may end within a character.
