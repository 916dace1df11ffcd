"""Arithmetic and questions that suit numbers and symbols alike, and add no guard.

Python's own `min`, `max` and comparisons also work on symbols, but tie the plan to their answer.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from clflow.ir.symbols import Kind, Monomial, Symbol, Trace, bounds, example

P = ParamSpec("P")
R = TypeVar("R", bound=int | tuple[int, ...])

_LONG = 1 << 16
# The rules that work on columns and on plain numbers alike.
TAKES_COLUMNS: set[Callable[..., Any]] = set()


def is_known(*sizes: Any) -> bool:
    return Symbol not in map(type, sizes)


def trace_of(*sizes: Any) -> Trace:
    return next(size.trace for size in sizes if isinstance(size, Symbol))


def same(a: int, b: int) -> bool:
    """Whether they are equal for every input."""
    return a == b if is_known(a, b) else a is b


def never_above(a: int, b: int) -> bool:
    """Whether a <= b for every input."""
    return bounds(b - a)[0] >= 0


def roughly(size: int) -> int:
    """For choices that affect speed alone: a symbol counts as large, and symbols keep their order."""
    value: int = example(size)
    return size if is_known(size) else value + (_LONG if value >= 0 else -_LONG)


def constant_part(size: Any) -> int:
    return size.constant if isinstance(size, Symbol) else cast(int, size)


def as_one(size: Any) -> int:
    """The same size as a single atom, so that products with it stay short and keep its bounds."""
    if is_known(size) or len(size.terms) == 1:
        return cast(int, size)
    return trace_of(size).derived(Kind.ALIAS, (size,), size.value, *bounds(size))


def _extreme(kind: Kind, pick: Callable[..., int], sizes: tuple[int, ...]) -> int:
    def beats(a: int, b: int) -> bool:
        return never_above(a, b) if kind is Kind.LEAST else never_above(b, a)

    kept: list[int] = []
    for size in dict.fromkeys(sizes):
        if not any(beats(other, size) for other in kept):
            kept = [*(other for other in kept if not beats(size, other)), size]

    def of_two(a: int, b: int) -> int:
        low, high = map(pick, bounds(a), bounds(b))
        return trace_of(a, b).derived(kind, (a, b), pick(example(a), example(b)), low, high)

    # Only one plain number is left, so each pair has a symbol in it.
    return functools.reduce(of_two, kept)


def least(*sizes: int) -> int:
    return min(sizes) if is_known(*sizes) else _extreme(Kind.LEAST, min, sizes)


def most(*sizes: int) -> int:
    return max(sizes) if is_known(*sizes) else _extreme(Kind.MOST, max, sizes)


def ceiling(*sizes: Any) -> int:
    """At least the magnitude of each. For symbols it is one sum, which binds faster than comparing them would."""
    if is_known(*sizes):
        return cast(int, max(map(abs, sizes)))
    trace, factors = trace_of(*sizes), dict[Monomial, int]()
    for size in sizes:
        for monomial, factor in (*(size.terms if isinstance(size, Symbol) else ()), ((), constant_part(size))):
            factors[monomial] = max(abs(factor), factors.get(monomial, 0))
    magnitudes = {atom: most(trace.of(atom), -trace.of(atom)) for monomial in factors for atom in monomial}
    return sum(factor * math.prod(map(magnitudes.__getitem__, monomial)) for monomial, factor in factors.items())


def either(flag: int, yes: int, no: int) -> int:
    """`yes` where the flag is above 0, and else `no`."""
    low, high = bounds(flag)
    if low > 0 or high <= 0 or same(yes, no):
        return yes if low > 0 else no
    ends, value = bounds(yes) + bounds(no), example(yes if example(flag) > 0 else no)
    return trace_of(flag).derived(Kind.EITHER, (flag, yes, no), value, min(ends), max(ends))


def _traced(plain: Callable[..., Any], low: int, high: int) -> Any:
    """`plain` as a function that takes symbols too, and then gives symbols."""

    def rule(*arguments: Any) -> Any:
        if is_known(*arguments):
            return plain(*arguments)
        trace, value = trace_of(*arguments), plain(*map(example, arguments))
        call = trace.atom(Kind.CALL, (plain, *arguments), value, low, high)
        if not isinstance(value, tuple):
            return trace.of(call)
        return tuple(trace.derived(Kind.PART, (call, at), part, low, high) for at, part in enumerate(value))

    return rule


def size_rule(low: int, high: int) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Marks a function that is plain Python, floats and branches included, and gives numbers from `low` to `high`.

    Called with a symbol, it gives symbols, and is called again for each item that a plan is bound to. Its arguments are
    positional and hashable.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        return cast("Callable[P, R]", functools.wraps(function)(_traced(function, low, high)))

    return decorate


class ColumnRule:
    """A function of numpy columns. Calling this applies it to one item's numbers."""

    def __init__(self, function: Callable[..., Any], count: int | None) -> None:
        self._function, self._count = function, count

    def on_columns(self, rows: int, *arguments: Any) -> Any:
        columns = [np.full(rows, each) if type(each) is int else each for each in arguments[: self._count]]
        return self._function(*columns, *arguments[len(columns) :])

    def __call__(self, *arguments: Any) -> Any:
        with np.errstate(all="ignore"):
            found = self.on_columns(1, *arguments)
        if isinstance(found, tuple):
            return tuple([int(np.ravel(each)[0]) for each in found])
        return int(np.ravel(found)[0])


def column_rule(
    low: int, high: int, *, columns: int | None = None, takes_ints: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """As `size_rule`, for a function that is called once a batch. It gives an int64 column, or a tuple of those.

    Each `int` among its first `columns` arguments, by default all, arrives as an int64 column with a row for each item.
    The rest arrive as they are. With `takes_ints`, the function must also work on plain numbers, and give those. Then
    only symbols become columns, and a lone item is bound without numpy, which is many times quicker.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if takes_ints:
            TAKES_COLUMNS.add(function)
        plain = function if takes_ints else ColumnRule(function, columns)
        return functools.wraps(function)(_traced(plain, low, high))

    return decorate
