"""Finds the files for which Pillow would make up pixels without a word."""

import re
import zlib
from collections.abc import Iterator

from PIL import Image
from PIL.ImageFile import ImageFile

_MARKER = re.compile(rb"\xff[^\x00\xff]")
_SCAN, _END, _RESTARTS = 0xDA, 0xD9, range(0xD0, 0xD8)
_MAX_SCANS = 500  # Each costs a pass over the picture. Encoders write about ten.
_NOISE = bytes(range(1, 255, 7))
_FILLER = _NOISE + b"".join(bytes([0xFF, code]) + _NOISE for code in _RESTARTS)
_PNG_CHANNELS = {2: 3, 4: 2, 6: 4}


def damaged(reason: object) -> ValueError:
    return ValueError(f"the image is damaged or cut off: {reason}")


def _markers(jpeg: bytes) -> Iterator[tuple[int, int]]:
    """The code and position of each marker of the first picture, up to its end."""
    position = 2
    while found := _MARKER.search(jpeg, position):
        code, position = found[0][1], found.end()
        yield code, found.start()
        if code == _END:
            return
        if code not in _RESTARTS:
            position += int.from_bytes(jpeg[position : position + 2])


def colours_in_first_scan(jpeg: bytes) -> int:
    return next((jpeg[position + 4] for code, position in _markers(jpeg) if code == _SCAN), 0)


def check_scans(jpeg: bytes) -> None:
    if sum(code == _SCAN for code, _ in _markers(jpeg)) > _MAX_SCANS:
        raise damaged(f"it has more than {_MAX_SCANS} scans")


def with_filler(jpeg: bytes) -> bytes:
    """A copy with noise after each scan, which changes the picture only if the scan is short.

    libjpeg reports only its first warning, so a harmless one hides whether any data is missing.
    """
    parts, copied, restarts, is_in_scan = [], 0, 0, False
    for code, position in _markers(jpeg):
        if code in _RESTARTS:
            if code != _RESTARTS[restarts % 8]:
                raise damaged("a restart marker is missing")
            restarts += 1
            continue
        if is_in_scan:
            parts += [jpeg[copied:position], _FILLER]
            copied = position
        restarts, is_in_scan = 0, code == _SCAN
    return b"".join([*parts, jpeg[copied:]])


def check_png_rows(png: bytes, image: Image.Image) -> None:
    """Rows that the data does not reach are left at 0, so only a picture that ends in such is unpacked again."""
    last_rows = (image.crop((0, y, image.width, y + 1)) for y in range(image.height)[-2:])  # It may be interlaced.
    if all(row.tobytes().strip(b"\0") for row in last_rows):
        return
    bits = png[24] * _PNG_CHANNELS.get(png[25], 1)
    missing, unpacker, position = image.height * (1 + (image.width * bits + 7) // 8), zlib.decompressobj(), 8
    while position < len(png):
        start, length = position + 8, int.from_bytes(png[position : position + 4])
        if png[position + 4 : start] == b"IDAT":
            for piece in range(start, start + length, 1024):  # Each may grow a thousandfold.
                missing -= len(unpacker.decompress(png[piece : min(piece + 1024, start + length)]))
                if missing <= 0:
                    return
        position = start + length + 4
    raise ValueError("it has fewer rows than it declares")


def check_tiff_strips(image: ImageFile) -> None:
    """Before it is loaded."""
    extents = [tile.extents or (0, 0, 0, 0) for tile in image.tile]
    if sum((right - left) * (bottom - top) for left, top, right, bottom in extents) < image.width * image.height:
        raise ValueError("it has fewer rows than it declares")
