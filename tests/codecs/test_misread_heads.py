"""Outputs that have the shape of a head and another meaning, and settings that a head has no use for."""

import numpy as np
import pytest

from inferstream.errors import SetupError
from tests.codecs.kit import blank, codec_for, encoded, run
from tests.codecs.test_heads import LAYOUTS, serve, yolo_output

PICTURE, BOX = blank(64, 64), [10, 20, 30, 40, 0.9, 0]
POINTS = np.arange(5, 29).reshape(12, 2)


def complaint(output, **table):
    (answer,) = serve({"y": output}, PICTURE, **table)
    assert answer.code == "invalid_output"
    return answer.message


def pose(layout, values, classes=1, row=BOX):
    return yolo_output(layout, [*row, *values.ravel()], classes, values.size)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_twelve_points_of_two_values_are_not_eight_of_three(layout):
    assert "keypoint_values = 2" in complaint(pose(layout, POINTS), task="keypoint")
    (answer,) = serve({"y": pose(layout, POINTS)}, PICTURE, task="keypoint", keypoint_values=2)
    assert [[point["x"], point["y"]] for point in answer["objects"][0]["keypoints"]] == POINTS.tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_twelve_points_of_three_values_are_not_eighteen_of_two(layout):
    visible = np.column_stack([POINTS, np.linspace(0.01, 1, 12)])
    assert "keypoint_values" in complaint(pose(layout, visible), task="keypoint", keypoint_values=2)


@pytest.mark.parametrize("layout", ["yolov5", "yolov8"])
@pytest.mark.parametrize("found", [0, 1, 3])
def test_the_further_classes_of_a_pose_model_are_not_a_point(layout, found):
    output = pose(layout, np.float32([[12, 22, 0.5]]), 4, [*BOX[:5], found])
    (output.T if layout == "yolov8" else output)[-1, 5 if layout == "yolov8" else 6] = 1e-4  # as a sigmoid gives
    assert "labels" in complaint(output, task="keypoint")
    (answer,) = serve({"y": output}, PICTURE, task="keypoint", labels=list("abcd"))
    assert answer["objects"][0]["keypoints"] == [{"x": 12, "y": 22, "v": 0.5}]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_boxes_in_fractions_of_the_input(layout):
    """Ultralytics' RT-DETR gives [300, 6]: centre and size in 0..1, score and class."""
    assert "fractions" in complaint(yolo_output(layout, [0.2, 0.3, 0.5, 0.6, 0.9, 0]), resize="stretch")


def test_a_score_is_not_a_class():
    """Six values are also those of a one-class YOLOv5."""
    assert "whole" in complaint(yolo_output("yolo_end_to_end", [*BOX[:5], 0.8]), head="yolo_end_to_end")


@pytest.mark.parametrize("layout", ["yolov5", "yolov8"])
@pytest.mark.parametrize("elsewhere", [-0.3, 1.4])
def test_the_angle_of_an_oriented_box_is_not_a_class(layout, elsewhere):
    output = yolo_output(layout, [[*BOX, 0.95], [*BOX[:4], 0, 0, elsewhere]], extras=1)
    assert "oriented" in complaint(output)
    with pytest.raises(SetupError, match="labels"):
        serve({"y": output}, labels=["a", "b", "c"])


PIXELS, FILES = "x UINT8 3 64 64 -> ", "x BYTES 1 -> "
DETECTION_ENSEMBLE = FILES + "boxes FP32 -1 5, labels BYTES -1"
KEYPOINT_ENSEMBLE = FILES + "points FP32 -1 17 3, boxes FP32 -1 4, scores FP32 -1"
OCR_ENSEMBLE = FILES + "boxes FP32 -1 4, texts BYTES -1"
NMS = PIXELS + "count INT32 1, boxes FP32 9 4, scores FP32 9, classes INT32 9"


@pytest.mark.parametrize(
    ("model", "table", "params"),
    [
        (PIXELS + "y FP32 50 6", {"task": "detection", "head": "yolo"}, {"iou": 0.45}),
        (NMS, {"task": "detection", "head": "efficient_nms"}, {"iou": 0}),
        (
            PIXELS + "logits FP32 9 3, boxes FP32 9 4",
            {"task": "detection", "head": "detr", "activation": "softmax"},
            {"iou": 0.5},
        ),
        (DETECTION_ENSEMBLE, {"task": "detection"}, {"iou": 0.5}),
        (DETECTION_ENSEMBLE, {"task": "detection", "labels": ["cat"]}, {"classes": ["cow"]}),
        (KEYPOINT_ENSEMBLE, {"task": "keypoint"}, {"classes": [0]}),
        (OCR_ENSEMBLE, {"task": "ocr"}, {"min_score": 0.5}),
    ],
)
def test_a_parameter_that_would_do_nothing(model, table, params):
    [name] = params
    (answer,) = run(codec_for(model, **table), None, encoded(PICTURE, params))
    assert (answer.code, name[:5] in answer.message) == ("invalid_input", True)
    with pytest.raises(SetupError, match=f"^params: .*{name[:5]}"):
        codec_for(model, params=params, **table)


@pytest.mark.parametrize(("model", "task"), [(KEYPOINT_ENSEMBLE, "keypoint"), (OCR_ENSEMBLE, "ocr")])
def test_labels_for_an_ensemble_without_classes(model, task):
    with pytest.raises(SetupError, match=r"^labels: "):
        codec_for(model, task=task, labels=["a"])
