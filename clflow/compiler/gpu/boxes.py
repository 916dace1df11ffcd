"""What the `tile` and `sectors` skeletons share: each work-group moves one box of a permutation."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from clflow.compiler.codegen.copies import Tiling, define_box_start
from clflow.compiler.codegen.source import SourceWriter
from clflow.compiler.permutation import Permutation, by_stride
from clflow.ir.tensor import Array, Shape, ceil_div
from clflow.util.gil import yield_gil

# The bytes that a GPU's memory reads or writes as one.
SECTOR = 32
# The most boxes in a patch, along the target and along the source.
_PATCH = (64, 16)


def grid(positions: Sequence[Sequence[int]], strides: Sequence[int]) -> Array:
    """The offset of every combination of positions, with the first axis fastest."""
    offsets = np.zeros(1, np.int64)
    for along, stride in zip(positions, strides):
        offsets = (np.array(along)[:, None] * stride + offsets).reshape(-1)
    return offsets


class Sharing(NamedTuple):
    """A box's elements as items times steps. Items cover `counts` of each of `axes`, and steps the rest."""

    axes: Sequence[int]
    sides: Sequence[int]
    counts: Sequence[int]

    @property
    def step_count(self) -> int:
        return math.prod(map(ceil_div, self.sides, self.counts))

    def items(self, strides: Sequence[int]) -> Array:
        return grid([range(count) for count in self.counts], [strides[axis] for axis in self.axes])

    def steps(self, strides: Sequence[int]) -> Array:
        """Where the items do not divide an axis, the last step overlaps the one before."""
        starts = [[min(at, side - n) for at in range(0, side, n)] for side, n in zip(self.sides, self.counts)]
        return grid(starts, [strides[axis] for axis in self.axes])


def deal(sides: Sequence[int], items: int) -> list[int]:
    """How much of each side some items cover at once. They take the first sides, in even parts."""
    counts = []
    for side in sides:
        counts.append(ceil_div(side, ceil_div(side, items)))
        items = items // side if counts[-1] == side else 1
    return counts


@dataclass(frozen=True)
class CopySide:
    """The source or the target of a permutation."""

    sizes: Shape
    strides: Shape
    element_bytes: int

    @cached_property
    def order(self) -> list[int]:
        return by_stride(self.strides)

    @cached_property
    def aligned(self) -> bool:
        """Whether all rows start at the same place in a sector."""
        return all(self.strides[axis] * self.element_bytes % SECTOR == 0 for axis in self.order[1:])

    def run(self, box: Shape) -> tuple[int, int]:
        """The elements of the box that lie side by side, and how many axes they span."""
        length = box[self.order[0]]
        for count, (before, axis) in enumerate(itertools.pairwise(self.order), start=1):
            if box[before] < self.sizes[before] or self.strides[axis] != self.strides[self.order[0]] * length:
                return length, count
            length *= box[axis]
        return length, len(box)

    def span(self, box: Shape) -> int:
        return sum(abs(stride) * (side - 1) for stride, side in zip(self.strides, box))

    def share(self, box: Shape, items: int) -> Sharing:
        sides = [box[axis] for axis in self.order]
        return Sharing(self.order, sides, deal(sides, items))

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


def sides_of(copy: Permutation) -> tuple[CopySide, CopySide]:
    sizes, source_strides, target_strides = zip(*copy.axes)
    return CopySide(sizes, source_strides, copy.source_size), CopySide(sizes, target_strides, copy.target_size)


def grain_of(copy: Permutation) -> int:
    """The source's elements that an item fetches as one word. Singly, too few small ones would be in flight."""
    reader = sides_of(copy)[0]
    in_words = copy.source.aligned and reader.strides[reader.order[0]] == 1 and reader.run(reader.sizes)[0] >= 4
    return max(4 // copy.source_size, 1) if in_words else 1


def last_start(copy: Permutation, box: Shape) -> int:
    """Where in the source the box starts that reaches its end."""
    return copy.source_offset + sum(max(axis.source, 0) * (axis.size - side) for axis, side in zip(copy.axes, box))


def candidates(reader: CopySide, writer: CopySide, capacity: int) -> list[Shape]:
    """Boxes of up to `capacity` elements, with runs of many lengths on each side, whose offsets fit 32 bits."""
    runs = {round(2 ** (half // 2) * (1.5 if half % 2 else 1)) for half in range(2 * capacity.bit_length())}
    choices = [{side.reaching(run) for run in runs} for side in (reader, writer)]
    found = []
    for box in sorted({tuple(map(max, *pair)) for pair in itertools.product(*choices)}):
        yield_gil()
        if math.prod(box) <= capacity and max(reader.span(box), writer.span(box)) < 1 << 30:
            found.append(box)
    return found


def conflicts(offsets: Array, element_bytes: int) -> float:
    """The cycles that the first items take on 32 banks of 4 bytes, for each cycle that they would take at best."""
    bank_bytes = max(element_bytes, 4)
    banks, words = 128 // bank_bytes, (offsets[:128] * element_bytes // bank_bytes).tolist()
    cycles = []
    for at in range(0, len(words), banks):
        hits = [word % banks for word in set(words[at : at + banks])]
        cycles.append(max(map(hits.count, set(hits))))
    return sum(cycles) / len(cycles)


def padded(offsets: Array, length: int) -> Array:
    return np.pad(offsets, (0, length - len(offsets)), "edge")


def box_counts(sizes: Shape, box: Shape, advances: Shape) -> list[int]:
    return [ceil_div(size - side, advance) + 1 for size, side, advance in zip(sizes, box, advances)]


def place_boxes(source: SourceWriter, copy: Permutation, box: Shape, advances: Shape, lead: int) -> int:
    """Define where each box lies, and return the number of groups. Boxes are `advances` apart.

    Two neighbouring boxes share the memory sectors at their edge, which are fetched or written once if both
    run while those are cached. So boxes go in patches: a few along the axis `lead`, then a few along the source.
    """
    counts = box_counts(tuple(axis.size for axis in copy.axes), box, advances)
    second = next((at for at in copy.source_order() if counts[at] > 1), 0)
    order = list(dict.fromkeys([lead, second, *range(len(box))]))
    patch = [ceil_div(counts[at], ceil_div(counts[at], most)) for at, most in zip(order, _PATCH)]
    sizes = [*patch, *(ceil_div(counts[at], inner) for at, inner in zip(order, [*patch, *[1] * len(box)]))]
    tilings = [Tiling(at, counts[at], advances[at], copy.axes[at].size - box[at]) for at in order]
    define_box_start(source, copy, tilings, patch, sizes)
    return math.prod(sizes)
