"""Reads and writes of memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from clflow.ir import values
from clflow.ir.expr import Expr, make
from clflow.ir.index import Index
from clflow.ir.memory import Memory
from clflow.ir.ops import Op
from clflow.ir.sizes import roughly
from clflow.ir.types import Type


@dataclass(eq=False, repr=False, slots=True)
class Access(Expr):
    """At `offset` in a buffer, or at that column of `row` in an image. Those are its first operands."""

    memory: Memory

    @property
    def offset(self) -> Index:
        return cast(Index, self.args[0])

    @property
    def row(self) -> Index | None:
        return cast(Index, self.args[1]) if self.memory.image else None

    def step(self, loop: Expr) -> int:
        """Roughly, the bytes between the accesses of two iterations of `loop`; an image's rows count as 0."""
        return abs(roughly(self.offset.stride(loop))) * self.memory.itemsize * (4 if self.memory.image else 1)


@dataclass(eq=False, repr=False, slots=True)
class Read(Access):
    """A LOAD from a buffer, or a TEXEL of an image."""


@dataclass(eq=False, repr=False, slots=True)
class Write(Access):
    """A STORE of one value in a buffer, or a WRITE of four in an image, which happens only if `guard` holds."""

    @property
    def place(self) -> tuple[Expr, ...]:
        return self.args[: 1 + self.memory.image]

    @property
    def guard(self) -> Expr:
        return self.args[1 + self.memory.image]

    @property
    def values(self) -> tuple[Expr, ...]:
        return self.args[2 + self.memory.image :]

    def changed(self, guard: Expr, values: Sequence[Expr]) -> Write:
        return self.with_args((*self.place, guard, *values))


@dataclass(eq=False, repr=False, slots=True)
class PixelLane(Expr):
    """One of a pixel's four floats."""

    number: int


def load(memory: Memory, offset: Index) -> Read:
    return make(Read, Op.LOAD, memory.type, (offset,), memory)


def texel(image: Memory, x: Index, y: Index, lane: Index) -> Expr:
    pixel = make(Read, Op.TEXEL, Type.PIXEL, (x, y), image)
    return values.choose(lane, [make(PixelLane, Op.LANE, Type.F32, (pixel,), number) for number in range(4)])


def store(memory: Memory, offset: Index, value: Expr, guard: Expr = values.TRUE) -> Write:
    return make(Write, Op.STORE, Type.VOID, (offset, guard, value), memory)


def write(image: Memory, x: Index, y: Index, lanes: Sequence[Expr], guard: Expr = values.TRUE) -> Write:
    return make(Write, Op.WRITE, Type.VOID, (x, y, guard, *lanes), image)
