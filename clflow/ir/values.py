"""Value expressions: constants, arithmetic, conditions and choices."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from clflow.ir.expr import Expr, make
from clflow.ir.index import Index, OfIndex, Variable, lies_in
from clflow.ir.ops import Op, result_type
from clflow.ir.sizes import never_above
from clflow.ir.tensor import Array
from clflow.ir.types import BITS, SIGNED, Type


@dataclass(eq=False, repr=False, slots=True)
class Constant(Expr):
    """A LITERAL, or the raw bits of a PARAMETER."""

    value: int | float

    @property
    def bits(self) -> int:
        """Of a parameter. They may be a symbol."""
        return cast(int, self.value)


@dataclass(eq=False, repr=False, slots=True)
class Within(OfIndex):
    size: int
    always: bool


@dataclass(eq=False, repr=False, slots=True)
class Fold(OfIndex):
    """Takes in `term` as `tap` runs from 0 up to `index`, in that order. Only a sum may have no iterations."""

    @property
    def tap(self) -> Variable:
        return cast(Variable, self.args[1])

    @property
    def term(self) -> Expr:
        return self.args[2]


def literal(value: int | float, type: Type = Type.I32) -> Expr:
    """A number of clflow's own, which is written into the source."""
    return make(Constant, Op.LITERAL, type, (), value)


TRUE, FALSE = literal(True, Type.BOOL), literal(False, Type.BOOL)


def parameter(value: np.generic | Array) -> Expr:
    """The raw bits of a number from the pipeline. They are a kernel argument, so builds are shared."""
    bits = np.asarray(value).view(f"u{value.dtype.itemsize}")
    return make(Constant, Op.PARAMETER, BITS[value.dtype.itemsize], (), int(bits))


def from_bits(bits: int, type: Type) -> Expr:
    """A number of any type from a whole number, which may be a symbol and so differ among the items of a list.

    An integer is that number, wrapped to its width. A float has those bits; a float64's are given as an int64.
    """
    return reinterpret(make(Constant, Op.PARAMETER, BITS[type.dtype.itemsize], (), bits), type)


def apply(op: Op, first: Expr, *others: Expr | int | float, to: Type | None = None) -> Expr:
    """Arithmetic. Plain numbers become literals of the first operand's type."""
    args = (first, *(other if isinstance(other, Expr) else literal(other, first.type) for other in others))
    return make(Expr, op, result_type(op, [arg.type for arg in args], to), args)


def convert(value: Expr, type: Type) -> Expr:
    return value if value.type is type else apply(Op.CONVERT, value, to=type)


def of_index(index: Index, type: Type) -> Expr:
    """A position or a size, as a number."""
    return make(Expr, Op.CONVERT, type, (index,))


def reinterpret(value: Expr, type: Type) -> Expr:
    if value.op is Op.REINTERPRET:
        value = value.args[0]
    return value if value.type is type else apply(Op.REINTERPRET, value, to=type)


def real(value: float) -> Expr:
    return reinterpret(parameter(np.float32(value)), Type.F32)


def add(first: Expr, *others: Expr | int | float) -> Expr:
    return functools.reduce(lambda total, other: apply(Op.ADD, total, other), others, first)


def multiply(a: Expr, b: Expr | int | float) -> Expr:
    return apply(Op.MULTIPLY, a, b)


def shift_right(value: Expr, bits: int) -> Expr:
    return apply(Op.SHIFT_RIGHT, value, bits)


def within(index: Index, size: int, always: bool = False) -> Expr:
    """Whether 0 <= index < size. With `always`, the test stays even where sizes decide it: one build."""
    if not index.args or not (always or index.opaque):
        if lies_in(index, size):
            return TRUE
        if never_above(index.high, -1) or never_above(size, index.low):
            return FALSE
    return FALSE if never_above(size, 0) else make(Within, Op.WITHIN, Type.BOOL, (index,), size, always)


def all_within(index: Index, size: int) -> Expr:
    return make(Within, Op.ALL_WITHIN, Type.BOOL, (index,), size, True)


def every(*conditions: Expr) -> Expr:
    parts = dict.fromkeys(
        part for condition in conditions for part in (condition.args if condition.op is Op.EVERY else [condition])
    )
    parts.pop(TRUE, None)
    if FALSE in parts:
        return FALSE
    return make(Expr, Op.EVERY, Type.BOOL, tuple(parts)) if len(parts) > 1 else next(iter(parts), TRUE)


def some(*conditions: Expr) -> Expr:
    return make(Expr, Op.ANY, Type.BOOL, conditions) if len(conditions) > 1 else conditions[0]


def negated(condition: Expr) -> Expr:
    return make(Expr, Op.NOT, Type.BOOL, (condition,))


def select(condition: Expr, yes: Expr, no: Expr) -> Expr:
    """Only the chosen side is evaluated, so the condition may guard a read."""
    if condition is TRUE or yes is no:
        return yes
    return no if condition is FALSE else make(Expr, Op.SELECT, yes.type, (condition, yes, no))


def pick(condition: Expr, yes: Expr, no: Expr) -> Expr:
    """As `select`, where both sides are safe to evaluate."""
    return make(Expr, Op.PICK, yes.type, (condition, yes, no))


def choose(index: Index, options: Sequence[Expr]) -> Expr:
    """One of a few values, all of which are safe to evaluate."""
    if len(set(options)) == 1:
        return options[0]
    if not index.args:
        return options[min(max(index.constant, 0), len(options) - 1)]
    return make(OfIndex, Op.CHOOSE, options[0].type, (index, *options))


def total(tap: Variable, count: Index, term: Expr) -> Expr:
    return make(Fold, Op.SUM, term.type, (count, tap, term))


def extreme(op: Op, tap: Variable, count: Index, term: Expr) -> Expr:
    """The least or greatest `term`, or its tap. That is a signed number of the term's width, and must fit it."""
    type = SIGNED[term.type.dtype.itemsize] if op in (Op.ARGMIN, Op.ARGMAX) else term.type
    return make(Fold, op, type, (count, tap, term))
