"""Several sources in, batches out, each of whichever frames were there."""

from __future__ import annotations

import threading
import time
import zlib
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from clflow.errors import InputError
from clflow.pipeline.model import Pipeline
from clflow.streaming.lanes import Lane, Lanes
from clflow.streaming.overload import Overload, Pace
from clflow.streaming.readers import Source, check_source, drops
from clflow.streaming.relay import Relay
from clflow.streaming.results import Ready, Results
from clflow.util.spelling import suggestion
from clflow.util.workers import KeyedLocks, copiers, hand_over, long_wait

if TYPE_CHECKING:
    from clflow.runtime.execution.executor import Executor
    from clflow.runtime.execution.job import Job

Overflow = Literal["wait", "drop_oldest"]
_MOST_KINDS = 1024


def check_batching(batch: object, max_wait: object) -> None:
    if not isinstance(batch, int | np.integer) or batch < 1:
        raise InputError(f"batch must be a whole number from 1, not {batch!r}")
    if not isinstance(max_wait, int | float | np.floating) or not max_wait >= 0:
        raise InputError(f"max_wait must be a number of seconds from 0, not {max_wait!r}")


class Multiplex(Results):
    """A context manager, and an iterator of batches, both plain and async. `Engine.multiplex` makes one.

    The loop ends when no source is left, and raises if every one has failed. An error of the device is raised in its
    batch's place, and iterating again carries on. Leaving the block stops every source, abandons the frames in
    flight, and closes the sources that are generators.
    """

    _kind = "multiplex"
    _window: Lanes

    def __init__(
        self,
        ready: Ready,
        sources: Mapping[str, Source],
        *,
        batch: int,
        max_wait: float,
        overflow: Overflow | Mapping[str, Overflow],
        copy: bool,
        on_device: bool | Literal["cuda"],
        join: bool,
        keep_source: bool,
        keep_open: bool,
        seed: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(sources, Mapping):
            raise InputError(f"the sources must be a dict by name, not {type(sources).__name__}")
        check_batching(batch, max_wait)
        own = overflow if isinstance(overflow, Mapping) else {}
        for name in own.keys() - sources.keys():
            raise InputError(f"overflow: there is no source named {name!r}{suggestion(str(name), map(str, sources))}")
        self._drops = not isinstance(overflow, Mapping) and drops(overflow)
        self._batch, self._copy, self._on_device, self._join = int(batch), copy, on_device, join
        self._keep_source, self._seed = keep_source, seed
        self._ready, self._window = ready, Lanes(int(batch), float(max_wait), keep_open)
        # By the signatures of a frame that fits, its kind. Any thread adds to it, under that key's lock.
        self._kinds: dict[Hashable, Hashable] = {}
        self._learning, self._overload = KeyedLocks(), Overload()
        self._lock = threading.Lock()
        # Under the lock: the sources that wait for the block to be entered, or None once it is.
        self._unread: list[tuple[Lane, Source]] | None = []
        for name, source in sources.items():
            self.add(name, source, overflow=own.get(name))

    @property
    def errors(self) -> dict[str, BaseException]:
        """By name, what ended each source that has failed so far."""
        return self._window.errors()

    @property
    def dropped(self) -> dict[str, int]:
        """By name, the frames so far that were read and will not be delivered."""
        return self._window.dropped()

    def add(self, name: str, source: Source, *, overflow: Overflow | None = None) -> None:
        """Start to read another source. Any thread may call it. A name is free once its source has ended."""
        check_source(source, f"source {name!r}")
        lane = self._window.open(name, self._drops if overflow is None else drops(overflow))
        with self._lock:
            if self._unread is not None:
                self._unread.append((lane, source))
                return
        self._start_reading(lane, source)

    def remove(self, name: str) -> None:
        """Stop a source, without waiting for it. Its frames that are already in a batch still arrive."""
        self._window.remove(name)

    def _open(self, pipeline: Pipeline, executors: Sequence[Executor]) -> None:
        # OpenCL is imported only once a device is in use.
        from clflow.runtime import flow

        if pipeline.state:
            # State stays on one device.
            executors, self._window.new_relay = executors[:1], partial(Relay, flow.set_state)
        self._flow, self._pipeline, self._executors = flow, pipeline, executors
        # Across a bus a frame needs one copy anyway. Made at once, it is no part of its batch's delay.
        self._copies = self._copy or all(executor.resources.across_bus for executor in executors)
        self._window.depth, self._window.devices = executors[0].scheduler.depth, len(executors)
        with self._lock:
            unread, self._unread = self._unread, None
        hand_over(self._form_batches)
        for lane, source in unread or ():
            self._start_reading(lane, source)

    def _start_reading(self, lane: Lane, source: Source) -> None:
        if not lane.stop.is_set:
            self._read(source, _Camera(self, lane))

    def _take_in(self, job: Job) -> Hashable:
        """Check a frame and copy it, so that a bad one fails alone. Gives its kind."""
        self._flow.take_in(job, self._copies, for_batch=True)
        if job.is_list:
            raise InputError("a source of a multiplex gives one frame at a time, not a list")
        if job.done:
            job.outcome()
        signatures = self._flow.signatures_of(job)
        if (kind := self._kinds.get(signatures, self)) is self:
            # Compiling for a new kind of frame holds up its own source alone.
            with self._learning.holding(signatures):
                if (kind := self._kinds.get(signatures, self)) is self:
                    kind = self._flow.warm_up_multiplex(job, self._batch, self._window.count, self._join)
                    if len(self._kinds) >= _MOST_KINDS:
                        self._kinds = {}
                    self._kinds[signatures] = kind
        return kind

    def _form_batches(self) -> None:
        lanes = self._window
        with long_wait(external=True):
            while frames := lanes.next_batch():
                for frame in frames:
                    if frame.relay:
                        frame.relay.hand_to(frame.job)
                job = self._flow.as_list([frame.job for frame in frames], self._executors, lanes.job_done)
                for frame in frames:
                    frame.job.let_go()
                job.join, job.capacity = self._join, max(min(self._batch, lanes.count), len(frames))
                # Only now does a frame meet its source's state. One that does not fit it must fail alone.
                if job.keeps_state:
                    job.skips, job.label = True, ""
                if lanes.add(job, frames, self._copy):
                    self._flow.submit(job)
                else:
                    job.cancel()
                del frames, frame, job


class _Camera:
    """Where the frames of one source go."""

    def __init__(self, multiplex: Multiplex, lane: Lane) -> None:
        self._multiplex, self._lanes, self._lane, self.stop = multiplex, multiplex._window, lane, lane.stop
        self._pace, self.pool = Pace(multiplex._overload, copiers), copiers if lane.drops else None
        self.room, self.end = partial(self._lanes.room, lane), partial(self._lanes.end, lane)

    def note(self, item: Any) -> tuple[Job, Any] | None:
        own = self._multiplex
        if self.pool and not self._pace.admits(time.monotonic(), self._lane.skips):
            self._lane.skip()
            return None
        job = own._flow.Job(own._executors, own._pipeline, item, own._on_device)
        job.seed, job.index, job.counted = own._seed, self._lane.read, False
        job.epoch = zlib.crc32(str(self._lane.name).encode(errors="replace")) if job.traits.is_random else 0
        return job, item if own._keep_source else None

    def put(self, noted: tuple[Job, Any]) -> bool:
        own, (job, source) = self._multiplex, noted
        # `max_wait` counts from here, or a crowd's frames would all be overdue, and go in ones and twos.
        begun = time.monotonic()
        try:
            kind = None if self.stop.is_set else own._take_in(job)
        except Exception as error:
            self.end(own._flow.error_of(job, error), lost=1)
            return False
        self._pace.copied = time.monotonic()
        return self._lanes.put(self._lane, job, kind, source, begun, job.borrows and own._copy)
