"""Reuses device buffers and images from run to run, within a budget."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from clflow.planner.parts import ImageShape, Slot
from clflow.runtime.opencl import process
from clflow.runtime.opencl.handles import DriverError, Event, Queue
from clflow.runtime.opencl.memory import new_buffer, new_image, new_table, second_handle
from clflow.runtime.opencl.queues import STATUS, mark
from clflow.util.workers import before_slow_work

T = TypeVar("T")
_log = logging.getLogger("clflow")

# Past this, idle memory is freed once it is stale, or when the pool holds four times the most ever in use.
IDLE_ALLOWANCE = 256 << 20
SHARE_A_MARKER = 4
# Memory is stale once it has lain idle through this many sweeps.
STALE_SWEEPS = 3
_MOST_IDLE = 512
_LEAST_BYTES, _SMALL_BYTES, _COARSE_BYTES = 1024, 32 << 10, 256 << 20


def size_class(nbytes: int, largest: int) -> int:
    """Sizes are rounded up by at most an eighth, so that similar ones share memory, but never past `largest`.

    Small ones go up to a power of two. In finer classes, a mix of them would overflow the pool, and nearly every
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


class Allocation:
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
        # The allocations that runs have given back, which are in use until they are shelved. Any thread may append.
        self._ended: deque[tuple[Allocation, list[Any]]] = deque()
        self._closed = False
        # Makes a shared buffer of some size. It is set before any key is a shared one.
        self.new_shared: Callable[[int], Any]
        # Everything below is under the lock.
        self._lock = threading.Lock()
        # By key, idle memory after a rising number and the sweeps before it came. A key's newest is used first, so
        # what a burst left over grows old.
        self._idle = defaultdict[Key, list[tuple[int, int, Any]]](list)
        self._puts = self._sweeps = 0
        self.nbytes = self.peak = self.in_use = self._most_in_use = self.allocations = 0

    def take(self, wanted: Allocation) -> list[Any]:
        """Memory for each of the keys."""
        with self._lock:
            # A stream's next run takes just what its last gave back.
            if self._ended:
                allocation, found = last = self._ended.pop()
                if allocation is wanted and all(found):
                    return found
                self._ended.append(last)
            self._shelve()
            keys, missing, evicted, idle, growth = wanted.keys, [], [], self._idle, wanted.extra
            found = [own.pop()[2] if (own := idle[key]) else None for key in keys]
            if not all(found):
                self._collect()
                found = [memory or self._take_idle(key) for key, memory in zip(keys, found)]
                missing = [at for at, memory in enumerate(found) if memory is None]
                growth += sum([keys[at].nbytes for at in missing])
            if missing or self.nbytes + growth > self.limit:
                try:
                    before_slow_work()
                except BaseException:
                    self._put_back(keys, found)
                    raise
                allowed = max(IDLE_ALLOWANCE, 4 * self._most_in_use, 4 * (self.in_use + wanted.nbytes))
                evicted = self._evict(min(self.limit, allowed) - growth)
                self.allocations += len(missing)
            self.in_use += wanted.nbytes
            self.nbytes += growth
            self._most_in_use, self.peak = max(self._most_in_use, self.in_use), max(self.peak, self.nbytes)
        try:
            _free(evicted)
            for at in missing:
                found[at] = self._allocate(keys[at])
        except BaseException:
            self.give(wanted, found)
            raise
        return found

    def give(self, wanted: Allocation, memories: list[Any]) -> None:
        """The end of a `take`. A memory that is None has left the pool."""
        self._ended.append((wanted, memories))

    def settled(self) -> DevicePool:
        """Itself, with its counts up to date."""
        with self._lock:
            self._shelve()
        return self

    def _shelve(self) -> None:
        while self._ended:
            wanted, memories = self._ended.popleft()
            self.in_use -= wanted.nbytes
            self.nbytes -= wanted.nbytes - self._put_back(wanted.keys, memories)

    def _take_idle(self, key: Key) -> Any:
        return own.pop()[2] if (own := self._idle.get(key)) else None

    def _put_back(self, keys: Sequence[Key], memories: Sequence[Any]) -> int:
        """Gives the bytes that were put back."""
        nbytes, idle, sweeps = 0, self._idle, self._sweeps
        number = self._puts = self._puts + 1
        for key, memory in zip(keys, memories):
            if memory is not None:
                idle[key].append((number, sweeps, memory))
                nbytes += key[0]
        return nbytes

    def take_to_lend(self, key: Key) -> Any:
        """Memory for a result that is no part of a run's allocation. It no longer counts against the limit."""
        with self._lock:
            self._collect()
            memory = self._take_idle(key)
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

    def _collect(self) -> None:
        """Take back the results that were dropped, once the caller's commands are done with them."""
        self._shelve()
        if self._dropped:
            self._mark_dropped()
        while self._returned:
            key, memory, marker = self._returned[0]
            with contextlib.suppress(DriverError):
                status: Any = marker.get_info(STATUS)
                if status > 0:
                    return
                # Any other reference is the caller's, such as a handle that another library has retained.
                if status == 0 and memory.reference_count == 1:
                    self._adopt(key, memory)
            self._returned.popleft()

    def adopt(self, key: Key, memory: Any) -> None:
        """Take back memory that was lent by other means."""
        with self._lock:
            if not self._closed:
                self._shelve()
                self._adopt(key, memory)

    def _adopt(self, key: Key, memory: Any) -> None:
        if self.nbytes + key.nbytes <= self.limit:
            self.nbytes += self._put_back([key], [memory])
            self.peak = max(self.peak, self.nbytes)

    def sweep(self) -> None:
        """Free what is stale, down to the allowance."""
        with self._lock:
            self._collect()
            self._sweeps += 1
            before = self._sweeps - STALE_SWEEPS
            stale = sum([key.nbytes for key, own in self._idle.items() for _, since, _ in own if since <= before])
            evicted = self._evict(max(self.nbytes - stale, self.in_use + IDLE_ALLOWANCE))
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

    def _evict(self, allowed: int) -> list[Any]:
        """The oldest go first. They are returned, so that the driver frees them outside the lock."""
        evicted, idle = list[Any](), self._idle
        for key in [key for key, own in idle.items() if not own]:
            del idle[key]
        spare = _MOST_IDLE - sum(map(len, idle.values()))
        if self.nbytes > allowed or spare < 0:
            for _, key in sorted([(each[0], key) for key, own in idle.items() for each in own], key=itemgetter(0)):
                if self.nbytes > allowed or spare + len(evicted) < 0:
                    self.nbytes -= key.nbytes
                    evicted.append(idle[key].pop(0)[2])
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
