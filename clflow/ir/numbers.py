"""Turns the raw bits of a dtype into a C number and back, with numpy's rounding."""

from __future__ import annotations

from typing import Any

import numpy as np

from clflow.ir.expr import BITS, Expr, walk
from clflow.ir.values import apply, convert, literal, reinterpret
from clflow.tensor import DTYPE, Misfit

_FLOATS = ("float", "double")


def require_numeric(dtype: np.dtype[Any]) -> None:
    if dtype.kind not in "biuf":
        raise Misfit(f"works on real numbers, not {dtype}", DTYPE)


def _ctype(dtype: np.dtype[Any]) -> str:
    if dtype.kind == "f":
        return "double" if dtype.itemsize == 8 else "float"
    return BITS[dtype.itemsize].removeprefix("u" if dtype.kind == "i" else "")


def decode(bits: Expr, dtype: np.dtype[Any]) -> Expr:
    """The number that `bits` hold. A float16 becomes a float."""
    if dtype == np.float16:
        return apply("from_half{N}({0})", "float", bits)
    if dtype.kind == "b":
        return apply("MIN({0}, {1})", "uchar", bits, literal(1, "uchar"))
    return reinterpret(bits, _ctype(dtype))


def to_float(bits: Expr, dtype: np.dtype[Any]) -> Expr:
    return convert(decode(bits, dtype), "float")


def _may_hold_nan(number: Expr) -> bool:
    """Whether a NaN from the data can reach a float. One that arithmetic makes has no payload to keep."""

    def from_floats(expr: Expr) -> tuple[Expr, ...]:
        converted = expr.op == "apply" and expr.data.startswith("convert_") and expr.args[0].type not in _FLOATS
        return () if converted else expr.args[expr.op in ("select", "choose") :]

    return number.type in _FLOATS and any(expr.op in ("load", "lane") for expr in walk([number], from_floats))


def encode(number: Expr, dtype: np.dtype[Any]) -> Expr:
    """The bits of the nearest `dtype`: ties go to even, integers saturate, and NaN becomes integer 0."""
    ctype = _ctype(dtype)
    if dtype == np.float16:
        if number.type == "double":
            number = apply("to_odd_float{N}({0})", "float", number)
        template = "to_half{N}({0})" if _may_hold_nan(number) else "round_to_half{N}({0})"
        return apply(template, "ushort", convert(number, "float"))
    if dtype.kind == "b":
        zero, one = literal(0, number.type), literal(1, number.type)
        return convert(apply("{0} != {1} ? {2} : {1}", number.type, number, zero, one), "uchar")
    if dtype.kind == "f":
        number = convert(number, ctype)
    elif number.type in _FLOATS:
        number = _round(number, ctype, dtype)
    elif number.type != ctype:
        number = _saturate(number, ctype, dtype)
    return reinterpret(number, BITS[dtype.itemsize])


# The convert_*_sat built-ins are slow on CPU runtimes, and drivers disagree on NaN and on the very ends.


def _saturate(number: Expr, ctype: str, dtype: np.dtype[Any]) -> Expr:
    size = next(size for size, name in BITS.items() if name.endswith(number.type))
    source, target = np.iinfo(f"{'u' if number.type[0] == 'u' else 'i'}{size}"), np.iinfo(dtype)
    if target.min > source.min:
        number = apply("MAX({0}, {1})", number.type, number, literal(target.min, number.type))
    if target.max < source.max:
        number = apply("MIN({0}, {1})", number.type, number, literal(target.max, number.type))
    return convert(number, ctype)


def _round(number: Expr, ctype: str, dtype: np.dtype[Any]) -> Expr:
    kind, target = number.type, np.iinfo(dtype)
    number = apply("{0} == {0} ? rint({0}) : {1}", kind, number, literal(0, kind))
    low = literal(target.min, kind)
    number = apply("{0} < {1} ? {1} : {0}", kind, number, low)
    if dtype.itemsize <= 2:
        high = literal(target.max, kind)
        return convert(convert(apply("{0} > {1} ? {1} : {0}", kind, number, high), "int"), ctype)
    # The largest value of a wide integer is not a float, so it is put in after the conversion.
    past, zero, one = literal(target.max + 1, kind), literal(0, kind), literal(1, kind)
    fits = convert(apply("{0} < {1} ? {0} : {2}", kind, number, past, zero), ctype)
    over = convert(apply("{0} < {1} ? {2} : {3}", kind, number, past, zero, one), ctype)
    return apply("{0} + {1} * {2}", ctype, fits, over, literal(target.max, ctype))
