"""Reads a Hugging Face `preprocessor_config.json` as an `image` table."""

from typing import Any

import msgspec

from inferstream.codecs.shared.model_files import ModelFiles
from inferstream.errors import SetupError
from inferstream.schemas.model_config import ImageConfig, ModelConfig

_FILTERS = {1: "lanczos", 2: "bilinear", 3: "bicubic"}
# Steps that an `image` table cannot express, and that would change every answer if they were skipped.
_UNSUPPORTED = ("keep_aspect_ratio", "do_thumbnail", "do_align_long_axis", "rescale_offset", "do_color_quantize")


def image_config(config: ModelConfig) -> ImageConfig | None:
    if config.image is None or isinstance(config.image, ImageConfig):
        return config.image
    files = ModelFiles("image", config.image, "preprocessor_config.json")
    settings = files.parse(files.main)
    try:
        return msgspec.convert(_geometry(settings) | _values(settings), ImageConfig)
    except (KeyError, TypeError, ValueError) as error:
        reason = f"it has no usable {error}" if isinstance(error, KeyError) else error
        raise SetupError(f"image: cannot follow {files.main}: {reason}; write `image` as a table") from error


def _geometry(settings: dict[str, Any]) -> dict[str, Any]:
    if steps := [key for key in _UNSUPPORTED if settings.get(key)]:
        raise ValueError(f"it sets `{steps[0]}`")
    if not settings.get("do_resize", True):
        raise ValueError("it does not resize")
    size, crop = settings["size"], settings.get("do_center_crop") and settings["crop_size"]
    if isinstance(size, int):  # In older files, what the number means depends on the other keys.
        is_edge = crop or "crop_pct" in settings or "max_size" in settings
        size = {"shortest_edge": size, "longest_edge": settings.get("max_size")} if is_edge else _square(size)
    crop = _square(crop) if crop and isinstance(crop, int) else crop
    if "shortest_edge" not in size:
        if (crop and crop != size) or (settings.get("do_pad") and "format" not in settings):
            raise ValueError("it crops or pads as well as stretching")
        return {"resize": "stretch", "width": size["width"], "height": size["height"]}
    edge = size["shortest_edge"]
    if crop:
        return {"resize": "crop", "shortest_edge": edge, "width": crop["width"], "height": crop["height"]}
    if "crop_pct" in settings:  # ConvNeXt's processor, which ResNets use too, crops only below 384 pixels.
        cropped = {"resize": "crop", "shortest_edge": int(edge / (settings["crop_pct"] or 0.875))}
        return (cropped if edge < 384 else {"resize": "stretch"}) | _square(edge)
    return {"resize": "fit", "shortest_edge": edge, "longest_edge": size.get("longest_edge") or 4096}


def _values(settings: dict[str, Any]) -> dict[str, Any]:
    values = {
        "filter": _FILTERS[settings.get("resample", 2)],
        "scale": settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1,
        "channels": "bgr" if settings.get("do_flip_channel_order") else "rgb",
    }
    if settings.get("do_normalize", "image_mean" in settings):
        for key in ("mean", "std"):
            value = settings[f"image_{key}"]
            values[key] = value if isinstance(value, list) else [value] * 3
    return values


def _square(side: int) -> dict[str, Any]:
    return {"width": side, "height": side}
