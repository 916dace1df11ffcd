"""Streams: a source of frames in, results out in order, with several frames on their way at once."""

from __future__ import annotations

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from clflow.errors import InputError
from clflow.pipeline.model import Pipeline
from clflow.result import Result
from clflow.streaming.readers import Source, check_source, drops
from clflow.streaming.relay import Relay
from clflow.streaming.results import Ready, Results
from clflow.streaming.window import Entry, Window
from clflow.util.event_loop import Flag
from clflow.util.workers import current, when_free

if TYPE_CHECKING:
    from clflow.runtime.execution.executor import Executor
    from clflow.runtime.execution.job import Job

_log = logging.getLogger("clflow")


class Frames(Window):
    """The jobs of one source, each of which goes to the engine as soon as it is read. An entry's note is the frame's
    index, and the item if that is kept."""

    def __init__(self, drops: bool) -> None:
        super().__init__()
        self.stop, self._drops = Flag(), drops
        # How many may be between the source and the consumer. Only the reader writes it.
        self.capacity = 1
        self._reader: Flag | None = None
        # The job that the device reads in the source's own memory.
        self._borrower: Job | None = None
        # The source's own error, until it is raised.
        self._errors: list[BaseException] = []
        self.dropped, self._ended = 0, False
        # For a pipeline with state, the window itself submits each job. Both are set before the first frame.
        self.relay: Relay | None = None
        self.submit: Callable[[Job], None]

    def take(self) -> Result | Flag | None:
        try:
            return super().take()
        finally:
            self.pass_state_on()

    def job_done(self, job: Job) -> None:
        super().job_done(job)
        self.pass_state_on()

    def pass_state_on(self) -> None:
        """Start the next frame, if the one before has left its state.

        A frame that has begun is never dropped, since later ones would show its mark. So where frames are dropped, the
        next begins only once the last is taken, or the results would go stale.
        """
        if relay := self.relay:
            with when_free(self._lock):
                entries = itertools.islice(self._entries, 1 if self._drops else None)
                job = None if relay.busy else next((entry.job for entry in entries if not entry.job.done), None)
                relay.busy = relay.busy or job
            if job:
                relay.hand_to(job)
                self.submit(job)

    def add(self, entry: Entry, borrows: bool) -> bool:
        """Before the job is submitted. Gives whether any frame was dropped."""
        with when_free(self._lock):
            if not self.closed:
                self._entries.append(entry)
                self._borrower = entry.job if borrows and not entry.job.done else None
                if self._entries[0].job.done:
                    self._wake_consumers()
            stale = [entry.job] if self.closed else self._take_out_stale()
        for job in stale:
            job.cancel()
        return bool(stale)

    def _is_full(self, slack: int = 0) -> bool:
        """Errors are never dropped, so even with drop_oldest a consumer that is away can hold the source back."""
        most = 2 * self.capacity + 2 if self._drops else self.capacity
        return (len(self._entries) + slack >= most or self._borrower is not None) and not self.closed

    def room(self) -> Flag | None:
        with when_free(self._lock):
            self._reader = Flag() if self._is_full() else None
            return self._reader

    def end(self, error: BaseException | None) -> None:
        with when_free(self._lock):
            self._ended, self._errors = True, [] if error is None or self.closed else [error]
            self._wake_consumers()

    def _wake_reader(self) -> None:
        # Where the window is deep, the reader is woken for several frames at once, as each waking costs the GIL.
        slack = 0 if self._drops or self.closed else self.capacity // 8 * 4
        if self._reader and not self._is_full(slack):
            self._reader.set()
            self._reader = None

    def _has_more(self) -> bool:
        if self._errors:
            raise self._errors.pop()
        return not self._ended

    def _taken(self, entry: Entry) -> None:
        if self.relay:
            self.relay.take_from(entry.job)
        if entry.job is self._borrower:
            self._borrower = None
        self._wake_reader()

    def _finished(self, job: Job) -> list[Job]:
        if self.relay:
            self.relay.take_from(job)
        if job is self._borrower:
            self._borrower = None
        stale = self._take_out_stale()
        self._wake_reader()
        return stale

    def _closing(self, abandoned: deque[Entry]) -> None:
        self.relay = None
        self.stop.set()
        self._wake_reader()

    def _describe(self, result: Result, note: Any) -> None:
        result.index, result.source = note

    def _may_drop(self, job: Job) -> bool:
        if self.relay:
            return not job.done and job is not self.relay.busy
        return (job.done or not job.started) and job.error is None

    def _take_out_stale(self) -> list[Job]:
        """Shrink to the capacity by the oldest frames that are finished or have not begun, unless one is awaited.

        Dropping frames that are on the device would waste it, and a fast source would then starve the consumer.
        The newest stays too, as it may be the last.
        """
        if not self._drops or (excess := len(self._entries) - self.capacity) <= 0:
            return []
        older = itertools.islice(self._entries, self.awaited, len(self._entries) - 1)
        stale = [entry for entry in older if self._may_drop(entry.job)][:excess]
        for entry in stale:
            self._entries.remove(entry)
            _log.debug("a stream dropped frame %d", entry.note[0])
        self.dropped += len(stale)
        if self._entries[0].job.done:
            self._wake_consumers()
        return [entry.job for entry in stale]


class Stream(Results):
    """A context manager, and an iterator of results in the source's order, both plain and async.

    An error, whether the source's or a frame's, is raised as it is in that frame's place. After a frame's
    error, iterating again carries on with the next frame. Leaving the block stops the reading, abandons the
    frames in flight, and closes the source if it is a generator. `dropped` counts the frames dropped so far.
    """

    _kind = "stream"
    _window: Frames

    def __init__(
        self,
        ready: Ready,
        source: Source,
        overflow: str,
        copy: bool,
        on_device: bool | Literal["cuda"],
        keep_source: bool = False,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        self._ready, self._window = ready, Frames(drops(overflow))
        check_source(source)
        self._source, self._options = source, (drops(overflow), copy, on_device, keep_source, seed)

    @property
    def dropped(self) -> int:
        return self._window.dropped

    def _open(self, pipeline: Pipeline, executors: Sequence[Executor]) -> None:
        # State stays on one device.
        executors = executors[:1] if pipeline.state else executors
        self._read(self._source, FrameIntake(self._window, pipeline, executors, *self._options))


class FrameIntake:
    """Makes a job of each item of a stream's source. Only that source's reader uses it."""

    def __init__(
        self,
        frames: Frames,
        pipeline: Pipeline,
        executors: Sequence[Executor],
        drops: bool,
        copy: bool,
        on_device: bool | Literal["cuda"],
        keep_source: bool,
        seed: int | None,
    ) -> None:
        # OpenCL is imported only once a device is in use.
        from clflow.runtime import flow

        self._flow, self._frames, self._pipeline, self._executors = flow, frames, pipeline, executors
        self._drops, self._copy, self._on_device, self._keep_source, self._seed = (
            drops,
            copy,
            on_device,
            keep_source,
            seed,
        )
        self.stop, self.room, self.end = frames.stop, frames.room, frames.end
        self._read = 0
        # The frames that may be on their way, by device. Each device's first frame settles its number.
        self._depths = {executor: executor.scheduler.depth for executor in executors}
        self._cold = {*executors}
        frames.capacity = sum(self._depths.values())
        if pipeline.state:
            frames.relay, frames.submit = Relay(flow.set_state), flow.submit_soon

    def note(self, item: Any) -> Entry:
        job = self._flow.Job(self._executors, self._pipeline, item, self._on_device, self._frames.job_done)
        job.seed, job.index = self._seed, self._read
        self._read += 1
        return Entry(job, (job.index, item if self._keep_source else None))

    def put(self, entry: Entry) -> None:
        job, flow = entry.job, self._flow
        try:
            if self._cold and not self.stop.is_set:
                flow.take_in(job, copy=False)
                if job.executor in self._cold and not job.done:
                    self._depths[job.executor] = flow.warm_up_stream(job, self._drops, self._copy)
                    self._frames.capacity = sum(self._depths.values())
                    self._cold.remove(job.executor)
            if not self.stop.is_set:
                flow.take_in(job, self._copy)
            if job.is_list and self._pipeline.state:
                raise InputError("with `state`, a stream's source gives one frame at a time, not a list")
        except Exception as error:
            job.fail(flow.error_of(job, error))
        job.capacity = 0 if job.is_list else self._depths.get(job.executor, 0)
        if self._frames.add(entry, borrows=self._copy and job.borrows) and not current.on_loop:
            # A source that never blocks would keep the GIL from the threads that deliver results.
            time.sleep(0)
        if self._pipeline.state:
            self._frames.pass_state_on()
        elif not job.done:
            flow.submit_soon(job)
