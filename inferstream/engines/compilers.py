"""What every way of building shares, and the simplest of them: the ONNX file itself, run on the CPU."""

import shutil
from abc import ABC, abstractmethod
from pathlib import Path

import onnx

from inferstream.engines.graph import Axis, Source, axes_of, infer_outputs, inputs_of, port_of
from inferstream.engines.interface import Interface, Ranges
from inferstream.engines.pbtxt import PYTHON
from inferstream.engines.profiles import fix_axes, resolve_profiles
from inferstream.engines.recipe import Recipe
from inferstream.engines.watcher import Watcher
from inferstream.errors import SetupError, one_line

Outputs = dict[str, list[Axis] | None]

_SCRIPT = Path(__file__).parent.parent / "local" / "onnx_model.py"
_RUNTIME_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")


class Compiler(ABC):
    """One build. It has two steps, so that a model which cannot be served is refused before the slow one."""

    name: str
    gpu: str | None = None
    code: list[Path]
    """Files, beside the model, whose content decides the result."""

    def __init__(self, source: Source, recipe: Recipe, watcher: Watcher) -> None:
        self.source, self.recipe, self.watcher = source, recipe, watcher

    def load(self) -> Interface:
        source, recipe = self.source, self.recipe
        profiles = resolve_profiles(source.model, recipe)
        fix_axes(source.model, profiles)
        outputs = infer_outputs(source.model, recipe.max_batch > 0)
        rewrite = None
        if recipe.fp16 or recipe.image_input:
            from inferstream.engines.rewrites import Rewrite  # only rewrites and checks need onnxruntime

            with self.watcher.phase("Rewriting the graph"):
                rewrite = Rewrite(source, recipe, profiles)
        with self.watcher.phase("Reading the graph"):
            model, ranges = (rewrite.model, rewrite.profiles) if rewrite else (source.model, profiles)
            interface = self._load(model, ranges, outputs)
        # Rows come first, since the rewrite's check may advise --no-verify.
        if recipe.verifies and recipe.max_batch > 1:
            from inferstream.engines.rows import check_rows

            with self.watcher.phase("Checking that rows stay apart"):
                check_rows(source, recipe.max_batch, profiles[0])
        if recipe.verifies and rewrite:
            with self.watcher.phase("Checking the rewrite"):
                rewrite.check()
        return interface

    @abstractmethod
    def _load(self, model: onnx.ModelProto, profiles: list[Ranges], outputs: Outputs) -> Interface: ...

    @abstractmethod
    def write(self, folder: Path) -> list[Path]:
        """Write a version's files, and return those that hold the model."""


class CpuCompiler(Compiler):
    name = "onnxruntime"
    code = [_SCRIPT]

    def _load(self, model: onnx.ModelProto, profiles: list[Ranges], outputs: Outputs) -> Interface:
        inputs = [port_of(value, axes_of(value)) for value in inputs_of(model)]
        ports = [port_of(value, outputs[value.name]) for value in model.graph.output]
        try:
            onnx.checker.check_model(self.source.path)
        except onnx.checker.ValidationError as error:
            raise SetupError(f"{self.source.path} is not a valid ONNX model: {one_line(error)}") from error
        domains = {*_RUNTIME_DOMAINS, *(function.domain for function in model.functions)}
        if strangers := {f"{node.domain}.{node.op_type}" for node in model.graph.node if node.domain not in domains}:
            raise SetupError(f"onnxruntime lacks the operator {min(strangers)}; export the model without it")
        self._model = model
        return Interface(PYTHON, self.recipe.max_batch, inputs, ports, profiles)

    def write(self, folder: Path) -> list[Path]:
        self.source.save(self._model, folder)
        shutil.copyfile(_SCRIPT, folder / "model.py")
        return sorted(folder.glob("model.onnx*"))
