"""Moves arithmetic on a choice between two constants onto those constants.

A mask such as `where(x > 25, 255, 0)` goes from a comparison to a bool, to numpy's int64 and to bytes. A CPU then
makes one comparison and one blend for each vector.
"""

from __future__ import annotations

from collections.abc import Sequence

from clflow.compiler.nest import Nest
from clflow.ir import values
from clflow.ir.expr import Expr
from clflow.ir.ops import ARITHMETIC, Op
from clflow.ir.rewrite import rewrite
from clflow.ir.types import BITS, NUMBERS, Type


def _with_bits(value: Expr, type: Type) -> Expr:
    """The value's bits as another type, with zeros added or dropped at the top."""
    bits = values.reinterpret(value, BITS[value.type.dtype.itemsize])
    return values.reinterpret(values.convert(bits, BITS[type.dtype.itemsize]), type)


def choose_last(nest: Nest) -> Nest:
    # For each value that is one of two constants: the comparison that picks, and the two.
    choices: dict[Expr, tuple[Expr, Expr, Expr]] = {}

    def on_constants(expr: Expr, args: Sequence[Expr]) -> Expr | None:
        if expr.op not in ARITHMETIC or expr.type not in NUMBERS:
            return None
        result, varying = expr.with_args(args), {arg for arg in args if arg.variables}
        if len(varying) == 1 and (choice := choices.get(varying.pop())):
            test, *sides = choice
            yes, no = (expr.with_args(side if arg.variables else arg for arg in args) for side in sides)
            if expr.type.dtype.itemsize <= test.type.dtype.itemsize:
                picked = test.with_args([*test.args[:2], _with_bits(yes, test.type), _with_bits(no, test.type)])
                result = _with_bits(picked, expr.type)
            choices[result] = test, yes, no
        elif expr.op in (Op.IF_EQUAL, Op.IF_LESS) and result.variables and not (args[2].variables or args[3].variables):
            choices[result] = result, args[2], args[3]
        return result

    chooses = any(expr.op in (Op.IF_EQUAL, Op.IF_LESS) for expr in nest.expressions)
    return nest.storing(rewrite(nest.stores, on_constants)) if chooses else nest
