"""Lays out the copies whose target's rows are rows of the source too, for the `spans` and `patch` skeletons."""

from __future__ import annotations

import math

import numpy as np

from clflow.compiler.codegen import copies
from clflow.compiler.codegen.source import SourceWriter
from clflow.compiler.kernel import Kernel
from clflow.compiler.nest import Nest
from clflow.compiler.permutation import Masked, Permutation
from clflow.compiler.target import Target
from clflow.ir.access import Read
from clflow.ir.tensor import Array, ceil_div, dense_strides
from clflow.ir.values import Constant

_VECTOR = 16
# The fewest bytes in a row that is pasted in place. Whole words need no stores of single bytes, so they gain sooner.
_LEAST_PATCH, _LEAST_PATCH_OF_WORDS = 64, 36
# The most bytes in a pixel: the inner axes of a row, whose bounds go in a table.
_MOST_IN_PIXEL = 256


def _ranges(masked: Masked) -> list[range] | None:
    """What is copied of each axis, unless a bound ties several together."""
    ranges = [range(axis.size) for axis in masked.copy.axes]
    for steps, start, size in masked.bounds:
        if sorted(steps) != [0] * (len(steps) - 1) + [1]:
            return None
        at = steps.index(1)
        ranges[at] = range(max(ranges[at].start, -start), min(ranges[at].stop, size - start))
    return ranges if all(ranges) else None


def _row_rank(copy: Permutation) -> int:
    """How many axes make up a row. They have the same strides on both sides."""
    for rank, axis in enumerate(copy.axes):
        if axis.source != axis.target or axis.target * copy.target_size > _MOST_IN_PIXEL:
            return rank
    return len(copy.axes)


def _pattern(copy: Permutation, ranges: list[range]) -> Array:
    """From each byte of a pixel on, one bit for each of a vector's bytes that is copied."""
    wanted = np.zeros([axis.size for axis in reversed(copy.axes[: len(ranges)])], bool)
    wanted[tuple(slice(each.start, each.stop) for each in reversed(ranges))] = True
    flat = np.repeat(wanted.reshape(-1), copy.target_size)
    places = np.arange(len(flat))[:, None] + np.arange(_VECTOR)
    return np.asarray(flat[places % len(flat)] @ (1 << np.arange(_VECTOR)))


def _fits(nest: Nest, masked: Masked) -> bool:
    """Whether the target is a whole buffer, and the rest is a constant or lies in another just as it does there."""
    copy, rest = masked.copy, masked.rest
    dense = dense_strides([axis.size for axis in reversed(copy.axes)]) == tuple(a.target for a in reversed(copy.axes))
    alike = isinstance(rest, Read) and rest.memory.aligned and rest.offset is nest.target.offset
    aligned = copy.source.aligned and copy.target.aligned and copy.target_offset == 0
    return dense and aligned and not copy.change and (alike or isinstance(rest, Constant))


def _source(copy: Permutation, target: Target) -> SourceWriter:
    elements = max(copy.magnitude, copy.source.length, copy.target.length)
    source = SourceWriter(target, copy.target, 2 * elements * copy.target_size)
    copies.define_buffers(source, copy)
    return source


def spans(nest: Nest, masked: Masked, target: Target) -> Kernel | None:
    copy, ranges, rank = masked.copy, _ranges(masked), _row_rank(masked.copy)
    if not (ranges and rank and _fits(nest, masked)):
        return None
    size, last, span = copy.target_size, copy.axes[rank - 1], ranges[rank - 1]
    pixel, total = last.target * size, math.prod(axis.size for axis in copy.axes) * size
    if last.size * pixel < _VECTOR:
        return None

    source = _source(copy, target)
    copies.define_rows(source, copy, rank, ranges[rank:])
    copies.define_rest(source, masked.rest)
    # Across a narrow gap, one vector can take from two rows.
    source.define(ROWS=1 if (last.size - len(span)) * pixel >= _VECTOR - 1 else 2)
    source.define_sizes(SPAN_START=span.start * pixel, SPAN_END=span.stop * pixel)
    source.define_sizes(TARGET_BYTES=total)
    if any(len(each) < axis.size for each, axis in zip(ranges[: rank - 1], copy.axes)):
        copies.define_table(source, "PATTERN", _pattern(copy, ranges[: rank - 1]))
        copies.define_quotient(source, "PIXEL", pixel)
    copies.define_quotient(source, "ROW", last.size * pixel)
    return source.finish("spans", ceil_div(total, _VECTOR), target.group)


def patch(copy: Permutation, target: Target) -> Kernel | None:
    """For long rows with gaps between them in the target."""
    (row, *others), size = copy.axes, copy.target_size
    plain = copy.source.aligned and copy.target.aligned and not copy.change and (row.source, row.target) == (1, 1)
    least = _LEAST_PATCH if size < 4 else _LEAST_PATCH_OF_WORDS
    if not (plain and others and row.size * size >= least and others[0].target != row.size):
        return None
    source, slots = _source(copy, target), ceil_div(row.size * size + _VECTOR - size, _VECTOR)
    items = slots * math.prod(axis.size for axis in others)
    copies.define_row_starts(source, copy)
    copies.define_quotient(source, "ROW", slots * _VECTOR)
    source.define_sizes(ITEMS=items, SPAN_BYTES=row.size * size, TARGET_BYTES=copy.target.length * size)
    return source.finish("patch", items, target.group)
