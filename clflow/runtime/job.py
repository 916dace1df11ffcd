"""One call of `run`, from the caller's arguments to a result. It needs no event loop, and outlives a cancel."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyopencl as cl

from clflow.errors import ClflowError, DeviceError, InputError
from clflow.patience import Patience, TooSlow, role_for
from clflow.pipeline import Pipeline, box_inputs
from clflow.planner.plan import Delivery
from clflow.result import Result
from clflow.runtime import batch, binding
from clflow.runtime.binding import Bound, OnDevice
from clflow.runtime.hostpool import is_for_input
from clflow.runtime.run import Run
from clflow.signature import Signature
from clflow.tensor import Array
from clflow.workers import hand_over

if TYPE_CHECKING:
    from clflow.runtime.executor import Executor

_numbers = itertools.count()


def as_clflow_error(error: BaseException) -> BaseException:
    if isinstance(error, ClflowError) or not isinstance(error, cl.Error | MemoryError | RuntimeError | OSError):
        return error
    wrapped = DeviceError(f"the device failed: {str(error) or type(error).__name__}")
    wrapped.__cause__ = error
    return wrapped


def least_loaded(executors: Sequence[Executor], places: Sequence[OnDevice], events: Sequence[cl.Event]) -> Executor:
    """Among the working devices that can reach the caller's device memory and events."""
    contexts = [place.memory.context for place in places if place.memory is not None]
    for context in [*contexts, *(event.get_info(cl.event_info.CONTEXT) for event in events)]:
        executors = [executor for executor in executors if executor.context == context]
    if not executors:
        raise InputError("a device array, image or event belongs to another context; make the engine with context=")
    # Ties go to the device that has waited longest, so that one run at a time still uses them all.
    executor = min(executors, key=lambda each: (each.lost, each.load, each.last_chosen))
    executor.last_chosen = next(_numbers)
    return executor


class Job:
    """`notify` is called once, from any thread, when `result` or `error` is set; never after `cancel`."""

    def __init__(
        self,
        executors: Sequence[Executor],
        pipeline: Pipeline,
        inputs: Any,
        notify: Callable[[Job], None] | None = None,
        on_device: bool = False,
        out: Mapping[str, Any] | None = None,
        wait_for: Sequence[cl.Event] = (),
    ) -> None:
        self._executors, self.pipeline, self._inputs = executors, pipeline, inputs
        self._notify, self.on_device = notify, on_device
        self._out, self.wait_for = out, wait_for
        self.touches_device = out is not None or wait_for != ()
        self.number = next(_numbers)
        self._lock = threading.Lock()
        self.runs: Sequence[Run] = ()
        self.done = False
        self.result: Result | None = None
        self.error: BaseException | None = None
        # Whether the engine's counters and trace see it.
        self.counted = True
        # Whether the caller promises to `poll` until it is done, or else to call `watch` or `cancel`.
        self.polled = False
        self._joined: dict[str, Any] | None = None
        self._left = 0
        self._chosen: Executor | None = None

    @property
    def started(self) -> bool:
        return any(run.admitted for run in self.runs)

    @property
    def is_frame(self) -> bool:
        return len(self.runs) == 1 and self.runs[0].loaded.is_frame and not self.touches_device

    def start(self, patience: Patience) -> None:
        """Plan and submit here, or else on a worker that has the patience for it."""
        if self.done:
            self.discard()
            return
        try:
            if not self.runs:
                self.plan(patience)
        except TooSlow as slow:
            self.polled = False
            hand_over(role_for(slow.needed), self.start, slow.needed)
            return
        except Exception as error:
            self.fail(error)
            return
        for run in self.runs:
            run.executor.submit(run, patience)
        if self.done:
            self._withdraw()

    def poll(self) -> bool:
        """Finish the job here if the device is done with it. Returns whether to poll again."""
        if not (self.polled and self.runs):
            return False
        run = self.runs[0]
        return run.executor.poll(run)

    def watch(self, notify: Callable[[Job], None] | None = None) -> bool:
        """Leave the job to the engine's threads. Returns whether it is still to be done, and so to `notify`."""
        with self._lock:
            polled, self.polled, self._notify = self.polled, False, notify or self._notify
            pending = not self.done
        for run in self.runs if polled and pending else ():
            run.executor.watch(run)
        return pending

    def run_blocking(self) -> Result:
        done = threading.Lock()
        done.acquire()
        self._notify = lambda job: done.release()
        try:
            self.start(Patience.BUILD)
            done.acquire()
        except BaseException:
            self.cancel()
            raise
        return self.outcome()

    def stage(self, patience: Patience, snapshot: bool = False) -> None:
        """Plan, and copy inputs to where the device can fetch them. Raises TooSlow, and can then be resumed.

        After a `snapshot`, the caller may reuse the inputs at once.
        """
        self.plan(patience, snapshot)
        for run in self.runs:
            run.stage(patience, snapshot)

    def can_wait(self) -> bool:
        """Whether every input is an array from `Engine.empty`, which the caller leaves alone anyway."""
        if type(self._inputs) is not dict:
            return is_for_input(self._inputs)
        self._inputs = dict(self._inputs)
        return all(map(is_for_input, self._inputs.values()))

    def discard(self) -> None:
        """Release the runs of a job that will never be started."""
        for run in self.runs:
            run.release()
        self.runs = []

    def plan(self, patience: Patience, snapshot: bool = False) -> None:
        """Check the inputs and find their plans. Nothing is enqueued."""
        if self.runs or self._plan_as_before(snapshot):
            return
        given, lists = binding.named(self._inputs, self.pipeline.inputs), []
        for name, value in given.items():
            if type(value) is not np.ndarray and binding.is_batch(value, name in box_inputs(self.pipeline)):
                lists.append(name)
        if not lists:
            run = self._plan_run(given, "device" if self.on_device else "host", patience, snapshot)
            self.runs = [run]
            if len(self._executors) == len(given) == 1 and not (self.touches_device or run.boxes):
                ((name, bound),) = run.inputs.items()
                if bound.signature == Signature(bound.signature.shape, bound.signature.dtype):
                    run.executor.plans.latest = (
                        self.pipeline,
                        snapshot,
                        self.on_device,
                        name,
                        bound.signature,
                        run.loaded,
                    )
        elif patience is Patience.NONE:
            raise TooSlow(Patience.COPY)
        else:
            self.polled = False
            runs: list[Run] = []
            for item, inputs in enumerate(batch.items(given, lists)):
                try:
                    runs.append(
                        self._plan_run(inputs, "joined", patience, snapshot, runs[0].executor if runs else None)
                    )
                except InputError as error:
                    raise type(error)(f"item {item} of the batch: {error}") from None
            self._joined = batch.join(runs, self.on_device, {} if self._out is None else self._out)
            self.runs, self._left = runs, len(runs)
        self._inputs = None

    def _plan_as_before(self, snapshot: bool) -> bool:
        """The usual frame is one plain array just like the last, whose checks and plan then still hold."""
        executor = self._executors[0]
        latest = executor.plans.latest
        if latest is None or len(self._executors) > 1 or self.touches_device or executor.refusal:
            return False
        pipeline, was_snapshot, on_device, name, signature, loaded = latest
        value = self._inputs
        if type(value) is dict and len(value) == 1:
            value = value.get(name)
        if not (
            pipeline is self.pipeline
            and type(value) is np.ndarray
            and value.shape == signature.shape
            and value.dtype is signature.dtype
            and value.flags.c_contiguous
            and was_snapshot == snapshot
            and on_device == self.on_device
        ):
            return False
        self.runs = [Run(self, executor, loaded, {name: Bound(signature, binding.bytes_of(value))}, {})]
        self._inputs = None
        return True

    def _plan_run(
        self,
        given: Mapping[str, Any],
        delivery: Delivery,
        patience: Patience,
        snapshot: bool,
        executor: Executor | None = None,
    ) -> Run:
        inputs: dict[str, Bound] = {}
        boxes: dict[str, Array] = {}
        places: list[OnDevice] = []
        signatures, with_boxes = [], box_inputs(self.pipeline)
        for name, spec in self.pipeline.inputs.items():
            value = given[name]
            try:
                if name in with_boxes:
                    value = boxes[name] = binding.boxes_array(value, spec, patience)
                bound = inputs[name] = binding.bind(value, spec, patience)
            except InputError as error:
                raise InputError(f"input {name!r}: {error}") from None
            signatures.append((name, bound.signature))
            if type(bound.data) is OnDevice:
                self.touches_device = True
                places.append(bound.data)
        destinations, targets = binding.bind_targets(self._out, inputs) if self._out is not None else ((), {})
        if self.touches_device or (executor is None and len(self._executors) > 1):
            events = self.wait_for
            if not isinstance(events, list | tuple) or not all(isinstance(event, cl.Event) for event in events):
                raise InputError("wait_for must be a list of pyopencl events")
            executor = least_loaded([executor] if executor else self._executors, [*places, *targets.values()], events)
        executor = self._chosen = executor or self._executors[0]
        if executor.refusal:
            raise DeviceError(executor.refusal)
        if delivery == "joined":
            destinations, targets = (), {}
        request = (tuple(signatures), delivery, destinations, snapshot and executor.target.memory == "host")
        run = Run(self, executor, executor.plans.get(self.pipeline, request, patience), inputs, boxes)
        if targets:
            run.targets = targets
        return run

    def run_ended(self, outputs: dict[str, Any], error: BaseException | None) -> None:
        if self.done:
            return
        if error is not None:
            self._settle(None, error)
            self._withdraw()
        elif self._joined is None:
            self._settle(outputs, None)
        else:
            with self._lock:
                self._left -= 1
                complete = not self._left
            if complete:
                self._settle(self._joined, None)

    def fail(self, error: BaseException) -> None:
        """End a job that has not been submitted."""
        self.discard()
        if self._chosen:
            self._chosen.check_after(error)
        self._settle(None, error)

    def _settle(self, outputs: dict[str, Any] | None, error: BaseException | None) -> None:
        with self._lock:
            if self.done:
                return
            if outputs is not None:
                self.result = Result(outputs, [(run.loaded.plan.outputs, run.boxes) for run in self.runs])
            self.error = error and as_clflow_error(error)
            self._joined = self._joined and {}
            self.done, notify = True, self._notify
        if notify:
            notify(self)

    def cancel(self) -> None:
        """Detach the caller. What is on the device finishes, and is then thrown away."""
        with self._lock:
            self.done, self.polled, self.result, self.error = True, False, None, None
            self._joined = self._joined and {}
        self._withdraw()

    def _withdraw(self) -> None:
        for run in reversed(self.runs):
            run.executor.withdraw(run)

    def outcome(self) -> Result:
        result, error, self.result, self.error = self.result, self.error, None, None
        if error is not None:
            try:
                raise error
            finally:
                del error
        assert result is not None
        return result
