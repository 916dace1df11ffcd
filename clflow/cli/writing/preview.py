"""Shows any result as a picture."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
from PIL import Image

from clflow.errors import InputError
from clflow.ir.small_floats import SMALL_FLOATS
from clflow.ir.tensor import PACKINGS, Array, TensorType
from clflow.pipeline.model import Pipeline, wiring
from clflow.stages import ConvertColor, Normalize, Quantize, Stage

# The picture of a large batch would be of no use, and could take many times the result's memory.
_MOST_PIXELS = 1 << 28


def as_numbers(array: Array) -> Array:
    """numpy does not count bfloat16 and float8 among its floats. float32 holds each of their values."""
    return array.astype(np.float32) if array.dtype.name in SMALL_FLOATS else array


def _logical(array: Array, type: TensorType) -> tuple[Array, str]:
    """The tensor out of its packing, and its letters. `type` may be that of one item of the array."""
    if type.packing:
        packing, sizes = PACKINGS[type.packing], type.image_sizes()
        stored = packing.down + packing.across
        array = array.reshape([-1 if letter == stored[0] else sizes[letter] for letter in stored] + [4])
        others = stored.replace(packing.lane, "")
        array = array.transpose([*map(stored.index, others + packing.lane), len(stored)])
        lanes = dict(zip(type.image_letters(), type.shape)).get(packing.lane, 1)
        return array.reshape(*array.shape[:-2], -1)[..., :lanes], others + packing.lane
    if type.block:
        array = np.moveaxis(array, 1, 3)
        return array.reshape(*array.shape[:3], -1)[..., : type.size("C")], "NHWC"
    return array, (type.layout or "").rjust(array.ndim, "?")


def _as_items(array: Array, letters: str) -> Array:
    """(items, H, W, C). Without letters to go by, a short axis at either end of the last three is the channels."""
    if not set("HW") <= set(letters):
        array = np.atleast_2d(array)
        last = array.ndim > 2 and array.shape[-1] in (1, 3, 4)
        letters = ("HWC" if last else "CHW" if array.ndim > 2 else "HW").rjust(array.ndim, "?")
    channel = next((letter for letter in "CI" if letter in letters), None)
    if channel is None:
        array, letters, channel = array[..., None], letters + "C", "C"
    array = np.moveaxis(array, [letters.index(letter) for letter in f"HW{channel}"], [-3, -2, -1])
    return array.reshape(-1, *array.shape[-3:])


def history(pipeline: Pipeline, name: str) -> tuple[list[Stage], str]:
    """The stages that an output's first operands lead back through, and the input where they start."""
    wires = wiring(pipeline)
    stages: list[Stage] = []
    at = wires.outputs[name]
    while isinstance(at, int):
        stages.append(pipeline.stages[at])
        if not wires.operands[at]:
            return stages, next(iter(pipeline.inputs))
        at = wires.operands[at][0]
    return stages, at


def _unscaled(items: Array, stages: list[Stage]) -> Array | None:
    """The values before `normalize` and `quantize`, or None if later stages have moved the channels about."""
    values: Array = items.astype(np.float32)
    for stage in stages:
        if isinstance(stage, Normalize):
            parts = [stage.std, stage.mean, stage.scale]
        elif isinstance(stage, Quantize):
            zero, scale = stage.zero_point, stage.scale
            if isinstance(zero, str) or isinstance(scale, str) or stage.block_size or stage.axis not in (None, "C"):
                return None
            if {len(zero), len(scale)} - {1, items.shape[-1]}:
                return None
            parts = [scale, tuple(-np.multiply(zero, scale)), (1.0,)]
        else:
            continue
        if {len(part) for part in parts} - {1, items.shape[-1]}:
            return None
        gain, offset, divisor = (np.array(part, np.float32) for part in parts)
        values = (values * gain + offset) / divisor
    return values


def _as_bytes(items: Array, pipeline: Pipeline, name: str) -> Array:
    """The source's own brightness where that is known, and else the range of the values, from black to white."""
    stages, source = history(pipeline, name)
    spec = pipeline.inputs[source]
    scaled = any(isinstance(stage, Normalize | Quantize) for stage in stages)
    if not scaled and items.dtype == np.uint8:
        return items
    items = np.abs(items) if items.dtype.kind == "c" else items
    values = _unscaled(items, stages)
    values = items.astype(np.float32) if values is None else values
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    whites = [1, 255]
    if spec.format:
        is_yuv = any(isinstance(stage, ConvertColor) for stage in stages) and spec.dtype is None
        known = spec.dtype or (spec.default_dtype().name if is_yuv else "")
        whites = {"uint8": [255], "uint16": [65535]}.get(known, [*whites, 65535])
    # Rounding to float16 or to integers overshoots a little.
    slack = 0.02 if scaled and spec.format else 0
    white = next((white for white in whites if -slack * white <= low and high <= (1 + slack) * white), None)
    low, high = (low, high) if white is None else (0, white)
    shares = np.nan_to_num((values - np.float64(low)) / ((high - low) or 1))
    return np.asarray(np.rint(shares.clip(0, 1) * 255), np.uint8)


def _grid(tiles: Array) -> Array:
    count, height, width, channels = tiles.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    tiles = np.pad(tiles, [(0, rows * columns - count), (0, 0), (0, 0), (0, 0)])
    return tiles.reshape(rows, columns, height, width, channels).swapaxes(1, 2).reshape(rows * height, -1, channels)


def picture(array: Array, type: TensorType, pipeline: Pipeline, name: str) -> Image.Image:
    """The items of a batch lie side by side, and so do channels that are not colours."""
    if not 0 < array.size <= _MOST_PIXELS or (array := as_numbers(array)).dtype.kind not in "biufc":
        shown = replace(type, shape=array.shape)
        raise InputError(f"output {name!r} is {shown}, but a picture shows from 1 to {_MOST_PIXELS:,} numbers")
    with np.errstate(all="ignore"):
        items = _as_bytes(_as_items(*_logical(array, type)), pipeline, name)
    if type.color in ("bgr", "bgra"):
        items = items[..., [2, 1, 0, 3][: items.shape[3]]]
    elif items.shape[3] != 3 and type.color != "rgba":
        items = np.moveaxis(items, 3, 1).reshape(-1, *items.shape[1:3], 1)
    pixels = _grid(items)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
