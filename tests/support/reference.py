"""The layout and numeric stages in plain numpy, written from their definitions and sharing no code with clflow."""

import math
from dataclasses import replace

import einops
import numpy as np

from benchmarks.peers import layouts
from benchmarks.peers.layouts import Tensor, in_layout
from tests.support.expressions import by_numpy


def cast(array, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind not in "iu":
        with np.errstate(over="ignore", invalid="ignore"):
            return array.astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max

    def one(value):
        if isinstance(value, float) and not math.isfinite(value):
            return 0 if math.isnan(value) else high if value > 0 else low
        return min(max(round(value), low), high)

    return np.array([one(value) for value in array.ravel().tolist()], dtype).reshape(array.shape)


def _along_channels(x, numbers, dtype=np.float32):
    numbers = np.array(numbers, dtype)
    return numbers if numbers.size == 1 else numbers.reshape([-1 if letter == "C" else 1 for letter in x.layout])


def _depth(x, block, order, inverse):
    sides = ["n (h p) (w q) c", "n h w (p q c)" if order == "dcr" else "n h w (c p q)"]
    pattern = " -> ".join(sides[::-1] if inverse else sides)
    y = layouts.on_nhwc(x, lambda nhwc: einops.rearrange(nhwc, pattern, p=block[0], q=block[1]))
    return replace(y, array=in_layout(y.array, y.layout, x.layout), layout=x.layout)


def _permute(x, axes):
    return Tensor(x.array.transpose(axes), x.layout and "".join(x.layout[axis] for axis in axes))


def _slice(x, axes):
    cuts = {x.axis(axis): slice(*bounds) for axis, bounds in axes.items()}
    return x.holding(x.array[tuple(cuts.get(axis, slice(None)) for axis in range(x.array.ndim))])


def _pad(x, axes, mode="constant", fill=0):
    margins = {x.axis(axis): pair for axis, pair in axes.items()}
    widths = [margins.get(axis, (0, 0)) for axis in range(x.array.ndim)]
    if mode != "constant":
        return x.holding(np.pad(x.array, widths, mode))
    inside, padded = np.pad(np.ones(x.array.shape, bool), widths), np.pad(x.array, widths)
    return x.holding(np.where(inside, padded, _along_channels(x, fill, padded.dtype)))


def _normalize(x, scale=1, mean=0, std=1):
    scale, mean, std = (_along_channels(x, numbers) for numbers in (scale, mean, std))
    with np.errstate(all="ignore"):
        return x.holding((x.array.astype(np.float32) * scale - mean) / std)


def _quantize(x, scale, zero_point=0, dtype="uint8"):
    with np.errstate(all="ignore"):
        steps = np.rint(x.array.astype(np.float32) / _along_channels(x, scale))
    return x.holding(cast(np.where(np.isnan(steps), 0, steps) + _along_channels(x, zero_point), dtype))


def _dequantize(x, scale, zero_point, axis):
    scale = np.float32(scale).reshape([-1 if letter == axis else 1 for letter in x.layout])
    return x.holding((x.array.astype(np.float32) - zero_point) * scale)


def reduced(array, kind, axes=None, keep=False):
    """As numpy's, but for the dtype of a mean, and for a place among several axes."""
    axes = tuple(sorted(range(array.ndim) if axes is None else axes))
    if kind.startswith("arg"):
        last = np.moveaxis(array, axes, range(-len(axes), 0))
        found = getattr(np, kind)(last.reshape(*last.shape[: array.ndim - len(axes)], -1), -1)
        return np.expand_dims(found, axes) if keep else np.asarray(found)
    found = np.asarray(getattr(np, kind)(array, axes, keepdims=keep))
    return found.astype("float32") if found.dtype == np.float64 and array.itemsize < 8 else found


def _window_starts(side, size, step, edge):
    starts = list(range(0, side - size + 1, step))
    if edge == "drop" or (starts and starts[-1] + size == side):
        return starts
    following = starts[-1] + step if starts else 0
    return [*starts, max(side - size, 0)] if edge == "shift" else starts + [following] * (following < side)


def _windows(x, size, step=None, edge="shift", fill=0):
    x = layouts.to_layout(x, "NHWC")
    tops, lefts = (_window_starts(*each, edge) for each in zip(x.array.shape[1:3], size, step or size))
    padded = _pad(x, {"H": (0, size[0]), "W": (0, size[1])}, fill=fill).array
    found = [item[top : top + size[0], left : left + size[1]] for item in padded for top in tops for left in lefts]
    return x.holding(np.array(found, padded.dtype).reshape(-1, *size, padded.shape[3]))


_STAGES = {
    **layouts.STAGES,
    "permute": _permute,
    "transpose": lambda x: _permute(x, [*range(x.array.ndim - 2), x.array.ndim - 1, x.array.ndim - 2]),
    "space_to_depth": lambda x, block, order="dcr": _depth(x, block, order, False),
    "depth_to_space": lambda x, block, order="dcr": _depth(x, block, order, True),
    "reshape": lambda x, shape, layout=None: Tensor(
        x.stored().reshape(shape) if x.block else x.array.reshape(shape), layout
    ),
    "rearrange": lambda x, pattern, sizes=(), layout=None: Tensor(
        einops.rearrange(x.array, pattern, **dict(sizes)), layout
    ),
    "slice": _slice,
    "pad": _pad,
    "flip": lambda x, axes: x.holding(np.flip(x.array, [x.axis(axis) for axis in axes])),
    "rotate": lambda x, degrees: x.holding(np.rot90(x.array, -degrees // 90, (x.axis("H"), x.axis("W")))),
    "windows": _windows,
    "cast": lambda x, dtype: x.holding(cast(x.array, dtype)),
    "normalize": _normalize,
    "quantize": _quantize,
    "dequantize": _dequantize,
    "map": lambda x, expression: x.holding(by_numpy(expression, {"x": x.array})),
    "gather": lambda x, indices, axis: Tensor(np.take(x.array, indices, x.axis(axis), mode="clip"), x.layout),
    "lookup": lambda x, table: x.holding(np.uint8(table)[x.array.clip(0, len(table) - 1)]),
    "repeat": lambda x, pattern, layout: Tensor(einops.repeat(x.array, pattern), layout),
    "reduce": lambda x, kind, axes, keep: Tensor(reduced(x.array, kind, map(x.axis, axes), keep), x.layout),
}


def apply(stage, previous, tensors):
    """The result of one stage dict. `tensors` holds the inputs and the named stages so far."""
    fields = {key: value for key, value in stage.items() if key not in ("op", "name", "input", "materialize")}
    if stage["op"] == "concat":
        first, *_ = parts = [tensors[name] for name in fields["inputs"]]
        arrays = [in_layout(x.array, x.layout, first.layout) if first.layout and x.layout else x.array for x in parts]
        return first.holding(np.concatenate(arrays, first.axis(fields["axis"])))
    if "into" in fields:
        fields["into"] = tensors[fields["into"]]
    return _STAGES[stage["op"]](tensors[stage["input"]] if "input" in stage else previous, **fields)


def chain(stages, array, layout=None):
    x = Tensor(array, layout)
    for stage in stages:
        x = apply(stage, x, {})
    return x.stored()
