"""Lays a permutation out for the `tile` skeleton, which goes through a GPU's local memory."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace

import numpy as np

from clflow.compiler import boxes
from clflow.compiler.boxes import SECTOR, Sharing, Side
from clflow.compiler.permutation import Axis, Permutation
from clflow.compiler.source import Kernel, Source
from clflow.compiler.target import Target
from clflow.ir.expr import breathe
from clflow.tensor import Shape, ceil_div

_MAX_STEPS = 32


def packing(copy: Permutation) -> int:
    """The side of the square blocks in which small elements can move as 32-bit words, or 1."""
    pack, along = 4 // copy.source_size, copy.source_order()[0]
    crosses = along != 0 and (copy.axes[0].target, copy.axes[along].source) == (1, 1)
    plain = copy.source.aligned and copy.target.aligned and not copy.change
    return pack if pack > 1 and plain and crosses and copy.common_factor(along, 0) % pack == 0 else 1


def _as_words(copy: Permutation, pack: int) -> tuple[Permutation, int, int]:
    """The permutation of those blocks, and the distance between a block's words in the source and the target."""
    along = copy.source_order()[0]
    axes = tuple(
        Axis(size // pack, source, target) if at in (0, along) else Axis(size, source // pack, target // pack)
        for at, (size, source, target) in enumerate(copy.axes)
    )
    words = replace(copy, axes=axes, source_size=4, target_size=4)
    words = replace(words, source_offset=copy.source_offset // pack, target_offset=copy.target_offset // pack)
    return words, copy.axes[0].source // pack, copy.axes[along].target // pack


def _cost(box: Shape, reader: Side, writer: Side, items: int, steps: int) -> float:
    """The weights were fitted to the timings of 3,000 boxes, over 120 random permutations, on an NVIDIA H100."""
    breathe()
    fill = math.prod(box) / (items * steps)
    overlap = math.prod(ceil_div(size, side) * side / size for size, side in zip(reader.sizes, box)) - 1
    read, written = (side.run(box)[0] * side.element_bytes for side in (reader, writer))
    if reader.aligned and writer.aligned and read % SECTOR == written % SECTOR == 0:
        return overlap + 20 / read + 24 / written + 0.15 / fill
    # Writing part of a sector, at the end of each run, costs the most. The other part should follow soon, so
    # a half-empty tile does better than a full one.
    idle = items / math.prod(writer.share(box, items).counts) - 1
    return 1.6 * overlap + 3.5 / read + (10 / read) ** 2 + 100 / written + 0.33 / fill + 1.8 * fill + 0.3 * idle


def _local_strides(box: Shape, reader: Side, writer: Side, phases: list[Sharing], room: int) -> list[int]:
    """The tile has the source's order, padded so that few items of a phase meet in one memory bank."""
    axes = [axis for axis in writer.order if box[axis] > 1 and axis != reader.order[0]][:2]
    layouts = []
    for pads in itertools.product(range(4), repeat=len(axes)):
        breathe()
        strides, size = [0] * len(box), 1
        for axis in reader.order:
            strides[axis] = size + dict(zip(axes, pads)).get(axis, 0) * max(4 // reader.element_bytes, 1)
            size = strides[axis] * box[axis]
        if size <= room:
            layouts.append(strides)
    return min(layouts, key=lambda own: sum(boxes.conflicts(each.items(own), reader.element_bytes) for each in phases))


def tile(copy: Permutation, target: Target) -> Kernel | None:
    """None if the device has too little local memory."""
    pack, items = packing(copy), target.group
    copy, source_pitch, target_pitch = _as_words(copy, pack) if pack > 1 else (copy, 0, 0)
    most = min(target.tuning.tile_bytes, target.local_bytes * 2 // 3) // (items * copy.source_size * pack)
    most = min(1 << max(most.bit_length() - 1, 0), _MAX_STEPS)
    room = items * most * 9 // 8 + 8
    if room * copy.source_size * pack > target.local_bytes:
        return None
    reader, writer = boxes.sides_of(copy)
    found = sorted(boxes.candidates(reader, writer, items * most), key=lambda b: _cost(b, reader, writer, items, most))
    box = next(box for box in found if all(side.share(box, items).step_count <= most for side in (reader, writer)))
    reading, writing = reader.share(box, items), writer.share(box, items)
    local = _local_strides(box, reader, writer, [reading, writing], room)

    source = Source(target, copy.target, copy.magnitude)
    copy.write_map(source)
    source.define(PACK=pack, TILE_SIZE=room, MOST_STEPS=most, BURST=min(max(most // 8, 1), 4))
    places = []
    for name, phase, strides in (
        ("SOURCE", reading, reader.strides),
        ("PUT", reading, local),
        ("GET", writing, local),
        ("TARGET", writing, writer.strides),
    ):
        steps = phase.steps(strides)
        boxes.define_steps(source, f"{name}_STEPS", steps - steps.min(), most)
        places.append(boxes.padded(phase.items(strides) + steps.min(), items))
    boxes.define_table(source, "PLACES", np.stack(places, axis=1))
    source.define_sizes(LOAD_ITEMS=math.prod(reading.counts), LOADS=reading.step_count, PUTS=reading.step_count)
    source.define_sizes(STORE_ITEMS=math.prod(writing.counts), STORES=writing.step_count)
    source.define_sizes(SOURCE_PITCH=source_pitch, TARGET_PITCH=target_pitch)
    lead = next((at for at, axis in enumerate(copy.axes) if box[at] < axis.size), 0)
    return source.finish("tile", boxes.define_box_start(source, copy, box, box, lead) * items, items)
