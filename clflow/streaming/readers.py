"""The threads and tasks that read sources, and how they wait."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import threading
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping
from types import AsyncGeneratorType, GeneratorType
from typing import Any, cast

import anyio

from clflow.errors import InputError
from clflow.util.event_loop import Flag, alongside
from clflow.util.reading import reader_has_left

Source = Iterable[Any] | AsyncIterable[Any]
_Task = Callable[[], Coroutine[Any, Any, None]]

# How long leaving a block waits for its threads, which may be blocked inside a source for good.
_GRACE_SECONDS = 0.25


def check_source(source: object, what: str = "the source") -> None:
    iterable = isinstance(source, Iterable | AsyncIterable) or hasattr(source, "__getitem__")
    if not iterable or isinstance(source, str | bytes | Mapping):
        raise InputError(f"{what} must be an iterable of inputs, not {type(source).__name__}")


def drops(overflow: object) -> bool:
    if overflow not in ("wait", "drop_oldest"):
        raise InputError(f"overflow is 'wait' or 'drop_oldest', not {overflow!r}")
    return overflow != "wait"


@contextlib.contextmanager
def opened(source: Any, stopped: Callable[[], bool]) -> Iterator[Iterator[Any]]:
    """For a reader's own thread. A generator is closed at the end."""
    reader_has_left.set(stopped)
    items = iter(source)
    try:
        yield items
    finally:
        if isinstance(items, GeneratorType):
            with contextlib.suppress(Exception):
                items.close()


@contextlib.asynccontextmanager
async def opened_async(source: Source) -> AsyncIterator[AsyncIterator[Any]]:
    items = aiter(cast(AsyncIterable[Any], source))
    try:
        yield items
    finally:
        if isinstance(items, AsyncGeneratorType):
            with anyio.CancelScope(shield=True), contextlib.suppress(Exception):
                await items.aclose()


async def until_cancelled() -> None:
    """For a task that knows it is to be. If it went on to close its source, the cancel would cut that short."""
    task = asyncio.current_task() if asyncio._get_running_loop() else None
    if not (task and task.cancelling()):
        await anyio.sleep_forever()


class Readers:
    """What runs for as long as one block lasts. Any thread may start more."""

    def __init__(self) -> None:
        # Only the thread that enters and leaves the block writes this.
        self._serving: contextlib.AbstractAsyncContextManager[None] | None = None
        # Everything below is written under the lock.
        self._lock = threading.Lock()
        self._at_exit: Callable[[], None] | None = None
        self._threads, self._none_left = 0, Flag()
        self._unstarted: deque[tuple[_Task, Flag]] = deque()
        self._news = Flag()
        self._has_loop = self._closed = False

    def stop_at_exit(self, stop: Callable[[], None]) -> None:
        """A reader that is inside the driver when the interpreter ends would abort the process."""

        def leave() -> None:
            stop()
            self.leave()

        with self._lock:
            # A block that is cancelled as it is entered may have been left already.
            if not self._closed:
                self._at_exit = atexit.register(leave)

    def start_thread(self, function: Callable[[], None]) -> None:
        def run() -> None:
            try:
                function()
            finally:
                self._count_thread(-1)

        self._count_thread(1)
        threading.Thread(target=run, name="clflow-reader", daemon=True).start()

    def _count_thread(self, change: int) -> None:
        with self._lock:
            self._threads += change
            if self._closed and not self._threads:
                self._none_left.set()

    async def use_this_loop(self) -> None:
        """Without this, tasks get an asyncio loop on a thread of its own."""
        self._has_loop, self._serving = True, alongside(self._serve)
        await self._serving.__aenter__()

    def start_task(self, function: _Task, stop: Flag | None = None) -> None:
        """It is cancelled when `stop` is set, or the block ends."""
        with self._lock:
            self._unstarted.append((function, stop or Flag()))
            self._news.set()
            had_loop, self._has_loop = self._has_loop, True
        if not had_loop:
            self.start_thread(lambda: asyncio.run(self._serve()))

    async def _serve(self) -> None:
        async with anyio.create_task_group() as tasks:
            while True:
                with self._lock:
                    if self._closed:
                        break
                    news = self._news = Flag()
                    while self._unstarted:
                        tasks.start_soon(_until_stopped, *self._unstarted.popleft())
                await news.wait()
            tasks.cancel_scope.cancel()

    def _close(self) -> None:
        with self._lock:
            if self._at_exit:
                atexit.unregister(self._at_exit)
            self._closed, self._at_exit = True, None
            self._unstarted.clear()
            self._news.set()
        self._count_thread(0)

    def leave(self) -> None:
        """The threads must have been told to stop."""
        self._close()
        self._none_left.block(_GRACE_SECONDS)

    async def leave_async(self) -> None:
        self._close()
        if self._serving:
            # The block's own exception is not passed on, as a task group would wrap it.
            await self._serving.__aexit__(None, None, None)
        with anyio.move_on_after(_GRACE_SECONDS, shield=True):
            await self._none_left.wait()


async def _until_stopped(function: _Task, stop: Flag) -> None:
    async with alongside(function):
        await stop.wait()
