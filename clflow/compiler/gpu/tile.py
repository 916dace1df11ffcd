"""Lays a permutation out for the `tile` skeleton, which goes through a GPU's local memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from clflow.compiler.codegen import copies
from clflow.compiler.codegen.source import SourceWriter
from clflow.compiler.gpu import boxes
from clflow.compiler.gpu.boxes import SECTOR, CopySide, Sharing
from clflow.compiler.kernel import Kernel
from clflow.compiler.permutation import CopyAxis, Permutation
from clflow.compiler.target import Target
from clflow.ir.tensor import Shape, ceil_div
from clflow.util.gil import yield_gil

_MAX_STEPS = 32


def packing(copy: Permutation) -> int:
    """The side of the square blocks in which small elements can move as 32-bit words, or 1."""
    pack, along = 4 // copy.source_size, copy.source_order()[0]
    crosses = along != 0 and (copy.axes[0].target, copy.axes[along].source) == (1, 1)
    plain = copy.source.aligned and copy.target.aligned and not copy.change
    # A block's words go to different rows, so no store can run on from the end of a short, ragged one.
    row = abs(copy.axes[along].target) * copy.target_size
    tidy = row >= 256 or row % SECTOR == 0 or SECTOR % row == 0
    return pack if pack > 1 and plain and crosses and tidy and copy.common_factor(along, 0) % pack == 0 else 1


def _as_words(copy: Permutation, pack: int) -> tuple[Permutation, int, int]:
    """The permutation of those blocks, and the distance between a block's words in the source and the target."""
    along = copy.source_order()[0]
    axes = tuple(
        CopyAxis(size // pack, source, target) if at in (0, along) else CopyAxis(size, source // pack, target // pack)
        for at, (size, source, target) in enumerate(copy.axes)
    )
    words = replace(copy, axes=axes, source_size=4, target_size=4)
    words = replace(words, source_offset=copy.source_offset // pack, target_offset=copy.target_offset // pack)
    return words, copy.axes[0].source // pack, copy.axes[along].target // pack


def _cost(box: Shape, reader: CopySide, writer: CopySide, items: int, steps: int) -> float:
    """The weights were fitted to the timings of 3,000 boxes, over 120 random permutations, on an NVIDIA H100."""
    yield_gil()
    fill = math.prod(box) / (items * steps)
    overlap = math.prod(ceil_div(size, side) * side / size for size, side in zip(reader.sizes, box)) - 1
    read, written = (side.run(box)[0] * side.element_bytes for side in (reader, writer))
    if reader.aligned and writer.aligned and read % SECTOR == written % SECTOR == 0:
        return overlap + 20 / read + 24 / written + 0.15 / fill
    # Writing part of a sector, at the end of each run, costs the most. The other part should follow soon, so
    # a half-empty tile does better than a full one.
    idle = items / math.prod(writer.share(box, items).counts) - 1
    return 1.6 * overlap + 3.5 / read + (10 / read) ** 2 + 100 / written + 0.33 / fill + 1.8 * fill + 0.3 * idle


def _fetching(reader: CopySide, box: Shape, items: int, grain: int) -> Sharing:
    """How items share the loads. With a `grain`, the first axis counts the aligned words that cover each run."""
    if grain == 1:
        return reader.share(box, items)
    length, spanned = reader.run(box)
    axes = [reader.order[0], *reader.order[spanned:]]
    # A run may start anywhere in a word, so it can touch one more than it fills.
    sides = [ceil_div(length - 1, grain) + 1, *(box[axis] for axis in axes[1:])]
    return Sharing(axes, sides, boxes.deal(sides, items))


def _layout(box: Shape, reader: CopySide, grain: int, pads: Mapping[int, int]) -> tuple[list[int], int]:
    """Strides in the local tile, which has the source's order, and its size.

    When words are fetched, each run lies in the tile as it does in its words, with room for their spare ends.
    """
    strides, size = [0] * len(box), 1
    spanned, spare = (reader.run(box)[1], 3 * grain) if grain > 1 else (0, 0)
    for at, axis in enumerate(reader.order):
        size += spare * (at == spanned)
        if at >= spanned and box[axis] > 1:
            size += pads.get(axis, 0) * max(4 // reader.element_bytes, 1)
            size += (reader.strides[axis] - size) % grain
        strides[axis] = size
        size *= box[axis]
    return strides, size + spare


def _in_words(strides: Sequence[int], reader: CopySide, grain: int) -> list[int]:
    return [stride * (grain if axis == reader.order[0] else 1) for axis, stride in enumerate(strides)]


def _local_strides(box: Shape, reader: CopySide, writer: CopySide, items: int, grain: int, room: int) -> list[int]:
    """The tile's layout, padded so that few items of a phase meet in one memory bank."""
    axes = [axis for axis in writer.order if box[axis] > 1 and axis != reader.order[0]][:2]
    reading, writing = _fetching(reader, box, items, grain), writer.share(box, items)

    def conflicts(strides: list[int]) -> float:
        yield_gil()
        phases = reading.items(_in_words(strides, reader, grain)), writing.items(strides)
        return sum(boxes.conflicts(offsets, reader.element_bytes) for offsets in phases)

    pads = itertools.product(range(4), repeat=len(axes))
    layouts = (_layout(box, reader, grain, dict(zip(axes, each))) for each in pads)
    return min((strides for strides, size in layouts if size <= room), key=conflicts)


def tile(copy: Permutation, target: Target) -> Kernel | None:
    """None if the device has too little local memory."""
    pack, items = packing(copy), target.group
    copy, source_pitch, target_pitch = _as_words(copy, pack) if pack > 1 else (copy, 0, 0)
    (reader, writer), grain = boxes.sides_of(copy), boxes.grain_of(copy)
    stores = min(target.tuning.tile_bytes, target.local_bytes * 2 // 3) // (items * copy.source_size * pack)
    stores = min(1 << max(stores.bit_length() - 1, 0), _MAX_STEPS * min(grain, 2))
    loads = stores if grain == 1 else max(stores * 3 // 2 // grain, 1)
    room = items * stores * (10 if grain > 1 else 9) // 8 + 32
    if room * copy.source_size * pack > target.local_bytes:
        return None
    found = boxes.candidates(reader, writer, items * stores)
    box = next(
        box
        for box in sorted(found, key=lambda box: _cost(box, reader, writer, items, stores))
        if _fetching(reader, box, items, grain).step_count <= loads
        and writer.share(box, items).step_count <= stores
        and _layout(box, reader, grain, {})[1] <= room
    )
    reading, writing = _fetching(reader, box, items, grain), writer.share(box, items)
    local = _local_strides(box, reader, writer, items, grain, room)

    source = SourceWriter(target, copy.target, copy.magnitude)
    copies.define_map(source, copy)
    source.define(PACK=pack, GRAIN=grain, TILE_SIZE=room)
    places = []
    for name, phase, strides, most in (
        ("SOURCE", reading, _in_words(reader.strides, reader, grain), loads),
        ("PUT", reading, _in_words(local, reader, grain), loads),
        ("GET", writing, local, stores),
        ("TARGET", writing, writer.strides, stores),
    ):
        steps = phase.steps(strides)
        copies.define_steps(source, f"{name}_STEPS", boxes.padded(steps - steps.min(), most))
        places.append(boxes.padded(phase.items(strides) + steps.min(), items))
    copies.define_table(source, "PLACES", np.stack(places, axis=1))
    for name, phase, most in (("LOAD", reading, loads), ("STORE", writing, stores)):
        source.define(**{f"MOST_{name}S": most, f"{name}_BURST": math.gcd(most, max(stores // 8, 1), 4)})
        source.define_sizes(**{f"{name}_ITEMS": math.prod(phase.counts), f"{name}S": phase.step_count})
    source.define_sizes(PUTS=reading.step_count, SOURCE_PITCH=source_pitch, TARGET_PITCH=target_pitch)
    if grain > 1:
        end = copy.source_offset + sum(max(axis.source, 0) * (axis.size - 1) for axis in copy.axes) + 1
        source.define_sizes(SOURCE_END=end, LAST_WITH_ROOM=boxes.last_start(copy, box) - 2 * grain)
    lead = next((at for at, axis in enumerate(copy.axes) if box[at] < axis.size), 0)
    return source.finish("tile", boxes.place_boxes(source, copy, box, box, lead) * items, items)
