"""A kernel as a nest of loops around some stores, and the changes to it that every skeleton wants."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, cast

from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr, Memory, make, walk
from clflow.ir.index import Index, extent
from clflow.ir.rewrite import substitute

_MAX_LOOPS = 12
# An axis this short is unrolled rather than looped over, up to this many copies in all.
_SHORT = 4
_MAX_COPIES = 16


class Access(NamedTuple):
    """A read or a write: at an offset in a buffer, or at column `offset` and `row` of an image."""

    memory: Memory
    offset: Index
    row: Index | None

    def step(self, loop: Expr) -> int:
        """The bytes between the accesses of two turns of `loop`; an image's rows count as 0."""
        return abs(self.offset.stride(loop)) * self.memory.itemsize * (4 if self.memory.image else 1)


def access(expr: Expr) -> Access:
    indices = cast("tuple[Index, ...]", expr.args[expr.op in ("store", "write") :])
    return Access(expr.data, indices[0], indices[1] if expr.data.image else None)


@dataclass(frozen=True)
class Nest:
    # Fastest in the output first.
    loops: tuple[Expr, ...]
    stores: tuple[Expr, ...]
    # Whether the source may depend on sizes, through merged, unrolled and vectorised loops.
    specialised: bool

    @cached_property
    def expressions(self) -> list[Expr]:
        return list(walk(self.stores))

    @cached_property
    def reads(self) -> list[Access]:
        """The reads of tensors, leaving out constant tables."""
        return [access(e) for e in self.expressions if e.op in ("load", "texel") and e.data.table is None]

    @property
    def target(self) -> Access:
        return access(self.stores[0])

    @property
    def turns(self) -> int:
        return math.prod(map(extent, self.loops))

    @property
    def uses_images(self) -> bool:
        return any(at.memory.image for at in (self.target, *self.reads))

    @property
    def gathers(self) -> bool:
        return any(expr.op == "position" for expr in self.expressions)

    def magnitude(self) -> int:
        """A bound on every number that index arithmetic can produce."""
        bounds = [
            abs(expr.constant) + sum(abs(factor) * max(atom.high, -atom.low, 1) for atom, factor in expr.terms)
            for expr in self.expressions
            if isinstance(expr, Index)
        ]
        sizes = [expr.data[0] for expr in self.expressions if expr.op in ("within", "clamp", "quotient", "remainder")]
        return max([self.turns, *bounds, *sizes])

    def fastest(self, index: Index) -> list[Expr]:
        """The loops that move `index`, by the size of their stride."""
        return sorted((loop for loop in self.loops if index.stride(loop)), key=lambda loop: abs(index.stride(loop)))

    def swap(self, old: Expr, new: Sequence[Expr], copies: Sequence[Index]) -> Nest:
        """Put the loops `new` in place of `old`, with one copy of the stores for each value of it."""
        at = self.loops.index(old)
        stores = [store for value in copies for store in substitute(self.stores, {old: value})]
        return Nest(
            (*self.loops[:at], *new, *self.loops[at + 1 :]),
            tuple(dict.fromkeys(store for store in stores if store.args[0] is not values.FALSE)),
            self.specialised,
        )

    def join(self, inner: Expr, outer: Expr, both: Expr, inner_value: Index, outer_value: Index) -> Nest:
        """Put the loop `both` in place of two. They change at once, or the bounds would be too narrow between."""
        stores = substitute(self.stores, {inner: inner_value, outer: outer_value})
        loops = (both if loop is inner else loop for loop in self.loops if loop is not outer)
        return Nest(tuple(loops), tuple(stores), self.specialised)


def simplify(nest: Nest) -> Nest:
    """Remove divisions by splitting loops, then merge the loops that run through memory as one."""
    while len(nest.loops) < _MAX_LOOPS and (cut := _find_cut(nest)):
        nest = _split(nest, *cut)
    return merge_loops(nest)


def merge_loops(nest: Nest) -> Nest:
    at = 0
    while at < len(nest.loops) - 1:
        inner = nest.loops[at]
        # A loop of one turn does not keep its neighbours apart.
        following = [loop for loop in nest.loops[at + 1 :] if extent(loop) > 1]
        outer = next((loop for loop in (nest.loops[at + 1], *following[:1]) if _runs_on(nest, inner, loop)), None)
        if outer is None:
            at += 1
        else:
            merged = ix.variable(extent(inner) * extent(outer))
            nest = nest.join(inner, outer, merged, ix.of(merged), ix.fixed(0))
    return nest


def _runs_on(nest: Nest, inner: Expr, outer: Expr) -> bool:
    indices = (expr for expr in nest.expressions if isinstance(expr, Index))
    return all(index.stride(outer) == index.stride(inner) * extent(inner) for index in indices)


def _find_cut(nest: Nest) -> tuple[Expr, int] | None:
    for expr in nest.expressions:
        if expr.op in ("quotient", "remainder"):
            divisor, baked = expr.data
            for loop, stride in cast(Index, expr.args[0]).terms:
                size = divisor // math.gcd(stride, divisor)
                if (
                    loop in nest.loops
                    and 1 < size < extent(loop)
                    and (extent(loop) % size == 0 or (baked and size <= _SHORT))
                ):
                    return loop, size
    return None


def _split(nest: Nest, loop: Expr, size: int) -> Nest:
    inner, outer = ix.variable(size), ix.variable(-(-extent(loop) // size))
    whole = ix.of(outer) * size + ix.of(inner)
    nest = nest.swap(loop, [inner, outer], [whole])
    inside = values.within(whole, extent(loop))
    stores = (make(s.op, s.type, values.every(s.args[0], inside), *s.args[1:], data=s.data) for s in nest.stores)
    return replace(nest, stores=tuple(stores))


def unroll_short(nest: Nest) -> Nest:
    """Unroll channels and other short axes, so that their reads and writes can be joined and work shared."""
    wanted: list[Expr] = []
    for expr in nest.expressions:
        if expr.op == "choose" or (expr.op in ("quotient", "remainder") and expr.data[1]):
            wanted += [loop for loop in nest.fastest(cast(Index, expr.args[0])) if extent(loop) <= _SHORT]
    # Pixels are better shared among items than stored by one of them in several halves of a sector.
    wanted += [loop for loop in _short_run(list(nest.loops)) if not _stores_far(nest, loop)]
    for read in nest.reads:
        for index in (read.offset, read.row or read.offset):
            wanted += _short_run([loop for loop in nest.fastest(index) if abs(index.stride(loop)) <= 2 * _SHORT])
    copies = 1
    for loop in dict.fromkeys(wanted):
        if copies * extent(loop) <= _MAX_COPIES and len(nest.loops) > 1:
            copies *= extent(loop)
            nest = nest.swap(loop, [], [ix.fixed(value) for value in range(extent(loop))])
    return nest


def _stores_far(nest: Nest, loop: Expr) -> bool:
    return nest.uses_images and not nest.target.row and nest.target.step(loop) * extent(loop) > 32


def _short_run(loops: list[Expr]) -> list[Expr]:
    return loops[: next((at for at, loop in enumerate(loops) if extent(loop) > _SHORT), len(loops))]


def spread(nest: Nest, loop: Expr, count: int, length: int) -> tuple[Nest, Expr]:
    """Cut a loop into `count` parts of `length`, which one new loop runs through at once. Also gives that loop."""
    part = ix.variable(length)
    # The last part steps back and overlaps the one before, so none needs a bounds check.
    starts = [min(at * length, extent(loop) - length) for at in range(count)]
    return nest.swap(loop, [part], [ix.of(part) + start for start in starts]), part


def crossing_loop(nest: Nest) -> Expr | None:
    """The loop that runs along the source's memory, where the output's fastest loop jumps through it."""
    first = nest.loops[0]
    for read in nest.reads:
        along = [loop for loop in nest.fastest(read.offset) if extent(loop) > 1]
        jumps = read.step(first) > 32 or (read.row is not None and read.row.stride(first) != 0)
        if jumps and along and along[0] is not first and read.step(along[0]) <= 64:
            return along[0]
    return None
