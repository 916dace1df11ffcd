"""Waits that suit a thread, asyncio and trio alike, and the way from an event loop to a worker."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import anyio

from clflow.util.workers import WorkerPool, WouldBlock, current, workers

T = TypeVar("T")
# Its `waker` is that of the asyncio loop which last ran on the thread.
_local = threading.local()


class _Waker:
    """Wakes an asyncio loop once for all the futures that are due. A wake-up costs a system call and the GIL."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self._due, self._called = loop, deque[asyncio.Future[None]](), False

    def wake(self, future: asyncio.Future[None]) -> None:
        # Inside one of its tasks, the loop is awake.
        if asyncio._get_running_loop() is self.loop and asyncio.current_task():
            if not future.done():
                future.set_result(None)
            return
        self._due.append(future)
        if not self._called:
            self._called = True
            self.loop.call_soon_threadsafe(self._resolve)

    def _resolve(self) -> None:
        self._called = False
        while self._due:
            if not (future := self._due.popleft()).done():
                future.set_result(None)


class Flag:
    """Any thread sets it, for good, and one thread or coroutine waits for that.

    A thread waits on a bare lock, as Ctrl-C can leave a `threading.Event` locked, and its setter would then hang.
    """

    __slots__ = ("_sleeper", "_wake", "is_set")

    def __init__(self) -> None:
        self.is_set = False
        self._wake: Callable[[Any], object] | None = None

    def set(self, _: object = None) -> None:
        self.is_set = True
        if wake := self._wake:
            # It may have been set before, or the loop may have closed since its coroutine was cancelled.
            try:  # noqa: SIM105 (suppress costs a microsecond a frame)
                wake(self._sleeper)
            except RuntimeError:
                pass

    def _sleep_on(self, sleeper: Any, wake: Callable[[Any], object]) -> bool:
        """The sleeper is there before the look, so a setter that comes too late for one finds the other."""
        self._sleeper, self._wake = sleeper, wake
        return not self.is_set

    def block(self, timeout: float = -1) -> None:
        lock = threading.Lock()
        lock.acquire()
        if self._sleep_on(lock, type(lock).release):
            lock.acquire(timeout=timeout)

    async def wait(self) -> None:
        if loop := asyncio._get_running_loop():
            waker: _Waker | None = getattr(_local, "waker", None)
            if waker is None or waker.loop is not loop:
                waker = _local.waker = _Waker(loop)
            # A bare future saves two turns of the loop over an event, which shows in a run of 100 microseconds.
            if self._sleep_on(future := loop.create_future(), waker.wake):
                await future
        else:
            import trio

            if self._sleep_on((event := trio.Event()).set, trio.lowlevel.current_trio_token().run_sync_soon):
                await event.wait()


def next_turn() -> Awaitable[None]:
    """Let the loop's other tasks run once."""
    return asyncio.sleep(0) if asyncio._get_running_loop() else anyio.lowlevel.checkpoint()


def if_quick(function: Callable[..., object], *arguments: object) -> bool:
    """Call a function on an event loop. Gives False if it came to something slow, and so stopped there."""
    outer, current.on_loop = current.on_loop, True
    try:
        function(*arguments)
    except WouldBlock:
        return False
    finally:
        current.on_loop = outer
    return True


@contextlib.asynccontextmanager
async def alongside(function: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    """Run a task for as long as the block lasts, then cancel it and wait for it."""
    if (loop := asyncio._get_running_loop()) is None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(function)
            yield
            tasks.cancel_scope.cancel()
        return
    # A task group would cancel again at every await, which cuts short the clean-up of code written for asyncio.
    task = loop.create_task(function())
    try:
        yield
    finally:
        task.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.wait([task])


async def in_worker(function: Callable[[], T], pool: WorkerPool | None = None) -> T:
    """Cancelling returns at once, and the function finishes by itself."""
    done, left, calls, values, errors = Flag(), Flag(), [function], list[T](), list[BaseException]()

    def call() -> None:
        try:
            # Taken out of its list, so that the user's arrays in it are let go before anyone hears of its end.
            values.append(calls.pop()())
        except BaseException as error:
            errors.append(error)
        done.set()
        if left.is_set:
            errors.clear()

    del function
    (pool or workers).submit(call)
    try:
        await done.wait()
    except BaseException:
        # An error that nobody takes would keep its frames, and their arrays, until a collection.
        left.set()
        errors.clear()
        raise
    if errors:
        raise errors.pop()
    return values.pop()
