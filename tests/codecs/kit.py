"""Runs a codec as the pipeline does, with a function in the model's place."""

import io
from pathlib import Path

import msgspec
import numpy as np
import skimage
from PIL import Image
from pycocotools import mask as coco

from inferstream.codecs import check_config, make_codec
from inferstream.config import parse
from inferstream.schemas.config import Limits
from inferstream.schemas.encoding import DECODE, ENCODE
from inferstream.schemas.job import Job
from inferstream.schemas.messages import ABSENT, Failure, Request
from inferstream.schemas.model_config import ModelConfig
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


def job(input, params=None, is_json=False):
    input, params = (msgspec.Raw(ENCODE[is_json](value)) if value is not None else ABSENT for value in (input, params))
    return Job(Request(input, params=params), is_json, 0, "model")


def run(codec, model, *requests):
    """Each request's output as a caller reads it, or its `Failure`. A request is a job, or the input of one."""
    jobs = [request if isinstance(request, Job) else job(request) for request in requests]
    for batch in codec.batches(jobs, np.empty):
        assert codec.model.out_of_bounds({name: tensor.shape for name, tensor in batch.inputs.items()}) is None
        outputs = model(**batch.inputs)
        if not isinstance(outputs, dict):
            outputs = {codec.model.outputs[0].name: outputs}
        lent = {name: np.array(tensor) for name, tensor in outputs.items()}
        codec.finish(batch, lent)
        for tensor in lent.values():  # Shared memory is reused.
            tensor[...] = 99
    return [
        j.outcome if isinstance(j.outcome, Failure) else DECODE[j.is_json](ENCODE[j.is_json](j.outcome)) for j in jobs
    ]


def fed(codec, request):
    """The first input that the model gets for one request, without the batch axis; or the request's `Failure`."""
    request = request if isinstance(request, Job) else job(request)
    batches = list(codec.batches([request], np.empty))
    return next(iter(batches[0].inputs.values()))[0] if batches else request.outcome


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
