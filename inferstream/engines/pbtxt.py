"""Writes a model's `config.pbtxt` through Triton's own protobuf."""

import json
from typing import Any

from tritonclient.grpc import model_config_pb2 as pb

from inferstream.engines.interface import Interface, Port
from inferstream.engines.recipe import Serving

PLAN, PYTHON = "tensorrt", "python"
_BOUNDS, _SHA256 = "inferstream.bounds", "inferstream.sha256."
_SMALL_BATCH = 16

_GENERATED = ("platform", "input", "output", "version_policy", "instance_group", "dynamic_batching", "model_warmup")


def configure(config: Any, name: str, interface: Interface, versions: dict[int, str], serving: Serving) -> None:
    """Set what follows from the model and the recipe. Other fields of `config`, added by hand, stay.

    `versions` gives the hash of each version to serve.
    """
    for field in _GENERATED:
        config.ClearField(field)
    config.name = name
    config.backend = interface.backend
    config.max_batch_size = interface.max_batch
    # Naming the versions makes replacing this file the one step that publishes a build.
    config.version_policy.specific.versions.extend(versions)
    for ports, entries in (interface.inputs, config.input), (interface.outputs, config.output):
        for port in ports:
            dims = port.shape[bool(interface.max_batch) :]
            entry = entries.add(name=port.name, data_type=_datatype(port), dims=dims or [1])
            if not dims:
                entry.reshape.SetInParent()

    group = config.instance_group.add(count=serving.instances, kind=pb.ModelInstanceGroup.KIND_CPU)
    if interface.backend == PLAN:
        config.platform = "tensorrt_plan"
        group.kind = pb.ModelInstanceGroup.KIND_GPU
        # Triton uses only the first profile unless told otherwise.
        group.profile.extend(str(index) for index in range(len(interface.profiles)))
        if interface.dla_core is not None:
            group.secondary_devices.add(kind="KIND_NVDLA", device_id=interface.dla_core)
        if serving.cuda_graphs or config.optimization.cuda.graphs:
            _capture(config.optimization.cuda, serving.cuda_graphs, interface.max_batch)
    if interface.max_batch > 1:
        config.dynamic_batching.max_queue_delay_microseconds = round(serving.queue_delay * 1e6)

    for index, ranges in enumerate(interface.profiles if serving.warmup else []):
        sample = config.model_warmup.add(name=f"profile {index}", batch_size=1)
        for port in interface.inputs:
            zeros = pb.ModelWarmup.Input(data_type=_datatype(port), dims=ranges[port.name].opt or [1], zero_data=True)
            sample.inputs[port.name].CopyFrom(zeros)

    # Triton shows its clients neither a plan's ranges nor its manifest.
    for stale in [key for key in config.parameters if key.startswith((_BOUNDS, _SHA256))]:
        del config.parameters[stale]
    for version, digest in versions.items():
        config.parameters[f"{_SHA256}{version}"].string_value = digest
    if bounds := interface.bounds():
        config.parameters[_BOUNDS].string_value = json.dumps(bounds)


def fits(config: Any, interface: Interface, version: int, digest: str) -> bool:
    """Whether `config`, which may have been edited or made for an earlier version, is right for this one."""
    own = pb.ModelConfig()
    configure(own, config.name, interface, {version: digest}, Serving())

    def outline(config: Any) -> object:
        tensors = [{t.name: (t.data_type, list(t.dims)) for t in side} for side in (config.input, config.output)]
        return config.backend, tensors, config.parameters.get(f"{_SHA256}{version}")

    return bool(outline(config) == outline(own) and config.max_batch_size <= own.max_batch_size)


def _capture(cuda: Any, is_on: bool, max_batch: int) -> None:
    """A graph serves one batch size, and beside its batcher Triton would capture only 1 and the largest."""
    cuda.graphs = is_on
    if not any(spec.input for spec in cuda.graph_spec):  # Those with shapes were written by hand.
        del cuda.graph_spec[:]
        for size in sorted({*range(1, min(max_batch, _SMALL_BATCH) + 1), max_batch}) if is_on and max_batch else []:
            cuda.graph_spec.add(batch_size=size)


def _datatype(port: Port) -> str:
    return "TYPE_STRING" if port.datatype == "BYTES" else f"TYPE_{port.datatype}"
