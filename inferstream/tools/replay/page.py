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
from inferstream.schemas.batch import Outcome, Row
from inferstream.schemas.encoding import DECODE, ENCODE, as_parsed
from inferstream.schemas.inputs import ImageOrTextInput
from inferstream.schemas.messages import Rejected
from inferstream.schemas.outputs import GeneratedImages, GeneratedText
from inferstream.schemas.plain import for_json
from inferstream.tools.replay.comparison import STRETCHES, Comparison
from inferstream.tools.replay.outputs import failure_of, with_lists, writing
from inferstream.tools.replay.routes import live_format
from inferstream.tools.send.drawing import draw

_PICTURE_SIDE = 560
_EXCERPT = 600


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
        cases=[(case, *_show(pair)) for case, pair in comparison.worst()],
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


def _show(pair: tuple[Outcome, Outcome]) -> tuple[str, list[tuple[list[str], str]]]:
    """A request's input as text, unless it is a picture, and the pictures and text of each side's answer."""
    request = pair[0].request
    if not live_format(request).keeps_dead_bytes:
        return "(The source is pointer_only, so its data is not shown.)", [([], _answer(each)) for each in pair]
    input = _parsed_input(request)
    picture, sides = _picture(input), []
    for outcome in pair:
        if type(outcome.output) is GeneratedImages:
            sides.append(([_uri(made) for file in outcome.output.images[:4] if (made := _open(file))], ""))
        else:
            sides.append(([_uri(draw(picture, outcome.output))] if picture else [], _answer(outcome)))
    return "" if picture else _excerpt(for_json(input)), sides


def _parsed_input(request: Row) -> object:
    if isinstance(request.input, msgspec.Raw):
        return DECODE[request.is_json](request.input)
    return as_parsed(request.input, is_json=False)


def _answer(outcome: Outcome) -> str:
    failure, output = failure_of(outcome), outcome.output
    if failure:
        return f"{failure.code}: {failure.message}"
    return _excerpt(output.text if type(output) is GeneratedText else with_lists(output))


def _excerpt(value: Any) -> str:
    text = value if isinstance(value, str) else msgspec.json.format(ENCODE[True](value), indent=0).decode()
    return text if len(text) <= _EXCERPT else text[:_EXCERPT] + "…"


def _picture(input: object) -> Image.Image | None:
    """Only one that is in the request itself: content that was fetched is not kept."""
    with suppress(ValueError, msgspec.DecodeError):  # The input is no image.
        return _open(image_file(msgspec.convert(input, ImageOrTextInput), lambda address: b""))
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
