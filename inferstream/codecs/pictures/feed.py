"""Images for a model: as pixels for a bare engine, or as files for an ensemble."""

import io
from contextlib import closing
from math import isqrt, prod
from typing import Any

import cv2
import numpy as np
from msgspec.structs import replace

from inferstream.codecs.base import Allocate, Load, Misfit, Sample, Tensors
from inferstream.codecs.pictures.decoding import Picture, image_file
from inferstream.codecs.pictures.placement import Pair, Placement
from inferstream.codecs.pictures.preprocessor import image_config
from inferstream.codecs.pictures.resizing import resize
from inferstream.codecs.pictures.room import decoding_room
from inferstream.codecs.shared.binding import Role, bind_inputs
from inferstream.codecs.shared.feed import Feed, check_length
from inferstream.config.models import ImageConfig, ModelConfig
from inferstream.schemas.inputs import ImageInput, ImageOrTextInput
from inferstream.schemas.limits import Limits
from inferstream.schemas.messages import Rejected
from inferstream.schemas.signature import Shape, Signature
from inferstream.schemas.tensor import DTYPES, Array
from inferstream.schemas.units import MiB

_PIXEL_ROLES = {"image": Role("number"), "pixel_mask": Role("number", names=("pixel_mask",), optional=True)}


class PixelFeed(Feed):
    """A sample holds resized 8-bit RGB, which `stack` converts and pads straight into the memory Triton reads."""

    Input = ImageInput

    def __init__(self, config: ModelConfig, model: Signature, limits: Limits) -> None:
        self.model = model.with_batch_axis() if any(len(spec.dims) == 4 for spec in model.inputs) else model
        inputs = bind_inputs(config, self.model.inputs, _PIXEL_ROLES)
        self._spec, self._mask = inputs["image"], inputs.get("pixel_mask")
        self._max_pixels, self._room = limits.pixels, decoding_room(limits)
        self._dtype = DTYPES[self._spec.datatype]
        dims = self._spec.dims
        if not self.model.max_batch and len(dims) == 4 and dims[0] in (1, -1):
            dims = dims[1:]
        self.channels_first = len(dims) == 3 and (dims[0] == 3 or dims[2] not in (1, 3))
        is_usable = len(dims) == 3 and self._spec.datatype.startswith(("FP", "BF", "UINT8"))
        if not is_usable or dims[0 if self.channels_first else 2] not in (1, 3, -1):
            raise Misfit("task: images need a float or UINT8 input [3, height, width] or [height, width, 3], or BYTES")
        self._is_grey = dims[0 if self.channels_first else 2] == 1
        self._config = self._read_config(config)
        self.smallest, self.largest = self._sizes(self._size_in(dims))
        if isinstance(config.image, ImageConfig):
            self._check_keys(config.image)
        self._order = [0] if self._is_grey else [2, 1, 0] if self._config.channels == "bgr" else [0, 1, 2]
        std = np.array(self._config.std)[self._order]
        self._gains, self._biases = self._config.scale / std, -np.array(self._config.mean)[self._order] / std
        # OpenCV only moves the entries, so any type of their size will do.
        self._carrier = {1: np.uint8, 2: np.uint16, 4: np.float32, 8: np.float64}[self._dtype.itemsize]
        self._tables = (
            (np.outer(self._gains, range(256)) + self._biases[:, None]).astype(self._dtype).view(self._carrier)
        )
        area = prod(self.largest)
        if self._config.resize == "fit":
            area = min(area, (self._config.shortest_edge or min(self.largest)) * max(self.largest))
            self.batches_seen = 2
        self.extent = isqrt(area)
        mask_bytes = DTYPES[self._mask.datatype].itemsize if self._mask else 0
        self.request_bytes = area * (3 + len(self._order) * self._dtype.itemsize + mask_bytes)

    def encode(self, input: ImageInput, load: Load) -> Sample:
        picture = Picture(image_file(input, load), self._max_pixels)
        pixels, placement = resize(picture, self._config, self.smallest, self.largest, self._room)
        return Sample({"image": pixels}, placement)

    def kind(self, sample: Sample) -> Any:
        return sample.context[0].canvas

    def stack(self, samples: list[Sample], allocate: Allocate) -> Tensors:
        size, channels = samples[0].context[0].canvas[::-1], len(self._order)
        shape = (channels, *size) if self.channels_first else (*size, channels)
        batch = allocate((len(samples), *shape), self._dtype)
        for sample, row in zip(samples, batch.view(self._carrier), strict=True):
            canvas = row.transpose(1, 2, 0) if self.channels_first else row
            left, top, right, bottom = sample.context[0].covered
            if (bottom - top, right - left) != size:
                for margin in (canvas[:top], canvas[bottom:], canvas[:, :left], canvas[:, right:]):
                    margin[...] = self._tables[:, self._config.fill]
            self._write(sample.tensors["image"], canvas[top:bottom, left:right])
        if not self._mask:
            return {self._spec.name: batch}
        sides = [side if dim == -1 else dim for dim, side in zip(self._mask.dims[-2:], size, strict=True)]
        return {self._spec.name: batch, self._mask.name: np.ones((len(samples), *sides), DTYPES[self._mask.datatype])}

    def _write(self, pixels: Array, out: Array) -> None:
        """`out` has the axes of `pixels`, whatever its layout in memory."""
        if self._is_grey or self._config.channels == "bgr":
            pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY if self._is_grey else cv2.COLOR_RGB2BGR)
        if self.channels_first or self._is_grey:
            for channel, plane in enumerate(cv2.split(pixels)):
                self._write_plane(plane, channel, out[..., channel])
        elif self._dtype == np.uint8:
            out[...] = pixels
        else:
            cv2.LUT(pixels, np.ascontiguousarray(self._tables.T[None]), out)

    def _write_plane(self, plane: Array, channel: int, out: Array) -> None:
        if self._dtype == np.uint8:
            out[...] = plane
        elif self._dtype == np.float32:  # Twice as fast as the table.
            cv2.addWeighted(plane, self._gains[channel], plane, 0, self._biases[channel], out, cv2.CV_32F)
        else:
            cv2.LUT(plane, self._tables[channel], out)

    def _read_config(self, config: ModelConfig) -> ImageConfig:
        image = image_config(config)
        if self._dtype == np.uint8:
            image = image or ImageConfig()
            if image.channels == "bgr" and image is not config.image:
                raise Misfit("image: a UINT8 input may take RGB or, as its preprocessor says, BGR; write a table")
            return replace(image, resize=image.resize or "stretch", mean=(0, 0, 0), std=(1, 1, 1), scale=1)
        if not (image and image.resize):
            raise Misfit(
                "image: say how the model's pictures are prepared, as in "
                'image = { resize = "crop", mean = [0.485, 0.456, 0.406], std = [0.229, 0.224, 0.225] }, '
                "or name its preprocessor_config.json"
            )
        return image

    def _check_keys(self, table: ImageConfig) -> None:
        _refuse(table, ["file"], "this model takes pixels")
        if self._dtype == np.uint8:
            keys = ["mean", "std"] if table.scale == 1 else ["mean", "std", "scale"]
            _refuse(table, keys, "a UINT8 input gets the pixels as they are")
        if self._is_grey:
            _refuse(table, ["channels"], "this model takes grey")
        if table.resize == "crop" and (table.shortest_edge or max(self.largest)) >= max(self.largest):
            _refuse(table, ["fill"], "this crop is never padded")
        if table.resize == "fit" and self.smallest == (1, 1):
            _refuse(table, ["fill", "align"], "this model takes any size, so nothing is padded")

    def _size_in(self, dims: Shape) -> Pair:
        return (dims[-1], dims[-2]) if self.channels_first else (dims[-2], dims[-3])

    def _sizes(self, fixed: Pair) -> tuple[Pair, Pair]:
        """The smallest and the largest canvas."""
        config = self._config
        if config.resize == "fit" and -1 not in fixed:
            raise Misfit("image: this model's size is fixed; write `image` as a table with a `resize` other than `fit`")
        bounds = [profile[self._spec.name] for profile in self.model.profiles if self._spec.name in profile]
        widest = max(bounds, key=lambda bound: prod(bound.max), default=None)
        lows, highs = (self._size_in(widest.min), self._size_in(widest.max)) if widest else ((1, 1), (16384, 16384))
        ranges = []
        for key, dim, low, high in zip(("width", "height"), fixed, lows, highs, strict=True):
            side = getattr(config, key) or dim
            if dim not in (-1, side):
                raise Misfit(f"image: its {key} is {side}, but the model's is {dim}")
            if side == -1 and config.resize != "fit":
                raise Misfit(f"image: the model's {key} is variable; set `image.{key}`")
            ranges.append((low, max(low, min(high, config.longest_edge))) if side == -1 else (side, side))
        smallest, largest = zip(*ranges, strict=True)
        if config.resize == "fit" and not config.shortest_edge and all(low < high for low, high in ranges):
            raise Misfit("image: `fit` needs `shortest_edge` for a model whose width and height are both variable")
        return smallest, largest


class FileFeed(Feed):
    """The model gets a file that any decoder reads alike: complete, upright and RGB. A text it gets as UTF-8."""

    request_bytes = 2 * MiB  # A file that had to be converted; one that passes as it is counts with its record.

    def __init__(self, config: ModelConfig, model: Signature, limits: Limits, *, takes_text: bool) -> None:
        self.Input = ImageOrTextInput if takes_text and not config.image else ImageInput
        self.model = model
        self._spec = bind_inputs(config, self.model.inputs, {"image": Role("BYTES")})["image"]
        if self._spec.fixed_elements != 1:
            raise Misfit("task: a model that takes files needs an input BYTES [1]")
        self._config = image_config(config) or ImageConfig()
        keys = [key for key in ImageConfig.__struct_fields__ if key not in ("background", "file")]
        _refuse(self._config, keys, "this model takes image files and prepares them itself")
        self._limits, self._room = limits, decoding_room(limits)

    def encode(self, input: ImageInput, load: Load) -> Sample:
        if isinstance(input, ImageOrTextInput) and input.text is not None:
            if input != ImageOrTextInput(text=input.text):
                raise ValueError("input: give `text` or an image, not both")
            check_length(input.text, self._limits)
            given = file = input.text.encode()
            placement = None
        else:
            given = image_file(input, load)
            file, placement = self._convert(Picture(given, self._limits.pixels))
        tensor = np.array(file, object).reshape((1,) * len(self._spec.dims))
        return Sample(
            {"file": tensor}, placement, unreserved=0 if file is given else max(len(file) - self.request_bytes, 0)
        )

    def stack(self, samples: list[Sample], allocate: Allocate) -> Tensors:
        return {self._spec.name: np.stack([sample.tensors["file"] for sample in samples])}

    def _convert(self, picture: Picture) -> tuple[bytes, Placement]:
        if picture.is_plain_jpeg(self._room):
            return picture.file, Placement.whole(picture.stored_size)
        file = io.BytesIO()
        # The upright copy takes four bytes a pixel. The new file mostly takes the place of the decoded pixels.
        with (
            picture.decoded(self._room, self._config.background, 5 * picture.pixels) as pixels,
            closing(pixels.upright()) as image,
        ):
            image.save(file, self._config.file, compress_level=1, quality=100, subsampling=0)
        if file.tell() > self._limits.record:
            raise Rejected("too_large", "converted for the model, the image is larger than `limits.record`")
        return file.getvalue(), Placement.whole(image.size)


def _refuse(table: ImageConfig, keys: list[str], reason: str) -> None:
    if given := table.given(keys):
        raise Misfit(f"image: {reason}; remove `{given[0]}`")
