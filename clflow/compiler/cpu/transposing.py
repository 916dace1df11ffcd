"""Lays a nest out for the `transposing` skeleton, whose vectors follow the source where that lies across the target."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from clflow.compiler import passes
from clflow.compiler.codegen.source import SourceWriter
from clflow.compiler.codegen.tiles import TileFunctions
from clflow.compiler.cpu import past_cache, rows
from clflow.compiler.kernel import Kernel
from clflow.compiler.nest import Nest
from clflow.compiler.target import CACHE_LINE, Target
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr
from clflow.ir.index import Variable
from clflow.ir.ops import ARITHMETIC
from clflow.ir.sizes import least, most, roughly
from clflow.ir.tensor import ceil_div
from clflow.ir.types import BITS

_SIDE = 16
# A tile stays in a core's second cache, and fits any thread's stack.
_MOST_TILE_BYTES = 256 << 10
# The least that it writes to a row of the target. The rest of its room goes to long runs through the source.
_RUN_BYTES = 96
# Enough tiles to share among the cores.
_ITEMS = 16


def along_source(nest: Nest) -> Variable | None:
    """The loop that follows the source's memory, if the target's fastest loop jumps through it."""

    def step(loop: Variable) -> int:
        return max(
            sum(abs(roughly(factor)) for atom, factor in read.offset.terms if loop in atom.variables)
            * read.memory.itemsize
            for read in nest.reads
        )

    if not nest.reads or step(nest.loops[0]) <= CACHE_LINE or roughly(nest.loops[0].extent) < _SIDE:
        return None
    return next((loop for loop in nest.loops if roughly(loop.extent) >= _SIDE and 0 < step(loop) <= 16), None)


def _last_steps(value: Expr, across: Variable) -> Iterator[Expr]:
    """A value, and each earlier one from which it follows by arithmetic that is the same all along a row."""
    while True:
        yield value
        varying = {arg for arg in value.args if across in arg.variables}
        if value.op not in ARITHMETIC or len(varying) != 1:
            return
        (value,) = varying


def _kept(nest: Nest, across: Variable) -> list[Expr]:
    """What the tile holds for each place. Narrow values move fastest, so a pixel's bytes go in, not its floats."""
    chains = [[*_last_steps(own, across)] for store in nest.stores for own in store.values if across in own.variables]
    shared = [type for type in BITS.values() if all(any(expr.type is type for expr in chain) for chain in chains)]
    narrowest = min(shared, key=lambda type: type.dtype.itemsize)
    return list(dict.fromkeys(next(expr for expr in chain if expr.type is narrowest) for chain in chains))


def _evenly(count: int, limit: int) -> int:
    """The size of the fewest equal parts of `count` that are at most `limit`, or else 1."""
    return ceil_div(count, ceil_div(count, most(limit, 1)))


def _tile_sides(nest: Nest, room: int) -> tuple[int, int]:
    """The bands of rows and the strips of columns in a tile that has room for so many squares."""
    bands, strips = (ceil_div(loop.extent, _SIDE) for loop in nest.loops[:2])
    narrowest = min(ceil_div(_RUN_BYTES, _SIDE * nest.target.step(nest.loops[1])), room)
    squares = least(most(ceil_div(nest.iterations, _SIDE * _SIDE * _ITEMS), narrowest), room)
    down = _evenly(bands, squares // narrowest)
    return down, _evenly(strips, least(squares // down, 4 * narrowest))


def transposing(nest: Nest, target: Target) -> Kernel | None:
    """None unless the source lies across the target, and every element of that is written."""
    plain = nest.specialised and not nest.uses_images and all(store.guard is values.TRUE for store in nest.stores)
    if not (plain and (down := along_source(nest))):
        return None
    streams = past_cache.suits_tiles(nest, target, _SIDE)
    across, *others = (loop for loop in nest.loops if loop is not down)
    nest = replace(nest, loops=(down, across, *others))
    kept, width = _kept(nest, across), rows.vector_width(nest) if target.vectors else 1
    type = kept[0].type
    # A spare place in each row of squares keeps the rows out of each other's places in the cache.
    square_size = len(kept) * (_SIDE + 1) * _SIDE
    tile_bytes = min(4 * target.tuning.block_bytes, _MOST_TILE_BYTES)
    room = max(tile_bytes // (square_size * type.dtype.itemsize), 1)
    bands, strips = _tile_sides(nest, room)
    band, strip = (ix.variable(ceil_div(loop.extent, _SIDE * each)) for loop, each in ((down, bands), (across, strips)))
    digits = [(loop, loop.extent) for loop in (band, strip, *others)]
    pieces = math.prod(size for _, size in digits)

    # A vector's arithmetic is written out even for a side that is too short to fill one.
    magnitude = nest.magnitude() * ceil_div(_SIDE, least(down.extent, across.extent))
    source = SourceWriter(target, nest.target.memory, magnitude)
    source.define(WIDTH=width, PLANES=len(kept), TILE_SIZE=room * square_size)
    source.define_text(ELEMENT=source.ctype(type), VECTOR=source.ctype(type, _SIDE))
    source.define_sizes(ROWS=down.extent, COLUMNS=across.extent, BANDS=bands, STRIPS=strips, PITCH=strips * _SIDE + 1)
    functions = TileFunctions(source, nest, kept, digits)
    functions.define_digits(band_of=band, strip_of=strip)
    filling = nest.storing(nest.target.changed(values.TRUE, [value]) for value in kept)
    functions.define_one(passes.run(passes.FOR_ELEMENTS, filling))
    if width > 1:
        functions.define_many(passes.run(passes.FOR_VECTORS, filling), width, streams)
    return source.finish("transposing", pieces, 1)
