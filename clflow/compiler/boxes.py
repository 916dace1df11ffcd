"""Chooses the box that a work-group of the `tile` skeleton moves, and shares its elements among the items."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clflow.ir.expr import breathe
from clflow.tensor import Array, Shape, ceil_div


class Sharing(NamedTuple):
    """A box's elements as items times steps. On each axis, items cover `counts`, and steps add `starts`."""

    order: Sequence[int]
    counts: Shape
    starts: tuple[Shape, ...]

    def item_offsets(self, strides: Sequence[int]) -> Array:
        return self._offsets([range(count) for count in self.counts], strides)

    def step_offsets(self, strides: Sequence[int]) -> Array:
        return self._offsets(self.starts, strides)

    def _offsets(self, positions: Sequence[Sequence[int]], strides: Sequence[int]) -> Array:
        offsets = np.zeros(1, np.int64)
        for axis in self.order:
            offsets = (np.array(positions[axis])[:, None] * strides[axis] + offsets).reshape(-1)
        return offsets


def _counts(box: Shape, order: Sequence[int], items: int) -> list[int]:
    counts = [1] * len(box)
    for axis in order:
        counts[axis] = ceil_div(box[axis], ceil_div(box[axis], items))
        items = items // counts[axis] if counts[axis] == box[axis] else 1
    return counts


def _steps(box: Shape, order: Sequence[int], items: int) -> int:
    return math.prod(map(ceil_div, box, _counts(box, order, items)))


def share(box: Shape, order: Sequence[int], items: int) -> Sharing:
    """Items take the fastest axes of `order`. Where they do not divide an axis, the last step overlaps."""
    counts = _counts(box, order, items)
    starts = tuple(tuple(min(at, side - count) for at in range(0, side, count)) for side, count in zip(box, counts))
    return Sharing(order, tuple(counts), starts)


def _reaching(sizes: Shape, order: Sequence[int], run: int) -> Shape:
    """The smallest box that covers the tensor evenly and has runs of about `run` elements in `order`."""
    box = [1] * len(sizes)
    for axis in order:
        if run < sizes[axis]:
            # A round side keeps runs aligned, which is worth a little overlap.
            round_side = run & (run - 1) == 0 and -sizes[axis] % run * 16 <= sizes[axis]
            box[axis] = run if round_side else ceil_div(sizes[axis], ceil_div(sizes[axis], run))
            break
        box[axis], run = sizes[axis], round(run / sizes[axis])
    return tuple(box)


def _run(box: Shape, sizes: Shape, order: Sequence[int]) -> int:
    run = 1
    for axis in order:
        run *= box[axis]
        if box[axis] < sizes[axis]:
            break
    return run


def choose_box(
    sizes: Shape, orders: Sequence[Sequence[int]], word_bytes: Sequence[int], items: int, steps: int
) -> Shape:
    """`orders` and `word_bytes` are the source's, then the target's."""
    capacity = items * steps
    runs = {round(2 ** (half // 2) * (1.5 if half % 2 else 1)) for half in range(2 * capacity.bit_length())}
    choices = [sorted({_reaching(sizes, order, run) for run in runs}) for order in orders]
    best, lowest = (1,) * len(sizes), math.inf
    for pair in itertools.product(*choices):
        breathe()
        box = tuple(map(max, *pair))
        if math.prod(box) > capacity:
            continue
        overlap = math.prod(ceil_div(size, side) * side / size for size, side in zip(sizes, box))
        # Each run wastes part of a memory sector at its ends, and a part-written sector costs the most.
        read, written = (_run(box, sizes, order) * size for order, size in zip(orders, word_bytes))
        cost = math.sqrt(overlap) * (2 + 32 / read + 48 / written + 0.25 * capacity / math.prod(box))
        if cost < lowest and all(_steps(box, order, items) <= steps for order in orders):
            best, lowest = box, cost
    return best


def local_strides(box: Shape, reading: Sharing, writing: Sharing, word_bytes: int, room: int) -> list[int]:
    """The tile's layout: the source's order, padded so that few items of a phase meet in one memory bank."""
    padded = [axis for axis in writing.order if box[axis] > 1 and axis != reading.order[0]][:2]
    best, lowest = [], math.inf
    for pads in itertools.product(range(4), repeat=len(padded)):
        breathe()
        strides, size = [0] * len(box), 1
        for axis in reading.order:
            strides[axis] = size + dict(zip(padded, pads)).get(axis, 0) * max(4 // word_bytes, 1)
            size = strides[axis] * box[axis]
        cost = sum(_conflicts(phase.item_offsets(strides), word_bytes) for phase in (reading, writing))
        if size <= room and cost < lowest:
            best, lowest = strides, cost
    return best


def _conflicts(offsets: Array, word_bytes: int) -> int:
    """The turns that the first items take on 32 banks of 4 bytes, where one turn serves 128 bytes."""
    bank_bytes = max(word_bytes, 4)
    banks, words = 128 // bank_bytes, (offsets[:128] * word_bytes // bank_bytes).tolist()
    turns = 0
    for at in range(0, len(words), banks):
        hits = [word % banks for word in set(words[at : at + banks])]
        turns += max(map(hits.count, set(hits)))
    return turns
