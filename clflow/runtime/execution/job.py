"""One call of `run`, from the caller's arguments to a result. It needs no event loop, and outlives a cancel."""

from __future__ import annotations

import itertools
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from clflow.errors import ClflowError, DeviceError, InputError
from clflow.pipeline.model import Pipeline
from clflow.planner.parts import Delivery, Destination, Request
from clflow.result import Result, Trail
from clflow.runtime.cuda.foreign import borrow, by_way_of_host
from clflow.runtime.execution import arguments
from clflow.runtime.execution.batch import Batch
from clflow.runtime.execution.executor import Executor
from clflow.runtime.execution.loaded import SizedPlan
from clflow.runtime.execution.pieces import plan_list
from clflow.runtime.execution.plan_cache import Want
from clflow.runtime.execution.run import OnDeviceOption, Run
from clflow.runtime.execution.sharing import SharingRun, Tenancy, gpus_of, sharing_with
from clflow.runtime.execution.states import PLANNED, WAITING
from clflow.runtime.execution.targets import ForeignTargets
from clflow.runtime.memory import binding
from clflow.runtime.memory.host_pool import is_for_input
from clflow.runtime.memory.shared_copies import list_threads, share_out
from clflow.runtime.opencl.handles import Context, Event, as_clflow_error
from clflow.sources import intake
from clflow.util.event_loop import BUILD, COPY, QUICK, Cost, role_for
from clflow.util.workers import hand_over

_log = logging.getLogger("clflow")

_numbers = itertools.count()
_EITHER = Want.EITHER
_NO_TARGETS: tuple[tuple[Destination, ...], dict[str, binding.OnDevice]] = ((), {})


def least_loaded(executors: Sequence[Executor], contexts: Sequence[Context]) -> Executor:
    """Among the working devices that can reach the caller's device memory and events."""
    for context in contexts:
        executors = [executor for executor in executors if executor.resources.context == context]
    if not executors:
        raise InputError("a device array, image or event belongs to another context; make the engine with context=")
    # Ties go to the device that has waited longest, so that one run at a time still uses them all.
    executor = min(executors, key=lambda each: (each.lost, each.scheduler.load, each.last_chosen))
    executor.last_chosen = next(_numbers)
    return executor


class Job:
    """It reads the inputs, finds their plans, and submits the runs. `notify` is called once, from any thread,
    when `result` or `error` is set; never after `cancel`.

    `plan` and `stage` go as far as the cost that they are `allowed`. They give the cost of the next phase if that
    is more, and go on from there when called again. One thread at a time is in them, or in `start`.
    """

    # Set by the thread that plans, before anything reads them.
    _signatures: Sequence[arguments.Signatures]
    _trail: Trail
    # That thread replaces these if CUDA is involved, or if `out` has targets that OpenCL does not own.
    _new_run: Callable[..., Run] = Run
    _foreign: ForeignTargets | None = None

    def __init__(
        self,
        executors: Sequence[Executor],
        pipeline: Pipeline,
        inputs: Any,
        notify: Callable[[Job], None] | None = None,
        on_device: OnDeviceOption = False,
        out: Mapping[str, Any] | None = None,
        wait_for: Sequence[Event] = (),
        snapshot: bool = False,
    ) -> None:
        """With `snapshot`, the caller may reuse the inputs as soon as they are staged."""
        self._executors, self.pipeline = executors, pipeline
        self._inputs = inputs if type(inputs) is np.ndarray else borrow(inputs)
        self._notify, self.on_device, self.snapshot = notify, on_device, snapshot
        self._out, self.wait_for = None if out is None else borrow(out), wait_for
        self._delivery: Delivery = "device" if on_device else "host"
        self.touches_device = out is not None or wait_for != ()
        self.number = next(_numbers)
        # Whether the engine's counters and trace see it.
        self.counted = True
        # Whether the caller promises to `poll` until it is done, or else to call `watch` or `cancel`.
        self.polled = False
        # Which kind of plan to run, and whether a list's outputs are joined. The caller may set these before planning.
        self.want, self.join = _EITHER, True
        # Set by the thread that plans. `cancel` only drops what refers to the caller's memory.
        self.executor: Executor | None = None
        self._items: Sequence[arguments.Given] = ()
        self._targets = _NO_TARGETS
        self._is_list = False
        self.runs: Sequence[Run] = ()
        # Once the runs are submitted, everything below is written under the lock.
        self._lock = threading.Lock()
        self.done = False
        self.result: Result | None = None
        self.error: BaseException | None = None
        self._batch: Batch | None = None

    @property
    def started(self) -> bool:
        return any(run.state not in (PLANNED, WAITING) for run in self.runs)

    @property
    def is_frame(self) -> bool:
        return len(self.runs) == 1 and self.runs[0].sized.is_frame and not self.touches_device

    def expect_repeats(self) -> None:
        self.want = Want.EITHER_TO_REPEAT

    def can_wait(self) -> bool:
        """Whether every input is an array from `Engine.empty`, which the caller leaves alone anyway."""
        if type(self._inputs) is not dict:
            return is_for_input(self._inputs)
        self._inputs = dict(self._inputs)
        return all(map(is_for_input, self._inputs.values()))

    def _is_done(self) -> bool:
        return self.done

    def detach(self, allowed: Cost) -> bool:
        """Whether the inputs are encoded pictures, now copied. They need no snapshot, so any worker may decode them."""
        if self.executor or type(self._inputs) in intake.READY:
            return False
        specs = self.pipeline.inputs
        if held := intake.detached(binding.named(self._inputs, specs), specs, allowed is not QUICK):
            self._inputs, self.snapshot = held, False
        return bool(held)

    def plan(self, allowed: Cost) -> Cost | None:
        """Check the inputs, find their plans and make the runs. Nothing is enqueued."""
        if self.runs:
            return None
        try:
            executor = self.executor or self._read(allowed)
        except ClflowError as error:
            if (on_host := by_way_of_host(self._inputs)) is None:
                raise
            _log.info("CUDA inputs go through the host: %s", error)
            self._inputs = on_host
            executor = self._read(allowed)
        if executor is None:
            return COPY
        # While this compiles, no variable here holds the inputs, so a cancel frees them at once.
        if self._is_list:
            return self._plan_list(executor, allowed)
        request = self._signatures[0], self._delivery, self._targets[0], self.snapshot and executor.in_place
        sized = None if self.done else executor.plans.find(self.pipeline, request, allowed is BUILD, self.want)
        if sized is None and not self.done:
            return BUILD
        items, self._items = self._items, ()
        if sized and items:
            self.runs = (run := self._new_run(self, executor.resources, sized, items),)
            self._trail = ((sized.items[0].outputs, items[0][1]),)
            if self._out is not None:
                run.targets = self._targets[1]
        return None

    @property
    def first_request(self) -> Request:
        """Once it is planned: what the first item asks for, as if it were alone."""
        return Request(self._signatures[0], self._delivery)

    def _plan_list(self, executor: Executor, allowed: Cost) -> Cost | None:
        direct = self._delivery
        deliveries = (direct if self._out is None else "joined", "joined" if self.join else direct)
        pageable = executor.resources.target.memory == "device" and any(map(arguments.is_pageable, self._items[:1]))
        options = self.snapshot and executor.in_place, self.want, allowed is BUILD, lambda: self.done, pageable
        planned = plan_list(executor.plans, self.pipeline, self._signatures, deliveries, *options)
        if planned is None and not self.done:
            return BUILD
        items, self._items, runs = self._items, (), []
        if not (planned and items):
            return None
        for sized, places in planned[0]:
            runs.append(self._new_run(self, executor.resources, sized, [items[place] for place in places]))
            runs[-1].places = places
        # What made the runs would keep their joined results for as long as the job lives.
        self.runs, self._new_run, batch = runs, Run, Batch(runs)
        if not self.join:
            batch.keep_apart()
        elif planned[1] == "joined":
            batch.join_by_copies(bool(self.on_device), *self._targets)
        else:
            batch.join_in_place()
        self._batch, self._trail = batch, [(own.outputs, boxes) for own, (_, boxes) in zip(batch.items, items)]
        return None

    def _read(self, allowed: Cost) -> Executor | None:
        """Read the arguments, and choose the device."""
        executor = self._executors[0]
        found = arguments.read(
            self.pipeline, self._inputs, allowed is not QUICK, self._is_done, executor.resources.host
        )
        if found is None:
            return None
        self._signatures, items, is_list, on_device = found
        if is_list:
            self._is_list, self.polled = True, False
        if on_device or self.touches_device or self.on_device == "cuda":
            if (chosen := self._choose(items, on_device, allowed)) is None:
                return None
            executor = chosen
        elif len(self._executors) > 1:
            executor = least_loaded(self._executors, ())
        self._inputs = None
        if executor.scheduler.refusal:
            raise DeviceError(executor.scheduler.refusal)
        self._items, self.executor = items, executor
        return executor

    def _choose(self, items: Sequence[arguments.Given], on_device: bool, allowed: Cost) -> Executor | None:
        """Read the targets, and find a device that reaches the caller's memory. None if that costs too much."""
        executors, out, foreign = self._executors, self._out, None
        if out is not None:
            if self._is_list and not self.join:
                raise InputError("out takes the joined outputs of a list, so it does not go with join=False")
            out = (foreign := ForeignTargets(out, self.pipeline)).others
        gpus = gpus_of(items, foreign.cuda.values() if foreign else ()) if on_device or foreign else set()
        if gpus and on_device and self._is_list:
            # One run for all the items, as the GPU is slow to pass from CUDA to OpenCL and back.
            self.want = Want.GENERAL
        shares = bool(gpus) or self.on_device == "cuda"
        if allowed is QUICK and (
            (foreign and (foreign.cuda or self.on_device)) or (shares and not all(e.resources.cuda for e in executors))
        ):
            return None
        inputs = arguments.all_inputs(items) if foreign is not None else {}
        targets = binding.bind_targets(out, inputs) if out else _NO_TARGETS
        contexts = arguments.contexts(items, targets[1], self.wait_for)
        executor = least_loaded(sharing_with(executors, gpus) if shares else executors, contexts)
        shared: Sequence[Any] = ()
        if foreign:
            stand_ins, shared = foreign.stand_ins(executor.resources, bool(self.on_device))
            out, self._foreign = foreign.others | stand_ins, foreign
            targets = binding.bind_targets(out, inputs)
        if shares:
            self._new_run = partial(SharingRun, tenancy=Tenancy(executor.resources.shared_blocks(), shared))
        self._out, self._targets = out or None, targets
        self.touches_device = on_device or bool(out) or self.wait_for != ()
        return executor

    def stage(self, allowed: Cost) -> Cost | None:
        """Plan, and stage the inputs now rather than when the runs are admitted."""
        if not self.runs and (needed := self.plan(allowed)):
            return needed
        if allowed is not QUICK and len(runs := self.runs) > 1:
            nbytes = sum([size for run in runs for *_, size in run.sized.host_feeds])
            share_out([partial(run.stage, True) for run in runs], list_threads(nbytes))
        for run in self.runs:
            if not run.stage(allowed is not QUICK):
                return COPY
        return None

    def start(self, allowed: Cost) -> None:
        """Plan and submit here, or else on a worker that can afford it."""
        try:
            needed = None if self.runs or self.done else self.plan(allowed)
        except Exception as error:
            self.fail(error)
            return
        if needed:
            self.polled = False
            hand_over(role_for(needed), self.start, needed)
        elif self.done:
            self.discard()
        elif executor := self.executor:
            for run in self.runs:
                executor.submit(run, allowed is not QUICK, self.polled)
            if self.done:
                self._withdraw()

    def run_blocking(self) -> Result:
        done = threading.Lock()
        done.acquire()
        self._notify = lambda job: done.release()
        try:
            self.start(BUILD)
            done.acquire()
        except BaseException:
            self.cancel()
            raise
        return self.outcome()

    def rehearse(self) -> SizedPlan:
        """Plan, and make any first launch, in which some runtimes finish compiling. No counter sees it.

        Gives the plan of the first run.
        """
        try:
            self.plan(BUILD)
        except BaseException:
            self.discard()
            raise
        first = self.runs[0].sized
        if all(run.sized.built.launched for run in self.runs):
            self.discard()
        else:
            self.counted = False
            self.run_blocking()
        return first

    def poll(self) -> bool:
        """Finish the job here if the device is done with it. Returns whether to poll again."""
        if self.polled and (runs := self.runs) and self.executor:
            return self.executor.poll(runs[0])
        return False

    def watch(self, notify: Callable[[Job], None] | None = None) -> bool:
        """Leave the job to the engine's threads. Returns whether it is still to be done, and so to `notify`."""
        with self._lock:
            polled, self.polled, self._notify = self.polled, False, notify or self._notify
            pending = not self.done
        if polled and pending and self.executor:
            for run in self.runs:
                self.executor.scheduler.stop_polling(run)
        return pending

    def discard(self) -> None:
        """Let go of the inputs and runs of a job that will never be submitted."""
        runs, self.runs, self._inputs, self._items = self.runs, (), None, ()
        if self.executor:
            for run in runs:
                self.executor.discard(run)

    def fail(self, error: BaseException) -> None:
        """End a job that has not been submitted."""
        self.discard()
        if self.executor:
            self.executor.check_after(error)
        self._settle(None, error)

    def run_ended(self, places: Sequence[int], outputs: dict[str, Any], error: BaseException | None) -> None:
        if self.done:
            return
        if error is not None:
            self._settle(None, error)
            self._withdraw()
        elif not self._is_list:
            self._deliver(outputs)
        elif batch := self._batch:
            with self._lock:
                batch.take(places, outputs)
                complete = not batch.left
            if complete:
                self._deliver(batch.values)

    def _deliver(self, outputs: dict[str, Any]) -> None:
        if self.on_device == "cuda" and self.executor:
            as_cuda = self.executor.resources.shared_blocks().as_cuda
            for name in outputs.keys() - self._targets[1].keys():
                own = outputs[name]
                outputs[name] = [*map(as_cuda, own)] if type(own) is list else as_cuda(own)
        if self._foreign is None:
            self._settle(outputs, None)
        else:
            hand_over("copy", self._fill, self._foreign, outputs)

    def _fill(self, foreign: ForeignTargets, outputs: dict[str, Any]) -> None:
        try:
            foreign.fill(outputs, self._is_done)
        except Exception as error:
            self._settle(None, error)
        else:
            self._settle(outputs, None)

    def _settle(self, outputs: dict[str, Any] | None, error: BaseException | None) -> None:
        if error is not None:
            arguments.let_go_of_inputs(error)
            error = as_clflow_error(error)
        with self._lock:
            if self.done:
                return
            if outputs is not None:
                self.result = Result(outputs, self._trail)
            self.error, self._batch = error, None
            self.done, notify = True, self._notify
        if notify:
            notify(self)

    def cancel(self) -> None:
        """Detach the caller. What is on the device finishes, and is then thrown away."""
        with self._lock:
            self.done, self.polled, self.result, self.error = True, False, None, None
            self._inputs, self._items, self._batch = None, (), None
        self._withdraw()

    def _withdraw(self) -> None:
        if self.executor:
            for run in reversed(self.runs):
                self.executor.withdraw(run)

    def outcome(self) -> Result:
        result, error, self.result, self.error = self.result, self.error, None, None
        if error is not None:
            try:
                raise error
            finally:
                del error
        assert result is not None
        return result
