"""Lays a nest out for the `rows` skeleton: explicit vectors along the output's rows, on a CPU."""

from __future__ import annotations

import math

from clflow.compiler.emit import Body
from clflow.compiler.neighbours import pair_chroma
from clflow.compiler.nest import Nest, crossing_loop
from clflow.compiler.predicates import into_branches
from clflow.compiler.source import Digit, Kernel, Source, coordinates, remaining_digits
from clflow.compiler.target import Target
from clflow.ir import index as ix
from clflow.ir.expr import Expr
from clflow.ir.index import extent
from clflow.tensor import ceil_div

# The elements in one work-item: enough to hide its overhead, few enough to share among the cores.
_ITEM_ELEMENTS = 8192


def _width(nest: Nest) -> int:
    lane = nest.loops[0]
    ragged = any(expr.op == "sum" and lane in expr.args[0].variables for expr in nest.expressions)
    if not nest.specialised or nest.uses_images or ragged:
        return 1
    return 16 if extent(lane) >= 16 or nest.gathers else 4


def _streams(nest: Nest, target: Target, width: int) -> bool:
    """Whether the output is large, and every vector of it aligned, so that it can bypass the cache."""
    memory, offset, _ = nest.target
    lane = nest.loops[0]
    return (
        nest.turns * len(nest.stores) * memory.itemsize >= target.stream_from
        and not (memory.borrowed or nest.gathers)
        and extent(lane) * nest.target.step(lane) >= 256
        and math.gcd(extent(lane), *(factor for loop, factor in offset.terms if loop is not lane)) % width == 0
    )


def _blocking(nest: Nest, piece: Expr) -> list[Digit]:
    """An order for short rows in which their neighbours in the source follow while still in the cache."""
    lane, *outer = nest.loops
    for read in nest.reads if nest.specialised and outer else ():
        near = [loop for loop in nest.fastest(read.offset) if loop is not lane and extent(loop) > 1]
        if near and near[0] is not outer[0] and 0 < read.step(near[0]) < 1024:
            return [(piece, 1), (outer[0], 16), (near[0], 16)]
    return []


def rows(nest: Nest, target: Target) -> Kernel:
    lane, width = nest.loops[0], _width(nest)
    crossing = crossing_loop(nest) if nest.specialised else None
    length = 64 if crossing else _ITEM_ELEMENTS
    piece = ix.variable(ceil_div(extent(lane), length))
    inner = [(crossing, 256)] if crossing else _blocking(nest, piece)
    digits = remaining_digits([piece, *nest.loops[1:]], inner)
    pieces = math.prod(size for _, size in digits)
    work = min(length, extent(lane)) * len(nest.stores) * (8 if nest.gathers else 1)
    batch = ceil_div(_ITEM_ELEMENTS * 4, work)

    # A vector's arithmetic is written out even for a row that is too short to fill one.
    magnitude = nest.magnitude() * ceil_div(width, extent(lane))
    source = Source(target, nest.target.memory, max(pieces + batch, magnitude))
    lines, bound, past = coordinates(source, "piece", digits)
    source.define(WIDTH=width)
    source.define_sizes(BATCH=batch, PIECES=pieces, PIECE_LENGTH=length, ROW_LENGTH=extent(lane))
    start = f"return {past or 'false'} ? ROW_LENGTH : {bound[piece]} * PIECE_LENGTH;"
    source.function("idx", "piece_start", "const idx piece", [*lines, start])
    one = Body(source, {**bound, lane: "x"}, straight=nest.uses_images)
    one.stores(nest.stores)
    source.function("void", "one", "const idx piece, const idx x", [*lines, *one.lines])
    if width > 1:
        down = nest.loops[1] if nest.gathers and len(nest.loops) > 1 else None
        many = Body(source, {**bound, lane: "x"}, lane, width, stream=_streams(nest, target, width), rows=down)
        many.stores(into_branches(pair_chroma(nest.stores, lane) if nest.gathers else nest.stores))
        source.function("bool", "many", "const idx piece, const idx x", [*lines, *many.lines, "return true;"])
    return source.finish("rows", ceil_div(pieces, batch), 1)
