"""Makes the kernel that fills one stored tensor, with the skeleton that suits it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from clflow.compiler import blocks, boxes, direct, rows, tile
from clflow.compiler.access import alignment
from clflow.compiler.fusion import Fuser
from clflow.compiler.nest import Nest, crossing_loop, simplify, unroll_short
from clflow.compiler.permutation import Permutation, as_permutation
from clflow.compiler.sector_copy import sector_copy
from clflow.compiler.sector_nest import sector_nest
from clflow.compiler.source import Kernel
from clflow.compiler.storage import Guard, Storage
from clflow.compiler.target import Target
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr
from clflow.ir.index import Indices
from clflow.ir.node import Box, Node, Reader


def _worth_specialising(members: Sequence[Node], box: Box, target: Target) -> bool:
    sides = [stop - start for start, stop in box]
    if not any(node.resamples for node in members):
        return math.prod(sides) >= target.specialise_from
    # A resize does far more work per element. Its batch does not count, so new boxes never cost a build.
    batch = members[-1].type.find("N")
    return math.prod(side for axis, side in enumerate(sides) if axis != batch) * 32 >= target.specialise_from


def _everywhere(index: Indices) -> Expr:
    return values.TRUE


def lower(node: Node, fuser: Fuser, storage: Storage, target: Target, *, in_place: bool = False) -> Kernel:
    """With `in_place`, only the node's patch is written, as `storage` already holds the rest."""
    box: Box = fuser.boxes[node]
    value: Reader = partial(fuser.compute, node)
    guard: Guard = _everywhere
    if in_place:
        assert node.patch is not None
        box, copied, read = node.patch.box, node.patch.value, partial(fuser.read, node.sources[-1])
        value = lambda index: copied(index, read)  # noqa: E731
        guard = _everywhere if storage.memory.image else node.patch.covers
    specialised = _worth_specialising(fuser.members(node), box, target)
    loops, store = storage.fill(box, value, guard, vague=not specialised)
    nest = Nest(tuple(loops) or (ix.variable(1),), (store,), specialised)
    if not specialised:
        return rows.rows(nest, target) if target.kind == "cpu" else direct.direct(nest, target)

    final = simplify(nest)
    copy, final = as_permutation(final), unroll_short(final)
    if target.kind == "cpu":
        return (copy and not _flows(final, 64) and blocks.blocks(copy, target)) or rows.rows(final, target)
    wide, kernel = direct.widen(final, target), None
    if copy and not (_flows(wide, 256) and _moves_words(wide)):
        kernel = _in_boxes(copy, target)
    elif direct.is_ragged(final) and not final.gathers and (crossing := crossing_loop(final)):
        kernel = sector_nest(nest, final, crossing, target)
    return kernel or direct.direct(wide, target)


def _in_boxes(copy: Permutation, target: Target) -> Kernel | None:
    """`tile` is the leaner, where it can move words and write whole sectors."""
    if copy.source.aligned and copy.target.aligned:
        copy = copy.widened(16)
    writer = boxes.sides_of(copy)[1]
    whole = writer.aligned and copy.target_offset * copy.target_size % boxes.SECTOR == 0
    lean = tile.packing(copy) > 1 or (whole and min(copy.source_size, copy.target_size) >= 4)
    return (not lean and sector_copy(copy, target)) or tile.tile(copy, target)


def _flows(nest: Nest, least_bytes: int) -> bool:
    """Whether the fastest loop makes long runs through the source as well."""
    loop = nest.loops[0]
    return not crossing_loop(nest) and all(
        0 < read.step(loop) <= 32 and read.step(loop) * ix.extent(loop) >= least_bytes for read in nest.reads
    )


def _moves_words(nest: Nest) -> bool:
    return all(alignment(at.memory, at.offset) * at.memory.itemsize >= 4 for at in (nest.target, *nest.reads)) and (
        len(nest.stores) * nest.target.memory.itemsize >= 12
    )
