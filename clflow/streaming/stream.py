"""Streams: a source of frames in, results out in order, with several frames on their way at once."""

from __future__ import annotations

import contextlib
import time
from collections.abc import AsyncIterable, Callable, Coroutine, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

import anyio
import numpy as np

from clflow.errors import InputError
from clflow.pipeline.model import Pipeline
from clflow.result import Result
from clflow.streaming.in_flight import Window
from clflow.streaming.readers import Readers, Source, check_source, drops, opened, opened_async, until_cancelled
from clflow.util.event_loop import BUILD, COPY, QUICK, Cost, alongside, in_worker

if TYPE_CHECKING:
    from clflow.runtime.execution.executor import Executor
    from clflow.runtime.execution.job import Job

# A source that answers this soon had its frame ready.
_READY_SECONDS = 150e-6


class Stream:
    """A context manager, and an iterator of results in the source's order, both plain and async.

    An error, whether the source's or a frame's, is raised as it is in that frame's place. After a frame's
    error, iterating again carries on with the next frame. Leaving the block stops the reading, abandons the
    frames in flight, and closes the source if it is a generator. `dropped` counts the frames dropped so far.
    """

    def __init__(
        self,
        ready: Callable[[], tuple[Pipeline, Sequence[Executor]]],
        source: Source,
        overflow: str,
        copy: bool,
        on_device: bool | Literal["cuda"],
        keep_source: bool = False,
    ) -> None:
        self._drops = drops(overflow)
        check_source(source)
        self._ready, self._source = ready, source
        self._copy, self._on_device, self._keep_source = copy, on_device, keep_source
        self._window: Window | None = None
        self._entered = False
        self._task: contextlib.AbstractAsyncContextManager[None] | None = None
        self._readers = Readers()
        # Only the feeder uses this.
        self._warmed: set[Executor] = set()
        self._cold = True

    @property
    def dropped(self) -> int:
        return self._window.dropped if self._window else 0

    def __enter__(self) -> Self:
        self._claim()
        window = self._new_window(*self._ready(), plain=True)
        try:
            if isinstance(self._source, AsyncIterable):
                self._readers.start_task(partial(self._feed_on_loop, window))
            else:
                self._readers.start_thread("reader", partial(self._feed_on_thread, window))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._open_window().close()
        self._readers.leave()

    async def __aenter__(self) -> Self:
        self._claim()
        window = self._new_window(*await in_worker(COPY, self._ready), plain=False)
        if isinstance(self._source, AsyncIterable) or type(self._source) in (list, tuple, np.ndarray):
            self._task = alongside(partial(self._feed_on_loop, window))
            await self._task.__aenter__()
        else:
            self._readers.start_thread("reader", partial(self._feed_on_thread, window))
        return self

    async def __aexit__(self, *_: object) -> None:
        self._open_window().close()
        if self._task:
            # The block's own exception is not passed on, as a task group would wrap it.
            await self._task.__aexit__(None, None, None)
        else:
            await self._readers.leave_async()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        if not (window := self._open_window()).plain:
            raise InputError("this stream was entered with `async with`, so iterate it with `async for`")
        return window.take_blocking()

    def __aiter__(self) -> Self:
        self._open_window()
        return self

    def __anext__(self) -> Coroutine[Any, Any, Result]:
        """Cancelling loses no frame."""
        return (self._window or self._open_window()).take()

    def _claim(self) -> None:
        if self._entered:
            raise InputError("a stream can be entered only once")
        self._entered = True

    def _new_window(self, pipeline: Pipeline, executors: Sequence[Executor], plain: bool) -> Window:
        from clflow.runtime.execution.job import Job

        self._pipeline, self._executors = pipeline, executors
        self._new_job = Job
        self._across_bus = all(executor.resources.target.memory == "device" for executor in executors)
        capacity = sum(executor.scheduler.depth for executor in executors)
        ahead = self._across_bus and not self._copy
        self._window = Window(capacity, self._drops, borrows=self._copy, stages_ahead=ahead, plain=plain)
        return self._window

    def _open_window(self) -> Window:
        if self._window is None:
            raise InputError("enter the stream first: async with engine.stream(...) as results, or a plain with")
        return self._window

    def _take_in(self, window: Window, job: Job, allowed: Cost, rushed: bool = False) -> Cost | None:
        """Whatever must be done with a frame before the source is asked for the next. It resumes as a job does.

        A reader is `rushed` if the source had the frame ready.
        """
        try:
            if job.snapshot and not job.detach(allowed):
                relayed = rushed and window.attended and self._across_bus and not self._cold
                needed = job.stage(QUICK) if relayed else allowed
                if relayed and needed is COPY and job.is_frame:
                    window.expect()
                if needed is not None and (needed := job.stage(allowed)):
                    return needed
            if self._cold:
                return job.plan(allowed) or self._warm(window, job, allowed)
        except Exception as error:
            job.fail(error)
        return None

    def _warm(self, window: Window, job: Job, allowed: Cost) -> Cost | None:
        """Fill the pools at the first frame, so that none is allocated later, when timing first needs it."""
        executor = job.executor
        if executor is None or executor in self._warmed:
            return None
        if allowed is QUICK:
            return COPY
        scheduler = executor.scheduler
        # A longer queue would only make the frames that survive it staler.
        depth = scheduler.depth if self._drops else scheduler.depth_for(sum(run.nbytes for run in job.runs))
        executor.fill_pools(job.runs[0], depth, staging=self._copy or not executor.in_place)
        window.widen(depth - scheduler.depth)
        self._warmed.add(executor)
        self._cold = len(self._warmed) < len(self._executors)
        return None

    def _job(self, window: Window, item: Any) -> Job:
        pipeline, notify = self._pipeline, window.job_done
        job = self._new_job(self._executors, pipeline, item, notify, self._on_device, None, (), self._copy)
        if self._cold:
            job.expect_repeats()
        return job

    def _feed_on_thread(self, window: Window) -> None:
        """A plain iterator may block, so it gets a thread, which also copies and submits its frames."""
        try:
            with opened(self._source, lambda: window.closed) as items:
                asked = 0.0
                for item in items:
                    if window.closed:
                        break
                    job, kept = self._job(window, item), item if self._keep_source else None
                    del item
                    # What can be left to the consumer is, as it stands still while this thread has the interpreter.
                    if not (self._across_bus and window.brisk and self._warmed and job.can_wait()):
                        self._take_in(window, job, BUILD, time.perf_counter() - asked < _READY_SECONDS)
                    dropped = window.dropped
                    window.put(job, kept)
                    del kept
                    if window.dropped != dropped:
                        # A source that never blocks would keep the interpreter from the threads that deliver results.
                        time.sleep(0)
                    if window.full:
                        window.block_until_room()
                    if window.closed:
                        break
                    asked = time.perf_counter()
            window.end(None)
        except BaseException as error:
            window.end(error)

    async def _feed_on_loop(self, window: Window) -> None:
        try:
            async with opened_async(self._source) as items:
                async for item in items:
                    job, kept = self._job(window, item), item if self._keep_source else None
                    del item
                    needed = self._take_in(window, job, QUICK)
                    if not needed:
                        window.put(job, kept, on_loop=True)
                    while needed:
                        work = partial(self._take_in_off_loop, window, job, kept, needed)
                        needed = await in_worker(needed, work, always=True)
                        del work
                    del kept
                    if window.full:
                        await window.wait_for_room()
                    if self._drops:
                        await anyio.lowlevel.checkpoint()
                    if window.closed:
                        await until_cancelled()
                        break
            window.end(None)
        except BaseException as error:
            window.end(error)
            if not isinstance(error, Exception):
                raise

    def _take_in_off_loop(self, window: Window, job: Job, kept: Any, allowed: Cost) -> Cost | None:
        """The worker puts the job in too, so that one abandoned midway still gives its memory back."""
        needed = self._take_in(window, job, allowed)
        if not needed:
            window.put(job, kept)
        return needed
