"""One device: its queues, the runs that wait for it, and the threads that see them finish."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from queue import SimpleQueue
from typing import Any

import numpy as np
import pyopencl as cl

from clflow.compiler.target import Target
from clflow.errors import DeviceError
from clflow.patience import Patience, TooSlow
from clflow.planner.plan import DOWNLOAD, UPLOAD
from clflow.result import Stats
from clflow.runtime import devices, process
from clflow.runtime.hostpool import HostPool
from clflow.runtime.ordering import Writers
from clflow.runtime.plans import FRAME_BYTES, Loaded, Plans
from clflow.runtime.pools import DevicePool, Kit
from clflow.runtime.programs import Programs
from clflow.runtime.run import Run
from clflow.runtime.trace import Span, new_trace
from clflow.runtime.winners import Winners
from clflow.settings import Settings
from clflow.tensor import Array, Shape
from clflow.workers import hand_over

# The inbox of runs that failed or have nothing to wait for, which must not queue behind the others.
_ASIDE = -3
_EXPRESS_QUEUES = 4
_DEPTH = 4
# Across a bus, this many runs go at once if they fit these bytes. A stream then has few hand-overs between threads.
_DEEPEST, _DEEP_BYTES = 16, 128 << 20
_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS
_OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


def _default_pinned_limit() -> int:
    try:
        return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4, 4 << 30)
    except (AttributeError, ValueError, OSError):
        return 1 << 30


class Executor:
    """Runs are admitted in order of arrival, while `depth` and the memory limit allow.

    Any thread may submit. Each queue has its own waiter, so a small run never waits to be noticed behind a
    long one on another queue. A short run may instead be left `_unwatched` for its caller to poll, as waking
    a thread can take longer than the run; it goes to a waiter as soon as anyone else needs it to end.
    """

    def __init__(
        self, context: cl.Context, device: cl.Device, settings: Settings, programs: Programs | None = None
    ) -> None:
        self.context, self.device, self.settings = context, device, settings
        self.target: Target = devices.target_of(device)
        self.compute_queues = settings.compute_queues
        self.depth = settings.depth or _DEPTH
        self._deepest = settings.depth or (_DEEPEST if self.target.memory == "device" else _DEPTH)
        properties: Any = cl.command_queue_properties.PROFILING_ENABLE if settings.profile else 0
        # Across a bus, a polled run goes whole on one of these. Runs overlap as well as on queues by role, and
        # need no events between queues, which take a fifth of the host's time for a frame.
        express = range(self.compute_queues, self.compute_queues + _EXPRESS_QUEUES * (self.target.memory == "device"))
        self._express = itertools.cycle(express) if express else None
        numbers = (UPLOAD, DOWNLOAD, *range(self.compute_queues), *express)
        self.queues = {number: cl.CommandQueue(context, device, properties) for number in numbers}
        self.user_queue, self._service_queue = (
            cl.CommandQueue(context, device),
            cl.CommandQueue(context, device),
        )
        limit = settings.memory_limit or device.global_mem_size * 3 // 4
        pinned_limit = _default_pinned_limit() if settings.pinned_limit is None else settings.pinned_limit
        self.pool = DevicePool(context, limit, self.trim)
        self.host = HostPool(self._service_queue, self.target.memory == "device", pinned_limit, self.trim)
        winners = Winners(f"{device.platform.name} {device.name} {device.driver_version}")
        self.plans = Plans(
            programs or Programs(context, device),
            self.target,
            winners,
            self.compute_queues,
            settings.fuse,
            limit,
        )
        self.trace = new_trace()
        # The largest run that is worth polling. On a CPU, polling would take a core from all but the smallest.
        self._poll_bytes = -1 if settings.profile else 64 << 10 if self.target.memory == "host" else FRAME_BYTES
        # Why no more runs are taken, once that is so.
        self.refusal: str | None = None
        self.lost = False
        self.last_chosen = 0

        self._lock = threading.Lock()
        self._idle = threading.Condition(self._lock)
        self._waiting: dict[Run, None] = {}
        self._unwatched: dict[Run, bool] = {}
        self._running = self._reserved = 0
        self._lane_loads = [0] * self.compute_queues
        self._counts = [0, 0, 0, 0]
        self._writers = Writers()
        self._inboxes: dict[int, SimpleQueue[Run | None]] = {number: SimpleQueue() for number in (*numbers, _ASIDE)}
        self._waiters = [
            threading.Thread(target=self._watch, args=(inbox,), name="clflow-waiter", daemon=True)
            for inbox in self._inboxes.values()
        ]
        for waiter in self._waiters:
            waiter.start()
        process.open_devices.add(self)

    @property
    def load(self) -> int:
        return self._running + len(self._waiting)

    def depth_for(self, nbytes: int) -> int:
        """How many runs of this size are admitted at once."""
        return min(max(_DEEP_BYTES // max(nbytes, 1), self.depth), self._deepest)

    def trim(self) -> None:
        self.pool.trim()
        self.host.trim()

    def empty(self, shape: Shape, dtype: np.dtype[Any], nbytes: int) -> Array:
        if self.refusal:
            raise DeviceError(self.refusal)
        try:
            return self.host.lend(self.host.take(nbytes, Patience.COPY), shape, dtype, for_input=True)
        except (cl.Error, MemoryError) as error:
            self.check_after(error)
            raise DeviceError(f"could not allocate {nbytes:,} bytes of host memory: {error}") from error

    def submit(self, run: Run, patience: Patience) -> None:
        admitted = False
        try:
            with self._lock:
                refusal = self.refusal
                admitted = refusal is None and not self._waiting and self._admit(run)
                if refusal is None and not admitted:
                    self._waiting[run] = None
                    self._watch_all()
                    return
            if admitted:
                self._launch(run, patience, run.job.polled and run.loaded.nbytes <= self._poll_bytes)
            else:
                self._end(run, DeviceError(refusal))
        except BaseException:
            # Ctrl-C can strike anywhere, and a run that was admitted but never ends would hang `close`.
            if admitted and not run.watched:
                run.failure = DeviceError("the run was interrupted")
                self._inboxes[_ASIDE].put(run)
            raise

    def withdraw(self, run: Run) -> None:
        """Drop a run if it is still waiting. One that was admitted ends by itself."""
        with self._lock:
            waiting = run in self._waiting
            self._waiting.pop(run, None)
        if waiting:
            self._end(run, None)
        else:
            self.watch(run)

    def poll(self, run: Run) -> bool:
        """End an unwatched run if the device is done with it. Returns whether to poll again."""
        if run not in self._unwatched:
            return False
        try:
            for at in run.loaded.tails:
                status: Any = run.events[at].get_info(_STATUS)
                if status > 0:
                    return True
                if status < 0:
                    self.watch(run)
                    return False
        except (cl.Error, IndexError):
            # The device has failed, or a waiter has ended the run meanwhile.
            self.watch(run)
            return False
        if self._unwatched.pop(run, False):
            self._end(run, None, finished=True)
        return False

    def watch(self, run: Run) -> None:
        with self._lock:
            if self._unwatched.pop(run, False):
                self._inbox_of(run).put(run)

    def _watch_all(self) -> None:
        for run in list(self._unwatched):
            if self._unwatched.pop(run, False):
                self._inbox_of(run).put(run)

    def _inbox_of(self, run: Run) -> SimpleQueue[Run | None]:
        tails = run.loaded.tails
        waits = tails and run.failure is None
        return self._inboxes[run.queue_of(run.loaded.plan.steps[tails[-1]]) if waits else _ASIDE]

    def _admit(self, run: Run) -> bool:
        reserved = self._reserved + run.loaded.nbytes
        if self._running >= (self._deepest if reserved <= _DEEP_BYTES else self.depth) or reserved > self.pool.limit:
            return False
        run.lane = self._lane_loads.index(min(self._lane_loads))
        run.admitted = True
        self._running += 1
        self._reserved = reserved
        self._lane_loads[run.lane] += 1
        return True

    def _launch(self, run: Run, patience: Patience, may_poll: bool = False) -> None:
        """An admitted run never ends in here, whatever happens, so one end never nests in another."""
        job = run.job
        try:
            if not (job.done or self.lost):
                try:
                    run.acquire(patience)
                except TooSlow:
                    small = run.loaded.launched and job.is_frame
                    hand_over("frame" if small else "copy", self._launch, run, Patience.COPY, may_poll)
                    return
            if job.done or self.lost:
                raise DeviceError(self.refusal or "the run was cancelled")
            if job.touches_device:
                self._writers.enqueue(run)
            elif may_poll and self._express and run.loaded.one_lane:
                run.enqueue_whole(next(self._express))
            else:
                run.enqueue(())
            if may_poll:
                with self._lock:
                    if job.polled and not (self._waiting or self.refusal):
                        run.watched = self._unwatched[run] = True
                        return
        except Exception as error:
            run.failure = error
        inbox = self._inbox_of(run)
        run.watched = True
        inbox.put(run)

    def _watch(self, inbox: SimpleQueue[Run | None]) -> None:
        while (run := inbox.get()) is not None:
            try:
                if run.failure is None:
                    for at in run.loaded.tails:
                        run.events[at].wait()
                    if self.settings.profile and run.job.counted:
                        self._record(run)
            except Exception as error:
                run.failure = error
            if run.failure is not None:
                self._recover(run)
            else:
                self._end(run, None, finished=True)
            del run

    def _record(self, run: Run) -> None:
        for step, event in zip(run.loaded.plan.steps, run.events):
            times = event.profile.start, event.profile.end
            self.trace.append(Span(step.kind, step.label, run.queue_of(step), run.job.number, *times))

    def _recover(self, run: Run) -> None:
        """Let a failed run's commands drain before its memory goes, and see whether the device still answers."""
        failure, run.failure, enqueued = run.failure, None, bool(run.memories)
        # Whole queues are drained, as the event of an interrupted command never reached the run.
        for number in {run.queue_of(step) for step in run.loaded.plan.steps} if enqueued else ():
            for _ in range(2):
                with contextlib.suppress(Exception):
                    self.queues[number].finish()
                    break
        self.check_after(failure)
        # Drivers allocate lazily, so running out of memory shows only now.
        short = enqueued and isinstance(failure, cl.Error) and failure.code in _OUT_OF_MEMORY
        if short and not (run.retried or run.targets or self.lost):
            run.retried = True
            run.release(keep_inputs=True, trusted=False)
            with contextlib.suppress(Exception):
                self.trim()
            self._launch(run, Patience.NONE)
        else:
            self._end(run, failure)

    def check_after(self, failure: BaseException | None) -> None:
        """If OpenCL caused `failure`, find out whether the device is lost."""
        from_driver = isinstance(failure, cl.Error) or isinstance(getattr(failure, "__cause__", None), cl.Error)
        if from_driver and not (self.lost or self._answers() or self._answers()):
            self._refuse(f"the device was lost ({failure}); make a new engine", lost=True)

    def _answers(self) -> bool:
        try:
            event = cl.enqueue_marker(self._service_queue)
            self._service_queue.flush()
            event.wait()
        except Exception:
            return False
        return True

    def _end(self, run: Run, error: BaseException | None, finished: bool = False) -> None:
        """Free what the run holds before telling its caller, who may look at the counters at once."""
        job, loaded, outputs = run.job, run.loaded, {}
        # The job holds its runs, and a cycle would keep the caller's memory until a collection.
        del run.job
        if finished and not job.done:
            try:
                outputs = run.outputs(job.on_device)
            except Exception as failure:
                error = failure
        if run.targets:
            self._writers.forget(run)
        run.release(trusted=error is None or not run.memories)
        with self._lock:
            if finished and job.counted:
                counts = self._counts
                counts[0] += 1
                counts[1] += loaded.kernels
                counts[2] += run.uploaded
                counts[3] += run.downloaded
            if run.admitted:
                run.admitted = False
                self._running -= 1
                self._reserved -= loaded.nbytes
                self._lane_loads[run.lane] -= 1
            if self.refusal and not self._running:
                self._idle.notify_all()
        job.run_ended(outputs, error)
        if self._waiting:
            self._admit_waiting()

    def _admit_waiting(self) -> None:
        admitted = []
        with self._lock:
            while self._waiting and self._admit(first := next(iter(self._waiting))):
                del self._waiting[first]
                admitted.append(first)
        for run in admitted:
            self._launch(run, Patience.NONE)

    def fill_pools(self, loaded: Loaded, runs: int, host_sizes: list[int]) -> None:
        """Allocate now, as far as the limits allow, what `runs` runs at once need, and some host blocks."""
        with self._lock:
            runs = min(runs, (self.pool.limit - self._reserved) // max(loaded.nbytes, 1))
            self._reserved += runs * loaded.nbytes
        blocks = []
        try:
            slots = loaded.plan.slots
            keys = [key for key, at in zip(loaded.kit.keys, loaded.pooled) if slots[at].kind != "given"]
            kit = Kit(keys * runs, loaded.kit.extra * runs)
            self.pool.give(kit, self.pool.take(kit, Patience.COPY))
            for nbytes in host_sizes:
                if self.host.in_use + nbytes <= self.host.limit // 2:
                    blocks.append(self.host.take(nbytes, Patience.COPY))
        finally:
            for block in blocks:
                self.host.give(block)
            with self._lock:
                self._reserved -= runs * loaded.nbytes
            self._admit_waiting()

    def stats(self) -> Stats:
        runs, launches, uploaded, downloaded = self._counts
        pool, host = self.pool, self.host
        builds, allocations = self.plans.programs.builds, pool.allocations + host.allocations
        return Stats(runs, builds, launches, uploaded, downloaded, pool.nbytes, pool.peak, host.nbytes, allocations)

    def _refuse(self, reason: str, lost: bool = False) -> None:
        with self._lock:
            self.refusal, self.lost = self.refusal or reason, self.lost or lost
            waiting, self._waiting = self._waiting, {}
            self._watch_all()
        for run in waiting:
            self._end(run, DeviceError(reason))

    def close(self, timeout: float | None = None) -> None:
        """Runs on the device finish; those that still wait for it fail."""
        if process.forked:
            return
        self._refuse("the engine is closed")
        with self._lock:
            if not self._idle.wait_for(lambda: not self._running, timeout):
                return
        for inbox, waiter in zip(self._inboxes.values(), self._waiters):
            inbox.put(None)
            waiter.join()
        self.plans.forget()
        self.pool.trim()
        with contextlib.suppress(cl.Error):
            self.host.close()
        process.open_devices.discard(self)
