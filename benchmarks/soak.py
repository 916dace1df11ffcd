"""Runs small frames of changing sizes, with random cancels, and fails if one is wrong or if anything grows.

python -m benchmarks.soak --frames 1000000
python -m benchmarks.soak --seconds 180
"""

import argparse
import asyncio
import gc
import random
import statistics
import sys
import time

import numpy as np
import psutil

import clflow

PIPELINE = clflow.Pipeline.load(
    {
        "inputs": {"x": {"dtype": "int32"}},
        "stages": [
            {"op": "transpose", "name": "turned"},
            {"op": "flip", "input": "x", "axes": [0], "name": "flipped"},
        ],
        "outputs": ["turned", "flipped"],
    }
)
SAMPLES = 20
# How far each figure may rise from just after the warm-up to the end: a share of itself, and an amount.
# Worker threads start on demand up to a fixed number, and a pool's 512 idle items vary with the recent sizes.
ALLOWED = {
    "rss_kb": (0.02, 2048),
    "threads": (0, 2),
    "objects": (0.02, 0),
    "device_kb": (0.25, 1024),
    "host_kb": (0.25, 1024),
    "held_kb": (0, 0),
    "plans": (0, 0),
    "builds": (0, 0),
}


def held(executor):
    """The bytes of the pools that are not idle. Between rounds, any would be a leak."""
    with executor.host._lock:
        executor.host._collect()
    return executor.pool.in_use + executor.host.in_use


class Soak:
    def __init__(self, engine, seed):
        self.engine, self.rng = engine, random.Random(seed)
        self.noise = np.random.default_rng(seed).integers(-(2**31), 2**31, 1 << 20, np.int32)
        self.checked = self.cancelled = self.wrong = 0
        self.usual = [self.any_shape() for _ in range(40)]

    def any_shape(self):
        """One of 3,600, far more than the plan cache holds."""
        return self.rng.randrange(4, 64), self.rng.randrange(4, 64)

    def shape(self):
        """Mostly a usual one, as planning takes as long as 50 frames. The usual ones slowly change."""
        if self.rng.random() < 0.03:
            self.usual = [*self.usual[1:], self.any_shape()]
        return self.rng.choice(self.usual)

    def frames(self, count):
        """Each is its own stretch of noise, and the size changes about every 25 frames."""
        frames, shape = [], self.shape()
        for _ in range(count):
            shape = self.shape() if self.rng.random() < 0.04 else shape
            start = self.rng.randrange(self.noise.size - 4096)
            frames.append(self.noise[start : start + shape[0] * shape[1]].reshape(shape))
        return frames

    def check(self, frame, result):
        self.checked += 1
        self.wrong += not (np.array_equal(result["turned"], frame.T) and np.array_equal(result["flipped"], frame[::-1]))

    async def stream(self):
        """Half of the streams are left early, with frames in flight."""
        frames, rng = self.frames(200), self.rng
        source = iter(frames) if rng.random() < 0.5 else frames
        overflow, stop = "drop_oldest" if rng.random() < 0.1 else "wait", rng.randrange(400)
        async with self.engine.stream(PIPELINE, source, overflow=overflow, copy=rng.random() < 0.7) as results:
            async for result in results:
                self.check(frames[result.index], result)
                if result.index == stop:
                    self.cancelled += 1
                    break

    async def run(self, frame):
        try:
            async with asyncio.timeout(self.rng.random() * 0.003 if self.rng.random() < 0.3 else None):
                self.check(frame, await self.engine.run(PIPELINE, frame))
        except TimeoutError:
            self.cancelled += 1

    async def round(self):
        await asyncio.gather(self.stream(), self.stream(), *map(self.run, self.frames(40)))

    async def warm_up(self):
        """Fill the plan cache and the pools, so that even the first samples are of an engine that evicts."""
        for _ in range(300):
            async with self.engine.stream(PIPELINE, [np.zeros(self.any_shape(), np.int32)]) as results:
                await anext(results)

    def sample(self):
        gc.collect()
        executors = self.engine._executors
        process, stats = psutil.Process(), self.engine.stats()
        return {
            "rss_kb": process.memory_info().rss >> 10,
            "threads": process.num_threads(),
            "objects": len(gc.get_objects()),
            "device_kb": stats.device_bytes >> 10,
            "host_kb": stats.pinned_bytes >> 10,
            "held_kb": sum(held(executor) for executor in executors) >> 10,
            "plans": sum(len(executor.plans) for executor in executors),
            "builds": stats.builds,
        }


def growth(samples):
    """What rose. The first quarter is the warm-up; the second is compared with the last, by medians."""
    quarter, found = len(samples) // 4, []
    for name, (share, amount) in ALLOWED.items():
        early, late = (
            statistics.median(s[name] for s in part) for part in (samples[quarter:][:quarter], samples[-quarter:])
        )
        if late > early * (1 + share) + amount:
            found.append(f"{name} grew from {early:,.0f} to {late:,.0f}")
    return found


async def soak(engine, frames=None, seconds=None, seed=0):
    """Prints a row per sample, and returns what went wrong."""
    state, samples = Soak(engine, seed), []
    await state.warm_up()
    start = time.monotonic()
    print("".join(f"{name:>11}" for name in ("seconds", "checked", "cancelled", "wrong", *ALLOWED)))
    for step in range(1, SAMPLES + 1):
        await state.round()
        while (state.checked / frames if frames else (time.monotonic() - start) / seconds) < step / SAMPLES:
            await state.round()
        # Cancelled runs end by themselves.
        await asyncio.sleep(0.02)
        samples.append(state.sample())
        row = (round(time.monotonic() - start), state.checked, state.cancelled, state.wrong, *samples[-1].values())
        print("".join(f"{value:>11,}" for value in row), flush=True)
    return [f"{state.wrong} frames were wrong"] * bool(state.wrong) + growth(samples)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--frames", type=int, help="stop once this many results have been checked")
    length.add_argument("--seconds", type=float)
    parser.add_argument("--device")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with clflow.Engine(options.device) as engine:
        print(f"{engine.device.name} ({engine.device.platform})")
        problems = asyncio.run(soak(engine, options.frames, options.seconds, options.seed))
    print("\n".join(problems) or "No wrong frame, and nothing grew after the warm-up.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
