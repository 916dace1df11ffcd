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
from benchmarks.harness import Table, check, noise, scaled, suite
from benchmarks.harness.timing import empty_cache, in_turn, tick_gaps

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
                for _ in range(scaled(300)):
                    start = time.perf_counter()
                    await run()
                    taken.append(time.perf_counter() - start)
    finally:
        by_hand.close()
    return [statistics.median(taken) for taken in times.values()]


def _cold_builds(engine):
    frame, image = noise((1620, 1920), "uint8"), noise((1080, 1920, 3), "uint8")
    return in_turn(engine, [("camera_nv12", frame), ("pyramid", frame), ("imagenet", image), ("letterbox", image)])


def _large_inputs(engine):
    return in_turn(engine, [(_TRANSPOSE, noise((8192, 8192), "float32"))] * scaled(12))


async def _cancel_storm(engine):
    frame, rng, cancelled = noise((1620, 1920), "uint8"), np.random.default_rng(0), []

    async def hurried(seconds):
        try:
            await asyncio.wait_for(engine.run("camera_nv12", frame), seconds)
        except TimeoutError:
            cancelled.append(seconds)

    async with asyncio.TaskGroup() as tasks:
        # A quick CPU would finish a smaller burst before the loop's first timer is due.
        for _ in range(500):
            for seconds in rng.random(8) * 0.001:
                tasks.create_task(hurried(seconds))
            await asyncio.sleep(0.001)
    assert len(cancelled) > 1000, "too few runs were cancelled to call it a storm"


TICKERS = {
    "ticker through cold builds": _cold_builds,
    "ticker through 256 MB inputs": _large_inputs,
    "ticker through 4,000 runs with timeouts under 1 ms": _cancel_storm,
}


def ticker_seconds(engine, work):
    return np.percentile(tick_gaps(work(engine)), 99)


@suite("cpu", "gpu")
def latency(device):
    table = Table(
        "The event loop",
        "The round trip is the median of 3,000 awaited runs on an 8x8 tensor. The ticker sleeps 1 ms at a time; "
        "its figure is the 99th percentile of the whole interval, sleep included.",
        ["measure", "ms"],
    )
    with empty_cache(), clflow.Engine(device) as engine:
        ours, theirs = asyncio.run(_round_trips(engine))
        table.add("round trip, clflow", ours * 1e3)
        table.add("round trip, hand-written pyopencl and a waiter thread", theirs * 1e3)
        table.at_most("tiny run / hand-written", ours / theirs, 2)
        for name, ticker in TICKERS.items():
            with table.attempt(name):
                late = ticker_seconds(engine, ticker) * 1e3
                table.add(name, late)
                table.at_most(f"{name}, ms", late, 5)
    return table
