"""Lays a permutation out for the `blocks` skeleton, which transposes in a CPU's vector registers."""

from __future__ import annotations

import math

from clflow.compiler.codegen import copies
from clflow.compiler.codegen.source import SourceWriter
from clflow.compiler.kernel import Kernel
from clflow.compiler.permutation import CopyAxis, Permutation
from clflow.compiler.target import CACHE_LINE, Target
from clflow.ir.tensor import ceil_div
from clflow.ir.types import Type

# The block of a tensor that fits the outer caches, which needs no long runs and can stay in the innermost.
_SMALL_BLOCK_BYTES = 16384
# Enough to share among the cores. Each pays for one block whose reads and writes do not overlap.
_ITEMS = 32


def _length(axes: list[CopyAxis]) -> int:
    return math.prod(axis.size for axis in axes)


def _groups(
    copy: Permutation, lanes: int, wanted: tuple[int, int]
) -> tuple[list[CopyAxis], list[CopyAxis], list[CopyAxis]]:
    """The axes that run on through the target, those that run on through the source, and the others."""
    across: list[CopyAxis] = []
    along: list[CopyAxis] = []
    rest = list(copy.axes)

    def extend(group: list[CopyAxis], side: str, goal: float) -> None:
        while _length(group) < goal:
            axis = next((axis for axis in rest if getattr(axis, side) == _length(group)), None)
            if axis is None:
                return
            rest.remove(axis)
            group.append(axis)

    for across_goal, along_goal in ((2, 2), (lanes, 2 * lanes), wanted, (0, math.inf), (math.inf, 0)):
        extend(across, "target", across_goal)
        extend(along, "source", along_goal)
    return across, along, rest


def _side(length: int, most: int, unit: int) -> int:
    """A multiple of `unit`, near `most` or under it, that covers `length` with little overlap."""
    count = ceil_div(length, max(min(most, length) // unit, 1) * unit)
    return ceil_div(length, count * unit) * unit


def blocks(copy: Permutation, target: Target) -> Kernel | None:
    """None unless the target has runs of 16 bytes of the source, and the source has runs of 32, on other axes."""
    copy, tuning = copy.forwards().widened(8), target.tuning
    lanes, elements = 16 // copy.source_size, math.prod(axis.size for axis in copy.axes)
    large = elements * copy.target_size >= target.stream_from
    block_bytes = tuning.block_bytes if large else min(tuning.block_bytes, _SMALL_BLOCK_BYTES)
    capacity = block_bytes // copy.source_size
    line = max(tuning.line_bytes // copy.target_size, lanes)
    across, along, rest = _groups(copy, lanes, (line, capacity // line))
    across_length, along_length = _length(across), _length(along)
    if across_length < lanes or along_length < 2 * lanes:
        return None
    unit = max(CACHE_LINE // copy.target_size, lanes)
    starts = [across_length, copy.target_offset, *(axis.target for axis in along + rest)]
    streaming = large and not copy.target.borrowed and math.gcd(*starts) % unit == 0
    along_side = _side(along_length, capacity // min(line, across_length), 2 * lanes)
    # The spare line keeps strips out of each other's places in the cache.
    pitch, buffer_size = along_side + CACHE_LINE // 16, block_bytes * 9 // 8 // 16 + 128
    most = min(capacity // along_side, buffer_size // pitch * lanes)
    across_side = _side(across_length, most, unit if streaming else lanes)
    counts = [ceil_div(along_length, along_side), ceil_div(across_length, across_side), *(axis.size for axis in rest)]
    batch = ceil_div(math.prod(counts), _ITEMS)

    source = SourceWriter(target, copy.target, 2 * copy.magnitude)
    copies.define_map(source, copy, lanes)
    copies.define_vectors(source, copy, lanes)
    source.define(LANES=lanes, STREAMING=streaming, SAME_SIZE=copy.source_size == copy.target_size)
    source.define(BUFFER_SIZE=buffer_size, LARGE=large)
    source.define_sizes(ACROSS=across_side, ALONG=along_side, PITCH=pitch, BATCH=batch, BLOCKS=math.prod(counts))
    source.define_sizes(LAST_ACROSS=across_length - across_side, LAST_ALONG=along_length - along_side)
    source.define_sizes(Type.U32, ZERO=0)
    copies.define_offsets(source, across, along)
    copies.define_block_start(source, copy, counts, rest)
    return source.finish("blocks", ceil_div(math.prod(counts), batch), 1)
