"""Takes runs through one device: admits and launches them, sees them finish, and recovers from failures."""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from typing import Any, cast

import numpy as np

from clflow.errors import DeviceError
from clflow.ir.tensor import Array, Shape
from clflow.result import Stats
from clflow.runtime.execution.compiling import Compiler
from clflow.runtime.execution.job import Job
from clflow.runtime.execution.loaded import SizedPlan
from clflow.runtime.execution.ordering import Writers
from clflow.runtime.execution.plan_cache import Plans
from clflow.runtime.execution.resources import Resources
from clflow.runtime.execution.run import Run
from clflow.runtime.execution.scheduler import Scheduler
from clflow.runtime.execution.trace import Span, new_trace
from clflow.runtime.execution.tuning_cache import Winners
from clflow.runtime.opencl import process
from clflow.runtime.opencl.handles import Context, DriverDevice, DriverError, is_from_driver
from clflow.runtime.opencl.programs import Programs
from clflow.runtime.opencl.queues import STATUS
from clflow.runtime.settings import Settings
from clflow.util.workers import WouldBlock, current, long_wait

_log = logging.getLogger("clflow")
# Across a bus, more runs go at once if they are small.
_DEPTH, _DEEPEST = 4, 32
# A run of about one camera frame, which is over in well under a millisecond on a GPU; and one as quick on a CPU.
_SHORT_BYTES, _SHORT_ON_CPU = 16 << 20, 64 << 10
# A driver's own wait may spin a core, so a flow of batches is looked at this often instead.
_NAP_SECONDS = 300e-6
# How often the pools are searched for memory that has lain idle.
SWEEP_SECONDS = 2.0
_numbers = itertools.count()


class Executor:
    """Any thread may launch. Each queue has its own waiter, so a small run is never noticed late behind a long one."""

    def __init__(
        self, context: Context, device: DriverDevice, settings: Settings, programs: Programs | None = None
    ) -> None:
        self.settings = settings
        resources = self.resources = Resources(context, device, settings)
        target, limit = resources.target, resources.pool.limit
        deepest = settings.depth or (_DEEPEST if resources.across_bus else _DEPTH)
        self.scheduler = Scheduler(settings.depth or _DEPTH, deepest, limit, settings.compute_queues)
        winners = Winners(f"{device.platform.name} {device.name} {device.driver_version}")
        programs = programs or Programs(context, device)
        self.plans = Plans(Compiler(programs, target, settings.compute_queues, settings.fuse, limit), winners)
        self._writers = Writers()
        self._short_bytes = -1 if settings.profile else _SHORT_ON_CPU if target.memory == "host" else _SHORT_BYTES
        # Any thread writes these, each in one step and with no lock.
        self._express = itertools.cycle(resources.express) if resources.express else None
        # The runs whose callers poll them. Whoever takes one out has to see it end.
        self._polled: dict[Run, bool] = {}
        self.trace = new_trace()
        self.lost = False
        self.last_chosen = 0
        self._inboxes: dict[int, SimpleQueue[Run | None]] = {number: SimpleQueue() for number in resources.queues}
        # For runs that failed or have nothing to wait for, which must not queue behind the others.
        self._aside: SimpleQueue[Run | None] = SimpleQueue()
        self._waiters = {
            inbox: threading.Thread(target=self._watch, args=(inbox,), name="clflow-waiter", daemon=True)
            for inbox in (*self._inboxes.values(), self._aside)
        }
        for waiter in self._waiters.values():
            waiter.start()
        process.open_devices.add(self)

    def empty(self, shape: Shape, dtype: np.dtype[Any], nbytes: int) -> Array:
        if self.scheduler.refusal:
            raise DeviceError(self.scheduler.refusal)
        try:
            return np.ndarray(shape, dtype, self.resources.host.take(nbytes, for_input=True))
        except (DriverError, MemoryError) as error:
            self.check_after(error)
            raise DeviceError(f"could not allocate {nbytes:,} bytes of host memory: {error}") from error

    def launch(self, run: Run) -> None:
        """Wait for a place, and enqueue the run. If this raises an Exception, the run's `on_end` is never called."""
        try:
            if not self.scheduler.admit(run, wait=False):
                with long_wait():
                    self.stop_polling()
                    self.scheduler.admit(run, wait=True)
            self._enqueue(run)
        except BaseException as error:
            # Ctrl-C can strike anywhere, and a run that was admitted but never ends would hang `close`.
            if run in self.scheduler.running and not run.watched:
                if isinstance(error, WouldBlock):
                    run.release(trusted=True)
                    self.scheduler.end(run)
                    raise
                run.failure = error if isinstance(error, Exception) else DeviceError("the run was interrupted")
                self._leave_to_waiter(run)
                if isinstance(error, Exception):
                    return
            run.data = run.data if run.watched else ()
            raise

    def is_short(self, sized: SizedPlan) -> bool:
        """A result that stays on the device takes it a small part of the time that a download would."""
        return sized.nbytes <= self._short_bytes * (8 if sized.built.lent else 1)

    def _enqueue(self, run: Run) -> None:
        built, job = run.sized.built, run.job
        if self.lost or (job.done and not run.is_wanted()):
            raise DeviceError(self.scheduler.refusal or "the run was cancelled")
        is_short = self.is_short(run.sized)
        if is_short and self._express and built.one_queue and not run.touches_device:
            run.only_queue = next(self._express)
        run.acquire()
        if built.launched and not run.touches_device:
            run.enqueue(run.wait_for)
        else:
            with contextlib.nullcontext() if built.launched else long_wait():
                self._writers.enqueue(run) if run.touches_device else run.enqueue(run.wait_for)
        # A blocked caller loses nothing by waiting for the device itself, but for a moment's deafness to Ctrl-C.
        is_brief = (is_short or run.nbytes <= _SHORT_BYTES) and not (job.is_list or run.touches_device)
        if job.may_poll and (is_short if current.on_loop else is_brief):
            job.polled = self, run
            self._polled[run] = run.watched = True
            if self.scheduler.refusal:
                self.stop_polling()
        else:
            self._leave_to_waiter(run)

    def _leave_to_waiter(self, run: Run) -> None:
        inbox = self._inboxes[run.last_queue()] if run.tails and run.failure is None else self._aside
        run.watched = True
        inbox.put(run)

    def stop_polling(self, only: Run | None = None) -> None:
        """Leave polled runs to the waiters, as their callers have stopped looking or someone else needs them to end."""
        for run in [only] if only else [*self._polled]:
            if self._claim(run):
                self._leave_to_waiter(run)

    def _claim(self, run: Run) -> bool:
        """Whether the run was still polled. If so, it is now for this thread to see it end."""
        if claimed := self._polled.pop(run, False):
            run.job.polled = None
        return claimed

    def poll(self, run: Run) -> bool:
        """End a polled run if the device is done with it. Gives whether to poll again."""
        status: Any = 0
        try:
            for at in run.tails:
                if status := run.events[at].get_info(STATUS):
                    break
        except (DriverError, IndexError):
            # The device has failed, or a waiter has ended the run meanwhile.
            status = -1
        if status > 0:
            return run in self._polled
        if self._claim(run) and (status < 0 or not self._finish(run)):
            self._leave_to_waiter(run)
        return False

    def finish_polled(self, run: Run) -> None:
        """Wait for a polled run on this thread, and end it."""
        if self._claim(run):
            try:
                self._finish(run)
            finally:
                # It has failed, or Ctrl-C has come.
                if run in self.scheduler.running:
                    self._leave_to_waiter(run)

    def withdraw(self, job: Job) -> None:
        """For a job that was cancelled. A run of it that was admitted ends by itself."""
        self.scheduler.withdraw(job)
        if polled := job.polled:
            polled[0].stop_polling(polled[1])

    def _watch(self, inbox: SimpleQueue[Run | None]) -> None:
        """A waiter's life. The one that has no queue also sweeps the pools."""
        sweep_due, launches = time.monotonic() + SWEEP_SECONDS if inbox is self._aside else None, 0
        while True:
            if sweep_due and time.monotonic() >= sweep_due:
                before, launches = launches, self.scheduler.counts["kernel_launches"]
                with contextlib.suppress(DriverError):
                    self.resources.sweep(busy=launches > before)
                sweep_due = time.monotonic() + SWEEP_SECONDS
            try:
                run = inbox.get(timeout=sweep_due and max(sweep_due - time.monotonic(), 0))
            except Empty:
                continue
            if run is None:
                return
            if run.failure is not None or not self._finish(run):
                self._recover(run)
            del run

    def _finish(self, run: Run) -> bool:
        """Wait for the device and end the run, or else note its failure and give False."""
        naps = len(run.data) > 1 and self.resources.across_bus and (run.job.capacity or run.job.index is not None)
        try:
            # Even after polling: only a wait promises that the host sees what the device wrote.
            for at in run.tails:
                while naps and cast(int, run.events[at].get_info(STATUS)) > 0:
                    time.sleep(_NAP_SECONDS)
                run.events[at].wait()
            if self.settings.profile and run.job.counted:
                self._record(run)
        except Exception as error:
            run.failure = error
            return False
        self._end(run, None)
        return True

    def _record(self, run: Run) -> None:
        number = next(_numbers)
        for step, event in zip(run.sized.plan.steps, run.events):
            times = event.profile.start, event.profile.end
            self.trace.append(Span(step.kind, step.label, run.queue_for(step.queue), number, *times))

    def _recover(self, run: Run) -> None:
        """Let a failed run's commands drain before its memory goes, and see whether the device still answers."""
        failure, run.failure = run.failure, None
        # Whole queues are drained, as the event of an interrupted command never reached the run.
        for number in {run.queue_for(step.queue) for step in run.sized.plan.steps} if run.memories else ():
            for _ in range(2):
                with contextlib.suppress(Exception):
                    self.resources.queues[number].finish()
                    break
        self.check_after(failure)
        self._end(run, failure)

    def check_after(self, failure: BaseException | None) -> None:
        """If OpenCL caused `failure`, find out whether the device is lost."""
        if is_from_driver(failure) and not (self.lost or self.resources.answers() or self.resources.answers()):
            self._refuse(f"the device was lost ({failure}); make a new engine", lost=True)

    def _end(self, run: Run, error: BaseException | None) -> None:
        """Free what the run holds before telling its jobs, whose callers may look at the counters at once."""
        outputs: Sequence[Any] = ()
        if error is None and (not run.job.done or run.is_wanted()):
            try:
                outputs = run.outputs()
            except Exception as failure:
                error = failure
        if run.targets:
            self._writers.forget(run)
        run.release(trusted=error is None or not run.memories)
        if error is None and run.job.counted:
            self.scheduler.end(run, run.sized.built.kernels, run.uploaded, run.downloaded)
        else:
            self.scheduler.end(run)
        on_end = run.on_end
        del run.on_end
        on_end(run.piece, outputs, error)

    def in_use(self) -> dict[str, int]:
        """What runs and host results hold now. Anything here, once they are all gone, is a leak."""
        return {
            "runs": self.scheduler.load,
            "reserved bytes": self.scheduler.reserved,
            "device bytes": self.resources.pool.settled().in_use,
            "host bytes": self.resources.host.settled().in_use,
            "targets": len(self._writers),
        }

    def stats(self) -> Stats:
        pool, host = self.resources.pool.settled(), self.resources.host
        return Stats(
            **self.scheduler.counts.copy(),
            waiting=self.scheduler.waiting,
            builds=self.plans.compiler.programs.builds,
            plans=self.plans.compiled,
            device_bytes=pool.nbytes,
            peak_device_bytes=pool.peak,
            pinned_bytes=host.nbytes,
            allocations=pool.allocations + host.allocations,
        )

    def _refuse(self, reason: str, lost: bool = False) -> None:
        waiting = self.scheduler.refuse(reason)
        self.stop_polling()
        if lost:
            self.lost = True
            _log.warning("%s", reason)
        for job in waiting:
            job.fail(DeviceError(reason))

    def close(self, timeout: float | None = None) -> None:
        """Runs on the device finish; those that still wait for it fail. Compiling is not waited for."""
        if process.forked:
            return
        self._refuse("the engine is closed")
        if not self.scheduler.wait_until_idle(timeout):
            return
        for inbox, waiter in self._waiters.items():
            inbox.put(None)
            waiter.join()
        self.plans.forget()
        self.resources.close()
        process.open_devices.discard(self)
