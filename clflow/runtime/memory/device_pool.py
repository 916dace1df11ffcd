"""Reuses device buffers and images from run to run, within a budget."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from clflow.planner.parts import ImageShape, Slot
from clflow.runtime.memory.shelf import MOST_IDLE, Shelf
from clflow.runtime.opencl import process
from clflow.runtime.opencl.handles import DriverError, Event, Queue
from clflow.runtime.opencl.memory import new_buffer, new_image, new_table, second_handle
from clflow.runtime.opencl.queues import STATUS, mark

T = TypeVar("T")
_log = logging.getLogger("clflow")

# Past this, idle memory is freed once it is stale, or when the pool holds four times the most ever in use.
IDLE_ALLOWANCE = 256 << 20
SHARE_A_MARKER = 4
_LEAST_BYTES, _SMALL_BYTES, _COARSE_BYTES = 1024, 32 << 10, 256 << 20


def size_class(nbytes: int, largest: int) -> int:
    """Sizes are rounded up by at most an eighth, so that similar ones share memory, but never past `largest`.

    Small ones go up to a power of two. In finer classes, a mix of them would overflow a pool's shelf, and nearly every
    run would allocate.
    """
    if nbytes <= _SMALL_BYTES:
        rounded = max(1 << (nbytes - 1).bit_length(), _LEAST_BYTES)
    else:
        rounded = nbytes + -nbytes % (1 << nbytes.bit_length() - 4)
    return max(min(rounded, largest), nbytes)


def coarse_class(nbytes: int, largest: int) -> int:
    """For sizes that keep changing: all but small ones go up by at most a half, so that a few blocks serve them."""
    if not _SMALL_BYTES < nbytes <= min(_COARSE_BYTES, largest // 2):
        return size_class(nbytes, largest)
    return nbytes + -nbytes % (1 << nbytes.bit_length() - 2)


class Key(NamedTuple):
    """Memory with equal keys is interchangeable. A table's key holds its slot, as its contents matter.

    A `shared` buffer is one that CUDA reaches too.
    """

    nbytes: int
    image: ImageShape | None = None
    table: Slot | None = None
    shared: bool = False


class Kit:
    """What one run takes from the pool. `extra` counts the bytes that it holds outside the pool, and `lent` are the
    places of the keys whose memory goes to the caller."""

    def __init__(self, keys: Sequence[Key], extra: int, lent: Sequence[int] = ()) -> None:
        self.keys, self.extra, self.lent, self.nbytes = keys, extra, lent, extra + sum([key.nbytes for key in keys])


class _Loan:
    """Hangs on the handle that a caller gets, so it ends with the last array or view that uses that handle."""

    def __init__(self, end: Callable[[Key, Any], None], key: Key, memory: Any) -> None:
        self._end, self._key, self._memory = end, key, memory

    def __del__(self) -> None:
        self._end(self._key, self._memory)


class DevicePool:
    """Drivers allocate lazily and promise more than they have, so the budget is kept here.

    The runs that are admitted never need more than the limit between them, so freeing idle memory always
    makes enough room.
    """

    def __init__(self, user_queue: Queue, limit: int, make_room: Callable[[], None]) -> None:
        self._user_queue, self._context, self.limit, self._make_room = user_queue, user_queue.context, limit, make_room
        # Results that callers have dropped, and those that have an event after which their commands are done with
        # them. The collector can end a loan at any point, even inside the lock, so any thread may add to either.
        self._dropped: deque[tuple[Key, Any]] = deque()
        self._returned: deque[tuple[Key, Any, Event]] = deque()
        self._closed = False
        # Makes a shared buffer of some size. It is set before any key is a shared one.
        self.new_shared: Callable[[int], Any]
        # Everything below is under the lock.
        self._lock = threading.Lock()
        self._idle: Shelf[Key, Any] = Shelf()
        # A stream asks for the same kit again and again, so the latest one's sets are kept together.
        self._last_kit: Kit | None = None
        self._whole: list[list[Any]] = []
        self.nbytes = self.peak = self.in_use = self._most_in_use = self.allocations = 0

    def take(self, kit: Kit, may_allocate: bool) -> list[Any] | None:
        """Memory for each of the kit's keys, or None if that would take allocating or freeing and it may not."""
        keys, extra = kit.keys, kit.extra
        with self._lock:
            at_hand = kit is self._last_kit and self._whole and (not kit.lent or self._refill(kit, self._whole[-1]))
            if at_hand and self.nbytes + extra <= self.limit:
                self._count(kit, extra)
                return self._whole.pop()
            self._collect()
            found = [self._idle.take(key) for key in keys]
            missing = [at for at, memory in enumerate(found) if memory is None]
            growth = extra + sum(keys[at].nbytes for at in missing)
            if not may_allocate and (missing or self.nbytes + growth > self.limit):
                self._shelve(keys, found)
                return None
            allowed = min(self.limit, max(IDLE_ALLOWANCE, 4 * self._most_in_use, 4 * (self.in_use + kit.nbytes)))
            evicted = self._evict(allowed - growth) if may_allocate else []
            self._count(kit, growth)
            self._last_kit = kit
            self.allocations += len(missing)
        _free(evicted)
        try:
            for at in missing:
                found[at] = self._allocate(keys[at])
        except BaseException:
            self.give(kit, found)
            raise
        return found

    def _refill(self, kit: Kit, memories: list[Any]) -> bool:
        """Put memory in the place of what was lent, if there is any."""
        for at in kit.lent:
            key = kit.keys[at]
            if memories[at] is None:
                memories[at] = self._idle.take(key)
            if memories[at] is None:
                fits = self._returned and self._returned[0][0] == key and self.nbytes + key.nbytes <= self.limit
                if not fits or (found := self._next_returned()) is None:
                    return False
                memories[at] = found[1]
                self.nbytes += key.nbytes
        return True

    def _count(self, kit: Kit, growth: int) -> None:
        self.in_use += kit.nbytes
        self.nbytes += growth
        if self.in_use > self._most_in_use:
            self._most_in_use = self.in_use
        if self.nbytes > self.peak:
            self.peak = self.nbytes

    def give(self, kit: Kit, memories: list[Any], whole: bool = False) -> None:
        """The end of a `take`. A memory that is None has left the pool. If they are `whole`, only lent ones have."""
        with self._lock:
            self.in_use -= kit.nbytes
            self.nbytes -= kit.extra
            if whole and kit is self._last_kit:
                self._whole.append(memories)
                for at in kit.lent:
                    self.nbytes -= kit.keys[at].nbytes if memories[at] is None else 0
            else:
                self._shelve(kit.keys, memories)
                self.nbytes -= sum(key.nbytes for key, memory in zip(kit.keys, memories) if memory is None)

    def take_to_lend(self, key: Key) -> Any:
        """Memory for a result that is no part of a run's kit. From here on it does not count against the limit."""
        with self._lock:
            self._collect()
            memory = self._idle.take(key)
            self.nbytes -= 0 if memory is None else key.nbytes
            self.allocations += memory is None
        return self._allocate(key) if memory is None else memory

    def add_spares(self, keys: Sequence[Key]) -> None:
        """Allocate idle memory, as far as the limit allows."""
        for key in keys:
            if self.nbytes + key.nbytes <= self.limit:
                memory = self._allocate(key)
                with self._lock:
                    self.allocations += 1
                    self._adopt(key, memory)

    def lend(self, key: Key, memory: Any) -> Any:
        """A handle for the caller to keep. The memory comes back when they no longer do."""
        return second_handle(memory, _Loan(self._end_loan, key, memory))

    def _end_loan(self, key: Key, memory: Any) -> None:
        if not (self._closed or process.forked):
            self._dropped.append((key, memory))
            # While a stream has results to spare, several share one marker.
            if len(self._returned) < 2 or len(self._dropped) >= SHARE_A_MARKER:
                self._mark_dropped()

    def _mark_dropped(self) -> None:
        dropped = []
        with contextlib.suppress(IndexError):
            while self._dropped:
                dropped.append(self._dropped.popleft())
        try:
            marker = mark(self._user_queue)
        except DriverError:
            return
        self._returned.extend([(key, memory, marker) for key, memory in dropped])

    def _next_returned(self) -> tuple[Key, Any] | None:
        """None if the first is not ready, or turns out to be unfit for reuse."""
        key, memory, marker = self._returned.popleft()
        try:
            status: Any = marker.get_info(STATUS)
            if status > 0:
                self._returned.appendleft((key, memory, marker))
            # Any other reference is the caller's, such as a handle that another library has retained.
            return (key, memory) if status == 0 and memory.reference_count == 1 else None
        except DriverError:
            return None

    def _collect(self) -> None:
        """Shelve what is idle but not on the shelf."""
        while self._last_kit and self._whole:
            self._shelve(self._last_kit.keys, self._whole.pop())
        if self._dropped:
            self._mark_dropped()
        while self._returned:
            first = self._returned[0]
            if found := self._next_returned():
                self._adopt(*found)
            elif self._returned and self._returned[0][1] is first[1]:
                return

    def adopt(self, key: Key, memory: Any) -> None:
        """Take back memory that was lent by other means."""
        with self._lock:
            if not self._closed:
                self._adopt(key, memory)

    def _adopt(self, key: Key, memory: Any) -> None:
        if self.nbytes + key.nbytes <= self.limit:
            self._idle.put(key, memory)
            self.nbytes += key.nbytes
            self.peak = max(self.peak, self.nbytes)

    def sweep(self) -> None:
        """Free what is stale, down to the allowance."""
        evicted = []
        with self._lock:
            self._collect()
            for key in self._idle.sweep():
                if self.nbytes - self.in_use > IDLE_ALLOWANCE:
                    evicted.append(self._idle.take_oldest(key)[1])
                    self.nbytes -= key.nbytes
            evicted += self._evict(self.limit)
        _free(evicted)

    def trim(self) -> None:
        with self._lock:
            self._collect()
            self._returned.clear()
            evicted = self._evict(0)
        _free(evicted)

    def close(self) -> None:
        self._closed = True
        self.trim()

    def _shelve(self, keys: Sequence[Key], memories: Sequence[Any]) -> None:
        for key, memory in zip(keys, memories):
            if memory is not None:
                self._idle.put(key, memory)

    def _evict(self, allowed: int) -> list[Any]:
        """What is evicted is returned, so that the driver frees it outside the lock."""
        evicted = []
        while self._idle.count and (self.nbytes > allowed or self._idle.count > MOST_IDLE):
            key, memory = self._idle.take_oldest()
            self.nbytes -= key.nbytes
            evicted.append(memory)
        return evicted

    def _allocate(self, key: Key) -> Any:
        def make() -> Any:
            if key.shared:
                return self.new_shared(key.nbytes)
            if key.image:
                return new_image(self._context, key.image)
            return new_table(self._context, key.table.table) if key.table else new_buffer(self._context, key.nbytes)

        return retrying(make, self._make_room)


def _free(evicted: list[Any]) -> None:
    if evicted:
        _log.debug("evicted %d idle buffers and images", len(evicted))
        evicted.clear()


def retrying(make: Callable[[], T], make_room: Callable[[], None]) -> T:
    try:
        return make()
    except (DriverError, MemoryError):
        make_room()
        return make()
