"""Gets a pipeline ready before its first real run: plans, builds, tunes on request, and warms up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from clflow.compiler.target import TUNINGS, Tuning
from clflow.errors import DeviceError, InputError
from clflow.inputs import Input
from clflow.ir.tensor import TensorType
from clflow.pipeline.inference import declared_shape
from clflow.pipeline.model import Pipeline, resamples
from clflow.planner.outline import has_open_sizes
from clflow.planner.plan import Plan
from clflow.runtime.execution import arguments, decoding, dispatch, warm_up
from clflow.runtime.execution.executor import Executor
from clflow.runtime.execution.job import Item, Job, OnDeviceOption
from clflow.runtime.execution.pieces import request_of
from clflow.runtime.execution.placement import Placement
from clflow.runtime.memory import binding
from clflow.runtime.memory.binding import Bound
from clflow.runtime.opencl.handles import as_clflow_error

_TRIALS = 7
# A rival must beat the default by more than timings wander.
_MARGIN = 0.97


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(size, int | np.integer) for size in value)


def _example(name: str, spec: Input, value: Any) -> Any:
    """Data that stands in for a bare shape. Pages of zeros cost no memory until they are written."""
    value = declared_shape(name, spec) if value is None else value
    if not _is_shape(value):
        return value
    type = TensorType(np.dtype(spec.dtype or spec.default_dtype()), tuple(map(int, value)))
    if min(type.shape, default=0) < 0:
        raise InputError(f"input {name!r}: {list(type.shape)} is not a shape")
    type.check_limits()
    return np.zeros(type.shape, type.dtype)


def examples(pipeline: Pipeline, inputs: Any) -> dict[str, Any]:
    given = inputs if isinstance(inputs, Mapping) else {}
    specs = {name: spec for name, spec in pipeline.inputs.items() if name in given or spec.initial is None}
    if inputs is None or isinstance(inputs, Mapping):
        inputs = {**dict.fromkeys(specs), **(inputs or {})}
    return {name: _example(name, specs[name], value) for name, value in binding.named(inputs, specs).items()}


def kernel_time(executor: Executor, job: Job, item: Item, tuning: Tuning) -> float:
    executor.plans.forget()
    executor.plans.forced = tuning
    executor.plans.specialised(job.pipeline, request_of(item)._replace(delivery="host"))
    times = []
    for _ in range(_TRIALS):
        executor.trace.clear()
        trial = Job([executor], job.pipeline, None)
        trial.items, trial.reads_device = (
            [Item(trial, 0, [*map(Bound, item.signatures, item.data or ())])],
            job.reads_device,
        )
        trial.items[0].boxes, trial.items[0].headers = item.boxes, item.headers
        dispatch.run_blocking(trial)
        times.append(sum(span.end - span.start for span in executor.trace if span.kind == "kernel"))
    return float(np.median(times[2:]))


def _tune(executor: Executor, job: Job, item: Item) -> Tuning:
    """The trials run on queues of their own, which can be timed, and share the engine's programs."""
    resources = executor.resources
    resources.trim()
    trial = Executor(
        resources.context, resources.device, replace(executor.settings, profile=True), executor.plans.compiler.programs
    )
    try:
        default, *rivals = TUNINGS[resources.target.kind]
        times = {default: kernel_time(trial, job, item, default) * _MARGIN}
        for tuning in rivals:
            try:
                times[tuning] = kernel_time(trial, job, item, tuning)
            except DeviceError:
                continue
        return min(times, key=times.__getitem__)
    finally:
        trial.close()


def _raise_if_failed(job: Job) -> None:
    if job.error:
        job.outcome()


def _prepare(job: Job, item: Item, tune: bool) -> Plan:
    executor: Executor = job.executor
    pipeline, plans, request = job.pipeline, executor.plans, request_of(item)
    sized = plans.expect(pipeline, request, always=True)
    if tune and sized.records is None and plans.winners.get(pipeline, request) is None:
        plans.winners.put(pipeline, request, _tune(executor, job, item))
        plans.forget(pipeline)
        sized = plans.expect(pipeline, request, always=True)
    warm_up.first_launch(job, item, sized)
    # A resize is there because sizes vary, so other sizes are made ready too. Across a bus, so are batches.
    varies = resamples(pipeline) or executor.resources.across_bus
    if job.is_list or (varies and has_open_sizes(request, job.traits.open_sizes)):
        warm_up.for_batches(job, item)
    return sized.plan if sized.records is None else plans.compiler.plan(pipeline, request, plans.compiler.target)


def _on_device(executor: Executor, job: Job, tune: bool) -> Plan:
    """Every kind of item in a list is made ready. The plan is the first item's."""
    job.executor, plans = executor, list[Plan]()
    items = job.items or []
    chunks = decoding.chunks(items, executor) if job.has_pictures else None
    for chunk, _ in chunks or [(arguments.finish(items), 0)]:
        _raise_if_failed(job)
        for item in chunk:
            if plans:
                warm_up.for_batches(job, item)
            else:
                plans.append(_prepare(job, item, tune))
    return plans[0]


def prepare(
    executors: Sequence[Executor], pipeline: Pipeline, inputs: Any, on_device: OnDeviceOption, tune: bool
) -> Plan:
    job = Job(executors, pipeline, examples(pipeline, inputs), on_device)
    job.counted, job.executor = False, executors[0]
    try:
        arguments.read(job)
        arguments.load_files(job)
        _raise_if_failed(job)
        placement = Placement([job], job.items or [])
        chosen = [placement.executor] if placement.shares or placement.touches_device else executors
        first, *_ = [_on_device(executor, job, tune) for executor in chosen]
    except Exception as error:
        for executor in executors:
            executor.check_after(error)
        if (wrapped := as_clflow_error(error)) is error:
            raise
        raise wrapped from error
    finally:
        job.cancel()
    return first
