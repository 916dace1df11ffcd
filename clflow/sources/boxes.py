"""Boxes that say which form they are in, in the form that a stage takes."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from clflow.errors import InputError
from clflow.ir.tensor import Array


def in_form(boxes: Array, form: str, wanted: str) -> Array:
    """(..., 4) boxes from one of the forms "xyxy", "xywh" and "cxcywh" to another."""
    if form == wanted:
        return boxes
    first, second = np.split(boxes.astype(np.float64), 2, axis=-1)
    size = second - first if form == "xyxy" else second
    corner = first - size / 2 if form == "cxcywh" else first
    halves = {"xyxy": [corner, corner + size], "xywh": [corner, size], "cxcywh": [corner + size / 2, size]}
    return np.concatenate(halves[wanted], axis=-1)


def states_its_form(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torchvision.tv_tensors"), "BoundingBoxes", ()))


def from_torchvision(boxes: Any, dtype: str | None, wanted: str = "xyxy") -> Array:
    form = str(boxes.format.value).lower()
    if form not in ("xyxy", "xywh", "cxcywh"):
        raise InputError(f"the boxes are rotated ({form.upper()}), but only XYXY, XYWH and CXCYWH are taken")
    return in_dtype(in_form(boxes.detach().cpu().double().numpy(), form, wanted), dtype or "float64")


def in_dtype(numbers: Array, dtype: np.dtype[Any] | str) -> Array:
    with np.errstate(all="ignore"):
        array = numbers.astype(dtype)
    if array.dtype.kind != "f" and not np.array_equal(array, numbers):
        raise InputError(f"not all of its numbers fit the input's dtype, {dtype}")
    return array
