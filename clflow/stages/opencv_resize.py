"""Builds a resize with OpenCV's arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from clflow.ir import index as ix
from clflow.ir import numbers, values
from clflow.ir.axis_taps import AxisTaps, Method
from clflow.ir.expr import Expr
from clflow.ir.index import Index, Indices
from clflow.ir.node import Node, Reader
from clflow.ir.ops import Op
from clflow.ir.sizes import column_rule, either, is_known, least, most
from clflow.ir.types import Type
from clflow.stages import sampling
from clflow.stages.one_pass import axis_taps, one_pass
from clflow.stages.sampling import Taps

# The enlargement from which a map of scores is faster in two passes.
_ROWS_SHARED = 3
# A smaller result gains too little from a second kernel to pay for its build.
_MANY_PIXELS = 1 << 18


def _one_axis(x: Node, letter: str, axis: AxisTaps, mix: Callable[..., Expr], dtype: str, reads: int) -> Node:
    """Half of a resize. Two halves give the bits of one pass, so fusion by cost may store the first or not."""
    at, taps_at = x.type.axis(letter), axis_taps(axis)

    def value(index: Indices, read: Reader) -> Expr:
        return mix(lambda place: read(ix.replaced(index, {at: place})), taps_at(index[at]))

    type = replace(x.type.resized({at: axis.count}), dtype=np.dtype(dtype))
    return Node(type, (x,), value, reads=reads, resamples=True, filters=letter == "H")


def _enlarged(x: Node, down: AxisTaps, across: AxisTaps) -> Node:
    """The 2x2 mix, where each row may be widened once for the several that are mixed from it."""
    dtype = x.type.dtype
    between, number = (np.dtype("uint16"), Type.I32) if dtype == np.uint8 else (np.dtype("float32"), Type.F32)

    def widen(bits_at: Callable[[Index], Expr], taps: Taps) -> Expr:
        line = sampling.linear_across(bits_at, taps, dtype, across.size)
        return values.convert(line, Type.U16) if dtype == np.uint8 else numbers.encode(line, between)

    def mix(bits_at: Callable[[Index], Expr], taps: Taps) -> Expr:
        return sampling.linear_down(
            lambda at: values.convert(numbers.decode(bits_at(at), between), number), taps, dtype
        )

    return _one_axis(_one_axis(x, "W", across, widen, between.name, 2), "H", down, mix, dtype.name, 2)


def _cubic(x: Node, down: AxisTaps, across: AxisTaps) -> Node:
    """With no loop over the taps, a CPU fetches neighbours together."""
    dtype, single = x.type.dtype, np.dtype("float32")

    def mix(source: sampling.DType, result: sampling.DType, bits_at: Callable[[Index], Expr], taps: Taps) -> Expr:
        found = (
            (numbers.to_float(bits_at(taps.pixel(0) + at), source), taps.bits(ix.fixed(1 + at))) for at in range(4)
        )
        terms = (sampling.weighted(number, weight, dtype) for number, weight in found)
        return numbers.encode(values.add(values.literal(0, Type.F32), *terms), result)

    lines = _one_axis(x, "W", across, partial(mix, dtype, single), single.name, 4)
    return _one_axis(lines, "H", down, partial(mix, single, dtype), dtype.name, 4)


@column_rule(0, 1, takes_ints=True)
def _area_kind(old_height: int, old_width: int, height: int, width: int, channels: int) -> tuple[int, int]:
    """Whether OpenCV finds both ratios to be whole, and whether it then rounds ties up, not to even."""
    # It divides twice, and so misses some, such as 49.
    ratios = 1 / (height / old_height), 1 / (width / old_width)
    whole = (ratios[0] % 1 == 0) & (ratios[1] % 1 == 0) & (ratios[0] * ratios[1] < 1 << 24)
    return whole * 1, ((ratios[0] == 2) & (ratios[1] == 2) & (channels != 2) & (channels < 5)) * 1


def _block_means(x: Node, rows: int, columns: int, ties_up: bool) -> Node:
    """Small blocks need no tables and no loops, and their pixels are loaded as vectors."""
    h, w, dtype = x.type.axis("H"), x.type.axis("W"), x.type.dtype

    def value(index: Indices, read: Reader) -> Expr:
        places = ({h: index[h] * rows + dy, w: index[w] * columns + dx} for dy in range(rows) for dx in range(columns))
        total = values.add(*(values.convert(read(ix.replaced(index, at)), Type.I32) for at in places))
        if ties_up:
            mean = values.shift_right(values.add(total, 2), 2)
        else:
            mean = values.multiply(values.convert(total, Type.F32), values.real(1 / (rows * columns)))
            mean = values.convert(values.apply(Op.RINT, mean), Type.I32)
        return values.convert(mean, numbers.stored_type(dtype))

    type = x.type.resized({h: x.type.shape[h] // rows, w: x.type.shape[w] // columns})
    return Node(type, (x,), value, reads=rows * columns, resamples=True, filters=True)


def _integer_area(x: Node, down: AxisTaps, across: AxisTaps) -> Node:
    """At whole ratios OpenCV adds the pixels up and scales the sum once, which rounds otherwise than weights do."""
    channels = 1 if x.type.find("C") is None else x.type.size("C")
    summed, ties_up = _area_kind(down.size, across.size, down.count, across.count, channels)
    rows, columns = down.size // down.count, across.size // across.count
    if is_known(*down, *across) and summed and max(rows, columns) <= 4:
        return _block_means(x, rows, columns, bool(ties_up))
    pixels = either(summed, rows * columns, 1)
    gain = values.reinterpret(
        axis_taps(AxisTaps(Method.RECIPROCAL, pixels, 1))(ix.fixed(0)).bits(ix.fixed(0)), Type.F32
    )
    bias = values.select(values.within(ix.fixed(ties_up - 1), 1), values.real(0.125), values.real(0))
    mix = partial(sampling.scaled_windows, dtype=x.type.dtype, gain=gain, bias=bias)
    return one_pass(x, down._replace(summed=summed), across._replace(summed=summed), mix)


def _shares_rows(dtype: sampling.DType, down: AxisTaps, across: AxisTaps) -> bool:
    """Whether two passes may be quicker. Photos that grow and that shrink must still share a list's plan."""
    if dtype.kind == "f":
        return down.count >= _ROWS_SHARED * down.size
    return is_known(*down, *across) and down.count > down.size and down.count * across.count >= _MANY_PIXELS


def opencv_resize(x: Node, height: int, width: int, method: Method) -> Node:
    dtype, old_height, old_width = x.type.dtype, x.type.size("H"), x.type.size("W")
    if method is Method.OPENCV_AREA and most(height - old_height, width - old_width) > 0:
        method = Method.OPENCV_AREA_PAIR
    fixed = dtype == np.uint8
    axes = AxisTaps(method, old_height, height, fixed), AxisTaps(method, old_width, width, fixed, horizontal=True)
    if method in (Method.OPENCV_LINEAR, Method.OPENCV_AREA_PAIR):
        if _shares_rows(dtype, *axes):
            return _enlarged(x, *axes)
        return one_pass(x, *axes, partial(sampling.linear, dtype=dtype, width=old_width), 4)
    if method is Method.OPENCV_CUBIC and least(old_height, old_width) >= 4:
        return _cubic(x, *axes)
    if method is Method.OPENCV_AREA and dtype.kind == "u":
        return _integer_area(x, *axes)
    return one_pass(
        x, *axes, sampling.nearest if method is Method.OPENCV_NEAREST else partial(sampling.windows, dtype=dtype)
    )
