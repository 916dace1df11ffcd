"""One pass over a data set: a stream whose frames are batches."""

from __future__ import annotations

import _thread
import contextlib
import logging
import sys
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any, Self

from clflow.loading.columns import stacked
from clflow.result import Result
from clflow.runtime.opencl import process
from clflow.streaming.frames import Frames
from clflow.streaming.results import Results, read_on_thread
from clflow.streaming.window import Entry
from clflow.util.event_loop import Flag

_log = logging.getLogger("clflow.loader")
_CLOSING_SECONDS = 0.5


class Batches(Frames):
    """An entry's note is the batch's number, the rest of each of its items, and its job."""

    def note(self, entry: Entry) -> Entry:
        return entry

    def put(self, entry: Entry) -> None:
        from clflow.runtime import flow

        self.add(entry, borrows=False)
        flow.submit(entry.job)

    def _describe(self, result: Result, note: Any) -> None:
        result.index, rests, job = note
        result.extra = stacked(rests, job.kept)
        for error in result.errors.values():
            _log.warning("skipped %s", str(error))


class _Reading(Results):
    _kind = "loader"

    def __init__(self, entries: Callable[[Batches], Iterator[Entry]]) -> None:
        super().__init__()
        window = self._window = Batches(drops=False)
        self._readers.stop_at_exit(window.close)
        self._readers.start_thread(partial(read_on_thread, entries(window), window))
        self._opened = True


class Epoch:
    """An iterator of batches, plain and async. It needs no `with`, as it stops its reader once it is dropped.

    No traceback refers to it, as that would keep it alive after an error or Ctrl-C.
    """

    def __init__(self, entries: Callable[[Batches], Iterator[Entry]]) -> None:
        self._reading = _Reading(entries)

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
