"""What a stream and a multiplex share: the block, the iteration, and the reading of sources."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, Self

from clflow.errors import InputError
from clflow.pipeline.model import Pipeline
from clflow.result import Result
from clflow.streaming.readers import Readers, Source, opened, opened_async, until_cancelled
from clflow.streaming.window import Window
from clflow.util.event_loop import Flag, if_quick, in_worker, next_turn
from clflow.util.workers import WorkerPool

if TYPE_CHECKING:
    from clflow.runtime.execution.executor import Executor

Ready = Callable[[], tuple[Pipeline, Sequence["Executor"]]]
# The longest that a task which never has to wait goes without letting the loop's other tasks run.
_TURN_SECONDS = 1e-3


class Intake(Protocol):
    """Where one source's items go."""

    # Set once no more is to be read.
    stop: Flag
    # The threads whose places it takes turns at for `put`, if it does.
    pool: WorkerPool | None

    def note(self, item: Any) -> Any:
        """What must be done on the source's own thread. Gives what `put` takes, or None to skip the item."""

    def put(self, noted: Any) -> bool:
        """Whatever must be done before the source is asked for its next item. It may be tried on a loop first.

        Gives whether a frame was dropped.
        """

    def room(self) -> Flag | None:
        """What to wait for, if anything, before the source is read again."""

    def end(self, error: BaseException | None) -> None: ...


def read_on_thread(source: Source, intake: Intake) -> None:
    """A plain iterator may block, so it gets a thread, which also copies its frames."""
    failure, pool, skips = None, intake.pool, 0
    try:
        with opened(source, lambda: intake.stop.is_set) as items:
            for item in items:
                if (noted := intake.note(item)) is None:
                    # Skipping is so quick that it needs a pause only now and then.
                    pauses = (skips := skips + 1) % 16 == 0
                else:
                    pauses = pool.call(partial(intake.put, noted)) if pool else intake.put(noted)
                del item, noted
                if pauses:
                    # A source that never blocks would keep the GIL from the threads that deliver results.
                    time.sleep(0)
                while room := intake.room():
                    room.block()
                if intake.stop.is_set:
                    break
    except BaseException as error:
        failure = error
    intake.end(failure)


async def read_on_loop(source: Source, intake: Intake) -> None:
    """What is too slow for the loop goes to a worker."""
    turn_due = 0.0
    try:
        async with opened_async(source) as items:
            async for item in items:
                noted = intake.note(item)
                del item
                if noted is not None and not if_quick(intake.put, noted):
                    await in_worker(partial(intake.put, noted), intake.pool)
                elif time.perf_counter() > turn_due:
                    await next_turn()
                    turn_due = time.perf_counter() + _TURN_SECONDS
                del noted
                while room := intake.room():
                    await room.wait()
                if intake.stop.is_set:
                    await until_cancelled()
                    break
    except Exception as error:
        intake.end(error)
    except BaseException as error:
        # A source that was stopped is past failing. Any other may have awaited something that was cancelled.
        intake.end(error if isinstance(error, asyncio.CancelledError) else None)
        raise
    else:
        intake.end(None)


class Results:
    """A context manager and an iterator of results, each both plain and async."""

    _kind: str
    _window: Window
    _ready: Ready

    def __init__(self) -> None:
        self._readers = Readers()
        self._entered = self._opened = self._on_loop = False
        self._turn_due = 0.0

    def _open(self, pipeline: Pipeline, executors: Sequence[Executor]) -> None:
        """Start reading. It may block."""
        raise NotImplementedError

    def _read(self, source: Source, intake: Intake) -> None:
        try:
            if isinstance(source, AsyncIterable):
                self._readers.start_task(partial(read_on_loop, source, intake), intake.stop)
            else:
                self._readers.start_thread(partial(read_on_thread, source, intake))
        except RuntimeError as error:
            # The system has no more threads to give.
            intake.end(error)

    def _claim(self) -> None:
        if self._entered:
            raise InputError(f"a {self._kind} can be entered only once")
        self._entered = True

    def _start(self) -> None:
        self._open(*self._ready())
        self._readers.stop_at_exit(self._window.close)
        self._opened = True

    def __enter__(self) -> Self:
        self._claim()
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._window.close()
        self._readers.leave()

    async def __aenter__(self) -> Self:
        self._claim()
        self._on_loop = True
        await self._readers.use_this_loop()
        try:
            await in_worker(self._start)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._window.close()
        await self._readers.leave_async()

    def _check_entered(self) -> None:
        if not self._opened:
            first = "stream" if self._kind == "stream" else "block"
            raise InputError(
                f"enter the {first} first: async with engine.{self._kind}(...) as results, or a plain with"
            )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        self._check_entered()
        if self._on_loop and self._kind == "stream":
            raise InputError("this stream was entered with `async with`, so iterate it with `async for`")
        while isinstance(found := self._window.take(), Flag):
            found.block()
        if found is None:
            raise StopIteration
        return found

    def __aiter__(self) -> Self:
        self._check_entered()
        return self

    async def __anext__(self) -> Result:
        """Cancelling loses no frame."""
        self._check_entered()
        window = self._window
        found: Result | Flag | None = None
        # A reader that runs at any of the waits below then leaves its frames to this consumer, and not to a waiter.
        window.awaited = True
        try:
            if time.perf_counter() > self._turn_due:
                await next_turn()
                self._turn_due = time.perf_counter() + _TURN_SECONDS
            while True:
                if polling := window.attend():
                    await polling
                if not isinstance(found := window.take(), Flag):
                    break
                await found.wait()
        except BaseException:
            window.give_up(found)
            raise
        if found is None:
            raise StopAsyncIteration
        try:
            return found
        finally:
            # A later frame that was launched from here may fail, and its error's traceback would then keep this result.
            del found
