"""Rounds floats to small unsigned numbers with an addition, which takes a CPU three instructions in place of seven."""

from __future__ import annotations

from collections.abc import Sequence

from clflow.compiler.nest import Nest
from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.ops import Op
from clflow.ir.real import Real
from clflow.ir.rewrite import rewrite
from clflow.ir.types import Type


def _by_adding(expr: Expr, args: Sequence[Expr]) -> Expr | None:
    if expr.op is not Op.CONVERT or expr.type not in (Type.U8, Type.U16):
        return None
    number = rounded = expr.with_args(args)
    for op in (Op.CONVERT, Op.CONVERT, Op.MIN, Op.MAX, Op.IF_EQUAL):
        if number.op is not op:
            return None
        number = number.args[0]
    if number.type is not Type.F32 or rounded is not numbers.encode(number, expr.type.dtype):
        return None
    return values.convert(Real(number).at_least(0).at_most(256**expr.type.dtype.itemsize - 1).whole(), expr.type)


def round_by_adding(nest: Nest) -> Nest:
    rounds = any(expr.op is Op.RINT for expr in nest.expressions)
    return nest.storing(rewrite(nest.stores, _by_adding)) if rounds else nest
