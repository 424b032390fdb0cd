"""The benchmark's checker accepts right replies and no others, so that no figure rests on wrong work."""

import json

import msgpack
import numpy as np
import pytest

from benchmarks import engines, pictures
from benchmarks.checker import check
from benchmarks.rig import Record
from benchmarks.tasks import Classification, Yolo
from benchmarks.workloads import Floats, WrongReplyError

COUNT = 6


def right_replies(workload):
    """Answers the records as they were sent, without the checker's own references."""
    is_json = workload.encoding == "json"
    for number in range(COUNT):
        value, key, headers = workload.record(number)
        request = json.loads(value) if is_json else msgpack.unpackb(value)
        x = np.float32(request["input"]["x"]) if is_json else np.frombuffer(request["input"]["x"]["data"], "<f4")
        y = engines.linear(x[None])["y"][0]
        output = {"y": {"datatype": "FP32", "shape": [4], "data": y.tolist() if is_json else y.tobytes()}}
        body = {"id": request["id"], "status": "ok", "model": request["model"], "version": "1", "output": output}
        yield {"body": body, "key": key, "headers": headers, "topic": 0}


def check_replies(workload, replies):
    encode = (lambda body: json.dumps(body).encode()) if workload.encoding == "json" else msgpack.packb
    check(workload, COUNT, [(r["topic"], Record(encode(r["body"]), r["key"], r["headers"])) for r in replies])


@pytest.mark.parametrize("encoding", ["msgpack", "json"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda replies: replies.pop(), "1 of 6 requests have no reply"),
        (lambda replies: replies.append(replies[0]), "a second reply"),
        (lambda replies: replies[5]["body"].update(output=replies[4]["body"]["output"]), "wrong values"),
        (lambda replies: replies[5]["body"]["output"]["y"].update(shape=[1, 4]), "wrong values"),
        (lambda replies: replies[5]["body"].update(id="r4"), "wrong id"),
        (lambda replies: replies[5]["body"].update(status="error"), "wrong status"),
        (lambda replies: replies[5].update(key=b"k6"), "no request has this key"),
        (lambda replies: replies[5].update(key=None), "reply None"),
        (lambda replies: replies[5].update(headers=None), "wrong header"),
        (lambda replies: replies[5].update(topic=1), "wrong topic"),
        (lambda replies: replies[5].update(body=7), "Expected `object`"),
    ],
)
def test_a_wrong_reply_is_caught(encoding, damage, message):
    workload = Floats(count=COUNT, variants=3, encoding=encoding)
    replies = list(right_replies(workload))
    check_replies(workload, replies)
    damage(replies)
    with pytest.raises(WrongReplyError, match=message):
        check_replies(workload, replies)


def test_no_picture_passes_with_the_class_of_another():
    workload, outputs = Classification(count=COUNT), []
    for variant in range(COUNT):
        pixels = pictures.normalized(pictures.stretched(workload.picture(variant)))
        odds = np.exp(engines.classifier(pixels[None])["logits"][0])
        outputs.append({"category": str(odds.argmax()), "score": odds.max() / odds.sum()})
    assert_only_its_own_passes(workload, outputs)


def test_no_picture_passes_with_the_boxes_of_another():
    workload, outputs = Yolo(count=COUNT), []
    for variant in range(COUNT):
        seen = engines.objects(pictures.letterboxed(workload.picture(variant))[0][None])[0]
        objects = [
            {
                "category": str(category),
                "score": score,
                "bounding_box": {"left": x - w / 2, "top": y - h / 2 - 80, "width": w, "height": h},
            }
            for category, (x, y, w, h, score) in zip(engines.CATEGORIES, seen[:, :5], strict=True)
        ]
        outputs.append({"objects": objects})
    assert_only_its_own_passes(workload, outputs)


def assert_only_its_own_passes(workload, outputs):
    for variant, output in enumerate(outputs):
        workload.verify(variant, output)
        with pytest.raises(WrongReplyError):
            workload.verify((variant + 1) % COUNT, output)
