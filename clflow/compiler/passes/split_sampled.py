"""Gives a branch of its own to the vectors of a warp whose taps all lie inside the picture.

There nothing is clamped or picked, and a point's taps lie at fixed distances from the first, so that a CPU works out
one address for each lane.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import cast

from clflow.compiler.nest import Nest
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr, walk
from clflow.ir.index import Index
from clflow.ir.ops import Op
from clflow.ir.real import WHOLE_LIMIT, Real
from clflow.ir.rewrite import rewrite
from clflow.ir.sizes import least, most, same
from clflow.ir.tables import Position
from clflow.ir.types import Type
from clflow.ir.values import Constant, Fold

# By rounded coordinate, its first and last place in the branch.
_Ranges = dict[Expr, tuple[int, int]]
_ANYWHERE = -WHOLE_LIMIT // 2, WHOLE_LIMIT // 2


def _number(expr: Expr) -> int | None:
    """The whole number that this float is in every element. It may be a symbol."""
    if isinstance(expr, Constant) and expr.op is Op.LITERAL:
        return int(expr.value) if abs(expr.value) < WHOLE_LIMIT and expr.value % 1 == 0 else None
    if expr.op is Op.CONVERT and isinstance(index := expr.args[0], Index) and {*index.args} <= {ix.UNIT}:
        return index.low
    return None


def _stepped(expr: Expr) -> tuple[Expr, int]:
    """A float as another one, and the whole number that is added to that."""
    if expr.op is Op.ADD and expr.args[1].op is Op.LITERAL and (step := _number(expr.args[1])) is not None:
        return expr.args[0], step
    return expr, 0


def _float_of(atom: Expr) -> Expr | None:
    """The float that `Real.index` made this position from."""
    found = atom
    for op in (Op.POSITION, Op.ADD, Op.REINTERPRET, Op.ADD):
        if found.op is not op:
            return None
        found = found.args[0]
    return found if found.type is Type.F32 and Real(found).whole() is atom.args[0] else None


def _always_evaluated(expr: Expr) -> Sequence[Expr]:
    return expr.args[:1] if expr.op is Op.SELECT or isinstance(expr, Fold) else expr.args


def _pixels(value: Expr, lane: Expr) -> list[Expr]:
    """The rounded coordinates that lead to a read. Whatever else a branch holds may not be worked out before it."""

    def rounded(expr: Expr) -> bool:
        return expr.op in (Op.FLOOR, Op.RINT) and expr.type is Type.F32 and lane in expr.variables

    def before_rounding(expr: Expr) -> Sequence[Expr]:
        return () if rounded(expr) or isinstance(expr, Fold) or expr.op in (Op.SELECT, Op.LOAD) else expr.args

    floats = (own for expr in walk([value], _always_evaluated) if (own := _float_of(expr)))
    return [*filter(rounded, walk(floats, before_rounding))]


def _unclamped(ranges: _Ranges, expr: Expr, args: Sequence[Expr]) -> Expr | None:
    """Takes each clamp of a pixel to change nothing, and narrows the pixel's range to where that is so."""
    if expr.type is not Type.F32 or expr.op not in (Op.MIN, Op.MAX, Op.SUBTRACT, Op.IF_EQUAL):
        return None
    if expr.op is Op.IF_EQUAL and args[0].op is args[1].op is Op.LITERAL:
        return args[2] if cast(Constant, args[0]).value == cast(Constant, args[1]).value else args[3]
    (pixel, step), (other, other_step) = _stepped(args[0]), _stepped(args[1])
    if pixel not in ranges:
        return None
    if expr.op in (Op.MIN, Op.MAX) and (limit := _number(args[1])) is not None:
        low, high = ranges[pixel]
        ranges[pixel] = (most(low, limit - step), high) if expr.op is Op.MAX else (low, least(high, limit - step))
        return args[0]
    if other is not pixel:
        return None
    if expr.op is Op.SUBTRACT:
        return values.literal(step - other_step, Type.F32)
    if expr.op is Op.IF_EQUAL:
        return args[2] if step == other_step else args[3]
    return args[0] if (step < other_step) == (expr.op is Op.MIN) else args[1]


def _from_first_tap(ranges: _Ranges, expr: Expr, args: Sequence[Expr]) -> Expr | None:
    if not (isinstance(expr, Position) and (own := _float_of(expr))):
        return None
    pixel, step = _stepped(own)
    if pixel not in ranges:
        return None
    low, high = ranges[pixel]
    return Real(pixel).index(low, most(low, high)) + step


def _split(value: Expr, lane: Expr) -> Expr:
    if value.op is Op.SELECT:
        return values.select(value.args[0], *(_split(side, lane) for side in value.args[1:]))
    ranges = dict.fromkeys(_pixels(value, lane), _ANYWHERE)
    if not ranges:
        return value
    (inside,) = rewrite([value], partial(_unclamped, ranges))
    if all(all(map(same, own, _ANYWHERE)) for own in ranges.values()):
        return value
    (inside,) = rewrite([inside], partial(_from_first_tap, ranges))
    tests = (
        values.all_within(Real(pixel).index(-WHOLE_LIMIT, WHOLE_LIMIT) - low, high + 1 - low)
        for pixel, (low, high) in ranges.items()
    )
    return values.select(values.every(*tests), inside, value)


def split_sampled(nest: Nest) -> Nest:
    if not nest.gathers:
        return nest
    return nest.storing(
        store.changed(store.guard, [_split(value, nest.loops[0]) for value in store.values]) for store in nest.stores
    )
