"""Lays a nest out for the `lines` skeleton, which resizes each row of the source across only once."""

from __future__ import annotations

import math
from dataclasses import replace as changed

from clflow.compiler import passes
from clflow.compiler.codegen.prefetches import Ahead
from clflow.compiler.codegen.source import SourceWriter
from clflow.compiler.codegen.units import LineFunctions, Vectors
from clflow.compiler.cpu import past_cache
from clflow.compiler.cpu.shared_lines import SharedLines, shared_lines
from clflow.compiler.cpu.transposing import along_source
from clflow.compiler.kernel import Kernel
from clflow.compiler.nest import Nest
from clflow.compiler.target import Target
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.access import load, store
from clflow.ir.index import Index, Variable
from clflow.ir.memory import Memory
from clflow.ir.rewrite import replace
from clflow.ir.sizes import as_one, most, roughly
from clflow.ir.symbols import example
from clflow.ir.tensor import ceil_div

_WIDTH = 16
# The lines stay in a core's first cache, and fit any device's local memory.
_LINES_BYTES = 24 << 10
# A band starts with no line at hand, so it should be high. But the cores need enough of them to share.
_BAND_HEIGHT = 48
# How many rows must use a line, on average, to pay for storing and loading it.
_LEAST_USES = 1.3


def worth_sharing(nest: Nest, target: Target) -> SharedLines | None:
    """In a general plan, the sizes at hand decide."""
    plain = nest.gathers and nest.suits_vectors and all(store.guard is values.TRUE for store in nest.stores)
    if not (plain and target.vectors and len(nest.loops) > 1 and roughly(nest.loops[0].extent) >= 4 * _WIDTH):
        return None
    # A small result gains too little to pay for a build of its own.
    large = example(nest.iterations) * len(nest.stores) >= 8 * target.specialise_from
    if not large or along_source(nest) or not (shared := shared_lines(nest)):
        return None
    first = shared.taps[0]
    tests = (part for part in (shared.down, *shared.down.args) if isinstance(part, values.Within))
    rows = min(example(size) for size in (nest.loops[1].extent, *(test.size for test in tests)))
    pays = len(shared.taps) * rows >= _LEAST_USES * (example(first.high - first.low) + 1)
    return shared if pays and _longest_strip(shared) else None


def _longest_strip(shared: SharedLines) -> int:
    column = len(shared.taps) * len(shared.planes) * shared.planes[0].type.dtype.itemsize
    return _LINES_BYTES // column // (4 * _WIDTH) * (4 * _WIDTH)


def _two_nests(nest: Nest, shared: SharedLines, column: Index, slots: list[Variable]) -> tuple[Nest, Nest]:
    """One fills a line, in the first slot. The other is `nest`, but reads its lines from the slots."""
    type, longest = shared.planes[0].type, _longest_strip(shared)
    memory = Memory(type.dtype.itemsize, local=True)

    def place(tap: int, plane: int) -> Index:
        return column + (ix.of(slots[tap]) * len(shared.planes) + plane) * longest

    kept = (values.reinterpret(plane, memory.type) for plane in shared.planes)
    guarded = (values.select(shared.across, own, values.literal(0, memory.type)) for own in kept)
    filling = changed(nest, loops=(nest.loops[0], shared.row, *nest.loops[2:]))
    loads = {line: values.reinterpret(load(memory, place(*at)), type) for line, at in shared.places.items()}
    return (
        filling.storing(store(memory, place(0, plane), own) for plane, own in enumerate(guarded)),
        nest.storing(replace(nest.stores, loads)),
    )


def lines(nest: Nest, target: Target) -> Kernel | None:
    if not (shared := worth_sharing(nest, target)):
        return None
    (lane, down, *others), longest = nest.loops, _longest_strip(shared)
    length = as_one(ceil_div(ceil_div(lane.extent, as_one(ceil_div(lane.extent, longest))), _WIDTH) * _WIDTH)
    strip, band = ix.variable(ceil_div(lane.extent, length)), ix.variable(ceil_div(down.extent, _BAND_HEIGHT))
    digits = [(loop, loop.extent) for loop in (strip, band, *others)]
    pieces, slots = math.prod(size for _, size in digits), [ix.variable(len(shared.taps)) for _ in shared.taps]
    filling, mixing = _two_nests(nest, shared, ix.of(lane) - ix.of(strip) * length, slots)

    source = SourceWriter(target, nest.target.memory, most(pieces, nest.magnitude() * ceil_div(_WIDTH, lane.extent)))
    streams = past_cache.vectors_together(mixing, target, _WIDTH) == 1
    source.define(WIDTH=_WIDTH, MOST_BACK=0 if streams else _WIDTH - 1, ANY_START=not streams)
    source.define(TAPS=len(shared.taps), SLOT_SIZE=len(shared.planes) * longest, BAND_HEIGHT=_BAND_HEIGHT)
    source.define_text(ELEMENT=source.ctype(filling.target.memory.type))
    source.define_sizes(PIECE_LENGTH=length, ROW_LENGTH=lane.extent, HEIGHT=down.extent)
    functions = LineFunctions(source, lane, down, strip, digits)
    functions.define_lines(shared.row, slots, band, shared.taps, shared.down)
    functions.define_one(*(passes.run(passes.FOR_ELEMENTS, each) for each in (filling, mixing)), seldom=True)
    filling, mixing = (passes.run(passes.FOR_VECTORS, each) for each in (filling, mixing))
    functions.define_many(
        Vectors(filling, False, Ahead(rows=shared.row)), Vectors(mixing, streams, Ahead()), width=_WIDTH
    )
    return source.finish("lines", pieces, 1, before=["row"])
