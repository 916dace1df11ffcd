"""Turns branches into guarded reads, so that a GPU has all of an item's reads in flight before it uses any.

Inside a branch, whatever uses a read waits for it, and the next branch cannot start until then.
"""

from __future__ import annotations

from collections.abc import Sequence

from clflow.ir import values
from clflow.ir.expr import Expr, make, walk
from clflow.ir.index import Index

# A way to reach an expression: the conditions on it, each with whether it must hold.
Path = frozenset[tuple[Expr, bool]]
_MOST_PATHS = 16


def _add(paths: list[Path], path: Path) -> None:
    for other in list(paths):
        if other <= path:
            return
        if path < other:
            paths.remove(other)
        elif len(path ^ other) == 2 and len({condition for condition, _ in path ^ other}) == 1:
            paths.remove(other)
            _add(paths, path & other)
            return
    paths.append(path)


def _guard(paths: list[Path]) -> Expr:
    ways = [
        values.every(
            *(
                condition if holds else values.apply("!{0}", "bool", condition)
                for condition, holds in sorted(path, key=lambda part: part[0].serial)
            )
        )
        for path in paths
    ]
    return (
        ways[0] if len(ways) == 1 else values.apply(" | ".join(f"{{{at}}}" for at in range(len(ways))), "bool", *ways)
    )


def without_branches(stores: Sequence[Expr]) -> list[Expr] | None:
    """Equal stores in which only reads are conditional.

    None if an address depends on a read, or a guard grows too long.
    """
    order = list(walk(stores))
    if any(expr.op in ("position", "sum") for expr in order):
        return None
    paths: dict[Expr, list[Path]] = {store: [frozenset()] for store in stores}
    for expr in reversed(order):
        if len(paths[expr]) > _MOST_PATHS:
            return None
        for at, arg in enumerate(expr.args):
            guarded = at > 0 and expr.op in ("select", "store", "write") and expr.args[0] is not values.TRUE
            step = {(expr.args[0], expr.op != "select" or at == 1)} if guarded else set()
            for path in paths[expr]:
                _add(paths.setdefault(arg, []), path | step)
    done: dict[Expr, Expr] = {}
    for expr in order:
        args = [done.get(arg, arg) for arg in expr.args]
        if expr.op in ("load", "texel"):
            done[expr] = values.select(_guard(paths[expr]), expr, values.literal(0, expr.type))
        elif expr.op == "select":
            done[expr] = values.apply("{0} ? {1} : {2}", expr.type, *args)
        elif not isinstance(expr, Index) and args != list(expr.args):
            done[expr] = make(expr.op, expr.type, *args, data=expr.data)
    return [done.get(store, store) for store in stores]


def into_branches(stores: Sequence[Expr]) -> list[Expr]:
    """Equal stores in which arithmetic on a padded value is done on each side of the condition.

    A CPU then works the padding's value out once, and the other side's stays in wide registers.
    """
    done: dict[Expr, Expr] = {}
    for expr in walk(stores):
        args = [done.get(arg, arg) for arg in expr.args]
        varying = {arg for arg in args if arg.variables}
        padded = next((arg for arg in varying if arg.op == "select" and not arg.args[2].variables), None)
        if expr.op == "apply" and padded and len(varying) == 1:
            condition, *sides = padded.args
            sides = [values.apply(expr.data, expr.type, *(side if a is padded else a for a in args)) for side in sides]
            done[expr] = values.select(condition, *sides)
        elif not isinstance(expr, Index) and expr.type != "idx" and args != list(expr.args):
            done[expr] = make(expr.op, expr.type, *args, data=expr.data)
    return [done.get(store, store) for store in stores]
