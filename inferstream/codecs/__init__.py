"""One codec for each task: inputs to tensors, and tensors to results.

A task's module is imported when a model needs it, so that a worker loads OpenCV and tokenizers only to use them.
"""

from functools import cache
from importlib.metadata import entry_points
from inspect import isabstract
from pkgutil import resolve_name

from inferstream.codecs.base import Codec, Misfit, Sample
from inferstream.config import plugins
from inferstream.config.models import ModelConfig
from inferstream.errors import SetupError
from inferstream.schemas.limits import Limits
from inferstream.schemas.names import unknown
from inferstream.schemas.signature import Signature
from inferstream.schemas.tasks import TASKS, YOLO_HEADS

__all__ = ["Codec", "Misfit", "Sample", "check_config", "make_codec"]

_TASK_KEYS = sorted({"options"}.union(*(task.keys for task in TASKS.values())))
# The only heads that read these keys, in a task that has heads.
_HEADS = {"activation": ("detr", "ctc"), "blank": ("ctc",), "append_space": ("ctc",), "keypoint_values": YOLO_HEADS}


def check_config(config: ModelConfig) -> None:
    """Raises `SetupError` for whatever is wrong with `config` that shows without the model's signature."""
    _find(config).check(config)


def make_codec(config: ModelConfig, model: Signature, limits: Limits) -> Codec:
    """Raises `Misfit`, or another `SetupError`, if the configured codec cannot serve `model`."""
    codec = _find(config)
    try:
        return codec(config, model, limits)
    except Misfit as error:
        raise Misfit(f"{error}; the model is {model}") from None


def _find(config: ModelConfig) -> type[Codec]:
    if config.codec:
        return _import_own(config.codec)
    if config.task not in TASKS:
        raise SetupError(f"task: {unknown('task', config.task, TASKS)}")
    heads = TASKS[config.task].codecs
    if config.head not in heads:
        raise SetupError(f"head: {unknown(f'{config.task} head', config.head, filter(None, heads))}")
    defaults = ModelConfig()
    for key in _TASK_KEYS:
        if getattr(config, key) == getattr(defaults, key):
            continue
        if key not in TASKS[config.task].keys:
            raise SetupError(f"{key}: the task {config.task!r} has no use for it; remove it, or set another `task`")
        if key in _HEADS and len(heads) > 1 and config.head not in _HEADS[key]:
            readers = " or ".join(head for head in _HEADS[key] if head in heads)
            raise SetupError(f"{key}: only the head {readers} has a use for it; remove it, or set that `head`")
    codec: type[Codec] = resolve_name(f"{__name__}.{heads[config.head]}")
    return codec


@cache
def _import_own(name: str) -> type[Codec]:
    installed = entry_points(group="inferstream.codecs")
    if not (":" in name or name.endswith(".py") or name in installed.names):
        raise SetupError(f"codec: expected module:Class, or an entry point: {unknown('codec', name, installed.names)}")
    codec = plugins.load("codec", installed[name].value if name in installed.names else name)
    if not (isinstance(codec, type) and issubclass(codec, Codec)) or isabstract(codec):
        raise SetupError(f"codec: {name} must be a subclass of inferstream.codecs.Codec with `encode` and `decode`")
    return codec
