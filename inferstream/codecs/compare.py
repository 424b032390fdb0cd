"""Two models' outputs for one request, compared in the terms of their task. Pure."""

import io
from collections.abc import Callable, Iterator
from itertools import takewhile
from math import inf
from typing import Any, NamedTuple

import msgspec
import numpy as np
from PIL import Image

from inferstream.config.models import ModelConfig
from inferstream.schemas.outputs import (
    BoundingBox,
    Classification,
    Embedding,
    GeneratedImages,
    GeneratedText,
    Instance,
    Pose,
    Stuffs,
)
from inferstream.schemas.tensor import DTYPES, Array, Tensor

_POINT_SPREAD = 0.1
"""COCO's keypoint similarity has a constant for each joint of a person. This one is for any point of any object."""


class Difference(NamedTuple):
    agrees: bool
    distance: float
    """0 for equal outputs, and infinite for those that have no common form."""
    note: str
    change: str = ""
    """What differs, in words that other requests will share."""
    objects: tuple[int, int] = (0, 0)
    """How many objects of both outputs have a match, and how many there are."""


class Measure(NamedTuple):
    compare: Callable[[Any, Any, float], Difference]
    """Takes the baseline's output, the candidate's and the tolerance."""
    tolerance: float
    rule: str
    """When two outputs agree; a template of `tolerance` and `rest`, which is 1 less it."""
    distance: str

    def describe(self) -> str:
        return self.rule.format(tolerance=f"{self.tolerance:g}", rest=f"{1 - self.tolerance:.10g}")


def measure_for(model: ModelConfig, tolerance: float | None = None) -> Measure:
    measure = _MEASURES[model.task if model.task in _MEASURES and not model.codec else "tensor"]
    return measure if tolerance is None else measure._replace(tolerance=tolerance)


def array_of(tensor: Tensor | Array) -> Array:
    """A tensor as a codec leaves it for either encoding."""
    if not isinstance(tensor, Tensor):
        return tensor
    read: Any = np.frombuffer if isinstance(tensor.data, bytes) else np.array
    array: Array = read(tensor.data, DTYPES[tensor.datatype])
    return array.reshape(tensor.shape)


def _classes(a: Classification, b: Classification, tolerance: float) -> Difference:
    if a.category == b.category:
        distance = abs(a.score - b.score)
        return Difference(distance <= tolerance, distance, f"{a.category}: {a.score:.4g} became {b.score:.4g}")
    note = f"{a.category} ({a.score:.3g}) became {b.category} ({b.score:.3g})"
    return Difference(False, max(a.score, b.score), note, f"{a.category} became {b.category}")


def _vectors(a: Embedding, b: Embedding, tolerance: float) -> Difference:
    x, y = (array_of(output.embedding).astype(np.float64).ravel() for output in (a, b))
    if len(x) != len(y):
        return _unlike(f"{len(x)} dimensions became {len(y)}")
    with np.errstate(all="ignore"):
        cosine = 1.0 if np.array_equal(x, y) else float(x @ y / np.sqrt((x @ x) * (y @ y)))
    if not np.isfinite(cosine):
        return _unlike("a vector is zero or not finite")
    return Difference(1 - cosine <= tolerance, max(0, 1 - cosine), f"cosine {cosine:.6f}")


def _values(a: Any, b: Any, tolerance: float) -> Difference:
    distance, place, note = max(_gaps(a, b, "output"), key=lambda gap: gap[0], default=(0, "", ""))
    return Difference(distance <= tolerance, distance, f"{place}{note}" if distance else "equal", place)


def _gaps(a: Any, b: Any, place: str) -> Iterator[tuple[float, str, str]]:
    """Walks two outputs of any form, as a codec of the user's own may give them."""
    a, b = (msgspec.structs.asdict(v) if _is_record(v) else array_of(v) for v in (a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        for name in a | b:
            if name in a and name in b:
                yield from _gaps(a[name], b[name], f"{place}.{name}")
            else:
                yield inf, f"{place}.{name}", " is gone" if name in a else " is new"
    elif isinstance(a, list | tuple) and isinstance(b, list | tuple):
        if len(a) != len(b):
            yield inf, place, f": {len(a)} items became {len(b)}"
        for x, y in zip(a, b, strict=False):
            yield from _gaps(x, y, f"{place}[]")
    elif all(isinstance(value, np.ndarray | np.generic | int | float) for value in (a, b)):
        yield from _largest_gap(np.asarray(a), np.asarray(b), place)
    elif type(a) is not type(b) or a != b:
        yield inf, place, f": {a!r:.60} became {b!r:.60}"


def _is_record(value: Any) -> bool:
    return isinstance(value, msgspec.Struct) and not isinstance(value, Tensor)


def _largest_gap(a: Array, b: Array, place: str) -> Iterator[tuple[float, str, str]]:
    if a.shape != b.shape:
        yield inf, place, f": shape {list(a.shape)} became {list(b.shape)}"
        return
    x, y = a.ravel(), b.ravel()
    differing = ((x != y) & ((x == x) | (y == y))).nonzero()[0]  # NaN in both is no difference.
    if not len(differing):
        return
    at, gap = differing[0], inf
    if x.dtype.kind not in "OSU" and y.dtype.kind not in "OSU":
        exact = object if x.dtype.kind in "iu" and y.dtype.kind in "iu" else np.float64
        gaps = np.abs(x[differing].astype(exact) - y[differing].astype(exact)).astype(np.float64)
        worst = gaps.argmax()  # or the first NaN
        at, gap = differing[worst], inf if np.isnan(gaps[worst]) else float(gaps[worst])
    index = [int(i) for i in np.unravel_index(at, a.shape)] or ""
    yield gap, place, f"{index}: {x[at]!s:.60} became {y[at]!s:.60}"


def _objects(a: Any, b: Any, tolerance: float) -> Difference:
    """Pairs objects of the same class or text, those that overlap most first."""
    total = len(a.objects) + len(b.objects)
    if not total:
        return Difference(True, 0, "no objects")
    overlaps = _box_overlaps(a.objects, b.objects)
    for i, j in zip(*overlaps.nonzero(), strict=True):
        x, y = a.objects[i], b.objects[j]
        if _label(x) != _label(y):
            overlaps[i, j] = 0
        elif isinstance(x, Instance):
            overlaps[i, j] = _mask_overlap(x, y)
        elif isinstance(x, Pose):
            overlaps[i, j] = min(overlaps[i, j], _point_similarity(x, y))
    lost, gained, overlap = dict(enumerate(a.objects)), dict(enumerate(b.objects)), 0.0
    close = zip(*((overlaps >= 1 - tolerance) & (overlaps > 0)).nonzero(), strict=True)
    for i, j in sorted(close, key=lambda pair: -overlaps[pair]):
        if i in lost and j in gained:
            del lost[i], gained[j]
            overlap += float(overlaps[i, j])
    changes = [f"lost {_label(x)}" for x in lost.values()] + [f"gained {_label(y)}" for y in gained.values()]
    note = ", ".join([f"{len(a.objects) - len(lost)} matched", *changes[:6], *["..."][: len(changes) > 6]])
    change = changes[0] if changes else ""
    return Difference(not changes, max(0, 1 - 2 * overlap / total), note, change, (total - len(changes), total))


def _label(found: Any) -> str:
    return str(getattr(found, "category", getattr(found, "text", "pose")))


def _box_overlaps(a: list[Any], b: list[Any]) -> Array:
    x, y = (np.array([msgspec.structs.astuple(o.bounding_box) for o in side], float).reshape(-1, 4) for side in (a, b))
    x, y = x[:, None], y[None]
    sides = np.minimum(x[..., :2] + x[..., 2:], y[..., :2] + y[..., 2:]) - np.maximum(x[..., :2], y[..., :2])
    shared = sides.clip(0).prod(-1)
    union = x[..., 2:].prod(-1) + y[..., 2:].prod(-1) - shared
    return np.where((x == y).all(-1), 1, shared / np.maximum(union, 1e-12))


def _point_similarity(a: Pose, b: Pose) -> float:
    if len(a.keypoints) != len(b.keypoints):
        return 0
    pairs = list(zip(a.keypoints, b.keypoints, strict=True))
    seen = [(p, q) for p, q in pairs if max(p.v, q.v) >= 0.5] or pairs  # Hidden points are guesses.
    squares = np.array([(p.x - q.x) ** 2 + (p.y - q.y) ** 2 for p, q in seen] or [0])
    area = max(1, a.bounding_box.width * a.bounding_box.height)
    return float(np.exp(-squares / (2 * area * _POINT_SPREAD**2)).mean())


def runs_in(rle: str) -> Array:
    """Where each run that is set begins and ends, as rows."""
    edges = np.array(msgspec.json.decode(f"[{rle}]"), np.int64).cumsum()
    return edges[: len(edges) // 2 * 2].reshape(-1, 2)


def _shared_and_union(a: Array, b: Array) -> tuple[int, int]:
    """Works on runs, so that its cost does not grow with the picture's area."""
    edges = np.concatenate([a, b]).ravel()
    order = edges.argsort(kind="stable")
    depth, lengths = np.where(order % 2, -1, 1).cumsum()[:-1], np.diff(edges[order])
    return int(lengths[depth > 1].sum()), int(lengths[depth > 0].sum())


def _placed(rle: str, box: BoundingBox) -> Array:
    """The runs of a mask that covers `box`, cut at the foot of each column and moved onto one vast canvas."""
    runs, height = runs_in(rle), max(1, round(box.height))
    first = runs[:, 0] // height
    spans = (runs[:, 1] - 1) // height - first + 1
    columns = np.repeat(first - (spans.cumsum() - spans), spans) + np.arange(spans.sum())
    rows = (np.repeat(runs, spans, axis=0) - columns[:, None] * height).clip(0, height)
    placed: Array = rows + round(box.top) + (columns[:, None] + round(box.left)) * 2**31
    return placed


def _mask_overlap(a: Instance, b: Instance) -> float:
    shared, union = _shared_and_union(_placed(a.rle, a.bounding_box), _placed(b.rle, b.bounding_box))
    return shared / union if union else 1


def _stuffs(a: Stuffs, b: Stuffs, tolerance: float) -> Difference:
    x, y = ({stuff.category: stuff.rle for stuff in output.stuffs} for output in (a, b))
    areas = {name: _shared_and_union(runs_in(x.get(name, "")), runs_in(y.get(name, ""))) for name in x | y}
    shared, union = (sum(area[side] for area in areas.values()) for side in (0, 1))
    if shared == union:
        return Difference(True, 0, "equal")
    distance, most = 1 - shared / union, max(areas, key=lambda name: areas[name][1] - areas[name][0])
    return Difference(distance <= tolerance, distance, f"overlap {shared / union:.4f}; {most} changed most", most)


def _texts(a: GeneratedText, b: GeneratedText, tolerance: float) -> Difference:
    if a.text == b.text:
        return Difference(True, 0, "equal")
    same = sum(takewhile(bool, map(str.__eq__, a.text, b.text)))
    distance = 1 - same / max(len(a.text), len(b.text))
    note = f"after {same} characters, {a.text[same : same + 40]!r} became {b.text[same : same + 40]!r}"
    return Difference(distance <= tolerance, distance, note)


def _pictures(a: GeneratedImages, b: GeneratedImages, tolerance: float) -> Difference:
    if len(a.images) != len(b.images):
        return _unlike(f"{len(a.images)} images became {len(b.images)}")
    distance = 0.0
    for files in zip(a.images, b.images, strict=True):
        x, y = (np.asarray(Image.open(io.BytesIO(file)).convert("RGB"), np.int16) for file in files)
        if x.shape != y.shape:
            return _unlike(f"{x.shape[1]}x{x.shape[0]} pixels became {y.shape[1]}x{y.shape[0]}")
        distance = max(distance, float(np.abs(x - y).mean()) / 255)
    return Difference(distance <= tolerance, distance, f"pixels differ by {distance:.2%} on average")


def _unlike(how: str) -> Difference:
    return Difference(False, inf, how, how)


def _matching(rule: str) -> Measure:
    return Measure(_objects, 0.5, rule + " at least {rest}", "1 - mean overlap, which is 0 without a match")


_MEASURES = {
    "tensor": Measure(_values, 0.001, "no number differs by more than {tolerance}", "largest numeric difference"),
    "classification": Measure(
        _classes,
        1,
        "the top class is the same, its score within {tolerance}",
        "change of the top score, or all of it if the class changed",
    ),
    "embedding": Measure(_vectors, 0.001, "the cosine is at least {rest}", "1 - cosine"),
    "detection": _matching("each box has a match of its class, with an overlap of"),
    "keypoint": _matching("each pose has a match, with an overlap and a keypoint similarity of"),
    "ocr": _matching("each line has a match with equal text, and an overlap of"),
    "instance_segmentation": _matching("each mask has a match of its class, with an overlap of"),
    "semantic_segmentation": Measure(_stuffs, 0.05, "the masks overlap by at least {rest}", "1 - mask overlap"),
    "text_generation": Measure(
        _texts, 0, "the texts are equal for a share of {rest} of their length", "share of the text after they part"
    ),
    "text_to_image": Measure(
        _pictures, 0.02, "pixels differ by at most {tolerance} of their range on average", "mean pixel difference"
    ),
}
