"""Lays a nest out for the `direct` skeleton: a few wide accesses per GPU work-item."""

from __future__ import annotations

import math

from clflow.compiler.access import alignment
from clflow.compiler.emit import Body
from clflow.compiler.nest import Nest, access, crossing_loop
from clflow.compiler.source import Digit, Kernel, Source, coordinates, remaining_digits
from clflow.compiler.target import Target
from clflow.ir import index as ix
from clflow.ir.expr import Expr
from clflow.ir.index import extent
from clflow.tensor import ceil_div

_MAX_STORES = 64


def widen(nest: Nest, target: Target) -> Nest:
    """Give each item several neighbours along the fastest loop, if that lets it store aligned words."""
    loop, store = nest.loops[0], nest.target
    if any(at.memory.image for at in (store, *nest.reads)) or not 0 < store.step(loop) <= 16:
        return nest
    steps = [step for at in (store, *nest.reads) if 0 < (step := at.step(loop)) <= 32]
    width = 1
    while width * 2 * len(nest.stores) <= _MAX_STORES:
        stored, narrowest, widest = store.step(loop) * width, min(steps) * width, max(steps) * width
        if nest.gathers:
            grow = stored < target.tuning.resample_bytes
        else:
            grow = widest <= 8 or (widest <= 16 and narrowest < (8 if stored <= 8 else 4))
        if not grow:
            break
        width *= 2
    if width == 1 or extent(loop) % width:
        return nest
    outer = ix.variable(extent(loop) // width)
    wide = nest.swap(loop, [outer], [ix.of(outer) * width + lane for lane in range(width)])
    count = min(width, 16 // store.memory.itemsize)
    start = min(access(each).offset.constant for each in wide.stores)
    return wide if math.gcd(alignment(store.memory, wide.target.offset), start) % count == 0 else nest


def _repeat(nest: Nest, target: Target) -> Nest:
    """Give each item several far-apart units, until it has enough bytes in flight to hide memory's latency."""
    elements = len(nest.stores) * (4 if nest.target.memory.image else 1)
    itemsize = min(at.memory.itemsize for at in (nest.target, *nest.reads))
    count = min(target.tuning.flight_bytes // (elements * itemsize), 8, _MAX_STORES // elements)
    loop = max(nest.loops, key=extent)
    if count < 2 or nest.gathers or extent(loop) < 2 * count:
        return nest
    part = ix.variable(ceil_div(extent(loop), count))
    # The last part steps back and overlaps the one before, so none needs a bounds check.
    starts = [min(at * extent(part), extent(loop) - extent(part)) for at in range(count)]
    return nest.swap(loop, [part], [ix.of(part) + start for start in starts])


def _inner_digits(nest: Nest) -> list[Digit]:
    """The shape of a work-group, where a straight run along the output would waste part of each fetch."""
    first, crossing = nest.loops[0], crossing_loop(nest) if nest.specialised else None
    row: Expr | None = None
    for at in (nest.target, *nest.reads):
        # Images are stored in small two-dimensional blocks, so neighbouring items should cover rows too.
        if at.row is not None and row is None and nest.specialised:
            row = next(
                (loop for loop in nest.fastest(at.row) if loop not in (first, crossing) and extent(loop) > 1),
                None,
            )
    if crossing and row:
        return [(first, 4), (crossing, 4), (row, 2), (first, 2), (crossing, 4)]
    if crossing:
        return [(first, 8), (crossing, 8), (first, 2), (crossing, 2)]
    return [(first, 16), (row, 2), (first, 2), (row, 4)] if row else []


def direct(nest: Nest, target: Target) -> Kernel:
    if nest.specialised:
        nest = _repeat(nest, target)
    digits = remaining_digits(nest.loops, _inner_digits(nest))
    items = math.prod(size for _, size in digits)
    source = Source(target, nest.target.memory, max(items, nest.magnitude()))
    lines, bound, past = coordinates(source, "item", digits)
    body = Body(source, bound, join=nest.specialised)
    body.stores(nest.stores)
    source.function("void", "unit", "const idx item", [*lines, *[f"if ({past}) return;"] * bool(past), *body.lines])
    source.define_sizes(ITEMS=items)
    return source.finish("direct", items, target.group)
