"""Gives one guard to neighbours that one iteration stores, as when a loop of an odd length makes pairs.

A CPU then stores them together. Their tests can differ in only one lane of a vector, and such a vector is never made.
"""

from __future__ import annotations

from clflow.compiler.nest import Nest, grouped
from clflow.ir import values
from clflow.ir.expr import Expr, walk
from clflow.ir.rewrite import replace
from clflow.ir.values import Within


def join_guards(nest: Nest) -> Nest:
    guards, lane = [store.guard for store in nest.stores], nest.loops[0]
    tests = (expr for expr in walk(guards) if isinstance(expr, Within) and nest.steps_evenly(expr.index))
    changes: dict[Expr, Expr] = {}
    for family in grouped(tests, lambda test: (test.index.terms, test.size)).values():
        places = [test.index.constant for test in family]
        if 0 < max(places) - min(places) < abs(family[0].index.stride(lane)):
            changes |= dict.fromkeys(family, values.every(*family))
    if not changes:
        return nest
    return nest.storing(
        store.changed(guard, store.values) for store, guard in zip(nest.stores, replace(guards, changes))
    )
