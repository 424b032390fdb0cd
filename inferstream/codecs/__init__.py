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

__all__ = ["Codec", "Misfit", "Sample", "check_config", "make_codec"]

_YOLO = ("yolo", "yolov5", "yolov8", "yolo_end_to_end")

# The codec for each task and head.
CODECS: dict[str, dict[str | None, str]] = {
    "tensor": {None: "tensor:TensorCodec"},
    "classification": {None: "classification:Classifier"},
    "embedding": {None: "embedding:Embedder"},
    "detection": {
        None: "vision.ensembles:DetectionEnsemble",
        **dict.fromkeys(_YOLO, "vision.yolo:YoloDetector"),
        "efficient_nms": "vision.detectors:EfficientNms",
        "detr": "vision.detectors:Detr",
    },
    "keypoint": {None: "vision.ensembles:KeypointEnsemble", **dict.fromkeys(_YOLO, "vision.yolo:YoloPoser")},
    "ocr": {None: "vision.ensembles:OcrEnsemble", "ctc": "vision.ctc:LineReader"},
    "instance_segmentation": {
        None: "vision.ensembles:InstanceEnsemble",
        **dict.fromkeys(_YOLO, "vision.yolo:YoloSegmenter"),
    },
    "semantic_segmentation": {None: "vision.ensembles:SemanticEnsemble", "logits": "vision.semantic:PixelClassifier"},
    "text_generation": {None: "text.generation:TextGenerator"},
    "text_to_image": {None: "text.generation:ImageGenerator"},
}

# The keys that only some tasks read.
_TEXT = {"tokenizer", "max_tokens"}
_KEYS = {
    "tensor": set(),
    "classification": {"tensors", "image", "labels", "activation", *_TEXT},
    "embedding": {"tensors", "image", "pooling", "normalize", *_TEXT},
    "detection": {"tensors", "image", "labels", "activation"},
    "keypoint": {"tensors", "image", "labels", "keypoint_values"},
    "ocr": {"tensors", "image", "labels", "activation", "blank", "append_space"},
    "instance_segmentation": {"tensors", "image", "labels"},
    "semantic_segmentation": {"tensors", "image", "labels"},
    "text_generation": {"tensors", "cumulative"},
    "text_to_image": {"tensors"},
}
# The only heads that read these keys, in a task that has heads.
_HEADS = {"activation": ("detr", "ctc"), "blank": ("ctc",), "append_space": ("ctc",), "keypoint_values": _YOLO}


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
    if config.task not in CODECS:
        raise SetupError(f"task: {unknown('task', config.task, CODECS)}")
    heads = CODECS[config.task]
    if config.head not in heads:
        raise SetupError(f"head: {unknown(f'{config.task} head', config.head, filter(None, heads))}")
    defaults = ModelConfig()
    for key in sorted({"options"}.union(*_KEYS.values())):
        if getattr(config, key) == getattr(defaults, key):
            continue
        if key not in _KEYS[config.task]:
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
