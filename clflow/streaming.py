"""Streams: a source of frames in, results out in order, with several frames on their way at once."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from types import AsyncGeneratorType, GeneratorType
from typing import TYPE_CHECKING, Any, Self

import anyio
import numpy as np

from clflow.errors import InputError
from clflow.patience import NONE, Patience, Signal, TooSlow, alongside, in_worker
from clflow.pipeline import Pipeline
from clflow.result import Result
from clflow.window import Window

if TYPE_CHECKING:
    from clflow.runtime.executor import Executor
    from clflow.runtime.job import Job

# How long leaving a stream waits for its reader thread, which may be blocked inside the source for good.
_GRACE_SECONDS = 0.25


class Stream:
    """An async context manager, and an async iterator of results in the source's order.

    An error, whether the source's or a frame's, is raised as it is in that frame's place. After a frame's
    error, iterating again carries on with the next frame. Leaving the block stops the reading, abandons the
    frames in flight, and closes the source if it is a generator. `dropped` counts the frames dropped so far.
    """

    def __init__(
        self,
        ready: Callable[[], Awaitable[tuple[Pipeline, Sequence[Executor]]]],
        source: Iterable[Any] | AsyncIterable[Any],
        overflow: str,
        copy: bool,
        on_device: bool,
    ) -> None:
        if overflow not in ("wait", "drop_oldest"):
            raise InputError(f"overflow is 'wait' or 'drop_oldest', not {overflow!r}")
        iterable = isinstance(source, Iterable | AsyncIterable) or hasattr(source, "__getitem__")
        if not iterable or isinstance(source, str | bytes | Mapping):
            raise InputError(f"the source must be an iterable of inputs, not {type(source).__name__}")
        self._ready, self._source, self._drops = ready, source, overflow != "wait"
        self._copy, self._on_device = copy, on_device
        self._window: Window | None = None
        self._entered = False
        self._task: contextlib.AbstractAsyncContextManager[None] | None = None
        self._stopped: Signal | None = None
        self._warmed: set[Executor] = set()

    @property
    def dropped(self) -> int:
        return self._window.dropped if self._window else 0

    async def __aenter__(self) -> Self:
        if self._entered:
            raise InputError("a stream can be entered only once")
        self._entered = True
        self._pipeline, self._executors = await self._ready()
        from clflow.runtime.job import Job

        self._new_job = Job
        self._across_bus = all(executor.target.memory == "device" for executor in self._executors)
        capacity, ahead = sum(executor.depth for executor in self._executors), self._across_bus and not self._copy
        window = self._window = Window(capacity, self._drops, borrows=self._copy, stages_ahead=ahead)
        if isinstance(self._source, AsyncIterable) or type(self._source) in (list, tuple, np.ndarray):
            self._task = alongside(lambda: self._feed_on_loop(window))
            await self._task.__aenter__()
        else:
            self._stopped = Signal()
            threading.Thread(target=self._feed_on_thread, args=(window,), name="clflow-reader", daemon=True).start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open_window().close()
        if self._task:
            # The block's own exception is not passed on, as a task group would wrap it.
            await self._task.__aexit__(None, None, None)
        elif self._stopped:
            with anyio.move_on_after(_GRACE_SECONDS, shield=True):
                await self._stopped.wait()

    def __aiter__(self) -> Self:
        self._open_window()
        return self

    def __anext__(self) -> Coroutine[Any, Any, Result]:
        """Cancelling loses no frame."""
        return (self._window or self._open_window()).take()

    def _open_window(self) -> Window:
        if self._window is None:
            raise InputError("enter the stream first: async with engine.stream(...) as results")
        return self._window

    def _take_in(self, window: Window, job: Job, patience: Patience) -> None:
        """Whatever must be done with a frame before the source is asked for the next. Raises TooSlow."""
        try:
            if self._copy:
                job.stage(patience, snapshot=True)
            if len(self._warmed) < len(self._executors):
                self._warm(window, job, patience)
        except TooSlow:
            raise
        except Exception as error:
            job.fail(error)

    def _warm(self, window: Window, job: Job, patience: Patience) -> None:
        """Fill the pools at the first frame, so that none is allocated later, when timing first needs it."""
        from clflow.runtime.warming import fill_pools

        job.plan(patience)
        run = job.runs[0]
        executor = run.executor
        if executor not in self._warmed:
            if patience is Patience.NONE:
                raise TooSlow(Patience.COPY)
            # A longer queue would only make the frames that survive it staler.
            depth = executor.depth if self._drops else executor.depth_for(sum(each.loaded.nbytes for each in job.runs))
            fill_pools(run, depth, staging=self._copy or executor.target.memory != "host")
            window.capacity += depth - executor.depth
            self._warmed.add(executor)

    def _job(self, window: Window, item: Any) -> Job:
        return self._new_job(self._executors, self._pipeline, item, window.job_done, self._on_device)

    def _feed_on_thread(self, window: Window) -> None:
        """A plain iterator may block, so it gets a thread, which also copies and submits its frames."""
        source: Any = self._source
        items = None
        try:
            items = iter(source)
            for item in items:
                if window.closed:
                    break
                job = self._job(window, item)
                del item
                # Whatever can be left to the consumer is, as it stands still while this thread has the interpreter.
                if not (self._across_bus and window.brisk and self._warmed and job.can_wait()):
                    self._take_in(window, job, Patience.BUILD)
                dropped = window.dropped
                window.put(job)
                if window.dropped != dropped:
                    # A source that never blocks would keep the interpreter from the threads that deliver results.
                    time.sleep(0)
                if window.full:
                    window.block_until_room()
                if window.closed:
                    break
            window.end(None)
        except BaseException as error:
            window.end(error)
        with contextlib.suppress(Exception):
            if isinstance(items, GeneratorType):
                items.close()
        if self._stopped:
            self._stopped.set()

    async def _feed_on_loop(self, window: Window) -> None:
        items = None
        try:
            items = aiter(self._source) if isinstance(self._source, AsyncIterable) else _as_async(self._source)
            async for item in items:
                job = self._job(window, item)
                del item
                try:
                    self._take_in(window, job, NONE)
                    window.put(job, on_loop=True)
                except TooSlow as slow:
                    await self._take_in_off_loop(window, job, slow.needed)
                if window.full:
                    await window.wait_for_room()
                if self._drops:
                    await anyio.lowlevel.checkpoint()
                if window.closed:
                    break
            window.end(None)
        except BaseException as error:
            window.end(error)
            if not isinstance(error, Exception):
                raise
        finally:
            if isinstance(items, AsyncGeneratorType):
                with anyio.CancelScope(shield=True), contextlib.suppress(Exception):
                    await items.aclose()

    async def _take_in_off_loop(self, window: Window, job: Job, patience: Patience) -> None:
        """The worker puts the job in too, so that one abandoned midway still gives its memory back."""

        def finish() -> None:
            self._take_in(window, job, patience)
            window.put(job)

        try:
            await in_worker(patience, finish, always=True)
        except TooSlow as slow:
            await self._take_in_off_loop(window, job, slow.needed)


async def _as_async(items: Iterable[Any]) -> AsyncIterator[Any]:
    for item in items:
        yield item
