"""Lays a permutation out for the `tile` skeleton, which goes through a GPU's local memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from clflow.compiler import boxes
from clflow.compiler.permutation import Axis, Permutation, weighted_sum
from clflow.compiler.source import Kernel, Source
from clflow.compiler.target import Target
from clflow.ir.expr import Memory
from clflow.tensor import Array, Shape, ceil_div

_MAX_STEPS = 32
# The most boxes in a patch, along the target and along the source.
_PATCH = (64, 16)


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


def _sides(copy: Permutation, pack: int, target: Target) -> tuple[boxes.Side, boxes.Side, bool]:
    """The source and the target, and whether they differ in order, so that elements must change hands."""
    sizes, source_strides, target_strides = zip(*copy.axes)
    first, items = copy.source_order()[0], target.group
    staged = first != 0 or sizes[0] * copy.source_size < 512
    # Small elements that cannot move as blocks are still fetched as words, or too few would be in flight.
    grain = max(4 // copy.source_size, 1) if staged and copy.source.aligned and source_strides[first] == 1 else 1
    steps = min(target.tuning.tile_bytes, target.local_bytes * 2 // 3) // (items * copy.source_size * pack)
    steps = min(1 << max(steps.bit_length() - 1, 0), _MAX_STEPS * min(grain, 2))
    reads = steps if grain == 1 else max(steps * 3 // 2 // grain, 1)
    source = boxes.Side(sizes, source_strides, copy.source_size, items, reads, grain)
    return source, boxes.Side(sizes, target_strides, copy.target_size, items, steps), staged


def tile(copy: Permutation, target: Target) -> Kernel | None:
    """None if offsets inside a box would not fit 32 bits, or the device has too little local memory."""
    pack, source_pitch, target_pitch = 1, 0, 0
    if copy.source.aligned and copy.target.aligned:
        copy, pack, source_pitch, target_pitch = _as_words(copy.widened(16))
    reader, writer, staged = _sides(copy, pack, target)
    room = writer.items * writer.most_steps * (10 if reader.grain > 1 else 9) // 8 + 8
    box = boxes.choose_box(reader, writer, room)
    spans = [sum(abs(stride) * (side - 1) for stride, side in zip(each.strides, box)) for each in (reader, writer)]
    if max(spans) >= 1 << 30 or room * copy.source_size * pack > target.local_bytes:
        return None

    writing, local = writer.share(box), boxes.local_strides(box, reader, writer, room)
    reading = reader.share(box) if staged else writing
    source = Source(target, copy.target, copy.magnitude)
    copy.write_map(source)
    source.define(PACK=pack, GRAIN=reader.grain, TILE_SIZE=room, STAGED=int(staged))
    places = [
        _define_steps(source, "SOURCE", reading, reader.strides, reader),
        _define_steps(source, "PUT", reading, local, reader),
        _define_steps(source, "GET", writing, local, writer),
        _define_steps(source, "TARGET", writing, writer.strides, writer),
    ]
    source.define(PLACES=source.pointer(Memory(4, table=np.stack(places, axis=1).reshape(-1).view(np.uint32))))
    for name, phase, side in (("LOAD", reading, reader), ("STORE", writing, writer)):
        source.define(
            **{
                f"MOST_{name}S": side.most_steps,
                f"{name}_BURST": math.gcd(side.most_steps, max(writer.most_steps // 8, 1), 4),
            }
        )
        source.define_sizes(
            **{f"{name}_ITEMS": math.prod(map(len, phase.items)), f"{name}S": math.prod(map(len, phase.steps))}
        )
    ends = [max(axis.source, 0) * (axis.size - 1) for axis in copy.axes]
    source.define_sizes(
        PUTS=math.prod(map(len, reading.steps)),
        SOURCE_PITCH=source_pitch,
        TARGET_PITCH=target_pitch,
        SOURCE_END=copy.source_offset + sum(ends) + 1,
        BOX_SPAN=spans[0] + 1,
    )
    return source.finish("tile", _write_box_start(source, copy, box) * writer.items, writer.items)


def _define_steps(source: Source, name: str, phase: boxes.Sharing, strides: Sequence[int], side: boxes.Side) -> Array:
    """Define a phase's offsets per step, and give those per item.

    Steps count up from the lowest, so that adding one to a pointer needs no sign extension.
    """
    steps = phase.offsets(phase.steps, strides)
    counted = _padded(steps - steps.min(), side.most_steps).tolist()
    names = [source.scalar((name, step), offset, "uint") for step, offset in enumerate(counted)]
    source.define(**{f"{name}_STEPS": f"{{{', '.join(names)}}}"})
    return _padded(phase.offsets(phase.items, strides) + steps.min(), side.items)


def _padded(offsets: Array, length: int) -> Array:
    return np.pad(offsets, (0, length - len(offsets)), "edge").astype(np.int32)


def _write_box_start(source: Source, copy: Permutation, box: Shape) -> int:
    """Define where each box lies, and return the number of groups.

    Two neighbouring boxes share the memory sectors at their edge, which are fetched or written once if both
    run while those are cached. So boxes go in patches: a few along the target, then a few along the source.
    """
    counts = [ceil_div(axis.size, side) for axis, side in zip(copy.axes, box)]
    neighbours = [next((at for at in order if counts[at] > 1), 0) for order in (range(len(box)), copy.source_order())]
    order = list(dict.fromkeys([*neighbours, *range(len(box))]))
    patch = [ceil_div(counts[at], ceil_div(counts[at], most)) for at, most in zip(order, _PATCH)]
    sizes = [*patch, *(ceil_div(counts[at], inner) for at, inner in zip(order, [*patch, *[1] * len(box)]))]
    lines, digits = source.digits("box", sizes)
    numbers, corner = digits[len(patch) :], [f"corner{at}" for at in range(len(box))]
    for at, inner in enumerate(patch):
        numbers[at] = f"({numbers[at]} * {source.scalar(('patch', at), inner)} + {digits[at]})"
        lines.append(f"if ({numbers[at]} >= {source.scalar(('count', at), counts[order[at]])}) return false;")
    axes = [copy.axes[at] for at in order]
    for at, (name, number, axis) in enumerate(zip(corner, numbers, axes)):
        side, last = (
            source.scalar(("side", at), box[order[at]]),
            source.scalar(("last", at), axis.size - box[order[at]]),
        )
        lines.append(f"const idx {name} = min({number} * {side}, {last});")
    lines.append(f"*from = {weighted_sum(source, 'from', corner, [axis.source for axis in axes], copy.source_offset)};")
    lines.append(f"*to = {weighted_sum(source, 'to', corner, [axis.target for axis in axes], copy.target_offset)};")
    source.function("bool", "box_start", "const idx box, idx *from, idx *to", [*lines, "return true;"])
    return math.prod(sizes)
