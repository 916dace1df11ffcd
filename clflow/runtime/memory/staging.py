"""Gets a host input to where the device can read it, with at most one copy on the host."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from clflow.ir.axis_taps import AxisTaps
from clflow.ir.tensor import Array
from clflow.planner.parts import Feed, HostTables
from clflow.runtime.memory.copy_trials import CopyTrials
from clflow.runtime.memory.host_pool import Block, HostPool, address_of, lease_of
from clflow.runtime.memory.shared_copies import LIST_PART_BYTES, Part, cuts, list_threads, share_out
from clflow.runtime.opencl.handles import Buffer
from clflow.runtime.opencl.memory import read_only_buffer_at
from clflow.util.workers import cores

# A copy this small takes less time than handing it to a thread, or than wrapping the array in a buffer.
_QUICK_BYTES = 128 << 10
# A thread always pays for itself on this share of a copy. A frame of the second size or more may gain from a few.
_PART_BYTES, _TRIED_BYTES = 4 << 20, 1 << 20
_trials = CopyTrials()
# The host's tables are kept for axes up to this long.
_KEPT_SIDES = 8192
_BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
# Intel's CPU runtime silently copies a host pointer that is not aligned to this.
ALIGNMENT = 128


class Staged:
    """`array` holds the bytes to upload. A device that shares host memory reads `buffer` from `start`."""

    __slots__ = ("array", "block", "buffer", "later", "start", "uncopied")

    def __init__(self, array: Array, buffer: Buffer | None = None, start: int = 0, block: Block | None = None) -> None:
        self.array, self.buffer, self.start, self.block = array, buffer, start, block
        # For a list that is uploaded item by item: the bytes that follow `array`.
        self.later: Sequence[Array] = ()
        # For a list that is uploaded while it is copied: the copies into `array`, until they are all made.
        self.uncopied: Sequence[Part] = ()


def copy(target: Array, source: Array, wanted: Array | None = None, split: bool = True) -> None:
    """A large copy is split among threads. `wanted` picks elements."""
    if (nbytes := source.nbytes) < _TRIED_BYTES or not split:
        _copy_whole(target, source, wanted)
    elif nbytes < 2 * _PART_BYTES:
        _trials.copy(partial(_copy_on, target, source, wanted), nbytes)
    else:
        _copy_on(target, source, wanted, min(nbytes // _PART_BYTES, cores() // 2, 8))


def _copy_on(target: Array, source: Array, wanted: Array | None, threads: int) -> None:
    if threads > 1:
        share_out([partial(_copy_whole, *views) for views in _cut_up(target, source, wanted, threads)], threads)
    else:
        _copy_whole(target, source, wanted)


def _copy_whole(target: Array, source: Array, wanted: Array | None) -> None:
    if wanted is None:
        target[...] = source
    else:
        np.copyto(target, source, where=wanted)


def _cut_up(target: Array, source: Array, wanted: Array | None, count: int) -> list[tuple[Array, Array, Array | None]]:
    if count < 2:
        return [(target, source, wanted)]
    return [(target[cut], source[cut], None if wanted is None else wanted[cut]) for cut in cuts(source.shape, count)]


def _wrap(span: Array, itemsize: int, pool: HostPool, others: Mapping[int, Staged]) -> Staged | None:
    """A buffer over the caller's own memory. It starts at an aligned address just below, in the same page."""
    address = address_of(span)
    below = address % ALIGNMENT
    if below % itemsize or below + span.size > pool.largest:
        return None
    # OpenCL leaves a command undefined if two of its buffers lie over the same host memory.
    for other in others.values():
        start = address_of(other.array)
        if start - start % ALIGNMENT < address + span.size and address - below < start + other.array.size:
            return None
    return Staged(span, read_only_buffer_at(pool.context, address - below, below + span.size), below // itemsize)


def in_place(feed: Feed, span: Array, pool: HostPool, snapshot: bool, others: Mapping[int, Staged]) -> Staged | None:
    """The input as it lies, if the device can use it so. With `snapshot`, the caller may change it straight after.

    `others` are the run's inputs so far.
    """
    lease = lease_of(span)
    if snapshot and (lease is None or not lease.for_input):
        return None
    if feed.packed > 0:
        piece = feed.pieces[0]
        view = np.ndarray(
            piece.shape,
            f"V{feed.itemsize}",
            span,
            piece.source * feed.itemsize,
            [s * feed.itemsize for s in piece.strides],
        )
        if len(feed.pieces) > 1 or not view.flags.c_contiguous:
            return None
        span = span[piece.source * feed.itemsize :][: feed.nbytes]
    if lease is not None and lease.pool is pool and lease.block.pooled:
        if feed.way == "upload":
            return Staged(span)
        start = address_of(span) - lease.block.address
        if start == 0 or (feed.way == "in_place" and start % feed.itemsize == 0):
            return Staged(span, lease.block.buffer, start // feed.itemsize)
    return _wrap(span, feed.itemsize, pool, others) if feed.way == "in_place" and span.size > _QUICK_BYTES else None


def pinned_items(parts: Sequence[tuple[Feed, Any]], pool: HostPool, snapshot: bool) -> Staged | None:
    """A list's items as they lie, if all are pinned, and so large that an upload for each costs less than a copy."""
    feed = parts[0][0]
    if feed.made or feed.way != "upload" or sum([own.nbytes for own, _ in parts]) <= _QUICK_BYTES * len(parts):
        return None
    arrays = []
    for own, data in parts:
        if type(data) is list or not own.nbytes or (placed := in_place(own, data, pool, snapshot, {})) is None:
            return None
        arrays.append(placed.array)
    staged = Staged(arrays[0])
    staged.later = arrays[1:]
    return staged


def copied(
    parts: Sequence[tuple[Feed, Any]], pool: HostPool, size: int, may_block: bool, may_wait: bool = False
) -> Staged | None:
    """Each item's data, end to end in a block of `size` bytes. None if that would block and may not.

    The data is a span of bytes, a list of arrays, or the boxes that a table is made from. If the copies of a large
    list `may_wait` for its upload, they are left `uncopied`.
    """
    feed, data = parts[0]
    nbytes = feed.nbytes if len(parts) == 1 else sum([own.nbytes for own, _ in parts])
    if not may_block and nbytes > (_QUICK_BYTES // 8 if feed.made else _QUICK_BYTES):
        return None
    block = pool.take(size, may_block)
    if block is None:
        return None
    staged = Staged(array := block.array[:nbytes], block.buffer, 0, block)
    try:
        if len(parts) == 1:
            _fill(array, feed, data, copy)
        elif may_wait and feed.way == "upload" and list_threads(nbytes) > 1:
            staged.uncopied = _parts_of(array, parts)
        else:
            share_out([part.copy for part in _parts_of(array, parts)], list_threads(nbytes))
    except BaseException:
        pool.give(block)
        raise
    return staged


def copied_records(records: Array, pool: HostPool, size: int, may_block: bool) -> Staged | None:
    if (block := pool.take(size, may_block)) is None:
        return None
    array = block.array[: records.nbytes]
    array[:] = records.view(np.uint8)
    return Staged(array, block.buffer, 0, block)


def _parts_of(block: Array, items: Sequence[tuple[Feed, Any]]) -> list[Part]:
    """The views are all made first. Threads that then do nothing but copy hardly ever wait for the interpreter."""
    parts, start = list[Part](), 0

    def later(target: Array, source: Array, wanted: Array | None = None) -> None:
        for views in _cut_up(target, source, wanted, source.nbytes // LIST_PART_BYTES):
            parts.append(Part(start, partial(copy, *views, split=False)))

    for feed, data in items:
        _fill(block[start : start + feed.nbytes], feed, data, later)
        start += feed.nbytes
    return parts


@lru_cache(256)
def _kept_entries(axis: AxisTaps) -> Array:
    return axis.entries()


def _tables(made: HostTables, boxes: Any) -> list[Array]:
    if hasattr(made, "entries"):
        return [made.entries(boxes)]
    return [_kept_entries(axis) if axis.size + axis.count < _KEPT_SIDES else axis.entries() for axis in made]


def _fill(block: Array, feed: Feed, data: Any, copy: Callable[..., None]) -> None:
    if isinstance(feed.made, tuple):
        data = _tables(feed.made, data)
    if type(data) is list:
        offset = 0
        for part in data:
            copy(np.ndarray(part.shape, part.dtype.newbyteorder("="), block, offset), part)
            offset += part.nbytes
    elif feed.rows is not None:
        size, wanted = feed.rows
        whole = size * len(wanted)
        copy(block[:whole].view(f"V{size}"), data[:whole].view(f"V{size}"), wanted)
        block[whole:] = data[whole:]
    elif feed.packed <= 0:
        copy(block, data)
    else:
        size, bits = feed.itemsize, _BITS[feed.itemsize]
        for shape, strides, source, target in feed.pieces:
            part = np.ndarray(shape, bits, data, source * size, strides if size == 1 else [s * size for s in strides])
            copy(np.ndarray(shape, bits, block, target * size), part)
