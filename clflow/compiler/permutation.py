"""Recognises nests that only permute one buffer, perhaps changing each element on its own, or only within bounds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from clflow.compiler.nest import Nest
from clflow.ir import values
from clflow.ir.access import Read
from clflow.ir.expr import Expr, walk
from clflow.ir.index import UNIT
from clflow.ir.memory import Memory
from clflow.ir.ops import ARITHMETIC, Op
from clflow.ir.signature import reach
from clflow.ir.sizes import roughly
from clflow.ir.tensor import Shape
from clflow.ir.values import Constant, Within


class CopyAxis(NamedTuple):
    """Strides are in elements."""

    size: int
    source: int
    target: int


def by_stride(strides: Sequence[int]) -> list[int]:
    """Axes from the fastest to the slowest, and then those that repeat one element."""
    return sorted(range(len(strides)), key=lambda axis: abs(strides[axis]) or math.inf)


@dataclass(frozen=True)
class Permutation:
    # Fastest in the target first.
    axes: tuple[CopyAxis, ...]
    source: Memory
    target: Memory
    source_offset: int
    target_offset: int
    source_size: int
    target_size: int
    # The stored value in terms of the loaded one, or None if they are the same.
    change: tuple[Read, Expr] | None
    magnitude: int

    def source_order(self) -> list[int]:
        return by_stride([axis.source for axis in self.axes])

    def common_factor(self, but_source: int, but_target: int) -> int:
        """What divides both offsets and every stride, but the source's of one axis and the target's of one."""
        strides = [axis.source for at, axis in enumerate(self.axes) if at != but_source]
        strides += [axis.target for at, axis in enumerate(self.axes) if at != but_target]
        sizes = self.axes[but_source].size, self.axes[but_target].size
        return math.gcd(self.source_offset, self.target_offset, *sizes, *strides)

    def forwards(self) -> Permutation:
        """The same copy, which goes up the source's fastest axis, unless that is the target's fastest too."""
        at = self.source_order()[0]
        size, source, target = self.axes[at]
        if at == 0 or source > 0:
            return self
        axes = (*self.axes[:at], CopyAxis(size, -source, -target), *self.axes[at + 1 :])
        starts = self.source_offset + (size - 1) * source, self.target_offset + (size - 1) * target
        return replace(self, axes=axes, source_offset=starts[0], target_offset=starts[1])

    def widened(self, most_bytes: int) -> Permutation:
        """The same copy in larger elements, where both sides share their fastest axis."""
        first = self.axes[0]
        if self.change or (first.source, first.target) != (1, 1):
            return self
        factor = math.gcd(self.common_factor(0, 0), max(most_bytes // self.source_size, 1))
        axes = [
            CopyAxis(first.size // factor, 1, 1),
            *(CopyAxis(n, s // factor, t // factor) for n, s, t in self.axes[1:]),
        ]
        return replace(
            self,
            axes=tuple(axis for axis in axes if axis.size > 1) or (CopyAxis(1, 1, 1),),
            source_offset=self.source_offset // factor,
            target_offset=self.target_offset // factor,
            source_size=self.source_size * factor,
            target_size=self.target_size * factor,
        )


def as_permutation(nest: Nest) -> Permutation | None:
    target = nest.target
    if len(nest.stores) != 1 or target.op is not Op.STORE or target.guard is not values.TRUE:
        return None
    (value,) = target.values
    parts = walk([value], lambda expr: expr.args if expr.op in ARITHMETIC else ())
    source, *others = [expr for expr in parts if not (expr.op in ARITHMETIC or isinstance(expr, Constant))] or [value]
    if others or not (isinstance(source, Read) and source.memory.holds_tensor):
        return None
    loops = [loop for loop in nest.loops if roughly(loop.extent) > 1]
    if not loops or not source.variables or not {*source.offset.args, *target.offset.args} <= {*nest.loops, UNIT}:
        return None
    return Permutation(
        tuple(CopyAxis(loop.extent, source.offset.stride(loop), target.offset.stride(loop)) for loop in loops),
        source.memory,
        target.memory,
        source.offset.constant + source.offset.stride(UNIT),
        target.offset.constant + target.offset.stride(UNIT),
        source.memory.itemsize,
        target.memory.itemsize,
        None if value is source else (source, value),
        nest.magnitude(),
    )


class MaskBound(NamedTuple):
    """It holds where `start`, plus each axis's position times its step, is from 0 up to `size`."""

    steps: Shape
    start: int
    size: int

    def over(self, sides: Sequence[int]) -> range:
        """From its lowest sum to its highest, as each axis goes through as many positions as its side."""
        below, span = reach(tuple(sides), self.steps)
        return range(self.start - below, self.start - below + span)


class Masked(NamedTuple):
    """Where a bound fails, `rest` is stored instead, and the `copy` may point outside its source."""

    copy: Permutation
    bounds: tuple[MaskBound, ...]
    rest: Expr


def as_masked(nest: Nest) -> Masked | None:
    target = nest.target
    value = target.values[0]
    if len(nest.stores) != 1 or target.op is not Op.STORE or value.op is not Op.SELECT:
        return None
    condition, rest = values.TRUE, value.args[2]
    while value.op is Op.SELECT and value.args[2] is rest:
        condition, value = values.every(condition, value.args[0]), value.args[1]
    copy = as_permutation(nest.storing([target.changed(target.guard, [value])]))
    loops, bounds = [loop for loop in nest.loops if loop.extent > 1], []
    for test in condition.args if condition.op is Op.EVERY else [condition]:
        if not (isinstance(test, Within) and set(test.index.args) <= set(nest.loops)):
            return None
        bounds.append(MaskBound(tuple(map(test.index.stride, loops)), test.index.constant, test.size))
    return Masked(replace(copy, magnitude=nest.magnitude()), tuple(bounds), rest) if copy else None
