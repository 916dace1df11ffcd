"""Reuses the host memory that the device reaches fastest, for staging inputs and for holding results."""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pyopencl as cl

from clflow.patience import Patience, TooSlow
from clflow.runtime.pools import MOST_IDLE, Shelf, retrying, size_class
from clflow.tensor import Array, Shape

_PAGE = 4096
_IDLE_ALLOWANCE = 128 << 20


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _page_aligned(nbytes: int) -> Array:
    spare = np.empty(nbytes + _PAGE, np.uint8)
    return spare[-address_of(spare) % _PAGE :][:nbytes]


class Block:
    """Host memory, and the OpenCL buffer behind it or over it. Only a `pooled` one is counted and reused."""

    __slots__ = ("address", "array", "buffer", "lease_type", "pooled", "size")

    def __init__(self, array: Array, buffer: cl.Buffer | None, pooled: bool) -> None:
        self.buffer, self.array, self.pooled, self.address = buffer, array, pooled, address_of(array)
        self.size, self.lease_type = array.size, _lease_type(array.size)


class Lease:
    """The base of every array that is lent out, so the block returns only when the last view of it is gone."""

    pool: HostPool
    block: Block
    for_input: bool

    def __del__(self) -> None:
        self.pool.give(self.block)


@cache
def _lease_type(size: int) -> Any:
    """A lease that is also a ctypes array, which is the quickest thing for numpy to make a view of."""
    return type("Lease", (Lease, ctypes.c_char * size), {})


def lease_of(array: Any) -> Lease | None:
    while array is not None and not isinstance(array, Lease):
        array = array.obj if type(array) is memoryview else getattr(array, "base", None)
    return array


def is_for_input(value: Any) -> bool:
    return type(value) is np.ndarray and (lease := lease_of(value)) is not None and lease.for_input


class HostPool:
    """Pinned blocks for a device across a bus; page-aligned ones that a device can share otherwise."""

    def __init__(self, queue: cl.CommandQueue, pinned: bool, limit: int, make_room: Callable[[], None]) -> None:
        self._queue, self._pinned, self.limit, self._make_room = queue, pinned, limit, make_room
        self._idle: Shelf[int, Block] = Shelf()
        # The collector can end a lease at any point, even inside the lock, so returns go through a deque.
        self._returned: deque[Block] = deque()
        self._lock = threading.Lock()
        self._closed = False
        self.nbytes = self.in_use = self._most_in_use = self.allocations = 0

    def take(self, nbytes: int, patience: Patience) -> Block:
        """Never waits for a block: at the limit it gives ordinary memory, which is slower but right."""
        return self.take_sized(size_class(nbytes), patience)

    def take_sized(self, size: int, patience: Patience) -> Block:
        """As `take`, for a size that is already rounded."""
        with self._lock:
            # In a stream, the block that has just come back is the one that is wanted.
            if self._returned and self._returned[0].size == size:
                return self._returned.popleft()
            self._collect()
            block = self._idle.take(size)
            if block is not None:
                self.in_use += size
                return block
            if patience is Patience.NONE:
                raise TooSlow(Patience.COPY)
            pooled = self.in_use + size <= self.limit
            if pooled:
                self.in_use += size
                self.nbytes += size
                self._most_in_use = max(self._most_in_use, self.in_use)
            evicted = self._evict(min(self.limit, max(_IDLE_ALLOWANCE, 4 * self._most_in_use)))
        self._free(evicted)
        try:
            return retrying(lambda: self._allocate(size, pooled), self._make_room)
        except BaseException:
            with self._lock:
                self.in_use -= size * pooled
                self.nbytes -= size * pooled
            raise

    def give(self, block: Block) -> None:
        if block.pooled and not self._closed:
            self._returned.append(block)

    def lend(self, block: Block, shape: Shape, dtype: np.dtype[Any], for_input: bool = False) -> Array:
        lease = block.lease_type.from_address(block.address)
        lease.pool, lease.block, lease.for_input = self, block, for_input
        return np.ndarray(shape, dtype, lease)

    def trim(self) -> None:
        with self._lock:
            self._collect()
            evicted = self._evict(0)
        self._free(evicted)

    def close(self) -> None:
        self._closed = True
        self.trim()

    def _collect(self) -> None:
        while self._returned:
            block = self._returned.popleft()
            self.in_use -= block.size
            self._idle.put(block.size, block)

    def _evict(self, allowed: int) -> list[Block]:
        evicted = []
        while self._idle.count and (self.nbytes > allowed or self._idle.count > MOST_IDLE):
            size, block = self._idle.take_oldest()
            self.nbytes -= size
            evicted.append(block)
        return evicted

    def _free(self, blocks: list[Block]) -> None:
        if blocks and self._pinned:
            # Dropping a mapped array enqueues its unmapping, and the memory is freed once that has run.
            blocks.clear()
            self._queue.flush()

    def _allocate(self, size: int, pooled: bool) -> Block:
        self.allocations += 1
        context, flags = self._queue.context, cl.mem_flags
        if not self._pinned:
            array = _page_aligned(size)
            return Block(array, cl.Buffer(context, flags.READ_WRITE | flags.USE_HOST_PTR, hostbuf=array), pooled)
        if not pooled:
            return Block(_page_aligned(size), None, pooled)
        buffer = cl.Buffer(context, flags.READ_WRITE | flags.ALLOC_HOST_PTR, size)
        access: Any = cl.map_flags.READ | cl.map_flags.WRITE
        array = cl.enqueue_map_buffer(self._queue, buffer, access, 0, (size,), np.dtype(np.uint8))[0]
        return Block(array, buffer, pooled)
