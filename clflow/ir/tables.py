"""Tables, and indices that come out of memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import cast

import numpy as np

from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.access import Read, load
from clflow.ir.expr import Expr, make
from clflow.ir.index import Index
from clflow.ir.memory import Memory
from clflow.ir.ops import Op
from clflow.ir.sizes import is_known
from clflow.ir.symbols import bounds as static_bounds
from clflow.ir.tensor import Array
from clflow.ir.types import Type


class Table:
    """32-bit numbers that a kernel looks up."""

    def bits(self, at: Index) -> Expr:
        raise NotImplementedError

    def reach(self, at: Index) -> tuple[int, int]:
        """Bounds from just the entries that `at` can pick, which let a crop shrink the work before it."""
        raise NotImplementedError

    def growth(self, at: Index, apart: int) -> int | None:
        """The most that the entries in reach grow over `apart` places; None if they may shrink."""
        raise NotImplementedError

    def index(self, at: Index, bounds: tuple[int, int] | None = None) -> Index:
        """The entry as an index. `bounds` may be wider than those of the entries in reach."""
        return ix.of(make(TableEntry, Op.LOOKUP, Type.INDEX, (self.bits(at),), *(bounds or self.reach(at)), self))


class Constants(Table):
    """A table that the host works out once per plan."""

    def __init__(self, entries: Array) -> None:
        self.entries = np.ascontiguousarray(entries).reshape(-1).view(np.int32)
        self._memory = Memory(4, table=self.entries.view(np.uint32))

    def bits(self, at: Index) -> Expr:
        return load(self._memory, at)

    def _in_reach(self, at: Index) -> Array:
        return self.entries[max(static_bounds(at.low)[0], 0) : max(static_bounds(at.high)[1] + 1, 0)]

    def reach(self, at: Index) -> tuple[int, int]:
        entries = self._in_reach(at)
        return (int(entries.min()), int(entries.max())) if entries.size else (0, 0)

    def growth(self, at: Index, apart: int) -> int | None:
        entries = self._in_reach(at)
        if not is_known(apart) or len(entries) <= apart or (np.diff(entries) < 0).any():
            return None
        return int((entries[apart:] - entries[:-apart]).max())


@dataclass(eq=False, repr=False, slots=True)
class Position(Expr):
    """An index that is any 32-bit value. Nothing is known of it but that it lies from `least` to `most`."""

    least: int
    most: int

    def bounds(self) -> tuple[int, int]:
        return self.least, self.most


@dataclass(eq=False, repr=False, slots=True)
class TableEntry(Position):
    """A position that is an entry of `table`, just as it stands there, so passes may reason from the table."""

    table: Table

    @property
    def at(self) -> Index:
        return cast(Read, self.args[0]).offset


def position(value: Expr, low: int, high: int) -> Index:
    """An index from a 32-bit value, which the stage promises to lie from `low` to `high`."""
    return ix.of(make(Position, Op.POSITION, Type.INDEX, (values.reinterpret(value, Type.I32),), low, high))
