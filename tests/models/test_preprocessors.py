"""Each class of preprocessor that we follow, against transformers' own."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest

from inferstream.codecs.pictures.preprocessor import CLASSES
from inferstream.errors import SetupError
from tests.codecs.kit import codec_for, fed, photograph, saved
from tests.models.test_pretrained import PYTHON

pytestmark = [pytest.mark.models, pytest.mark.timeout(900)]

PICTURES = [(451, 300), (333, 517), (640, 360), (150, 700), (90, 90)]
VARIANTS = {
    "defaults": {},
    "number": {"size": 96, "crop_size": 64, "max_size": 150},
    "square": {"size": {"height": 96, "width": 96}, "crop_size": 96},
    "oblong": {"size": {"height": 64, "width": 96}, "do_center_crop": False},
    "edge": {"size": {"shortest_edge": 96}, "do_center_crop": True, "crop_size": {"height": 96, "width": 80}},
    "edges": {"size": {"shortest_edge": 96, "longest_edge": 150}, "do_center_crop": False},
    "values": {"size": [64, 64], "crop_size": 64, "do_normalize": True, "image_mean": [0.1, 0.2, 0.3], "resample": 2},
    "options": {"size": 96, "crop_size": 64, "crop_pct": 0.8, "include_top": False, "do_flip_channel_order": False},
    "nulls": {"size": 96, "crop_size": 64, "do_center_crop": None, "do_normalize": None, "resample": 1},
    "raw": {"size": [64, 64], "crop_size": 64, "do_normalize": False, "do_rescale": False},
}
CASES = {
    f"{name}-{variant}": {"image_processor_type": f"{name}ImageProcessor"} | settings
    for name in CLASSES
    for variant, settings in VARIANTS.items()
}


def codec_of(folder):
    return codec_for("x FP32 3 -1 -1 -> y FP32 2", task="classification", image=str(folder))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A folder for each case that we accept."""
    root = tmp_path_factory.mktemp("preprocessors")
    for size in PICTURES:
        (root / f"{size}.png").write_bytes(saved(photograph(size=size)))
    for case, settings in CASES.items():
        (root / case).mkdir()
        (file := root / case / "preprocessor_config.json").write_text(json.dumps(settings))
        try:
            codec_of(file)
        except SetupError:
            file.unlink()
            file.parent.rmdir()
    subprocess.run([PYTHON, Path(__file__).with_name("preprocessors.py"), root], check=True)
    return root


@pytest.mark.parametrize("name", CLASSES)
def test_what_we_accept_equals_transformers(root, name):
    folders = sorted(root.glob(f"{name}-*"))
    print(f"\n{name}: {', '.join(folder.name.partition('-')[2] for folder in folders)}")
    assert folders
    for folder in folders:
        for picture in root.glob("*.png"):
            ours, theirs = (
                fed(codec_of(folder), {"image": picture.read_bytes()}),
                np.load(folder / f"{picture.stem}.npy"),
            )
            assert ours.shape == theirs.shape, (folder.name, picture.name)
            levels = abs(ours - theirs) / np.ptp(theirs) * 255
            # DINOv3's resizes before it rounds. Elsewhere a crop may round a rare value the other way.
            assert levels.mean() < (0.5 if name == "DINOv3ViT" else 0.01), (folder.name, picture.name)
            assert levels.max() < 3, (folder.name, picture.name)
