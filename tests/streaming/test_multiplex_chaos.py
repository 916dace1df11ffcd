"""Sources that stall, raise, change size, send a wrong frame, come and go; and a device that fails at each call."""

import asyncio
import collections
import functools
import gc
import itertools
import random
import sys
import threading
import time

import numpy as np
import pyopencl as cl
import pytest

import clflow
from clflow.engine import executors_of
from tests.runtime.test_faults import Faults, each_call_in_turn
from tests.support.common import assert_same, noise, pipeline
from tests.support.engines import TRANSPOSE, assert_balanced, engine_in, numbered
from tests.support.waiting import soon, stream_threads

CORNER = pipeline([{"op": "transpose"}, {"op": "slice", "axes": {"0": [0, 5], "1": [0, 6]}}], x={"dtype": "int32"})
NOISE = noise(1 << 17, "int32")
FATES = ["ends", "ends", "raises", "wrong frame", "stalls"]


class Camera:
    """Everything that it does follows from its seed. It reuses one buffer."""

    def __init__(self, seed, release):
        rng, self.release = random.Random(seed), release
        self.fate, self.is_async = rng.choice(FATES), rng.random() < 0.5
        self.overflow, slow = rng.choice(["wait", "wait", "drop_oldest"]), rng.random() < 0.5
        self.frames, self.pauses, shape = [], [], (8, 9)
        for _ in range(rng.randrange(40)):
            shape = (rng.randrange(6, 250), rng.randrange(6, 250)) if rng.random() < 0.2 else shape
            self.frames.append(NOISE[rng.randrange(1 << 16) :][: shape[0] * shape[1]].reshape(shape))
            self.pauses.append(rng.random() * 0.003 * slow)
        self.read, self.seen, self.removed, self._buffer = 0, [], False, np.empty(1 << 16, np.int32)

    def _give(self, frame):
        self.read += 1
        (own := self._buffer[: frame.size].reshape(frame.shape))[...] = frame
        return own

    def _last(self):
        if self.fate == "raises":
            raise OSError("unplugged")
        if self.fate == "wrong frame":
            self.read += 1
            yield np.zeros((8, 9), np.float32)

    def _plain(self):
        for frame, pause in zip(self.frames, self.pauses):
            time.sleep(pause)
            yield self._give(frame)
        yield from self._last()
        if self.fate == "stalls":
            self.release.wait()

    async def _async(self):
        for frame, pause in zip(self.frames, self.pauses):
            await asyncio.sleep(pause)
            yield self._give(frame)
        for frame in self._last():
            yield frame
        await asyncio.sleep(1000 * (self.fate == "stalls"))

    def source(self):
        return self._async() if self.is_async else self._plain()

    @property
    def is_over(self):
        return self.removed or not self.frames or self.seen[-1:] == [len(self.frames) - 1]


class Chaos:
    def __init__(self, engine, seed):
        self.rng, self.seed, self.release, self.cameras = random.Random(seed), seed, threading.Event(), {}
        options = {"batch": self.rng.choice([1, 3, 16]), "max_wait": self.rng.choice([0, 0.001, 0.005])}
        self.block = engine.multiplex(CORNER, {}, **options)
        # This one keeps the loop going, as it has not ended until all the others have.
        self.block.add("idle", iter(self.release.wait, True))
        self.meddler = threading.Thread(target=self.meddle)

    def meddle(self):
        try:
            for number in range(20):
                name, camera = f"camera {number}", Camera(self.seed * 100 + number, self.release)
                self.cameras[name] = camera
                self.block.add(name, camera.source(), overflow=camera.overflow)
                time.sleep(self.rng.random() * 0.005)
                if self.rng.random() < 0.3 and not self.cameras[name := self.rng.choice([*self.cameras])].removed:
                    self.cameras[name].removed = True
                    self.block.remove(name)
            # No frame is held up by the sources that stall, which are let go only after this.
            soon(lambda: all(camera.is_over for camera in self.cameras.values()))
            self.finished = True
        finally:
            self.release.set()
            for name, camera in self.cameras.items():
                if camera.fate == "stalls" and not camera.removed:
                    self.block.remove(name)

    def take(self, result):
        """Gives how long the consumer is away."""
        for row, member in zip(result["output"], result.members, strict=True):
            camera = self.cameras[member.name]
            assert_same(row, camera.frames[member.index].T[:5, :6])
            camera.seen.append(member.index)
        return 0.01 * (sum(member.index for member in result.members) % 17 == 0)

    def run_plainly(self):
        with self.block as results:
            self.meddler.start()
            for result in results:
                time.sleep(self.take(result))

    async def run(self):
        async with self.block as results:
            self.meddler.start()
            async for result in results:
                await asyncio.sleep(self.take(result))

    def check(self):
        errors = self.block.errors
        for name, camera in self.cameras.items():
            soon(lambda name=name, camera=camera: len(camera.seen) + self.block.dropped[name] == camera.read)
            assert camera.seen == sorted(set(camera.seen)), name
            if camera.overflow == "wait":
                assert camera.seen == list(range(len(camera.seen if camera.removed else camera.frames))), name
            if not camera.removed:
                expected = {"raises": OSError, "wrong frame": clflow.InputError}.get(camera.fate, type(None))
                assert isinstance(errors.get(name), expected), name
        assert self.finished


def run_chaos(engine, seed):
    before, chaos = stream_threads(), Chaos(engine, seed)
    try:
        chaos.run_plainly() if seed % 2 else asyncio.run(chaos.run())
    finally:
        chaos.meddler.join()
    chaos.check()
    soon(lambda: stream_threads() <= before)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.heavy) for seed in (2, 3))])
def test_no_source_disturbs_another(engine, discrete, seed):
    run_chaos(discrete if seed < 2 else engine, seed)


@pytest.mark.heavy
@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", ["native", "device", "shared"])
@pytest.mark.parametrize("depth", [1, 4])
def test_many_seeds_with_threads_that_change_hands_all_the_time(mode, depth):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with engine_in(mode, depth=depth) as engine:
            for seed in range(100 * depth, 100 * depth + 30):
                run_chaos(engine, seed)
            gc.collect()
            assert_balanced(engine)
    finally:
        sys.setswitchinterval(interval)


def outcomes(engine, seed, shape):
    """The errors of two sources of two frames each. Whatever is delivered is right, and the rest is accounted for."""
    read, delivered, errors = collections.Counter(), collections.Counter(), []

    def camera(name):
        for index in range(2):
            read[name] += 1
            yield numbered(seed + int(name) + index, shape)

    with engine.multiplex(TRANSPOSE, {name: camera(name) for name in ("10", "20")}, batch=2, max_wait=1) as results:
        while True:
            try:
                for result in results:
                    for row, member in zip(result["output"], result.members, strict=True):
                        assert_same(row, numbered(seed + int(member.name) + member.index, shape).T)
                        delivered[member.name] += 1
                break
            except clflow.DeviceError as error:
                errors.append(error)
    assert delivered + collections.Counter(results.dropped) == read
    errors += results.errors.values()
    assert len(errors) == (delivered.total() < 4)
    # An error's traceback holds this frame, so none may stay in its list.
    errors[:] = [f"{type(error).__name__}: {error}" for error in errors]
    return errors


@pytest.mark.parametrize("mode", [pytest.param("native", marks=pytest.mark.heavy), "device"])
def test_a_fault_at_each_call_in_turn_costs_one_batch_or_one_source_and_leaks_nothing(mode, monkeypatch):
    faults, hit, errors = Faults(monkeypatch), set(), []
    with engine_in(mode, depth=2) as engine:
        # These are large enough to be uploaded one by one.
        work, resources = functools.partial(outcomes, engine, shape=(150, 256)), executors_of(engine)[0].resources
        assert work(0) == []
        for position, rule in enumerate(each_call_in_turn(faults)):
            resources.trim()
            faults.arm(rule)
            errors += work(position)
            faults.rule = None
            hit.update(faults.failed)
            gc.collect(1)
            assert_balanced(engine, faults.failed)
        assert work(0) == []
        assert_balanced(engine)
    assert hit >= {"Buffer", "enqueue_nd_range_kernel", "flush", "wait"}
    assert mode == "native" or hit >= {"write_buffer", "read_buffer"}
    assert len(errors) >= 6 and all(error.startswith("DeviceError") and "injected" in error for error in errors)


def test_a_lost_device_ends_the_loop_with_its_error(monkeypatch):
    faults = Faults(monkeypatch)
    sources = {name: map(numbered, itertools.count()) for name in "ab"}
    with engine_in("device") as engine:
        with pytest.raises(clflow.DeviceError, match=r"injected|lost"), engine.multiplex(TRANSPOSE, sources) as results:
            for _ in results:
                faults.arm(lambda *_: cl.status_code.OUT_OF_RESOURCES)
        faults.rule = None
