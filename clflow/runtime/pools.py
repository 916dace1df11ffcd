"""Reuses device buffers and images from run to run, within a budget."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import pyopencl as cl

from clflow.patience import Patience, TooSlow
from clflow.planner.plan import ImageShape, Slot

T = TypeVar("T")

_CHANNEL_TYPES = {
    "float32": cl.channel_type.FLOAT,
    "float16": cl.channel_type.HALF_FLOAT,
    "uint8": cl.channel_type.UNORM_INT8,
}
MOST_IDLE = 512
# Memory that has not been needed lately is freed past this, or past four times the most ever in use.
_IDLE_ALLOWANCE = 256 << 20


def size_class(nbytes: int) -> int:
    """Sizes are rounded up by at most an eighth, so that similar ones share memory."""
    step = max(1 << max(nbytes.bit_length() - 4, 0), 64)
    return max(nbytes + -nbytes % step, step)


def image_format(dtype: Any) -> cl.ImageFormat:
    return cl.ImageFormat(cl.channel_order.RGBA, _CHANNEL_TYPES[dtype.name])


def make_image(context: cl.Context, shape: ImageShape) -> cl.Image:
    image: cl.Image = cl.create_image(
        context, cl.mem_flags.READ_WRITE, image_format(shape.dtype), (shape.width, shape.height)
    )
    return image


class Key(NamedTuple):
    """Memory with equal keys is interchangeable. A table's key holds its slot, as its contents matter."""

    nbytes: int
    image: ImageShape | None = None
    table: Slot | None = None


K = TypeVar("K", bound=Hashable)


class Shelf(Generic[K, T]):
    """Idle items by key, with the key used longest ago first. The owner does the locking."""

    def __init__(self) -> None:
        self._items: dict[K, list[T]] = {}
        self.count = 0

    def take(self, key: K) -> T | None:
        items = self._items.get(key)
        if not items:
            return None
        self.count -= 1
        item = items.pop()
        if not items:
            del self._items[key]
        return item

    def put(self, key: K, item: T) -> None:
        items = self._items[key] = self._items.pop(key, [])
        items.append(item)
        self.count += 1

    def take_oldest(self) -> tuple[K, T]:
        key = next(iter(self._items))
        item = self.take(key)
        assert item is not None
        return key, item


class DevicePool:
    """Drivers allocate lazily and promise more than they have, so the budget is kept here.

    The runs that are admitted never need more than the limit between them, so freeing idle memory always
    makes enough room.
    """

    def __init__(self, context: cl.Context, limit: int, make_room: Callable[[], None]) -> None:
        self._context, self.limit, self._make_room = context, limit, make_room
        self._idle: Shelf[Key, Any] = Shelf()
        self._lock = threading.Lock()
        self.nbytes = self.peak = self.in_use = self._most_in_use = self.allocations = 0

    def take(self, keys: Sequence[Key], extra: int, patience: Patience) -> list[Any]:
        """Memory for each key. `extra` counts bytes that the run holds outside the pool."""
        with self._lock:
            found = [self._idle.take(key) for key in keys]
            missing = [at for at, memory in enumerate(found) if memory is None]
            growth = extra + sum(keys[at].nbytes for at in missing) if missing else extra
            if patience is Patience.NONE and (missing or self.nbytes + growth > self.limit):
                self._shelve(keys, found)
                raise TooSlow(Patience.COPY)
            for key in keys:
                self.in_use += key.nbytes
            self.in_use += extra
            self.nbytes += growth
            self._most_in_use = max(self._most_in_use, self.in_use)
            allowed = min(self.limit, max(_IDLE_ALLOWANCE, 4 * self._most_in_use))
            evicted = self._evict(allowed) if patience is not Patience.NONE else None
            self.peak = max(self.peak, self.nbytes)
        del evicted
        try:
            for at in missing:
                found[at] = self._allocate(keys[at])
        except BaseException:
            self.give(keys, found, extra)
            raise
        return found

    def give(self, keys: Sequence[Key], memories: Sequence[Any], extra: int) -> None:
        """The end of a `take`. A memory that is None has left the pool for good."""
        with self._lock:
            self._shelve(keys, memories)
            self.in_use -= extra
            self.nbytes -= extra
            for key, memory in zip(keys, memories):
                self.in_use -= key.nbytes
                if memory is None:
                    self.nbytes -= key.nbytes

    def trim(self) -> None:
        with self._lock:
            evicted = self._evict(0)
        del evicted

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
        self.allocations += 1
        return retrying(lambda: allocate(self._context, key), self._make_room)


def allocate(context: cl.Context, key: Key) -> Any:
    if key.image:
        return make_image(context, key.image)
    if key.table:
        return cl.Buffer(context, cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR, hostbuf=key.table.table)
    return cl.Buffer(context, cl.mem_flags.READ_WRITE, key.nbytes)


def retrying(make: Callable[[], T], make_room: Callable[[], None]) -> T:
    try:
        return make()
    except (cl.Error, MemoryError):
        make_room()
        return make()
