"""Builds a plan with TensorRT 10, TensorRT 11 or TensorRT-RTX."""

import ctypes
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import onnx

from inferstream.engines.builder_options import OPTIONS, Setup
from inferstream.engines.compilers import Compiler, Outputs
from inferstream.engines.files import replace_file
from inferstream.engines.graph import Axis, Source, inputs_of, unbatchable
from inferstream.engines.interface import DYNAMIC, Interface, Port, Ranges
from inferstream.engines.nvidia import find_gpu, import_tensorrt, log_of, progress_monitor, require_gpu
from inferstream.engines.pbtxt import PLAN
from inferstream.engines.profiles import refuse_overlap
from inferstream.engines.recipe import Profile, Recipe
from inferstream.engines.repository import locked
from inferstream.engines.watcher import Watcher
from inferstream.errors import SetupError, one_line

_DATATYPES = {"FLOAT": "FP32", "HALF": "FP16"} | {n: n for n in ("BF16", "BOOL", "UINT8", "INT8", "INT32", "INT64")}
_UNREADABLE_TYPES = ("STRING", "INT16", "UINT16", "UINT32", "UINT64")
# These exist only in TensorRT 10, where they need a weakly typed network.
_PRECISION_FLAGS = {"fp16", "bf16", "fp8", "fp4", "int8", "int4"} | {
    f"{verb}_precision_constraints" for verb in ("obey", "prefer")
}


class PlanCompiler(Compiler):
    def __init__(self, source: Source, recipe: Recipe, watcher: Watcher, *, rtx: bool) -> None:
        super().__init__(source, recipe, watcher)
        self.trt, self.options, self.rtx = import_tensorrt(rtx), recipe.builder, rtx
        self.name = f"{'TensorRT-RTX' if rtx else 'TensorRT'} {self.trt.__version__}"
        self.gpu = find_gpu() if rtx else require_gpu()
        self.code = self.options.plugins + self.options.plugins_to_serialize
        self.log = log_of(self.trt)
        for name in self.options.given():
            if rtx and not OPTIONS[name].rtx:
                raise SetupError(f"builder.{name}: {self.name} ignores this option; leave it out")

    def _load(self, model: onnx.ModelProto, profiles: list[Ranges], outputs: Outputs) -> Interface:
        refuse_overlap(self.recipe, profiles)
        self.log.clear()
        try:
            builder = self.trt.Builder(self.log.logger)
        except TypeError as error:  # the bindings' word for a null pointer
            raise self._failure("cannot start; check that the NVIDIA driver is new enough for it") from error
        if self.options.uses_dla and not builder.num_DLA_cores:
            raise SetupError(f"the recipe asks for DLA, but {self.name} finds no DLA core on this machine")
        self._load_plugins(builder)
        strong = 1 << int(self.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        network = builder.create_network(0 if self.options.flags_on & _PRECISION_FLAGS else strong)
        self.setup = Setup(self.trt, builder, network, builder.create_builder_config())
        self._parse(model)
        self._apply_options()
        self._load_timings()

        inputs = [self._port(network.get_input(index), None) for index in range(network.num_inputs)]
        tensors = [network.get_output(index) for index in range(network.num_outputs)]
        ports = [self._port(tensor, outputs[tensor.name]) for tensor in tensors]
        for profile, ranges in zip(self.recipe.profiles or [Profile()], profiles, strict=True):
            self._add_profile(profile, ranges)
        core = (self.options.dla_core or 0) if self.options.uses_dla else None
        return Interface(PLAN, self.recipe.max_batch, inputs, ports, profiles, core)

    def write(self, folder: Path) -> list[Path]:
        setup = self.setup
        setup.config.progress_monitor = progress_monitor(self.trt, self.watcher)
        self.log.errors.clear()
        # On the main thread, Ctrl-C would be raised inside TensorRT's callbacks, which swallow it.
        with self.watcher.phase(f"Building with {self.name}"), ThreadPoolExecutor(1) as thread:
            try:
                plan = thread.submit(setup.builder.build_serialized_network, setup.network, setup.config).result()
            except BaseException:
                self.watcher.cancelled = True
                raise
        if plan is None:
            raise self._failure("could not build the engine")
        (folder / "model.plan").write_bytes(plan)
        self._save_timings()
        for warning in self.log.warnings:
            self.watcher.note(f"{self.name}: {warning}")
        return [folder / "model.plan"]

    def _failure(self, what: str) -> SetupError:
        return SetupError(": ".join(filter(None, [f"{self.name} {what}", self.log.first_error()])))

    def _load_plugins(self, builder: Any) -> None:
        self.trt.init_libnvinfer_plugins(self.log.logger, "")
        for path in self.code:
            try:
                library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
            except OSError as error:
                raise SetupError(f"cannot load the plugin library {error}") from error
            # Older libraries register their plugins on loading; newer ones wait to be asked.
            if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
                builder.get_plugin_registry().load_library(str(path))

    def _parse(self, model: onnx.ModelProto) -> None:
        for value in [*inputs_of(model), *model.graph.output]:
            if (kind := onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type)) in _UNREADABLE_TYPES:
                raise SetupError(f"{value.name!r} holds {kind}, which TensorRT lacks; export the model without it")
        self.log.errors.clear()
        # The network refers to weights that the parser owns.
        self._parser = parser = self.trt.OnnxParser(self.setup.network, self.log.logger)
        self._folder = tempfile.TemporaryDirectory()
        if parser.parse_from_file(str(self.source.save(model, Path(self._folder.name)))):
            return
        if not parser.num_errors:
            raise self._failure(f"cannot read {self.source.path}")
        error = parser.get_error(0)
        if "Plugin not found" in error.desc():
            raise SetupError(
                f"{self.name} lacks the operator {error.node_operator()}; "
                "export the model without it, or name a library that has it in `builder.plugins`"
            )
        node = f", at its {error.node_operator()} node {error.node_name()!r}" if error.node_operator() else ""
        raise SetupError(f"{self.name} cannot read {self.source.path}{node}: {one_line(error.desc())}")

    def _apply_options(self) -> None:
        for name, value in self.options.given().items():
            self.log.errors.clear()
            try:
                if apply := OPTIONS[name].apply:
                    apply(self.setup, value)
            except AttributeError as error:
                raise SetupError(f"builder.{name}: {self.name} lacks this option") from error
            except (TypeError, ValueError) as error:
                reason = self.log.first_error() or str(error).partition("\n")[0]
                raise SetupError(f"builder.{name}: {self.name} does not take this: {reason}") from error

    def _port(self, tensor: Any, inferred: list[Axis] | None) -> Port:
        """Types come from the network, since the parser changes some: DOUBLE becomes FP32."""
        if tensor.dtype.name not in _DATATYPES:
            raise SetupError(f"{tensor.name!r} holds {tensor.dtype.name}, which Triton cannot serve")
        if tensor.is_network_input and tensor.is_shape_tensor:
            raise SetupError(f"the values of the input {tensor.name!r} decide a shape; export it as a constant")
        shape = tuple(tensor.shape)
        if self.recipe.max_batch and shape[:1] != (DYNAMIC,):
            raise unbatchable(tensor.name)
        # Codecs recognise a model by its sizes, some of which the parser leaves open.
        if inferred and len(inferred) == len(shape):
            pairs = zip(shape, inferred, strict=True)
            shape = tuple(axis if size == DYNAMIC and isinstance(axis, int) else size for size, axis in pairs)
        return Port(tensor.name, _DATATYPES[tensor.dtype.name], shape)

    def _add_profile(self, profile: Profile, ranges: Ranges) -> None:
        most = self.recipe.max_batch
        batches = [(1,), (profile.opt_batch or most,), (most,)] if most else [(), (), ()]
        added = self.setup.builder.create_optimization_profile()
        self.log.errors.clear()
        for name, sample in ranges.items():
            shapes = zip(batches, (sample.min, sample.opt, sample.max), strict=True)
            added.set_shape(name, *(batch + shape for batch, shape in shapes))
        if self.setup.config.add_optimization_profile(added) < 0:
            raise self._failure("refuses a profile")

    def _load_timings(self) -> None:
        own, imports = self.options.timing_cache, self.options.timing_cache_imports
        if own or imports:
            self._timings = self.setup.config.create_timing_cache(b"")
            for path in [own, *imports] if own and own.exists() else imports:
                self._merge_timings(path)
            if not self.setup.config.set_timing_cache(self._timings, self.options.timing_cache_ignore_mismatch):
                raise self._failure("refuses the timing cache")

    def _merge_timings(self, path: Path) -> None:
        self.log.errors.clear()
        other = self.setup.config.create_timing_cache(path.read_bytes())
        # For a file that it cannot read, TensorRT logs an error and returns an empty cache.
        is_read = other is not None and not self.log.errors
        if not (is_read and self._timings.combine(other, self.options.timing_cache_ignore_mismatch)):
            raise SetupError(
                f"{self.name} cannot use the timing cache {path}, which is damaged or from another GPU or version; "
                "delete it, or name another"
            )

    def _save_timings(self) -> None:
        if path := self.options.timing_cache:
            try:
                with locked(path.parent):
                    if path.exists():  # other builds may have added to it meanwhile
                        self._merge_timings(path)
                    replace_file(path, bytes(self._timings.serialize()))
            except (OSError, SetupError) as error:  # not worth losing the plan for
                self.watcher.note(f"The timing cache was not saved: {error}")
