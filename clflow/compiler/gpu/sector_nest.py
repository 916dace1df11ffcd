"""Lays any nest out for the `sectors` skeleton, which lets its items follow the source's order."""

from __future__ import annotations

import math
from typing import NamedTuple

from clflow.compiler import passes
from clflow.compiler.codegen import copies
from clflow.compiler.codegen.source import SourceWriter
from clflow.compiler.codegen.units import define_staging_unit
from clflow.compiler.gpu import boxes, sectors
from clflow.compiler.gpu.boxes import CopySide
from clflow.compiler.gpu.sectors import SectorBox, Tile
from clflow.compiler.kernel import Kernel
from clflow.compiler.nest import Digit, Nest, crossing_loop, spread
from clflow.compiler.passes.merge_loops import merge_loops
from clflow.compiler.permutation import CopyAxis, Permutation
from clflow.compiler.target import Target
from clflow.ir import access, values
from clflow.ir import index as ix
from clflow.ir.index import Division, Variable
from clflow.ir.memory import Memory
from clflow.ir.rewrite import substitute
from clflow.ir.tensor import Shape, ceil_div

# The bytes that neighbouring items read together: the first of these that leaves room for a box.
_READ_BYTES = (128, 64, 32)
_MOST_STORES = 16
_SPILL = 1.5


class _Filling(NamedTuple):
    """A box, and the nest that fills its tile: each iteration is one item's, whose number has these `digits`."""

    box: SectorBox
    tile: Tile
    corners: list[Variable]
    nest: Nest
    digits: list[Digit]


def _axis_of(loop: Variable, final: Nest, writer: CopySide) -> int:
    """The axis of the target that a loop of the `final` nest runs along."""
    return max(axis for axis, stride in enumerate(writer.strides) if stride <= final.target.offset.stride(loop))


def _least_sides(nest: Nest, final: Nest, crossing: Variable, writer: CopySide, read_bytes: int) -> Shape:
    """What a box must span for its reads to be long enough."""
    sides = [1] * len(nest.loops)
    step = min(read.step(crossing) for read in final.reads if read.step(crossing))
    axis = _axis_of(crossing, final, writer)
    per_iteration = final.target.offset.stride(crossing) // writer.strides[axis]
    size, wanted = writer.sizes[axis], max(read_bytes // step, 1) * per_iteration
    sides[axis] = ceil_div(size, max(round(size / wanted), 1))
    # An image's sectors span two rows.
    for loop in [loop for read in final.reads if read.row for loop in final.fastest(read.row)][:1]:
        axis = _axis_of(loop, final, writer)
        sides[axis] = max(sides[axis], 2)
    # Only a whole axis is sure to start where a block of channels does.
    for expr in nest.expressions:
        if isinstance(expr, Division) and expr.baked:
            for loop in nest.fastest(expr.index):
                sides[nest.loops.index(loop)] = loop.extent
    return tuple(sides)


def _largest_box(least: Shape, writer: CopySide, capacity: int) -> SectorBox | None:
    run = capacity
    while run * writer.element_bytes >= 2 * boxes.SECTOR:
        sides = tuple(map(max, least, writer.reaching(run)))
        if math.prod(sides) <= capacity and writer.span(sides) < 1 << 30:
            return sectors.with_and_without_halo(sides, writer)[0]
        run = run * 7 // 8
    return None


def _within_box(nest: Nest, box: SectorBox, tile: Tile) -> tuple[Nest, list[Variable]]:
    """The nest that fills the tile, and what stands for the corner's coordinates."""
    loops = [ix.variable(side) for side in box.sides]
    corners = [ix.variable(loop.extent - side + 1) for loop, side in zip(nest.loops, box.sides)]
    inside = [ix.of(loop) if loop.extent > 1 else ix.fixed(0) for loop in loops]
    places = [at + ix.of(corner) if corner.extent > 1 else at for at, corner in zip(inside, corners)]
    (value,) = substitute(nest.target.values, dict(zip(nest.loops, places)))
    local = Memory(nest.target.memory.itemsize, aligned=False, local=True)
    store = access.store(local, ix.dot(inside, tile.strides), value)
    filling = Nest(tuple(loop for loop in loops if loop.extent > 1), (store,), specialised=True)
    return passes.run((*passes.SIMPLIFY, *passes.UNROLL), filling), corners


def _shared_out(nest: Nest, group: int) -> tuple[Nest, list[Digit]]:
    """Items go along the source first. Each takes enough of one other loop for the group to cover the box."""
    first = crossing_loop(nest) or nest.loops[0]
    loops = [first, *(loop for loop in nest.loops if loop is not first)]
    longest = max(loops[1:] or loops, key=lambda loop: loop.extent)
    sharing = max(group // (nest.iterations // longest.extent), 1)
    count = min(ceil_div(longest.extent, sharing), max(_MOST_STORES // len(nest.stores), 1))
    nest, part = spread(nest, longest, count, ceil_div(longest.extent, count))
    return nest, [(part, part.extent) if loop is longest else (loop, loop.extent) for loop in loops]


def _filling(
    nest: Nest, final: Nest, crossing: Variable, writer: CopySide, target: Target, most: float
) -> _Filling | None:
    """The largest box of up to `most` elements that local memory has room for."""
    per_item = _MOST_STORES * (2 if writer.element_bytes == 1 else 1)
    capacity = min(sectors.tile_bytes(target) // writer.element_bytes, per_item * target.group)
    leasts = (_least_sides(nest, final, crossing, writer, size) for size in _READ_BYTES)
    found = (_largest_box(least, writer, int(min(capacity, most))) for least in leasts)
    box = next(filter(None, found), None)
    if box is None:
        return None
    along = _axis_of(crossing, final, writer)
    order = [along, *(axis for axis in range(len(box.sides)) if axis != along)]
    sides = [box.sides[axis] for axis in order]
    tile = sectors.tile_for(box, writer, capacity, order, boxes.Sharing(order, sides, boxes.deal(sides, 128)).items)
    if tile.cost == math.inf:
        return None
    inside, corners = _within_box(nest, box, tile)
    return _Filling(box, tile, corners, *_shared_out(inside, target.group))


def sector_nest(nest: Nest, final: Nest, crossing: Variable, target: Target) -> Kernel | None:
    """`final` is the same nest once simplified, whose `crossing` loop runs along the source.

    None unless every element is stored, into a buffer with an aligned start and no gaps along its fastest axis.
    """
    for loop in [loop for loop in nest.loops if loop.extent == 1]:
        nest = nest.swap(loop, [], [ix.fixed(0)])
    nest = merge_loops(nest)
    memory, offset = nest.target.memory, nest.target.offset
    strides = tuple(offset.stride(loop) for loop in nest.loops)
    if not memory.aligned or strides[0] != 1 or min(strides) < 1 or nest.target.guard is not values.TRUE:
        return None
    writer = CopySide(tuple(loop.extent for loop in nest.loops), strides, memory.itemsize)
    filling = _filling(nest, final, crossing, writer, target, math.inf)
    if filling is None:
        return None
    # The whole group would wait for a few items to take a second iteration.
    if target.group < (iterations := filling.nest.iterations) < target.group * _SPILL:
        smaller = math.prod(filling.box.sides) * target.group // iterations
        filling = _filling(nest, final, crossing, writer, target, smaller) or filling

    source, along = SourceWriter(target, memory, nest.magnitude()), _axis_of(crossing, final, writer)
    copies.define_target(source, memory, memory.itemsize)
    define_staging_unit(source, passes.run(passes.FOR_ITEMS, filling.nest), filling.digits, filling.corners)
    source.define_sizes(UNITS=filling.nest.iterations)
    # To the order of the boxes, only the source's fastest axis matters.
    axes = tuple(CopyAxis(size, int(axis == along), strides[axis]) for axis, size in enumerate(writer.sizes))
    copy = Permutation(axes, memory, memory, 0, offset.constant, memory.itemsize, memory.itemsize, None, 0)
    return sectors.finish(source, copy, filling.box, filling.tile)
