"""One device: its queues, the runs that wait for it, and the threads that see them finish."""

from __future__ import annotations

import contextlib
import os
import threading
from queue import SimpleQueue
from typing import Any

import numpy as np
import pyopencl as cl

from clflow.compiler.target import Target
from clflow.errors import DeviceError
from clflow.patience import Patience
from clflow.planner.plan import DOWNLOAD, UPLOAD
from clflow.result import Stats
from clflow.runtime import devices, process
from clflow.runtime.hostpool import HostPool
from clflow.runtime.job import attempt
from clflow.runtime.plans import Loaded, Plans
from clflow.runtime.pools import DevicePool
from clflow.runtime.programs import Programs
from clflow.runtime.run import Run
from clflow.runtime.trace import Span, new_trace
from clflow.runtime.winners import Winners
from clflow.settings import Settings
from clflow.tensor import Array, Shape

_OUT_OF_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


def _default_pinned_limit() -> int:
    try:
        return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4, 4 << 30)
    except (AttributeError, ValueError, OSError):
        return 1 << 30


class Executor:
    """Runs are admitted in order of arrival, while `depth` and the memory limit allow.

    Any thread may submit. Each queue has its own waiter, so a small run never waits to be noticed behind a
    long one on another queue.
    """

    def __init__(
        self, context: cl.Context, device: cl.Device, settings: Settings, programs: Programs | None = None
    ) -> None:
        self.context, self.device, self.settings = context, device, settings
        self.compute_queues, self.depth = settings.compute_queues, settings.depth
        self.target: Target = devices.target_of(device)
        properties = cl.command_queue_properties.PROFILING_ENABLE if settings.profile else 0
        numbers = (UPLOAD, DOWNLOAD, *range(self.compute_queues))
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
        # Why no more runs are taken, once that is so.
        self.refusal: str | None = None
        self.lost = False
        self.last_chosen = 0

        self._lock = threading.Lock()
        self._idle = threading.Condition(self._lock)
        self._waiting: dict[Run, None] = {}
        self._running = self._reserved = 0
        self._lane_loads = [0] * self.compute_queues
        self._counts = [0, 0, 0, 0]
        # The last events of the runs in flight that write to a caller's memory, by that memory.
        self._writers: dict[int, tuple[Run, list[cl.Event]]] = {}
        self._writers_lock = threading.Lock()
        self._inboxes: dict[int, SimpleQueue[Run | None]] = {number: SimpleQueue() for number in numbers}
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

    def trim(self) -> None:
        self.pool.trim()
        self.host.trim()

    def empty(self, shape: Shape, dtype: np.dtype[Any], nbytes: int) -> Array:
        if self.refusal:
            raise DeviceError(self.refusal)
        try:
            return self.host.lend(self.host.take(nbytes, Patience.COPY), shape, dtype, for_input=True)
        except (cl.Error, MemoryError) as error:
            raise DeviceError(f"could not allocate {nbytes:,} bytes of host memory: {error}") from error

    def submit(self, run: Run, patience: Patience) -> None:
        with self._lock:
            refusal = self.refusal
            if refusal is None and (self._waiting or not self._admit(run)):
                self._waiting[run] = None
                return
        if refusal is None:
            self._start(run, patience)
        else:
            self._end(run, DeviceError(refusal))

    def withdraw(self, run: Run) -> None:
        """Drop a run if it is still waiting. One that was admitted ends by itself."""
        with self._lock:
            if run not in self._waiting:
                return
            del self._waiting[run]
        self._end(run, None)

    def _admit(self, run: Run) -> bool:
        if self._running >= self.depth or self._reserved + run.loaded.nbytes > self.pool.limit:
            return False
        self._running += 1
        self._reserved += run.loaded.nbytes
        run.admitted, run.lane = True, self._lane_loads.index(min(self._lane_loads))
        self._lane_loads[run.lane] += 1
        return True

    def _start(self, run: Run, patience: Patience) -> None:
        attempt(self._launch, run, patience, self._end)

    def _launch(self, run: Run, patience: Patience) -> None:
        if not (run.job.done or self.lost):
            run.acquire(patience)
        if run.job.done or self.lost:
            self._end(run, DeviceError(self.refusal) if self.lost else None)
            return
        try:
            if run.job.touches_device:
                self._enqueue_in_turn(run)
            else:
                run.enqueue(())
        except BaseException as error:
            # Some commands may be on their way, so the run ends through a waiter like any other.
            run.failure = error
            if not isinstance(error, Exception):
                raise
        finally:
            steps, tails = run.loaded.plan.steps, run.loaded.tails
            self._inboxes[run.queue_of(steps[tails[-1]]) if tails else 0].put(run)

    def _enqueue_in_turn(self, run: Run) -> None:
        """After the caller's own commands on its device memory, and after earlier runs that write to it."""
        before, places = list(run.job.wait_for), run.on_device()
        for place in places:
            before += getattr(place.owner, "events", ())
        for queue in {event.command_queue for event in before if event.command_type != cl.command_type.USER}:
            queue.flush()
        with self._writers_lock:
            for place in places:
                before += self._writers.get(getattr(place.memory, "int_ptr", 0), (run, []))[1]
            run.enqueue(before)
            for place in run.targets.values():
                if place.memory is not None:
                    self._writers[place.memory.int_ptr] = run, [run.events[at] for at in run.loaded.tails]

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
        failure, run.failure = run.failure, None
        for step, event in zip(run.loaded.plan.steps, run.events):
            try:
                self.queues[run.queue_of(step)].flush()
                event.wait()
            except Exception:
                with contextlib.suppress(Exception):
                    self.queues[run.queue_of(step)].finish()
        if not (self._answers() or self._answers()):
            self._refuse(f"the device was lost ({failure}); make a new engine", lost=True)
        # Drivers allocate lazily, so running out of memory shows only now.
        short = isinstance(failure, cl.Error) and failure.code in _OUT_OF_MEMORY
        if short and not (run.retried or run.targets or self.lost):
            run.retried = True
            run.release(keep_inputs=True, trusted=False)
            with contextlib.suppress(Exception):
                self.trim()
            self._start(run, Patience.NONE)
        else:
            self._end(run, failure if isinstance(failure, Exception) else DeviceError("the run was interrupted"))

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
        if finished and not job.done:
            try:
                outputs = run.outputs(job.on_device)
            except Exception as failure:
                error = failure
        if run.targets:
            with self._writers_lock:
                self._writers = {key: entry for key, entry in self._writers.items() if entry[0] is not run}
        run.release(trusted=error is None)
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
            self._start(run, Patience.NONE)

    def fill_pools(self, loaded: Loaded, runs: int, host_sizes: list[int]) -> None:
        """Allocate now, as far as the limits allow, what `runs` runs at once need, and some host blocks."""
        with self._lock:
            runs = min(runs, (self.pool.limit - self._reserved) // max(loaded.nbytes, 1))
            self._reserved += runs * loaded.nbytes
        blocks = []
        try:
            slots, extra = loaded.plan.slots, loaded.host_bytes * runs
            keys = [key for key, at in zip(loaded.keys, loaded.pooled) if slots[at].kind != "given"] * runs
            self.pool.give(keys, self.pool.take(keys, extra, Patience.COPY), extra)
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
