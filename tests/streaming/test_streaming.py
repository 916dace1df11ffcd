"""Streams: order, backpressure, dropping, errors, leaving early, and sharing an engine."""

import asyncio
import gc
import itertools
import threading

import cv2
import numpy as np
import pyopencl.array as cla
import pytest

import clflow
from tests.support.common import assert_same, noise, pipeline
from tests.support.engines import (
    MODES,
    SLOW_COPY,
    TRANSPOSE,
    as_async,
    assert_balanced,
    check,
    engine_in,
    gate,
    load,
    numbered,
    until,
)


@pytest.fixture(scope="module", params=MODES)
def each_engine(request):
    with engine_in(request.param, depth=2) as engine:
        yield engine
        gc.collect()
        assert_balanced(engine)


@pytest.fixture(scope="module")
def shallow():
    with clflow.Engine(depth=2) as engine:
        yield engine
        gc.collect()
        assert_balanced(engine)


@pytest.mark.parametrize("shape", [(6, 10), (150, 256)])
async def test_a_camera_may_reuse_its_buffer(each_engine, kind, shape):
    def camera():
        frame = np.empty(shape, np.int32)
        for number in range(50):
            frame[...] = numbered(number, shape)
            yield frame
        frame[...] = -1

    async with each_engine.stream(TRANSPOSE, kind(camera())) as results:
        kept = [result async for result in results]
    assert [check(result, shape) for result in kept] == list(range(50))


async def test_a_source_may_reuse_its_device_array(shallow, kind):
    def camera():
        frame = cla.empty(shallow.queue, (8,), np.int32)
        for number in range(12):
            frame.set(numbered(number, (8,)))
            yield frame

    async with shallow.stream(SLOW_COPY, kind(camera())) as results:
        assert [check(result, (8,)) async for result in results] == list(range(12))


async def test_frames_from_empty_and_without_copies(each_engine, kind):
    def pinned():
        for number in range(20):
            frame = each_engine.empty((150, 256), "int32")
            frame[...] = numbered(number, (150, 256))
            yield frame

    for source, copy in ((pinned(), True), ((numbered(k, (150, 256)) for k in range(20)), False)):
        async with each_engine.stream(TRANSPOSE, kind(source), copy=copy) as results:
            assert [check(result, (150, 256)) async for result in results] == list(range(20))


async def test_sizes_may_change_and_results_may_stay_on_the_device(each_engine):
    frames = [numbered(k, (3 + k % 5, 4 + k % 3)) for k in range(20)]
    async with each_engine.stream(TRANSPOSE, frames, on_device=True) as results:
        kept = [result["output"] async for result in results]
    for array, frame in zip(kept, frames, strict=True):
        assert_same(array.get(), frame.T)


async def test_a_slow_consumer_gets_every_frame_and_holds_the_source_back(shallow, kind):
    read, seen = [], []
    async with shallow.stream(TRANSPOSE, kind(read.append(k) or numbered(k) for k in range(100))) as results:
        async for result in results:
            seen.append(check(result))
            await asyncio.sleep(0.001)
            assert len(read) <= len(seen) + 2
    assert (seen, results.dropped) == (list(range(100)), 0)


@pytest.mark.parametrize("copy", [True, False])
async def test_drop_oldest_with_a_slow_consumer(each_engine, kind, copy):
    read, seen = [], []
    source = kind(read.append(k) or numbered(k) for k in range(100))
    async with each_engine.stream(TRANSPOSE, source, overflow="drop_oldest", copy=copy) as results:
        async for result in results:
            seen.append(check(result))
            await until(lambda: len(read) == 100)
    assert seen == sorted(set(seen)) and seen[-1] == 99
    assert len(seen) + results.dropped == 100 and len(seen) <= 6


async def test_drop_oldest_keeps_reading_while_the_device_is_stuck(shallow, kind):
    await shallow.run(TRANSPOSE, numbered(0))
    with gate(shallow) as event:
        blockers = [asyncio.create_task(shallow.run(TRANSPOSE, numbered(0), wait_for=[event])) for _ in range(2)]
        await until(lambda: load(shallow) == 2)
        results = shallow.stream(TRANSPOSE, kind(map(numbered, range(100))), overflow="drop_oldest")
        await results.__aenter__()
        await until(lambda: results.dropped == 98)
    assert [check(result) async for result in results] == [98, 99]
    await results.__aexit__(None, None, None)
    await asyncio.gather(*blockers)


async def test_a_fast_source_never_starves_the_consumer_of_a_slow_device(shallow, kind):
    await shallow.prepare(SLOW_COPY, (8,))
    source, seen = kind(numbered(k, (8,)) for k in itertools.count()), []
    async with shallow.stream(SLOW_COPY, source, overflow="drop_oldest") as results:
        async for result in results:
            seen.append(check(result, (8,)))
            if len(seen) == 20:
                break
    assert seen == sorted(set(seen)) and results.dropped >= seen[-1] - 19 > 0


async def test_a_frame_is_delivered_without_waiting_for_the_next(shallow):
    delivered = threading.Semaphore(0)

    def lockstep():
        for number in range(5):
            yield numbered(number)
            assert delivered.acquire(timeout=30)

    async with shallow.stream(TRANSPOSE, lockstep()) as results:
        async for result in results:
            delivered.release()
            last = check(result)
    assert last == 4


async def test_the_sources_error_arrives_after_its_frames_and_unwrapped(shallow, kind):
    failure, seen = OSError("the camera was unplugged"), []

    def camera():
        yield from map(numbered, range(5))
        raise failure

    with pytest.raises(OSError, match="unplugged") as caught:
        async with shallow.stream(TRANSPOSE, kind(camera())) as results:
            async for result in results:
                seen.append(check(result))
    assert caught.value is failure and seen == list(range(5))


@pytest.mark.parametrize("copy", [True, False])
async def test_a_bad_frame_fails_in_its_place_and_the_stream_goes_on(shallow, kind, copy):
    frames = [numbered(0), numbered(1), np.zeros(3), "text", numbered(4)]
    async with shallow.stream(TRANSPOSE, kind(iter(frames)), copy=copy) as results:
        assert [check(await anext(results)) for _ in range(2)] == [0, 1]
        for _ in range(2):
            with pytest.raises(clflow.InputError):
                await anext(results)
        assert [check(result) async for result in results] == [4]


async def test_errors_are_never_dropped_and_never_pile_up(shallow, kind):
    read = []
    async with shallow.stream(
        TRANSPOSE, kind(read.append(k) or {} for k in range(30)), overflow="drop_oldest"
    ) as results:
        await asyncio.sleep(0.05)
        assert len(read) <= 6
        for _ in range(30):
            with pytest.raises(clflow.InputError, match="missing"):
                await anext(results)


@pytest.mark.parametrize("how", ["break", "raise", "cancel"])
@pytest.mark.parametrize("asynchronous", [False, True])
async def test_leaving_early_closes_the_source_and_frees_everything(shallow, how, asynchronous):
    closed = []

    def camera():
        try:
            yield from map(numbered, itertools.count())
        finally:
            closed.append(True)

    async def async_camera():
        try:
            for number in itertools.count():
                yield numbered(number)
        finally:
            await asyncio.sleep(0)
            closed.append(True)

    async def consume():
        async with shallow.stream(TRANSPOSE, async_camera() if asynchronous else camera()) as results:
            async for result in results:
                if check(result) == 5 and how == "break":
                    break
                if result.index == 5 and how == "raise":
                    raise KeyError("mine")
                if result.index == 5:
                    asyncio.current_task().cancel()
                    await asyncio.sleep(10)
        await asyncio.sleep(0)
        return "went on"

    tasks = len(asyncio.all_tasks())
    (outcome,) = await asyncio.gather(consume(), return_exceptions=True)
    assert type(outcome) is {"break": str, "raise": KeyError, "cancel": asyncio.CancelledError}[how]
    await until(lambda: closed)
    assert len(asyncio.all_tasks()) == tasks
    del outcome
    await asyncio.sleep(0)
    gc.collect()
    assert_balanced(shallow)


async def test_a_source_that_is_cancelled_midway_may_await_its_clean_up(shallow):
    steps = []

    async def camera():
        try:
            yield numbered(0)
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(0.001)
            steps.append("disconnected")

    async with shallow.stream(TRANSPOSE, camera()) as results:
        await anext(results)
    assert steps == ["disconnected"]


async def test_a_source_that_blocks_holds_up_neither_the_loop_nor_the_exit(shallow):
    release, ended = threading.Event(), threading.Event()

    def camera():
        try:
            yield numbered(0)
            release.wait(60)
            yield numbered(1)
        finally:
            ended.set()

    async with shallow.stream(TRANSPOSE, camera()) as results:
        assert check(await anext(results)) == 0
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(results), 0.01)
    assert not ended.is_set()
    release.set()
    await until(ended.is_set)


async def test_timing_out_on_a_frame_loses_none(shallow, kind):
    seen, timeouts = [], 0
    async with shallow.stream(SLOW_COPY, kind(numbered(k, (8,)) for k in range(10))) as results:
        while len(seen) < 10:
            try:
                async with asyncio.timeout(0.0002):
                    seen.append(check(await anext(results), (8,)))
            except TimeoutError:
                timeouts += 1
    assert seen == list(range(10)) and timeouts


async def test_several_tasks_may_share_one_stream(shallow):
    async def worker():
        return [check(result) async for result in results]

    async with shallow.stream(TRANSPOSE, map(numbered, range(60))) as results:
        shares = await asyncio.gather(worker(), worker(), worker())
    assert sorted(itertools.chain(*shares)) == list(range(60))


async def test_streams_share_an_engine_fairly(shallow):
    await shallow.prepare(SLOW_COPY, (8,))
    order, start = [], asyncio.Barrier(3)

    async def consume(name, source):
        async with shallow.stream(SLOW_COPY, source) as results:
            await anext(results)
            await start.wait()
            async for _ in results:
                order.append(name)
                if len(order) >= 90:
                    break

    frames = itertools.repeat(numbered(0, (8,)))
    await asyncio.gather(consume("a", frames), consume("b", as_async(frames)), consume("c", [next(frames)] * 200))
    assert min(map(order.count, "abc")) >= 15


async def test_a_stalled_stream_does_not_hold_up_another(shallow):
    async with shallow.stream(TRANSPOSE, map(numbered, itertools.count())) as stalled:
        await anext(stalled)
        async with shallow.stream(TRANSPOSE, map(numbered, range(20))) as results:
            assert [check(result) async for result in results] == list(range(20))


async def test_a_source_may_be_empty_or_hold_batches(shallow):
    async with shallow.stream(TRANSPOSE, []) as results:
        assert [result async for result in results] == []
    async with shallow.stream(TRANSPOSE, [[numbered(k), numbered(k + 1)] for k in range(6)]) as results:
        async for result in results:
            assert_same(result["output"], np.stack([numbered(result.index).T, numbered(result.index + 1).T]))
    assert result.index == 5


async def test_misuse_is_refused_in_plain_words(shallow):
    with pytest.raises(clflow.InputError, match="overflow is"):
        shallow.stream(TRANSPOSE, [], overflow="drop")
    with pytest.raises(clflow.InputError, match="iterable"):
        shallow.stream(TRANSPOSE, "clip.mp4")
    with pytest.raises(clflow.InputError, match="async with"):
        aiter(shallow.stream(TRANSPOSE, []))
    with pytest.raises(clflow.PipelineError):
        await shallow.stream({"stages": [{"op": "nothing"}]}, []).__aenter__()


def test_of_the_frames_in_lists_only_the_rows_that_are_read_are_copied(discrete, copies):
    shrink = pipeline([{"op": "resize", "height": 40, "width": 50}], x={"layout": "HW"})
    lists = [list(noise((3, 400, 1000), "uint8", seed)) for seed in range(4)]
    discrete.prepare_sync(shrink, lists[0][0])
    copies.clear()
    with discrete.stream(shrink, lists) as results:
        for result, frames in zip(results, lists, strict=True):
            assert_same(result["output"], np.stack([cv2.resize(frame, (50, 40)) for frame in frames]))
    assert copies == [80 * 1000] * 12
