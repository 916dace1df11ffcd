"""Lays any nest out for the `sectors` skeleton, which lets its items follow the source's order."""

from __future__ import annotations

import math
from typing import cast

from clflow.compiler import boxes, sectors
from clflow.compiler.boxes import Side
from clflow.compiler.emit import Body
from clflow.compiler.nest import Nest, crossing_loop, merge_loops, simplify, spread, unroll_short
from clflow.compiler.permutation import Axis, Permutation
from clflow.compiler.sectors import Box, Tile
from clflow.compiler.source import Kernel, Source, coordinates
from clflow.compiler.target import Target
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr, Memory
from clflow.ir.index import Index, extent
from clflow.ir.rewrite import substitute
from clflow.tensor import Shape, ceil_div

# The bytes that neighbouring items read together: the first of these that leaves room for a box.
_READ_BYTES = (128, 64, 32)
_MOST_STORES = 16


def _axis_of(loop: Expr, final: Nest, writer: Side) -> int:
    """The axis of the target that a loop of the `final` nest runs along."""
    return max(axis for axis, stride in enumerate(writer.strides) if stride <= final.target.offset.stride(loop))


def _least_sides(nest: Nest, final: Nest, crossing: Expr, writer: Side, read_bytes: int) -> Shape:
    """What a box must span for its reads to be long enough."""
    sides = [1] * len(nest.loops)
    step = min(read.step(crossing) for read in final.reads if read.step(crossing))
    axis = _axis_of(crossing, final, writer)
    per_turn = final.target.offset.stride(crossing) // writer.strides[axis]
    size, wanted = writer.sizes[axis], max(read_bytes // step, 1) * per_turn
    sides[axis] = ceil_div(size, max(round(size / wanted), 1))
    # An image's sectors span two rows.
    for loop in [loop for read in final.reads if read.row for loop in final.fastest(read.row)][:1]:
        axis = _axis_of(loop, final, writer)
        sides[axis] = max(sides[axis], 2)
    # Only a whole axis is sure to start where a block of channels does.
    for expr in nest.expressions:
        if expr.op in ("quotient", "remainder") and expr.data[1]:
            for loop in nest.fastest(cast(Index, expr.args[0])):
                sides[nest.loops.index(loop)] = extent(loop)
    return tuple(sides)


def _largest_box(least: Shape, writer: Side, capacity: int) -> Box | None:
    run = capacity
    while run * writer.element_bytes >= 2 * boxes.SECTOR:
        sides = tuple(map(max, least, writer.reaching(run)))
        if math.prod(sides) <= capacity and writer.span(sides) < 1 << 30:
            return sectors.with_and_without_halo(sides, writer)[0]
        run = run * 7 // 8
    return None


def _within_box(nest: Nest, box: Box, tile: Tile) -> tuple[Nest, dict[Expr, str]]:
    """The nest that fills the tile, and the names of the corner's coordinates."""
    loops = [ix.variable(side) for side in box.sides]
    corners = [ix.variable(extent(loop) - side + 1) for loop, side in zip(nest.loops, box.sides)]
    inside = [ix.of(loop) if extent(loop) > 1 else ix.fixed(0) for loop in loops]
    places = [at + ix.of(corner) if extent(corner) > 1 else at for at, corner in zip(inside, corners)]
    (value,) = substitute([nest.stores[0].args[2]], dict(zip(nest.loops, places)))
    local = Memory(nest.target.memory.itemsize, aligned=False, local=True)
    store = values.store(local, ix.dot(inside, tile.strides), value)
    filling = Nest(tuple(loop for loop in loops if extent(loop) > 1), (store,), specialised=True)
    return unroll_short(simplify(filling)), {corner: f"corners[{axis}]" for axis, corner in enumerate(corners)}


def _define_unit(source: Source, nest: Nest, corners: dict[Expr, str]) -> None:
    """Items go along the source first. Each takes enough turns of one other loop for the group to cover the box."""
    first = crossing_loop(nest) or nest.loops[0]
    loops = [first, *(loop for loop in nest.loops if loop is not first)]
    longest = max(loops[1:] or loops, key=extent)
    sharing = max(source.target.group // (nest.turns // extent(longest)), 1)
    count = min(ceil_div(extent(longest), sharing), max(_MOST_STORES // len(nest.stores), 1))
    nest, part = spread(nest, longest, count, ceil_div(extent(longest), count))
    digits = [(part, extent(part)) if loop is longest else (loop, extent(loop)) for loop in loops]
    lines, bound, _ = coordinates(source, "item", digits)
    body = Body(source, bound | corners, join=True, straight=True)
    body.stores(nest.stores)
    parameters = "const idx item, const idx *corners, __local TARGET_TYPE *staged"
    source.function("void", "unit", parameters, [*lines, *body.lines])
    source.define_sizes(UNITS=nest.turns)


def sector_nest(nest: Nest, final: Nest, crossing: Expr, target: Target) -> Kernel | None:
    """`final` is the same nest once simplified, whose `crossing` loop runs along the source.

    None unless every element is stored, into a buffer with an aligned start and no gaps along its fastest axis.
    """
    for loop in [loop for loop in nest.loops if extent(loop) == 1]:
        nest = nest.swap(loop, [], [ix.fixed(0)])
    nest = merge_loops(nest)
    memory, offset, _ = nest.target
    strides = tuple(offset.stride(loop) for loop in nest.loops)
    if not memory.aligned or strides[0] != 1 or min(strides) < 1 or nest.stores[0].args[0] is not values.TRUE:
        return None
    writer = Side(tuple(map(extent, nest.loops)), strides, memory.itemsize)
    per_item = _MOST_STORES * (2 if memory.itemsize == 1 else 1)
    capacity = min(sectors.tile_bytes(target) // memory.itemsize, per_item * target.group)
    found = (_largest_box(_least_sides(nest, final, crossing, writer, size), writer, capacity) for size in _READ_BYTES)
    box = next(filter(None, found), None)
    if box is None:
        return None
    along = _axis_of(crossing, final, writer)
    order = [along, *(axis for axis in range(len(strides)) if axis != along)]
    sides = [box.sides[axis] for axis in order]
    tile = sectors.tile_for(box, writer, capacity, order, boxes.Sharing(order, sides, boxes.deal(sides, 128)).items)
    if tile.cost == math.inf:
        return None

    source = Source(target, memory, nest.magnitude())
    source.define(TARGET=source.pointer(memory), TARGET_TYPE=memory.ctype)
    _define_unit(source, *_within_box(nest, box, tile))
    # To the order of the boxes, only the source's fastest axis matters.
    axes = tuple(Axis(size, int(axis == along), strides[axis]) for axis, size in enumerate(writer.sizes))
    copy = Permutation(axes, memory, memory, 0, offset.constant, memory.itemsize, memory.itemsize, None, 0)
    return sectors.finish(source, copy, box, tile)
