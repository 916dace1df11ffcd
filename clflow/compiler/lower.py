"""Makes the kernel that fills one stored tensor, with the skeleton that suits it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from clflow.compiler import passes
from clflow.compiler.cpu import blocks, lines, rows, transposing
from clflow.compiler.fusion import Fuser
from clflow.compiler.gpu import boxes, direct, margins, spans, tile
from clflow.compiler.gpu.any_tile import any_tile
from clflow.compiler.gpu.sector_copy import sector_copy
from clflow.compiler.gpu.sector_nest import sector_nest
from clflow.compiler.kernel import Kernel
from clflow.compiler.nest import Nest, alignment, crossing_loop
from clflow.compiler.permutation import Permutation, as_masked, as_permutation
from clflow.compiler.storage import BufferStorage, Storage, StoreGuard
from clflow.compiler.target import Target
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr
from clflow.ir.index import Indices, Variable
from clflow.ir.node import Box, Node, Patch, Reader
from clflow.ir.sizes import roughly

# The share of a copy's time that `tile` loses on small elements, where it writes whole sectors. Elsewhere it is double.
_TILE_LOSS = 0.15


def _worth_specialising(members: Sequence[Node], box: Box, target: Target) -> bool:
    sides = [stop - start for start, stop in box]
    if not any(node.resamples for node in members):
        return math.prod(sides) >= target.specialise_from
    # A resize does far more work per element. Its batch does not count, so new boxes never cost a build.
    batch = members[-1].type.find("N")
    return math.prod(side for axis, side in enumerate(sides) if axis != batch) * 32 >= target.specialise_from


def _everywhere(index: Indices) -> Expr:
    return values.TRUE


def _in_place(node: Node, patch: Patch) -> tuple[Box, StoreGuard]:
    """What to loop over in order to write a patch, and where in that to write."""
    type = node.type
    if not type.packing:
        # The lanes past the last channel are zeros, and writing them too keeps a block's store in one piece.
        in_blocks = type.block and patch.solid and patch.fills_blocks(1, type.shape[1], type.block)
        return patch.box, _everywhere if in_blocks else patch.covers
    # An image is stored in small two-dimensional blocks, which groups fit only if they start where those do.
    axes = [axis for axis, letter in enumerate(type.image_letters()) if letter in "HW"]
    box = list(patch.box)
    for axis in axes:
        (start, stop), size = box[axis], type.shape[axis]
        box[axis] = (0, size) if 4 * roughly(stop - start) >= 3 * roughly(size) else (start - start % 16, stop)

    def guard(index: Indices) -> Expr:
        sides = ((index[axis], *patch.box[axis]) for axis in axes)
        return values.every(*(values.within(at - start, stop - start) for at, start, stop in sides))

    return tuple(box), guard


def lower(node: Node, fuser: Fuser, storage: Storage, target: Target, *, in_place: bool = False) -> Kernel:
    """With `in_place`, only the node's patch is written, as `storage` already holds the rest."""
    box: Box = fuser.boxes[node]
    value: Reader = partial(fuser.compute, node)
    guard: StoreGuard = _everywhere
    if in_place:
        assert node.patch is not None
        copied, read = node.patch.value, partial(fuser.read, node.sources[-1])
        value = lambda index: copied(index, read)  # noqa: E731
        box, guard = _in_place(node, node.patch)
    specialised = target.general or _worth_specialising(fuser.members(node), box, target)
    loops, store = storage.fill(box, value, guard, opaque=not specialised)
    if in_place and node.patch and node.patch.shift:
        assert isinstance(storage, BufferStorage)
        shift = node.patch.shift(*(partial(fuser.read, source) for source in node.sources[1:-1]))
        store = store.with_args((store.offset + ix.dot(shift, storage.strides), *store.args[1:]))
    nest = Nest(tuple(loops) or (ix.variable(1),), (store,), specialised)
    if not target.doubles:
        nest = passes.run(passes.WITHOUT_DOUBLES, nest)
    if target.general:
        nest = passes.run(passes.SIMPLIFY, nest)
        if target.kind == "gpu" and (copy := as_permutation(nest)) and (kernel := any_tile(copy, target)):
            return kernel
        nest = passes.run(passes.UNROLL, nest)
    if target.general or not specialised:
        return _in_vectors(nest, target) if target.kind == "cpu" else direct.direct(nest, target)

    simple = passes.run(passes.SIMPLIFY, nest)
    copy, final = as_permutation(simple), passes.run(passes.UNROLL, simple)
    if target.kind == "cpu":
        return (copy and not _reads_in_runs(final, 64) and blocks.blocks(copy, target)) or _in_vectors(final, target)
    wide = direct.widen(final, target)
    if copy and (
        not (_reads_in_runs(wide, 256) and _moves_words(wide)) or (_has_gaps(copy) and direct.is_ragged(wide))
    ):
        return spans.patch(copy, target) or _in_boxes(copy, target) or direct.direct(wide, target)
    along, kernel = _worth_staging(final), None
    if masked := as_masked(simple):
        if masked.copy.target_size < 4 or direct.is_ragged(final):
            kernel = spans.spans(simple, masked, target)
        # Blocks of channels are better moved whole, by `sector_nest`.
        in_blocks = alignment(final.target.memory, final.target.offset) >= 4
        if not (kernel or in_blocks) and margins.are_thin(masked) and (along or _has_narrow_accesses(wide)):
            kernel = sector_copy(masked.copy, target, 2 * _TILE_LOSS, masked)
    if along and not kernel:
        kernel = sector_nest(nest, final, along, target)
    return kernel or direct.direct(wide, target)


def _in_vectors(nest: Nest, target: Target) -> Kernel:
    return transposing.transposing(nest, target) or lines.lines(nest, target) or rows.rows(nest, target)


def _has_narrow_accesses(nest: Nest) -> bool:
    """Whether items would store small elements singly, or read runs too short to use up their memory sectors."""
    loop, size = nest.loops[0], nest.target.memory.itemsize
    short = loop.extent * size < 2 * boxes.SECTOR and all(read.step(loop) == size for read in nest.reads)
    return direct.is_ragged(nest) and (short or (size < 4 and not _moves_words(nest)))


def _worth_staging(nest: Nest) -> Variable | None:
    """The loop that runs along the source, if items that follow it would write memory sectors in small parts."""
    memory, offset, row, first = nest.target.memory, nest.target.offset, nest.target.row, nest.loops[0]
    # A blit has no instructions to spare, so it goes through local memory only if it cannot store wide words.
    if row or nest.gathers or nest.folds or (direct.merges(nest) and alignment(memory, offset) * memory.itemsize >= 8):
        return None
    if direct.is_ragged(nest) and (crossing := crossing_loop(nest)):
        return crossing
    step = nest.target.step(first)
    return first if step > 16 and step % 16 and any(read.step(first) for read in nest.reads) else None


def _has_gaps(copy: Permutation) -> bool:
    """Whether the target's runs are so short that `sectors` would write nothing but their ends."""
    writer = boxes.sides_of(copy)[1]
    return writer.run(writer.sizes)[0] * copy.target_size < 2 * boxes.SECTOR < math.prod(writer.sizes)


def _in_boxes(copy: Permutation, target: Target) -> Kernel | None:
    """`sectors` writes a ragged target well. `tile` is the leaner, and its tile has the source's order, so that
    round strides in the target never make its items meet in a memory bank."""
    if copy.source.aligned and copy.target.aligned:
        copy = copy.widened(16)
    writer = boxes.sides_of(copy)[1]
    whole = writer.aligned and copy.target_offset * copy.target_size % boxes.SECTOR == 0
    lean = tile.packing(copy) > 1 or (whole and (copy.source_size == 1 or min(copy.source_size, copy.target_size) >= 4))
    lean |= _has_gaps(copy)
    return (not lean and sector_copy(copy, target, _TILE_LOSS * (1 if whole else 2))) or tile.tile(copy, target)


def _reads_in_runs(nest: Nest, least_bytes: int) -> bool:
    """Whether the fastest loop makes long runs through the source as well."""
    loop = nest.loops[0]
    return not crossing_loop(nest) and all(
        0 < read.step(loop) <= 32 and read.step(loop) * loop.extent >= least_bytes for read in nest.reads
    )


def _moves_words(nest: Nest) -> bool:
    return all(alignment(at.memory, at.offset) * at.memory.itemsize >= 4 for at in (nest.target, *nest.reads)) and (
        len(nest.stores) * nest.target.memory.itemsize >= 12
    )
