"""Builds the passes of a resize, in each library's convention. The stages that choose the size call `resize`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np

from clflow import limits
from clflow.errors import MismatchError
from clflow.fields import Word
from clflow.ir import index as ix
from clflow.ir.axis_taps import AxisTaps, Method
from clflow.ir.expr import Expr
from clflow.ir.index import Index, Indices
from clflow.ir.node import Fork, Node, Reader
from clflow.ir.origin import Entry, Following, Origin, Ratio
from clflow.ir.sizes import either, is_known, least, most, roughly
from clflow.ir.symbols import bounds
from clflow.ir.tensor import DTYPE, Misfit, TensorType
from clflow.stages import alpha, sampling
from clflow.stages.base import shifted_origin
from clflow.stages.one_pass import axis_taps, one_pass
from clflow.stages.opencv_resize import opencv_resize
from clflow.stages.sampling import Taps

Filter = Annotated[Literal["nearest", "linear", "cubic", "area", "lanczos", "hamming", "nearest_exact"], Word]
Convention = Annotated[Literal["opencv", "pillow", "pillow12", "torch"], Word]
_NEAREST = ("nearest", "nearest_exact")
_FILTERS = {
    "opencv": ("nearest", "linear", "cubic", "area"),
    **dict.fromkeys(("pillow", "pillow12"), ("nearest", "linear", "cubic", "area", "lanczos", "hamming")),
    "torch": ("nearest", "nearest_exact", "linear", "cubic", "lanczos"),
}
# `shorter_side` stretches a thin picture far past any side that can be named, and a crop then keeps little of it.
_LONGEST_SIDE = 16 * limits.IMAGE_SIDE


def check_method(
    filter: str, convention: str, antialias: bool = True, align_corners: bool = False, premultiply: bool = False
) -> None:
    """For a model's validator: raises ValueError unless `resize` can match the library with these options."""
    if filter not in _FILTERS[convention]:
        raise ValueError(f"convention {convention} has no filter {filter}; it has {', '.join(_FILTERS[convention])}")
    if convention != "torch" and (align_corners or not antialias):
        raise ValueError(f"{'align_corners' if align_corners else 'antialias'} goes with convention torch")
    if align_corners and filter not in ("linear", "cubic"):
        raise ValueError(f"align_corners goes with filter linear or cubic, not {filter}")
    if filter == "lanczos" and not antialias:
        raise ValueError("filter lanczos needs antialias")
    if premultiply and convention not in ("pillow", "pillow12"):
        raise ValueError("premultiply goes with convention pillow or pillow12")


def method_of(filter: str, convention: str, dtype: sampling.DType, antialias: bool = True) -> Method:
    library = convention.removesuffix("12").upper()
    if library == "TORCH" and filter not in _NEAREST:
        if dtype == np.uint16:
            raise Misfit(f"torch's filter {filter} works on uint8, float16 and float32, not uint16", DTYPE)
        library += "_ANTIALIASED" * antialias
    method = Method[f"{library}_{filter.upper()}"]
    return Method.PILLOW_NEAREST_16 if method is Method.PILLOW_NEAREST and dtype == np.uint16 else method


def picture_size(type: TensorType, filter: str) -> tuple[int, int]:
    """The height and width of a tensor, once it is known to be one that can be resized."""
    height, width = type.size("H"), type.size("W")
    if filter not in _NEAREST and type.dtype.name not in ("uint8", "uint16", "float16", "float32"):
        raise Misfit(f"filter {filter} works on uint8, uint16, float16 and float32, not {type.dtype}", DTYPE)
    if not (0 < height <= limits.IMAGE_SIDE and 0 < width <= limits.IMAGE_SIDE):
        raise MismatchError(f"cannot resize {height}x{width}: sides must be from 1 to {limits.IMAGE_SIDE:,}")
    return height, width


def display_size(x: Node, filter: str) -> tuple[int, int]:
    """The picture's size in square pixels. As in a browser, one side grows and the other stays as it is."""
    unit = min(x.origin.pixel)
    height, width = (
        (side * own + unit // 2) // unit for side, own in zip(picture_size(x.type, filter), x.origin.pixel)
    )
    return height, width


def _in_eights(plain: Taps, size: int) -> Taps:
    """Taps that claim to reach a multiple of 8 pixels, where the axis has room.

    Only the pixels in reach of a crop are computed by the pass before. Rounding their number keeps that
    pass on one kernel, with whole words to store, whatever the frame's size.
    """
    first, count = plain.pixel(0), plain.count.low
    if not is_known(first.low, first.high, size):
        return plain
    spare = -(first.high + count - first.low) % 8
    high = min(first.high + spare, size - count)
    low = max(first.low - (spare - (high - first.high)), 0)
    return replace(plain, pixel=lambda row: plain.pixel(row, (low, high)))


def _rounded_pass(
    axis: int, size: int, taps_at: Callable[[Index], Taps], dtypes: tuple[sampling.DType, sampling.DType], second: bool
) -> Callable[[Indices, Reader], Expr]:
    def value(index: Indices, read: Reader) -> Expr:
        def bits_at(at: Index) -> Expr:
            return read(ix.replaced(index, {axis: at}))

        own = taps_at(index[axis])
        return sampling.rounded_pass(bits_at, _in_eights(own, size) if second else own, *dtypes)

    return value


def _two_passes(x: Node, down: AxisTaps, across: AxisTaps, down_first: int) -> Node:
    """The order shows in the result, as the first pass is rounded. It is vertical where `down_first` is above 0."""
    dtype, h, w, height, width = x.type.dtype, x.type.axis("H"), x.type.axis("W"), down.count, across.count
    old, new, taps = x.type.shape, x.type.resized({h: height, w: width}), {h: axis_taps(down), w: axis_taps(across)}
    between = np.dtype("float32") if dtype == np.float16 else dtype

    # If the second pass reads few of the first's rows, fusion by cost decides whether those are stored.
    skips_rows = down.method is Method.TORCH_LINEAR

    def along(source: Node, type: TensorType, axes: tuple[int, int], second: bool) -> Node:
        ways = [_rounded_pass(axis, old[axis], taps[axis], (source.type.dtype, type.dtype), second) for axis in axes]
        # Counted as a resample, a sliver would get a kernel of its own for each thickness, to save next to nothing.
        node = Node(type, (source,), resamples=second or min(roughly(old[h]), roughly(old[w])) >= 8)
        node.filters = second or not skips_rows
        low, high = bounds(down_first)
        if low > 0 or high <= 0:
            node.value = ways[high <= 0]
        else:
            node.fork = Fork(down_first, *ways)
            node.value = node.fork.value
        return node

    halfway = x.type.resized({h: either(down_first, height, old[h]), w: either(down_first, old[w], width)})
    return along(along(x, replace(halfway, dtype=between), (h, w), False), new, (w, h), True)


def _pillow(x: Node, height: int, width: int, filter: str, convention: str) -> Node:
    dtype, old_height, old_width = x.type.dtype, x.type.size("H"), x.type.size("W")
    method, fixed = method_of(filter, convention, dtype), dtype == np.uint8
    if filter == "nearest":
        return one_pass(x, AxisTaps(method, old_height, height), AxisTaps(method, old_width, width), sampling.nearest)
    if convention == "pillow12":
        down_first = least(old_height - height, old_height - 100 * old_width)
    else:
        down_first = old_height - height - most(2 * (old_width - width), 0)
    down, across = AxisTaps(method, old_height, height, fixed), AxisTaps(method, old_width, width, fixed)
    return _two_passes(x, down, across, down_first)


def _torch(x: Node, height: int, width: int, filter: str, antialias: bool, corners: bool) -> Node:
    dtype, sides = x.type.dtype, ((x.type.size("H"), height), (x.type.size("W"), width))
    method = method_of(filter, "torch", dtype, antialias)
    if filter in _NEAREST:
        down, across = (AxisTaps(method, *pair) for pair in sides)
        return one_pass(x, down, across, sampling.nearest)
    down, across = (AxisTaps(method, *pair, dtype == np.uint8, corners=corners) for pair in sides)
    return _two_passes(x, down, across, 0)


def _source_place(size: int, count: int, antialias: bool, corners: bool) -> tuple[Entry, Entry]:
    """The scale and the offset from a place in the result to that in the source."""
    if not corners:
        return Ratio(size, count), 0
    spanned, steps = either(count - 1, size - 1, 0), most(count - 1, 1)
    # When torch antialiases, it takes this scale, but does not move the first pixel's centre onto the source's.
    return Ratio(spanned, steps), 0 if antialias else Ratio(steps - spanned, 2 * steps)


def resized_origin(
    x: Node, height: int, width: int, filter: str, convention: str, antialias: bool = True, align_corners: bool = False
) -> Origin:
    def replay(mask: Node, how: Following) -> Node:
        library = how.convention or convention
        return resize(mask, height, width, filter if filter in _NEAREST and library == "torch" else "nearest", library)

    sides = {x.type.axis("H"): height, x.type.axis("W"): width}
    maps = {axis: _source_place(x.type.shape[axis], side, antialias, align_corners) for axis, side in sides.items()}
    return shifted_origin(x, maps).resampled().repeated_by(x.type, replay)


def resize(
    x: Node,
    height: int,
    width: int,
    filter: str,
    convention: str,
    antialias: bool = True,
    align_corners: bool = False,
    premultiply: bool = False,
) -> Node:
    """The options must have passed `check_method`."""
    old_height, old_width = picture_size(x.type, filter)
    if height > _LONGEST_SIDE or width > _LONGEST_SIDE:
        raise MismatchError(f"cannot resize to {height}x{width}: the limit on a side is {_LONGEST_SIDE:,}")
    if convention == "opencv":
        y = opencv_resize(x, height, width, method_of(filter, convention, x.type.dtype))
    elif convention == "torch":
        y = _torch(x, height, width, filter, antialias, align_corners)
    elif premultiply and filter != "nearest":
        change = most(height - old_height, old_height - height, width - old_width, old_width - width)
        y = alpha.divided(_pillow(alpha.multiplied(x, change), height, width, filter, convention), change)
    else:
        y = _pillow(x, height, width, filter, convention)
    y.origin = resized_origin(x, height, width, filter, convention, antialias, align_corners)
    return y
