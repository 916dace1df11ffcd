"""The second half of the `sectors` skeleton: a box in a GPU's local memory is written out in whole sectors.

`sector_copy` and `sector_nest` choose the box, and fill it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from clflow.compiler.codegen import copies
from clflow.compiler.codegen.source import SourceWriter
from clflow.compiler.gpu import boxes
from clflow.compiler.gpu.boxes import SECTOR, CopySide
from clflow.compiler.kernel import Kernel
from clflow.compiler.permutation import Permutation
from clflow.compiler.target import Target
from clflow.ir.tensor import Array, Shape, ceil_div
from clflow.ir.types import Type
from clflow.util.gil import yield_gil


class SectorBox(NamedTuple):
    """Along the axis `lead`, where the target's runs end, it may share a `halo` of elements with the next box."""

    sides: Shape
    lead: int
    halo: int = 0

    @property
    def advances(self) -> Shape:
        return tuple(side - self.halo * (axis == self.lead) for axis, side in enumerate(self.sides))


class Tile(NamedTuple):
    """A box in `room` elements of local memory, which leave it in vectors of `lanes`."""

    # What bank conflicts and narrow vectors are expected to add, as a share of a plain copy's time.
    cost: float
    strides: Shape
    lanes: int
    room: int


def tile_bytes(target: Target, small: bool = False) -> int:
    """Halos take more of a box of `small` elements, which is larger if that leaves enough cache for the loads."""
    return min(target.tuning.tile_bytes * (4 if small and target.large_cache else 3) // 4, target.local_bytes * 2 // 3)


def with_and_without_halo(sides: Shape, writer: CopySide) -> list[SectorBox]:
    """A halo, where there is room for one, lets a box's neighbour finish the sectors at its edge."""
    lead = writer.run(sides)[1] - 1
    halo, size = ceil_div(SECTOR // writer.element_bytes - 1, writer.strides[lead]), writer.sizes[lead]
    if not 2 * halo <= sides[lead] < size:
        return [SectorBox(sides, lead)]
    even = ceil_div(size - halo, ceil_div(size - halo, sides[lead] - halo)) + halo
    return [SectorBox((*sides[:lead], even, *sides[lead + 1 :]), lead, halo), SectorBox(sides, lead)]


def tile_for(
    box: SectorBox, writer: CopySide, capacity: int, order: Sequence[int], puts: Callable[[Shape], Array]
) -> Tile:
    """The best layout, whose cost is infinite if none fits. Items fill it along the axes in `order`, and `puts`
    gives the places that they write at once.

    The tile has the target's order, and each run lies at the same place within a vector as it does there.
    """
    size = writer.element_bytes
    # What each further cycle on a memory bank adds to the cost.
    per_cycle = 0.04 if size < 4 else 0.06 / size
    axes = [axis for axis in order if axis > box.lead and box.sides[axis] > 1][:2]
    best = Tile(math.inf, (), 0, ceil_div(capacity * 9 // 8, 16) * 16)
    # Narrower vectors take more instructions, but leave more freedom to keep items out of each other's banks.
    for lanes, cost in ((16 // size, 0.0), (max(8 // size, 1), 0.04)):
        for pads in itertools.product(range(4), repeat=len(axes)) if cost < best.cost else ():
            yield_gil()
            strides, used = [], 1
            for axis, side in enumerate(box.sides):
                if axis > box.lead and side > 1:
                    used += (writer.strides[axis] - used) % lanes + dict(zip(axes, pads)).get(axis, 0) * lanes
                strides.append(used)
                used *= side
            if used + lanes <= best.room:
                cycles = boxes.conflicts(puts(tuple(strides)), size)
                best = min(best, Tile(cost + (cycles - 1) * per_cycle, tuple(strides), lanes, best.room))
    return best


def finish(source: SourceWriter, copy: Permutation, box: SectorBox, tile: Tile) -> Kernel:
    """The kernel, given a `source` that already says how the tile is filled."""
    writer, items = boxes.sides_of(copy)[1], source.target.group
    outer, sector = slice(box.lead + 1, None), SECTOR // copy.target_size
    runs = [boxes.grid([range(n) for n in box.sides[outer]], own[outer]) for own in (writer.strides, tile.strides)]
    copies.define_table(source, "RUNS", np.stack(runs, axis=1))
    length, count = writer.run(box.sides)[0], len(runs[0])
    slots = max(length // sector, 1) * (sector // tile.lanes)
    source.define(GROUP=items, TILE_SIZE=tile.room)
    copies.define_word(source, tile.lanes * copy.target_size)
    source.define_sizes(Type.U32, RUN_RECIPROCAL=(1 << 32) // slots + 1)
    last = boxes.box_counts(writer.sizes, box.sides, box.advances)[box.lead] - 1
    # The last box steps back, over sectors that the one before it writes.
    back = last * box.advances[box.lead] + box.sides[box.lead] - writer.sizes[box.lead]
    source.define_sizes(LAST_BOX=last)
    source.define_sizes(
        Type.I32,
        RUN_COUNT=count,
        RUN_LENGTH=length,
        RUN_SLOTS=slots,
        SLOTS=slots * count,
        HAS_HALO=int(box.halo > 0),
        WRITTEN=box.halo * writer.strides[box.lead] - (sector - 1),
        LAST_WRITTEN=(box.halo + back) * writer.strides[box.lead] - (sector - 1),
    )
    groups = boxes.place_boxes(source, copy, box.sides, box.advances, box.lead)
    return source.finish("sectors", groups * items, items)
