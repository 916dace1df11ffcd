"""Does on one device what the scheduler decides: launches runs, sees them finish, and recovers from failures."""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
import time
from queue import Empty, SimpleQueue
from typing import Any, cast

import numpy as np

from clflow.errors import DeviceError
from clflow.ir.tensor import Array, Shape
from clflow.result import Stats
from clflow.runtime.execution.compiling import Compiler
from clflow.runtime.execution.loaded import FRAME_BYTES
from clflow.runtime.execution.ordering import Writers
from clflow.runtime.execution.plan_cache import Plans
from clflow.runtime.execution.resources import Resources
from clflow.runtime.execution.run import Run
from clflow.runtime.execution.states import ADMITTED, ENDED, PLANNED, POLLED, WAITING, Scheduler
from clflow.runtime.execution.trace import Span, new_trace
from clflow.runtime.execution.tuning_cache import Winners
from clflow.runtime.memory.device_pool import SHARE_A_MARKER, Kit
from clflow.runtime.opencl import process
from clflow.runtime.opencl.handles import Context, DriverDevice, DriverError, is_from_driver, is_out_of_memory
from clflow.runtime.opencl.programs import Programs
from clflow.runtime.opencl.queues import STATUS
from clflow.runtime.settings import Settings
from clflow.util.workers import hand_over

_log = logging.getLogger("clflow")

# Across a bus, more runs go at once if they are small. A stream then has few hand-overs between threads.
_DEPTH, _DEEPEST = 4, 16
_SPARES = 3
_NAP_SECONDS = 400e-6
# How often the pools are searched for memory that has lain idle.
SWEEP_SECONDS = 2.0


class Executor:
    """Any thread may submit. Each queue has its own waiter, so a small run is never noticed late behind a long one."""

    def __init__(
        self, context: Context, device: DriverDevice, settings: Settings, programs: Programs | None = None
    ) -> None:
        self.settings = settings
        resources = self.resources = Resources(context, device, settings)
        target, limit = resources.target, resources.pool.limit
        deepest = settings.depth or (_DEEPEST if target.memory == "device" else _DEPTH)
        self.scheduler: Scheduler[Run] = Scheduler(settings.depth or _DEPTH, deepest, limit, settings.compute_queues)
        winners = Winners(f"{device.platform.name} {device.name} {device.driver_version}")
        programs = programs or Programs(context, device)
        self.plans = Plans(Compiler(programs, target, settings.compute_queues, settings.fuse, limit), winners)
        self._writers = Writers()
        # Whether the device reads ordinary host memory where it lies.
        self.in_place = target.memory == "host"
        # The largest run that is worth polling. On a CPU, polling would take a core from all but the smallest.
        self._poll_bytes = -1 if settings.profile else 64 << 10 if self.in_place else FRAME_BYTES
        # Any thread writes these, each in one step and with no lock.
        self._express = itertools.cycle(resources.express) if resources.express else None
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
            return self.resources.host.new_array(shape, dtype, nbytes, for_input=True)
        except (DriverError, MemoryError) as error:
            self.check_after(error)
            raise DeviceError(f"could not allocate {nbytes:,} bytes of host memory: {error}") from error

    def submit(self, run: Run, may_block: bool, polled: bool) -> None:
        state = None
        try:
            state = self.scheduler.submit(run)
            if state is ADMITTED:
                self._launch(run, may_block, polled and run.sized.poll_bytes <= self._poll_bytes)
            elif state is ENDED:
                self._drop(run, DeviceError(self.scheduler.refusal))
        except BaseException:
            # Ctrl-C can strike anywhere, and a run that was admitted but never ends would hang `close`.
            if state is not WAITING and run.state is ADMITTED:
                run.failure, run.inbox = DeviceError("the run was interrupted"), self._aside
                self.scheduler.launched(run, False)
            raise

    def discard(self, run: Run) -> None:
        """End a run that will never be submitted."""
        if self.scheduler.withdraw(run, PLANNED):
            self._drop(run, None)

    def withdraw(self, run: Run) -> None:
        """Drop a run if it is still waiting. One that was admitted ends by itself."""
        if self.scheduler.withdraw(run, WAITING):
            self._drop(run, None)
            self._admit_waiting()
        else:
            self.scheduler.stop_polling(run)

    def poll(self, run: Run) -> bool:
        """End a polled run if the device is done with it. Returns whether to poll again."""
        if run.state is not POLLED:
            return False
        status: Any = 0
        try:
            for at in run.tails:
                if status := run.events[at].get_info(STATUS):
                    break
        except (DriverError, IndexError):
            # The device has failed, or a waiter has ended the run meanwhile.
            status = -1
        if status > 0:
            return True
        if status < 0:
            self.scheduler.stop_polling(run)
        elif self.scheduler.claim(run) and not self._finish(run):
            self._aside.put(run)
        return False

    def _launch(self, run: Run, may_block: bool, may_poll: bool = False, on_worker: bool = False) -> None:
        caller, sized = run.caller, run.sized
        inbox = self._aside
        try:
            if not (caller.done or self.lost or run.acquire(may_block)):
                small = sized.built.launched and sized.is_frame and not (run.sinks or caller.touches_device)
                hand_over("frame" if small else "copy", self._launch, run, True, may_poll, True)
                return
            if caller.done or self.lost:
                raise DeviceError(self.scheduler.refusal or "the run was cancelled")
            if caller.touches_device:
                self._writers.enqueue(run)
            else:
                run.enqueue((), next(self._express) if may_poll and self._express and sized.built.one_lane else None)
            if sized.built.last_queue is not None:
                inbox = self._inboxes[run.queue_for(sized.built.last_queue)]
        except Exception as error:
            run.failure, may_poll = error, False
        run.inbox = inbox
        # Waking the waiter would add to the time of a run that has the device to itself.
        if on_worker and run.failure is None and not caller.touches_device and self.scheduler.await_if_alone(run):
            if not self._finish(run):
                self._aside.put(run)
        else:
            self.scheduler.launched(run, may_poll)

    def _watch(self, inbox: SimpleQueue[Run | None]) -> None:
        """A waiter's life. The one that has no queue also sweeps the pools."""
        sweep_due = time.monotonic() + SWEEP_SECONDS if inbox is self._aside else None
        finished = 0
        while True:
            if sweep_due and time.monotonic() >= sweep_due:
                before, finished = finished, self.scheduler.finished
                with contextlib.suppress(DriverError):
                    self.resources.sweep(busy=finished > before)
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
        try:
            # Even after polling: only a wait promises that the host sees what the device wrote.
            for at in run.tails:
                while run.naps and cast(int, run.events[at].get_info(STATUS)) > 0:
                    time.sleep(_NAP_SECONDS)
                run.events[at].wait()
            if self.settings.profile and run.caller.counted:
                self._record(run)
        except Exception as error:
            run.failure = error
            return False
        self._end(run, None)
        return True

    def _record(self, run: Run) -> None:
        for step, event in zip(run.sized.plan.steps, run.events):
            times = event.profile.start, event.profile.end
            self.trace.append(Span(step.kind, step.label, run.queue_for(step.queue), run.caller.number, *times))

    def _recover(self, run: Run) -> None:
        """Let a failed run's commands drain before its memory goes, and see whether the device still answers."""
        failure, run.failure, enqueued = run.failure, None, bool(run.memories)
        # Whole queues are drained, as the event of an interrupted command never reached the run.
        for number in {run.queue_for(step.queue) for step in run.sized.plan.steps} if enqueued else ():
            for _ in range(2):
                with contextlib.suppress(Exception):
                    self.resources.queues[number].finish()
                    break
        self.check_after(failure)
        # Drivers allocate lazily, so running out of memory shows only now.
        if enqueued and is_out_of_memory(failure) and not (run.retried or run.targets or self.lost):
            _log.info("the device ran out of memory, so the pools are emptied and the run is tried again")
            run.retried = True
            run.release(keep_inputs=True, trusted=False)
            with contextlib.suppress(Exception):
                self.resources.trim()
            self.scheduler.retry(run)
            self._launch(run, False)
        else:
            self._end(run, failure)

    def check_after(self, failure: BaseException | None) -> None:
        """If OpenCL caused `failure`, find out whether the device is lost."""
        if is_from_driver(failure) and not (self.lost or self.resources.answers() or self.resources.answers()):
            self._refuse(f"the device was lost ({failure}); make a new engine", lost=True)

    def _end(self, run: Run, error: BaseException | None) -> None:
        """Free what an admitted run holds before telling its caller, who may look at the counters at once."""
        caller, outputs = run.caller, {}
        counted = len(run.items) if error is None and caller.counted else 0
        if error is None and not caller.done:
            try:
                outputs = run.outputs()
            except Exception as failure:
                error = failure
        # The job holds its runs, and a cycle would keep the caller's memory until a collection.
        del run.caller
        if run.targets:
            self._writers.forget(run)
        run.release(trusted=error is None or not run.memories)
        self.scheduler.end(run, counted, run.sized.built.kernels)
        caller.run_ended(run.places, outputs, error)
        if self.scheduler.waiting:
            self._admit_waiting()

    def _drop(self, run: Run, error: BaseException | None) -> None:
        """Free a run that was never admitted. With no `error`, its job has given it up and need not be told."""
        caller = run.caller
        del run.caller
        run.release()
        if error:
            caller.run_ended(run.places, {}, error)

    def _admit_waiting(self) -> None:
        for run in self.scheduler.admit_waiting():
            self._launch(run, False)

    def fill_pools(self, first: Run, runs: int, staging: bool) -> None:
        """Allocate now, as far as the limits allow, what `runs` runs like this one need at once."""
        sized, pool, host, blocks = first.sized, self.resources.pool, self.resources.host, []
        # An input that needed no block this time came from `Engine.empty`, as the next ones will.
        host_sizes = [
            size
            for at, feed, size in sized.host_feeds
            if (staging or feed.made) and (at not in first.staged or first.staged[at].block)
        ]
        host_sizes += [size for at, size in sized.block_sizes if at not in first.sinks]
        # The spares are for the frame that waits its turn, and the results that are changing hands.
        host_sizes *= runs + _SPARES
        runs = self.scheduler.reserve(first.nbytes, runs)
        try:
            keys = first.kit.keys
            kit = Kit([*keys] * runs, sized.kit.extra * runs)
            pool.give(kit, pool.take(kit, True) or [])
            pool.add_spares([keys[at] for at in sized.kit.lent] * (_SPARES + SHARE_A_MARKER * sized.is_frame))
            for size in host_sizes:
                if host.in_use + size <= host.limit // 2 and (block := host.take(size, True)):
                    blocks.append(block)
        finally:
            for block in blocks:
                host.give(block)
            self.scheduler.unreserve(runs * first.nbytes)
            self._admit_waiting()

    def in_use(self) -> dict[str, int]:
        """What runs and host results hold now. Anything here, once they are all gone, is a leak."""
        return {
            "runs": self.scheduler.load,
            "reserved bytes": self.scheduler.reserved,
            "device bytes": self.resources.pool.in_use,
            "host bytes": self.resources.host.lent_bytes(),
            "targets": len(self._writers),
        }

    def stats(self) -> Stats:
        pool, host, plans, done = self.resources.pool, self.resources.host, self.plans, self.scheduler
        work = done.launches, done.uploaded, done.downloaded
        memory = pool.nbytes, pool.peak, host.nbytes, pool.allocations + host.allocations
        return Stats(done.finished, plans.compiler.programs.builds, *work, *memory, plans.compiled)

    def _refuse(self, reason: str, lost: bool = False) -> None:
        waiting = self.scheduler.refuse(reason)
        if lost:
            self.lost = True
            _log.warning("%s", reason)
        for run in waiting:
            self._drop(run, DeviceError(reason))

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
