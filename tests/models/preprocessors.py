"""Records what transformers' image processors make of some pictures. It runs in `.venv-models`:

python preprocessors.py FOLDER

Each folder in FOLDER holds a `preprocessor_config.json`, and gets an array for each PNG file beside it.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from transformers import AutoImageProcessor

root = Path(sys.argv[1])
for folder in filter(Path.is_dir, root.iterdir()):
    processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    for picture in root.glob("*.png"):
        np.save(folder / picture.stem, processor(Image.open(picture), return_tensors="pt").pixel_values[0])
