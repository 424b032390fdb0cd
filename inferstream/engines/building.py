"""The steps of a build, in order."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from inferstream.engines.graph import Source, describe, sha256
from inferstream.engines.interface import Interface
from inferstream.engines.profiles import fix_axes, resolve_profiles
from inferstream.engines.recipe import Recipe
from inferstream.engines.repository import LABELS, MANIFEST, Entry, Manifest, Origin, locked
from inferstream.engines.triton_config import PYTHON

Target = Literal["tensorrt", "rtx", "cpu"]

_CPU_SCRIPT = Path(__file__).parent.parent / "local" / "onnx_model.py"


@dataclass(frozen=True)
class Built:
    name: str
    version: int
    path: Path
    manifest: Manifest
    reused: bool

    @property
    def labels(self) -> Path | None:
        return self.path / LABELS if LABELS in self.manifest.files else None


def build(
    model: Path, repository: Path, recipe: Recipe = Recipe(), *, target: Target = "tensorrt", name: str | None = None
) -> Built:
    """Make an ONNX file the next version of a model in a Triton repository, unless the newest is that already."""
    assert target == "cpu"
    entry = Entry(repository, name or model.stem)
    source = Source(model)
    origin = Origin(
        source.sha256,
        "onnxruntime",
        None,
        msgspec.json.decode(msgspec.json.encode(recipe)),
        {"model.py": sha256([_CPU_SCRIPT])},
    )
    served = entry.served()
    if served and (manifest := entry.manifest(served[-1])) and manifest.origin == origin:
        return Built(entry.name, served[-1], entry.path / str(served[-1]), manifest, True)
    profiles = resolve_profiles(source.model, recipe)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        digest = sha256([source.save(source.model, folder)])
        shutil.copyfile(_CPU_SCRIPT, folder / "model.py")
        fix_axes(source.model, profiles)
        interface = Interface(PYTHON, recipe.max_batch, *describe(source.model, recipe.max_batch > 0), profiles)
        files = {file.name: sha256([file]) for file in sorted(folder.iterdir())}
        manifest = Manifest(digest, model.name, origin, interface, files)
        (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
        with locked(repository):
            entry.check_beside(entry.served(), interface, None)
            version = entry.add(folder, entry.served(), recipe.triton)
    return Built(entry.name, version, entry.path / str(version), manifest, False)
