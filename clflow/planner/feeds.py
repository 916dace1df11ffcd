"""Decides how each input reaches the device, and how much of it has to."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np

from clflow.compiler.positions import Positions
from clflow.compiler.storage import BufferStorage, ImageStorage, Storage
from clflow.compiler.target import Target
from clflow.inputs import Plane, Source
from clflow.ir.expr import Memory
from clflow.ir.node import Box, Node, whole
from clflow.planner.plan import Feed, Piece, Rows
from clflow.signature import reach
from clflow.tensor import Array, dense_strides

# Packing costs a pass on the host, which must save at least a quarter of the bytes and not be trivial.
_WORTH_PACKING = 0.75
_LEAST_SAVING = 4096
# Rows are left out of a copy only if they, and the whole, have this many bytes.
_LEAST_ROW, _LEAST_FOR_ROWS = 512, 256 << 10


def is_plain(source: Source) -> bool:
    """Whether an input is, or will become, a dense buffer that starts at its first element."""
    return source.signature.strides is None and not source.signature.shifted


def _pack(plane: Plane, box: Box, start: int) -> tuple[Piece, Plane]:
    """Pack a box of a plane at `start`, keeping its order in memory so that the host copies runs."""
    counts = [1 if stride == 0 else stop - first for (first, stop), stride in zip(box, plane.strides)]
    order = sorted(range(len(box)), key=lambda axis: -abs(plane.strides[axis]))
    packed = dict(zip(order, dense_strides([counts[axis] for axis in order])))
    strides = tuple(packed[axis] * ((stride > 0) - (stride < 0)) for axis, stride in enumerate(plane.strides))
    lowest = [first if stride >= 0 else stop - 1 for (first, stop), stride in zip(box, plane.strides)]
    piece = Piece(
        tuple(counts[axis] for axis in order),
        tuple(abs(plane.strides[axis]) for axis in order),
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
            # Picking channels out of pixels is slow on the host, and saves little.
            for axis, stride in enumerate(plane.strides):
                if 0 < abs(stride) * type.stored_shape[axis] * type.dtype.itemsize <= 64:
                    box[axis] = (0, type.stored_shape[axis])
            piece, moved = _pack(plane, tuple(box), size + -size % 16)
            pieces.append(piece)
            planes.append(moved)
            size = piece.target + math.prod(piece.shape)
    return tuple(pieces), planes, size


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
    return Rows(pitch * itemsize, wanted) if wanted.mean() <= _WORTH_PACKING else None


def plan_feed(
    name: str,
    source: Source,
    boxes: Mapping[Node, Box],
    needed: Callable[[], Mapping[Node, Sequence[Positions]]],
    target: Target,
    *,
    snapshot: bool,
    plain: bool,
) -> tuple[Feed, dict[Node, Storage]]:
    """The feed, whose slot is not yet set, and the storage of its planes. With `plain`, all of the input is
    put at the start of a buffer, for a user's kernel."""
    signature, planes = source.signature, list(source.planes)
    itemsize, image = signature.dtype.itemsize, source.node.type.packing is not None
    size = math.prod(signature.shape) if signature.strides is None else reach(signature.shape, signature.strides)[1]
    way: Literal["on_device", "upload", "in_place", "staged"]
    if signature.place in ("buffer", "image"):
        way = "on_device"
    elif image or target.memory == "device":
        way = "upload"
    else:
        way = "in_place" if target.memory == "host" and not plain else "staged"
    pieces = rows = None
    if signature.place == "host" and not (image or plain) and (way != "in_place" or snapshot):
        parts, moved, packed_size = _packed(source, boxes)
        if packed_size <= size * _WORTH_PACKING and (size - packed_size) * itemsize >= _LEAST_SAVING:
            pieces, planes, size = parts, moved, packed_size
        elif size * itemsize >= _LEAST_FOR_ROWS and not source.node.type.block:
            rows = _rows_read(source, size, needed())
    movable = way == "in_place" or signature.shifted
    memory = Memory(itemsize, image=image, movable=movable, aligned=signature.aligned and way != "in_place")
    storages: dict[Node, Storage] = {
        node: ImageStorage(node.type, memory) if image else BufferStorage(node.type, memory, offset, strides)
        for node, offset, strides in planes
    }
    return Feed(name, -1, size * itemsize, itemsize, way, pieces, rows), storages
