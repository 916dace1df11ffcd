"""Hands results to torch, CuPy and JAX while their streams are busy, drops them at once, and cancels runs at random.

Each result is compared on the GPU, behind the work that keeps its stream busy. It fails if one is wrong, if memory or
descriptors grow after the warm-up, or if a tensor does not outlive the engine. It ends with tensors still held.
"""

import argparse
import asyncio
import itertools
import os
import random
import sys
import time
import traceback

import numpy as np
import psutil

import clflow
from benchmarks.harness import peer

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
torch = peer("torch")

TRANSPOSE = clflow.Pipeline.load({"inputs": {"x": {}}, "stages": [{"op": "transpose"}]})
# Frame n is this plus n.
BASE = np.arange(64 * 96, dtype=np.int32).reshape(64, 96) << 16
_CALLERS, _WARM_UP = 24, 0.3
# About 10 ms of a GPU's clock.
_BUSY_CYCLES = 20_000_000
# The pool's blocks in use vary with timing, within these bounds.
_GROWTH = {"GPU MiB": 192, "resident MiB": 64, "descriptors": 96}


class Torch:
    """`check` only queues work, and `wrong` waits for it all, and counts elements."""

    def __init__(self, stream=None):
        self.stream, self._busy = stream or torch.cuda.Stream(), torch.cuda.Event()
        self._base, self._wrong = torch.from_numpy(BASE.T.copy()).cuda(), torch.zeros((), dtype=torch.int64).cuda()
        torch.cuda.synchronize()

    def keep_busy(self):
        if self._busy.query():
            with torch.cuda.stream(self.stream):
                torch.cuda._sleep(_BUSY_CYCLES)
                self._busy.record()

    def take(self, array):
        """On another stream than the one that will use it."""
        return torch.from_dlpack(array)

    def check(self, tensor, number):
        self.keep_busy()
        with torch.cuda.stream(self.stream):
            self._wrong += (tensor - self._base != number).sum()

    def wrong(self):
        self.stream.synchronize()
        return int(self._wrong)


class CuPy:
    def __init__(self):
        cupy = self._cupy = peer("cupy")
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._sleeper = Torch(torch.cuda.ExternalStream(self._stream.ptr))
        count = "if (x - base != number) atomicAdd(&wrong[0], 1)"
        self._compare = cupy.ElementwiseKernel("int32 x, int32 base, int32 number", "raw int32 wrong", count)
        with self._stream:
            self._base, self._wrong = cupy.asarray(BASE.T.copy()), cupy.zeros(1, "int32")

    def take(self, array):
        with self._stream:
            return self._cupy.from_dlpack(array)

    def check(self, tensor, number):
        self._sleeper.keep_busy()
        with self._stream:
            self._compare(tensor, self._base, np.int32(number), self._wrong)

    def wrong(self):
        self._stream.synchronize()
        return int(self._wrong.get()[0])


class Jax:
    def __init__(self):
        jax = peer("jax")
        self.take = jax.dlpack.from_dlpack
        self._spin = jax.jit(lambda a: jax.lax.fori_loop(0, 50, lambda _, a: jax.numpy.sin(a), a))
        self._compare = jax.jit(lambda wrong, x, base, number: wrong + (x - base != number).sum())
        self._busy = jax.device_put(np.ones(16 << 20, np.float32))
        self._base, self._wrong = jax.device_put(BASE.T.copy()), jax.device_put(np.int32(0))

    def check(self, tensor, number):
        if self._busy.is_ready():
            self._busy = self._spin(self._busy)
        self._wrong = self._compare(self._wrong, tensor, self._base, np.int32(number))

    def wrong(self):
        return int(self._wrong)


def in_use():
    free, total = torch.cuda.mem_get_info()
    process = psutil.Process()
    return dict(zip(_GROWTH, [(total - free) >> 20, process.memory_info().rss >> 20, process.num_fds()]))


class Soak:
    def __init__(self, engine, consumers):
        self._engine, self._consumers, self._rng, self._numbers = engine, consumers, random.Random(0), itertools.count()
        self._base = torch.from_numpy(BASE).cuda()
        self.handed = self.cancelled = 0

    async def _one(self):
        """Of every 8 runs, 5 take a host frame, 1 a CUDA frame, 1 a list, and 1 a list with one of each."""
        number, kind = next(self._numbers), self._rng.randrange(8)
        inputs = self._base + number if kind == 5 else BASE + np.int32(number)
        if kind > 5:
            inputs = [inputs, inputs if kind == 6 else self._base + number]
        running = asyncio.ensure_future(self._engine.run(TRANSPOSE, inputs, on_device="cuda"))
        if self._rng.random() < 0.1:
            await asyncio.sleep(self._rng.random() * 2e-3)
            running.cancel()
        await asyncio.wait([running])
        if running.cancelled():
            self.cancelled += 1
            return
        consumer = self._rng.choice(self._consumers)
        consumer.check(consumer.take(running.result()["output"]), number)
        self.handed += 1

    async def until(self, count, deadline):
        async def caller():
            while self.handed < count and time.monotonic() < deadline:
                await self._one()

        await asyncio.gather(*[caller() for _ in range(_CALLERS)])


def _consumers(engine, held, faults):
    """Those that are installed, each with a tensor in `held`. One that fails at once leaves the others to go on."""
    for kind in (Torch, CuPy, Jax):
        if peer(kind.__name__.lower()):
            try:
                consumer = kind()
                tensor = consumer.take(engine.run_sync(TRANSPOSE, BASE - 1, on_device="cuda")["output"])
                consumer.check(tensor, -1)
            except Exception as error:
                traceback.print_exc()
                faults.append(f"{kind.__name__}: {error}")
            else:
                held.append(tensor)
                yield consumer


def soak(count, seconds, held):
    """Gives what went wrong."""
    start, readings, faults = time.monotonic(), [], []
    with clflow.Engine() as engine:
        if not (consumers := [*_consumers(engine, held, faults)]):
            return faults
        runs = Soak(engine, consumers)
        for share in (_WARM_UP, (1 + _WARM_UP) / 2, 1):
            asyncio.run(runs.until(count * share, start + seconds))
            readings.append(in_use())
            counts = (
                f"{runs.handed:,} handed on, {runs.cancelled:,} cancelled, {engine.stats().allocations} allocations"
            )
            print(f"{time.monotonic() - start:5.1f} s: {counts}, {readings[-1]}", flush=True)
    wrong = {type(each).__name__: each.wrong() for each in consumers}
    print(f"wrong elements: {wrong}")
    faults += [f"{count} elements were wrong in {name}" for name, count in wrong.items() if count]
    faults += [f"{name} grew" for name, most in _GROWTH.items() if readings[-1][name] - readings[0][name] > most]
    faults += [f"only {runs.handed:,} results in {seconds} s"] * (runs.handed < count)
    for consumer, tensor in zip(consumers, held):
        name = type(consumer).__name__
        # The second comparison must fail, which shows that a wrong result would have been counted.
        for number, expected, fault in ((-1, 0, "did not outlive the engine"), (0, BASE.size, "equals any frame")):
            before = consumer.wrong()
            consumer.check(tensor, number)
            faults += [f"a tensor of {name} {fault}"] * (consumer.wrong() - before != expected)
    return faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soaks.handoff", description=__doc__)
    parser.add_argument("--results", type=int, default=20_000, help="how many to hand on")
    parser.add_argument("--seconds", type=float, default=120, help="give up after this long")
    options, still_held = parser.parse_args(), []
    if not (torch and torch.cuda.is_available()):
        parser.error("it needs torch and an NVIDIA GPU")
    found = soak(options.results, options.seconds, still_held)
    print("\n".join(f"FAILED: {fault}" for fault in found) or "passed", flush=True)
    sys.exit(bool(found))
