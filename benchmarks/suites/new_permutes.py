"""Large permutes on a GPU, at sizes that it has no plan of their own for."""

import contextlib
import statistics
from dataclasses import replace
from unittest import mock

import clflow
from benchmarks.harness import Table, cases, check, noise, scaled, suite, to_device
from benchmarks.harness.kernel_times import copy_rate
from benchmarks.harness.timing import kernel_seconds
from clflow.runtime.execution import plan_cache
from clflow.runtime.opencl import devices


@contextlib.contextmanager
def _never_specialising(device):
    """Neither for a shape that repeats, nor for the first large ones."""
    real = devices.target_of
    with (
        mock.patch.object(devices, "target_of", lambda own: replace(real(own), specialise_after=1 << 30)),
        mock.patch.object(plan_cache, "_MOST_EXPECTED", 0),
        clflow.Engine(device, profile=True) as engine,
    ):
        yield engine


@suite("gpu")
def new_permutes(device):
    table = Table(
        "Permutes at a new size",
        "Kernel time on data that is on the device, of the general plan that serves a shape until it has its own. "
        "The copy is the driver's own, of 256 MB, in the same run; bytes count as read plus written.",
        ["permute", "ms", "share of a copy"],
    )
    shares = []
    with _never_specialising(device) as engine:
        limit = copy_rate(engine)
        for case in [*cases.GPU_PERMUTES[: scaled(7)], *cases.random_permutes(scaled(24))]:
            x, pipeline = noise(case.shape, case.dtype), case.pipeline()
            given = to_device(engine, x)
            ((name, output),) = engine.run_sync(pipeline, given, on_device=True).items()
            # Every seventh along the first axis, as numpy takes seconds over them all.
            check(str(case), output.get()[::7], x.transpose(case.axes)[::7])
            seconds = kernel_seconds(engine, pipeline, given, {name: output}, repeats=5)
            shares.append(2 * x.nbytes / seconds / limit)
            table.add(str(case), seconds * 1e3, shares[-1])
    table.at_least("a permute at a new size / copy, median", statistics.median(shares), 0.7)
    return table
