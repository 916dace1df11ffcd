"""Bounds how far apart the lanes of a vector read, so that one fetch can serve several of them."""

from __future__ import annotations

from clflow.ir.expr import Expr
from clflow.ir.index import Division, Index
from clflow.ir.ops import Op
from clflow.ir.sizes import never_above, same
from clflow.ir.tables import TableEntry
from clflow.ir.tensor import ceil_div


def growth(index: Index, loop: Expr, iterations: int) -> int | None:
    """The most that `index` grows over that many iterations of a loop; None if it may shrink, or that is unknown."""
    total = 0
    for atom, factor in index.terms:
        if loop in atom.variables:
            own = _of_atom(atom, loop, iterations) if never_above(1, factor) else None
            if own is None:
                return None
            total += factor * own
    return total


def drift(index: Index, loop: Expr) -> int:
    """About how far `index` moves, up or down, in one iteration of a loop; 0 if that is unknown."""
    for sign in (1, -1):
        if (moved := growth(index * sign, loop, 1)) is not None:
            return moved * sign
    return 0


def _of_atom(atom: Expr, loop: Expr, iterations: int) -> int | None:
    if atom is loop:
        return iterations
    if isinstance(atom, Division) and atom.op is Op.QUOTIENT:
        inner = growth(atom.index, loop, iterations)
        return None if inner is None else ceil_div(inner, atom.divisor)
    if isinstance(atom, TableEntry) and (step := growth(atom.at, loop, 1)) is not None and same(step, 1):
        return atom.table.growth(atom.at, iterations)
    return None
