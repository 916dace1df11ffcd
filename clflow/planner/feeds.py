"""Decides how each input reaches the device, and how much of it has to."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np

from clflow.compiler.needed import Positions
from clflow.compiler.storage import BufferStorage, ImageStorage, Storage
from clflow.compiler.target import Target
from clflow.inputs import Plane, Source
from clflow.ir.memory import Memory
from clflow.ir.node import Box, Node, whole
from clflow.ir.signature import reach
from clflow.ir.sizes import either, least, never_above, roughly
from clflow.ir.tensor import Array, dense_strides
from clflow.planner.parts import Feed, Piece, Rows

# Packing costs a pass on the host, which must save at least a quarter of the bytes and not be trivial.
_WORTH_PACKING = 3, 4
_LEAST_SAVING = 4096
_SMALL_STRIDE = 8
# Rows are left out of a copy only if they, and the whole, have this many bytes.
_LEAST_ROW, _LEAST_FOR_ROWS = 512, 256 << 10


def is_plain(source: Source) -> bool:
    """Whether an input is, or will become, a dense buffer that starts at its first element."""
    return source.signature.strides is None and not source.signature.shifted


def _pack(plane: Plane, box: Box, start: int) -> tuple[Piece, Plane]:
    """Pack a box of a plane at `start`, keeping its order in memory so that the host copies runs.

    Small gaps, such as the fourth byte of a pixel, stay: leaving them out would copy element by element.
    """
    counts = [1 if stride == 0 else stop - first for (first, stop), stride in zip(box, plane.strides)]
    order = sorted(range(len(box)), key=lambda axis: -abs(roughly(plane.strides[axis])))
    packed, run = {}, 1
    while order and (stride := abs(roughly(plane.strides[order[-1]]))) <= min(2 * roughly(run), _SMALL_STRIDE):
        packed[order[-1]] = stride
        run += (counts[order.pop()] - 1) * stride
    shape = (*(counts[axis] for axis in order), run)
    packed |= zip(order, dense_strides(shape))
    strides = tuple(packed[axis] * ((stride > 0) - (stride < 0)) for axis, stride in enumerate(plane.strides))
    lowest = [first if stride >= 0 else stop - 1 for (first, stop), stride in zip(box, plane.strides)]
    piece = Piece(
        shape,
        (*(abs(plane.strides[axis]) for axis in order), 1),
        plane.offset + sum(at * stride for at, stride in zip(lowest, plane.strides)),
        start,
    )
    return piece, Plane(plane.node, start - sum(at * stride for at, stride in zip(lowest, strides)), strides)


def _packed(source: Source, boxes: Mapping[Node, Box]) -> tuple[tuple[Piece, ...], list[Plane], int]:
    pieces, planes, size = [], [], 0
    for plane in source.planes:
        if plane.node in boxes:
            type = plane.node.type
            box = list(whole(type.stored_shape) if type.block else boxes[plane.node])
            axes = sorted(range(len(box)), key=lambda axis: abs(roughly(plane.strides[axis])))
            for axis in axes:
                stride, length = abs(roughly(plane.strides[axis])), type.stored_shape[axis]
                # Picking channels out of pixels is slow on the host, and saves little. Parts of rows go at half
                # the speed of whole ones.
                if 0 < stride * roughly(length) * type.dtype.itemsize <= 64:
                    box[axis] = (0, length)
                elif 0 < stride <= _SMALL_STRIDE and axis != axes[-1]:
                    first, count = box[axis][0], box[axis][1] - box[axis][0]
                    first, count = either(2 * count - length, 0, first), either(2 * count - length, length, count)
                    box[axis] = (first, first + count)
            piece, moved = _pack(plane, tuple(box), size + -size % 16)
            pieces.append(piece)
            planes.append(moved)
            size = piece.target + math.prod(piece.shape)
    return tuple(pieces), planes, size


def _either_plane(flag: int, yes: Plane, no: Plane) -> Plane:
    strides = tuple(either(flag, *pair) for pair in zip(yes.strides, no.strides))
    return Plane(yes.node, either(flag, yes.offset, no.offset), strides)


def _row_spans(plane: Plane, positions: Sequence[Positions]) -> tuple[Array, int]:
    """Where the stretches of a plane that are read start, and their length. Small gaps count as read."""
    shape, itemsize = plane.node.type.stored_shape, plane.node.type.dtype.itemsize
    starts, length = np.array([plane.offset]), 1
    for size, stride, own in zip(shape, plane.strides, positions):
        if abs(stride) * itemsize >= _LEAST_ROW:
            starts = (starts[:, None] + (np.arange(size) if own is None else own) * stride).reshape(-1)
        else:
            starts, length = starts + min(stride * (size - 1), 0), length + abs(stride) * (size - 1)
    return starts, length


def _rows_read(source: Source, size: int, needed: Mapping[Node, Sequence[Positions]]) -> Rows | None:
    """None unless leaving rows out saves enough, as when a picture shrinks to less than half its height."""
    itemsize, planes = source.signature.dtype.itemsize, [plane for plane in source.planes if plane.node in needed]
    axes = [axis for plane in planes for axis in zip(plane.node.type.shape, plane.strides)]
    pitch = min(
        (abs(stride) for count, stride in axes if count > 1 and abs(stride) * itemsize >= _LEAST_ROW), default=0
    )
    if not 0 < pitch * itemsize < 1 << 30 or any(math.prod(plane.node.type.shape) > size for plane in planes):
        return None
    # Each stretch adds one from the row that it starts in, until the row after its end.
    steps = np.zeros(size // pitch + 2, np.int64)
    for plane in planes:
        starts, length = _row_spans(plane, needed[plane.node])
        np.add.at(steps, starts // pitch, 1)
        np.add.at(steps, (starts + length - 1) // pitch + 1, -1)
    wanted = np.cumsum(steps)[:-2] > 0
    return Rows(pitch * itemsize, wanted) if wanted.mean() <= _WORTH_PACKING[0] / _WORTH_PACKING[1] else None


def plan_feed(
    name: str,
    source: Source,
    boxes: Mapping[Node, Box],
    needed: Callable[[], Mapping[Node, Sequence[Positions]]],
    target: Target,
    *,
    copied: int,
    plain: bool,
) -> tuple[Feed, dict[Node, Storage]]:
    """The feed, whose slot is not yet set, and the storage of its planes. With `plain`, all of the input is
    put at the start of a buffer, for a user's kernel. `copied` is 1 if it will be copied even where the device could
    read it in place; that may be a symbol."""
    signature, planes = source.signature, list(source.planes)
    itemsize, image = signature.dtype.itemsize, source.node.type.packing is not None
    size = math.prod(signature.shape) if signature.strides is None else reach(signature.shape, signature.strides)[1]
    way: Literal["on_device", "upload", "in_place", "staged"]
    if signature.place in ("buffer", "image"):
        way = "on_device"
    elif image or target.memory == "device" or signature.place == "cuda":
        way = "upload"
    else:
        way = "in_place" if target.memory == "host" and not plain else "staged"
    feed, copied = Feed(name, -1, 0, itemsize, way), copied if way == "in_place" else 1
    if signature.place == "host" and not (image or plain) and (roughly(copied) or not target.general):
        pieces, moved, packed_size = _packed(source, boxes)
        # A lone piece costs nothing extra, but a specialised plan may do better by leaving out single rows.
        share, of = (15, 16) if len(pieces) == 1 and target.general else _WORTH_PACKING
        worth = least(size * share - packed_size * of + 1, (size - packed_size) * itemsize - _LEAST_SAVING + 1)
        if not never_above(worth, 0):
            packed = least(copied, worth)
            feed, size = feed._replace(pieces=pieces, packed=packed), either(packed, packed_size, size)
            planes = [_either_plane(packed, *pair) for pair in zip(moved, (p for p in planes if p.node in boxes))]
        elif not (target.general or source.node.type.block) and size * itemsize >= _LEAST_FOR_ROWS:
            feed = feed._replace(rows=_rows_read(source, size, needed()))
    movable = way == "in_place" or signature.shifted
    memory = Memory(itemsize, image=image, movable=movable, aligned=signature.aligned and way != "in_place")
    storages: dict[Node, Storage] = {
        node: ImageStorage(node.type, memory) if image else BufferStorage(node.type, memory, offset, strides)
        for node, offset, strides in planes
    }
    return feed._replace(nbytes=size * itemsize), storages
