"""The floats that OpenCL has no type for, as arithmetic on their bits. ml_dtypes gives numpy their dtypes."""

from __future__ import annotations

import importlib
from typing import NamedTuple

from clflow.ir.expr import Expr
from clflow.ir.ops import Op
from clflow.ir.types import BITS, Type
from clflow.ir.values import add, apply, convert, literal, multiply, reinterpret, shift_right


class FloatFormat(NamedTuple):
    """The widths of the fields, and the bits of a NaN and of what a number that is too large becomes."""

    exponent: int
    fraction: int
    overflow: int
    nan: int

    @property
    def bias(self) -> int:
        return (1 << (self.exponent - 1)) - 1

    @property
    def sign(self) -> int:
        return 1 << (self.exponent + self.fraction)


SMALL_FLOATS = {
    "bfloat16": FloatFormat(8, 7, 0x7F80, 0x7FC0),
    "float8_e4m3fn": FloatFormat(4, 3, 0x7F, 0x7F),
    "float8_e5m2": FloatFormat(5, 2, 0x7C, 0x7E),
}
HALF = FloatFormat(5, 10, 0x7C00, 0x7E00)
SINGLE = FloatFormat(8, 23, 0x7F800000, 0x7FC00000)
_DOUBLE = FloatFormat(11, 52, 0x7FF << 52, 0xFFF << 51)


def register(name: object) -> None:
    """See that numpy knows the dtype of this name. Raises ValueError if it cannot."""
    if isinstance(name, str) and name in SMALL_FLOATS:
        try:
            importlib.import_module("ml_dtypes")
        except ImportError:
            raise ValueError(f"{name} needs ml_dtypes: install clflow with the extra `floats`") from None


def narrowed(bits: Expr, to: FloatFormat) -> Expr:
    """The bits of the nearest number in a smaller format, from those of a float32 or a float64. Ties go to even."""
    wide = SINGLE if bits.type is Type.U32 else _DOUBLE
    magnitude = kept = apply(Op.BIT_AND, bits, wide.sign - 1)
    one, shift = literal(1, bits.type), literal(wide.fraction - to.fraction, bits.type)
    if to.bias != wide.bias:
        # Below the smallest normal number, the leading 1 joins the fraction, and each halving drops one more bit.
        smallest = wide.bias - to.bias + 1
        exponent = apply(Op.MIN, apply(Op.MAX, shift_right(magnitude, wide.fraction), 1), smallest)
        removed = apply(Op.SHIFT_LEFT, apply(Op.SUBTRACT, exponent, 1), wide.fraction)
        kept = apply(Op.SUBTRACT, magnitude, removed)
        shift = apply(Op.MIN, apply(Op.SUBTRACT, add(shift, smallest), exponent), wide.fraction + 2)
    under_half = apply(Op.SUBTRACT, shift_right(apply(Op.SHIFT_LEFT, one, shift), 1), 1)
    odd = apply(Op.BIT_AND, apply(Op.SHIFT_RIGHT, kept, shift), 1)
    rounded = apply(Op.MIN, apply(Op.SHIFT_RIGHT, add(kept, under_half, odd), shift), to.overflow)
    rounded = apply(Op.IF_LESS, magnitude, wide.overflow + 1, rounded, to.nan)
    sign = apply(Op.BIT_AND, shift_right(bits, wide.sign.bit_length() - to.sign.bit_length()), to.sign)
    return convert(apply(Op.BIT_OR, rounded, sign), BITS[to.sign.bit_length() // 8])


def widened(bits: Expr, own: FloatFormat) -> Expr:
    """The float32 that these bits hold."""
    word = convert(bits, Type.U32)
    if own.bias == SINGLE.bias:
        return reinterpret(apply(Op.SHIFT_LEFT, word, SINGLE.fraction - own.fraction), Type.F32)
    magnitude = apply(Op.BIT_AND, word, own.sign - 1)
    shifted = apply(Op.SHIFT_LEFT, magnitude, SINGLE.fraction - own.fraction)
    number = add(shifted, (SINGLE.bias - own.bias) << SINGLE.fraction)
    tiny = multiply(convert(reinterpret(magnitude, Type.I32), Type.F32), 2.0 ** (1 - own.bias - own.fraction))
    number = apply(Op.IF_LESS, magnitude, 1 << own.fraction, reinterpret(tiny, Type.U32), number)
    past = (
        SINGLE.nan
        if own.overflow == own.nan
        else apply(Op.IF_EQUAL, magnitude, own.overflow, SINGLE.overflow, SINGLE.nan)
    )
    number = apply(Op.IF_LESS, magnitude, own.overflow, number, past)
    sign = apply(Op.SHIFT_LEFT, apply(Op.BIT_AND, word, own.sign), 32 - own.sign.bit_length())
    return reinterpret(apply(Op.BIT_OR, number, sign), Type.F32)
