"""One pass over a data set: a stream whose frames are batches."""

from __future__ import annotations

import _thread
import contextlib
import logging
import sys
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from clflow.loading.columns import stacked
from clflow.result import Result
from clflow.runtime.opencl import process
from clflow.streaming.frames import Frames
from clflow.streaming.results import Results, read_on_thread
from clflow.util.event_loop import Flag
from clflow.util.workers import WorkerPool

if TYPE_CHECKING:
    from clflow.runtime.execution.job import Job

_log = logging.getLogger("clflow.loader")
_CLOSING_SECONDS = 0.5


class Batches(Frames):
    """A job's note is the batch's number, and the rest of each of its items."""

    pool: WorkerPool | None = None

    def note(self, job: Job) -> Job:
        return job

    def put(self, job: Job) -> bool:
        from clflow.runtime import flow

        self.add(job, borrows=False)
        flow.submit(job)
        return False

    def _result(self, job: Job, note: Any) -> Result:
        result = job.outcome()
        result.index, rests = note
        result.extra = stacked(rests, job.kept)
        for error in result.errors.values():
            _log.warning("skipped %s", str(error))
        return result


class _Reading(Results):
    _kind = "loader"

    def __init__(self, jobs: Callable[[Batches], Iterator[Job]]) -> None:
        super().__init__()
        window = self._window = Batches(drops=False)
        self._readers.stop_at_exit(window.close)
        self._readers.start_thread(partial(read_on_thread, jobs(window), window))
        self._opened = True


class Epoch:
    """An iterator of batches, plain and async. It needs no `with`, as it stops its reader once it is dropped.

    No traceback refers to it, as that would keep it alive after an error or Ctrl-C.
    """

    def __init__(self, jobs: Callable[[Batches], Iterator[Job]]) -> None:
        self._reading = _Reading(jobs)

    def __iter__(self) -> Self:
        return self

    __aiter__ = __iter__

    def __next__(self) -> Result:
        reading = self._reading
        del self
        return next(reading)

    def __anext__(self) -> Awaitable[Result]:
        return anext(self._reading)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or process.forked:
            return
        closed, reading = Flag(), self._reading

        def close() -> None:
            reading.__exit__()
            closed.set()

        # The collector may call this on a thread that holds a lock which closing needs. Python starts no thread as it
        # ends, but the reader has then been stopped already.
        with contextlib.suppress(RuntimeError):
            _thread.start_new_thread(close, ())
            closed.block(_CLOSING_SECONDS)
