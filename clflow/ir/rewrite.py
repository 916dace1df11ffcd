"""Replaces loop variables in expressions, simplifying again on the way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import cast

from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr, make, walk
from clflow.ir.index import Index


def substitute(roots: Sequence[Expr], changes: Mapping[Expr, Index]) -> list[Expr]:
    changed = frozenset(changes)
    done: dict[Expr, Expr] = dict(changes)

    def affected(expr: Expr) -> list[Expr]:
        return [arg for arg in expr.args if not changed.isdisjoint(arg.variables)]

    for expr in walk(roots, affected):
        if expr not in done:
            done[expr] = _rebuild(expr, [done.get(arg, arg) for arg in expr.args])
    return [done[root] for root in roots]


def replace(roots: Sequence[Expr], changes: Mapping[Expr, Expr]) -> list[Expr]:
    """Put equal values in the place of some expressions."""
    done = dict(changes)
    for expr in walk(roots, lambda expr: () if expr in changes else expr.args):
        args = [done.get(arg, arg) for arg in expr.args]
        if expr not in done and args != list(expr.args):
            done[expr] = _rebuild(expr, args)
    return [done.get(root, root) for root in roots]


def _rebuild(expr: Expr, args: list[Expr]) -> Expr:
    if isinstance(expr, Index):
        terms: list[tuple[Expr, int]] = []
        constant = expr.constant
        for arg, factor in zip(args, expr.data[1]):
            if isinstance(arg, Index):
                terms += [(atom, own * factor) for atom, own in arg.terms]
                constant += arg.constant * factor
            else:
                terms.append((arg, factor))
        return ix.linear(terms, constant)
    if not args:
        return expr
    first = cast(Index, args[0])
    match expr.op:
        case "quotient":
            return ix.divide(first, *expr.data)[0]
        case "remainder":
            return ix.divide(first, *expr.data)[1]
        case "clamp":
            return ix.clamp(first, *expr.data)
        case "magnitude":
            return ix.magnitude(first)
        case "position":
            return values.position(first, *expr.data)
        case "within":
            return values.within(first, *expr.data)
        case "every":
            return values.every(*args)
        case "select":
            return values.select(*args)
        case "choose":
            return values.choose(first, args[1:])
    return make(expr.op, expr.type, *args, data=expr.data)
