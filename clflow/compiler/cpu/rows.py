"""Lays a nest out for the `rows` skeleton: explicit vectors along the output's rows, on a CPU."""

from __future__ import annotations

import math

from clflow.compiler import passes
from clflow.compiler.codegen.prefetches import Ahead
from clflow.compiler.codegen.source import SourceWriter
from clflow.compiler.codegen.units import RowFunctions, Vectors
from clflow.compiler.cpu import past_cache
from clflow.compiler.kernel import Kernel
from clflow.compiler.nest import Digit, Nest, crossing_loop, remaining_digits, spread
from clflow.compiler.target import Target
from clflow.ir import index as ix
from clflow.ir.index import Variable
from clflow.ir.sizes import least, most, roughly
from clflow.ir.tables import Position
from clflow.ir.tensor import ceil_div

# The elements in one work-item: enough to hide its overhead, few enough to share among the cores.
_ITEM_ELEMENTS = 8192
_STRETCHES = 4


def vector_width(nest: Nest) -> int:
    lane = nest.loops[0]
    if not nest.suits_vectors:
        return 1
    return 16 if roughly(lane.extent) >= 16 or nest.gathers else 8 if lane.extent >= 8 else 4


def _side_by_side(nest: Nest, width: int, count: int) -> Nest:
    """Each lane also makes its element of the vectors that follow."""
    if count == 1:
        return nest
    lane = ix.variable(nest.loops[0].extent - (count - 1) * width)
    return nest.swap(nest.loops[0], [lane], [ix.of(lane) + at * width for at in range(count)])


def _blocking(nest: Nest, piece: Variable) -> list[Digit]:
    """An order for short rows in which their neighbours in the source follow while still in the cache."""
    lane, *outer = nest.loops
    for read in nest.reads if nest.specialised and outer else ():
        near = [loop for loop in nest.fastest(read.offset) if loop is not lane and roughly(loop.extent) > 1]
        if near and near[0] is not outer[0] and 0 < read.step(near[0]) < 1024:
            return [(piece, 1), (outer[0], 16), (near[0], 16)]
    return []


def _sharing_taps(nest: Nest) -> Nest:
    """Where all lanes have the same taps, as down a column, one pass over them serves several parts of a row."""
    lane = nest.loops[0]
    positions = [expr for expr in nest.expressions if isinstance(expr, Position)]
    same_taps = positions and not any(lane in expr.variables for expr in positions)
    if not (nest.specialised and same_taps and nest.folds and len(nest.stores) == 1 and roughly(lane.extent) >= 256):
        return nest
    return spread(nest, lane, _STRETCHES, ceil_div(lane.extent, _STRETCHES))[0]


def _patch_rows(nest: Nest) -> Variable | None:
    """The loop down a small patch."""
    sides = [roughly(loop.extent) for loop in nest.loops[:2]]
    small = nest.specialised and len(nest.loops) > 2 and all(8 <= side <= 32 for side in sides)
    return nest.loops[1] if small else None


def _ahead(nest: Nest, streams: bool, in_patches: bool) -> Ahead:
    steps = (roughly(read.offset.stride(loop)) for read in nest.reads for loop in nest.loops[:2])
    if len(nest.loops) > 1 and not (nest.gathers or in_patches) and min(steps, default=0) < 0:
        # Where rows, or the elements in each, go backwards, a core loses track at the end of every row.
        return Ahead(rows=nest.loops[1])
    if streams:
        # The work on each line would leave a core too few of them in flight.
        return Ahead(read_bytes=2048)
    # A core cannot foresee which row a resize takes next, nor follow all the short rows and planes of a patch.
    written = 4096 // nest.target.memory.itemsize if in_patches else None
    if nest.gathers and len(nest.loops) > 1:
        return Ahead(rows=nest.loops[1], written=written)
    return Ahead(read_bytes=128 * in_patches, written=written)


def rows(nest: Nest, target: Target) -> Kernel:
    nest = _sharing_taps(nest) if target.vectors else nest
    lane, width = nest.loops[0], vector_width(nest) if target.vectors else 1
    crossing = crossing_loop(nest) if nest.specialised else None
    inside = None if crossing else _patch_rows(nest)
    length = 64 if crossing else _ITEM_ELEMENTS
    piece = ix.variable(ceil_div(lane.extent, length))
    inner = [(crossing, 256)] if crossing else [] if inside else _blocking(nest, piece)
    digits = remaining_digits([piece, *(loop for loop in nest.loops[1:] if loop is not inside)], inner)
    pieces = math.prod(size for _, size in digits)
    work = least(length, lane.extent) * len(nest.stores) * (8 if nest.gathers else 1) * (inside.extent if inside else 1)
    batch = ceil_div(_ITEM_ELEMENTS * 4, work)

    # A vector's arithmetic is written out even for a row that is too short to fill one.
    magnitude = nest.magnitude() * ceil_div(width, lane.extent)
    source = SourceWriter(target, nest.target.memory, most(pieces + batch, magnitude))
    together = past_cache.vectors_together(nest, target, width)
    streams, count = together > 0, max(together, 1)
    # The search for a border is worth it only where single elements are dear.
    source.define(WIDTH=width * count, MOST_BACK=width - 1 if nest.gathers else 0, ANY_START=not streams)
    (source.define_sizes if inside else source.define)(ROWS=inside.extent if inside else 1)
    source.define_sizes(BATCH=batch, PIECES=pieces, PIECE_LENGTH=length, ROW_LENGTH=lane.extent)
    functions = RowFunctions(source, lane, inside, piece, digits)
    functions.define_one(
        passes.run(passes.FOR_ITEMS if nest.uses_images else passes.FOR_ELEMENTS, nest), seldom=width > 1
    )
    if width > 1:
        vectors = passes.run(passes.FOR_VECTORS, _side_by_side(nest, width, count))
        way = Vectors(vectors, streams, _ahead(nest, streams, inside is not None))
        functions.define_many(way, width=width, count=count)
    return source.finish("rows", ceil_div(pieces, batch), 1, before=["row"])
