"""Whether ResNet-50 answers the same for our pixels of a JPEG as for Pillow's. It prints docs/images.md's figures."""

import io
from collections import defaultdict

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from scipy.special import softmax

from inferstream.local.models import resnet_onnx
from tests.codecs.kit import IMAGENET, codec_for, fed
from tests.models.crops import as_jpeg, windows

pytestmark = [pytest.mark.models, pytest.mark.timeout(3600)]

COUNT = 500
SIZES = [(640, 480), (1280, 720), (1920, 1080), (4032, 3024)]


def stretched(image):
    return image.resize((224, 224), Image.Resampling.BILINEAR)


def cropped(image):
    width = 256 * image.width // image.height
    left = (width - 224) // 2
    return image.resize((width, 256), Image.Resampling.BICUBIC).crop((left, 16, left + 224, 240))


TABLES = {stretched: {"resize": "stretch"}, cropped: {"resize": "crop", "shortest_edge": 256, "filter": "bicubic"}}


@pytest.fixture(scope="module")
def classify():
    session = onnxruntime.InferenceSession(resnet_onnx(50))

    def probabilities(pixels):
        tensor = np.float32((pixels / 255 - IMAGENET["mean"]) / IMAGENET["std"]).transpose(2, 0, 1)
        return softmax(session.run(None, {"pixels": tensor[None]})[0][0])

    return probabilities


@pytest.mark.parametrize("size", SIZES, ids=str)
def test_the_default_keeps_the_top_class_and_its_score(classify, size):
    codecs = {
        (prepare, fast): codec_for("x UINT8 224 224 3 -> y FP32 2", task="classification", image=table | {"fast": fast})
        for prepare, table in TABLES.items()
        for fast in (False, True)
    }
    same, gaps, enlarged = defaultdict(int), defaultdict(list), 0
    for window in windows(size, COUNT):
        file = as_jpeg(window, size)
        enlarged += window.shape[1] < size[0]
        image = Image.open(io.BytesIO(file))
        references = {prepare: classify(np.asarray(prepare(image))) for prepare in TABLES}
        for way, codec in codecs.items():
            ours, theirs = classify(fed(codec, {"image": file})), references[way[0]]
            same[way] += ours.argmax() == theirs.argmax()
            gaps[way].append(abs(ours[theirs.argmax()] - theirs.max()))
    print(f"\n{size}: {enlarged} of {COUNT} crops were enlarged")
    for (prepare, fast), gap in gaps.items():
        print(f"{prepare.__name__}, {fast=}: {same[prepare, fast]}; {np.mean(gap):.4f} / {max(gap):.3f}")
    for prepare in TABLES:
        assert same[prepare, False] >= 0.995 * COUNT
        assert np.mean(gaps[prepare, False]) <= 0.01
