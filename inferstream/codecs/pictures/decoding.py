"""Image files as people send them: their headers, what decoding them takes, and their pixels."""

import base64
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

import msgspec
import simplejpeg
from PIL import Image, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import TiffImageFile

from inferstream.codecs.base import Load
from inferstream.codecs.pictures import damage
from inferstream.codecs.pictures.footprint import passing_bytes, pixel_bytes
from inferstream.codecs.pictures.opening import open_header, open_image
from inferstream.codecs.pictures.pixels import STRIP_BYTES, Colour, Pixels
from inferstream.codecs.pictures.room import Room
from inferstream.schemas.inputs import ImageInput
from inferstream.schemas.messages import Rejected
from inferstream.schemas.tensor import Array, Binary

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
    if isinstance(given[0], Binary):
        file = bytes(given[0])
        is_text = input.image_base64 is not None or _BASE64_START.match(file)
        return _from_base64(file.decode("latin-1")) if is_text else file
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


class Picture:
    """An image file of which only the header has been read."""

    def __init__(self, file: bytes, max_pixels: int) -> None:
        self.file = file
        try:
            image = open_header(file)
            footprint = pixel_bytes(image), passing_bytes(image, file)
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise Rejected("too_large", f"the image has more pixels than `limits.pixels`, {max_pixels}") from None
        except UnidentifiedImageError:
            raise ValueError(f"the image is no JPEG, PNG, TIFF, WebP, GIF or BMP; it begins {file[:12]!r}") from None
        except Exception as error:
            raise damage.damaged(error) from None
        self.stored_size = image.size
        self.pixels = image.width * image.height
        if self.pixels > max_pixels:
            raise Rejected("too_large", f"the image is {image.width}x{image.height}; `limits.pixels` is {max_pixels}")
        is_signed = isinstance(image, TiffImageFile) and 2 in image.tag_v2.get(Tag.SampleFormat, ())
        if is_signed or image.mode in ("I", "F"):
            raise ValueError("the image has 32-bit or signed samples, whose range is unknown; send 8 or 16 bits")
        self.is_jpeg, self._mode = isinstance(image, JpegImageFile), image.mode
        self.orientation = _orientation(image) if self.is_jpeg else 1
        """As EXIF numbers them. That of other formats shows only when they are decoded."""
        self._pixel_bytes, self._passing_bytes = footprint

    @contextmanager
    def decoded(
        self, room: Room, background: Colour, extra: int = 0, reductions: Sequence[int] = (1,)
    ) -> Iterator[Pixels]:
        """The picture, or the first frame of an animation, with `extra` bytes of room for working on it.

        A JPEG's size is divided by the first of `reductions`, among 1, 2, 4 and 8, with which it fits the room.
        """

        def plan(depth: int, copies: int = 0) -> tuple[int, int]:
            needs = [(n, self._memory(depth, n, extra) + copies * len(self.file)) for n in reductions]
            return next((need for need in needs if need[1] <= room.size), needs[-1])

        if self.is_jpeg and self._mode != "CMYK":
            reduction, size = plan(3)
            with room.taken(size), closing(Pixels(self.stored_size, self.orientation, reduction)) as pixels:
                pixels.array = self._decode_flawless(reduction)
                if pixels.array is not None:
                    yield pixels
                    return
        reduction, size = plan(self._pixel_bytes, copies=2 * self.is_jpeg)
        with room.taken(size), closing(self._load(reduction, background)) as pixels:
            yield pixels

    def upright(self, background: Colour) -> Image.Image:
        """For commands, which have no bound on memory."""
        with self.decoded(Room(sys.maxsize), background) as pixels:
            return pixels.upright()

    def is_plain_jpeg(self, room: Room) -> bool:
        """Whether it is complete, upright and RGB, so that any decoder reads it alike."""
        if not (self.is_jpeg and self._mode == "RGB" and self.orientation == 1):
            return False
        with room.taken(self._memory(3, 8)):
            return self._decode_flawless(8) is not None

    def _memory(self, depth: int, reduction: int, extra: int = 0) -> int:
        # A long, thin picture takes more for its rows' addresses, line buffers and filters than for its pixels.
        kept = self.pixels * depth // reduction**2 + 100 * sum(self.stored_size)
        return kept + max(self._passing_bytes, extra + STRIP_BYTES)

    def _decode_flawless(self, reduction: int) -> Array | None:
        """None for an unusual JPEG, which Pillow must read."""
        if self._passing_bytes:
            damage.check_scans(self.file)
        width, height = (-(-side // reduction) for side in self.stored_size)
        colours = "CMYK" if self._mode == "CMYK" else "RGB"
        scale = {"min_width": width, "min_height": height, "min_factor": reduction} if reduction > 1 else {}
        try:
            pixels: Array = simplejpeg.decode_jpeg(self.file, colours, **scale)
        except ValueError as error:
            if _LOST_PIXELS.search(str(error)):
                raise damage.damaged(error) from None
            return None
        return pixels if pixels.shape[:2] == (height, width) else None

    def _load(self, reduction: int, background: Colour) -> Pixels:
        if not self.is_jpeg or self._decode_flawless(8) is not None:
            return _load(self.file, reduction, background)
        with closing(_load(damage.with_filler(self.file), reduction, background)) as filled:
            checksum = filled.checksum()
        pixels = _load(self.file, reduction, background)
        if pixels.checksum() != checksum:
            pixels.close()
            raise damage.damaged("its data ends before its pixels do")
        return pixels


def _load(file: bytes, reduction: int, background: Colour) -> Pixels:
    with ExitStack() as on_failure:
        try:
            image = on_failure.enter_context(closing(open_image(file)))
            size = image.size
            if reduction > 1:
                image.draft(None, (image.width // reduction, image.height // reduction))
            if image.format == "TIFF":
                damage.check_tiff_strips(image)
            image.load()
            if image.format == "PNG":
                damage.check_png_rows(file, image)
        except Exception as error:  # Decoders raise errors of many kinds.
            raise damage.damaged(error) from None
        on_failure.pop_all()
    return Pixels(size, _orientation(image), reduction, image=image, background=background)


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(Tag.Orientation)
    except Exception:  # Viewers too show a picture whose metadata is damaged.
        return 1
    return int(orientation) if orientation and orientation in range(2, 9) else 1
