"""Gets a pipeline ready before its first real run: plans, builds, tunes on request, and fills the pools."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from clflow.compiler.target import TUNINGS, Tuning
from clflow.errors import DeviceError, InputError
from clflow.inputs import Input
from clflow.patience import Patience
from clflow.pipeline import Pipeline, declared_shape
from clflow.planner.plan import Plan
from clflow.runtime import binding
from clflow.runtime.executor import Executor
from clflow.runtime.job import Job, as_clflow_error
from clflow.runtime.run import Run
from clflow.tensor import TensorType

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
    specs = pipeline.inputs
    if inputs is None or isinstance(inputs, Mapping):
        inputs = {**dict.fromkeys(specs), **(inputs or {})}
    return {name: _example(name, specs[name], value) for name, value in binding.named(inputs, specs).items()}


def fill_pools(run: Run, runs: int, staging: bool) -> None:
    """Host blocks get spares, for the frame that waits its turn and the results that are changing hands."""
    loaded = run.loaded
    # An input that needed no block this time came from `Engine.empty`, as the next ones will.
    feeds = [feed for at, feed in loaded.host_feeds if at not in run.staged or run.staged[at].block]
    staged = [feed.nbytes for feed in feeds if staging or feed.derive]
    sizes = [*staged, *([] if run.sinks else loaded.blocks.values())]
    run.executor.fill_pools(loaded, runs, sizes * (runs + 3))


def _kernel_time(executor: Executor, pipeline: Pipeline, inputs: Any, tuning: Tuning) -> float:
    executor.plans.forget()
    executor.plans.forced = tuning
    times = []
    for _ in range(_TRIALS):
        executor.trace.clear()
        Job([executor], pipeline, inputs).run_blocking()
        times.append(sum(span.end - span.start for span in executor.trace if span.kind == "kernel"))
    return float(np.median(times[2:]))


def _tune(executor: Executor, pipeline: Pipeline, inputs: Any) -> Tuning:
    """The trials run on queues of their own, which can be timed, and share the engine's programs."""
    executor.trim()
    trial = Executor(
        executor.context, executor.device, replace(executor.settings, profile=True), executor.plans.programs
    )
    try:
        default, *rivals = TUNINGS[executor.target.kind]
        times = {default: _kernel_time(trial, pipeline, inputs, default) * _MARGIN}
        for tuning in rivals:
            try:
                times[tuning] = _kernel_time(trial, pipeline, inputs, tuning)
            except DeviceError:
                continue
        return min(times, key=times.__getitem__)
    finally:
        trial.close()


def _planned(executor: Executor, pipeline: Pipeline, inputs: Any, on_device: bool) -> Sequence[Run]:
    job = Job([executor], pipeline, inputs, None, on_device)
    job.plan(Patience.BUILD)
    return job.runs


def prepare(executors: Sequence[Executor], pipeline: Pipeline, inputs: Any, on_device: bool, tune: bool) -> Plan:
    data = examples(pipeline, inputs)
    contexts = {value.context for value in data.values() if hasattr(value, "context")}
    plans = []
    try:
        for executor in [each for each in executors if contexts <= {each.context}] or executors:
            runs = _planned(executor, pipeline, data, on_device)
            winners = executor.plans.winners
            if tune and winners.get(pipeline, runs[0].loaded.request) is None:
                winner = _tune(executor, pipeline, data)
                for run in runs:
                    winners.put(pipeline, run.loaded.request, winner)
                executor.plans.forget(pipeline)
                runs = _planned(executor, pipeline, data, on_device)
            plans.append(runs[0].loaded.plan)
            if not all(run.loaded.launched for run in runs):
                _rehearse(executor, pipeline, data, on_device)
    except Exception as error:
        for executor in executors:
            executor.check_after(error)
        if (wrapped := as_clflow_error(error)) is error:
            raise
        raise wrapped from error
    return plans[0]


def _rehearse(executor: Executor, pipeline: Pipeline, data: Any, on_device: bool) -> None:
    """One run that no counter sees: some runtimes finish compiling at the first launch, and pools fill."""
    job = Job([executor], pipeline, data, None, on_device)
    job.counted = False
    job.run_blocking()
