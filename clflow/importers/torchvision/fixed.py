"""Reads the transforms that draw nothing."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from clflow.errors import PipelineError
from clflow.importers.torchvision.steps import Reader, Steps, listed, margins


def _resize(steps: Steps, given: Any, v2: bool) -> None:
    steps.resize(given.size, given.interpolation, given.max_size, given.antialias, v2)


def _to_tensor(steps: Steps, given: Any, v2: bool, scale: bool = False, passes_tensors: bool = False) -> None:
    if steps.is_pil:
        steps.to_tensor()
        if scale:
            steps.to_float()
    elif not (v2 or passes_tensors):
        raise PipelineError('it takes a PIL image, and would get a tensor; for a PIL image, pass backend="pil"')


def _to_pil(steps: Steps, given: Any, v2: bool) -> None:
    if given.mode is not None:
        raise PipelineError(f"mode={given.mode!r} is not supported")
    if not steps.is_pil:
        steps.require("uint8")
        steps.is_pil = True


def _to_dtype(steps: Steps, given: Any, v2: bool) -> None:
    if not (v2 and steps.is_pil):
        steps.require("uint8", "float16", "float32", "float64")
        steps.to_dtype(given.dtype, bool(getattr(given, "scale", True)), v2)


def _pad(steps: Steps, given: Any, v2: bool) -> None:
    padding = margins(*(listed(given.padding) * 4)[:4])
    steps.add("pad", axes=dict(zip("HW", padding)), mode=given.padding_mode, fill=steps.fill(given.fill))


def _grayscale(steps: Steps, given: Any, v2: bool) -> None:
    steps.require_pil()
    steps.add("convert_color", to="gray", convention="pillow")
    if given.num_output_channels == 3:
        steps.add("convert_color", to="rgb")


def _rgb(steps: Steps, given: Any, v2: bool) -> None:
    if any(stage.get("to") == "gray" for stage in steps.stages):
        steps.add("convert_color", to="rgb")


def _preset(steps: Steps, given: Any, v2: bool) -> None:
    """The presets for classification, segmentation and detection each have fewer of these steps."""
    if getattr(given, "resize_size", None) is not None:
        steps.resize(given.resize_size, given.interpolation, antialias=given.antialias)
    if hasattr(given, "crop_size"):
        steps.center_crop(given.crop_size)
    steps.to_tensor()
    steps.to_dtype("float32", scale=True, v2=False)
    if hasattr(given, "mean"):
        steps.normalize(given.mean, given.std)


def _trim(steps: Steps, given: Any, v2: bool) -> None:
    steps.add("slice", axes={axis: [given.border_size, -given.border_size or None] for axis in "HW"})


# By library and class.
READERS: Mapping[str, Mapping[str, Reader]] = {
    "torchvision": {
        "Resize": _resize,
        "CenterCrop": lambda steps, given, v2: steps.center_crop(given.size),
        "Pad": _pad,
        "Grayscale": _grayscale,
        "RGB": _rgb,
        "ToTensor": functools.partial(_to_tensor, scale=True),
        "PILToTensor": _to_tensor,
        "ToImage": _to_tensor,
        "ToPILImage": _to_pil,
        "ToPureTensor": lambda *_: None,
        "ToDtype": _to_dtype,
        "ConvertImageDtype": _to_dtype,
        "Normalize": lambda steps, given, v2: steps.normalize(given.mean, given.std),
        "Identity": lambda *_: None,
        "ImageClassification": _preset,
        "SemanticSegmentation": _preset,
        "ObjectDetection": _preset,
    },
    "timm": {
        "CenterCropOrPad": lambda steps, given, v2: steps.center_crop(given.size, given.fill, given.padding_mode),
        "TrimBorder": _trim,
        "MaybeToTensor": functools.partial(_to_tensor, scale=True, passes_tensors=True),
        "MaybePILToTensor": functools.partial(_to_tensor, passes_tensors=True),
    },
    "torch": {"Identity": lambda *_: None},
}
