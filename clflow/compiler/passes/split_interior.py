"""Gives the inside of a row a branch of its own, free of the clamps and reflections that only its ends need.

A CPU then loads whole vectors there, where it would otherwise fetch every lane by itself.
"""

from __future__ import annotations

from collections.abc import Sequence

from clflow.compiler.nest import Nest
from clflow.ir import values
from clflow.ir.expr import Expr
from clflow.ir.index import Bordered, Clamp, Index
from clflow.ir.rewrite import rewrite


def split_interior(nest: Nest) -> Nest:
    tests: dict[Expr, None] = {}

    def inside(expr: Expr, args: Sequence[Expr]) -> Expr | None:
        if isinstance(expr, Clamp | Bordered) and isinstance(index := args[0], Index) and nest.steps_evenly(index):
            tests[values.all_within(index, expr.size)] = None
            return index
        return None

    interior = [rewrite(store.values, inside) for store in nest.stores]
    if not tests:
        return nest
    condition = values.every(*tests)
    return nest.storing(
        store.changed(store.guard, [values.select(condition, *pair) for pair in zip(own, store.values)])
        for store, own in zip(nest.stores, interior)
    )
