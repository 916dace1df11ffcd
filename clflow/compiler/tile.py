"""Lays a permutation out for the `tile` skeleton, which goes through a GPU's local memory."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from clflow.compiler import boxes
from clflow.compiler.permutation import Axis, Permutation, weighted_sum
from clflow.compiler.source import Kernel, Source
from clflow.compiler.target import Target
from clflow.ir.expr import Memory
from clflow.tensor import Array, Shape, ceil_div

_MAX_STEPS = 32


def _as_words(copy: Permutation) -> tuple[Permutation, int, int, int]:
    """Small elements regrouped into square blocks of 32-bit words, where both sides' alignment allows.

    Also gives the words in a block, and the distance between them in the source and in the target.
    """
    pack, along = 4 // copy.source_size, copy.source_order()[0]
    if (
        pack < 2
        or copy.change
        or along == 0
        or (copy.axes[0].target, copy.axes[along].source) != (1, 1)
        or copy.common_factor(along, 0) % pack
    ):
        return copy, 1, 0, 0
    axes = tuple(
        Axis(size // pack, source, target) if at in (0, along) else Axis(size, source // pack, target // pack)
        for at, (size, source, target) in enumerate(copy.axes)
    )
    words = replace(copy, axes=axes, source_size=4, target_size=4)
    words = replace(words, source_offset=copy.source_offset // pack, target_offset=copy.target_offset // pack)
    return words, pack, copy.axes[0].source // pack, copy.axes[along].target // pack


def tile(copy: Permutation, target: Target) -> Kernel | None:
    """None if offsets inside a box would not fit 32 bits."""
    pack, source_pitch, target_pitch = 1, 0, 0
    if copy.source.aligned and copy.target.aligned:
        copy, pack, source_pitch, target_pitch = _as_words(copy.widened(16))
    items, element_bytes = target.group, copy.source_size * pack
    steps = min(target.tuning.tile_bytes, target.local_bytes * 3 // 4) // (items * element_bytes)
    steps = min(max(steps, 1), _MAX_STEPS)
    room = items * steps * 9 // 8
    sizes, source_strides, target_strides = zip(*copy.axes)
    orders = copy.source_order(), list(range(len(sizes)))
    box = boxes.choose_box(sizes, orders, (copy.source_size, copy.target_size), items, steps)
    spans = [
        sum(abs(stride) * side for stride, side in zip(strides, box)) for strides in (source_strides, target_strides)
    ]
    if max(spans) >= 1 << 30 or room * element_bytes > target.local_bytes:
        return None

    reading, writing = (boxes.share(box, order, items) for order in orders)
    staged = pack > 1 or [a for a in orders[0] if box[a] > 1] != [a for a in orders[1] if box[a] > 1]
    local = boxes.local_strides(box, reading, writing, copy.source_size, room)
    sides = {
        "SOURCE": (reading, source_strides),
        "PUT": (reading, local),
        "GET": (writing, local),
        "TARGET": (writing, target_strides),
    }
    places = np.stack([_padded(phase.item_offsets(strides), items) for phase, strides in sides.values()], axis=1)

    source = Source(target, copy.target, copy.magnitude)
    copy.write_map(source)
    source.define(PACK=pack, STEPS=steps, TILE_SIZE=room, STAGED=int(staged))
    source.define(PLACES=source.pointer(Memory(4, table=places.reshape(-1).view(np.uint32))))
    for name, (phase, strides) in sides.items():
        offsets = _padded(phase.step_offsets(strides), steps).tolist()
        names = [source.scalar((name, step), offset, "int") for step, offset in enumerate(offsets)]
        source.define(**{f"{name}_STEPS": f"{{{', '.join(names)}}}"})
    source.define_sizes(
        READERS=math.prod(reading.counts),
        WRITERS=math.prod(writing.counts),
        READS=math.prod(map(len, reading.starts)),
        WRITES=math.prod(map(len, writing.starts)),
        SOURCE_PITCH=source_pitch,
        TARGET_PITCH=target_pitch,
    )
    return source.finish("tile", _write_box_start(source, copy, box) * items, items)


def _padded(offsets: Array, length: int) -> Array:
    return np.pad(offsets, (0, length - len(offsets))).astype(np.int32)


def _write_box_start(source: Source, copy: Permutation, box: Shape) -> int:
    """Boxes follow the target's order, so that a sector that two of them share is finished while cached.

    Returns their number.
    """
    sizes, source_strides, target_strides = zip(*copy.axes)
    counts = list(map(ceil_div, sizes, box))
    lines, digits = source.digits("box", counts)
    corner = [f"corner{at}" for at in range(len(box))]
    for at, (name, digit) in enumerate(zip(corner, digits)):
        side, last = source.scalar(("side", at), box[at]), source.scalar(("last", at), sizes[at] - box[at])
        lines.append(f"const idx {name} = min({digit} * {side}, {last});")
    lines.append(f"*from = {weighted_sum(source, 'from', corner, source_strides, copy.source_offset)};")
    lines.append(f"*to = {weighted_sum(source, 'to', corner, target_strides, copy.target_offset)};")
    source.function("void", "box_start", "const idx box, idx *from, idx *to", lines)
    return math.prod(counts)
