"""Reads a Hugging Face `preprocessor_config.json` as an `image` table.

Such a file holds only some settings. The rest, and what they mean, belong to its class in transformers, so only the
classes here are followed. `make test-models` compares each with the original.
"""

import re
from typing import Any

import msgspec

from inferstream.codecs.shared.model_files import ModelFiles
from inferstream.config.models import ImageConfig, ModelConfig
from inferstream.errors import SetupError

Settings = dict[str, Any]

_FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}
# Steps that an `image` table cannot express, and that would change every answer if they were skipped.
_UNSUPPORTED = ("keep_aspect_ratio", "pad_size", "use_square_size")

_COMMON: Settings = {
    **dict.fromkeys(["do_resize", "do_rescale", "do_normalize", "default_to_square"], True),
    "size": 224,
    "resample": 2,
    "rescale_factor": 1 / 255,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_OPENAI = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
_BICUBIC = {"resample": 3}
_CROP = {"default_to_square": False, "do_center_crop": True, "crop_size": 224}
_DETR = _IMAGENET | {"default_to_square": False, "size": {"shortest_edge": 800, "longest_edge": 1333}}

CLASSES: dict[str, Settings] = {
    "Beit": _BICUBIC | {"crop_size": 224},
    **dict.fromkeys(["Bit", "ChineseCLIP", "CLIP"], _BICUBIC | _CROP | _OPENAI),
    "Blip": _BICUBIC | _OPENAI | {"size": 384},
    "ConvNext": _BICUBIC | {"default_to_square": False, "size": 384, "crop_pct": 0.875},
    "DeiT": _BICUBIC | {"size": 256, "do_center_crop": True, "crop_size": 224},
    **dict.fromkeys(["ConditionalDetr", "DeformableDetr", "Detr", "Yolos"], _DETR | {"max_size": 1333}),
    "DINOv3ViT": _IMAGENET,
    "DPT": _BICUBIC | {"size": 384},
    "EfficientNet": _BICUBIC | {"size": 346, "crop_size": 289, "include_top": True},
    "Levit": _BICUBIC | _CROP | _IMAGENET,
    **dict.fromkeys(["Mask2Former", "MaskFormer"], _DETR | {"size_divisor": 32}),
    **dict.fromkeys(["MobileNetV1", "MobileNetV2"], _CROP | {"size": 256}),
    "MobileViT": _BICUBIC | _CROP | {"crop_size": 256, "do_flip_channel_order": True},
    "PoolFormer": _BICUBIC | _CROP | _IMAGENET | {"crop_pct": 0.9},
    "RTDetr": _DETR | {"size": {"height": 640, "width": 640}, "do_normalize": False},
    "Segformer": _IMAGENET | {"size": 512},
    "Siglip": _BICUBIC | {"default_to_square": False, "size": {"height": 224, "width": 224}},
    "ViT": {},
}
"""The defaults of each class, by its name without `ImageProcessor`."""

_NEVER_CROP = {"ConditionalDetr", "DeformableDetr", "Detr", "Mask2Former", "MaskFormer", "RTDetr", "Segformer", "Yolos"}
_MODEL_TYPES = {name.lower(): name for name in CLASSES} | {
    **dict.fromkeys(["convnextv2", "cvt", "regnet", "resnet"], "ConvNext"),
    **dict.fromkeys(["swin", "swinv2", "vitmae", "vitmsn"], "ViT"),
    "dinov2": "Bit",
}


def image_config(config: ModelConfig) -> ImageConfig | None:
    if config.image is None or isinstance(config.image, ImageConfig):
        return config.image
    files = ModelFiles("image", config.image, "preprocessor_config.json")
    # To transformers, a switch that is null is off.
    given = {k: v for k, v in files.parse(files.main).items() if v is not None or k.startswith(("do_", "include_"))}
    stated = given.get("image_processor_type") or given.get("feature_extractor_type") or _class_of_model(files)
    name = re.sub(r"(FeatureExtractor|ImageProcessor)(Fast|Pil)?$", "", str(stated))
    try:
        if name not in CLASSES:
            raise ValueError("the steps of that class are not known")
        settings = _COMMON | CLASSES[name] | given
        return msgspec.convert(_geometry(name, settings) | _values(name, settings), ImageConfig)
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        reason = f"it has no usable {error}" if isinstance(error, KeyError) else error
        message = f"image: cannot follow the {stated} in {files.main}: {reason}; write `image` as a table"
        raise SetupError(message) from error


def _class_of_model(files: ModelFiles) -> str:
    """Older files name no class."""
    name = _MODEL_TYPES.get(str(files.json("config.json").get("model_type")).replace("_", ""))
    if not name:
        raise SetupError(
            f"image: {files.main} has no `image_processor_type`, and no config.json of a known model lies beside it; "
            "add one of them, or write `image` as a table"
        )
    return f"{name}ImageProcessor"


def _geometry(name: str, settings: Settings) -> Settings:
    if steps := [key for key in _UNSUPPORTED if settings.get(key)]:
        raise ValueError(f"it sets `{steps[0]}`")
    if not settings["do_resize"]:
        raise ValueError("it does not resize")
    size = _read_size(settings, "size", settings["default_to_square"])
    crop = _read_size(settings, "crop_size") if settings.get("do_center_crop") and name not in _NEVER_CROP else None
    if name == "PoolFormer" and size.get("width") == size.get("height"):
        size = {"shortest_edge": int((size.get("width") or size["shortest_edge"]) / settings["crop_pct"])}
    if "shortest_edge" not in size and name != "ConvNext":
        return _stretch(name, settings, {"width": size["width"], "height": size["height"]}, crop)
    edge = size["shortest_edge"]
    if name in ("DPT", "Mask2Former", "MaskFormer", "Yolos"):
        raise ValueError("it rounds the size of each picture, unless `size` gives a width and a height")
    if name == "ConvNext":  # It crops by itself, and only below 384 pixels.
        if crop and crop != _square(edge):
            raise ValueError("it crops twice")
        if edge >= 384:
            return {"resize": "stretch"} | _square(edge)
        edge, crop = int(edge / settings["crop_pct"]), _square(edge)
    elif name == "Levit":
        edge, size = int(256 / 224 * edge), {}
    if not crop:
        if "max_size" in CLASSES[name] and isinstance(settings["size"], int):
            size["longest_edge"] = settings["max_size"]
        longest = size["longest_edge"] if name.endswith("Detr") else size.get("longest_edge", 4096)
        return {"resize": "fit", "shortest_edge": edge, "longest_edge": longest}
    if size.get("longest_edge") or max(crop.values()) > edge:
        raise ValueError("it may pad as well as crop")
    return {"resize": "crop", "shortest_edge": edge, "width": crop["width"], "height": crop["height"]}


def _stretch(name: str, settings: Settings, size: Settings, crop: Settings | None) -> Settings:
    if (crop and crop != size) or name == "PoolFormer":
        raise ValueError("it crops as well as stretching")
    multiples = [settings["size_divisor"]] if "size_divisor" in CLASSES[name] else []
    if name == "DPT":
        multiples = [settings.get("ensure_multiple_of"), settings.get("do_pad") and settings.get("size_divisor")]
    if any(side % multiple for side in size.values() for multiple in multiples if multiple):
        raise ValueError("it rounds or pads its `size`")
    return {"resize": "stretch"} | size


def _values(name: str, settings: Settings) -> Settings:
    if settings["resample"] not in _FILTERS:
        raise ValueError(f"its `resample`, {settings['resample']}, is not bilinear, bicubic or Lanczos")
    if name == "DINOv3ViT" and settings["resample"] != 2:
        raise ValueError("it does not clip what its `resample` overshoots")
    own_mean, own_std = (
        value if isinstance(value, list) else [value] * 3 for value in (settings["image_mean"], settings["image_std"])
    )
    mean, std = (own_mean, own_std) if settings["do_normalize"] and name != "MobileViT" else ([0] * 3, [1] * 3)
    if name == "EfficientNet":
        if settings.get("rescale_offset"):
            raise ValueError("it sets `rescale_offset`")
        if settings["include_top"]:
            std = [first * second for first, second in zip(std, own_std, strict=True)]
    return {
        "filter": _FILTERS[settings["resample"]],
        "scale": settings["rescale_factor"] if settings["do_rescale"] else 1,
        "channels": "bgr" if name == "MobileViT" and settings["do_flip_channel_order"] else "rgb",
        "mean": mean,
        "std": std,
    }


def _read_size(settings: Settings, key: str, is_square: bool = True) -> Settings:
    match settings[key]:
        case int(side):
            return _square(side) if is_square else {"shortest_edge": side}
        case [height, width]:
            return {"width": width, "height": height}
        case dict(size):
            return {side: length for side, length in size.items() if length is not None}
    raise KeyError(key)


def _square(side: int) -> Settings:
    return {"width": side, "height": side}
