"""Exports pretrained models to ONNX, and records what their own pipelines answer.

It runs in `.venv-models`, apart from inferstream, since transformers needs another version of tokenizers:

    python references.py FOLDER PHOTOGRAPH...
"""

import json
import os
import shutil
import sys
from pathlib import Path

SIZES = {"own": None, "640x480": (640, 480), "1920x1080": (1920, 1080), "4032x3024": (4032, 3024)}
TEXTS = [
    "The cat sleeps on the warm windowsill.",
    "  Kafka delivers each record at least once. ",
    "What a dull and pointless film",
    "Größe, naïveté, 東京 and 🙂",
    "",
    "A marvellous story, told at length. " * 120,
]
PAIRS = [("How many people live in Berlin?", answer) for answer in ("Berlin has 3.5 million people.", TEXTS[-1])]
LINES = ["Hello, world", "Invoice 20481: total 1,099.00", "bookkeeper", "Every request gets an answer, in order"]
PROMPTS = ["The quick brown fox", "東京は日本の", "Once upon a time"]


def write_photographs(folder, sources):
    """Each photograph, and its mirrored middle, as a JPEG of each size."""
    from PIL import Image, ImageOps

    folder.mkdir()
    for source in sources:
        whole = Image.open(source).convert("RGB")
        for view, image in (("whole", whole), ("middle", ImageOps.mirror(ImageOps.crop(whole, min(whole.size) // 8)))):
            for label, size in SIZES.items():
                resized = image.resize(size, Image.Resampling.LANCZOS) if size else image
                resized.save(folder / f"{label}_{view}_{Path(source).stem}.jpg", quality=90)
    return {path.name: path for path in sorted(folder.iterdir())}


def export(model, path, inputs, outputs):
    """`inputs` and `outputs` name each tensor's variable axes after the first."""
    import torch

    class Named(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *tensors):
            result = self.model(**dict(zip(inputs, tensors, strict=True)))
            return tuple(result[name] for name in outputs)

    variable = {name: axes for name, (_, axes) in inputs.items()} | outputs
    torch.onnx.export(
        Named().eval(),
        tuple(example for example, _ in inputs.values()),
        path,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes={name: {0: "batch"} | axes for name, axes in variable.items()},
        dynamo=False,
    )


def tokens(encoded):
    return {name: (tensor, {1: "tokens"}) for name, tensor in encoded.items()}


def resnet(folder, photographs):
    from transformers import ViTImageProcessorPil, pipeline

    classify = pipeline("image-classification", "microsoft/resnet-50")
    answers = {"resnet": {name: classify(str(path), top_k=2) for name, path in photographs.items()}}
    # ViT's processor stretches, with Pillow's bilinear filter.
    own = classify.image_processor
    classify.image_processor = ViTImageProcessorPil(image_mean=own.image_mean, image_std=own.image_std)
    return answers | {"stretch": {name: classify(str(path), top_k=2) for name, path in photographs.items()}}


def detr(folder, photographs):
    import torch
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModelForObjectDetection

    name = "facebook/detr-resnet-50"
    processor = AutoImageProcessor.from_pretrained(name)
    model = AutoModelForObjectDetection.from_pretrained(name, attn_implementation="eager")
    inputs = {"pixel_values": (torch.rand(1, 3, 320, 480), {2: "height", 3: "width"})}
    export(model, folder / "detr.onnx", inputs, {"logits": {}, "pred_boxes": {}})
    answers = {}
    for name in ("own_whole_coffee", "640x480_whole_chelsea", "4032x3024_whole_astronaut", "own_whole_motorcycle_left"):
        image = Image.open(photographs[f"{name}.jpg"])
        outputs = model(**processor(image, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, 0.5, [image.size[::-1]])
        labels = [model.config.id2label[index] for index in found["labels"].tolist()]
        answers[f"{name}.jpg"] = list(zip(labels, found["scores"].tolist(), found["boxes"].tolist(), strict=True))
    return answers


def dinov2(folder, photographs):
    import torch
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModel

    processor = AutoImageProcessor.from_pretrained("facebook/dinov2-small")
    model = AutoModel.from_pretrained("facebook/dinov2-small")
    export(model, folder / "dinov2.onnx", {"pixel_values": (torch.rand(2, 3, 224, 224), {})}, {"last_hidden_state": {}})
    return {
        name: model(**processor(Image.open(path), return_tensors="pt")).pooler_output[0].tolist()
        for name, path in photographs.items()
        if name.startswith("1920x1080_whole")
    }


def minilm(folder, photographs):
    from sentence_transformers import SentenceTransformer

    vectors = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(TEXTS)
    return list(zip(TEXTS, vectors.tolist(), strict=True))


def prompted(folder, photographs):
    from sentence_transformers import SentenceTransformer

    options = {"prompts": {"query": "query: "}, "default_prompt_name": "query", "truncate_dim": 128}
    SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", **options).save(str(folder / "prompted"))
    return list(zip(TEXTS, SentenceTransformer(str(folder / "prompted")).encode(TEXTS).tolist(), strict=True))


def sentiment(folder, photographs):
    from transformers import pipeline

    classify = pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    example = classify.tokenizer(TEXTS[:3], padding=True, return_token_type_ids=False, return_tensors="pt")
    answers = [(text, classify(text, truncation=True)[0]) for text in TEXTS]
    classify.tokenizer.save_pretrained(folder / "sst2")  # This model was published without a tokenizer.json.
    export(classify.model, folder / "sentiment.onnx", tokens(example), {"logits": {}})
    return answers


def reranker(folder, photographs):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    model = AutoModelForSequenceClassification.from_pretrained(name)
    encoded = AutoTokenizer.from_pretrained(name)(PAIRS, padding=True, truncation=True, return_tensors="pt")
    export(model, folder / "reranker.onnx", tokens(encoded), {"logits": {}})
    return list(zip(PAIRS, model(**encoded).logits[:, 0].tolist(), strict=True))


def ocr(folder, photographs):
    import onnxruntime
    import rapidocr
    from PIL import Image, ImageDraw, ImageFont

    (source,) = Path(rapidocr.__file__).parent.glob("models/*rec*.onnx")
    shutil.copy(source, folder / "ocr.onnx")
    session = onnxruntime.InferenceSession(source)
    (output,) = session.get_outputs()
    (folder / "ocr-output.json").write_text(json.dumps({output.name: [-1, output.shape[2]]}))
    characters = session.get_modelmeta().custom_metadata_map["character"]
    (folder / "characters.txt").write_text(characters, encoding="utf-8")
    read, answers = rapidocr.RapidOCR(), {}
    for index, line in enumerate(LINES):
        font = ImageFont.load_default(20 + 14 * index)
        image = Image.new("RGB", (int(font.getlength(line)) + 12, int(font.size * 1.4)), "ivory")
        ImageDraw.Draw(image).text((6, 2), line, "navy", font)
        image.save(path := folder / f"line{index}.{'png' if index % 2 else 'jpg'}")
        result = read(path, use_det=False, use_cls=False)
        answers[path.name] = result.txts[0], float(result.scores[0])
    return answers


def distilgpt2(folder, photographs):
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False, attn_implementation="eager")
    answers = {}
    for prompt in PROMPTS:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        generated = model.generate(ids, max_new_tokens=16, do_sample=False)[0, ids.shape[1] :]
        answers[prompt] = tokenizer.decode(generated, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    example = tokens({"input_ids": ids, "attention_mask": ids.new_ones(ids.shape)})
    export(model, folder / "distilgpt2.onnx", example, {"logits": {1: "tokens"}})
    # What a server needs to take these prompts, and to send each token's bytes.
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    pieces = [bytes(map(byte_of.get, token)).hex() for token in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))]
    (folder / "tokens.json").write_text(json.dumps([{prompt: tokenizer.encode(prompt) for prompt in PROMPTS}, pieces]))
    return answers


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import torch

    torch.set_grad_enabled(False)
    folder = Path(sys.argv[1])
    photographs = write_photographs(folder / "photographs", sys.argv[2:])
    for reference in (resnet, detr, dinov2, minilm, prompted, sentiment, reranker, ocr, distilgpt2):
        (folder / f"{reference.__name__}.json").write_text(json.dumps(reference(folder, photographs)))
