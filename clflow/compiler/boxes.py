"""Chooses the box that a work-group of the `tile` skeleton moves, and shares its elements among the items."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from clflow.ir.expr import breathe
from clflow.tensor import Array, Shape, ceil_div

_SECTOR = 32


class Sharing(NamedTuple):
    """A box's elements as items times steps: on each axis, fastest first, their positions add up."""

    axes: Sequence[int]
    items: list[list[int]]
    steps: list[list[int]]

    def offsets(self, positions: list[list[int]], strides: Sequence[int]) -> Array:
        offsets = np.zeros(1, np.int64)
        for axis, along in zip(self.axes, positions):
            offsets = (np.array(along)[:, None] * strides[axis] + offsets).reshape(-1)
        return offsets


@dataclass(frozen=True)
class Side:
    """The source or the target, and the phase of the kernel that runs through it."""

    sizes: Shape
    strides: Shape
    element_bytes: int
    items: int
    most_steps: int
    # The elements in the aligned word that an item fetches, if it does not fetch them singly.
    grain: int = 1

    @cached_property
    def order(self) -> list[int]:
        return sorted(range(len(self.sizes)), key=lambda axis: abs(self.strides[axis]) or math.inf)

    @cached_property
    def aligned(self) -> bool:
        """Whether every row starts on a sector."""
        return all(self.strides[axis] * self.element_bytes % _SECTOR == 0 for axis in self.order[1:])

    def run(self, box: Shape) -> tuple[int, int]:
        """The elements of the box that lie side by side, and how many axes they span."""
        length = box[self.order[0]]
        for count, (before, axis) in enumerate(itertools.pairwise(self.order), start=1):
            if box[before] < self.sizes[before] or self.strides[axis] != self.strides[self.order[0]] * length:
                return length, count
            length *= box[axis]
        return length, len(box)

    def _units(self, box: Shape) -> tuple[list[int], list[int], list[int]]:
        """The axes that are shared out, the fetches along each, and how many of those items make at once."""
        axes, units = self.order, [box[axis] for axis in self.order]
        if self.grain > 1:
            length, count = self.run(box)
            # A run may start anywhere in a word, so it can touch one more than it fills.
            axes, units = [axes[0], *axes[count:]], [ceil_div(length - 1, self.grain) + 1, *units[count:]]
        counts, left = [], self.items
        for unit in units:
            counts.append(ceil_div(unit, ceil_div(unit, left)))
            left = left // unit if counts[-1] == unit else 1
        return axes, units, counts

    def work(self, box: Shape) -> tuple[int, int]:
        """The items that are busy, and the steps that each takes."""
        _, units, counts = self._units(box)
        return math.prod(counts), math.prod(map(ceil_div, units, counts))

    def share(self, box: Shape) -> Sharing:
        """Items take the fastest axes. Where they do not divide one, the last step overlaps."""
        axes, units, counts = self._units(box)
        items, steps = [], []
        for at, (unit, count) in enumerate(zip(units, counts)):
            grain, last = (self.grain, self.run(box)[0] - 1) if at == 0 and self.grain > 1 else (1, unit - 1)
            items.append([min(item * grain, last) for item in range(count)])
            steps.append([min(step * grain, last - items[-1][-1]) for step in range(0, unit, count)])
        return Sharing(axes, items, steps)

    def reaching(self, run: int) -> Shape:
        """The smallest box that covers the tensor evenly and has runs of about `run` elements."""
        box = [1] * len(self.sizes)
        for axis in self.order:
            size = self.sizes[axis]
            if run < size:
                # A round side keeps runs aligned, which is worth a little overlap.
                round_side = run & (run - 1) == 0 and -size % run * 16 <= size
                box[axis] = run if round_side else ceil_div(size, ceil_div(size, run))
                break
            box[axis], run = size, round(run / size)
        return tuple(box)


def _layout(box: Shape, source: Side, pads: dict[int, int]) -> tuple[list[int], int]:
    """Strides in the local tile, which has the source's order, and its size.

    When words are fetched, each row lies in the tile as it does in its words, with room for their spare ends.
    """
    strides, grain = [0] * len(box), source.grain
    spanned, size = source.run(box)[1] if grain > 1 else 0, 1
    for at, axis in enumerate(source.order):
        size += 2 * (grain - 1) * (at == spanned)
        strides[axis] = size
        if at >= spanned and box[axis] > 1:
            size += pads.get(axis, 0) * max(4 // source.element_bytes, 1)
            strides[axis] = size = size + (source.strides[axis] - size) % grain
        size *= box[axis]
    return strides, size + 2 * grain


def _cost(box: Shape, source: Side, target: Side) -> float:
    """The weights were fitted to the timings of 3,000 boxes, over 120 random permutations, on an NVIDIA H100."""
    fill = math.prod(box) / (target.items * target.most_steps)
    overlap = math.prod(ceil_div(size, side) * side / size for size, side in zip(source.sizes, box)) - 1
    read, written = (side.run(box)[0] * side.element_bytes for side in (source, target))
    if source.aligned and target.aligned and read % _SECTOR == written % _SECTOR == 0:
        return overlap + 20 / read + 24 / written + 0.15 / fill
    # Writing part of a sector, at the end of each run, costs the most. The other part should follow soon, so
    # a half-empty tile does better than a full one.
    idle = target.items / target.work(box)[0] - 1
    return 1.6 * overlap + 3.5 / read + (10 / read) ** 2 + 100 / written + 0.33 / fill + 1.8 * fill + 0.3 * idle


def choose_box(source: Side, target: Side, room: int) -> Shape:
    """The cheapest box that both phases can cover, and that fits `room` elements of local memory."""
    capacity = target.items * target.most_steps
    runs = {round(2 ** (half // 2) * (1.5 if half % 2 else 1)) for half in range(2 * capacity.bit_length())}
    choices = [{side.reaching(run) for run in runs} for side in (source, target)]
    costs = {}
    for box in {tuple(map(max, *pair)) for pair in itertools.product(*choices)}:
        breathe()
        if math.prod(box) <= capacity:
            costs[box] = _cost(box, source, target)
    for box in sorted(costs, key=lambda box: (costs[box], box)):
        if (
            all(side.work(box)[1] <= side.most_steps for side in (source, target))
            and _layout(box, source, {})[1] <= room
        ):
            return box
    return (1,) * len(source.sizes)


def local_strides(box: Shape, source: Side, target: Side, room: int) -> list[int]:
    """The tile's layout, padded so that few items of a phase meet in one memory bank."""
    padded = [axis for axis in target.order if box[axis] > 1 and axis != source.order[0]][:2]
    phases = source.share(box), target.share(box)
    best, lowest = _layout(box, source, {})[0], math.inf
    for pads in itertools.product(range(4), repeat=len(padded)):
        breathe()
        strides, size = _layout(box, source, dict(zip(padded, pads)))
        cost = sum(_conflicts(phase.offsets(phase.items, strides), source.element_bytes) for phase in phases)
        if size <= room and cost < lowest:
            best, lowest = strides, cost
    return best


def _conflicts(offsets: Array, element_bytes: int) -> int:
    """The turns that the first items take on 32 banks of 4 bytes, where one turn serves 128 bytes."""
    bank_bytes = max(element_bytes, 4)
    banks, words = 128 // bank_bytes, (offsets[:128] * element_bytes // bank_bytes).tolist()
    turns = 0
    for at in range(0, len(words), banks):
        hits = [word % banks for word in set(words[at : at + banks])]
        turns += max(map(hits.count, set(hits)))
    return turns
