"""JPEG files of any size, cut at random from 25 photographs of 1 to 16 megapixels that Debian ships as wallpapers."""

import random
import subprocess
from functools import cache
from itertools import cycle, islice

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from inferstream.local.cache import cached

PACKAGES = ["lomiri-wallpapers-16.04", "mate-backgrounds"]
DRAWINGS = ("analogpattern", "umang")


@cache
def photographs():
    def download(folder):
        subprocess.run(["apt-get", "download", *PACKAGES], cwd=folder, check=True)
        for package in folder.glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, folder], check=True)

    folder = cached("wallpapers", download) / "usr/share/backgrounds"
    paths = sorted([*folder.glob("*_by_*.jpg"), *folder.glob("mate/nature/*.jpg")])
    return [np.asarray(Image.open(path).convert("RGB")) for path in paths if not path.name.startswith(DRAWINGS)]


def windows(size, count):
    """Each has the proportions of `size`, and spans 60 to 100% of what its photograph allows."""
    chance = random.Random(0)
    for pixels in islice(cycle(photographs()), count):
        scale = min(pixels.shape[1] / size[0], pixels.shape[0] / size[1]) * chance.uniform(0.6, 1)
        width, height = int(size[0] * scale), int(size[1] * scale)
        left, top = chance.randint(0, pixels.shape[1] - width), chance.randint(0, pixels.shape[0] - height)
        yield pixels[top : top + height, left : left + width]


def as_jpeg(window, size):
    """With half the resolution for colours, as cameras write it."""
    interpolation = cv2.INTER_AREA if window.shape[1] > size[0] else cv2.INTER_CUBIC
    return simplejpeg.encode_jpeg(cv2.resize(window, size, interpolation=interpolation), 90, colorsubsampling="420")
