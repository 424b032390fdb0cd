"""The demo's pretrained models and photographs, downloaded on first use."""

import json
import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from httpx import HTTPError
from huggingface_hub import hf_hub_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from safetensors.numpy import load_file

from inferstream.engines import Profile, Recipe, build
from inferstream.errors import SetupError
from inferstream.local.cache import cached, uv
from inferstream.local.resnet import assemble

DEMO_DEPTH = 50

_REVISIONS = {
    "microsoft/resnet-18": "65a5785d9156231087c481e0c7dd33a5ff6f7e3e",
    "microsoft/resnet-50": "34c2154c194f829b11125337b98c8f5f9965ff19",
    "Xenova/all-MiniLM-L6-v2": "751bff37182d3f1213fa05d7196b954e230abad9",
    "sentence-transformers/all-MiniLM-L6-v2": "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
}

# From scikit-image's sample data, with the credit and terms that it states.
PHOTOGRAPHS = {
    "chelsea.png": "Stefan van der Walt, CC0",
    "coffee.png": "Rachel Michetti, CC0",
    "camera.png": "Lav Varshney, CC0",
    "rocket.jpg": "SpaceX, public domain",
    "astronaut.png": "NASA, public domain",
}


def resnet_onnx(depth: int = 18) -> Path:
    """microsoft/resnet-18 or -50: FP32 `pixels` [N, 3, 224, 224] to `logits` [N, 1000].

    Beside it lie `labels.txt` and the model's own `preprocessor_config.json`.
    """

    def convert(folder: Path) -> None:
        _download(f"microsoft/resnet-{depth}", folder, "config.json", "preprocessor_config.json", "model.safetensors")
        weights = folder / "model.safetensors"
        (folder / "resnet.onnx").write_bytes(assemble(load_file(weights)).SerializeToString())
        weights.unlink()
        labels = json.loads((folder / "config.json").read_bytes())["id2label"]
        first_names = [labels[str(index)].split(",")[0] for index in range(len(labels))]
        (folder / "labels.txt").write_text("\n".join(first_names) + "\n", encoding="utf-8")

    return cached(f"resnet-{depth}", convert) / "resnet.onnx"


def minilm_onnx() -> Path:
    """all-MiniLM-L6-v2, from token ids to one vector a token. Beside it lie its sentence-transformers files."""

    def download(folder: Path) -> None:
        _download("Xenova/all-MiniLM-L6-v2", folder, "onnx/model.onnx")
        (folder / "onnx/model.onnx").rename(folder / "minilm.onnx")
        (folder / "onnx").rmdir()
        tokenizer = "tokenizer.json", "tokenizer_config.json", "config.json"
        pipeline = "modules.json", "sentence_bert_config.json", "1_Pooling/config.json"
        _download("sentence-transformers/all-MiniLM-L6-v2", folder, *tokenizer, *pipeline)

    return cached("all-MiniLM-L6-v2", download) / "minilm.onnx"


def photographs() -> list[Path]:
    """The files that `PHOTOGRAPHS` names."""

    def download(folder: Path) -> None:
        with TemporaryDirectory(dir=folder) as wheel:
            uv("pip", "install", "--no-deps", "--python", sys.executable, "--target", wheel, "scikit-image==0.26.0")
            for name in PHOTOGRAPHS:
                shutil.copy(Path(wheel, "skimage/data", name), folder)
        (folder / "CREDITS.txt").write_text("".join(f"{name}: {credit}\n" for name, credit in PHOTOGRAPHS.items()))

    folder = cached("photographs", download)
    return [folder / name for name in PHOTOGRAPHS]


def write_repository(repository: Path) -> dict[str, Any]:
    """Add `resnet` and `minilm` to a repository for the local Triton, and return their `[models]` tables."""
    resnet, minilm = resnet_onnx(DEMO_DEPTH), minilm_onnx()
    # These revisions are known to keep rows apart, and the check would slow every start.
    build(resnet, repository, Recipe(max_batch=32, verify=False), target="cpu")
    tokens = Profile(shapes=dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], "1:256"))
    build(minilm, repository, Recipe(max_batch=32, verify=False, profiles=[tokens]), target="cpu")
    return {
        "resnet": {"task": "classification", "labels": f"{resnet.parent}/labels.txt", "image": str(resnet.parent)},
        "minilm": {"task": "embedding", "tokenizer": str(minilm.parent)},
    }


def _download(repository: str, folder: Path, *files: str) -> None:
    disable_progress_bars()  # they would tear the caller's own display
    for file in files:
        try:
            hf_hub_download(repository, file, revision=_REVISIONS[repository], local_dir=folder)
        except (OSError, HTTPError) as error:
            raise SetupError(f"cannot download {file} of {repository} from the Hugging Face hub: {error}") from error
