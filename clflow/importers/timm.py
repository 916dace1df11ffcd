"""timm's evaluation transform, from a model's `config.json`, without importing timm."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from clflow.errors import PipelineError
from clflow.importers.torchvision.steps import FILTERS, Steps

Config = Mapping[str, Any]

# What timm takes for a field that is missing, null or zero.
_DEFAULTS: Config = {
    "input_size": (3, 224, 224),
    "interpolation": "bicubic",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "crop_pct": 0.875,
    "crop_mode": "center",
}
# A model's config has the first, and transformers' wrapper of its transform the second.
_SECTIONS = ("pretrained_cfg", "data_config")


def is_timm_config(config: Config) -> bool:
    """The oldest files have no section for the transform's fields."""
    return any(isinstance(config.get(key), Mapping) for key in _SECTIONS) or config.keys() >= {
        "architecture",
        "input_size",
    }


def _are(values: Any, count: int, *types: type) -> bool:
    return isinstance(values, list | tuple) and len(values) == count and all(type(each) in types for each in values)


def _options(config: Config) -> Config:
    section = next((config[key] for key in _SECTIONS if isinstance(config.get(key), Mapping)), config)
    options = {field: section.get(field) or default for field, default in _DEFAULTS.items()}

    def require(field: str, holds: bool, form: str) -> None:
        if not holds:
            raise PipelineError(f"{field} must be {form}, not {options[field]!r}")

    size, share = options["input_size"], options["crop_pct"]
    fits = _are(size, 3, int) and size[0] in (1, 3) and 0 < min(size) <= max(size) < 1 << 31
    require("input_size", fits, "1 or 3 channels, a height and a width")
    require("crop_pct", type(share) in (int, float) and 1e-3 <= share <= min(size[1:]), "a share, such as 0.875")
    require("crop_mode", options["crop_mode"] in ("center", "squash", "border"), "center, squash or border")
    require("interpolation", options["interpolation"] in tuple(FILTERS), f"one of {', '.join(FILTERS)}")
    for field in ("mean", "std"):
        fits = any(_are(options[field], count, int, float) for count in (1, size[0]))
        require(field, fits and all(abs(each) < 1e30 for each in options[field]), "a number for each channel")
    return options


def describe_timm_config(config: Config, pillow: str) -> dict[str, Any]:
    """The fields of a pipeline that does what timm's evaluation transform does to a PIL image, in that convention."""
    options = _options(config)
    (channels, *size), mode, filter = options["input_size"], options["crop_mode"], options["interpolation"]
    scaled = [math.floor(side / options["crop_pct"]) for side in size]
    steps = Steps("pil", pillow)
    if mode == "squash":
        steps.resize(scaled, filter)
    elif mode == "center" and scaled[0] == scaled[1]:
        steps.resize(scaled[0], filter)
    else:
        steps.resize_keeping_ratio(scaled, filter, inside=mode == "border")
    steps.center_crop(size, [round(255 * mean) for mean in options["mean"]] if mode == "border" else 0)
    steps.to_tensor()
    steps.to_float()
    steps.normalize(options["mean"], options["std"])
    steps.finish("pixel_values")
    return steps.described("What timm's evaluation transform does", "rgb" if channels == 3 else "gray")
