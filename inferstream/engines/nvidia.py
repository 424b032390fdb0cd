"""Finds TensorRT and the GPU, and listens to what TensorRT logs."""

import ctypes
import importlib
import re
from functools import cache
from typing import Any

from inferstream.engines.watcher import Watcher
from inferstream.errors import SetupError, one_line

_ELSEWHERE = (
    "build in the container that matches the project's Triton: "
    "`docker compose run --rm builder MODEL.onnx --max-batch N`; without a GPU, use --cpu"
)
_COMPUTE_CAPABILITY = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


def import_tensorrt(rtx: bool) -> Any:
    """Never gives one in place of the other: Triton is not known to load the plans of TensorRT-RTX."""
    try:
        trt = importlib.import_module("tensorrt_rtx" if rtx else "tensorrt")
    except (ImportError, OSError) as error:
        if rtx:
            raise SetupError(f"cannot load TensorRT-RTX ({one_line(error)}); run `pip install tensorrt-rtx`") from error
        raise SetupError(
            f"cannot load TensorRT ({one_line(error)}); run `pip install tensorrt==VERSION` with the exact version "
            f"in your Triton, or {_ELSEWHERE}"
        ) from error
    if not rtx and int(trt.__version__.partition(".")[0]) < 10:
        raise SetupError(f"TensorRT {trt.__version__} is too old; install version 10 or 11, or {_ELSEWHERE}")
    return trt


def find_gpu() -> str | None:
    """The GPU that TensorRT will use. The driver is asked, since `nvidia-smi` ignores CUDA_VISIBLE_DEVICES."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, name, numbers = ctypes.c_int(), ctypes.create_string_buffer(256), (ctypes.c_int(), ctypes.c_int())
    if cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), 0) or cuda.cuDeviceGetName(name, len(name), device):
        return None
    for number, attribute in zip(numbers, _COMPUTE_CAPABILITY, strict=True):
        cuda.cuDeviceGetAttribute(ctypes.byref(number), attribute, device)
    return f"{name.value.decode()} (compute capability {numbers[0].value}.{numbers[1].value})"


def require_gpu() -> str:
    if gpu := find_gpu():
        return gpu
    raise SetupError(f"TensorRT finds no NVIDIA GPU or no driver; on a machine with the serving GPU, {_ELSEWHERE}")


class Log:
    """What TensorRT has logged. It keeps the first logger that it is given for good, so all builds share this one."""

    def __init__(self, trt: Any) -> None:
        self.errors: list[str] = []
        self.warnings: dict[str, None] = {}
        log = self

        class Logger(trt.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    log.errors.append(message)
                elif severity == trt.ILogger.Severity.WARNING and "has Int64 binding" not in message:  # it always has
                    log.warnings[one_line(message)] = None

        self.logger = Logger()

    def clear(self) -> None:
        self.errors.clear()
        self.warnings.clear()

    def first_error(self) -> str | None:
        """Later errors follow from the first, or mislead: most are trailed by one about CUDA."""
        if not self.errors:
            return None
        message = re.sub(r"\s+In \S+ at \S+:\d+", "", one_line(self.errors[0]))
        wrapped = re.search(r"Error Code \d+: [\w ]+ \((.*)\)$", message)
        return (wrapped[1] if wrapped else message).rstrip(". ")


log_of = cache(Log)


def progress_monitor(trt: Any, watcher: Watcher) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            watcher.start(phase, parent, steps)

        def step_complete(self, phase: str, step: int) -> bool:
            watcher.advance(phase, step + 1)
            return not watcher.cancelled

        def phase_finish(self, phase: str) -> None:
            watcher.finish(phase)

    return Monitor()
