"""Arrays and JPEGs through runs, streams, multiplexes and loaders, cancelled at random. A wrong frame or growth fails.

python -m benchmarks.soaks.runs --frames 1000000
python -m benchmarks.soaks.runs --seconds 180
"""

import argparse
import asyncio
import contextlib
import gc
import logging
import random
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

import clflow
from benchmarks.soaks.pictures import CROP_AND_FLIP, SHRINK, Pictures
from clflow.engine import executors_of
from clflow.util import workers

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
# Each result depends on every frame of its source so far, and on their order.
WITH_STATE = clflow.Pipeline.load(
    {
        "inputs": {"x": {"dtype": "int32"}, "before": {"dtype": "int32", "initial": 0}},
        "stages": [{"op": "map", "expression": "(before * 3 + x % 1000) % 65521", "name": "after"}],
        "state": {"before": "after"},
        "outputs": ["after"],
    }
)
STATE_SHAPES = (12, 20), (33, 17)
SAMPLES, WARM_UP_FRAMES = 20, 10_000
# How far each figure may rise from just after the warm-up to the end: a share of itself, and an amount.
# A worker that waits is replaced for a while, and a pool's 512 idle items vary with the recent sizes.
ALLOWED = {
    "rss_kb": (0.02, 2048),
    "threads": (0, 2),
    "objects": (0.02, 0),
    "device_kb": (0.25, 1024),
    "host_kb": (0.25, 1024),
    "in_use": (0, 0),
    "plans": (0, 0),
    "builds": (0, 0),
}


async def _awaited(frames):
    for frame in frames:
        yield frame


class Soak:
    """The first engine decodes JPEGs on its device, and takes all the arrays. The second decodes on the host."""

    def __init__(self, engines, pictures, seed):
        self.engines, self.engine, self.pictures, self.rng = engines, engines[0], pictures, random.Random(seed)
        self.noise = np.random.default_rng(seed).integers(-(2**31), 2**31, 1 << 20, np.int32)
        self.checked = self.cancelled = self.wrong = 0
        self.usual = [self.any_shape() for _ in range(40)]

    def any_shape(self):
        """One of 3,600, far more than the plan cache holds."""
        return self.rng.randrange(4, 64), self.rng.randrange(4, 64)

    def shape(self):
        """Mostly a usual one, so that shapes keep being specialised. The usual ones slowly change."""
        if self.rng.random() < 0.03:
            self.usual = [*self.usual[1:], self.any_shape()]
        return self.rng.choice(self.usual)

    def frame(self, shape):
        """Each is its own stretch of noise."""
        start = self.rng.randrange(self.noise.size - 4096)
        return self.noise[start : start + shape[0] * shape[1]].reshape(shape)

    def frames(self, count, first=None):
        """The size changes about every 25 frames."""
        frames, shape = [], first or self.shape()
        for _ in range(count):
            shape = self.shape() if self.rng.random() < 0.04 else shape
            frames.append(self.frame(shape))
        return frames

    def count(self, is_right):
        self.checked += 1
        self.wrong += not is_right

    def check(self, frame, result):
        self.count(np.array_equal(result["turned"], frame.T) and np.array_equal(result["flipped"], frame[::-1]))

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

    def check_rows(self, frames, result):
        for at, frame in enumerate(frames):
            self.check(frame, {name: items[at] for name, items in result.items()})

    @contextlib.asynccontextmanager
    async def maybe_cancelled(self, longest):
        try:
            async with asyncio.timeout(self.rng.random() * longest if self.rng.random() < 0.3 else None):
                yield
        except TimeoutError:
            self.cancelled += 1

    async def run(self, frame):
        async with self.maybe_cancelled(0.003):
            self.check(frame, await self.engine.run(PIPELINE, frame))

    async def run_list(self):
        """Of any length, and now and then of sizes that have no plan of their own."""
        count, rng = self.rng.randrange(1, 12), self.rng
        frames = [self.frames(1, self.any_shape() if rng.random() < 0.5 else None)[0] for _ in range(count)]
        async with self.maybe_cancelled(0.003):
            self.check_rows(frames, await self.engine.run(PIPELINE, frames, join=False))

    def camera(self):
        """Plain or async. One in five ends in a frame that does not fit."""
        frames = self.frames(self.rng.randrange(60), self.any_shape())
        frames += [np.zeros((4, 4), np.float32)] * (self.rng.random() < 0.2)
        return _awaited(frames) if self.rng.random() < 0.5 else frames

    async def multiplex(self):
        """Sources are added and removed on the way, and each must keep its order."""
        rng, names, last = self.rng, [], {}
        options = {"batch": rng.randrange(1, 17), "max_wait": rng.random() * 0.002, "join": rng.random() < 0.5}
        block = self.engine.multiplex(PIPELINE, {"steady": self.frames(60)}, keep_source=True, **options)
        async with self.maybe_cancelled(0.05), block as results:
            async for result in results:
                self.check_rows([member.source for member in result.members], result)
                for member in result.members:
                    self.wrong += member.index <= last.get(member.name, -1)
                    last[member.name] = member.index
                if len(names) < 4:
                    names.append(str(len(names)))
                    results.add(names[-1], self.camera(), overflow=rng.choice(["wait", "drop_oldest"]))
                elif rng.random() < 0.1 and (name := names[at := rng.randrange(4)]):
                    names[at] = None
                    results.remove(name)

    def check_state(self, states, name, frame, actual):
        states[name] = (states.get(name, 0) * 3 + frame % 1000) % 65521
        self.count(np.array_equal(actual, states[name]))

    async def with_state(self):
        """A stream, or a multiplex of three sources. A frame that is dropped leaves its source's state as it was."""
        rng, states, shape = self.rng, {}, self.rng.choice(STATE_SHAPES)
        sources = {name: [self.frame(shape) for _ in range(rng.randrange(1, 20))] for name in "abc"}
        options = {"overflow": rng.choice(["wait", "wait", "drop_oldest"])}
        async with self.maybe_cancelled(0.05):
            if rng.random() < 0.5:
                async with self.engine.stream(WITH_STATE, sources["a"], **options) as results:
                    async for result in results:
                        self.check_state(states, "a", sources["a"][result.index], result["after"])
                return
            async with self.engine.multiplex(WITH_STATE, sources, batch=3, **options) as results:
                async for result in results:
                    for member, row in zip(result.members, result["after"], strict=True):
                        self.check_state(states, member.name, sources[member.name][member.index], row)

    def some_pictures(self, most):
        return self.rng.choices(range(len(self.pictures.files)), k=self.rng.randrange(2, most))

    async def run_pictures(self, engine, numbers):
        """A list, as bytes or as paths."""
        pictures = self.pictures
        given = self.rng.choice([pictures.files, pictures.paths])
        async with self.maybe_cancelled(0.02):
            result = await engine.run(SHRINK, [given[number] for number in numbers], errors="skip")
            kept = [member.index for member in result.members]
            self.wrong += not pictures.are_skipped_rightly(dict(enumerate(numbers)), kept, result.errors)
            for place, row in zip(kept, result["output"], strict=True):
                self.count(np.array_equal(row, pictures.shrunk[numbers[place]]))

    async def run_picture(self, number):
        expected = self.pictures.shrunk[number]
        async with self.maybe_cancelled(0.02):
            try:
                result = await self.engine.run(SHRINK, self.pictures.files[number])
                self.count(np.array_equal(result["output"], expected))
            except clflow.InputError:
                self.count(expected is None)

    async def load(self, engine, numbers):
        """An epoch from files, with each one's number as its label. Some are left early."""
        pictures, rng = self.pictures, self.rng
        dataset, size = [(pictures.paths[number], number) for number in numbers], rng.choice([4, 16, 24])
        order, stop = rng.sample(range(len(numbers)), len(numbers)), rng.randrange(8)
        options = {"sampler": order, "seed": rng.randrange(1 << 30), "errors": "skip", "engine": engine}
        async for batch in clflow.Loader(dataset, CROP_AND_FLIP, size, **options):
            kept, places = [member.index for member in batch.members], order[batch.index * size :][:size]
            self.wrong += not pictures.are_skipped_rightly({at: numbers[at] for at in places}, kept, batch.errors)
            draws = batch.draws
            for row, (place, label, pixels) in enumerate(zip(kept, batch.extra[0], batch["output"], strict=True)):
                expected = pictures.cropped_and_flipped(numbers[place], draws, row)
                self.count(label == numbers[place] and np.array_equal(pixels, expected))
            if batch.index == stop:
                self.cancelled += 1
                return
        self.wrong += batch.index != (len(numbers) - 1) // size

    async def round(self):
        one, other = self.rng.sample(self.engines, 2)
        others = [self.stream(), self.stream(), self.multiplex(), self.run_list(), self.run_list(), self.with_state()]
        others += self.run_pictures(one, self.some_pictures(24)), self.load(other, self.some_pictures(48))
        others += map(self.run_picture, self.some_pictures(4))
        await asyncio.gather(*others, *map(self.run, self.frames(40)))

    async def warm_up(self):
        """Fill the plan cache and the pools, so that even the first samples are of an engine that evicts."""
        for _ in range(300):
            await self.engine.prepare(PIPELINE, self.any_shape())
        # Short axes have kernels of their own, and chance may take long to bring both at once.
        await self.engine.run(PIPELINE, self.frames(1, (4, 4)) * 2)
        # So it is with the plans of rare kinds of picture.
        for engine in self.engines:
            await engine.run(SHRINK, self.pictures.files, errors="skip")
            await engine.run(CROP_AND_FLIP, self.pictures.files * 4, errors="skip", seed=0)
        # Each thread's heap also takes a while to settle.
        while self.checked < WARM_UP_FRAMES:
            await self.round()
        self.checked = self.cancelled = 0

    async def same_again(self):
        """The pools hold what was used last. The same work before each sample leaves them in like states."""
        fixed = Soak(self.engines, self.pictures, 0)
        for _ in range(2):
            await fixed.round()
        self.wrong += fixed.wrong

    def sample(self):
        gc.collect()
        process, stats, objects = psutil.Process(), [each.stats() for each in self.engines], gc.get_objects()
        return {
            "rss_kb": process.memory_info().rss >> 10,
            "threads": process.num_threads(),
            "objects": len(objects),
            "device_kb": sum(each.device_bytes for each in stats) >> 10,
            "host_kb": sum(each.pinned_bytes for each in stats) >> 10,
            # Between rounds, any run or byte that is not idle would be a leak.
            "in_use": sum(sum(each.in_use().values()) for engine in self.engines for each in executors_of(engine)),
            "plans": sum(type(each) is clflow.Plan for each in objects),
            "builds": sum(each.builds for each in stats),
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


def _start_every_thread():
    """Pools start their threads on demand, which on a host with many cores could go on long past the warm-up."""
    for pool in workers.POOLS:
        meeting = threading.Barrier(pool.count + 1)
        for _ in range(pool.count):
            pool.submit(meeting.wait)
        meeting.wait()


async def soak(engines, pictures, frames=None, seconds=None, seed=0):
    """Prints a row per sample, and returns what went wrong."""
    state, samples = Soak(engines, pictures, seed), []
    _start_every_thread()
    await state.warm_up()
    start = time.monotonic()
    print("".join(f"{name:>11}" for name in ("seconds", "checked", "cancelled", "wrong", *ALLOWED)))
    for step in range(1, SAMPLES + 1):
        await state.round()
        while (state.checked / frames if frames else (time.monotonic() - start) / seconds) < step / SAMPLES:
            await state.round()
        await state.same_again()
        # Cancelled runs end by themselves.
        await asyncio.sleep(0.02)
        samples.append(state.sample())
        row = (round(time.monotonic() - start), state.checked, state.cancelled, state.wrong, *samples[-1].values())
        print("".join(f"{value:>11,}" for value in row), flush=True)
    for engine, name in zip(engines, ("device", "host")):
        stats = engine.stats()
        print(
            f"decode={name}: {stats.decoded_on_device:,} pictures on the device, {stats.decoded_on_host:,} on the host"
        )
    return [f"{state.wrong} frames were wrong"] * bool(state.wrong) + growth(samples)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    length = parser.add_mutually_exclusive_group(required=True)
    length.add_argument("--frames", type=int, help="stop once this many results have been checked")
    length.add_argument("--seconds", type=float)
    parser.add_argument("--device")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    # The sources and pictures that fail are meant to.
    logging.getLogger("clflow").setLevel(logging.ERROR)
    with (
        clflow.Engine(options.device, decode="device") as engine,
        clflow.Engine(options.device, decode="host") as other,
        tempfile.TemporaryDirectory() as folder,
    ):
        print(f"{engine.device.name} ({engine.device.platform})")
        problems = asyncio.run(
            soak([engine, other], Pictures(Path(folder)), options.frames, options.seconds, options.seed)
        )
    print("\n".join(problems) or "No wrong frame, and nothing grew after the warm-up.")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
