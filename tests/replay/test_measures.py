"""Two outputs compared, and times read."""

import time
from math import inf, nan

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco

from inferstream.codecs.compare import measure_for
from inferstream.config.models import ModelConfig
from inferstream.schemas import outputs as o
from inferstream.schemas.tensor import write_tensor
from inferstream.schemas.times import parse_time
from tests.codecs.kit import saved

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

SIZE = o.ImageSize(40, 30)
BOX = o.BoundingBox(0, 0, 10, 10)


def compare(task, a, b, tolerance=None):
    measure = measure_for(ModelConfig(task=task), tolerance)
    return measure.compare(a, b, measure.tolerance)


def rle(mask):
    flat = mask.T.ravel()
    edges = np.flatnonzero(np.diff(flat, prepend=False))
    return ",".join(map(str, np.diff([0, *edges, len(flat)])))


@pytest.mark.parametrize("seed", range(20))
def test_overlaps_are_those_of_pycocotools(seed):
    random = np.random.default_rng(seed)
    boxes = [[*random.integers(0, 8, 2), *random.integers(10, 20, 2)] for _ in range(2)]
    masks, wholes = [random.random((h, w)) < 0.9 for _, _, w, h in boxes], np.zeros((2, 30, 40), bool)
    for whole, mask, (x, y, w, h) in zip(wholes, masks, boxes, strict=True):
        whole[y : y + h, x : x + w] = mask
    encoded = [[coco.encode(np.asfortranarray(whole, np.uint8))] for whole in wholes]
    placed = [o.BoundingBox(*map(float, box)) for box in boxes]
    sides = {
        "detection": [o.Detections([o.DetectedObject("cat", 1, box)], SIZE) for box in placed],
        "instance_segmentation": [
            o.Instances([o.Instance(rle(mask), "cat", 1, box)], SIZE) for mask, box in zip(masks, placed, strict=True)
        ],
        "semantic_segmentation": [o.Stuffs([o.Stuff(rle(whole), "sky")], SIZE) for whole in wholes],
    }
    for task, (a, b) in sides.items():
        overlap = coco.iou(*(np.array(boxes, float)[:, None] if task == "detection" else encoded), [0])[0, 0]
        assert compare(task, a, b, 1).distance == pytest.approx(1 - overlap)
        assert compare(task, a, a)[:2] == (True, 0)


def tensors(values, dtype=np.float32):
    return {"y": write_tensor(np.array(values, dtype), False)}


def found(*categories):
    return o.Detections([o.DetectedObject(category, 1, BOX) for category in categories], SIZE)


def pose(x):
    return o.Poses([o.Pose([o.Keypoint(x, 1, 1)], 1, BOX)], SIZE)


def vector(*values):
    return o.Embedding(write_tensor(np.float32(values), True))


@pytest.mark.parametrize(
    ("task", "a", "b", "agrees", "distance"),
    [
        ("tensor", tensors([1, nan, inf]), tensors([1, nan, inf]), True, 0),
        ("tensor", tensors([1, 5]), tensors([1.5, 3]), False, 2),
        ("tensor", tensors([1, 5]), tensors([nan, 5]), False, inf),
        ("tensor", tensors([1]), tensors([[1]]), False, inf),
        ("tensor", tensors([1]), {}, False, inf),
        ("tensor", tensors([2**62], np.int64), tensors([2**62 + 1], np.int64), False, 1),
        ("tensor", tensors([0], np.uint8), tensors([255], np.uint8), False, 255),
        ("tensor", tensors([b"a"], object), tensors([b"b"], object), False, inf),
        ("tensor", {"own": [0.5, "a", None]}, {"own": [0.5005, "a", None]}, True, 0.0005),
        ("classification", o.Classification("cat", 0.9, []), o.Classification("cat", 0.5, []), True, 0.4),
        ("classification", o.Classification("cat", 0.5, []), o.Classification("dog", 0.5, []), False, 0.5),
        ("embedding", vector(1, 0), vector(3, 0), True, 0),
        ("embedding", vector(1, 0), vector(3, 4), False, 0.4),
        ("embedding", vector(1, 0), vector(0, 0), False, inf),
        ("detection", found(), found(), True, 0),
        ("detection", found("cat", "dog"), found("dog", "cat"), True, 0),
        ("detection", found("cat", "cat"), found("cat"), False, 1 / 3),
        ("detection", found(), found("cat"), False, 1),
        ("keypoint", pose(1), pose(1), True, 0),
        ("keypoint", pose(1), pose(9), False, 1),
        ("ocr", *(o.TextLines([o.TextLine(text, 1, BOX)], SIZE) for text in ("10", "1O")), False, 1),
        ("text_generation", o.GeneratedText("abcd"), o.GeneratedText("abc"), False, 0.25),
    ],
)
def test_each_task_is_judged_in_its_own_terms(task, a, b, agrees, distance):
    assert compare(task, a, b)[:2] == (agrees, pytest.approx(distance))


def test_generated_images_are_compared_by_pixel():
    black, grey = (o.GeneratedImages([saved(Image.new("RGB", (8, 8), (level,) * 3))]) for level in (0, 51))
    assert compare("text_to_image", black, grey)[:2] == (False, pytest.approx(0.2))


@pytest.fixture
def in_berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


NOON = 1_798_891_200  # date -d 2027-01-02T12:00Z +%s


@pytest.mark.parametrize(
    "text",
    [
        *["2027-01-02T12:00:00Z", "2027-01-02t12:00z", "2027-01-02 12:00 UTC", "2027-01-02T07:00-05:00"],
        *["2027-01-02 13:00:00 +0100", " 2027-01-02  13:00 ", "2027/1/2 13:00", "20270102T130000", "2027-01-02-12:00"],
        *["2h", "2H", "-2h", "2 hours ago", "1h60m", "120 min", "1798891200", "1798891200000"],
    ],
)
def test_times_are_read_as_people_type_them(in_berlin, text):
    assert parse_time(text, NOON + 7200) == NOON * 1000


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("2026-10-25 02:30", "came twice"),
        ("2027-03-28 02:30", "did not exist"),
        ("01/02/2027", "day or the month"),
        ("2027-01-02 12:00 CST", "CST is no offset"),
        ("14:00", "no date"),
        ("2", "no unit"),
        ("2M", "minutes or months"),
        ("2027-02-30", "not a time"),
        ("", "not a time"),
    ],
)
def test_an_ambiguous_time_names_the_cause(in_berlin, text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_time(text)
