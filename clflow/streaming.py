"""Streams: a source of frames in, results out in order, with several frames on their way at once."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from types import AsyncGeneratorType, GeneratorType
from typing import TYPE_CHECKING, Any, Self

import anyio
import numpy as np

from clflow.errors import InputError
from clflow.patience import NONE, POLL_SECONDS, Patience, Signal, TooSlow, alongside, in_worker, next_turn
from clflow.pipeline import Pipeline
from clflow.result import Result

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
        self.dropped = 0
        # The frames that were read and are not yet delivered, each with its place in the source.
        self._window: deque[tuple[int, Job]] = deque()
        self._lock = threading.Lock()
        self._room = threading.Condition(self._lock)
        self._consumers: list[Signal] = []
        self._feeder: Signal | None = None
        # A frame in the caller's device memory is read where it lies, so the source waits until that is over.
        self._borrower: Job | None = None
        self._read = self._consuming = 0
        self._entered = self._ended = self._closed = False
        # The source's own error, until it is raised.
        self._errors: list[BaseException] = []
        self._task: contextlib.AbstractAsyncContextManager[None] | None = None
        self._stopped: Signal | None = None
        self._warmed: set[Executor] = set()
        # At thousands of frames a second, handing each between threads and tasks would cost more than the frame.
        # While deliveries are that brisk, the source is read in bursts and the consumer starts and polls the jobs.
        self._brisk_until = 0.0
        self._unstarted: deque[Job] = deque()
        self._yield_due = False

    async def __aenter__(self) -> Self:
        if self._entered:
            raise InputError("a stream can be entered only once")
        self._entered = True
        self._pipeline, self._executors = await self._ready()
        from clflow.runtime.job import Job

        self._new_job = Job
        self._capacity = sum(executor.depth for executor in self._executors)
        if isinstance(self._source, AsyncIterable) or type(self._source) in (list, tuple, np.ndarray):
            self._task = alongside(self._feed_on_loop)
            await self._task.__aenter__()
        else:
            self._stopped = Signal()
            threading.Thread(target=self._feed_on_thread, name="clflow-reader", daemon=True).start()
        return self

    async def __aexit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
            abandoned = list(self._window)
            self._window.clear()
            self._room.notify()
            self._wake_consumer()
        for _index, job in reversed(abandoned):
            job.cancel()
        while self._unstarted:
            self._unstarted.popleft().discard()
        if self._task:
            # The block's own exception is not passed on, as a task group would wrap it.
            await self._task.__aexit__(None, None, None)
        elif self._stopped:
            with anyio.move_on_after(_GRACE_SECONDS, shield=True):
                await self._stopped.wait()

    def __aiter__(self) -> Self:
        if not self._entered:
            raise InputError("enter the stream first: async with engine.stream(...) as results")
        return self

    async def __anext__(self) -> Result:
        """Cancelling loses no frame."""
        if not self._entered:
            self.__aiter__()
        self._consuming += 1
        try:
            if self._yield_due:
                self._yield_due = False
                await next_turn()
            deadline = time.perf_counter() + POLL_SECONDS
            while True:
                while self._unstarted:
                    self._unstarted.popleft().start(NONE)
                with self._lock:
                    head = self._window[0][1] if self._window else None
                pending = head.poll() if head else False
                with self._lock:
                    now = time.perf_counter()
                    if self._window and self._window[0][1].done:
                        index, job = self._window.popleft()
                        self._make_room(now)
                        break
                    if self._closed or (self._ended and not self._window):
                        raise self._errors.pop() if self._errors else StopAsyncIteration
                    soon = pending or (head is None and now < self._brisk_until)
                    signal = None if self._unstarted or (soon and now < deadline) else Signal()
                    if signal:
                        self._consumers.append(signal)
                        head = self._window[0][1] if self._window else None
                await (self._sleep(signal, head) if signal else next_turn())
        finally:
            self._consuming -= 1
        result = job.outcome()
        result.index = index
        return result

    async def _sleep(self, signal: Signal, head: Job | None) -> None:
        try:
            if head:
                head.watch()
            await signal.wait()
        except BaseException:
            with self._lock, contextlib.suppress(ValueError):
                self._consumers.remove(signal)
            raise

    def _make_room(self, now: float) -> None:
        brisk, self._brisk_until = now < self._brisk_until, now + POLL_SECONDS
        if not brisk or len(self._window) <= self._capacity // 2:
            self._room.notify()
            self._yield_due = True
            if self._feeder:
                self._feeder.set_here()

    def _wake_consumer(self) -> None:
        while self._consumers:
            self._consumers.pop().set()

    def _job_done(self, job: Job) -> None:
        with self._lock:
            if self._window and self._window[0][1] is job:
                self._wake_consumer()
            if job is self._borrower:
                self._borrower = None
                self._room.notify()
                if self._feeder:
                    self._feeder.set()

    def _must_wait(self) -> bool:
        """Errors are never dropped, so even with drop_oldest a consumer that is away can hold the source back."""
        most = 2 * self._capacity + 2 if self._drops else self._capacity
        return (len(self._window) >= most or self._borrower is not None) and not self._closed

    def _take_in(self, job: Job, patience: Patience) -> None:
        """Whatever must be done with a frame before the source is asked for the next. Raises TooSlow."""
        try:
            if self._copy:
                job.snapshot(patience)
            if len(self._warmed) < len(self._executors):
                self._warm(job, patience)
        except TooSlow:
            raise
        except Exception as error:
            job.fail(error)

    def _warm(self, job: Job, patience: Patience) -> None:
        """Fill the pools at the first frame, so that none is allocated later, when timing first needs it."""
        from clflow.runtime.warming import fill_pools

        job.plan(patience)
        run = job.runs[0]
        if run.executor not in self._warmed:
            if patience is Patience.NONE:
                raise TooSlow(Patience.COPY)
            fill_pools(run, run.executor.depth, staging=self._copy or run.executor.target.memory != "host")
            self._warmed.add(run.executor)

    def _push(self, job: Job, on_loop: bool = False) -> None:
        with self._lock:
            victim = job if self._closed else self._stalest() if len(self._window) >= self._capacity else None
            if victim is not job:
                self._window.append((self._read, job))
            if job.touches_device and self._copy and not job.done:
                self._borrower = job
            self._read += 1
            if self._window and self._window[0][1].done:
                self._wake_consumer()
            attended = not (self._drops or self._closed or self._borrower or self._consumers or job.done)
            job.polled = attended and (on_loop or time.perf_counter() < self._brisk_until)
            if job.polled and not on_loop:
                self._unstarted.append(job)
                return
        if victim:
            victim.cancel()
        job.start(NONE)

    def _stalest(self) -> Job | None:
        """Take out the oldest frame that is finished or has not begun, unless the consumer is about to get it.

        Dropping frames that are on the device would waste it, and a fast source would then starve the consumer.
        """
        for at, (_, job) in enumerate(self._window):
            if (job.done or not job.started) and job.error is None and not (at == 0 and self._consuming):
                del self._window[at]
                self.dropped += 1
                return job
        return None

    def _end(self, error: BaseException | None) -> None:
        with self._lock:
            self._ended, self._errors = True, [] if error is None or self._closed else [error]
            self._wake_consumer()

    def _job(self, item: Any) -> Job:
        return self._new_job(self._executors, self._pipeline, item, self._job_done, self._on_device)

    def _feed_on_thread(self) -> None:
        """A plain iterator may block, so it gets a thread, which also copies and submits its frames."""
        source: Any = self._source
        items = None
        try:
            items = iter(source)
            for item in items:
                if self._closed:
                    break
                job = self._job(item)
                del item
                self._take_in(job, Patience.BUILD)
                dropped = self.dropped
                self._push(job)
                if self.dropped != dropped:
                    # A source that never blocks would keep the interpreter from the threads that deliver results.
                    time.sleep(0)
                with self._lock:
                    while self._must_wait():
                        self._room.wait()
                if self._closed:
                    break
            self._end(None)
        except BaseException as error:
            self._end(error)
        with contextlib.suppress(Exception):
            if isinstance(items, GeneratorType):
                items.close()
        if self._stopped:
            self._stopped.set()

    async def _feed_on_loop(self) -> None:
        items = None
        try:
            items = aiter(self._source) if isinstance(self._source, AsyncIterable) else _as_async(self._source)
            async for item in items:
                job = self._job(item)
                del item
                try:
                    self._take_in(job, NONE)
                    self._push(job, on_loop=True)
                except TooSlow as slow:
                    await self._take_in_off_loop(job, slow.needed)
                while self._must_wait():
                    self._feeder = Signal()
                    # A waiter thread may have ended the wait before it could see the signal.
                    if self._must_wait():
                        await self._feeder.wait()
                if self._drops:
                    await anyio.lowlevel.checkpoint()
                if self._closed:
                    break
            self._end(None)
        except BaseException as error:
            self._end(error)
            if not isinstance(error, Exception):
                raise
        finally:
            if isinstance(items, AsyncGeneratorType):
                with anyio.CancelScope(shield=True), contextlib.suppress(Exception):
                    await items.aclose()

    async def _take_in_off_loop(self, job: Job, patience: Patience) -> None:
        """The worker pushes the job too, so that one abandoned midway still gives its memory back."""

        def finish(patience: Patience) -> None:
            self._take_in(job, patience)
            self._push(job)

        try:
            await in_worker(patience, lambda: finish(patience), always=True)
        except TooSlow as slow:
            await self._take_in_off_loop(job, slow.needed)


async def _as_async(items: Iterable[Any]) -> AsyncIterator[Any]:
    for item in items:
        yield item
