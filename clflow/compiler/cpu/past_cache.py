"""Decides which of a CPU's stores bypass the cache, and so spare it reading the lines that they replace.

Rows that are written alternately, such as planes, must get whole lines each time. On Intel's cores, lines filled
piecemeal among others take up to eight times as long as they would through the cache.
"""

from __future__ import annotations

import math

from clflow.compiler.nest import Nest
from clflow.compiler.target import CACHE_LINE, Target
from clflow.ir.values import Within


def _pitches(nest: Nest) -> list[int]:
    return [factor for loop, factor in nest.target.offset.terms if loop is not nest.loops[0]]


def _large_and_aligned(nest: Nest, target: Target, width: int) -> bool:
    memory, lane = nest.target.memory, nest.loops[0]
    return (
        width > 1
        and not (target.general or memory.borrowed)
        and nest.iterations * len(nest.stores) * memory.itemsize >= target.stream_from
        and lane.extent * nest.target.step(lane) >= 256
        and math.gcd(lane.extent, *_pitches(nest)) % width == 0
    )


def _vectors_in_lines(nest: Nest, width: int) -> int:
    """The fewest vectors of a row that fill whole lines, or 0 if some row does not start and end with a line."""
    lane, size = nest.loops[0], nest.target.memory.itemsize
    step, offsets = nest.target.step(lane), {store.offset.constant for store in nest.stores}
    starts = [offset for offset in offsets if offset - 1 not in offsets]
    if math.gcd(lane.extent * step // size, *_pitches(nest), *starts) * size % CACHE_LINE:
        return 0
    return CACHE_LINE // math.gcd(CACHE_LINE, width * step)


def vectors_together(nest: Nest, target: Target, width: int) -> int:
    """For `rows`: how many vectors of each row to make at once and send past the cache, or 0 to go through it."""
    lane = nest.loops[0]
    if nest.gathers or not _large_and_aligned(nest, target, width):
        return 0
    if len(nest.stores) * nest.target.memory.itemsize <= nest.target.step(lane):
        return 1
    count = _vectors_in_lines(nest, width)
    # At a border, all of those vectors would be made in single elements.
    borders = any(isinstance(expr, Within) and lane in expr.variables for expr in nest.expressions)
    return 0 if borders and count > 1 else count


def suits_tiles(nest: Nest, target: Target, width: int) -> bool:
    """For `transposing`, which writes one vector of a row at a time."""
    return _large_and_aligned(nest, target, width) and _vectors_in_lines(nest, width) == 1
