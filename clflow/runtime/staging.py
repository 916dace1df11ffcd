"""Gets a host input to where the device can read it, with at most one copy on the host."""

from __future__ import annotations

import ctypes
import itertools
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from clflow.patience import Patience, TooSlow
from clflow.planner.plan import Feed
from clflow.runtime.hostpool import Block, HostPool, address_of, lease_of
from clflow.tensor import Array
from clflow.workers import cores, hand_over

# A copy this small takes less time than handing it to a thread, or than wrapping the array in a buffer.
_QUICK_BYTES = 128 << 10
# Waking a thread for a smaller share of a copy costs more than it saves.
_PART_BYTES = 4 << 20
# Intel's CPU runtime silently copies a host pointer that is not aligned to this.
_ALIGNMENT = 128


class Staged(NamedTuple):
    """`array` holds the bytes to upload. A device that shares host memory reads `buffer` from `start`."""

    array: Array
    buffer: cl.Buffer | None = None
    start: int = 0
    block: Block | None = None


def copy(target: Array, source: Array, wanted: Array | None = None) -> None:
    """One core cannot fill a memory bus, so a large copy is split among threads. `wanted` picks elements."""
    parts = min(source.nbytes // _PART_BYTES, cores() // 2, 8)
    axis = next((axis for axis, size in enumerate(source.shape) if size >= parts), None) if parts > 1 else None

    def copy_part(cut: Any) -> None:
        np.copyto(target[cut], source[cut], where=True if wanted is None else wanted[cut])

    if axis is None:
        copy_part(...)
        return
    edges = [source.shape[axis] * part // parts for part in range(parts + 1)]
    cuts = [(*[slice(None)] * axis, slice(*pair)) for pair in itertools.pairwise(edges)]
    others = [hand_over("split", copy_part, cut) for cut in cuts[1:]]
    try:
        copy_part(cuts[0])
    finally:
        # Even after Ctrl-C, the block must not go back to its pool while a part is being written.
        for other in others:
            other.result()


def _wrap(context: cl.Context, span: Array, itemsize: int) -> Staged | None:
    """A buffer over the caller's own memory. It starts at an aligned address just below, in the same page."""
    address = address_of(span)
    below = address % _ALIGNMENT
    if below % itemsize:
        return None
    memory: Any = (ctypes.c_char * (span.size + below)).from_address(address - below)
    buffer = cl.Buffer(context, cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR, hostbuf=memory)
    return Staged(span, buffer, below // itemsize)


def _in_place(feed: Feed, span: Array, pool: HostPool, context: cl.Context, snapshot: bool) -> Staged | None:
    lease = lease_of(span)
    if snapshot and (lease is None or not lease.for_input):
        return None
    if feed.pieces is not None:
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
    return _wrap(context, span, feed.itemsize) if feed.way == "in_place" and span.size > _QUICK_BYTES else None


def stage(feed: Feed, data: Any, pool: HostPool, context: cl.Context, patience: Patience, snapshot: bool) -> Staged:
    """`data` is a span of bytes, or a list of parts. With `snapshot`, the caller may change it straight after."""
    if type(data) is not list and (staged := _in_place(feed, data, pool, context, snapshot)):
        return staged
    if feed.nbytes > (_QUICK_BYTES // 8 if feed.derive else _QUICK_BYTES) and patience is Patience.NONE:
        raise TooSlow(Patience.COPY)
    block = pool.take(feed.nbytes, patience)
    try:
        _fill(block.array, feed, [feed.derive(data[0])] if feed.derive else data)
    except BaseException:
        pool.give(block)
        raise
    return Staged(block.array[: feed.nbytes], block.buffer, 0, block)


def _fill(block: Array, feed: Feed, data: Any) -> None:
    if type(data) is list:
        offset = 0
        for part in data:
            copy(np.ndarray(part.shape, part.dtype.newbyteorder("="), block, offset), part)
            offset += part.nbytes
    elif feed.rows is not None:
        size, wanted = feed.rows
        whole = size * len(wanted)
        copy(block[:whole].view(f"V{size}"), data[:whole].view(f"V{size}"), wanted)
        block[whole : feed.nbytes] = data[whole:]
    elif feed.pieces is None:
        copy(block[: feed.nbytes], data)
    else:
        size = feed.itemsize
        for shape, strides, source, target in feed.pieces:
            part = np.ndarray(shape, f"u{size}", data, source * size, [stride * size for stride in strides])
            copy(np.ndarray(shape, f"u{size}", block, target * size), part)
