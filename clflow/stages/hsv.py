"""Between RGB and HSV, with OpenCV's arithmetic. Hue runs to 180 in uint8, and to 360 in float32."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from clflow.ir import index as ix
from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.index import Index
from clflow.ir.ops import Op
from clflow.ir.tensor import DTYPE, Misfit
from clflow.ir.types import Type
from clflow.ir.values import add, apply, convert, multiply

# The fractional bits of the reciprocals by which OpenCV divides bytes.
_BITS = 12
_EPSILON = float(np.finfo(np.float32).eps)
# With AVX-512, OpenCV turns HSV bytes to RGB in vectors of this many pixels, which truncate. A row's rest is rounded.
_VECTOR = 64


def check_dtype(dtype: np.dtype[Any]) -> None:
    if dtype.name not in ("uint8", "float32"):
        raise Misfit(f"hsv is uint8 or float32, not {dtype}; cast first", DTYPE)


def _minus(a: Expr, b: Expr) -> Expr:
    return apply(Op.SUBTRACT, a, b)


def _real(value: float) -> Expr:
    return values.literal(float(np.float32(value)), Type.F32)


def _times_ratio(number: Expr, top: int, bottom: Expr) -> Expr:
    """`number * top / bottom` in fixed point. Dividing is quicker than OpenCV's table, and gives the same entries."""
    ratio = apply(Op.DIVIDE, _real(top << _BITS), convert(apply(Op.MAX, bottom, 1), Type.F32))
    product = multiply(number, convert(apply(Op.RINT, ratio), Type.I32))
    return values.shift_right(add(product, 1 << (_BITS - 1)), _BITS)


def to_hsv(channels: Mapping[str, Expr], dtype: np.dtype[Any]) -> dict[str, Expr]:
    """The bits of H, S and V, from those of R, G and B."""
    whole = dtype == np.uint8
    r, g, b = (convert(numbers.decode(channels[name], dtype), Type.I32 if whole else Type.F32) for name in "RGB")
    value = apply(Op.MAX, apply(Op.MAX, r, g), b)
    spread = _minus(value, apply(Op.MIN, apply(Op.MIN, r, g), b))

    def by_largest(if_red: Expr, if_green: Expr, if_blue: Expr) -> Expr:
        return apply(Op.IF_EQUAL, value, r, if_red, apply(Op.IF_EQUAL, value, g, if_green, if_blue))

    if whole:
        sixths = by_largest(
            _minus(g, b), add(_minus(b, r), multiply(spread, 2)), add(_minus(r, g), multiply(spread, 4))
        )
        hue = _times_ratio(sixths, 30, spread)
        found = apply(Op.IF_LESS, hue, 0, add(hue, 180), hue), _times_ratio(spread, 255, value), value
        return {name: convert(each, Type.U8) for name, each in zip("HSV", found)}
    start = by_largest(apply(Op.IF_LESS, g, b, 360, 0), _real(120), _real(240))
    slope = apply(Op.DIVIDE, _real(60), add(spread, _EPSILON))
    hue = apply(Op.FMA, by_largest(_minus(g, b), _minus(b, r), _minus(r, g)), slope, start)
    magnitude = apply(Op.MAX, value, multiply(value, -1))
    found = hue, apply(Op.DIVIDE, spread, add(magnitude, _EPSILON)), value
    return {name: numbers.encode(each, dtype) for name, each in zip("HSV", found)}


def _to_rgb(sixths: Expr, saturation: Expr, value: Expr) -> list[Expr]:
    """`sixths` is the hue in sixths of a circle. Within each sixth, one channel rises or falls."""
    one, turned = _real(1), apply(Op.FLOOR, sixths)
    part = _minus(sixths, turned)
    sector = _minus(turned, multiply(apply(Op.FLOOR, multiply(add(turned, 0.5), _real(1 / 6))), 6))
    lowest = multiply(value, _minus(one, saturation))
    falling, rising = (
        multiply(value, apply(Op.FMA, multiply(saturation, -1), share, one)) for share in (part, _minus(one, part))
    )

    def by_sector(last: Expr, *below: tuple[int, Expr]) -> Expr:
        for stop, level in reversed(below):
            last = apply(Op.IF_LESS, sector, stop, level, last)
        return last

    return [
        by_sector(value, (1, value), (2, falling), (4, lowest), (5, rising)),
        by_sector(lowest, (1, rising), (3, value), (4, falling)),
        by_sector(falling, (2, lowest), (3, rising), (5, value)),
    ]


def from_hsv(channels: Mapping[str, Expr], dtype: np.dtype[Any], column: Index, width: int) -> dict[str, Expr]:
    """The bits of R, G and B, from those of H, S and V, for the pixel at `column` of a row of `width`."""
    hue, saturation, value = (numbers.to_float(channels[name], dtype) for name in "HSV")
    if dtype != np.uint8:
        levels = _to_rgb(multiply(hue, _real(1 / 60)), saturation, value)
        return {name: numbers.encode(level, dtype) for name, level in zip("RGB", levels)}
    unit = _real(1 / 255)
    levels = _to_rgb(multiply(hue, _real(1 / 30)), multiply(saturation, unit), multiply(value, unit))
    place, in_vectors = (values.of_index(at, Type.F32) for at in (column, ix.fixed(width // _VECTOR * _VECTOR)))

    def byte(level: Expr) -> Expr:
        level = multiply(level, 255)
        return convert(convert(apply(Op.IF_LESS, place, in_vectors, level, apply(Op.RINT, level)), Type.I32), Type.U8)

    return {name: byte(level) for name, level in zip("RGB", levels)}
