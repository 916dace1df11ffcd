"""Lays a permutation out for the `sectors` skeleton."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from clflow.compiler.codegen import copies
from clflow.compiler.codegen.source import SourceWriter
from clflow.compiler.gpu import boxes, margins, sectors
from clflow.compiler.gpu.boxes import CopySide, Sharing
from clflow.compiler.gpu.sectors import SectorBox, Tile
from clflow.compiler.kernel import Kernel
from clflow.compiler.permutation import Masked, Permutation
from clflow.compiler.target import Target
from clflow.ir.signature import reach
from clflow.ir.tensor import Array, Shape, ceil_div
from clflow.util.gil import yield_gil

_MAX_STEPS = 24
# The words of small elements that an item has in flight.
_BURST_WORDS = 10
# The most boxes whose local tile is worked out, to see how often items would meet in a memory bank.
_FINALISTS = 6


class _Budget(NamedTuple):
    """An item fetches `grain` elements at each of about `steps` steps, and has code for the `most`.

    The steps of a `burst` share one test if elements come singly, and are in flight together if they come in words.
    """

    grain: int
    steps: int
    burst: int
    most: int


class _Loading(NamedTuple):
    """Each item fetches `grain` neighbours at a step, from a `stretch` of elements that lie side by side."""

    sharing: Sharing
    stretch: int
    grain: int

    @property
    def item_count(self) -> int:
        return math.prod(self.sharing.counts) // self.stretch * ceil_div(self.stretch, self.grain)

    def places(self, strides: Shape, neighbour: int = 0) -> Array:
        """Each item's offset. The last item of a stretch steps back."""
        firsts = np.minimum(np.arange(0, self.stretch, self.grain), self.stretch - self.grain)
        return self.sharing.items(strides).reshape(-1, self.stretch)[:, firsts + neighbour].reshape(-1)


def _loading(reader: CopySide, box: SectorBox, items: int, grain: int) -> _Loading:
    yield_gil()
    sides, spanned = [box.sides[axis] for axis in reader.order], reader.run(box.sides)[1]
    counts = boxes.deal(sides[:spanned], items * grain)
    stretch = math.prod(counts)
    left = items // ceil_div(stretch, grain) if counts == sides[:spanned] else 1
    return _Loading(Sharing(reader.order, sides, counts + boxes.deal(sides[spanned:], left)), stretch, grain)


def _cost(box: SectorBox, loading: _Loading, reader: CopySide, writer: CopySide) -> float:
    """The weights were fitted to the timings of thousands of boxes, over random permutations, on an NVIDIA H100."""
    yield_gil()
    counts = boxes.box_counts(reader.sizes, box.sides, box.advances)
    # Per byte of the tensor: the groups, the loads, and the sectors that are written in parts.
    element_bytes = max(reader.element_bytes, writer.element_bytes)
    groups = math.prod(counts) / (math.prod(reader.sizes) * element_bytes)
    loads = groups * ceil_div(loading.item_count, 32) * 32 * loading.sharing.step_count
    ends = 1 / (writer.run(box.sides)[0] * writer.element_bytes * (counts[box.lead] if box.halo else 1))
    size, read = math.prod(box.sides) * element_bytes, reader.run(box.sides)[0] * reader.element_bytes
    if loading.grain > 1:
        return (630 + 0.11 * size) * groups + 0.09 * loads * loading.grain * element_bytes + 3.2 / read + 40 * ends
    # Larger boxes leave part-written sectors waiting longer, and fewer groups to hide each other's waits.
    return 1520 * groups + size / 50_000 + 0.2 * loads + 4.2 / read + 29 * ends


def _choose(copy: Permutation, items: int, budget: _Budget) -> tuple[SectorBox, _Loading, Tile] | None:
    grain, steps, _, most = budget
    (reader, writer), capacity = boxes.sides_of(copy), items * grain * steps
    ways = []
    for sides in boxes.candidates(reader, writer, capacity):
        for box in sectors.with_and_without_halo(sides, writer):
            loading = _loading(reader, box, items, grain)
            if loading.sharing.step_count <= most and loading.stretch >= grain:
                ways.append((_cost(box, loading, reader, writer), box, loading))
    best, lowest = None, math.inf
    for cost, box, loading in sorted(ways)[:_FINALISTS]:
        if cost < lowest:
            tile = sectors.tile_for(box, writer, capacity, reader.order, loading.places)
            if cost + tile.cost < lowest:
                best, lowest = (box, loading, tile), cost + tile.cost
    return best


def _define_loads(
    source: SourceWriter, copy: Permutation, box: SectorBox, loading: _Loading, tile: Tile, most: int, padded: bool
) -> None:
    strides, grain, items = tuple(axis.source for axis in copy.axes), loading.grain, source.target.group
    reads, puts = loading.sharing.steps(strides), loading.sharing.steps(tile.strides)
    copies.define_table(source, "SOURCE_PLACES", boxes.padded(loading.places(strides) + reads.min(), items))
    places = [boxes.padded(loading.places(tile.strides, neighbour), items) for neighbour in range(grain)]
    copies.define_table(source, "PUT_PLACES", np.stack(places))
    reads -= reads.min()
    copies.define_steps(source, "SOURCE_STEPS", boxes.padded(reads, most))
    # Small elements' steps in the tile count in bytes.
    copies.define_steps(source, "PUT_STEPS", boxes.padded(puts * (copy.target_size if grain > 1 else 1), most))
    source.define_sizes(LOAD_ITEMS=loading.item_count, LOADS=len(reads), PUTS=len(reads))
    if grain > 1:
        copies.define_steps(source, "SHIFT_STEPS", boxes.padded(reads * copy.source_size % 4 * 8, most))
    if grain > 1 or padded:
        copies.define_table(source, "STEPS", np.stack([reads, puts], axis=1))
        (below, span), length = reach(box.sides, strides), copy.source.length
        source.define_sizes(FIRST_WITH_ROOM=below, LAST_WITH_ROOM=length + below - span - grain, SOURCE_LAST=length - 1)


def _budget(copy: Permutation, target: Target) -> _Budget:
    grain, size = boxes.grain_of(copy), max(copy.source_size, copy.target_size)
    if grain == 1:
        steps = min(sectors.tile_bytes(target) // (target.group * size), _MAX_STEPS)
        burst = 2 if steps > 6 else 1
        return _Budget(grain, steps, burst, ceil_div(steps * 7, 6 * burst) * burst)
    # Two words that start anywhere take three loads, where one takes two.
    reader = boxes.sides_of(copy)[0]
    if size == copy.source_size and reader.run(reader.sizes)[0] >= 2 * grain:
        grain *= 2
    steps = min(sectors.tile_bytes(target, small=True) // (target.group * grain * size), _MAX_STEPS)
    return _Budget(grain, steps, _BURST_WORDS // (grain * copy.source_size // 4 + 1), ceil_div(steps * 9, 8))


def sector_copy(copy: Permutation, target: Target, worst: float, masked: Masked | None = None) -> Kernel | None:
    """None unless the target's place within a vector is known, its fastest axis has no gaps, and the local tile
    costs no more than `worst`."""
    if not copy.target.aligned or copy.axes[0].target != 1:
        return None
    budget = _budget(copy, target)
    chosen = _choose(copy, target.group, budget)
    if chosen is None or chosen[2].cost > worst:
        return None
    box, loading, tile = chosen
    source = SourceWriter(target, copy.target, copy.magnitude)
    copies.define_map(source, copy)
    source.define(GRAIN=budget.grain, MOST_LOADS=budget.most, LOAD_BURST=budget.burst)
    _define_loads(source, copy, box, loading, tile, budget.most, bool(masked))
    if masked:
        margins.define(source, masked, box, tile)
    return sectors.finish(source, copy, box, tile)
