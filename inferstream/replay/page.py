"""A comparison as one HTML page that needs nothing else."""

import base64
import io
from collections import Counter
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from inferstream.codecs.pictures.decoding import Picture, image_file
from inferstream.replay.comparison import STRETCHES, Comparison
from inferstream.replay.outputs import with_lists, writing
from inferstream.schemas.encoding import DECODE, ENCODE, decoders
from inferstream.schemas.inputs import ImageOrTextInput
from inferstream.schemas.job import Job
from inferstream.schemas.messages import Failure, Rejected
from inferstream.schemas.outputs import GeneratedImages, GeneratedText
from inferstream.schemas.plain import for_json
from inferstream.send.drawing import draw

_PICTURE_SIDE = 560
_EXCERPT = 600
_READ_INPUT = decoders(ImageOrTextInput)


class Bar(NamedTuple):
    label: str
    agreeing: int
    differing: int


def clear(path: Path) -> None:
    """Shows at the start that a path cannot be written, and lets no old page pass for the new one."""
    with writing(path):
        path.write_bytes(b"")


def write(path: Path, comparison: Comparison, min_agreement: float | None) -> None:
    """Call `Comparison.finish` first."""
    pages = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    stretches = [Bar(f"{n / STRETCHES:.0%}", *_pair(comparison.stretches, n)) for n in range(STRETCHES)]
    page = pages.get_template("page.html").render(
        summary=comparison.summary,
        plan=comparison.plan,
        min_agreement=min_agreement,
        distances=_histogram(comparison.distances),
        stretches=stretches,
        cases=[(case, *_show(jobs)) for case, jobs in comparison.worst()],
    )
    with writing(path):
        path.write_text(page, encoding="utf-8", errors="replace")


def _pair(counts: Counter[Any], key: float) -> tuple[int, int]:
    return counts[key, True], counts[key, False]


def _histogram(counts: Counter[tuple[float, bool]]) -> list[Bar]:
    decades = [int(decade) for decade, _ in counts if abs(decade) < inf]
    between = range(min(decades, default=0), max(decades, default=-1) + 1)
    bars = [
        Bar("0", *_pair(counts, -inf)),
        *(Bar(f"{10.0**n:g}" if n > -4 else f"1e{n}", *_pair(counts, n)) for n in between),
    ]
    return [*bars, Bar("none", *_pair(counts, inf))] if counts[inf, False] else bars


def _show(jobs: tuple[Job, Job]) -> tuple[str, list[tuple[list[str], str]]]:
    """A request's input as text, unless it is a picture, and the pictures and text of each side's answer."""
    if not jobs[0].track.format.live.keeps_dead_bytes:
        return "(The source is pointer_only, so its data is not shown.)", [([], _answer(job)) for job in jobs]
    picture = _picture(jobs[0]) or _picture(jobs[1])
    sides = []
    for job in jobs:
        if type(job.outcome) is GeneratedImages:
            sides.append(([_uri(made) for file in job.outcome.images[:4] if (made := _open(file))], ""))
        else:
            sides.append(([_uri(draw(picture, job.outcome))] if picture else [], _answer(job)))
    return "" if picture else _excerpt(for_json(DECODE[jobs[0].is_json](jobs[0].request.input))), sides


def _answer(job: Job) -> str:
    if type(job.outcome) is Failure:
        return f"{job.outcome.code}: {job.outcome.message}"
    return _excerpt(job.outcome.text if type(job.outcome) is GeneratedText else with_lists(job.outcome))


def _excerpt(value: Any) -> str:
    text = value if isinstance(value, str) else msgspec.json.format(ENCODE[True](value), indent=0).decode()
    return text if len(text) <= _EXCERPT else text[:_EXCERPT] + "…"


def _picture(job: Job) -> Image.Image | None:
    with suppress(ValueError, msgspec.DecodeError):  # The input is no image.
        content = job.content or {}
        return _open(image_file(_READ_INPUT[job.is_json](job.request.input), lambda at: content.get(at) or b""))
    return None


def _open(file: bytes) -> Image.Image | None:
    with suppress(ValueError, Rejected):
        pixels = Picture(file, 2**27).upright((255, 255, 255))
        return Image.frombytes("RGB", pixels.size, pixels.tobytes())  # With its EXIF, `draw` would turn it again.
    return None


def _uri(picture: Image.Image) -> str:
    picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
