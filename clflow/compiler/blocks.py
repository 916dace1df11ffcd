"""Lays a permutation out for the `blocks` skeleton, which transposes in a CPU's vector registers."""

from __future__ import annotations

import math

from clflow.compiler.permutation import Axis, Permutation, weighted_sum
from clflow.compiler.source import Kernel, Source
from clflow.compiler.target import Target
from clflow.ir.expr import BITS
from clflow.tensor import ceil_div

_LINE = 64
# Lines a multiple of this apart compete for the same few places in a second-level cache.
_CACHE_WAY = 64 << 10


def _length(axes: list[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def _groups(copy: Permutation, lanes: int, wanted: tuple[int, int]) -> tuple[list[Axis], list[Axis], list[Axis]]:
    """The axes that run on through the target, those that run on through the source, and the others."""
    across: list[Axis] = []
    along: list[Axis] = []
    rest = list(copy.axes)

    def extend(group: list[Axis], side: str, goal: float) -> None:
        while _length(group) < goal:
            axis = next((axis for axis in rest if getattr(axis, side) == _length(group)), None)
            if axis is None:
                return
            rest.remove(axis)
            group.append(axis)

    for across_goal, along_goal in ((2, 2), (lanes, lanes), wanted, (0, math.inf), (math.inf, 0)):
        extend(across, "target", across_goal)
        extend(along, "source", along_goal)
    return across, along, rest


def blocks(copy: Permutation, target: Target) -> Kernel | None:
    """None unless both sides have runs of at least one register, on different axes."""
    copy = copy.widened(8)
    lanes = 16 // copy.source_size
    # Crowded runs evict each other's prefetched lines, so each is read for longer at a time.
    crowded = copy.axes[0].source * copy.source_size % _CACHE_WAY == 0
    wanted = max(target.tuning.line_bytes // copy.target_size, lanes), _LINE * (4 if crowded else 1) // copy.source_size
    across, along, rest = _groups(copy, lanes, wanted)
    lengths = _length(across), _length(along)
    if min(lengths) < lanes:
        return None
    sides = [min(goal, 1 << (length.bit_length() - 1)) for goal, length in zip(wanted, lengths)]
    # An item reads long runs, and takes as many of them as make up about 256 KB.
    item_along = min(16384 // copy.source_size, ceil_div(lengths[1], sides[1]) * sides[1])
    item_across = ceil_div(262144 // copy.source_size, item_along * sides[0]) * sides[0]
    starts = [lengths[0], copy.target_offset, *(axis.target for axis in along + rest)]
    streaming = (
        math.prod(axis.size for axis in copy.axes) * copy.target_size >= target.stream_from
        and not copy.target.borrowed
        and math.gcd(sides[0], *starts) * copy.target_size % max(_LINE, lanes * copy.target_size) == 0
    )

    source = Source(target, copy.target, copy.magnitude)
    copy.write_map(source, lanes)
    vectors = [f"{BITS[size]}{lanes}" for size in (copy.source_size, copy.target_size)]
    source.define(
        LANES=lanes, ACROSS=sides[0], ALONG=sides[1], AHEAD=sides[1] * (1 if crowded else 2), STREAMING=int(streaming)
    )
    source.define(VECTOR=vectors[0], LOOSE_VECTOR=f"loose_{vectors[0]}")
    source.define(TARGET_VECTOR=vectors[1], LOOSE_TARGET_VECTOR=f"loose_{vectors[1]}")
    source.define_sizes(
        ACROSS_LENGTH=lengths[0], ALONG_LENGTH=lengths[1], ITEM_ACROSS=item_across, ITEM_ALONG=item_along
    )
    for side, number, group in (("source", "across", across), ("target", "along", along)):
        lines, digits = source.digits(number, [axis.size for axis in group])
        offset = weighted_sum(source, number, digits, [getattr(axis, side) for axis in group])
        source.function("idx", f"{side}_offset", f"const idx {number}", [*lines, f"return {offset};"])
    counts = [
        ceil_div(lengths[1], item_along),
        ceil_div(lengths[0], item_across),
        *(axis.size for axis in rest),
    ]
    lines, digits = source.digits("item", counts)
    lines += [
        f"*along = {digits[0]} * ITEM_ALONG;",
        f"*across = {digits[1]} * ITEM_ACROSS;",
        f"*from = {weighted_sum(source, 'from', digits[2:], [axis.source for axis in rest], copy.source_offset)};",
        f"*to = {weighted_sum(source, 'to', digits[2:], [axis.target for axis in rest], copy.target_offset)};",
    ]
    source.function("void", "item_start", "const idx item, idx *from, idx *to, idx *across, idx *along", lines)
    return source.finish("blocks", math.prod(counts), 1)
