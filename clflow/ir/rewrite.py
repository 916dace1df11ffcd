"""Changes parts of expressions, simplifying again on the way."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import TypeVar, cast

from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr, walk
from clflow.ir.index import Bordered, Clamp, Division, Index
from clflow.ir.ops import Op
from clflow.ir.values import Within
from clflow.util.gil import yield_gil

E = TypeVar("E", bound=Expr)
# From an expression and its operands as they have become, what takes its place, or None for the same op on those.
RewriteRule = Callable[[Expr, Sequence[Expr]], Expr | None]


def rewrite(
    roots: Sequence[E], rule: RewriteRule, children: Callable[[Expr], Iterable[Expr]] = attrgetter("args")
) -> list[E]:
    """Offer `rule` each expression that `children` leads to, operands first. A root must keep its kind."""
    yield_gil()
    done: dict[Expr, Expr] = {}
    for expr in walk(roots, children):
        args = tuple([done.get(arg, arg) for arg in expr.args])
        done[expr] = rule(expr, args) or (expr if args == expr.args else _rebuild(expr, args))
    return [cast(E, done[root]) for root in roots]


def substitute(roots: Sequence[E], changes: Mapping[Expr, Index]) -> list[E]:
    """Put indices in the place of some loop variables."""
    changed = frozenset(changes)

    def affected(expr: Expr) -> list[Expr]:
        return [arg for arg in expr.args if not changed.isdisjoint(arg.variables)]

    return rewrite(roots, lambda expr, args: changes.get(expr), affected)


def replace(roots: Sequence[E], changes: Mapping[Expr, Expr]) -> list[E]:
    """Put equal values in the place of some expressions."""
    return rewrite(roots, lambda expr, args: changes.get(expr), lambda expr: () if expr in changes else expr.args)


def _rebuild(expr: Expr, args: Sequence[Expr]) -> Expr:
    """An atom of an index may come back as a whole index, which the index around it then takes in."""
    first = cast(Index, args[0])
    match expr:
        case Index():
            terms: list[tuple[Expr, int]] = []
            constant = expr.constant
            for arg, factor in zip(args, expr.factors):
                if isinstance(arg, Index):
                    terms += [(atom, own * factor) for atom, own in arg.terms]
                    constant += arg.constant * factor
                else:
                    terms.append((arg, factor))
            return ix.linear(terms, constant)
        case Division():
            return ix.divide(first, expr.divisor, expr.baked)[expr.op is Op.REMAINDER]
        case Clamp():
            return ix.clamp(first, expr.size)
        case Bordered():
            return ix.bordered(first, expr.size, cast(Index, args[1]))
        case Within(op=Op.ALL_WITHIN):
            return values.all_within(first, expr.size)
        case Within():
            return values.within(first, expr.size, expr.always)
        case Expr(op=Op.MAGNITUDE):
            return ix.magnitude(first)
        case Expr(op=Op.EVERY):
            return values.every(*args)
        case Expr(op=Op.SELECT):
            return values.select(*args)
        case Expr(op=Op.CHOOSE):
            return values.choose(first, args[1:])
    return expr.with_args(args)
