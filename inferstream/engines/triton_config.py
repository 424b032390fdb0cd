"""Writes a model's `config.pbtxt` through Triton's own protobuf."""

import json
from typing import Any

from tritonclient.grpc import model_config_pb2 as pb

from inferstream.engines.interface import Interface, Port
from inferstream.engines.recipe import Serving

PLAN, PYTHON = "tensorrt", "python"
BOUNDS_PARAMETER = "inferstream.bounds"

_GENERATED = ("platform", "input", "output", "version_policy", "instance_group", "dynamic_batching", "model_warmup")


def configure(config: Any, name: str, interface: Interface, versions: list[int], serving: Serving) -> None:
    """Set what follows from the model and the recipe. Other fields of `config`, added by hand, stay."""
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
            config.optimization.cuda.graphs = serving.cuda_graphs
    if interface.max_batch > 1:
        config.dynamic_batching.max_queue_delay_microseconds = round(serving.queue_delay * 1e6)

    for index, ranges in enumerate(interface.profiles if serving.warmup else []):
        sample = config.model_warmup.add(name=f"profile {index}", batch_size=1)
        for port in interface.inputs:
            zeros = pb.ModelWarmup.Input(data_type=_datatype(port), dims=ranges[port.name].opt or [1], zero_data=True)
            sample.inputs[port.name].CopyFrom(zeros)

    config.parameters.pop(BOUNDS_PARAMETER, None)
    if bounds := interface.bounds():
        config.parameters[BOUNDS_PARAMETER].string_value = json.dumps(bounds)


def fits(config: Any, interface: Interface) -> bool:
    """Whether a model can run under `config`, which may have been edited or made for an earlier version."""
    own = pb.ModelConfig()
    configure(own, config.name, interface, [], Serving())

    def outline(config: Any) -> object:
        sides = config.input, config.output
        return config.backend, [{entry.name: (entry.data_type, list(entry.dims)) for entry in side} for side in sides]

    return bool(outline(config) == outline(own) and config.max_batch_size <= own.max_batch_size)


def _datatype(port: Port) -> str:
    return "TYPE_STRING" if port.datatype == "BYTES" else f"TYPE_{port.datatype}"
