"""Image files as people send them, read as upright 8-bit RGB."""

import base64
import io
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import msgspec
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from inferstream.codecs.base import Load
from inferstream.schemas.config import Limits
from inferstream.schemas.inputs import ImageInput
from inferstream.schemas.messages import Rejected
from inferstream.schemas.tensor import Array

_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF")
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# The warnings after which libjpeg makes up pixels. Others, such as stray bytes between segments, are harmless.
_LOST_PIXELS = re.compile(r"premature end|bad huffman|bad arithmetic|instead of RST", re.IGNORECASE)
# `base64.b64encode` returns bytes, which MessagePack sends as such. No image file begins like this.
_BASE64_START = re.compile(rb"data:|[\w+/-]{32}")


def image_file(input: ImageInput, load: Load) -> bytes:
    """The file that a request holds or refers to."""
    given = [value for value in (input.image, input.image_base64, input.image_url, input.ref) if value is not None]
    if len(given) != 1:
        raise ValueError("input: give exactly one of `image`, `image_url` and `ref`")
    if input.ref is not None:
        if not input.ref.startswith("sha256:"):
            raise ValueError("input: `ref` must be sha256:<hex>")
        return load(input.ref)
    if input.image_url is not None and not input.image_url.startswith("data:"):
        if not input.image_url.lower().startswith(("http://", "https://")):
            raise ValueError("input: `image_url` must begin with http:// or https://")
        return load(input.image_url)
    if isinstance(given[0], bytes):
        is_text = input.image_base64 is not None or _BASE64_START.match(given[0])
        return _from_base64(given[0].decode("latin-1")) if is_text else given[0]
    if not isinstance(given[0], str):
        raise ValueError("input: `image` must be the bytes of a file, which in JSON are base64 text")
    return _from_base64(given[0])


def _from_base64(text: str) -> bytes:
    """Takes a data: URI, line breaks, the URL-safe alphabet and missing padding too."""
    if text[:5].lower() == "data:":
        text = text.partition(",")[2]
    with suppress(msgspec.ValidationError):
        return msgspec.convert(text, bytes)
    try:
        bare = text.encode("ascii").translate(None, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(bare + b"=" * (-len(bare) % 4), b"-_", validate=True)
    except ValueError:
        raise ValueError(
            "input: `image` is text but not base64; send a file's content, not its name, or an address in `image_url`"
        ) from None


class Room:
    """Memory that threads share for decoding. A task that needs more than all of it runs alone."""

    def __init__(self, size: int) -> None:
        self._size = self._free = size
        self._turn = threading.Lock()  # Keeps small tasks from starving a large one.
        self._freed = threading.Condition()

    @contextmanager
    def taken(self, size: int) -> Iterator[None]:
        size = min(size, self._size)
        with self._turn, self._freed:
            self._freed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._freed:
                self._free += size
                self._freed.notify()


@cache
def decoding_room(limits: Limits) -> Room:
    """The one room of all models."""
    if Image.MAX_IMAGE_PIXELS:  # Pillow's own limit must not come before ours.
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.pixels)
    return Room(limits.memory // 8)


class Picture:
    """An image file of which only the header has been read."""

    def __init__(self, file: bytes, max_pixels: int) -> None:
        self.file = file
        try:
            self._image = image = Image.open(io.BytesIO(file), formats=_FORMATS)
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise Rejected("too_large", f"the image has more than the limit of {max_pixels} pixels") from None
        except UnidentifiedImageError:
            raise ValueError(f"the image is no JPEG, PNG, TIFF, WebP, GIF or BMP; it begins {file[:12]!r}") from None
        except Exception as error:
            raise _damaged(error) from None
        self.stored_size = image.size
        self.pixels = image.width * image.height
        if self.pixels > max_pixels:
            raise Rejected("too_large", f"the image is {image.width}x{image.height}; the limit is {max_pixels} pixels")
        self._is_jpeg = image.format in ("JPEG", "MPO")
        self.is_plain_jpeg = self._is_jpeg and image.mode != "CMYK"
        self.is_rgb = image.mode == "RGB"
        self.orientation = _orientation(image) if self._is_jpeg else 1
        """As EXIF numbers them. That of other formats shows only when they are decoded."""

    def memory(self, reduction: int | None = None) -> int:
        """The bytes that `reduced` or else `upright`, and resizing after it, may take."""
        if reduction is None:
            return self.pixels * (20 if self._image.format == "WEBP" else 12)
        return self.pixels * 8 // reduction**2 + (self.pixels * 6 if "progressive" in self._image.info else 0)

    def reduced(self, reduction: int) -> Array | None:
        """A JPEG as stored, at 1/1, 1/2, 1/4 or 1/8 of its size. None for an unusual one that Pillow must read."""
        width, height = (-(-side // reduction) for side in self.stored_size)
        colours = "RGB" if self.is_plain_jpeg else "CMYK"
        try:
            pixels: Array = simplejpeg.decode_jpeg(
                self.file, colours, min_width=width, min_height=height, min_factor=reduction
            )
        except ValueError as error:
            if _LOST_PIXELS.search(str(error)):
                raise _damaged(error) from None
            return None
        return pixels if pixels.shape[:2] == (height, width) else None

    def upright(self, background: tuple[int, int, int]) -> Image.Image:
        """The whole picture, or the first frame of an animation. It can be had once."""
        image: Image.Image = self._image
        del self._image  # Its pixels must be freed with the result.
        if self._is_jpeg:
            self.reduced(8)  # Pillow would fill in what a damaged file lacks.
        if image.mode in ("I", "F"):
            raise ValueError("the image has 32-bit or signed samples, whose range is unknown; send 8 or 16 bits")
        try:
            image.load()
            orientation = _orientation(image)
            image = _to_rgb(image, background)
        except Exception as error:  # Decoders raise errors of many kinds.
            raise _damaged(error) from None
        return turn(image, orientation)


def turn(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TRANSPOSITIONS[orientation]) if orientation > 1 else image


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # Viewers too show a picture whose metadata is damaged.
        return 1
    return int(orientation) if orientation in _TRANSPOSITIONS else 1


def _to_rgb(image: Image.Image, background: tuple[int, int, int]) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow's conversion clips.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    blended = Image.new("RGB", image.size, background)
    blended.paste(layer, mask=layer)
    return blended


def _damaged(error: Exception) -> ValueError:
    return ValueError(f"the image is damaged or cut off: {error}")
