"""Times a device's own limits, and a pipeline's kernels, for `clflow bench` and the benchmarks."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from clflow.engine import Engine, executors_of
from clflow.ir.tensor import Array
from clflow.pipeline.model import Pipeline, box_inputs
from clflow.planner.plan import Plan
from clflow.runtime.opencl import private
from clflow.runtime.opencl.memory import new_buffer
from clflow.runtime.opencl.queues import copy_buffer, new_queue
from clflow.runtime.prepare import examples
from clflow.util.workers import cores, share_out


def median_seconds(work: Callable[[], object], repeats: int = 9, warm: int = 2) -> float:
    times = []
    for _ in range(warm + repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warm:])


def random_bytes(nbytes: int) -> Array:
    """Zeros would flatter a device that compresses memory, or pages that were never touched."""
    return np.resize(np.random.default_rng(0).integers(0, 256, min(nbytes, 16_000_057), np.uint8), nbytes)


def random_inputs(pipeline: Pipeline, given: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs that were given as data, and noise for those given as shapes or only declared."""
    data = examples(pipeline, given)
    for name, zeros in data.items():
        if zeros is not given.get(name):
            noise = random_bytes(zeros.size).reshape(zeros.shape)
            # Boxes of noise would mostly be inverted, and so cost nothing.
            data[name] = (noise + np.array([0, 0, 256, 256]) if name in box_inputs(pipeline) else noise).astype(
                zeros.dtype
            )
    return data


def bytes_moved(plan: Plan) -> int:
    return sum(feed.nbytes for feed in plan.feeds) + sum(output.type.nbytes for output in plan.outputs)


def threaded_copy_seconds(nbytes: int, repeats: int = 9) -> float:
    """A copy in host memory, split among the cores, which is the limit for a CPU device."""
    source, target, parts = random_bytes(nbytes), np.ones(nbytes, np.uint8), min(cores(), 8)
    pairs = list(zip(np.array_split(target, parts), np.array_split(source, parts)))
    return median_seconds(lambda: share_out([partial(np.copyto, *pair) for pair in pairs], parts), repeats)


def device_copy_seconds(engine: Engine, nbytes: int, repeats: int = 9) -> float:
    """The driver's own copy from one buffer to another, by the device's clock."""
    queue = new_queue(engine.context, engine.device.cl_device, profile=True)
    source, target = (new_buffer(engine.context, nbytes) for _ in range(2))
    private.write_buffer(queue, source, random_bytes(nbytes), 0, None, True)
    events = [copy_buffer(queue, source, target, 0, nbytes, None) for _ in range(repeats + 2)]
    queue.finish()
    return statistics.median((event.profile.end - event.profile.start) * 1e-9 for event in events[2:])


def transfer_seconds(engine: Engine, up: int, down: int, frames: int = 200) -> float:
    """The time per frame of pinned uploads and downloads alone, each direction on a queue of its own."""
    lanes = []
    for nbytes, upward in ((up, True), (down, False)):
        if nbytes:
            queue = new_queue(engine.context, engine.device.cl_device)
            hosts = [engine.empty(nbytes, "uint8") for _ in range(4)]
            for host in hosts:
                host[:] = random_bytes(nbytes)
            buffer = new_buffer(engine.context, nbytes)
            lanes.append((queue, private.write_buffer if upward else private.read_buffer, buffer, hosts))

    def move() -> None:
        events = []
        for frame in range(frames):
            for queue, transfer, buffer, hosts in lanes:
                events.append(transfer(queue, buffer, hosts[frame % 4], 0, None, False))
                queue.flush()
        for queue, *_ in lanes:
            queue.finish()

    return median_seconds(move, repeats=3, warm=1) / frames


def kernel_seconds(engine: Engine, pipeline: Pipeline, inputs: Any) -> float:
    """The median over some runs of the time in their kernels, by the device's clock. The engine must profile."""
    times = []
    for _ in range(11):
        for executor in executors_of(engine):
            executor.trace.clear()
        engine.run_sync(pipeline, inputs)
        spans = [span for executor in executors_of(engine) for span in executor.trace if span.kind == "kernel"]
        times.append(sum(span.end - span.start for span in spans) * 1e-9)
    return statistics.median(times[2:])
