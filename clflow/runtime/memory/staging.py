"""Gets host inputs to where the device can read them, with at most one copy on the host."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from clflow.ir.signature import reach
from clflow.ir.tensor import Array
from clflow.planner.parts import Feed, Piece
from clflow.runtime.memory import copies
from clflow.runtime.memory.binding import Bound
from clflow.runtime.memory.copies import Copy
from clflow.runtime.memory.host_pool import ALIGNMENT, HostPool, address_of, lease_of
from clflow.runtime.opencl.handles import Buffer
from clflow.runtime.opencl.memory import read_only_buffer_at
from clflow.runtime.opencl.queues import Write
from clflow.util.workers import before_slow_work

# A copy this small takes less time than one more upload, or than wrapping the array in a buffer.
_SMALL_BYTES = 128 << 10
# Python lets go of the GIL to join this many bytes. Each file is padded to a multiple of 16.
_JOINED_BYTES, _PADDING = 1 << 20, [bytes(-length % 16) for length in range(16)]
_BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
_new = tuple.__new__

# One item's share of a feed, and its data: a span of bytes, a file's bytes, or a list of arrays.
Part = tuple[Feed, Any]


class Staged:
    """A feed's bytes. A device that shares host memory reads `buffer` from the element `start`.

    Another gets the `writes`, or else all of `array` once the `copies` into it are made.
    """

    __slots__ = ("array", "buffer", "copies", "start", "writes")

    def __init__(self, array: Array, buffer: Buffer | None = None, start: int = 0) -> None:
        self.array, self.buffer, self.start = array, buffer, start
        self.writes: Sequence[Write] = ()
        self.copies: Sequence[Copy] = ()


@lru_cache(64)
def _row_type(nbytes: int) -> np.dtype[np.void]:
    return np.dtype((np.void, nbytes))


def _view(span: Array, piece: Piece, size: int) -> Array:
    strides = piece.strides if size == 1 else [stride * size for stride in piece.strides]
    return np.ndarray(piece.shape, _BITS[size], span, piece.source * size, strides)


def _copies(block: Array, parts: Iterable[Part], packs: bool = True, start: int = 0) -> list[Copy]:
    """Those that lay the items end to end in a block. Unless it `packs`, pieces keep their places."""
    found = list[Copy]()
    for feed, data in parts:
        if type(data) is list:
            at = start
            for part in data:
                found.append(Copy(np.ndarray(part.shape, part.dtype.newbyteorder("="), block, at), part, None, start))
                at += part.nbytes
        elif type(data) is bytes:
            found.append(_new(Copy, (block[start : start + len(data)], np.frombuffer(data, np.uint8), None, start)))
        elif feed.pieces and (feed.packed > 0 or not packs):
            size = feed.itemsize
            for piece in feed.pieces:
                packed = packs and np.ndarray(piece.shape, _BITS[size], block, start + piece.target * size)
                target = _view(block, piece, size) if packed is False else packed
                found.append(_new(Copy, (target, _view(data, piece, size), None, start)))
        elif feed.rows:
            size, wanted = feed.rows
            count, row = len(wanted), _row_type(size)
            found.append(_new(Copy, (np.ndarray(count, row, block), np.ndarray(count, row, data), wanted, 0)))
            if (whole := size * count) < len(data):
                found.append(Copy(block[whole:], data[whole:]))
        else:
            found.append(_new(Copy, (block[start : start + data.size], data, None, start)))
        start += feed.nbytes
    return found


def _new_block(feed: Feed, nbytes: int, pool: HostPool) -> Staged:
    block: Any = pool.take(nbytes)
    # A write from ordinary memory may not return until it is over.
    if nbytes >= copies.QUICK_BYTES or block.base.chunk.pool is None:
        before_slow_work()
    return Staged(block, None if feed.way == "upload" else pool.buffer_of(block))


def alone(feed: Feed, data: Any, pool: HostPool, others: Mapping[int, Staged], crowded: bool) -> Staged:
    """A lone item's data: where it lies if the device can read it there, and else in a block.

    `others` are the run's feeds so far.
    """
    if feed.way != "upload":
        if found := _in_place(feed, data, pool, others.values()):
            return found
    elif is_pinned(data, pool) and (found := pinned([(feed, data)], pool) if feed.packed > 0 else Staged(data)):
        return found
    staged = _new_block(feed, nbytes := feed.nbytes, pool)
    if nbytes <= _SMALL_BYTES and type(data) is np.ndarray and data.size == nbytes and not feed.pieces:
        copies.copy(staged.array, data, None)
    else:
        copies.make(_copies(staged.array, [(feed, data)]), nbytes, crowded=crowded)
    return staged


def are_small(sizes: Array) -> bool:
    """Whether a batch's items are quicker to copy together than to upload each from where it lies."""
    return bool(sizes[:, 0].sum() <= _SMALL_BYTES * len(sizes))


def as_read(files: Sequence[Any], sizes: Array) -> Staged | None:
    """For files that were read into one block in this order: a write for each stretch that has no others between."""
    if {*map(type, files)} != {np.ndarray}:
        return None
    starts, writes, left = [0, *sizes[:, 0].cumsum().tolist()], list[Write](), [(0, len(files) - 1)]
    while left:
        first, last = left.pop()
        if address_of(files[last]) - address_of(files[first]) != starts[last] - starts[first]:
            left += ((first + last) // 2 + 1, last), (first, (first + last) // 2)
            continue
        array, offset = files[first], starts[first]
        if writes and address_of(array) - address_of(writes[-1].array) == offset - writes[-1].offset:
            array, offset, *_ = writes.pop()
        nbytes = starts[last] + len(files[last]) - offset
        writes.append(Write(np.lib.stride_tricks.as_strided(array, (nbytes,)), offset, nbytes))
    staged = Staged(files[0])
    staged.writes = writes
    return staged


def of_files(files: Sequence[bytes], sizes: Array, feed: Feed, pool: HostPool, later: bool) -> Staged:
    """As `gathered`, for files' bytes. Joining a few MB of those lets go of the GIL once for them all."""
    ends = sizes[:, 0].cumsum()
    staged, found, first, start = _new_block(feed, int(ends[-1]), pool), list[Copy](), 0, 0
    parts: list[bytes] = [b""] * (2 * len(files))
    parts[::2], parts[1::2] = files, [_PADDING[len(file) & 15] for file in files]
    while first < len(files):
        stop = min(int(ends.searchsorted(start + _JOINED_BYTES)) + 1, len(files))
        end = int(ends[stop - 1])
        found.append(_new(Copy, (staged.array[start:end], parts[2 * first : 2 * stop], None, start)))
        first, start = stop, end
    return _filled(staged, found, later)


def _filled(staged: Staged, found: Sequence[Copy], later: bool) -> Staged:
    if later and staged.buffer is None:
        staged.copies = found
    else:
        copies.make(found, staged.array.size)
    return staged


def gathered(
    data: Sequence[Any], sizes: Array, feeds: Callable[[int, int], Sequence[Feed]], pool: HostPool, later: bool
) -> Staged:
    """A batch's data, end to end in a block. The copies may be left for `later`, to overlap with their upload.

    `sizes` has each item's bytes and whether it is packed. Small items that are not go many to a copy, and only the
    others need their `feeds`, which are asked for by a start and a stop.
    """
    starts = np.concatenate([[0], sizes[:, 0].cumsum()])
    apart = (sizes[:, 1] > 0) | (sizes[:, 0] > copies.GIL_BYTES) | np.array([type(each) is list for each in data])
    staged, found = _new_block(feeds(0, 1)[0], int(starts[-1]), pool), list[Copy]()
    for first, stop in itertools.pairwise([0, *(np.flatnonzero(apart[:-1] != apart[1:]) + 1).tolist(), len(data)]):
        start = int(starts[first])
        if apart[first]:
            found += _copies(staged.array, zip(feeds(first, stop), data[first:stop]), start=start)
        else:
            offsets = (starts[first:stop] - start).tolist()
            found.append(Copy(staged.array[start : starts[stop]], (offsets, data[first:stop]), None, start))
    return _filled(staged, found, later)


def of_tables(feed: Feed, tables: Sequence[Any], pool: HostPool) -> Staged:
    """Dense arrays that the host has made for this run."""
    data = b"".join(tables)
    staged = _new_block(feed, len(data), pool)
    staged.array.data[:] = data
    return staged


def is_pinned(span: Any, pool: HostPool) -> bool:
    return type(span) is np.ndarray and (lease := lease_of(span)) is not None and lease.chunk.pool is pool


def _in_place(feed: Feed, span: Any, pool: HostPool, others: Iterable[Staged]) -> Staged | None:
    """For a device that shares host memory: a buffer over a lone input as it lies."""
    if type(span) is not np.ndarray or feed.packed > 0 or not span.size:
        return None
    pooled = is_pinned(span, pool)
    if not pooled and (feed.way != "in_place" or span.size <= _SMALL_BYTES):
        return None
    # The buffer starts at an aligned address just below, in the same page.
    address = address_of(span)
    below = address % ALIGNMENT
    if below % feed.itemsize or below + span.size > pool.largest or (below and feed.way != "in_place"):
        return None
    # OpenCL leaves a command undefined if two of its buffers lie over the same host memory.
    for other in others:
        start = address_of(other.array)
        if start - start % ALIGNMENT < address + span.size and address - below < start + other.array.size:
            return None
    return Staged(span, read_only_buffer_at(pool.context, address - below, below + span.size), below // feed.itemsize)


def pinned(parts: Iterable[Part], pool: HostPool) -> Staged | None:
    """For a device across a bus: the writes that upload items from where they lie, if all are pinned.

    Items that follow each other in memory, as a stream's frames mostly do, go in one write.
    """
    writes, offset, end = list[Write](), 0, 0
    for feed, span in parts:
        if type(span) is not np.ndarray or (lease := lease_of(span)) is None or lease.chunk.pool is not pool:
            return None
        if feed.packed > 0:
            size, end = feed.itemsize, 0
            for shape, strides, source, target in feed.pieces:
                rows = [(count, stride) for count, stride in zip(shape[:-1], strides) if count > 1] or [(1, shape[-1])]
                if len(rows) > 1 or rows[0][1] < shape[-1]:
                    return None
                place = span[source * size :], offset + target * size
                writes.append(Write(*place, shape[-1] * size, rows[0][0], rows[0][1] * size))
        elif span.size:
            start = lease.place[1] if lease.place[0] == span.size else address_of(span)
            if start == end and start != lease.chunk.start:
                before = writes.pop()
                first = start - before.width - lease.chunk.start
                writes.append(Write(lease.chunk.array[first:], before.offset, before.width + span.size))
            else:
                writes.append(Write(span, offset, span.size))
            end = start + span.size
        offset += feed.nbytes
    staged = Staged(span)
    staged.writes = writes
    return staged


def is_left_alone(data: Any) -> bool:
    """Whether it lies in a block from `Engine.empty`, or in one that the runtime filled."""
    return type(data) is np.ndarray and (lease := lease_of(data)) is not None and lease.for_input


def snapshot(bound: Bound, feed: Feed | None, pool: HostPool, pending: list[Copy], in_order: bool) -> Bound:
    """A private copy of an input, where the device can fetch it from, once the copies added to `pending` are made.

    It keeps its layout, unless it is mostly gaps. What `feed` shows that nothing reads is left out.
    """
    signature, data = bound
    shape, dtype, strides, *_ = signature
    if strides and type(data) is np.ndarray and data.size > 2 * math.prod(shape) * dtype.itemsize:
        start, steps = reach(shape, strides)[0] * dtype.itemsize, [stride * dtype.itemsize for stride in strides]
        signature, data = signature._replace(strides=None), [np.ndarray(shape, dtype, data, start, steps)]
    block = pool.take(sum([part.nbytes for part in data]) if type(data) is list else data.size, True, in_order)
    pending += _copies(block, [(feed or Feed("", -1, block.size, 1, "upload"), data)], packs=False)
    return _new(Bound, (signature, block))
