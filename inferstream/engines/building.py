"""The steps of a build, in order."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec

from inferstream.config.loading import inline_toml, toml_key
from inferstream.engines.files import sha256
from inferstream.engines.idle import refuse_idle
from inferstream.engines.interface import Interface
from inferstream.engines.recipe import Recipe, amend
from inferstream.engines.repository import LABELS, MANIFEST, Entry, Manifest, Origin, locked
from inferstream.engines.watcher import Watcher
from inferstream.errors import SetupError

if TYPE_CHECKING:
    from inferstream.engines.compilers import Compiler

Target = Literal["tensorrt", "rtx", "cpu"]

_HALF_REVISION = 1  # Raise it when a change to the conversion should replace what earlier releases built.


@dataclass(frozen=True)
class Built:
    """A version of a model, in place in its repository."""

    name: str
    version: int
    path: Path
    manifest: Manifest
    reused: bool
    """Whether it was there already."""
    served: list[int]
    """The versions that Triton is told to load."""
    shared: Interface
    """What `config.pbtxt` states: the limits of the oldest of them."""

    @property
    def labels(self) -> list[str]:
        return (self.path / LABELS).read_text("utf-8").splitlines() if LABELS in self.manifest.files else []

    def table(self) -> str:
        """The table for `inferstream.toml`. Its version is pinned, so that a later build promotes nothing."""
        keys = {"version": self.version, "sha256": self.manifest.sha256, **self.manifest.task}
        if (bounds := self.manifest.interface.bounds()) != self.shared.bounds():
            keys["bounds"] = bounds
        lines = [f"{key} = {inline_toml(value)}" for key, value in keys.items()]
        if labels := self.labels:  # The default task takes none.
            lines.append(f"{'' if self.manifest.task else '# '}labels = {inline_toml(labels)}")
        return "\n".join([f"[models.{toml_key(self.name)}]", *lines, ""])


def build(
    model: Path,
    repository: Path,
    recipe: Recipe | None = None,
    *,
    target: Target = "tensorrt",
    name: str | None = None,
    keep: int | None = None,
    watcher: Watcher | None = None,
) -> Built:
    """Make an ONNX file the next version of a model in a Triton repository, unless the newest is that already.

    The model is named after the file unless `name` is given. Earlier versions stay served, or with `keep` only that
    many in all. A build that fails, with `SetupError`, or is interrupted leaves the repository as it was.
    """
    name = model.stem if name is None else name
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise SetupError(f"{name!r} cannot name a model; give a --name of letters, digits, '_', '.' and '-'")
    if keep is not None and keep < 1:
        raise SetupError("keep must be at least 1")
    recipe, watcher = amend(recipe or Recipe(), {}), watcher or Watcher()
    refuse_idle(recipe, on_cpu=target == "cpu")
    try:
        return _Build(_compiler(model, recipe, target, watcher), Entry(repository, name), keep).run()
    except ModuleNotFoundError as error:
        raise SetupError(f"this build needs {error.name}; run `pip install onnx onnxruntime`") from error
    except OSError as error:
        raise SetupError(f"cannot use {error.filename or repository}: {error.strerror}") from error


def _compiler(model: Path, recipe: Recipe, target: Target, watcher: Watcher) -> "Compiler":
    # These need onnx, which is optional: checking a repository does without it.
    from inferstream.engines.compilers import CpuCompiler
    from inferstream.engines.graph import Source
    from inferstream.engines.plans import PlanCompiler

    with watcher.phase(f"Reading {model.name}"):
        source = Source(model)
    if target == "cpu":
        return CpuCompiler(source, recipe, watcher)
    return PlanCompiler(source, recipe, watcher, rtx=target == "rtx")


class _Build:
    def __init__(self, compiler: "Compiler", entry: Entry, keep: int | None) -> None:
        self.compiler, self.entry, self.keep = compiler, entry, keep
        recipe = {key: value for key, value in compiler.recipe.tables().items() if key not in ("triton", "verify")}
        builder = {key: value for key, value in recipe.pop("builder", {}).items() if "timing_cache" not in key}
        recipe |= {"builder": builder} if builder else {}
        code = {path.name: sha256(path) for path in compiler.code}
        revision = _HALF_REVISION if compiler.recipe.fp16 else 0
        self.origin = Origin(compiler.source.sha256, compiler.name, compiler.gpu, recipe, code, revision)

    def run(self) -> Built:
        compiler, source, entry = self.compiler, self.compiler.source, self.entry
        interface = compiler.load()  # first, since the version that is there may have skipped the checks
        if entry.path.exists():
            with locked(entry.path.parent):
                if built := self._reuse():
                    return built
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            labels = None
            if names := source.labels():
                (folder / LABELS).write_text("".join(f"{name}\n" for name in names), "utf-8")
                labels = sha256(folder / LABELS)
            entry.check_beside(self._kept(entry.served()), interface, labels)

            digest = sha256(*compiler.write(folder))
            files = {file.name: sha256(file) for file in sorted(folder.iterdir())}
            manifest = Manifest(digest, source.path.name, self.origin, interface, files, source.task())
            (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")

            # Another build may have finished while this one ran.
            with locked(entry.path.parent):
                if built := self._reuse():
                    return built
                beside = self._kept(entry.served())
                entry.check_beside(beside, interface, labels)
                entry.add(folder, beside, compiler.recipe.triton)
                return self._built(manifest, reused=False)

    def _kept(self, earlier: list[int]) -> list[int]:
        return earlier[max(0, len(earlier) + 1 - self.keep) :] if self.keep else earlier

    def _reuse(self) -> Built | None:
        entry, served = self.entry, self.entry.served()
        newest = entry.manifest(served[-1]) if served else None
        if not newest or newest.origin != self.origin or entry.damage(served[-1], newest):
            return None
        beside = self._kept(served[:-1])
        entry.check_beside(beside, newest.interface, newest.files.get(LABELS))
        entry.serve([*beside, served[-1]], self.compiler.recipe.triton)
        return self._built(msgspec.structs.replace(newest, task=self.compiler.source.task()), reused=True)

    def _built(self, manifest: Manifest, *, reused: bool) -> Built:
        entry, served = self.entry, self.entry.served()
        shared = (entry.manifest(served[0]) or manifest).interface
        return Built(entry.name, served[-1], entry.path / str(served[-1]), manifest, reused, served, shared)
