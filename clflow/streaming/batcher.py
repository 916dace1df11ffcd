"""Gathers a service's requests into batches for its model, and gives each request its own row of the answer."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import itertools
import threading
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, Self

import anyio
import numpy as np

from clflow.errors import ClflowError, InputError, Overloaded
from clflow.pipeline.model import list_pads
from clflow.result import Result, rows_of
from clflow.streaming.multiplex import check_batching
from clflow.streaming.results import Ready
from clflow.util.event_loop import Flag, alongside, if_quick, in_worker
from clflow.util.workers import long_wait

if TYPE_CHECKING:
    from clflow.runtime.execution.job import Job

# The batches under way at once. One that is not full leaves only if it would be the model's next.
_FULL_BATCHES, _PART_BATCHES = 4, 2
# A run on a GPU has a high fixed cost, so up to this many waiting requests share one, however the model takes them.
_MOST_IN_A_RUN = 128


class _Request:
    __slots__ = ("answer", "done", "error", "job", "since")

    def __init__(self, job: Job) -> None:
        self.job, self.done, self.since = job, Flag(), monotonic()
        self.answer: Any = None
        self.error: BaseException | None = None

    def end(self, answer: Any = None, error: BaseException | None = None) -> None:
        if not self.done.is_set:
            self.answer, self.error = answer, error
            self.done.set()


def _rows(answer: Any, count: int, what: str = "the model's answer") -> list[Any]:
    if isinstance(answer, Mapping):
        columns = {key: _rows(value, count, f"{what}[{key!r}]") for key, value in answer.items()}
        return [{key: column[row] for key, column in columns.items()} for row in range(count)]
    # A model with several outputs gives a tuple of arrays, which is sometimes as long as the batch.
    if isinstance(answer, tuple) and (hasattr(answer, "_make") or any(getattr(each, "ndim", 0) for each in answer)):
        outputs = (_rows(value, count, f"{what}[{at}]") for at, value in enumerate(answer))
        return [*map(getattr(answer, "_make", tuple), zip(*outputs))]
    try:
        length = len(answer)
    except TypeError:
        raise ClflowError(f"{what} must have a row for each request, but is {type(answer).__name__}") from None
    if length != count:
        raise ClflowError(f"{what} has {length} rows for a batch of {count} requests")
    return [answer[row] for row in range(count)]


def _give_rows(requests: Sequence[_Request], answer: Any) -> None:
    for request, row in zip(requests, _rows(answer, len(requests))):
        request.end(row)


def _ends_task(error: BaseException) -> bool:
    """A model raises CancelledError without its task being cancelled, if something that it awaits was."""
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task() if asyncio._get_running_loop() else None
        return bool(task and task.cancelling())
    if isinstance(error, BaseExceptionGroup):
        return any(map(_ends_task, error.exceptions))
    return isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit | anyio.get_cancelled_exc_class())


class Batcher:
    """An async context manager, which `Engine.batcher` makes. Leaving the block fails the requests that are left."""

    def __init__(
        self,
        ready: Ready,
        model: Callable[[Result], Any],
        batch: int,
        max_wait: float,
        max_queue: int,
        on_device: bool | Literal["cuda"],
        join: bool,
    ) -> None:
        check_batching(batch, max_wait)
        if not isinstance(max_queue, int | np.integer) or max_queue < 1:
            raise InputError(f"max_queue must be a whole number from 1, not {max_queue!r}")
        if not callable(model):
            raise InputError(f"the model must be a function of a Result, not {type(model).__name__}")
        self._ready, self._model, self._on_device, self._join = ready, model, on_device, join
        self._is_async = any(map(inspect.iscoroutinefunction, (model, type(model).__call__)))
        self._size, self._max_wait, self._max_queue = int(batch), float(max_wait), max_queue
        self._serving: contextlib.AbstractAsyncContextManager[None] | None = None
        # Everything below is written under the lock, as any loop may submit.
        self._lock = threading.Lock()
        self._open, self._news, self._busy = False, Flag(), 0
        # The requests that have not reached the model, and in order those of them that are ready for a run.
        self._waiting: set[_Request] = set()
        self._queue: dict[_Request, None] = {}

    async def __aenter__(self) -> Self:
        if self._serving:
            raise InputError("a batcher can be entered only once")
        self._serving = alongside(self._serve)
        self._pipeline, self._executors = await in_worker(self._ready)
        # OpenCL is imported only once a device is in use.
        from clflow.runtime import flow

        self._flow, self._model_lock, self._open = flow, anyio.Lock(fast_acquire=True), True
        # A batch's padding must not depend on other batches, and an OpenCL image cannot be cut.
        may_share = self._on_device is not True and not list_pads(self._pipeline)
        most = _MOST_IN_A_RUN if may_share and self._executors[0].resources.across_bus else 0
        self._most = max(most // self._size, 1) * self._size
        await self._serving.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._serving is not None
        self._close()
        # The block's own exception is not passed on, as a task group would wrap it.
        await self._serving.__aexit__(None, None, None)

    def _close(self) -> None:
        with self._lock:
            self._open, left = False, [*self._queue]
        for request in left:
            request.end(error=ClflowError("the batcher is closed"))

    async def submit(self, inputs: Any) -> Any:
        """This request's row of the model's answer. Raises `Overloaded` at once if `max_queue` others are waiting."""
        if not self._open:
            raise ClflowError(
                "the batcher is closed" if self._serving else "enter the batcher first, with `async with`"
            )
        request = _Request(job := self._flow.Job(self._executors, self._pipeline, inputs, self._on_device))
        # A traceback would hold this frame, and so the caller's buffers, long after a cancel or an error.
        del inputs
        try:
            with self._lock:
                if len(self._waiting) >= self._max_queue:
                    raise Overloaded(f"{self._max_queue} requests are waiting already, which is max_queue")
                self._waiting.add(request)
            if not if_quick(self._take_in, job):
                await in_worker(partial(self._take_in, job))
            with self._lock:
                if not self._open:
                    raise ClflowError("the batcher is closed")
                self._queue[request] = None
                if len(self._queue) in (1, self._size):
                    self._news.set()
            await request.done.wait()
            if request.error is not None:
                raise request.error
            return request.answer
        finally:
            with self._lock:
                self._waiting.discard(request)
                self._queue.pop(request, None)
            job.cancel()
            request.done.is_set, request.answer, request.error = True, None, None

    def _take_in(self, job: Job) -> None:
        """Files are read and arrays copied now, so that one which stalls or changes affects no batch."""
        try:
            self._flow.take_in(job, copy=True)
        except Exception as error:
            job.fail(self._flow.error_of(job, error))
        if job.error is not None:
            job.outcome()
        if job.is_list:
            raise InputError("a request is one input, not a list; submit each by itself")

    async def _serve(self) -> None:
        async with anyio.create_task_group() as tasks:
            while True:
                with self._lock:
                    news = self._news = Flag()
                    while (left := self._time_left()) is not None and left <= 0:
                        self._busy += 1
                        tasks.start_soon(self._serve_batch, self._take())
                with anyio.move_on_after(left):
                    await news.wait()

    def _time_left(self) -> float | None:
        """Until the next batch is due, or None if that takes more than time."""
        if len(self._queue) >= self._size:
            return 0 if self._busy < _FULL_BATCHES else None
        if self._queue and self._busy < _PART_BATCHES:
            return next(iter(self._queue)).since + self._max_wait - monotonic()
        return None

    def _take(self) -> list[_Request]:
        whole = len(self._queue) // self._size * self._size
        taken = [*itertools.islice(self._queue, min(whole or self._size, self._most))]
        for request in taken:
            del self._queue[request]
        return taken

    async def _serve_batch(self, requests: Sequence[_Request]) -> None:
        try:
            await self._answer(requests)
        except BaseException as error:
            # This ends every task of the batcher, so nothing would serve the others.
            self._close()
            # A cancelled task's traceback would keep the batch until a collection.
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            for request in requests:
                if not request.done.is_set:
                    request.end(error=ClflowError("the batcher is closed"))
            with self._lock:
                self._busy -= 1
                self._news.set()

    async def _answer(self, requests: Sequence[_Request]) -> None:
        requests = [request for request in requests if not request.done.is_set]
        if not requests:
            return
        done = Flag()
        job = self._flow.as_list([request.job for request in requests], self._executors, done.set)
        job.join, job.skips, job.one_row_each, job.label, job.capacity = self._join, True, True, "", self._most
        try:
            self._flow.submit_soon(job)
            await done.wait()
        except BaseException:
            job.cancel()
            raise
        # Where the rows are not along the first axis, a result cannot be cut into batches.
        is_uncut = len(requests) > self._size and any(len(own) != len(job.kept) for own in (job.result or {}).values())
        self._most = self._size if is_uncut else self._most
        if is_uncut or (job.error is not None and len(requests) > 1):
            # No one request was to blame, as when their outputs cannot be joined. Halving finds those that can.
            await self._answer(requests[: len(requests) // 2])
            await self._answer(requests[len(requests) // 2 :])
        elif job.error is not None:
            requests[0].end(error=job.error)
        else:
            for place, error in job.errors.items():
                error.item = None
                requests[place].end(error=error)
            await self._ask_model([requests[place] for place in job.kept], job.outcome())

    async def _ask_model(self, requests: Sequence[_Request], whole: Result) -> None:
        batches = [(requests, whole)]
        if len(requests) > self._size:
            edges = itertools.pairwise([*range(0, len(requests), self._size), len(requests)])
            batches = [(requests[start:stop], rows_of(whole, start, stop)) for start, stop in edges]
        async with self._model_lock:
            while batches:
                try:
                    answer = self._call(batches) if self._is_async else await in_worker(partial(self._call, batches))
                    if answer is not None:
                        _give_rows(batches[0][0], await answer)
                        del batches[0]
                except Exception as error:
                    for request in batches.pop(0)[0]:
                        request.end(error=error)
                except BaseException as error:
                    if _ends_task(error):
                        raise
                    for request in batches.pop(0)[0]:
                        request.end(error=ClflowError(f"the model raised {error!r}"))

    def _call(self, batches: list[tuple[Sequence[_Request], Result]]) -> Awaitable[Any] | None:
        """Answer the batches in turn and take them out, as far as one whose answer must be awaited."""
        with contextlib.nullcontext() if self._is_async else long_wait(external=True):
            while batches:
                requests, result = batches[0]
                with self._lock:
                    self._waiting.difference_update(requests)
                if not all(request.done.is_set for request in requests):
                    if inspect.isawaitable(answer := self._model(result)):
                        return answer
                    _give_rows(requests, answer)
                del batches[0]
        return None
