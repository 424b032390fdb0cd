"""Bare engines' outputs, read back into the original's pixels."""

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco
from scipy.ndimage import gaussian_filter, map_coordinates
from scipy.special import expit, softmax

from inferstream.errors import SetupError
from tests.codecs.kit import blank, box, codec_for, encoded, read_rle, run, saved

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

CELLS = 84  # 8x8 + 4x4 + 2x2, for an input of 64x64
LAYOUTS = ["yolov5", "yolov8", "yolo_end_to_end"]
LABELS = ["0", "cat", "dog"]


def yolo_output(layout, objects, classes=3, extras=0):
    """From rows of left, top, right, bottom, score, class and extras."""
    rows = np.float32(objects).reshape(-1, 6 + extras)
    if layout == "yolo_end_to_end":
        return np.pad(rows, ((0, 50 - len(rows)), (0, 0)))
    boxes = np.hstack([(rows[:, :2] + rows[:, 2:4]) / 2, rows[:, 2:4] - rows[:, :2]])
    chances = np.eye(classes, dtype=np.float32)[rows[:, 5].astype(int)] * rows[:, 4:5]
    if layout == "yolov8":
        return np.pad(np.hstack([boxes, chances, rows[:, 6:]]), ((0, CELLS - len(rows)), (0, 0))).T
    table = np.hstack([boxes, np.sqrt(rows[:, 4:5]), np.sqrt(chances), rows[:, 6:]])
    return np.pad(table, ((0, 3 * CELLS - len(rows)), (0, 0)))


def serve(outputs, *requests, task="detection", head="yolo", resize="letterbox", **table):
    """Runs a model of 64x64 pixels that gives the same `outputs` for every picture."""
    types = {"float32": "FP32", "float16": "FP16", "int32": "INT32"}
    specs = ", ".join(f"{name} {types[t.dtype.name]} {' '.join(map(str, t.shape))}" for name, t in outputs.items())
    codec = codec_for(f"x FP32 3 64 64 -> {specs}", task=task, head=head, image={"resize": resize}, **table)
    return run(codec, lambda x: {name: np.stack([t] * len(x)) for name, t in outputs.items()}, *requests)


@pytest.mark.parametrize("resize", ["stretch", "crop", "letterbox"])
@pytest.mark.parametrize(("format", "orientation"), [("PNG", 1), ("JPEG", 1), ("JPEG", 6), ("JPEG", 3), ("PNG", 8)])
def test_a_box_maps_back_to_the_upright_original(resize, format, orientation):
    picture = np.zeros((371, 1011), np.uint8)
    picture[50:250, 400:640] = 255
    stored = np.rot90(picture, {1: 0, 6: 1, 3: 2, 8: 3}[orientation])

    def find_white(x):
        # Partly covered pixels tell where an edge lies within them.
        white = x[0, 0]
        (left, width), (top, height) = [
            ((line * (np.arange(64) + 0.5)).sum() / line.sum() - line.sum() / 2, line.sum())
            for line in (white.max(0), white.max(1))
        ]
        return yolo_output("yolov8", [left, top, left + width, top + height, 0.9, 1])[None]

    image = {"resize": resize} | ({"fill": 0} if resize == "letterbox" else {})
    table = {"task": "detection", "head": "yolo", "image": image}
    codec = codec_for(f"x FP32 3 64 64 -> y FP32 7 {CELLS}", **table)
    (answer,) = run(codec, find_white, {"image": saved(Image.fromarray(stored), format, orientation)})
    assert answer["image"] == {"width": 1011, "height": 371}
    assert box(answer["objects"][0]) == pytest.approx([400, 50, 240, 200], abs=2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_yolo_layouts_are_recognised_and_parameters_stay_with_their_request(layout, dtype):
    objects = [[-4, 20, 8, 60, 0.5, 0], [10, 20, 30, 40, 0.9, 2], [40, 20, 50, 30, 0.1, 1], [0, 0, 64, 10, 0.8, 1]]
    params = None, {"min_score": 0.05}, {"classes": ["cat", 0], "min_score": 0.05}, {"top_k": 1}, {"classes": ["cow"]}
    requests = [encoded(blank(128, 64), p) for p in params]
    *answers, unknown = serve({"y": yolo_output(layout, objects).astype(dtype)}, *requests, labels=LABELS)
    categories = [[found["category"] for found in answer["objects"]] for answer in answers]
    assert categories == [["dog", "0"], ["dog", "0", "cat"], ["0", "cat"], ["dog"]]
    assert [box(found) for found in answers[0]["objects"]] == [[20, 8, 40, 40], [0, 8, 16, 56]]
    assert [found["score"] for found in answers[0]["objects"]] == pytest.approx([0.9, 0.5], abs=2e-3)
    assert (unknown.code, "'cow'" in unknown.message) == ("invalid_input", True)


def test_a_layout_guessed_from_a_variable_shape_is_confirmed_by_the_response():
    def answer(dims, output):
        codec = codec_for(f"x UINT8 3 64 64 -> y FP32 {dims}", task="detection", head="yolo")
        return run(codec, lambda x: output[None], blank(64, 64))[0]

    row = [1, 1, 9, 9, 0.9, 0]
    assert box(answer("7 -1", yolo_output("yolov8", row))["objects"][0]) == [1, 1, 8, 8]
    assert "which YOLO" in answer("50 -1", yolo_output("yolo_end_to_end", row)).message


@pytest.mark.parametrize("iou", [0, 0.2, 0.6, 1])
def test_suppression_is_greedy_within_each_class(iou):
    random = np.random.default_rng(1)
    boxes = np.hstack([random.uniform(0, 30, (80, 2)), random.uniform(10, 30, (80, 2))])
    scores, classes = np.linspace(0.99, 0.3, 80), random.integers(0, 3, 80)
    overlaps, kept = coco.iou(boxes, boxes, [0] * 80), []
    for index in range(80):
        if all(overlaps[index, better] <= iou for better in kept if classes[better] == classes[index]):
            kept.append(index)
    rows = random.permutation(np.column_stack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:], scores, classes]))
    (answer,) = serve({"y": yolo_output("yolov8", rows)}, encoded(blank(64, 64), {"iou": iou}))
    np.testing.assert_allclose([box(found) for found in answer["objects"]], boxes[kept], atol=0.02)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("column", [0, 4])
def test_nan_is_an_error_and_not_an_empty_picture(layout, column):
    row = [1, 1, 9, 9, 0.9, 0]
    row[column] = np.nan
    assert serve({"y": yolo_output(layout, row)}, blank(64, 64))[0].code == "invalid_output"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_poses(layout):
    output = yolo_output(layout, [10, 20, 30, 40, 0.9, 0, 12, 22, 0.75, 28, 38, 0.25], classes=1, extras=6)
    found, nothing = serve({"y": output}, blank(128, 64), encoded(blank(128, 64), {"min_score": 1}), task="keypoint")
    assert found["objects"][0]["keypoints"] == [{"x": 24, "y": 12, "v": 0.75}, {"x": 56, "y": 44, "v": 0.25}]
    assert box(found["objects"][0]) == [20, 8, 40, 40]
    assert nothing["objects"] == []


def smooth(seed, *shape):
    return gaussian_filter(np.random.default_rng(seed).normal(size=shape), (0, 1.5, 1.5)).astype(np.float32)


def enlarged(plane, width, height):
    """A plane that spans a square letterbox, interpolated at the centre of each pixel of a landscape picture."""
    y, x = (np.mgrid[:height, :width] + 0.5) * len(plane) / width
    return map_coordinates(plane, [y + len(plane) * (1 - height / width) / 2 - 0.5, x - 0.5], order=1, mode="nearest")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [32, 200, 1280])
def test_instance_masks_cover_their_boxes(layout, width):
    prototypes, weights = smooth(2, 5, 16, 16), np.float32([[1, -2, 0.5, 0, 1], [0, 1, 1, -1, 0], [0, 0, 0, 0, 0]])
    rows = np.hstack(
        [[[-3, 10, 70, 60, 0.9, 1], [20.3, 21.7, 41.2, 39.9, 0.8, 2], [5, 20, 5.1, 20.1, 0.7, 0]], weights]
    )
    outputs = {"output1": prototypes, "output0": yolo_output(layout, rows, extras=5)}
    (answer,) = serve(outputs, blank(width, width // 2), task="instance_segmentation", labels=LABELS)
    assert [found["category"] for found in answer["objects"]] == ["cat", "dog", "0"]
    for found, mix in zip(answer["objects"], weights, strict=True):
        left, top, across, down = map(int, box(found))
        expected = enlarged(np.tensordot(mix, prototypes, 1), width, width // 2)[top : top + down, left : left + across]
        assert (read_rle(found["rle"], across, down) == (expected > 0)).mean() > 0.9995
    assert box(answer["objects"][0]) == [0, 0, width, width // 2]


def stuffs(answer):
    return {stuff["category"]: read_rle(stuff["rle"], **answer["image"]) for stuff in answer["stuffs"]}


@pytest.mark.parametrize("width", [48, 1024])
def test_semantic_masks_divide_the_picture_between_them(width):
    logits, request = smooth(3, 3, 16, 16), blank(width, width // 2)
    table = {"task": "semantic_segmentation", "head": "logits", "labels": LABELS}
    everything, cats = map(stuffs, serve({"y": logits}, request, encoded(request, {"classes": ["cat"]}), **table))
    expected = np.argmax([enlarged(plane, width, width // 2) for plane in logits], 0)
    assert (sum(everything.values()) == 1).all()
    for index, label in enumerate(LABELS):
        assert (everything[label] == (expected == index)).mean() > 0.9995
    assert list(cats) == ["cat"]
    assert stuffs(serve({"y": logits.transpose(1, 2, 0)}, request, **table)[0]).keys() == everything.keys()


def test_a_map_of_classes_and_what_a_crop_left_out():
    table = {"task": "semantic_segmentation", "head": "logits"}
    (answer,) = serve({"y": np.int32([[0, 1, 1], [0, 1, 0]])}, blank(3, 2), resize="stretch", **table)
    assert answer["stuffs"] == [{"rle": "0,2,3,1", "category": "0"}, {"rle": "2,3,1", "category": "1"}]
    (answer,) = serve({"y": np.int32([[7]])}, blank(8, 4), resize="crop", **table)
    assert answer["stuffs"] == [{"rle": "8,16,8", "category": "7"}]


def test_efficient_nms_reads_only_the_counted_rows_in_any_order_of_outputs():
    outputs = {
        "a": np.float32([[10, 20, 30, 40], [1, 17, 2, 18], [9, 19, 19, 29]]),
        "b": np.int32([2, 0, 1]),
        "num_dets": np.int32([2]),
        "c": np.float32([0.5, 0.125, 0.75]),
    }
    (answer,) = serve(outputs, blank(128, 64), head="efficient_nms", labels=LABELS)
    found = [(found["category"], found["score"], box(found)) for found in answer["objects"]]
    assert found == [("dog", 0.5, [20, 8, 40, 40]), ("0", 0.125, [2, 2, 2, 2])]


def test_detr_with_softmax_and_with_sigmoid():
    logits, boxes = np.float32([[-1, 4, 1, -2], [-1, -1, -1, 5]]), np.float32([[0.5, 0.25, 0.2, 0.1]] * 2)
    outputs, table = {"logits": logits, "pred_boxes": boxes}, {"head": "detr", "resize": "stretch"}
    ((found,),) = (answer["objects"] for answer in serve(outputs, blank(200, 100), labels=LABELS, **table))
    assert (found["category"], found["score"]) == ("cat", pytest.approx(softmax(logits[0])[1]))
    assert box(found) == [80, 20, 40, 10]
    (answer,) = serve(outputs, blank(200, 100), activation="sigmoid", **table)
    assert [found["category"] for found in answer["objects"]] == ["3", "1", "2"]
    assert [found["score"] for found in answer["objects"]] == pytest.approx(expit([5, 4, 1]))


@pytest.mark.parametrize(
    ("best", "table", "text"),
    [
        ([1, 1, 0, 1, 2], {"blank": "first"}, "aab"),
        ([0, 0, 2, 0, 1], {"blank": "last"}, "aab"),
        ([1, 3, 3, 2], {"blank": "first", "append_space": True}, "a b"),
        ([0, 0], {"blank": "first"}, None),
    ],
)
def test_ctc_merges_repeats_and_drops_blanks(best, table, text):
    logits = 3 * np.eye(2 + len(table), dtype=np.float32)[best]
    (answer,) = serve({"y": logits}, blank(90, 20), task="ocr", head="ctc", labels=["a", "b"], **table)
    expected = [(text, pytest.approx(softmax(logits[0]).max()), [0, 0, 90, 20])] if text else []
    assert [(line["text"], line["score"], box(line)) for line in answer["objects"]] == expected


def test_a_ctc_dictionary_keeps_its_space_and_must_match_the_model(tmp_path):
    (tmp_path / "characters.txt").write_text("a\n \nb\n")
    table = {"task": "ocr", "head": "ctc", "labels": str(tmp_path / "characters.txt"), "blank": "first"}
    (answer,) = serve({"y": np.eye(4, dtype=np.float32)}, blank(9, 9), **table)
    assert answer["objects"][0]["text"] == "a b"
    with pytest.raises(SetupError, match=r"^labels: .* 4 classes, but the model has 5.*append_space"):
        serve({"y": np.eye(5, dtype=np.float32)}, **table)
