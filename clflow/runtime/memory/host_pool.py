"""The host memory that the device reaches fastest, for staging inputs and for holding results.

Pinning is slow, and holds up the GPU meanwhile. So memory is made in a few large chunks, and blocks of any size are cut
from those. A block is an array, and its bytes come back when the last view of it is gone.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import logging
import mmap
import threading
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

from clflow.ir.tensor import Array
from clflow.runtime.memory.device_pool import STALE_SWEEPS, retrying, size_class
from clflow.runtime.opencl.handles import Buffer, Queue
from clflow.runtime.opencl.memory import buffer_over, new_pinned
from clflow.util.workers import before_slow_work, when_free

_log = logging.getLogger("clflow")
_BYTE = np.dtype("uint8")
# Intel's CPU runtime silently copies a host pointer that is not aligned to the first, and its GPUs want the second.
ALIGNMENT, PAGE = 128, 4096
# From this size, numpy asks for huge pages.
_HUGE_PAGES_FROM = 4 << 20
# A new chunk adds a quarter to the pool, within these bounds, unless one block needs more.
_LEAST_CHUNK, _MOST_CHUNK = 64 << 10, 64 << 20
# Past this, idle chunks are freed once they are stale, or when the pool holds four times the most ever in use.
IDLE_ALLOWANCE = 128 << 20
_RECENT = range(3)


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def page_aligned(nbytes: int) -> Array:
    if 0 < nbytes < _HUGE_PAGES_FROM:
        # From malloc, blocks that come and go on many threads would leave resident holes in each one's heap.
        # If the system has no mapping to give, numpy either finds room or raises the usual MemoryError.
        with contextlib.suppress(OSError):
            return np.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), np.uint8)
    spare = np.empty(nbytes + PAGE, np.uint8)
    return spare[-address_of(spare) % PAGE :][:nbytes]


class Chunk:
    """Host memory, and the OpenCL buffer behind it if it is pinned. One that is past the limit has no `pool`."""

    def __init__(self, array: Array, buffer: Buffer | None, pool: HostPool | None) -> None:
        self.array, self.buffer, self.pool = array, buffer, pool
        self.start, self.stop = address_of(array), address_of(array) + array.size
        # The sweeps that it has lain through with no block in use.
        self.idle_sweeps = 0

    def between(self, start: int, stop: int) -> Array:
        return self.array[start - self.start : stop - self.start]


# A block's length, or -1 if it is not to be used again as it is; where it starts and stops, and where its chunk starts;
# and the buffer over it, if one has been made. That is slow, so it stays with a block that is used again.
Place = tuple[int, int, int, int, list[Buffer]]


class Lease:
    """The base of every block. It is `for_input` if whoever fills it leaves it alone once it is given to a run."""

    __slots__ = ()
    chunk: Chunk
    place: Place
    for_input: bool
    # No line of Python runs here: a Ctrl-C that fell in one would be swallowed, and the block lost.
    __del__ = property(attrgetter("end"))


@cache
def _lease_type(bits: int) -> Any:
    """A lease that is also a ctypes array, which is the quickest thing for numpy to make a view of."""
    return type("Lease", (Lease, ctypes.c_char * (1 << bits)), {"__slots__": ("chunk", "end", "for_input", "place")})


def lease_of(array: Array) -> Lease | None:
    owner: Any = array.base
    while type(owner) is np.ndarray:
        owner = owner.base
    while owner is not None and not isinstance(owner, Lease):
        owner = owner.obj if type(owner) is memoryview else getattr(owner, "base", None)
    return owner


class HostPool:
    """A best-fit allocator. Its memory is pinned for a device across a bus, and else ordinary."""

    def __init__(
        self, queue: Queue, pinned: bool, alignment: int, limit: int, largest: int, make_room: Callable[[], None]
    ) -> None:
        """`largest` is the size of the device's largest buffer."""
        self._queue, self._pinned, self._alignment, self._make_room = queue, pinned, alignment, make_room
        self.context, self.limit, self.largest = queue.context, limit, largest
        # The collector can end a lease at any point, even inside the lock, so any thread may append, or take one out.
        self._returned: deque[Place] = deque()
        # Held while a chunk is made, so that those who run short together make only one.
        self._growing = threading.Lock()
        # Everything below is under the lock. `in_use` includes what is returned and not yet collected.
        self._lock = threading.Lock()
        # In order of address. A chunk that has gone leaves with its holes, and later returns to it are ignored.
        self._chunks: dict[int, Chunk] = {}
        self._chunk_starts: list[int] = []
        # The free stretches: as (bytes, start) in order, and by each end to the other.
        self._holes: list[tuple[int, int]] = []
        self._stop_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        # Where the last block that was taken in order stops.
        self._next = 0
        self.nbytes = self.in_use = self._most_in_use = self.allocations = 0

    def take(self, nbytes: int, for_input: bool = False, in_order: bool = False) -> Array:
        """A block of bytes. It never waits for one: at the limit it gives ordinary memory, which is only slower.

        Blocks that are taken `in_order` mostly lie end to end, as in a ring, so that one upload takes many.
        """
        returned = self._returned
        # Runs of one shape take the blocks that the last gave back, which need not become holes first.
        for _ in () if in_order else _RECENT:
            try:
                place = returned.pop()
            except IndexError:
                break
            if place[0] == nbytes and (chunk := self._chunks.get(place[3])):
                return self._lend(chunk, place, nbytes, for_input)
            returned.appendleft(place)
        size = nbytes + -nbytes % self._alignment or self._alignment
        if (found := self._cut(size, in_order)) is None:
            before_slow_work()
            with self._growing:
                found = self._cut(size) or self._grow(size)
        chunk, start = found
        return self._lend(chunk, (nbytes, start, start + size, chunk.start, []), nbytes, for_input)

    def _lend(self, chunk: Chunk, place: Place, nbytes: int, for_input: bool) -> Array:
        # The type's size is only nominal, so that a few types serve all blocks.
        lease = _lease_type(nbytes.bit_length()).from_address(place[1])
        lease.end = partial(self._returned.append, place) if chunk.pool else bool
        lease.chunk, lease.place, lease.for_input = chunk, place, for_input
        return np.ndarray(nbytes, _BYTE, lease)

    def buffer_of(self, block: Array) -> Buffer:
        """For a device that shares host memory: a buffer over a block or a part of one. It may not keep that alive."""
        if not isinstance(lease := block.base, Lease):
            return buffer_over(self.context, block)
        _, start, _, _, buffers = lease.place
        if not buffers:
            buffers.append(buffer_over(self.context, lease.chunk.between(start, start + block.size)))
        return buffers[0]

    def split(self, block: Array, sizes: Sequence[int]) -> list[Array]:
        """The block as several, end to end, each of which comes back by itself. The whole must not be used again."""
        whole: Any = lease_of(block)
        chunk, (_, start, stop, within, _) = whole.chunk, whole.place
        edges = [*itertools.accumulate(sizes, initial=start)]
        # Parts that are kept leave holes too small for the next batch. Once those have bloated the pool, it copies.
        if not chunk.pool or self.nbytes > IDLE_ALLOWANCE + 4 * self._most_in_use:
            return [chunk.between(*span).copy() for span in itertools.pairwise(edges)]
        whole.end = partial(self._returned.append, (-1, edges[-1], stop, within, []))
        return [self._lend(chunk, (-1, at, at + size, within, []), size, False) for at, size in zip(edges, sizes)]

    def _cut(self, size: int, in_order: bool = False) -> tuple[Chunk, int] | None:
        with when_free(self._lock):
            self._collect()
            holes = self._holes
            least = size, 0
            if in_order and (room := self._stop_of.get(self._next, 0) - self._next) >= size:
                least = room, self._next
            elif in_order and holes and holes[-1][0] >= 4 * size:
                # The best fit would have no room for the next few.
                least = 4 * size, 0
            for at in range(bisect_left(holes, least), len(holes)):
                room, first = holes[at]
                if (start := first + -first % self._alignment) + size <= first + room:
                    del holes[at], self._stop_of[first], self._start_of[first + room]
                    self._add_hole(first, start)
                    self._add_hole(start + size, first + room)
                    self._next = start + size if in_order else self._next
                    return self._use(self._chunk_at(start), size), start
        return None

    def _use(self, chunk: Chunk, size: int) -> Chunk:
        chunk.idle_sweeps = 0
        self.in_use += size
        if self.in_use > self._most_in_use:
            self._most_in_use = self.in_use
        return chunk

    def _chunk_at(self, address: int) -> Chunk:
        return self._chunks[self._chunk_starts[bisect_left(self._chunk_starts, address + 1) - 1]]

    def _add_hole(self, start: int, stop: int) -> None:
        if start < stop:
            insort(self._holes, (stop - start, start))
            self._stop_of[start], self._start_of[stop] = stop, start

    def _remove_hole(self, start: int) -> int:
        stop = self._stop_of.pop(start)
        del self._holes[bisect_left(self._holes, (stop - start, start))], self._start_of[stop]
        return stop

    def _collect(self) -> None:
        """Two chunks may be neighbours in memory, but a hole never spans them."""
        while self._returned:
            try:
                _, start, stop, _, _ = self._returned.popleft()
            except IndexError:
                return
            self.in_use -= stop - start
            if start < stop:
                if stop in self._stop_of and stop not in self._chunks:
                    stop = self._remove_hole(stop)
                if start in self._start_of and start not in self._chunks:
                    self._remove_hole(start := self._start_of[start])
                self._add_hole(start, stop)

    def _grow(self, size: int) -> tuple[Chunk, int]:
        # Blocks of this size will come again, and are better pinned together than one by one.
        step = max(self.nbytes // 4, _LEAST_CHUNK, min(self.nbytes, 8 * size) * self._pinned)
        wanted = max(size_class(size, self.largest), min(step, _MOST_CHUNK, self.largest))
        allowed = max(IDLE_ALLOWANCE, 4 * self._most_in_use, 4 * (self.in_use + size))
        self._free_idle(lambda _: self.nbytes + size > self.limit or self.nbytes + wanted > allowed)
        self.allocations += 1
        if (nbytes := min(wanted, self.limit - self.nbytes)) < size or size > self.largest:
            chunk = Chunk(retrying(partial(page_aligned, size), self._make_room), None, None)
            return chunk, chunk.start
        chunk = Chunk(*retrying(partial(self._allocate, nbytes), self._make_room), self)
        start = chunk.start
        with when_free(self._lock):
            self._chunks[start] = self._use(chunk, size)
            insort(self._chunk_starts, start)
            self.nbytes += nbytes
            self._add_hole(start + size, chunk.stop)
        return chunk, start

    def _allocate(self, nbytes: int) -> tuple[Array, Buffer | None]:
        return new_pinned(self._queue, nbytes) if self._pinned else (page_aligned(nbytes), None)

    def reserve(self, sizes: Sequence[int]) -> None:
        """Make room now for blocks of these sizes at once, as far as half the limit allows."""
        blocks = [self.take(size) for size in sizes if self.in_use + size <= self.limit // 2]
        del blocks

    def settled(self) -> HostPool:
        """Itself, with its counts up to date."""
        with when_free(self._lock):
            self._collect()
        return self

    def sweep(self, busy: bool) -> None:
        """Free what is stale, down to the allowance. Unpinning holds up a `busy` device, so it then frees one chunk."""
        least = self.nbytes - 1 if busy and self._pinned else 0

        def is_stale(chunk: Chunk) -> bool:
            chunk.idle_sweeps += 1
            return chunk.idle_sweeps >= STALE_SWEEPS and self.nbytes > max(self.in_use + IDLE_ALLOWANCE, least)

        self._free_idle(is_stale)

    def trim(self) -> None:
        self._free_idle(lambda _: True)

    def close(self) -> None:
        """The chunks that results still lie in are freed with the last of those."""
        self.trim()
        with when_free(self._lock):
            for chunk in self._chunks.values():
                chunk.pool = None
            self._returned, self._chunks, self._chunk_starts = deque(), {}, []
            self._holes, self._stop_of, self._start_of = [], {}, {}
            self.nbytes = self.in_use = self.limit = 0

    def _free_idle(self, is_unwanted: Callable[[Chunk], bool]) -> None:
        freed = []
        with when_free(self._lock):
            self._collect()
            for start, chunk in reversed([*self._chunks.items()]):
                if self._stop_of.get(start) == chunk.stop and is_unwanted(chunk):
                    self._remove_hole(start)
                    self._chunk_starts.remove(start)
                    self.nbytes -= chunk.array.size
                    freed.append(self._chunks.pop(start))
                del chunk
        if freed:
            _log.debug("freed %d idle chunks of host memory", len(freed))
            # Dropping a mapped array enqueues its unmapping, and the memory is freed once that has run.
            freed.clear()
            if self._pinned:
                self._queue.flush()
