"""Asks for memory before a CPU's vectors need it, where a core could not foresee that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from clflow.compiler.codegen.body import Body
from clflow.compiler.growth import drift
from clflow.compiler.target import CACHE_LINE
from clflow.ir import index as ix
from clflow.ir.access import Access
from clflow.ir.expr import Expr, walk
from clflow.ir.ops import Op
from clflow.ir.sizes import least, most, roughly

_ROWS_AROUND = 8


def scatters(body: Body, index: ix.Index) -> bool:
    """Whether the lanes' places are worked out from data, so that nothing is known of how they lie."""
    return any(expr.op is Op.POSITION and body.varies(expr) for expr in walk([index]))


def _bounded(distance: int) -> int:
    return most(least(distance, 1 << 30), -1 << 30)


@dataclass(frozen=True)
class Ahead:
    """Reads look ahead by `read_bytes`, or else by one step of the loop `rows`. Writes do by some elements."""

    read_bytes: int = 0
    rows: Expr | None = None
    written: int | None = None

    def of_span(self, body: Body, read: Access, pointer: str, span: int) -> None:
        """Ask for what will be read later in the place of these `span` elements."""
        memory, even = read.memory, ix.linear(body.split(read.offset)[0])
        if not memory.holds_tensor:
            return
        if self.read_bytes:
            ahead = str(self.read_bytes)
        elif self.rows is not None:
            distance = _bounded(drift(even, self.rows) * memory.itemsize)
            ahead = body.source.scalar((memory, even.terms, "ahead"), distance)
        else:
            return
        for at in range(0, span * memory.itemsize, CACHE_LINE):
            body.line(f"PREFETCH((__global const uchar *)({pointer}) + {ahead} + {at});")

    def of_lanes(self, body: Body, read: Access, addresses: Sequence[str]) -> None:
        """The same for lanes that lie unevenly, each at its own address."""
        memory, uneven = read.memory, body.split(read.offset)[1]
        pitch = max((factor for _, factor in uneven), key=lambda factor: abs(roughly(factor)))
        if not scatters(body, read.offset):
            # Shrunk to a quarter, the RGB pixels of one vector lie in three lines.
            for address in addresses[:15:5] if abs(roughly(pitch)) * memory.itemsize > 2 else addresses[::8]:
                self.of_span(body, read, address, 1)
        elif len(uneven) > 1 and memory.holds_tensor:
            # A warp works its way up or down the picture at a slant.
            apart = body.source.scalar((memory, uneven, "around"), _bounded(pitch * _ROWS_AROUND))
            for address in addresses[::8]:
                body.line(f"PREFETCH({address} + {apart}); PREFETCH({address} - {apart});")

    def of_store(self, body: Body, address: str, nbytes: int) -> None:
        if self.written is None:
            return
        later = f"(__global const uchar *)({address} + {body.source.scalar('written ahead', _bounded(self.written))})"
        # Ragged rows end in one line more.
        for at in (*range(0, nbytes, CACHE_LINE), nbytes - 1):
            body.line(f"PREFETCH({later} + {at});")
