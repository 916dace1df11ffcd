"""Streams under a plain `with` and `for`, and results that keep their source."""

import asyncio
import gc
import itertools
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pyopencl.array as cla
import pytest

import clflow
from tests.support import clips
from tests.support.engines import (
    TRANSPOSE,
    as_async,
    assert_balanced,
    check,
    finish_script,
    numbered,
    start_script,
)
from tests.support.waiting import soon, stream_threads

LARGE = (150, 256)


@pytest.mark.parametrize("copy", [True, False])
def test_every_frame_arrives_in_order(discrete, kind, copy):
    def camera():
        frame = numbered(0, LARGE)
        for number in range(40):
            frame[...] = numbered(number, LARGE)
            yield frame if copy else frame.copy()

    with discrete.stream(TRANSPOSE, kind(camera()), copy=copy) as results:
        assert [check(result, LARGE) for result in results] == list(range(40))
        assert list(results) == []


def test_a_source_may_reuse_its_device_array(engine, kind):
    def camera():
        frame = cla.empty(engine.queue, (6, 10), "int32")
        for number in range(10):
            frame.set(numbered(number))
            yield frame

    with engine.stream(TRANSPOSE, kind(camera())) as results:
        assert list(map(check, results)) == list(range(10))


def test_errors_come_in_their_place(engine, kind):
    def camera():
        yield from (numbered(0), {"y": 1}, numbered(2))
        raise OSError("unplugged")

    with engine.stream(TRANSPOSE, kind(camera())) as results:
        assert check(next(results)) == 0
        with pytest.raises(clflow.InputError, match="no input 'y'"):
            next(results)
        assert check(next(results)) == 2
        with pytest.raises(OSError, match="unplugged"):
            next(results)
        assert list(results) == []


def test_a_slow_consumer_loses_the_oldest_frames(engine, kind):
    read, seen = [], []
    source = kind(read.append(k) or numbered(k) for k in range(100))
    with engine.stream(TRANSPOSE, source, overflow="drop_oldest") as results:
        for result in results:
            seen.append(check(result))
            soon(lambda: len(read) == 100)
    assert seen == sorted(set(seen)) and seen[-1] == 99
    assert len(seen) + results.dropped == 100 and len(seen) <= 12


@pytest.mark.parametrize("stalls", [False, True])
def test_leaving_early_closes_an_async_source_in_full(discrete, stalls):
    before, closed = stream_threads(), threading.Event()

    async def camera():
        try:
            for number in itertools.count():
                await asyncio.sleep(1000 if stalls and number > 3 else 0)
                yield numbered(number)
        finally:
            await asyncio.sleep(0.01)
            closed.set()

    with discrete.stream(TRANSPOSE, camera()) as results:
        assert list(map(check, itertools.islice(results, 3))) == [0, 1, 2]
    soon(lambda: closed.is_set() and stream_threads() <= before)
    assert_balanced(discrete)


def test_leaving_early_closes_a_generator_and_does_not_wait_for_one_that_is_blocked(discrete):
    blocked, go, closed = threading.Event(), threading.Event(), threading.Event()

    def camera():
        try:
            yield numbered(0)
            blocked.set()
            go.wait()
            yield from map(numbered, itertools.count(1))
        finally:
            closed.set()

    with pytest.raises(KeyError), discrete.stream(TRANSPOSE, camera()) as results:
        check(next(results))
        blocked.wait()
        raise KeyError
    assert not closed.is_set()
    go.set()
    assert closed.wait(60)
    assert_balanced(discrete)


def test_threads_may_share_one_stream(engine):
    with engine.stream(TRANSPOSE, map(numbered, range(300))) as results, ThreadPoolExecutor(3) as threads:
        shares = list(threads.map(lambda _: list(map(check, results)), range(3)))
    assert sorted(itertools.chain(*shares)) == list(range(300))


async def test_inside_a_loop_and_mixed_with_async(engine):
    with clflow.stream(TRANSPOSE, as_async(map(numbered, range(20)))) as results:
        assert check(next(results)) == 0
        assert [check(result) async for result in results] == list(range(1, 20))
    async with engine.stream(TRANSPOSE, [numbered(0)]) as results:
        with pytest.raises(clflow.InputError, match="async for"):
            list(results)
    with pytest.raises(clflow.InputError, match="enter the stream first"):
        list(engine.stream(TRANSPOSE, []))


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_ctrl_c_leaves_the_block_and_the_engine_in_order():
    child = start_script(
        """
        import itertools, random, threading
        from tests.support.engines import assert_balanced
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        rng = random.Random(0)
        with clflow.Engine() as engine:
            for turn in range(200):
                frames = itertools.repeat(x)
                block = engine.multiplex(T, {"a": frames}, batch=2) if turn % 2 else engine.stream(T, frames)
                try:
                    with block as results:
                        next(results)
                        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 3e-3))
                        for _ in results:
                            pass
                except KeyboardInterrupt:
                    pass
            block = results = _ = None
            import gc; gc.collect()
            assert_balanced(engine)
            with engine.stream(T, iter(threading.Event().wait, None)) as results:
                print("waiting", flush=True)
                next(results)
        """
    )
    assert child.stdout.readline() == "waiting\n", child.stderr.read()
    time.sleep(0.05)
    child.send_signal(signal.SIGINT)
    assert finish_script(child, -signal.SIGINT)[1].rstrip().endswith("KeyboardInterrupt")


@pytest.mark.parametrize("shape", [(6, 10), LARGE])
async def test_a_result_keeps_its_source_only_if_asked(discrete, kind, shape):
    frames = [numbered(k, shape) for k in range(12)]
    async with discrete.stream(TRANSPOSE, kind(iter(frames)), keep_source=True) as results:
        assert [result.source is frames[result.index] async for result in results] == [True] * 12
    with discrete.stream(TRANSPOSE, kind(iter(frames)), keep_source=True, overflow="drop_oldest") as results:
        assert {result.source is frames[result.index] for result in results} == {True}
    async with discrete.stream(TRANSPOSE, kind(iter(frames))) as results:
        kept = [result async for result in results]
    alive = [weakref.ref(frame) for frame in frames]
    frames.clear()
    gc.collect(1)
    assert [result.source for result in kept] == [ref() for ref in alive] == [None] * 12


def test_a_video_frame_has_its_time(engine, tmp_path):
    pytest.importorskip("av")
    video = clflow.sources.video(clips.encode(tmp_path / "a.mp4", [(48, 64)] * 6))
    with engine.stream("camera_nv12", video, keep_source=True) as results:
        assert [result.source.time for result in results] == pytest.approx([k / 25 for k in range(6)])
