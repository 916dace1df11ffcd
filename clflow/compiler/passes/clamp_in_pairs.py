"""Lets a blend of two converted colours clamp them itself, which a CPU does for both at once."""

from __future__ import annotations

from collections.abc import Sequence

from clflow.compiler.nest import Nest
from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.ops import Op
from clflow.ir.rewrite import rewrite
from clflow.ir.types import Type


def _unclamped(number: Expr) -> Expr | None:
    """The fixed-point number that this is the byte of."""
    fixed = number
    for op in (Op.CONVERT, Op.CONVERT, Op.SHIFT_RIGHT, Op.MIN, Op.REINTERPRET, Op.MAX):
        if fixed.op is not op:
            return None
        fixed = fixed.args[0]
    is_byte = fixed.type is Type.I32 and number is values.convert(numbers.fixed_to_byte(fixed), Type.I32)
    return fixed if is_byte else None


def _clamping(expr: Expr, args: Sequence[Expr]) -> Expr | None:
    if expr.op is Op.BLEND and (a := _unclamped(args[0])) and (b := _unclamped(args[2])):
        return values.apply(Op.BLEND_FIXED, a, args[1], b, args[3])
    return None


def clamp_in_pairs(nest: Nest) -> Nest:
    blends = any(expr.op is Op.BLEND for expr in nest.expressions)
    return nest.storing(rewrite(nest.stores, _clamping)) if blends else nest
