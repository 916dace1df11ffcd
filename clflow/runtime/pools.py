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


class Kit:
    """What one run takes from the pool. `extra` counts the bytes that it holds outside the pool."""

    def __init__(self, keys: Sequence[Key], extra: int) -> None:
        self.keys, self.extra, self.nbytes = keys, extra, extra + sum(key.nbytes for key in keys)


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
        # A stream asks for the same kit again and again, so the latest one's sets are kept together.
        self._last_kit: Kit | None = None
        self._whole: list[list[Any]] = []
        self._lock = threading.Lock()
        self.nbytes = self.peak = self.in_use = self._most_in_use = self.allocations = 0

    def take(self, kit: Kit, patience: Patience) -> list[Any]:
        """Memory for each of the kit's keys."""
        keys, extra = kit.keys, kit.extra
        with self._lock:
            if kit is self._last_kit and self._whole and self.nbytes + extra <= self.limit:
                self._count(kit, extra)
                return self._whole.pop()
            self._break_up()
            found = [self._idle.take(key) for key in keys]
            missing = [at for at, memory in enumerate(found) if memory is None]
            growth = extra + sum(keys[at].nbytes for at in missing)
            if patience is Patience.NONE and (missing or self.nbytes + growth > self.limit):
                self._shelve(keys, found)
                raise TooSlow(Patience.COPY)
            allowed = min(self.limit, max(_IDLE_ALLOWANCE, 4 * self._most_in_use, 4 * (self.in_use + kit.nbytes)))
            evicted = self._evict(allowed - growth) if patience is not Patience.NONE else None
            self._count(kit, growth)
            self._last_kit = kit
        del evicted
        try:
            for at in missing:
                found[at] = self._allocate(keys[at])
        except BaseException:
            self.give(kit, found)
            raise
        return found

    def _count(self, kit: Kit, growth: int) -> None:
        self.in_use += kit.nbytes
        self.nbytes += growth
        if self.in_use > self._most_in_use:
            self._most_in_use = self.in_use
        if self.nbytes > self.peak:
            self.peak = self.nbytes

    def give(self, kit: Kit, memories: list[Any], whole: bool = False) -> None:
        """The end of a `take`. Unless they are `whole`, a memory may be None, and has then left for good."""
        with self._lock:
            self.in_use -= kit.nbytes
            self.nbytes -= kit.extra
            if whole and kit is self._last_kit:
                self._whole.append(memories)
            else:
                self._shelve(kit.keys, memories)
                self.nbytes -= sum(key.nbytes for key, memory in zip(kit.keys, memories) if memory is None)

    def _break_up(self) -> None:
        while self._last_kit and self._whole:
            self._shelve(self._last_kit.keys, self._whole.pop())

    def trim(self) -> None:
        with self._lock:
            self._break_up()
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
