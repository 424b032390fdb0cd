"""However many pixels a small file declares, a real worker stays within its bound on memory."""

import re
import zlib
from itertools import repeat
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from inferstream.schemas.units import MiB
from tests.codecs.kit import saved
from tests.codecs.pictures import in_one_scan_for_each_colour, png, with_bad_scan_header
from tests.harness import load_model

LIMIT = 128 * MiB
GREY = 200
MEAN = 'return {"y": np.stack([inputs["x"].mean((1, 2, 3))] * 2, 1).astype(np.float32)}'


def flat(mode, megapixels):
    side = int((megapixels * 1e6) ** 0.5)
    return Image.new("L", (side, side), GREY).convert(mode)


def kinds(megapixels):
    """Each way of decoding, by the bytes that it takes for a pixel."""
    yield saved(flat("L", megapixels), compress_level=1)
    yield saved(flat("L", megapixels), "GIF", disposal=2)
    yield saved(flat("L", megapixels), "TIFF", 6, compression="tiff_adobe_deflate", strip_size=2**30)
    for mode in ("RGB", "RGBA"):
        yield saved(flat(mode, megapixels), "PNG", 6, compress_level=1)
    yield saved(flat("RGB", megapixels), "TIFF", 6, compression="tiff_adobe_deflate", strip_size=2**30)
    yield saved(flat("RGB", megapixels), "WEBP", lossless=True, method=0, quality=0)
    yield saved(flat("RGB", megapixels), "JPEG", progressive=True, subsampling=0)
    yield saved(flat("CMYK", megapixels), "JPEG", progressive=True)
    yield in_one_scan_for_each_colour(saved(Image.new("L", flat("L", megapixels).size, 128), "JPEG"))


@pytest.fixture(scope="module")
def service(triton, deploy_for_module):
    load_model(triton, "grey_level", {"x": ("UINT8", [64, 64, 3])}, {"y": ("FP32", [2])}, MEAN, max_batch=2)
    table = {"task": "classification", "activation": "none", "triton_model": "grey_level"}
    service = deploy_for_module(limits={"memory": "128MiB"}, models={"a": table, "b": table})
    service.requests = service.create_topic(f"{service.name}.large", config={"max.message.bytes": str(2**23)})
    service.tables["topics"]["requests"] = [service.requests]
    service.write_config()
    service.start()
    return service


def ask_within_limit(service, files):
    """The grey level that the model saw in each file, or the error."""
    status = Path(f"/proc/{service.workers[0].pid}/status")
    if not hasattr(service, "idle"):
        service.idle = kibibytes(status, "VmRSS")
    replies = service.ask_all([{"model": "ab"[n % 2], "input": {"image": file}} for n, file in enumerate(files)])
    assert (kibibytes(status, "VmHWM") - service.idle) * 1024 < LIMIT
    return [reply.body.get("error") or reply["output"]["score"] for reply in replies]


def kibibytes(status, name):
    return int(re.search(rf"{name}:\s+(\d+)", status.read_text())[1])


def test_a_picture_that_would_not_fit_is_refused_with_the_limit_to_raise(service):
    files = [png(10_900, 10_900, repeat(bytes(10_900 * 4), 10_900), colour_type=6)]
    files += [png(1, 3_000_000, repeat(b"\0", 3_000_000)), png(30_000_000, 1, [bytes(30_000_000)])]
    files += [saved(flat("L", 100), "GIF", disposal=2), *list(kinds(20))[3:]]
    for error in ask_within_limit(service, files):
        assert error["code"] == "too_large"
        assert "`limits.memory`" in error["message"]


@pytest.mark.parametrize("megapixels", [2.5, 5, 9])
def test_pictures_near_the_limit_take_turns(service, megapixels):
    answers = ask_within_limit(service, list(kinds(megapixels)) * 3)
    assert all(answer["code"] == "too_large" for answer in answers if isinstance(answer, dict))
    assert answers[0] == GREY
    assert megapixels > 2.5 or set(answers) == {GREY, 128}


def test_a_jpeg_too_large_to_decode_whole_is_decoded_at_a_fraction_of_its_size(service):
    file = saved(flat("RGB", 50), "JPEG", 6)
    assert ask_within_limit(service, [file, with_bad_scan_header(file)] * 2) == [GREY] * 4


def test_compressed_text_is_not_unpacked_without_end(service):
    text = zlib.compress("🙂".encode() + bytes(1_000_000))
    file = png(1, 1, [b"\0"], chunks=[(b"iTXt", b"key%d\0\1\0\0\0" % n + text) for n in range(60)])
    assert {error["code"] for error in ask_within_limit(service, [file] * 6)} == {"invalid_input"}


def test_files_that_grow_when_they_are_converted_do_not_pile_up(triton, deploy):
    body = 'return {"y": np.float32([[len(file), 0] for file in inputs["x"][:, 0]])}'
    load_model(triton, "file_size", {"x": ("BYTES", [1])}, {"y": ("FP32", [2])}, body, max_batch=32)
    table = {"task": "classification", "activation": "none", "triton_model": "file_size"}
    service = deploy(limits={"memory": "128MiB"}, models={"a": table, "b": table})
    service.start()
    noise = np.random.default_rng(0).integers(0, 256, (400, 500, 3), np.uint8)
    file = saved(Image.fromarray(noise).resize((1800, 1400)), "JPEG", 6, quality=30)
    assert min(ask_within_limit(service, [file] * 40)) > 10 * len(file)
