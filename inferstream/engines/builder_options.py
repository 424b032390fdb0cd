"""The `[builder]` table of a recipe: every setting of TensorRT's `IBuilderConfig`.

`BuilderOptions` is the only list of them. It is the schema, says how each is applied, and makes the manual.
TensorRT's setters seldom raise: they log, or say nothing, and keep the old value. So each value is read back.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, Protocol, cast

from msgspec import Meta, Struct, field, structs

from inferstream.schemas.names import unknown
from inferstream.schemas.units import Size

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Index = Annotated[int, Meta(ge=0, le=2**31 - 1)]

_STREAMS = {"default": 0, "legacy": 1, "per_thread": 2}


@dataclass
class Setup:
    """The TensorRT module, and its objects for one build."""

    trt: Any
    builder: Any
    network: Any
    config: Any

    def member(self, enum: str, name: str) -> Any:
        """Members are looked up by name, because their numbers differ between versions."""
        members = getattr(self.trt, enum).__members__
        if name.upper() not in members:
            raise ValueError(unknown(enum, name, map(str.lower, members)))
        return members[name.upper()]


class Setter(Protocol):
    def __call__(self, setup: Setup, value: Any, /) -> None:
        """Raises ValueError if the value did not take, and AttributeError if this TensorRT lacks the setting."""


@dataclass(frozen=True)
class Option:
    members: str
    """The members of `IBuilderConfig` that it stands for, without their `set` or `get`."""
    apply: Setter | None
    """None for an option that is applied as part of another."""
    empty: Callable[[], Any]
    rtx: bool
    """False where TensorRT-RTX takes the value and does nothing with it."""

    def __call__(self) -> Any:
        """An option is its field's default factory, which keeps the two in one place."""
        return self.empty()


def _option(members: str, apply: Setter | None, empty: type = NoneType, *, rtx: bool = True) -> Any:
    return field(default_factory=Option(members, apply, empty, rtx))


def _expect(wanted: Any, found: Any) -> None:
    if found != wanted:
        raise ValueError(f"it was ignored, and is still {getattr(found, 'name', found)}")


def _property(name: str, enum: str | None = None) -> Setter:
    def apply(setup: Setup, value: Any) -> None:
        wanted = setup.member(enum, value) if enum else value
        setattr(setup.config, name, wanted)
        _expect(wanted, getattr(setup.config, name))

    return apply


def _each(name: str, enum: str) -> Setter:
    def apply(setup: Setup, values: dict[str, Any]) -> None:
        for key, value in values.items():
            getattr(setup.config, f"set_{name}")(setup.member(enum, key), value)
            _expect(value, getattr(setup.config, f"get_{name}")(setup.member(enum, key)))

    return apply


def _flags(setup: Setup, values: dict[str, bool]) -> None:
    flags = {setup.member("BuilderFlag", name): is_on for name, is_on in values.items()}
    for flag in sorted(flags, key=int):  # EXCLUDE_LEAN_RUNTIME takes only after VERSION_COMPATIBLE
        (setup.config.set_flag if flags[flag] else setup.config.clear_flag)(flag)
    for flag, is_on in flags.items():
        if setup.config.get_flag(flag) != is_on:
            raise ValueError(f"{flag.name.lower()} was ignored")


def _tactic_sources(setup: Setup, names: list[str]) -> None:
    mask = sum({1 << int(setup.member("TacticSource", name)) for name in names})
    setup.config.set_tactic_sources(mask)
    _expect(mask, setup.config.get_tactic_sources())


def _compute_capabilities(setup: Setup, names: list[str]) -> None:
    capabilities = [setup.member("ComputeCapability", name) for name in names]
    _property("num_compute_capabilities")(setup, len(capabilities))
    for index, capability in enumerate(capabilities):
        setup.config.set_compute_capability(capability, index)
        _expect(capability, setup.config.get_compute_capability(index))


def _layer_devices(setup: Setup, devices: dict[str, str]) -> None:
    layers = [setup.network.get_layer(index) for index in range(setup.network.num_layers)]
    for pattern, name in devices.items():
        matches = [layer for layer in layers if layer.name == pattern or fnmatchcase(layer.name, pattern)]
        if not matches:
            raise ValueError(unknown("layer", pattern, [layer.name for layer in layers]))
        for layer in matches:
            if name == "default":
                setup.config.reset_device_type(layer)
                _expect(False, setup.config.is_device_type_set(layer))
            elif name == "dla" and not setup.config.can_run_on_DLA(layer):
                raise ValueError(f"the layer {layer.name!r} cannot run on DLA")
            else:
                setup.config.set_device_type(layer, setup.member("DeviceType", name))
                _expect(setup.member("DeviceType", name), setup.config.get_device_type(layer))


def _plugins_to_serialize(setup: Setup, paths: list[Path]) -> None:
    _property("plugins_to_serialize")(setup, list(map(str, paths)))


def _profile_stream(setup: Setup, stream: Any) -> None:
    _property("profile_stream")(setup, _STREAMS.get(stream, stream))


class BuilderOptions(Struct, frozen=True, kw_only=True):
    """The settings of TensorRT's `IBuilderConfig`. What is left out keeps TensorRT's default."""

    flags: dict[str, bool] = _option("Flag, Flags, clearFlag", _flags, dict)
    """Turns members of `BuilderFlag` on or off: `{ sparse_weights = true, tf32 = false }`. `version_compatible` lets
    later versions of TensorRT load the plan.
    """
    memory_pools: dict[str, Size] = _option("MemoryPoolLimit", _each("memory_pool_limit", "MemoryPoolType"), dict)
    """Limits by `MemoryPoolType`: `{ workspace = "2GiB" }`. `tactic_dram` and DLA pools take powers of two."""
    optimization_level: Annotated[int, Meta(ge=0, le=5)] | None = _option(
        "BuilderOptimizationLevel", _property("builder_optimization_level")
    )
    """How long to search for fast kernels. TensorRT's default is 3."""
    tiling_optimization_level: Literal["none", "fast", "moderate", "full"] | None = _option(
        "TilingOptimizationLevel", _property("tiling_optimization_level", "TilingOptimizationLevel")
    )
    """How long to search for ways of keeping data in the on-chip cache. From TensorRT 10.8."""
    l2_limit_for_tiling: Size | None = _option("L2LimitForTiling", _property("l2_limit_for_tiling"))
    """The L2 cache that tiling may use."""
    tactic_sources: list[str] | None = _option("TacticSources", _tactic_sources)
    """The members of `TacticSource` to allow, such as `jit_convolutions`. An empty list allows none."""
    max_tactics: Count | None = _option("MaxNbTactics", _property("max_num_tactics"))
    """The most tactics to time for one choice. From 10.6."""
    avg_timing_iterations: Count | None = _option("AvgTimingIterations", _property("avg_timing_iterations"))
    """How many runs each timing is the mean of."""
    timing_cache: Path | None = _option("TimingCache, createTimingCache", None, rtx=False)
    """A file of kernel timings: loaded if it exists, merged with what other builds add to it, and saved."""
    timing_cache_imports: list[Path] = _option("TimingCache", None, list, rtx=False)
    """Further timing caches to merge in. They are only read."""
    timing_cache_ignore_mismatch: bool = _option("TimingCache", None, bool, rtx=False)
    """Accept timings that were taken on another kind of GPU."""
    profile_stream: Literal["default", "legacy", "per_thread"] | int | None = _option("ProfileStream", _profile_stream)
    """The CUDA stream for timing. A stream's handle only from Python."""
    max_aux_streams: Index | None = _option("MaxAuxStreams", _property("max_aux_streams"))
    """Further CUDA streams for layers that can run in parallel. 0 saves memory."""
    hardware_compatibility: Literal["none", "ampere_plus", "same_compute_capability"] | None = _option(
        "HardwareCompatibilityLevel", _property("hardware_compatibility_level", "HardwareCompatibilityLevel"), rtx=False
    )
    """Which other GPUs can load the plan, at some cost in speed. The last choice is there from 10.9."""
    compute_capabilities: list[str] = _option("ComputeCapability, NbComputeCapabilities", _compute_capabilities, list)
    """The GPUs to build for: `["sm86", "sm89"]`, or `["current"]`. Only in TensorRT-RTX."""
    runtime_platform: Literal["same_as_build", "windows_amd64"] | None = _option(
        "RuntimePlatform", _property("runtime_platform", "RuntimePlatform")
    )
    """The system that will load the plan. From 10.3."""
    engine_capability: Literal["standard", "safety", "dla_standalone"] | None = _option(
        "EngineCapability", _property("engine_capability", "EngineCapability")
    )
    """The runtime to build for. Triton is a `standard` one."""
    default_device: Literal["gpu", "dla"] | None = _option(
        "DefaultDeviceType", _property("default_device_type", "DeviceType")
    )
    """Where layers run. With `dla`, the flag `gpu_fallback` allows layers that DLA lacks."""
    dla_core: Index | None = _option("DLACore", _property("DLA_core"), rtx=False)
    """The DLA core to build for. Triton is told to use it."""
    layer_devices: dict[str, Literal["gpu", "dla", "default"]] = _option(
        "DeviceType, isDeviceTypeSet, resetDeviceType, canRunOnDLA", _layer_devices, dict
    )
    """Devices by layer name or glob pattern, later entries winning: `{ "/head/*" = "gpu" }`."""
    preview_features: dict[str, bool] = _option("PreviewFeature", _each("preview_feature", "PreviewFeature"), dict)
    """Turns members of `PreviewFeature` on or off."""
    plugins: list[Path] = _option("", None, list)
    """Plugin libraries to load for the build. Triton needs them too: `--backend-config=tensorrt,plugins=`."""
    plugins_to_serialize: list[Path] = _option("PluginToSerialize, NbPluginsToSerialize", _plugins_to_serialize, list)
    """Plugin libraries to load for the build and to store in the plan."""
    profiling_verbosity: Literal["none", "layer_names_only", "detailed"] | None = _option(
        "ProfilingVerbosity", _property("profiling_verbosity", "ProfilingVerbosity")
    )
    """How much the plan tells profilers about its layers."""

    def __post_init__(self) -> None:
        if self.l2_limit_for_tiling is not None and self.tiling_optimization_level in (None, "none"):
            raise ValueError("`l2_limit_for_tiling` does nothing without a `tiling_optimization_level`")
        dla_pools = any(pool.lower().startswith("dla_") for pool in self.memory_pools)
        if (dla_pools or self.dla_core is not None) and not self.uses_dla:
            raise ValueError('DLA settings do nothing unless `default_device` or one of `layer_devices` is "dla"')
        if (self.timing_cache or self.timing_cache_imports) and "disable_timing_cache" in self.flags_on:
            raise ValueError("a timing cache does nothing with the flag `disable_timing_cache`")

    @property
    def uses_dla(self) -> bool:
        return "dla" in (self.default_device, *self.layer_devices.values())

    @property
    def flags_on(self) -> set[str]:
        return {name.lower() for name, is_on in self.flags.items() if is_on}

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in structs.asdict(self).items() if value != OPTIONS[name].empty()}


OPTIONS = {entry.name: cast(Option, entry.default_factory) for entry in structs.fields(BuilderOptions)}
