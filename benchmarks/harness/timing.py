"""The clocks. They use only clflow's public names, so they time any version of it in the same way."""

import asyncio
import collections
import compileall
import contextlib
import gc
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path
from unittest import mock

import clflow
from benchmarks.harness import scaled

_FIRST_CALL = """
import os, sys, tempfile, time, numpy as np
with tempfile.TemporaryDirectory() as cache:
    os.environ.update(POCL_CACHE_DIR=cache, CUDA_CACHE_PATH=cache, CLFLOW_CACHE_DIR=cache)
    frame, start = np.ones((1620, 1920), "uint8"), time.perf_counter()
    import clflow
    with clflow.Engine(int(sys.argv[1])) as engine:
        engine.run_sync("camera_nv12", frame)
        print(time.perf_counter() - start)
"""


@contextlib.contextmanager
def empty_cache():
    """Engines that are made meanwhile find none of the kernels that clflow has kept on disk."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, CLFLOW_CACHE_DIR=folder):
        yield


def median_seconds(work, repeats=9, warm=2):
    return statistics.median(timeit.repeat(work, gc.enable, number=1, repeat=warm + scaled(repeats))[warm:])


def settled(clock):
    """The median of a clock's readings in its second 20 ms.

    A library's threads spin for a while after its call, on the cores that the next contender needs.
    """
    for _ in range(2):
        readings, end = [clock()], time.perf_counter() + 0.02
        while time.perf_counter() < end:
            readings.append(clock())
    return statistics.median(readings)


def each_run_seconds(engine, pipeline, inputs, **options):
    """The time of an awaited run on each of the inputs, from the caller's array to the caller's result."""

    async def timed():
        times = []
        for item in inputs:
            start = time.perf_counter()
            await engine.run(pipeline, item, **options)
            times.append(time.perf_counter() - start)
        return times

    return asyncio.run(timed())


def run_seconds(engine, pipeline, inputs, repeats=15):
    """The median time of a warm run. `inputs` is an endless iterator."""
    return statistics.median(each_run_seconds(engine, pipeline, itertools.islice(inputs, 2 + scaled(repeats)))[2:])


def trace_events(engine):
    with tempfile.TemporaryDirectory() as folder:
        engine.save_trace(path := Path(folder, "trace.json"))
        return json.loads(path.read_text())["traceEvents"]


def kernel_seconds(engine, pipeline, inputs, out, repeats=9):
    """The median time that a run spends in its kernels, by the device's clock. The engine must profile."""
    repeats, by_run = scaled(repeats), collections.Counter()
    for _ in range(2 + repeats):
        engine.run_sync(pipeline, inputs, out=out)
    for event in trace_events(engine):
        if event["ph"] == "X":
            by_run[event["args"]["run"]] += event["dur"] * 1e-6 * (event["cat"] == "kernel")
    return statistics.median(by_run[run] for run in sorted(by_run)[-repeats:])


def stream_seconds(engine, pipeline, frames, count, asynchronous=False, **options):
    """The time per frame of a stream that goes round these frames."""
    count = scaled(count)
    source = itertools.islice(itertools.cycle(frames), count)

    async def awaited():
        for frame in source:
            yield frame

    async def timed():
        start = time.perf_counter()
        async with engine.stream(pipeline, awaited() if asynchronous else source, **options) as results:
            async for result in results:
                last = result.index
        assert last == count - 1, "the stream ended early"
        return (time.perf_counter() - start) / count

    return asyncio.run(timed())


def tick_gaps(work):
    """The intervals of a ticker that sleeps 1 ms at a time, on a loop that runs this coroutine."""

    async def tick():
        gaps, task = [], asyncio.ensure_future(work)
        while not task.done():
            start = time.perf_counter()
            await asyncio.sleep(0.001)
            gaps.append(time.perf_counter() - start)
        await task
        return gaps

    return asyncio.run(tick())


async def in_turn(engine, jobs):
    for pipeline, data in jobs:
        await engine.run(pipeline, data)


def first_call_seconds(engine):
    """The first camera frame of a new process, on the same device and the same clflow, with an empty driver cache."""
    # An installed package has its bytecode.
    compileall.compile_dir(Path(clflow.__file__).parent, quiet=1)
    command = [sys.executable, "-c", _FIRST_CALL, str(engine.device.index)]
    return float(subprocess.check_output(command, cwd=Path(clflow.__file__).parents[1]))
