"""Turns the raw bits of a dtype into a number and back, with numpy's rounding."""

from __future__ import annotations

from typing import Any

import numpy as np

from clflow.ir.access import Access, PixelLane
from clflow.ir.expr import Expr, walk
from clflow.ir.ops import Op
from clflow.ir.small_floats import SMALL_FLOATS, narrowed, widened
from clflow.ir.tensor import DTYPE, Misfit
from clflow.ir.types import BITS, FLOATS, NUMBERS, SIGNED, Type
from clflow.ir.values import add, apply, convert, multiply, reinterpret, shift_right


def is_float(dtype: np.dtype[Any]) -> bool:
    # The `kind` of another library's dtype says nothing: some floats claim to be void.
    return dtype.char in "efd" or dtype.name in SMALL_FLOATS


def require_numeric(dtype: np.dtype[Any]) -> None:
    if not (is_float(dtype) or dtype.char in "?" + np.typecodes["AllInteger"]):
        raise Misfit(f"works on real numbers, not {dtype}", DTYPE)


def _number_type(dtype: np.dtype[Any]) -> Type:
    if is_float(dtype):
        return Type.F64 if dtype.itemsize == 8 else Type.F32
    return (SIGNED if dtype.kind == "i" else BITS)[dtype.itemsize]


def stored_type(dtype: np.dtype[Any]) -> Type:
    """What OpenCL C calls an element in memory: its own type if there is one, and else its bits."""
    native = dtype.char in "fd" + np.typecodes["AllInteger"]
    return _number_type(dtype) if native else BITS[dtype.itemsize]


def decode(bits: Expr, dtype: np.dtype[Any]) -> Expr:
    """The number that `bits` hold. A narrower float becomes a float32."""
    if dtype.name in SMALL_FLOATS:
        return widened(bits, SMALL_FLOATS[dtype.name])
    if dtype == np.float16:
        return apply(Op.FROM_HALF, bits)
    return apply(Op.MIN, bits, 1) if dtype.kind == "b" else reinterpret(bits, _number_type(dtype))


def to_float(bits: Expr, dtype: np.dtype[Any]) -> Expr:
    return convert(decode(bits, dtype), Type.F32)


def _may_hold_nan(number: Expr) -> bool:
    """Whether a NaN from the data can reach a float. One that arithmetic makes has no payload to keep."""

    def from_floats(expr: Expr) -> list[Expr]:
        from_integer = expr.op is Op.CONVERT and expr.args[0].type not in FLOATS
        return [] if from_integer else [arg for arg in expr.args if arg.type in NUMBERS]

    return number.type in FLOATS and any(isinstance(expr, Access | PixelLane) for expr in walk([number], from_floats))


def encode(number: Expr, dtype: np.dtype[Any]) -> Expr:
    """The bits of the nearest `dtype`: ties go to even, integers saturate, and NaN becomes integer 0."""
    type = _number_type(dtype)
    if dtype.name in SMALL_FLOATS:
        number = number if number.type in FLOATS else convert(number, Type.F32)
        return narrowed(reinterpret(number, BITS[number.type.dtype.itemsize]), SMALL_FLOATS[dtype.name])
    if dtype == np.float16:
        if number.type is Type.F64:
            number = apply(Op.TO_ODD_FLOAT, number)
        return apply(Op.TO_HALF if _may_hold_nan(number) else Op.ROUND_TO_HALF, convert(number, Type.F32))
    if dtype.kind == "b":
        return convert(apply(Op.IF_EQUAL, number, 0, 0, 1), Type.U8)
    if dtype.kind == "f":
        number = convert(number, type)
    elif number.type in FLOATS:
        number = _round(number, type)
    elif number.type is not type:
        number = _saturate(number, type)
    return reinterpret(number, BITS[dtype.itemsize])


# OpenCL's saturating conversions are slow on CPU runtimes, and drivers disagree on NaN and on the very ends.


def _saturate(number: Expr, type: Type) -> Expr:
    source, target = np.iinfo(number.type.dtype), np.iinfo(type.dtype)
    if target.min > source.min:
        number = apply(Op.MAX, number, target.min)
    if target.max < source.max:
        number = apply(Op.MIN, number, target.max)
    return convert(number, type)


def _round(number: Expr, type: Type) -> Expr:
    target = np.iinfo(type.dtype)
    number = apply(Op.IF_EQUAL, number, number, apply(Op.RINT, number), 0)
    number = apply(Op.MAX, number, target.min)
    if type.dtype.itemsize <= 2:
        return convert(convert(apply(Op.MIN, number, target.max), Type.I32), type)
    # The largest value of a wide integer is not a float, so it is put in after the conversion.
    fits = convert(apply(Op.IF_LESS, number, target.max + 1, number, 0), type)
    over = convert(apply(Op.IF_LESS, number, target.max + 1, 0, 1), type)
    return add(fits, multiply(over, target.max))


def fixed_to_byte(fixed: Expr) -> Expr:
    """From 20 fractional bits. Clamping before the shift, and as unsigned, takes a CPU three instructions, not five."""
    positive = reinterpret(apply(Op.MAX, fixed, 0), Type.U32)
    clamped = apply(Op.MIN, positive, (256 << 20) - 1)
    return convert(shift_right(clamped, 20), Type.U8)
