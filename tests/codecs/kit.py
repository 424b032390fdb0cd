"""Runs a codec as the pipeline does, with a function in the model's place."""

import io
from pathlib import Path

import msgspec
import numpy as np
import skimage
from PIL import Image
from pycocotools import mask as coco

from inferstream.codecs import check_config, make_codec
from inferstream.codecs.base import Call
from inferstream.config.loading import parse
from inferstream.config.models import ModelConfig
from inferstream.schemas.batch import Requests, Row
from inferstream.schemas.encoding import DECODE, ENCODE
from inferstream.schemas.limits import Limits
from inferstream.schemas.messages import ABSENT, Failure
from inferstream.schemas.signature import Signature, TensorSpec

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}


def signature(text, max_batch=8, **more):
    """From text such as "x FP32 3 224 224, mask INT64 -1 optional -> y FP32 10"."""

    def spec(name, datatype, *rest):
        return TensorSpec(name, datatype, tuple(int(n) for n in rest if n != "optional"), "optional" in rest)

    inputs, outputs = (tuple(spec(*tensor.split()) for tensor in side.split(",")) for side in text.split("->"))
    return Signature(inputs, outputs, max_batch, **more)


def codec_for(model, limits=None, **table):
    config = parse(table, ModelConfig, Path.cwd())
    check_config(config)
    return make_codec(config, signature(model) if isinstance(model, str) else model, limits or Limits())


def encoded(input, params=None, is_json=False):
    input, params = (msgspec.Raw(ENCODE[is_json](value)) if value is not None else ABSENT for value in (input, params))
    return Row(input=input, params=params, is_json=is_json)


def batch_of(requests):
    """Each is a `Row`, or the input of one."""
    return Requests.of([each if isinstance(each, Row) else encoded(each) for each in requests])


def calls(codec, *requests):
    return [step for step in codec.encode_batch(batch_of(requests), np.empty) if isinstance(step, Call)]


def run(codec, model, *requests):
    """Each request's output as a caller reads it, or its `Failure`."""
    batch, results = batch_of(requests), {}
    for step in codec.encode_batch(batch, np.empty):
        if not isinstance(step, Call):
            results[step.row] = step.failure
            continue
        assert codec.model.out_of_bounds({name: tensor.shape for name, tensor in step.inputs.items()}) is None
        outputs = model(**step.inputs)
        if not isinstance(outputs, dict):
            outputs = {codec.model.outputs[0].name: outputs}
        lent = {name: np.array(tensor) for name, tensor in outputs.items()}
        decoded = codec.decode_batch(step, lent, [0] * len(step.rows))
        for tensor in lent.values():  # Shared memory is reused.
            tensor[...] = 99
        results |= dict(zip(step.rows, decoded.outputs, strict=True))
    return [
        results[at] if isinstance(results[at], Failure) else DECODE[is_json](ENCODE[is_json](results[at]))
        for at, is_json in enumerate(batch.are_json)
    ]


def fed(codec, request):
    """The first input that the model gets for one request, without the batch axis; or the request's `Failure`."""
    (step,) = codec.encode_batch(batch_of([request]), np.empty)
    return next(iter(step.inputs.values()))[0] if isinstance(step, Call) else step.failure


def photograph(name="chelsea.png", size=None):
    image = Image.open(Path(skimage.__file__).parent / "data" / name).convert("RGB")
    return image.resize(size, Image.Resampling.BICUBIC) if size else image


def saved(image, format="PNG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def blank(width, height):
    return {"image": saved(Image.new("RGB", (width, height)))}


def read_rle(rle, width, height):
    counts = [int(count) for count in rle.split(",")]
    assert sum(counts) == width * height
    assert all(counts[1:])
    return coco.decode(coco.frPyObjects({"counts": counts, "size": [height, width]}, height, width)).astype(bool)


def box(found):
    return [found["bounding_box"][key] for key in ("left", "top", "width", "height")]


def write_tokenizer(folder):
    """A BERT-like tokenizer of the words a, b and c, which states a wrong length as many real ones do."""
    vocabulary = {token: index for index, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b", "c"])}
    tokenizer = {
        "version": "1.0",
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    (folder / "tokenizer.json").write_bytes(msgspec.json.encode(tokenizer))
    return folder
