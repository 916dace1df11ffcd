"""Turns the configuration of a Hugging Face image processor into a pipeline, without importing transformers."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clflow.errors import PipelineError
from clflow.graph import suggestion
from clflow.pipeline import Pipeline

Config = Mapping[str, Any]
Stages = list[dict[str, Any]]

# A model's config.json lists every label, so it may be far longer than any pipeline.
_FILE_BYTES = 32 << 20

_COMMON: Config = {
    "do_resize": True,
    "default_to_square": False,
    "resample": 3,
    "do_center_crop": False,
    "crop_size": None,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
    "do_pad": False,
    "pad_size": None,
    "data_format": "channels_first",
}
_CLIP: Config = {
    "size": {"shortest_edge": 224},
    "do_center_crop": True,
    "crop_size": 224,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
# What each class takes for a field that its file leaves out.
_DEFAULTS: Mapping[str, Config] = {
    "ViT": {"size": {"height": 224, "width": 224}, "default_to_square": True, "resample": 2},
    "ConvNext": {"size": {"shortest_edge": 384}, "crop_pct": 224 / 256},
    "Bit": _CLIP,
    "CLIP": {**_CLIP, "use_square_size": False},
    "Siglip": {"size": {"height": 224, "width": 224}},
    "Detr": {
        "size": {"shortest_edge": 800, "longest_edge": 1333},
        "max_size": 1333,
        "resample": 2,
        "image_mean": (0.485, 0.456, 0.406),
        "image_std": (0.229, 0.224, 0.225),
        "do_pad": True,
    },
}
# The class that transformers picks for a `model_type` when no file names one.
_MODEL_TYPES = {
    "ViT": "vit vit_mae vit_msn swin swinv2 dinat ijepa swiftformer",
    "ConvNext": "convnext convnextv2 resnet regnet cvt",
    "Bit": "bit dinov2 focalnet hiera",
    "CLIP": "clip",
    "Siglip": "siglip",
    "Detr": "detr table-transformer",
}
_CLASS_FIELDS = ("image_processor_type", "feature_extractor_type")
# None of these changes the pixels made from an RGB picture.
_HARMLESS = {
    *_CLASS_FIELDS,
    *("model_type", "processor_class", "_processor_class", "_valid_processor_keys", "transformers_version"),
    *("do_convert_rgb", "input_data_format", "device", "return_tensors", "disable_grouping", "image_seq_length"),
    *("format", "do_convert_annotations", "return_segmentation_masks"),
}
_FILTERS = {0: "nearest", 2: "linear", 3: "cubic", 4: "area"}


def import_processor(folder_or_config: str | os.PathLike[str] | Config) -> Pipeline:
    """The pipeline that does what a Pillow-based image processor does, from `image` to `pixel_values`.

    It takes a model's folder, a processor's JSON file, or its fields as a dict. A class or an option that
    it cannot reproduce raises PipelineError.
    """
    if not isinstance(folder_or_config, Mapping | str | os.PathLike):
        raise PipelineError(f"expected a folder, a JSON file or a dict, not {type(folder_or_config).__name__}")
    place = "the image processor" if isinstance(folder_or_config, Mapping) else os.fspath(folder_or_config)
    try:
        config = _unwrap(folder_or_config) if isinstance(folder_or_config, Mapping) else _find(Path(place))
        family = _family(config)
        return Pipeline.load(
            {
                "description": f"What Hugging Face's {family}ImageProcessor does to an RGB picture.",
                "inputs": {"image": {"format": "rgb", "dtype": "uint8"}},
                "stages": _stages(family, _options(family, config)),
            }
        )
    except PipelineError as error:
        raise PipelineError(f"{place}: {error}") from None


def _read(path: Path) -> Config:
    try:
        with path.open("rb") as file:
            text = file.read(_FILE_BYTES + 1)
        if len(text) > _FILE_BYTES:
            raise ValueError(f"it is longer than {_FILE_BYTES:,} bytes")
        data = json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise PipelineError(f"cannot read {path.name}: {error}") from None
    if not isinstance(data, dict):
        raise PipelineError(f"{path.name} does not hold a JSON object")
    return data


def _unwrap(config: Config) -> Config:
    """A processor of text and pictures keeps its image processor under a key."""
    inner = config.get("image_processor")
    return inner if isinstance(inner, Mapping) else config


def _find(path: Path) -> Config:
    """The processor's fields, with the model's word on its class where it has none of its own."""
    if os.path.isdir(path):
        folder, combined = path, path / "processor_config.json"
        config = _read(combined) if os.path.isfile(combined) else {}
        config = config if "image_processor" in config else _read(path / "preprocessor_config.json")
    elif os.path.isfile(path):
        folder, config = path.parent, _read(path)
    else:
        raise PipelineError(
            "no such folder or file. For a model on the Hub, pass the folder that "
            'huggingface_hub.snapshot_download(name, allow_patterns="*.json") returns'
        )
    config = _unwrap(config)
    if any(config.get(field) for field in _CLASS_FIELDS) or not os.path.isfile(folder / "config.json"):
        return config
    model = _read(folder / "config.json")
    return {**config, **{field: model[field] for field in ("image_processor_type", "model_type") if field in model}}


def _family(config: Config) -> str:
    known = ", ".join(f"{family}ImageProcessor" for family in _DEFAULTS)
    if name := next((config[field] for field in _CLASS_FIELDS if config.get(field)), None):
        match = re.fullmatch(r"(\w+)(?:ImageProcessor(?:Fast|Pil)?|FeatureExtractor)", str(name))
        if not match or match[1] not in _DEFAULTS:
            raise PipelineError(f"the class {name} is not supported; these are: {known}")
        return match[1]
    model_type = config.get("model_type")
    for family, model_types in _MODEL_TYPES.items():
        if model_type in model_types.split():
            return family
    cause = "it does not name its class" if model_type is None else f"the class for model type {model_type} is unknown"
    raise PipelineError(
        f"{cause}. Pass the model's whole folder, or add `image_processor_type` if it is one of {known}"
    )


def _options(family: str, config: Config) -> Config:
    """Every field that matters. As in transformers, null does not bring the default back: it is false."""
    options = {**_COMMON, **_DEFAULTS[family]}
    for field, value in config.items():
        if field == "pad_and_return_pixel_mask" and family == "Detr":
            options["do_pad"] = config.get("do_pad", value)
        elif field in options:
            options[field] = value
        elif field not in _HARMLESS:
            raise PipelineError(
                f"the option {field!r} of {family}ImageProcessor is not supported{suggestion(str(field), options)}"
            )
    for field, value in options.items():
        if field.startswith(("do_", "default_", "use_")) and not (value is None or isinstance(value, bool)):
            raise PipelineError(f"{field} must be true or false, not {value!r}")
    refused = {
        "use_square_size": options.get("use_square_size"),
        "data_format": options["data_format"] not in ("channels_first", None),
        # These two classes accept the option and do nothing, so what the model was trained on is unclear.
        "do_center_crop": family == "Detr" and options["do_center_crop"],
        "pad_size": family == "ConvNext" and options["do_pad"] and options["pad_size"],
    }
    for field in filter(refused.get, refused):
        raise PipelineError(f"{field} = {options[field]!r} is not supported for {family}ImageProcessor")
    return options


def _size(options: Config, field: str, square: bool = True, longest: Any = None) -> dict[str, int]:
    """A size in its long form, whichever way it was written."""
    given = options[field]
    size: dict[str, Any] = {}
    if isinstance(given, Mapping):
        size = dict(given)
    elif isinstance(given, list | tuple) and len(given) == 2:
        size = {"height": given[0], "width": given[1]}
    elif given is not None:
        size = {"height": given, "width": given} if square else {"shortest_edge": given, "longest_edge": longest}
    size = {key: side for key, side in size.items() if side is not None}
    if not size or not all(type(side) is int and side > 0 for side in size.values()):
        raise PipelineError(f"{field} must be made of whole numbers above 0, not {given!r}")
    return size


def _sides(options: Config, field: str) -> dict[str, int]:
    size = _size(options, field)
    if size.keys() != {"height", "width"}:
        raise PipelineError(f"{field} must give a height and a width, not {size}")
    return size


def _resize(family: str, options: Config) -> Stages:
    resample = options["resample"]
    if isinstance(resample, bool) or not isinstance(resample, int) or resample not in _FILTERS:
        raise PipelineError(
            f"resample = {resample!r} is not supported; these are: 0 (nearest), 2 (bilinear), 3 (bicubic), 4 (box)"
        )
    stage = {"op": "resize", "filter": _FILTERS[resample], "convention": "pillow"}
    size = _size(options, "size", family != "Detr" and bool(options["default_to_square"]), options.get("max_size"))
    keys = set(size)
    if family == "ConvNext" and keys == {"shortest_edge"}:
        side, share = size["shortest_edge"], options["crop_pct"]
        if side >= 384:
            return [{**stage, "height": side, "width": side}]
        if not (type(share) in (int, float) and 1e-3 <= share < math.inf):
            raise PipelineError(f"crop_pct must be a share of the picture, such as 0.875, not {share!r}")
        return [{**stage, "shorter_side": int(side / share)}, _crop({"height": side, "width": side})]
    if family != "ConvNext":
        if keys == {"height", "width"}:
            return [{**stage, **size}]
        if keys == {"max_height", "max_width"}:
            return [{**stage, "height": size["max_height"], "width": size["max_width"], "fit": True}]
        if keys == {"shortest_edge", "longest_edge"}:
            capped = {"shorter_side": size["shortest_edge"], "max_side": size["longest_edge"], "size_rule": "detr"}
            return [{**stage, **capped}]
        if keys == {"shortest_edge"} and family != "Detr":
            return [{**stage, "shorter_side": size["shortest_edge"]}]
    raise PipelineError(f"size = {size} is not supported for {family}ImageProcessor")


def _crop(size: Config) -> dict[str, Any]:
    return {"op": "center_crop", **size, "rounding": "floor"}


def _pad(size: Config, sizing: Config) -> dict[str, Any]:
    """A letterbox that never has to scale only pads. `sizing` is the last stage that set the picture's size."""
    for side in ("height", "width"):
        if sizing.get(side, sizing.get("max_side", math.inf)) > size[side]:
            raise PipelineError(f"pad_size = {size} is not supported, as some pictures would be larger than that")
    return {"op": "letterbox", **size, "fill": 0, "align": "top_left", "upscale": False, "filter": "nearest"}


def _stages(family: str, options: Config) -> Stages:
    stages = _resize(family, options) if options["do_resize"] else []
    if options["do_center_crop"]:
        stages.append(_crop(_sides(options, "crop_size")))
    sizing = stages[-1] if stages else {}
    numbers = {"scale": "rescale_factor"} if options["do_rescale"] else {}
    numbers |= {"mean": "image_mean", "std": "image_std"} if options["do_normalize"] else {}
    for field in numbers.values():
        value = options[field]
        each = value if isinstance(value, list | tuple) and len(value) == 3 and field != "rescale_factor" else [value]
        if not all(isinstance(number, int | float) for number in each):
            raise PipelineError(f"{field} must be a number, or for a mean or std three, not {value!r}")
    if numbers:
        stages.append({"op": "normalize", **{own: options[field] for own, field in numbers.items()}})
    if options["do_pad"] and options["pad_size"] is not None:
        stages.append(_pad(_sides(options, "pad_size"), sizing))
    return [*stages, {"op": "to_layout", "layout": "NCHW", "name": "pixel_values"}]
