"""Lays a nest out for the `direct` skeleton: a few wide accesses per GPU work-item."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence

from clflow.compiler import passes
from clflow.compiler.codegen.source import SourceWriter
from clflow.compiler.codegen.units import define_unit
from clflow.compiler.gpu.boxes import SECTOR
from clflow.compiler.kernel import Kernel
from clflow.compiler.nest import Digit, Nest, alignment, crossing_loop, remaining_digits, spread
from clflow.compiler.target import Target
from clflow.ir import index as ix
from clflow.ir.access import Read
from clflow.ir.index import Index, Variable
from clflow.ir.ops import Op
from clflow.ir.sizes import is_known, least, most, roughly
from clflow.ir.tensor import ceil_div

_MAX_STORES = 64
# The items that a GPU runs in step, whose accesses it joins.
_WARP = 32
_CROP_ROWS = 4
_MOST_TAPS = 64
# A reduction's items take long, so with fewer than this, much of a GPU idles while the last ones run.
_MANY_FOLDS = 1 << 19
# The items after which what they read is still sure to be in the cache.
_SOON = 32768


def merges(nest: Nest) -> bool:
    """Whether conditions choose among several tensors, as in a blit. Instructions then limit it, not memory."""
    chooses = any(expr.op is Op.WITHIN for expr in nest.expressions)
    return chooses and not nest.gathers and len({read.memory for read in nest.reads}) > 1


def _folds_best_alone(nest: Nest) -> bool:
    """Whether a reduction's items would gain nothing from making several results each."""
    if not nest.folds or nest.gathers:
        return False
    loop, results = nest.loops[0], math.prod(loop.extent for loop in nest.loops)

    def gains(read: Read) -> bool:
        step, size = read.step(loop), read.memory.itemsize
        if size >= 4 and results < 2 * _MANY_FOLDS:
            return False
        if step != size or not read.memory.aligned:
            # Neighbours that lie far apart only crowd the cache.
            return step <= 32
        return all(factor % 2 == 0 for term, factor in read.offset.terms if term is not loop)

    return not all(map(gains, nest.reads))


def widen(nest: Nest, target: Target) -> Nest:
    """Give each item several neighbours along the fastest loop, if that lets it store aligned words."""
    loop, store = nest.loops[0], nest.target
    if nest.uses_images or not 0 < store.step(loop) <= 16 or _folds_best_alone(nest):
        return nest
    steps = [step for at in (store, *nest.reads) if 0 < (step := at.step(loop)) <= 32]
    width = 1
    while width * 2 * len(nest.stores) <= _MAX_STORES:
        stored, narrowest, widest = store.step(loop) * width, min(steps) * width, max(steps) * width
        if nest.gathers:
            grow = stored < target.tuning.resample_bytes
        elif crossing_loop(nest) and merges(nest):
            grow = stored < 8 or (width < 4 and stored < 16)
        else:
            grow = widest <= 8 or (widest <= 16 and narrowest < (8 if stored < 16 else 4))
        if not grow:
            break
        width *= 2
    if width == 1 or loop.extent % width:
        return nest
    outer = ix.variable(loop.extent // width)
    wide = nest.swap(loop, [outer], [ix.of(outer) * width + lane for lane in range(width)])
    count = min(width, 16 // store.memory.itemsize)
    start = min(each.offset.constant for each in wide.stores)
    return wide if math.gcd(alignment(store.memory, wide.target.offset), start) % count == 0 else nest


def _repeat(nest: Nest, loop: Variable, target: Target) -> tuple[Nest, Variable]:
    """Give each item several far-apart units, until it has enough bytes in flight to hide memory's latency.

    Also gives the loop that takes the place of `loop`.
    """
    elements = len(nest.stores) * (4 if nest.target.memory.image else 1)
    itemsize = min(at.memory.itemsize for at in (nest.target, *nest.reads))
    count = min(target.tuning.flight_bytes // (elements * itemsize), 8, _MAX_STORES // elements)
    # An item that narrows its elements has enough in flight already, in its reads.
    narrows = max((read.memory.itemsize for read in nest.reads), default=0) * elements >= 2 * target.tuning.flight_bytes
    if count < 2 or nest.gathers or nest.folds or narrows or roughly(loop.extent) < 16 * count:
        return nest, loop
    return spread(nest, loop, count, least(ceil_div(loop.extent, count * 2) * 2, loop.extent))


def _several_each(nest: Nest, loop: Variable, count: int, apart: int = 1) -> tuple[Nest, Variable]:
    """Give each item `count` iterations of a loop, `apart` from each other. Also gives the loop over those sets."""
    near, sets = ix.variable(apart), ix.variable(ceil_div(loop.extent, count * apart))
    # The last set steps back and overlaps the one before.
    start = ix.clamp(ix.of(sets) * count * apart, loop.extent - count * apart + 1)
    start, loops = (start + ix.of(near), [near, sets]) if apart > 1 else (start, [sets])
    return nest.swap(loop, loops, [start + at * apart for at in range(count)]), sets


def _share_conditions(nest: Nest, crossing: Variable | None) -> tuple[Nest, Variable, Variable] | None:
    """Give each item neighbours along the loop that shares the most work. Also gives that loop, old and new."""
    count = 2 if nest.uses_images else min(max(32 // (len(nest.stores) * nest.target.memory.itemsize), 2), 4)
    loops = [
        loop
        for loop in ([crossing] if crossing else nest.loops[1:])
        if loop.extent % count == 0 or loop.extent > 8 * count
    ]
    if not loops or count * len(nest.stores) > _MAX_STORES:
        return None
    ways = [(*_several_each(nest, loop, count), loop) for loop in loops]
    shared, new, old = min(ways, key=lambda way: len(way[0].expressions))
    return shared, old, new


def is_ragged(nest: Nest) -> bool:
    """Whether the target is a buffer whose rows start inside memory sectors."""
    memory, offset, row = nest.target.memory, nest.target.offset, nest.target.row
    starts = [offset.constant, *(offset.stride(loop) for loop in nest.loops[1:])]
    return not row and math.gcd(*starts) * memory.itemsize % SECTOR != 0


def _in_ragged_rows(nest: Nest) -> Nest | None:
    """A layout for a ragged target, or None if it would not help.

    A sector that is written in parts costs little if they follow at once. So items go in the buffer's own
    order, and each warp writes a long stretch.
    """
    memory, offset = nest.target.memory, nest.target.offset
    if nest.target.step(nest.loops[0]) > memory.itemsize:
        return None
    count = min(2 if memory.itemsize >= 4 else 4, _MAX_STORES // 4 // len(nest.stores))
    # Flattening costs a division per element, which only pays where an image's rows would be short.
    flat = _flatten(nest, offset, 8192) if nest.uses_images else nest
    length, stretch = flat.loops[0].extent, _WARP * count
    if count < 2 or length < stretch or -length % stretch * 8 > length:
        return flat if nest.uses_images else None
    return _several_each(flat, flat.loops[0], count, _WARP)[0]


def _flatten(nest: Nest, index: Index, enough: float = math.inf) -> Nest:
    """One loop in place of those that run on through `index`, so that groups need not stop at their ends."""
    loops = nest.fastest(index)
    while len(loops) > 1 and loops[0].extent < enough:
        inner, outer = loops[:2]
        if index.stride(outer) != index.stride(inner) * inner.extent:
            break
        # Opaque, so that the source is the same whether or not one of the two has a single iteration.
        both = ix.variable(inner.extent * outer.extent, opaque=True)
        nest = nest.join(inner, outer, both, *reversed(ix.divide(ix.of(both), inner.extent)))
        index = ix.linear([(both, index.stride(inner)), *((loop, index.stride(loop)) for loop in loops[2:])])
        loops = [both, *loops[2:]]
    return nest


def _row_loop(nest: Nest, others: Sequence[Variable | None]) -> Variable | None:
    """Images are stored in small two-dimensional blocks, so neighbouring items should cover rows too."""
    rows = [loop for at in (nest.target, *nest.reads) if at.row for loop in nest.fastest(at.row)]
    return next((loop for loop in rows if loop not in others and loop.extent > 1), None)


def _group_shape(first: Variable, crossing: Variable | None, row: Variable | None, to_image: bool) -> list[Digit]:
    """The fastest digits of an item's number. The first 32 items cover whole memory sectors on both sides."""
    if crossing and row and to_image:
        return [(first, 4), (crossing, 4), (row, 4), (first, 2), (crossing, 2)]
    if crossing and row:
        # An image is read fastest where each four items take neighbouring pixels.
        return [(crossing, 4), (first, 8), (row, 2), (crossing, 4)]
    if crossing:
        return [(first, 4), (crossing, 32), (first, first.extent)]
    if row and to_image:
        return [(first, 16), (row, 2), (first, 2), (row, 4)]
    # A buffer is best written in long runs, as only their ends can fall inside a sector.
    return [(first, 64), (row, 2), (first, first.extent)] if row else []


def _filter_shape(nest: Nest, crossing: Variable, row: Variable | None) -> list[Digit] | None:
    """A filter's buffer has a short axis of taps, and then runs on along one of its image's. Items do the same."""
    first = nest.loops[0]
    if len(nest.loops) != 3 or nest.gathers or merges(nest) or len({at.memory for at in nest.reads}) != 1:
        return None
    read, rows = nest.reads[0], nest.target.row
    if read.row and not rows and first.extent <= _MOST_TAPS:
        if nest.loops[1] is row:
            return [(crossing, 2), (first, first.extent), (row, 16), (crossing, crossing.extent)]
        if first in read.row.args and nest.loops[1] is crossing and first.extent > 16:
            return [(first, first.extent), (crossing, crossing.extent)]
    elif rows and not read.row and crossing.extent <= _MOST_TAPS:
        after = nest.fastest(read.offset)[1]
        if crossing in rows.args and after is first:
            return [(crossing, crossing.extent), (first, first.extent)]
        if after is row:
            return [(first, 4), (after, 2), (crossing, crossing.extent), (after, 2), (first, first.extent)]
    return None


def _gathers_along(nest: Nest, loop: Variable) -> bool:
    """A resize's second pass looks up only rows, so the elements of one row share that work."""
    return any(expr.op is Op.POSITION and loop in expr.variables for expr in nest.expressions)


def _lay_out(nest: Nest, target: Target) -> tuple[Nest, list[Digit]]:
    """The nest's final loops, and the shape of a work-group within them."""
    first, crossing = nest.loops[0], crossing_loop(nest)
    row = _row_loop(nest, (first, crossing))
    if crossing and (shape := _filter_shape(nest, crossing, row)):
        return nest, shape
    in_order = not _gathers_along(nest, first) and (crossing is None or first.extent <= 16)
    if in_order and is_ragged(nest) and (ragged := _in_ragged_rows(nest)):
        return ragged, []
    # An image is written fastest in its own blocks, so its loops are flattened unless they fit those anyway.
    fits = not nest.target.row or (row is not None and first.extent % 32 == row.extent % 8 == 0)
    if fits and (crossing or nest.uses_images) and merges(nest) and (shared := _share_conditions(nest, crossing)):
        nest, old, new = shared
        crossing, row = (new if loop is old else loop for loop in (crossing, row))
        return nest, _group_shape(first, crossing, row, nest.target.memory.image)
    if crossing and nest.target.row and nest.target.memory.itemsize < 4 and crossing.extent % 2 == 0:
        # Two small pixels from neighbouring channels use more of each sector that an item fetches.
        nest, crossing = _several_each(nest, crossing, 2)
    columns, rows = nest.target.offset, nest.target.row
    if rows and crossing not in rows.args and first not in rows.args:
        nest = _flatten(nest, rows)
        row = next((loop for loop in nest.loops if loop.opaque), row)
        if crossing not in columns.args:
            nest = _flatten(nest, columns)
            first = nest.loops[0]
    longest = max(nest.loops, key=lambda loop: loop.extent)
    nest, part = _repeat(nest, longest, target)
    first = part if first is longest else first
    crossing, row = (part if loop is longest else loop for loop in (crossing, row))
    return nest, _group_shape(first, crossing, row, nest.target.memory.image)


def _revisit_soon(nest: Nest, digits: list[Digit]) -> list[Digit]:
    """Bring forward the short loops whose iterations read the same memory sectors, while those are still cached."""

    def revisits(loop: Variable) -> bool:
        steps = [abs(read.row.stride(loop)) * 64 if read.row else 0 for read in nest.reads]
        return loop.extent <= 8 and any(0 < step < 256 for step in [*steps, *(at.step(loop) for at in nest.reads)])

    items = list(itertools.accumulate((size for _, size in digits), operator.mul, initial=1))
    late = [at for at, (loop, size) in enumerate(digits) if size > 1 and items[at] > 16 * _SOON and revisits(loop)]
    if not late:
        return digits
    cut = next(at for at in range(len(digits)) if items[at + 1] > _SOON)
    (loop, size), near = digits[cut], _SOON // items[cut]
    near = ceil_div(size, ceil_div(size, near))
    rest = [digit for at, digit in enumerate(digits) if at > cut and at not in late]
    return [*digits[:cut], (loop, near), *(digits[at] for at in late), (loop, ceil_div(size, near)), *rest]


def _share_taps(nest: Nest) -> Nest:
    """Give each item several rows of a crop. Those share the work of finding their columns."""
    from_boxes = any(expr.op is Op.POSITION for expr in nest.expressions)
    if from_boxes and len(nest.loops) > 2 and not nest.uses_images and len(nest.stores) <= 4:
        rows = nest.loops[1]
        if is_known(rows.extent) and rows.extent >= 8 * _CROP_ROWS:
            return _several_each(nest, rows, _CROP_ROWS)[0]
    return nest


def _digits(nest: Nest, target: Target) -> tuple[Nest, list[Digit]]:
    if not nest.specialised:
        return nest, remaining_digits(nest.loops, [])
    nest = _share_taps(nest)
    if target.general:
        if not nest.uses_images:
            nest = _repeat(nest, max(nest.loops, key=lambda loop: roughly(loop.extent)), target)[0]
        crossing = crossing_loop(nest)
        return nest, remaining_digits(nest.loops, [(nest.loops[0], 8), (crossing, 32)] if crossing else [])
    nest, inner = _lay_out(nest, target)
    return nest, _revisit_soon(nest, remaining_digits(nest.loops, inner))


def direct(nest: Nest, target: Target) -> Kernel:
    nest, digits = _digits(nest, target)
    items = math.prod(size for _, size in digits)
    source = SourceWriter(target, nest.target.memory, most(items, nest.magnitude()))
    define_unit(source, passes.run(passes.FOR_ITEMS, nest), digits)
    source.define_sizes(ITEMS=items)
    return source.finish("direct", items, target.group)
