"""Brings boxes from a file to the form and the unit that a pipeline takes them in."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from clflow.cli.reading import box_tables
from clflow.errors import InputError
from clflow.ir.tensor import Array
from clflow.pipeline.model import Pipeline, box_inputs, wiring
from clflow.sources.boxes import in_dtype, in_form
from clflow.stages import Flip

# A detector's shares of a picture stray a little past its edges.
_SHARES = (-0.25, 1.25)
_PICTURE = "the picture under the boxes"


@dataclass(frozen=True)
class Shares:
    """Boxes as shares of the picture's sides. `sizer` gives that picture as its one output."""

    boxes: Array
    dtype: np.dtype[Any]
    sizer: Pipeline


def _may_be_shares(boxes: Array) -> bool:
    finite = boxes[np.isfinite(boxes)]
    return bool(finite.any() and _SHARES[0] <= finite.min() and finite.max() <= _SHARES[1])


def _ambiguous() -> InputError:
    return InputError(
        "its values all lie from about 0 to 1, so they may be shares of the picture or pixels; say which in a table's "
        "header, such as x1_norm,y1_norm,x2_norm,y2_norm or x1_px,y1_px,x2_px,y2_px"
    )


def in_pixels_surely(boxes: Array) -> Array:
    """An array has no header that could say what its unit is."""
    if boxes.dtype.kind == "f" and _may_be_shares(boxes) and (boxes % 1 > 0).any():
        raise _ambiguous()
    return boxes


def _sizer(pipeline: Pipeline, name: str) -> Pipeline:
    """The pipeline as far as the picture that the boxes are cut from."""
    stages = list(pipeline.stages)
    cutting = [own for stage, own in zip(stages, wiring(pipeline).operands) if stage.placed_by() == name]
    if len({own[0] for own in cutting}) > 1:
        raise InputError("shares need one picture, but the pipeline cuts these boxes from several; give them in pixels")
    picture = cutting[0][0]
    if isinstance(picture, int):
        stages[picture] = stages[picture].model_copy(update={"name": stages[picture].name or f"{_PICTURE}, before"})
        picture = str(stages[picture].name)
    last = Flip(input=picture, axes=(), name=_PICTURE)
    return pipeline.model_copy(update={"stages": (*stages, last), "outputs": (_PICTURE,)})


def from_table(file: IO[bytes], pipeline: Pipeline, name: str, dtype: np.dtype[Any]) -> Array | Shares:
    numbers, form, unit = box_tables.read_boxes(file)
    wanted = box_inputs(pipeline)[name]
    boxes = in_form(numbers, form or wanted, wanted)
    if unit is None and _may_be_shares(numbers):
        raise _ambiguous()
    if unit in (None, "pixels"):
        return in_dtype(boxes, dtype)
    whole = 100 if unit == "percent" else 1
    if (largest := np.nanmax(numbers, initial=0)) > whole * _SHARES[1]:
        raise InputError(f"its header says {unit} of the picture, from 0 to {whole}, but it holds {largest:g}")
    return Shares(boxes / whole, dtype, _sizer(pipeline, name))


def _scaled(shares: Shares, item: Mapping[str, Any]) -> Array:
    examples = {
        name: value.boxes.astype(value.dtype) if isinstance(value, Shares) else value for name, value in item.items()
    }
    picture = shares.sizer.infer(examples)[_PICTURE]
    sides = dict(zip(picture.layout or "", picture.logical_shape))
    if "H" not in sides or "W" not in sides:
        raise InputError("the boxes are shares of a picture, but what they are cut from has no axes H and W")
    boxes = shares.boxes * ([sides["W"], sides["H"]] * 2)
    return in_dtype(boxes if shares.dtype.kind == "f" else np.rint(boxes), shares.dtype)


def in_pixels(item: Mapping[str, Any]) -> dict[str, Any]:
    """One item's inputs, with any shares scaled by the size of its picture."""
    return {name: _scaled(value, item) if isinstance(value, Shares) else value for name, value in item.items()}
