"""Opens a file with Pillow, which for two formats would take memory by the pixel before anything is known of them."""

import io
import struct

from PIL import Image
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF")


def open_image(file: bytes) -> ImageFile:
    stream = io.BytesIO(file)
    return _FirstFrame(stream) if file.startswith(b"GIF8") else Image.open(stream, formats=_FORMATS)


def open_header(file: bytes) -> ImageFile:
    """Not for loading."""
    return _WebPHeader(io.BytesIO(file)) if file.startswith(b"WEBP", 8) else open_image(file)


class _FirstFrame(GifImageFile):
    """A GIF for which the ground of the second frame is not painted."""

    disposal_method = property(lambda self: 0, lambda self, value: None)


class _WebPHeader(ImageFile):
    """A WebP without a decoder, and so without its canvases."""

    format = "WEBP"

    def _open(self) -> None:
        assert self.fp
        head, self._mode = self.fp.read(30), "RGBA"
        if head[12:16] == b"VP8X":
            self._size = int.from_bytes(head[24:27], "little") + 1, int.from_bytes(head[27:], "little") + 1
        elif head[12:16] == b"VP8L":
            (bits,) = struct.unpack_from("<I", head, 21)
            self._size = (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        else:
            width, height = struct.unpack_from("<HH", head, 26)
            self._size = width & 0x3FFF, height & 0x3FFF
