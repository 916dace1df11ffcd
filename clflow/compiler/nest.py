"""A kernel as a nest of loops around some stores."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.access import Read, Write
from clflow.ir.expr import Expr, walk
from clflow.ir.index import Bordered, Clamp, Division, Index, Variable
from clflow.ir.memory import Memory
from clflow.ir.rewrite import substitute
from clflow.ir.sizes import ceiling, is_known, least, roughly, same
from clflow.ir.symbols import bounds as static_bounds
from clflow.ir.tables import Position
from clflow.ir.tensor import ceil_div
from clflow.ir.values import Fold, Within

K = TypeVar("K", bound=Hashable)
E = TypeVar("E", bound=Expr)
# An axis this short is unrolled rather than looped over.
SHORT = 4
# A loop, and how many of its values one digit of a work-item's number picks among.
Digit = tuple[Variable, int]


@dataclass(frozen=True)
class Nest:
    # Fastest in the output first.
    loops: tuple[Variable, ...]
    stores: tuple[Write, ...]
    # Whether the source may depend on sizes, through merged, unrolled and vectorised loops.
    specialised: bool
    # Whether only its reads are conditional, so that every address may be worked out ahead.
    straight: bool = False

    @cached_property
    def expressions(self) -> list[Expr]:
        return list(walk(self.stores))

    @cached_property
    def reads(self) -> list[Read]:
        """The reads of tensors, leaving out tables."""
        return [expr for expr in self.expressions if isinstance(expr, Read) and expr.memory.holds_tensor]

    @property
    def target(self) -> Write:
        return self.stores[0]

    @property
    def iterations(self) -> int:
        return math.prod(loop.extent for loop in self.loops)

    @property
    def uses_images(self) -> bool:
        return any(at.memory.image for at in (self.target, *self.reads))

    @cached_property
    def gathers(self) -> bool:
        return any(isinstance(expr, Position) for expr in self.expressions)

    @cached_property
    def folds(self) -> bool:
        return any(isinstance(expr, Fold) for expr in self.expressions)

    @property
    def suits_vectors(self) -> bool:
        """Whether neighbours along the first loop can be made in step. They cannot if their sums differ in length."""
        ragged = any(isinstance(expr, Fold) and self.loops[0] in expr.index.variables for expr in self.expressions)
        return self.specialised and not (self.uses_images or ragged)

    def magnitude(self) -> int:
        return magnitude(self.expressions, self.iterations)

    def fastest(self, index: Index) -> list[Variable]:
        """The loops that move `index`, by the size of their stride."""
        strides = {loop: abs(roughly(index.stride(loop))) for loop in self.loops}
        return sorted((loop for loop in strides if strides[loop]), key=strides.__getitem__)

    def steps_evenly(self, index: Index) -> bool:
        """Whether the first loop moves it by a few places at a time, and nothing but the loops moves it."""
        step = index.stride(self.loops[0])
        return 0 < abs(roughly(step)) <= SHORT and {*index.args} <= {*self.loops, ix.UNIT}

    def storing(self, stores: Iterable[Write]) -> Nest:
        return replace(self, stores=tuple(stores))

    def swap(self, old: Variable, new: Sequence[Variable], copies: Sequence[Index]) -> Nest:
        """Put the loops `new` in place of `old`, with one copy of the stores for each value of it."""
        at = self.loops.index(old)
        stores = [store for value in copies for store in substitute(self.stores, {old: value})]
        return replace(
            self,
            loops=(*self.loops[:at], *new, *self.loops[at + 1 :]),
            stores=tuple(dict.fromkeys(store for store in stores if store.guard is not values.FALSE)),
        )

    def join(self, inner: Variable, outer: Variable, both: Variable, inner_value: Index, outer_value: Index) -> Nest:
        """Put the loop `both` in place of two. They change at once, or the bounds would be too narrow between."""
        stores = substitute(self.stores, {inner: inner_value, outer: outer_value})
        loops = (both if loop is inner else loop for loop in self.loops if loop is not outer)
        return replace(self, loops=tuple(loops), stores=tuple(stores))


def grouped(exprs: Iterable[E], key: Callable[[E], K]) -> dict[K, list[E]]:
    groups: dict[K, list[E]] = {}
    for expr in exprs:
        groups.setdefault(key(expr), []).append(expr)
    return groups


def magnitude(expressions: Iterable[Expr], iterations: int) -> int:
    """A bound on every number that index arithmetic can produce, if any of them may need more than 30 bits."""
    bounds = [iterations]
    for expr in expressions:
        if isinstance(expr, Index):
            terms = (ceiling(factor) * ceiling(atom.high, atom.low, 1) for atom, factor in expr.terms)
            bounds.append(abs(expr.constant) + sum(terms))
        elif isinstance(expr, Within | Clamp | Bordered):
            bounds.append(expr.size)
        elif isinstance(expr, Division):
            bounds.append(expr.divisor)
    # A symbol that is sure to be small would only add to the cost of binding.
    return ceiling(iterations, *(bound for bound in bounds if is_known(bound) or static_bounds(bound)[1] >= 1 << 30))


def spread(nest: Nest, loop: Variable, count: int, length: int) -> tuple[Nest, Variable]:
    """Cut a loop into `count` parts of `length`, which one new loop runs through at once. Also gives that loop."""
    part = ix.variable(length)
    # The last part steps back and overlaps the one before, so none needs a bounds check.
    starts = [least(at * length, loop.extent - length) for at in range(count)]
    return nest.swap(loop, [part], [ix.of(part) + start for start in starts]), part


def crossing_loop(nest: Nest) -> Variable | None:
    """The loop that runs along the source's memory, where the output's fastest loop jumps through it."""
    first = nest.loops[0]
    for read in nest.reads:
        along = [loop for loop in nest.fastest(read.offset) if roughly(loop.extent) > 1]
        jumps = read.step(first) > 32 or (read.row is not None and not same(read.row.stride(first), 0))
        if jumps and along and along[0] is not first and read.step(along[0]) <= 64:
            return along[0]
    return None


def remaining_digits(loops: Sequence[Variable], inner: Sequence[Digit]) -> list[Digit]:
    """The `inner` digits, cut down to what their loops hold, then one digit for the rest of each loop."""
    left = {loop: loop.extent for loop in loops}
    digits = []
    for loop, size in inner:
        # Just over a multiple of `size`, a loop would leave almost half of the items idle.
        size = (
            ceil_div(left[loop], ceil_div(left[loop], size))
            if is_known(left[loop], size) and left[loop] < 4 * size
            else size
        )
        digits.append((loop, size))
        left[loop] = ceil_div(left[loop], size)
    return [*digits, *left.items()]


def alignment(memory: Memory, index: Index) -> int:
    """A number of elements that divides every value of `index` less its constant, counted from 16 bytes."""
    return math.gcd(16 // memory.itemsize, *(factor for _, factor in index.terms)) if memory.aligned else 1
