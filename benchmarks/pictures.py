"""Pictures of any size, and the reference preparation of them."""

import io
import random
from functools import cache

import numpy as np
from PIL import Image, ImageOps

from inferstream.local.models import photographs

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@cache
def picture(seed: int, size: tuple[int, int], file: str = "JPEG") -> bytes:
    """A collage of real photographs at their own resolution: enlarging one would make it unduly cheap to decode."""
    chance, canvas = random.Random(seed), Image.new("RGB", size)
    top = -chance.randrange(250)
    while top < size[1]:
        left = -chance.randrange(250)
        while left < size[0]:
            tile = chance.choice(_tiles())
            canvas.paste(tile, (left, top))
            left += tile.width
        top += min(tile.height for tile in _tiles())
    canvas.save(encoded := io.BytesIO(), file, quality=90)
    return encoded.getvalue()


@cache
def _tiles() -> list[Image.Image]:
    tiles = [Image.open(path).convert("RGB") for path in photographs()]
    return tiles + [ImageOps.mirror(tile) for tile in tiles]


def stretched(encoded: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(encoded)).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR))


def normalized(pixels: np.ndarray) -> np.ndarray:
    return ((pixels / 255 - MEAN) / STD).transpose(2, 0, 1).astype(np.float32)


def letterboxed(encoded: bytes) -> tuple[np.ndarray, float, tuple[int, int]]:
    """The input of a 640x640 engine, and the scale and margins with which the picture lies in it."""
    image = Image.open(io.BytesIO(encoded)).convert("RGB")
    padded = ImageOps.pad(image, (640, 640), Image.Resampling.BILINEAR, (114, 114, 114))
    scale = 640 / max(image.size)
    margin = round(320 - image.width * scale / 2), round(320 - image.height * scale / 2)
    return np.asarray(padded, np.float32).transpose(2, 0, 1) / 255, scale, margin
