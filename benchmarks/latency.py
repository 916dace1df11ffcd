"""What clflow costs the event loop: the round trip of a tiny run, and how late it makes a 1 ms ticker."""

import asyncio
import queue
import statistics
import threading
import time
import warnings

import numpy as np
import pyopencl as cl

import clflow
from benchmarks.harness import Table, check, noise

_SOURCE = """
kernel void transpose(global const float *x, global float *y) {
    const int i = get_global_id(0);
    y[i] = x[i % 8 * 8 + i / 8];
}
"""
_TRANSPOSE = {"inputs": {"x": {}}, "stages": [{"op": "transpose"}]}


class HandWritten:
    """An upload, a kernel and a download on one queue, awaited through a waiter thread."""

    def __init__(self, engine):
        self.queue = cl.CommandQueue(engine.context, engine.device.cl_device)
        self.buffers = [cl.Buffer(engine.context, cl.mem_flags.READ_WRITE, 256) for _ in range(2)]
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            self.kernel = cl.Kernel(cl.Program(engine.context, _SOURCE).build(), "transpose")
        self.kernel.set_args(*self.buffers)
        self.inbox = queue.SimpleQueue()
        self.waiter = threading.Thread(target=self._wait)
        self.waiter.start()

    def _wait(self):
        for event, loop, future in iter(self.inbox.get, None):
            event.wait()
            loop.call_soon_threadsafe(future.set_result, None)

    async def run(self, x):
        y, loop = np.empty_like(x), asyncio.get_running_loop()
        future = loop.create_future()
        events = [
            cl.enqueue_copy(self.queue, self.buffers[0], x, is_blocking=False),
            cl.enqueue_nd_range_kernel(self.queue, self.kernel, (64,), (64,)),
            cl.enqueue_copy(self.queue, y, self.buffers[1], is_blocking=False),
        ]
        self.queue.flush()
        self.inbox.put((events[-1], loop, future))
        await future
        return y

    def close(self):
        self.inbox.put(None)
        self.waiter.join()


async def _round_trips(engine):
    """The two take turns in blocks, so that both see the same machine."""
    x, pipeline, by_hand = noise((8, 8), "float32"), clflow.Pipeline.load(_TRANSPOSE), HandWritten(engine)
    try:
        check("by hand", await by_hand.run(x), x.T.copy())
        check("clflow", (await engine.run(pipeline, x))["output"], x.T.copy())
        times = {(lambda: engine.run(pipeline, x)): [], (lambda: by_hand.run(x)): []}
        for _ in range(10):
            for run, taken in times.items():
                for _ in range(300):
                    start = time.perf_counter()
                    await run()
                    taken.append(time.perf_counter() - start)
    finally:
        by_hand.close()
    return [statistics.median(taken) for taken in times.values()]


async def _tick_gaps(work):
    gaps, task = [], asyncio.ensure_future(work)
    while not task.done():
        start = time.perf_counter()
        await asyncio.sleep(0.001)
        gaps.append(time.perf_counter() - start)
    await task
    return gaps


async def _cold_builds(engine):
    frame, image = noise((1620, 1920), "uint8"), noise((1080, 1920, 3), "uint8")
    for preset, data in [("camera_nv12", frame), ("pyramid", frame), ("imagenet", image), ("letterbox", image)]:
        await engine.run(preset, data)


async def _large_inputs(engine, x):
    for _ in range(12):
        await engine.run(_TRANSPOSE, x)


async def _cancel_storm(engine):
    frame, rng, cancelled = noise((1620, 1920), "uint8"), np.random.default_rng(0), []

    async def hurried(seconds):
        try:
            await asyncio.wait_for(engine.run("camera_nv12", frame), seconds)
        except TimeoutError:
            cancelled.append(seconds)

    async with asyncio.TaskGroup() as tasks:
        for _ in range(1000):
            for seconds in rng.random(4) * 0.001:
                tasks.create_task(hurried(seconds))
            await asyncio.sleep(0.001)
    assert len(cancelled) > 1000, "too few runs were cancelled to call it a storm"


async def _latency(device):
    table = Table(
        "The event loop",
        "The round trip is the median of 3,000 awaited runs on an 8x8 tensor. The ticker sleeps 1 ms at a time; "
        "its figure is the 99th percentile of the whole interval, sleep included.",
        ["measure", "ms"],
    )
    large = noise((8192, 8192), "float32")
    async with clflow.Engine(device) as engine:
        ours, theirs = await _round_trips(engine)
        table.add("round trip, clflow", ours * 1e3)
        table.add("round trip, hand-written pyopencl and a waiter thread", theirs * 1e3)
        table.at_most("tiny run / hand-written", ours / theirs, 2)
        for name, work in [
            ("cold builds", lambda: _cold_builds(engine)),
            ("256 MB inputs", lambda: _large_inputs(engine, large)),
            ("4,000 runs with timeouts under 1 ms", lambda: _cancel_storm(engine)),
        ]:
            late = np.percentile(await _tick_gaps(work()), 99) * 1e3
            table.add(f"ticker through {name}", late)
            table.at_most(f"ticker through {name}, ms", late, 5)
    return table


def latency(device):
    return asyncio.run(_latency(device))
