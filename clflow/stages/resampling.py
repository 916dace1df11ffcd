"""Builds the passes of a resize, in each library's convention. The stages that choose the size call `resize`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import numpy as np

from clflow import limits
from clflow.errors import MismatchError
from clflow.fields import Word
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.axis_taps import AxisTaps, MadeTable, Method
from clflow.ir.expr import Expr
from clflow.ir.index import Index, Indices
from clflow.ir.node import Fork, Node, Reader
from clflow.ir.origin import Entry, Following, Origin, Ratio
from clflow.ir.sizes import either, is_known, least, most, roughly, size_rule
from clflow.ir.symbols import bounds
from clflow.ir.tables import Constants, Table
from clflow.ir.tensor import DTYPE, Array, Misfit, TensorType, distinct
from clflow.ir.types import Type
from clflow.stages import alpha, sampling
from clflow.stages.base import shifted_origin
from clflow.stages.sampling import Taps

Filter = Annotated[Literal["nearest", "linear", "cubic", "area", "lanczos", "hamming", "nearest_exact"], Word]
Convention = Annotated[Literal["opencv", "pillow", "pillow12", "torch"], Word]
_NEAREST = ("nearest", "nearest_exact")
_FILTERS = {
    "opencv": ("nearest", "linear", "cubic", "area"),
    **dict.fromkeys(("pillow", "pillow12"), ("nearest", "linear", "cubic", "area", "lanczos", "hamming")),
    "torch": ("nearest", "nearest_exact", "linear", "cubic", "lanczos"),
}
# The enlargement from which a map of scores is faster in two passes.
_ROWS_SHARED = 3
_NEAR_PIXELS = 8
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


def _taps_in(table: Table, pixels: Sequence[Table], count: int, positions: int) -> Callable[[Index], Taps]:
    """The taps of each output position, from a table with `count` rows after the first."""
    loop = ix.variable(count)
    return lambda at: Taps(
        pixel=lambda row, bounds=None: pixels[row].index(at, bounds),
        bits=lambda row: table.bits(row * positions + at),
        count=ix.fixed(count),
        loop=loop,
    )


def _constant_taps(rows: Array) -> Callable[[Index], Taps]:
    return _taps_in(Constants(rows), [Constants(row) for row in rows[:2]], len(rows) - 1, rows.shape[1])


def _taps(axis: AxisTaps) -> Callable[[Index], Taps]:
    if is_known(*axis):
        return _constant_taps(axis.entries(trimmed=True))
    table = MadeTable.shelved(axis)
    return _taps_in(table, [table, table.row(1)], axis.taps, axis.count)


def _even_step(pixels: Array) -> int:
    """How far apart a whole ratio puts these pixels, if they are near enough to be loaded as vectors; or else 0."""
    steps = distinct(np.diff(pixels)).tolist()
    return steps[0] if len(pixels) >= 16 and len(steps) == 1 and 1 <= steps[0] <= _NEAR_PIXELS else 0


def _evenly_spaced(taps_at: Callable[[Index], Taps], pixels: Array) -> Callable[[Index], Taps]:
    if not (step := _even_step(pixels)):
        return taps_at
    return lambda at: replace(taps_at(at), pixel=lambda row: at * step + int(pixels[0]))


def _halfway(table: Array) -> bool:
    """Whether each output of a linear table lies in the middle of two pixels, as at a whole, even ratio."""
    return bool((table[1] == table[0] + 1).all() and (table[2:] == table[2, 0]).all())


def _only_pixel(table: Array) -> Array | None:
    """The one pixel that each output of a linear table copies, if none of them mixes two."""
    first, second, first_weight, second_weight = table
    if ((first_weight != 0) & (second_weight != 0)).any():
        return None
    only: Array = np.where(first_weight != 0, first, second)[None]
    return only


def _one_pass(x: Node, down: AxisTaps, across: AxisTaps, mix: Callable[..., Expr], reads: int = 1) -> Node:
    h, w, dtype, filters = x.type.axis("H"), x.type.axis("W"), x.type.dtype, mix is not sampling.nearest
    if not is_known(*down, *across):
        row_taps, column_taps = _taps(down), _taps(across)
    else:
        rows, columns = down.entries(), across.entries()
        if reads > 1 and (only := _only_pixel(rows)) is not None and (other := _only_pixel(columns)) is not None:
            rows, columns, reads, filters = only, other, 1, False
            mix = partial(sampling.lone_tap, dtype=dtype) if dtype.kind == "f" else sampling.nearest
        row_taps, column_taps = _constant_taps(rows), _constant_taps(columns)
        if reads > 1 and dtype == np.uint8 and _halfway(rows) and _halfway(columns):
            mix = sampling.mean_of_four
        if not filters or mix is sampling.mean_of_four:
            column_taps = _evenly_spaced(column_taps, columns[0])

    def value(index: Indices, read: Reader) -> Expr:
        def pixels(row: Index, column: Index) -> Expr:
            return read(ix.replaced(index, {h: row, w: column}))

        return mix(pixels, row_taps(index[h]), column_taps(index[w]))

    type = x.type.resized({h: down.count, w: across.count})
    return Node(type, (x,), value, reads=reads, resamples=True, filters=filters)


def _enlarged(x: Node, down: AxisTaps, across: AxisTaps) -> Node:
    """OpenCV's 2x2 mix of floats, where each row is widened once for the many that are mixed from it."""
    h, w, dtype = x.type.axis("H"), x.type.axis("W"), x.type.dtype
    row_taps, column_taps = _taps(down), _taps(across)

    def widened(index: Indices, read: Reader) -> Expr:
        def bits_at(column: Index) -> Expr:
            return read(ix.replaced(index, {w: column}))

        return values.reinterpret(sampling.linear_across(bits_at, column_taps(index[w]), dtype, across.size), Type.U32)

    def value(index: Indices, read: Reader) -> Expr:
        def line_at(row: Index) -> Expr:
            return values.reinterpret(read(ix.replaced(index, {h: row})), Type.F32)

        return sampling.linear_down(line_at, row_taps(index[h]), dtype)

    wide = replace(x.type.resized({w: across.count}), dtype=np.dtype("float32"))
    lines = Node(wide, (x,), widened, reads=2, resamples=True, filters=True)
    return Node(
        x.type.resized({h: down.count, w: across.count}), (lines,), value, reads=2, resamples=True, filters=True
    )


@size_rule(0, 1)
def _area_kind(old_height: int, old_width: int, height: int, width: int, channels: int) -> tuple[int, int]:
    """Whether OpenCV finds both ratios to be whole, and whether it then rounds ties up, not to even."""
    # It divides twice, and so misses some, such as 49.
    ratios = 1 / (height / old_height), 1 / (width / old_width)
    whole = all(ratio.is_integer() for ratio in ratios) and ratios[0] * ratios[1] < 1 << 24
    return int(whole), int(ratios == (2, 2) and channels in (1, 3, 4))


def _integer_area(x: Node, down: AxisTaps, across: AxisTaps) -> Node:
    """At whole ratios OpenCV adds the pixels up and scales the sum once, which rounds otherwise than weights do."""
    channels = 1 if x.type.find("C") is None else x.type.size("C")
    summed, ties_up = _area_kind(down.size, across.size, down.count, across.count, channels)
    pixels = either(summed, (down.size // down.count) * (across.size // across.count), 1)
    gain = values.reinterpret(_taps(AxisTaps(Method.RECIPROCAL, pixels, 1))(ix.fixed(0)).bits(ix.fixed(0)), Type.F32)
    bias = values.select(values.within(ix.fixed(ties_up - 1), 1), values.real(0.125), values.real(0))
    mix = partial(sampling.scaled_windows, dtype=x.type.dtype, gain=gain, bias=bias)
    return _one_pass(x, down._replace(summed=summed), across._replace(summed=summed), mix)


def _opencv(x: Node, height: int, width: int, filter: str) -> Node:
    dtype, old_height, old_width = x.type.dtype, x.type.size("H"), x.type.size("W")
    method = method_of(filter, "opencv", dtype)
    if filter == "area" and most(height - old_height, width - old_width) > 0:
        method = Method.OPENCV_AREA_PAIR
    fixed = dtype == np.uint8
    axes = AxisTaps(method, old_height, height, fixed), AxisTaps(method, old_width, width, fixed, horizontal=True)
    if method in (Method.OPENCV_LINEAR, Method.OPENCV_AREA_PAIR):
        if dtype.kind == "f" and height >= _ROWS_SHARED * old_height:
            return _enlarged(x, *axes)
        return _one_pass(x, *axes, partial(sampling.linear, dtype=dtype, width=old_width), 4)
    if method is Method.OPENCV_AREA and dtype.kind == "u":
        return _integer_area(x, *axes)
    return _one_pass(x, *axes, sampling.nearest if filter == "nearest" else partial(sampling.windows, dtype=dtype))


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
    old, new, taps = x.type.shape, x.type.resized({h: height, w: width}), {h: _taps(down), w: _taps(across)}
    between = np.dtype("float32") if dtype == np.float16 else dtype

    def one_pass(source: Node, type: TensorType, axes: tuple[int, int], second: bool) -> Node:
        ways = [_rounded_pass(axis, old[axis], taps[axis], (source.type.dtype, type.dtype), second) for axis in axes]
        # Counted as a resample, a sliver would get a kernel of its own for each thickness, to save next to nothing.
        node = Node(type, (source,), resamples=second or min(roughly(old[h]), roughly(old[w])) >= 8, filters=True)
        low, high = bounds(down_first)
        if low > 0 or high <= 0:
            node.value = ways[high <= 0]
        else:
            node.fork = Fork(down_first, *ways)
            node.value = node.fork.value
        return node

    halfway = x.type.resized({h: either(down_first, height, old[h]), w: either(down_first, old[w], width)})
    return one_pass(one_pass(x, replace(halfway, dtype=between), (h, w), False), new, (w, h), True)


def _pillow(x: Node, height: int, width: int, filter: str, convention: str) -> Node:
    dtype, old_height, old_width = x.type.dtype, x.type.size("H"), x.type.size("W")
    method, fixed = method_of(filter, convention, dtype), dtype == np.uint8
    if filter == "nearest":
        return _one_pass(x, AxisTaps(method, old_height, height), AxisTaps(method, old_width, width), sampling.nearest)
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
        return _one_pass(x, down, across, sampling.nearest)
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
        y = _opencv(x, height, width, filter)
    elif convention == "torch":
        y = _torch(x, height, width, filter, antialias, align_corners)
    elif premultiply and filter != "nearest":
        change = most(height - old_height, old_height - height, width - old_width, old_width - width)
        y = alpha.divided(_pillow(alpha.multiplied(x, change), height, width, filter, convention), change)
    else:
        y = _pillow(x, height, width, filter, convention)
    y.origin = resized_origin(x, height, width, filter, convention, antialias, align_corners)
    return y
