"""Streams: a source of frames in, results out in order, with several frames on their way at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from clflow.errors import InputError
from clflow.pipeline.model import Pipeline
from clflow.streaming.frames import Frames
from clflow.streaming.readers import Source, check_source, drops
from clflow.streaming.relay import Relay
from clflow.streaming.results import Ready, Results
from clflow.util.workers import WorkerPool, copiers, hand_over

if TYPE_CHECKING:
    from clflow.runtime.execution.executor import Executor
    from clflow.runtime.execution.job import Job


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
        self._drops = drops(overflow)
        check_source(source)
        self._ready, self._source, self._window = ready, source, Frames(self._drops)
        self._copy, self._on_device, self._keep_source, self._seed = copy, on_device, keep_source, seed

    @property
    def dropped(self) -> int:
        return self._window.dropped

    def _open(self, pipeline: Pipeline, executors: Sequence[Executor]) -> None:
        # State stays on one device.
        self._read(self._source, _FrameIntake(self, pipeline, executors[:1] if pipeline.state else executors))


class _FrameIntake:
    """Makes a job of each item of a stream's source, and sees that it is launched."""

    pool: WorkerPool | None = None

    def __init__(self, stream: Stream, pipeline: Pipeline, executors: Sequence[Executor]) -> None:
        # OpenCL is imported only once a device is in use.
        from clflow.runtime import flow

        frames = self._frames = stream._window
        self._flow, self._stream, self._pipeline, self._executors = flow, stream, pipeline, executors
        self.stop, self.room, self.end = frames.stop, frames.room, frames.end
        self._read = 0
        # The frames that may be on their way, by device. Each device's first frame settles its number.
        self._depths = {executor: executor.scheduler.depth for executor in executors}
        self._cold = {*executors}
        frames.capacity = sum(self._depths.values())
        frames.flow, frames.relay = flow, Relay(flow.set_state) if pipeline.state else None
        # Whether consumers launch the frames. Ctrl-C could stop a plain one halfway, and dropping cannot wait for any.
        self._attended = stream._on_loop and not (stream._drops or pipeline.state)

    def note(self, item: Any) -> Job:
        stream = self._stream
        job = self._flow.Job(self._executors, self._pipeline, item, stream._on_device, self._frames.job_done)
        job.seed, job.index, job.note = stream._seed, self._read, item if stream._keep_source else None
        self._read += 1
        return job

    def put(self, job: Job) -> bool:
        frames, flow, copy = self._frames, self._flow, self._stream._copy
        is_attended, snapshot = False, None
        try:
            if self._cold and not self.stop.is_set:
                self._warm_up(job)
            # A frame that needs no copy is read by the consumer that launches it, and so on one core throughout.
            if not (self.stop.is_set or (self._attended and flow.can_wait(job))):
                frames.is_copying |= self._attended and copy and type(job.inputs) is np.ndarray
                flow.take_in(job, copy)
            if job.is_list and job.traits.state:
                raise InputError("with `state`, a stream's source gives one frame at a time, not a list")
            is_attended = self._attended and not (job.is_list or job.has_pictures or job.borrows or self.stop.is_set)
            # Across a bus a frame needs one copy anyway. Workers make several at once, and leave the rest to consumers.
            if is_attended and not copy and job.executor.resources.across_bus:
                snapshot = flow.plan_snapshot(job)
        except Exception as error:
            job.fail(flow.error_of(job, error))
        job.capacity = 0 if job.is_list else self._depths.get(job.executor, 0)
        dropped = frames.add(job, borrows=copy and job.borrows)
        if job.traits.state:
            frames.pass_state_on()
        elif not is_attended:
            self._submit(job)
            frames.call_consumer()
        elif snapshot and job.has_large_copy:
            copiers.submit(self._start, job, snapshot)
        else:
            self._start(job, snapshot)
        return dropped

    def _warm_up(self, job: Job) -> None:
        self._flow.take_in(job, copy=False)
        if job.executor in self._cold and not job.done:
            depth, is_short = self._flow.warm_up_stream(job, self._stream._drops, self._stream._copy)
            self._depths[job.executor], self._attended = depth, self._attended and is_short
            self._frames.capacity = sum(self._depths.values())
            self._cold.remove(job.executor)

    def _start(self, job: Job, snapshot: Callable[[bool], None] | None) -> None:
        frames = self._frames
        if snapshot:
            try:
                snapshot(True)
            except Exception as error:
                job.fail(error)
        if frames.is_idle and not job.has_large_copy:
            # The consumer then wakes while the device works, and not before it can.
            self._flow.submit_soon(job, polls=True)
        elif not frames.leave_to_consumer(job):
            self._submit(job)
        frames.call_consumer()

    def _submit(self, job: Job) -> None:
        if job.has_large_copy and job.capacity > 1:
            # A reader that copies large frames is what limits its stream, so it does nothing else.
            hand_over(self._flow.submit, job)
        elif not job.done:
            self._flow.submit_soon(job)
