"""Reuses the host memory that the device reaches fastest, for staging inputs and for holding results."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import math
import mmap
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from operator import attrgetter, methodcaller
from typing import Any

import numpy as np

from clflow.ir.tensor import Array, Shape
from clflow.runtime.memory.device_pool import coarse_class, retrying, size_class
from clflow.runtime.memory.shelf import MOST_IDLE, Shelf
from clflow.runtime.opencl.handles import Buffer, Queue
from clflow.runtime.opencl.memory import buffer_over, new_pinned
from clflow.util.workers import KeyedLocks

_log = logging.getLogger("clflow")

_PAGE = 4096
# From this size, numpy asks for huge pages.
_HUGE_PAGES_FROM = 4 << 20
# Past this, idle memory is freed once it is stale, or when the pool holds four times the most ever in use.
IDLE_ALLOWANCE = 128 << 20
# A driver launches nothing while it pins or unpins. So threads that would pin back to back leave it a pause, which
# is longer while blocks are coming back, and a sweep between runs unpins only about so many bytes.
_PINNING_PAUSE, _LONG_PAUSE, _LOOK_SECONDS = 4e-3, 25e-3, 1e-3
_UNPINNED_AT_ONCE = 8 << 20


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def page_aligned(nbytes: int) -> Array:
    if 0 < nbytes < _HUGE_PAGES_FROM:
        # From malloc, blocks that come and go on many threads would leave resident holes in each one's heap.
        # If the system has no mapping to give, numpy either finds room or raises the usual MemoryError.
        with contextlib.suppress(OSError):
            return np.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), np.uint8)
    spare = np.empty(nbytes + _PAGE, np.uint8)
    return spare[-address_of(spare) % _PAGE :][:nbytes]


class Block:
    """Host memory, and the OpenCL buffer behind it or over it. Only a `pooled` one is counted and reused."""

    __slots__ = ("address", "array", "buffer", "lease_type", "pooled", "size")

    def __init__(self, array: Array, buffer: Buffer | None, pooled: bool) -> None:
        self.buffer, self.array, self.pooled, self.address = buffer, array, pooled, address_of(array)
        self.size, self.lease_type = array.size, _lease_type(array.size)


class Lease:
    """The base of every array that is lent out, so the block returns only when the last view of it is gone."""

    pool: HostPool
    block: Block
    for_input: bool
    end: Callable[[], object] = bool

    # No line of Python runs here: a Ctrl-C that fell in one would be swallowed, and the block lost.
    __del__ = property(attrgetter("end"))


@cache
def _lease_type(size: int) -> Any:
    """A lease that is also a ctypes array, which is the quickest thing for numpy to make a view of."""
    return type("Lease", (Lease, ctypes.c_char * size), {})


def lease_of(array: Array) -> Lease | None:
    owner: Any = array.base
    # numpy points a view straight at the array that owns its memory, which is the usual end of the search.
    if type(owner) is np.ndarray:
        owner = owner.base
    while owner is not None and not isinstance(owner, Lease):
        owner = owner.obj if type(owner) is memoryview else getattr(owner, "base", None)
    return owner


def is_for_input(value: Any) -> bool:
    return type(value) is np.ndarray and (lease := lease_of(value)) is not None and lease.for_input


class HostPool:
    """Pinned blocks for a device across a bus; page-aligned ones that a device can share otherwise."""

    def __init__(self, queue: Queue, pinned: bool, limit: int, largest: int, make_room: Callable[[], None]) -> None:
        """`largest` is the size of the device's largest buffer."""
        self._queue, self._pinned, self._make_room = queue, pinned, make_room
        self.context, self.limit, self.largest = queue.context, limit, largest
        # The collector can end a lease at any point, even inside the lock, so any thread may append.
        self._returned: deque[Block] = deque()
        self._take_back: Callable[[Block], object] = self._returned.append
        # The turns at pinning, by size. A thread that has one notes when it pinned, or else found a block of its size.
        self._pinning, self._pinned_at = KeyedLocks(), 0.0
        self._found_at: dict[int, float] = {}
        # Everything below is under the lock. `in_use` includes what is returned and not yet collected.
        self._lock = threading.Lock()
        self._idle: Shelf[int, Block] = Shelf()
        self.nbytes = self.in_use = self._most_in_use = self.allocations = 0

    def take(self, size: int, may_allocate: bool) -> Block | None:
        """A block of a size from `size_class`, or None if there is no idle one and it may not allocate.

        It never waits long for a block: at the limit it gives ordinary memory, which is slower but right.
        """
        block = self._take(size, may_allocate and not self._pinned)
        if block or not (may_allocate and self._pinned):
            return block
        # Without the pauses, too few runs would end and give their blocks back, and yet more would be needed.
        asked = time.monotonic()
        with self._pinning.holding(size):
            flowing = self._found_at.get(size, -math.inf) > time.monotonic() - 2 * _LONG_PAUSE
            due = self._pinned_at + (_LONG_PAUSE if flowing else _PINNING_PAUSE) if self._pinned_at > asked else 0
            while not (block := self._take(size, False)) and time.monotonic() < due:
                time.sleep(_LOOK_SECONDS)
            if block:
                self._found_at[size] = time.monotonic()
            else:
                block, self._pinned_at = self._take(size, True), time.monotonic()
            return block

    def _take(self, size: int, may_allocate: bool) -> Block | None:
        with self._lock:
            # In a stream, the block that has just come back is the one that is wanted, and is still in the cache.
            if returned := self._returned:
                if (latest := returned.pop()).size == size:
                    return latest
                returned.append(latest)
            self._collect()
            block = self._idle.take(size)
            if block is not None:
                self.in_use += size
                return block
            if not may_allocate:
                return None
            self.allocations += 1
            pooled = self.in_use + size <= self.limit and size <= self.largest
            if pooled:
                self.in_use += size
                self.nbytes += size
                self._most_in_use = max(self._most_in_use, self.in_use)
            evicted = self._evict(min(self.limit, max(IDLE_ALLOWANCE, 4 * self._most_in_use)))
        self._free(evicted)
        try:
            return retrying(lambda: self._allocate(size, pooled), self._make_room)
        except BaseException:
            with self._lock:
                self.in_use -= size * pooled
                self.nbytes -= size * pooled
            raise

    def give(self, block: Block) -> None:
        if block.pooled:
            self._take_back(block)

    def lend(self, block: Block, shape: Shape, dtype: np.dtype[Any], for_input: bool = False) -> Array:
        lease = block.lease_type.from_address(block.address)
        lease.pool, lease.block, lease.for_input = self, block, for_input
        if block.pooled:
            lease.end = partial(methodcaller("_take_back", block), self)
        return np.ndarray(shape, dtype, lease)

    def new_array(self, shape: Shape, dtype: np.dtype[Any], nbytes: int, for_input: bool = False) -> Array:
        block = self.take(size_class(nbytes, self.largest), True)
        assert block is not None
        return self.lend(block, shape, dtype, for_input)

    def new_pixels(self, shape: Shape) -> Array:
        """For a picture that is decoded for one run."""
        block = self.take(coarse_class(math.prod(shape), self.largest), True)
        assert block is not None
        return self.lend(block, shape, np.dtype(np.uint8), for_input=True)

    def lent_bytes(self) -> int:
        with self._lock:
            self._collect()
            return self.in_use

    def sweep(self, busy: bool) -> None:
        """Free what is stale, down to the allowance. While the device is `busy`, pinned blocks go a few at a time."""
        evicted = []
        with self._lock:
            self._collect()
            least = self.nbytes - _UNPINNED_AT_ONCE if busy and self._pinned else 0
            for size in self._idle.sweep():
                if self.nbytes > max(self.in_use + IDLE_ALLOWANCE, least):
                    evicted.append(self._idle.take_oldest(size)[1])
                    self.nbytes -= size
        self._free(evicted)

    def trim(self) -> None:
        with self._lock:
            self._collect()
            evicted = self._evict(0)
        self._free(evicted)

    def close(self) -> None:
        # From now on, a block that comes back is just dropped.
        self._take_back = id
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
        if blocks:
            _log.debug("evicted %d idle host blocks", len(blocks))
        if blocks and self._pinned:
            # Dropping a mapped array enqueues its unmapping, and the memory is freed once that has run.
            blocks.clear()
            self._queue.flush()

    def _allocate(self, size: int, pooled: bool) -> Block:
        if self._pinned and pooled:
            return Block(*new_pinned(self._queue, size), pooled)
        array = page_aligned(size)
        # What is larger than any buffer can still be a joined result, or an input of which a part is read.
        return Block(array, None if self._pinned or size > self.largest else buffer_over(self.context, array), pooled)
