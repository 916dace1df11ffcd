"""Streams across a bus: deeper windows, consumers that launch, and staging on workers."""

import asyncio
import gc
import inspect
import itertools
import threading
import time
import weakref

import pyopencl as cl
import pytest

import clflow
from clflow.runtime.memory import copies
from tests.support.common import assert_same, pipeline
from tests.support.engines import TRANSPOSE, assert_balanced, check, engine_in, gate, load, numbered, until
from tests.support.waiting import soon

# Too large to be copied on the loop.
FRAME = (520, 512)


def exhausted(generator):
    return inspect.getgeneratorstate(generator) == inspect.GEN_CLOSED


@pytest.mark.parametrize(
    ("mode", "options", "shape", "ahead"),
    [
        ("device", {}, (150, 256), 32),
        ("device", {}, (900, 2048), 8),
        ("device", {"depth": 3}, FRAME, 3),
        ("shared", {}, FRAME, 4),
    ],
)
async def test_the_default_depth_follows_the_device_and_the_frames_size(mode, options, shape, ahead):
    read, frame = [], numbered(0, shape)
    async with engine_in(mode, **options) as engine:
        async with engine.stream(TRANSPOSE, (read.append(k) or frame for k in range(100))) as results:
            await until(lambda: len(read) >= ahead)
            await asyncio.sleep(0.05)
            assert len(read) == ahead
            assert check(await anext(results), shape) == 0
        assert_balanced(engine)


async def test_drop_oldest_keeps_its_short_queue(discrete):
    source = (numbered(k) for k in range(60))
    async with discrete.stream(TRANSPOSE, source, overflow="drop_oldest") as results:
        await until(lambda: exhausted(source))
        assert len([check(result) async for result in results]) <= 2 * 4 + 2


async def test_frames_are_staged_several_at_once_and_off_the_loop(discrete, kind, monkeypatch):
    await discrete.run(TRANSPOSE, numbered(0, FRAME))
    together, threads, copy = threading.Barrier(2, timeout=30), [], copies.copy

    def meeting(*given):
        threads.append(threading.get_ident())
        if len(threads) in (5, 6):
            together.wait()
        copy(*given)

    monkeypatch.setattr(copies, "copy", meeting)
    async with discrete.stream(TRANSPOSE, kind(numbered(k, FRAME) for k in range(80)), copy=False) as results:
        assert [check(result, FRAME) async for result in results] == list(range(80))
    assert len(threads) == 80 and threading.get_ident() not in threads


async def test_a_failed_copy_fails_its_own_frame(discrete, kind, monkeypatch):
    copy = copies.copy

    def failing(target, source, wanted):
        if source[:4].view("int32")[0] % 7000 == 6000:
            raise MemoryError
        copy(target, source)

    monkeypatch.setattr(copies, "copy", failing)
    async with discrete.stream(TRANSPOSE, kind(numbered(k, FRAME) for k in range(40)), copy=False) as results:
        for number in range(40):
            if number % 7 == 6:
                with pytest.raises(clflow.DeviceError, match="MemoryError"):
                    await anext(results)
            else:
                assert check(await anext(results), FRAME) == number


@pytest.mark.parametrize("delivered", [0, 1, 5, 30])
async def test_leaving_while_frames_are_being_staged_frees_everything(discrete, kind, delivered):
    async with discrete.stream(TRANSPOSE, kind(numbered(k, FRAME) for k in range(999)), copy=False) as results:
        assert [check(await anext(results), FRAME) for _ in range(delivered)] == list(range(delivered))
    gc.collect()
    assert_balanced(discrete)


async def test_a_quick_source_may_reuse_its_dict_and_its_ordinary_arrays(discrete):
    joined = pipeline([{"op": "concat", "inputs": ["a", "b"], "axis": 0}], a={}, b={})

    def lent(number):
        frame = discrete.empty((6, 10), "int32")
        frame[...] = numbered(number)
        return frame

    def camera():
        item, reused = {}, numbered(0)
        for number in range(200):
            reused[...] = numbered(-number)
            item.update(a=lent(number), b=lent(-number) if number % 3 else reused)
            yield item

    async with discrete.stream(joined, camera()) as results:
        async for result in results:
            assert_same(result["output"][:6], numbered(result.index))
            assert_same(result["output"][6:], numbered(-result.index))
    assert result.index == 199


@pytest.mark.parametrize("overflow", ["wait", "drop_oldest"])
async def test_cancelled_waits_and_failed_copies_lose_no_frame_of_a_busy_reader(discrete, overflow, monkeypatch):
    copy, seen, failed = copies.copy, [], 0

    def failing(target, source, wanted):
        time.sleep(0.001)
        if source[:4].view("int32")[0] % 9000 == 8000:
            raise MemoryError
        copy(target, source)

    monkeypatch.setattr(copies, "copy", failing)
    async with discrete.stream(TRANSPOSE, (numbered(k, FRAME) for k in range(90)), overflow=overflow) as results:
        for turn in itertools.count():
            try:
                async with asyncio.timeout(0.0005 if turn % 2 else 30):
                    seen.append(check(await anext(results), FRAME))
            except TimeoutError:
                assert turn % 2
            except clflow.DeviceError:
                failed += 1
            except StopAsyncIteration:
                break
    assert seen == sorted(set(seen)) and (len(seen) + results.dropped, failed) == (80, 10)


async def test_a_stream_of_pinned_frames_pins_no_staging_blocks():
    async with engine_in("device") as engine:
        frame = engine.empty((512, 512), "int32")
        async with engine.stream(pipeline([{"op": "slice", "axes": {"0": [0, None, 64]}}]), [frame]) as results:
            await anext(results)
        assert frame.nbytes < engine.stats().pinned_bytes <= 2 * frame.nbytes


async def test_a_consumer_that_never_waits_lets_other_tasks_run(discrete):
    turns = 0

    async def count():
        nonlocal turns
        while True:
            turns += 1
            await asyncio.sleep(0)

    source = (numbered(k) for k in range(15))
    async with discrete.stream(TRANSPOSE, source) as results:
        await until(lambda: exhausted(source))
        counter, seen = asyncio.create_task(count()), []
        async for _ in results:
            seen.append(turns)
            threading.Event().wait(0.002)
        counter.cancel()
    assert len(set(seen)) == 15


async def test_a_consumer_that_keeps_up_launches_and_ends_its_own_short_runs(discrete, kind, monkeypatch):
    threads, launch, wait = [], cl.enqueue_nd_range_kernel, cl.Event.wait
    monkeypatch.setattr("clflow.runtime.execution.dispatch._POLL_SECONDS", 60)
    async with discrete.stream(TRANSPOSE, kind(numbered(k) for k in range(300))) as results:
        assert [check(await anext(results)) for _ in range(100)] == list(range(100))
        monkeypatch.setattr(cl.Event, "wait", lambda event: threads.append(threading.get_ident()) or wait(event))
        monkeypatch.setattr(
            cl, "enqueue_nd_range_kernel", lambda *a: threads.append(threading.get_ident()) or launch(*a)
        )
        assert [check(result) async for result in results] == list(range(100, 300))
    # A reader that finds the window nearly empty launches a frame itself.
    assert threads.count(threading.get_ident()) > len(threads) // 2 > 150


async def test_a_reader_launches_a_lone_frame_for_a_consumer_that_sleeps_and_that_then_ends_it(monkeypatch):
    def source():
        for number in range(30):
            soon(lambda: results._window._consumers)
            yield numbered(number)

    launchers, waiters, launch, wait = [], [], cl.enqueue_nd_range_kernel, cl.Event.wait
    monkeypatch.setattr("clflow.runtime.execution.dispatch._POLL_SECONDS", 60)
    async with engine_in("device", depth=1) as engine:
        await engine.prepare(TRANSPOSE, numbered(0))
        monkeypatch.setattr(cl.Event, "wait", lambda event: waiters.append(threading.get_ident()) or wait(event))
        monkeypatch.setattr(
            cl, "enqueue_nd_range_kernel", lambda *a: launchers.append(threading.current_thread().name) or launch(*a)
        )
        async with (results := engine.stream(TRANSPOSE, source())):
            assert [check(result) async for result in results] == list(range(30))
    assert launchers == ["clflow-reader"] * 30 and waiters[-25:] == [threading.get_ident()] * 25


async def test_a_frame_that_was_to_be_polled_arrives_though_it_has_to_wait_in_a_lane():
    def source():
        yield numbered(0)
        soon(lambda: load(engine) and others and results._window._consumers)
        yield numbered(1)

    others = []
    async with engine_in("device", depth=1) as engine, (results := engine.stream(TRANSPOSE, source())):
        assert check(await anext(results)) == 0
        with gate(engine) as event:
            others.append(asyncio.ensure_future(engine.run(TRANSPOSE, numbered(0), wait_for=[event])))
            waiting = asyncio.ensure_future(anext(results))
            await until(lambda: load(engine) == 2)
            await asyncio.sleep(0.05)
        async with asyncio.timeout(10):
            assert (check(await waiting), check(await others[0])) == (1, 0)


async def test_a_reader_on_the_loop_leaves_its_runs_to_a_consumer_that_only_iterates(discrete, monkeypatch):
    async def source():
        for number in range(200):
            # So it comes while the consumer polls the frame before, and the window is nearly empty.
            while number > len(seen) + 1:
                await asyncio.sleep(0)
            yield numbered(number)

    seen, threads, wait, status, is_late = [], [], cl.Event.wait, cl.Event.get_info, itertools.cycle([1, 1, 1, 0])
    monkeypatch.setattr(cl.Event, "get_info", lambda *given: next(is_late) or status(*given))
    monkeypatch.setattr(cl.Event, "wait", lambda event: threads.append(threading.get_ident()) or wait(event))
    monkeypatch.setattr("clflow.runtime.execution.dispatch._POLL_SECONDS", 60)
    async with discrete.stream(TRANSPOSE, source()) as results:
        async for result in results:
            seen.append(check(result))
    assert seen == list(range(200)) and threads.count(threading.get_ident()) >= 190


async def test_the_runs_of_a_consumer_that_stalls_hold_up_neither_others_nor_closing():
    async with engine_in("device", depth=8) as engine, engine.stream(TRANSPOSE, map(numbered, range(99))) as results:
        assert [check(await anext(results)) for _ in range(20)] == list(range(20))
        async with asyncio.timeout(30):
            others = await asyncio.gather(*(engine.run(TRANSPOSE, numbered(0)) for _ in range(20)))
            assert [*map(check, others)] == [0] * 20 and check(await anext(results)) == 20
            await engine.aclose()
        with pytest.raises(clflow.DeviceError, match="closed"):
            async for result in results:
                check(result)


async def test_a_consumer_is_not_left_waiting_for_a_run_that_a_cancelled_one_launched(discrete):
    async def source():
        for number in range(60):
            await asyncio.sleep(0.001)
            yield numbered(number)

    async def impatient():
        while True:
            waiting = asyncio.ensure_future(anext(results, None))
            for _ in range(next(turns)):
                await asyncio.sleep(0)
            if not waiting.cancel():
                if (result := waiting.result()) is None:
                    return
                seen.append(check(result))

    seen, turns = [], itertools.cycle(range(2, 9))
    async with asyncio.timeout(30), discrete.stream(TRANSPOSE, source()) as results:
        other = asyncio.create_task(impatient())
        async for result in results:
            seen.append(check(result))
        await other
    assert sorted(seen) == list(range(60))


async def test_a_block_that_is_cancelled_as_it_is_entered_is_not_kept(engine):
    stream, go = engine.stream(TRANSPOSE, [numbered(0)]), threading.Event()
    ready, window = stream._ready, weakref.ref(stream._window)
    stream._ready = lambda: go.wait() and ready()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.05), stream:
            pass
    del stream
    go.set()
    await until(lambda: gc.collect() >= 0 and window() is None)
