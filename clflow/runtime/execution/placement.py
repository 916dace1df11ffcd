"""Chooses the device for a batch, and reads the caller's targets and events."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from clflow.errors import DeviceError, InputError
from clflow.planner.parts import Destination
from clflow.runtime.cuda.driver import Gpu
from clflow.runtime.cuda.layout import FromCuda
from clflow.runtime.execution.executor import Executor
from clflow.runtime.execution.job import Item, Job
from clflow.runtime.execution.pieces import Piece
from clflow.runtime.execution.run import Run, Sink
from clflow.runtime.execution.sharing import SharingRun
from clflow.runtime.execution.targets import ForeignTargets
from clflow.runtime.memory import binding
from clflow.runtime.memory.binding import Bound, OnDevice
from clflow.runtime.memory.shared_blocks import loan_of
from clflow.runtime.opencl.handles import Context, Event
from clflow.runtime.opencl.queues import context_of
from clflow.util.workers import before_slow_work

_choices = itertools.count(1)


def least_loaded(executors: Sequence[Executor], contexts: Sequence[Context] = ()) -> Executor:
    """Among the working devices that can reach the caller's device memory and events."""
    for context in contexts:
        executors = [executor for executor in executors if executor.resources.context == context]
    if not executors:
        raise InputError("a device array, image or event belongs to another context; make the engine with context=")
    if len(executors) == 1:
        return executors[0]
    # Ties go to the device that has waited longest, so that one run at a time still uses them all.
    executor = min(executors, key=lambda each: (each.lost, each.scheduler.load, each.last_chosen))
    executor.last_chosen = next(_choices)
    return executor


def _sharing_with(executors: Sequence[Executor], gpus: set[Gpu]) -> list[Executor]:
    """Those that share memory with CUDA, on the one GPU that has the caller's arrays if there are any."""
    able, refusals = {}, []
    for executor in executors:
        try:
            able[executor] = executor.resources.shared_blocks().gpu
        except DeviceError as error:
            refusals.append(str(error))
    if not able:
        raise DeviceError("; ".join(dict.fromkeys(refusals)))
    if chosen := [executor for executor, gpu in able.items() if gpus <= {gpu}]:
        return chosen
    theirs, ours = (" and ".join(sorted(f"cuda:{gpu.index}" for gpu in each)) for each in (gpus, set(able.values())))
    raise InputError(
        f"a run's CUDA arrays must all be on the GPU that runs it: they are on {theirs}, the engine on {ours}"
    )


class Placement:
    """Where the runs of one batch go. Only a batch of one job has targets or events."""

    destinations: tuple[Destination, ...] = ()
    targets: Mapping[str, OnDevice] = {}
    foreign: ForeignTargets | None = None
    # The lent shared blocks that its runs write, which OpenCL holds until the last is over, and the events to wait for.
    held: Sequence[Any] = ()
    wait_for: Sequence[Event] = ()
    shares = touches_device = False

    def __init__(self, jobs: Sequence[Job], items: Sequence[Item]) -> None:
        job = jobs[0]
        self.executor: Executor = job.executor
        reads_device = job.reads_device if len(jobs) == 1 else True in [each.reads_device for each in jobs]
        if reads_device or job.out is not None or job.wait_for != () or job.on_device == "cuda":
            self._choose(job, items if reads_device else ())

    def _choose(self, job: Job, items: Sequence[Item]) -> None:
        out, foreign, events = job.out, None, job.wait_for
        if out is not None:
            if job.is_list and not job.join:
                raise InputError("out takes the joined outputs of a list, so it does not go with join=False")
            out = (foreign := ForeignTargets(out, job.pipeline)).others
        if not isinstance(events, list | tuple) or not all(isinstance(event, Event) for event in events):
            raise InputError("wait_for must be a list of pyopencl events")
        inputs = {
            f"{item.place} {name}" if job.is_list or len(items) > 1 else name: value
            for item in (items if out or foreign else ())
            for name, value in zip(job.traits.names, item.values or ())
            if type(value) is Bound
        }
        given = [value.data for item in items for value in item.values or () if type(value) is Bound]
        gpus = {data.gpu for data in given if type(data) is FromCuda}
        gpus.update(target.gpu for target in (foreign.cuda.values() if foreign else ()))
        self.shares = bool(gpus) or job.on_device == "cuda"
        self.destinations, self.targets = binding.bind_targets(out or {}, inputs)
        places = [data for data in (*given, *self.targets.values()) if type(data) is OnDevice]
        contexts = [*(place.memory.context for place in places if place.memory is not None), *map(context_of, events)]
        able = _sharing_with(job.executors, gpus) if self.shares else job.executors
        own = self.executor in able and all(context == self.executor.resources.context for context in contexts)
        self.executor = self.executor if own else least_loaded(able, contexts)
        self.wait_for = events
        if foreign:
            before_slow_work()
            stand_ins, shared = foreign.stand_ins(self.executor.resources, bool(job.on_device))
            self.foreign = foreign
            self.destinations, self.targets = binding.bind_targets(foreign.others | stand_ins, inputs)
            self.hold(shared)
        self.touches_device = bool(places or self.targets or events)

    def hold(self, handles: Sequence[Any]) -> None:
        """Acquire lent shared blocks for OpenCL. If they are never let go, they are freed instead of used again."""
        if handles:
            resources = self.executor.resources
            for handle in handles:
                loan_of(handle).acquired = True
            self.held = [*self.held, *handles]
            self.wait_for = [
                *self.wait_for,
                resources.shared_blocks().importer.acquire(resources.service_queue, handles),
            ]

    def let_go(self) -> None:
        """Once the runs are over: pass the held blocks to CUDA. It blocks."""
        if self.held:
            resources = self.executor.resources
            resources.shared_blocks().importer.release(resources.service_queue, self.held, None).wait()
            for handle in self.held:
                loan_of(handle).acquired = False
            self.held = ()

    def launch(
        self,
        piece: Piece,
        on_end: Callable[[Piece, Sequence[Any], BaseException | None], None],
        sinks: Mapping[int, Sequence[Sink]] | None = None,
    ) -> bool:
        """Gives False, and launches nothing, if one of the piece's jobs has been cancelled."""
        # A clip turns out to be in CUDA's memory only once it is decoded.
        first = piece.items[0]
        shares = self.shares or (first.job.reads_device and any(each.place == "cuda" for each in first.signatures))
        run = (SharingRun if shares else Run)(self.executor.resources, piece, on_end)
        if None in run.data:
            return False
        if sinks or self.touches_device or self.wait_for:
            run.sinks, run.targets = sinks or {}, self.targets
            run.wait_for, run.touches_device = self.wait_for, self.touches_device
        if isinstance(run, SharingRun):
            run.share()
        self.executor.launch(run)
        return True
