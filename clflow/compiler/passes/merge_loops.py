"""Makes one loop of those that run through every memory as one."""

from __future__ import annotations

from clflow.compiler.nest import Nest
from clflow.ir import index as ix
from clflow.ir.index import Index, Variable
from clflow.ir.sizes import roughly, same


def merge_loops(nest: Nest) -> Nest:
    at = 0
    while at < len(nest.loops) - 1:
        inner = nest.loops[at]
        # A loop of one iteration does not keep its neighbours apart.
        following = [loop for loop in nest.loops[at + 1 :] if roughly(loop.extent) > 1]
        outer = next((loop for loop in (nest.loops[at + 1], *following[:1]) if _runs_on(nest, inner, loop)), None)
        if outer is None:
            at += 1
        else:
            merged = ix.variable(inner.extent * outer.extent)
            nest = nest.join(inner, outer, merged, ix.of(merged), ix.fixed(0))
    return nest


def _runs_on(nest: Nest, inner: Variable, outer: Variable) -> bool:
    indices = (expr for expr in nest.expressions if isinstance(expr, Index))
    return all(same(index.stride(outer), index.stride(inner) * inner.extent) for index in indices)
