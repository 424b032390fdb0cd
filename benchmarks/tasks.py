"""Workloads of pictures and texts, with references in Pillow, NumPy and tokenizers."""

import random
import re
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, Truncation

from benchmarks import engines, pictures
from benchmarks.rig import Model
from benchmarks.workloads import Workload, require, require_close, values_of
from inferstream.local.cache import cache_root
from inferstream.local.models import minilm_onnx
from inferstream.store import Store


@dataclass(frozen=True, kw_only=True)
class Pictures(Workload):
    variants: int = 61
    size: tuple[int, int] = (640, 480)
    file: str = "JPEG"
    all_different: bool = False
    """Whether each request's JPEG file carries a comment of its own, so that no cache can know it."""

    def picture(self, variant: int) -> bytes:
        return pictures.picture(variant, self.size, self.file)

    def input(self, variant: int) -> dict[str, Any]:
        return {"image": self.picture(variant)}

    def input_of(self, number: int) -> Any:
        if not self.all_different:
            return super().input_of(number)
        file = self.picture(number % self.variants)
        return {"image": file[:2] + b"\xff\xfe\x00\x0a" + number.to_bytes(8) + file[2:]}


@dataclass(frozen=True, kw_only=True)
class Classification(Pictures):
    """A 224x224 classifier of 1,000 classes."""

    uint8: bool = False
    fast: bool = False

    @property
    def model(self) -> Model:
        pixels = ("UINT8", [224, 224, 3]) if self.uint8 else ("FP32", [3, 224, 224])
        return Model(f"classifier-{pixels[0]}", "classifier", 32, {"pixels": pixels}, {"logits": ("FP32", [1000])})

    @property
    def table(self) -> dict[str, Any]:
        scaling = {} if self.uint8 else {"mean": pictures.MEAN, "std": pictures.STD}
        return {"task": "classification", "image": {"resize": "stretch", "fast": self.fast, **scaling}}

    @property
    def rival_settings(self) -> dict[str, str]:
        batch = 32 if self.size[0] < 1000 else 4  # 32 large pictures would be most of a run
        return {"WORKLOAD": "image", "UINT8": "yes" if self.uint8 else "", "BATCH": str(batch)}

    def verify(self, variant: int, output: Any) -> None:
        # Decoders and filters differ by a level or two in 255, which may swap two classes that are nearly tied.
        expected = _log_probabilities(self.picture(variant), self.uint8)
        chosen = expected[int(output["category"])]
        require(chosen > expected.max() - 0.15, "wrong class")
        require(abs(np.log(output["score"]) - chosen) < 0.15, "wrong score")


@dataclass(frozen=True, kw_only=True)
class ClassificationByHash(Classification):
    """The pictures lie in a folder, and requests name them."""

    def tables(self, requests: str, replies: str) -> dict[str, Any]:
        return super().tables(requests, replies) | {"store": {"url": str(cache_root() / "benchmark-store")}}

    def input(self, variant: int) -> dict[str, Any]:
        return {"ref": Store(str(cache_root() / "benchmark-store")).put(self.picture(variant))}


@cache
def _log_probabilities(file: bytes, uint8: bool) -> np.ndarray:
    pixels = pictures.stretched(file)
    logits = engines.classifier((pixels if uint8 else pictures.normalized(pixels))[None])["logits"][0]
    return logits - np.logaddexp.reduce(logits)


@dataclass(frozen=True, kw_only=True)
class Yolo(Pictures):
    """A 640x640 engine of 80 classes that sees 10 objects in each picture, 8 times each."""

    masks: bool = False

    @property
    def model(self) -> Model:
        name, outputs = "yolo", {"output0": ("FP32", [84, 8400])}
        if self.masks:
            name, outputs = "yolo_masks", {"output0": ("FP32", [116, 8400]), "output1": ("FP32", [32, 160, 160])}
        return Model(name, name, engines.YOLO_BATCH, {"images": ("FP32", [3, 640, 640])}, outputs)

    @property
    def table(self) -> dict[str, Any]:
        task = "instance_segmentation" if self.masks else "detection"
        return {"task": task, "head": "yolov8", "image": {"resize": "letterbox"}}

    @property
    def rival_settings(self) -> dict[str, str]:
        return {"WORKLOAD": "yolo", "BATCH": "2"}  # its fastest

    def verify(self, variant: int, output: Any) -> None:
        pixels, scale, margin = pictures.letterboxed(self.picture(variant))
        expected = engines.objects(pixels[None])[0]
        objects = sorted(output["objects"], key=lambda item: int(item["category"]))
        require([int(item["category"]) for item in objects] == list(engines.CATEGORIES), "wrong objects")
        for item, (x, y, width, height, score, *coefficients) in zip(objects, expected, strict=True):
            box = [item["bounding_box"][side] for side in ("left", "top", "width", "height")]
            placed = np.array([x - width / 2 - margin[0], y - height / 2 - margin[1], width, height]) / scale
            require_close(np.array(box), placed, 2 + 1 / scale)
            require(abs(item["score"] - score) < 0.01, "wrong score")
            if self.masks:
                _verify_mask(item["rle"], box, np.float32(coefficients), scale, margin)


def _verify_mask(rle: str, box: list[int], coefficients: np.ndarray, scale: float, margin: tuple[int, int]) -> None:
    left, top, width, height = map(int, box)
    left, top, side = left + round(margin[0] / scale), top + round(margin[1] / scale), round(640 / scale)
    plane = Image.fromarray(np.tensordot(coefficients, engines.prototypes()[0], 1))
    expected = np.asarray(plane.resize((side, side), Image.Resampling.BILINEAR))[
        top : top + height, left : left + width
    ]
    counts = [int(count) for count in rle.split(",")]
    mask = np.repeat(np.arange(len(counts)) % 2, counts).reshape(width, height).T
    require(np.mean(mask == (expected > 0)) > 0.97, "wrong mask")


@dataclass(frozen=True, kw_only=True)
class Embedding(Workload):
    """Sentences of Python's manual, for a model with MiniLM's tokenizer and its one vector of 384 for each token."""

    variants: int = 1009

    @property
    def model(self) -> Model:
        inputs = dict.fromkeys(["input_ids", "attention_mask"], ("INT64", [-1]))
        return Model("encoder", "encoder", 64, inputs, {"last_hidden_state": ("FP32", [-1, 384])})

    @property
    def table(self) -> dict[str, Any]:
        return {"task": "embedding", "tokenizer": str(self._tokenizer_file.parent)}

    @property
    def rival_settings(self) -> dict[str, str]:
        return {"WORKLOAD": "text", "TOKENIZER": str(self._tokenizer_file), "BATCH": "32"}  # its fastest

    def input(self, variant: int) -> dict[str, Any]:
        return {"text": self._sentences[variant]}

    def verify(self, variant: int, output: Any) -> None:
        ids = np.array(self._tokenizer.encode(self._sentences[variant]).ids)
        mean = engines.encoder(ids, None)["last_hidden_state"].mean(0)
        require_close(values_of(output["embedding"]), mean / np.linalg.norm(mean))

    @cached_property
    def _sentences(self) -> list[str]:
        paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
        sentences = {
            s for paragraph in paragraphs for s in re.findall(r"(?:^|(?<=\. ))[A-Z][^|=>*]{20,}?\.(?= |$)", paragraph)
        }
        return random.Random(0).sample(sorted(sentences), self.variants)

    @cached_property
    def _tokenizer_file(self) -> Path:
        return minilm_onnx().with_name("tokenizer.json")

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = Tokenizer.from_file(str(self._tokenizer_file))
        tokenizer.padding, tokenizer.truncation = None, Truncation(256)
        return tokenizer.compile()
