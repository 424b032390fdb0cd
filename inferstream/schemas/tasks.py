"""The tasks. Everything that differs by task is in its entry here, or in the codec that the entry names."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from inferstream.schemas import inputs, outputs
from inferstream.schemas.tensor import Tensor


class Task(NamedTuple):
    codecs: Mapping[str | None, str]
    """For each head, its class in `inferstream.codecs`. It is named, since a client must not load its libraries."""
    inputs: tuple[type[Struct], ...]
    """The forms of a request's `input`. With none, it holds the model's own tensors."""
    params: type[Struct]
    output: object
    keys: frozenset[str]
    """Those that it reads of the keys of `[models.NAME]` that only some tasks read."""

    @property
    def takes_prompt(self) -> bool:
        return any("prompt" in form.__struct_fields__ for form in self.inputs)

    @property
    def takes_only_pictures(self) -> bool:
        return self.inputs == _PICTURE


YOLO_HEADS = ("yolo", "yolov5", "yolov8", "yolo_end_to_end")
_PICTURE = (inputs.ImageInput,)
_PICTURE_OR_TEXT = (inputs.ImageInput, inputs.TextInput)
_VISION = frozenset({"tensors", "image", "labels"})
_TEXT = frozenset({"tensors", "image", "tokenizer", "max_tokens"})

TASKS = {
    "tensor": Task({None: "tensor:TensorCodec"}, (), inputs.TensorParams, dict[str, Tensor], frozenset()),
    "classification": Task(
        {None: "classification:Classifier"},
        _PICTURE_OR_TEXT,
        inputs.ClassificationParams,
        outputs.Classification,
        _TEXT | {"labels", "activation"},
    ),
    "embedding": Task(
        {None: "embedding:Embedder"},
        _PICTURE_OR_TEXT,
        inputs.NoParams,
        outputs.Embedding,
        _TEXT | {"pooling", "normalize"},
    ),
    "detection": Task(
        {
            None: "vision.ensembles:DetectionEnsemble",
            **dict.fromkeys(YOLO_HEADS, "vision.yolo:YoloDetector"),
            "efficient_nms": "vision.detectors:EfficientNms",
            "detr": "vision.detectors:Detr",
        },
        _PICTURE,
        inputs.ObjectParams,
        outputs.Detections,
        _VISION | {"activation"},
    ),
    "keypoint": Task(
        {None: "vision.ensembles:KeypointEnsemble", **dict.fromkeys(YOLO_HEADS, "vision.yolo:YoloPoser")},
        _PICTURE,
        inputs.ObjectParams,
        outputs.Poses,
        _VISION | {"keypoint_values"},
    ),
    "ocr": Task(
        {None: "vision.ensembles:OcrEnsemble", "ctc": "vision.ctc:LineReader"},
        _PICTURE,
        inputs.LineParams,
        outputs.TextLines,
        _VISION | {"activation", "blank", "append_space"},
    ),
    "instance_segmentation": Task(
        {None: "vision.ensembles:InstanceEnsemble", **dict.fromkeys(YOLO_HEADS, "vision.yolo:YoloSegmenter")},
        _PICTURE,
        inputs.ObjectParams,
        outputs.Instances,
        _VISION,
    ),
    "semantic_segmentation": Task(
        {None: "vision.ensembles:SemanticEnsemble", "logits": "vision.semantic:PixelClassifier"},
        _PICTURE,
        inputs.StuffParams,
        outputs.Stuffs,
        _VISION,
    ),
    "text_generation": Task(
        {None: "text.generation:TextGenerator"},
        (inputs.GenerationInput,),
        inputs.GenerationParams,
        outputs.GeneratedText,
        frozenset({"tensors", "cumulative"}),
    ),
    "text_to_image": Task(
        {None: "text.generation:ImageGenerator"},
        (inputs.PaintingInput,),
        inputs.PaintingParams,
        outputs.GeneratedImages,
        frozenset({"tensors"}),
    ),
}

PROMPTED = {name: task.inputs[0] for name, task in TASKS.items() if task.takes_prompt}
"""The tasks that take a prompt, each with the type of its input."""
