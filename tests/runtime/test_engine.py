"""Runs from many tasks, threads and loops, and the promises about inputs and results."""

import asyncio
import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import clflow
from clflow.runtime.memory import copies
from clflow.runtime.opencl import private
from tests.support.common import assert_same, engine_with, noise, pipeline
from tests.support.engines import (
    MODES,
    TRANSPOSE,
    assert_balanced,
    engine_in,
    gate,
    leftovers,
    load,
    new_waiters,
    numbered,
    run_script,
    until,
)


@pytest.fixture(scope="module", params=MODES)
def each_engine(request):
    with engine_in(request.param) as engine:
        yield engine


@pytest.mark.parametrize("mode", MODES)
async def test_a_storm_of_cancels_leaves_the_rest_right_and_within_the_limit(mode):
    rng, limit, shape = random.Random(1), 500_000, (150, 256)

    async def one(number):
        fate = rng.random()
        task = asyncio.ensure_future(engine.run(TRANSPOSE, numbered(number, shape)))
        if fate < 0.25:
            asyncio.get_running_loop().call_later(rng.random() * 0.01, task.cancel)
        return await asyncio.wait_for(task, rng.random() * 0.01 if 0.25 <= fate < 0.5 else None), fate

    with engine_in(mode, memory_limit=limit) as engine:
        await engine.prepare(TRANSPOSE, numbered(0, shape))
        outcomes = await asyncio.gather(*map(one, range(200)), return_exceptions=True)
        stopped = [each for each in outcomes if isinstance(each, BaseException)]
        assert {type(each) for each in stopped} == {asyncio.CancelledError, TimeoutError}
        assert 20 < len(stopped) < 120
        for number in range(200):
            if not isinstance(outcomes[number], BaseException):
                assert_same(outcomes[number][0]["output"], numbered(number, shape).T)
        assert 0 < engine.stats().peak_device_bytes <= limit
        assert_same((await engine.run(TRANSPOSE, numbered(7, shape)))["output"], numbered(7, shape).T)
        del outcomes, stopped
        await asyncio.sleep(0.02)
        gc.collect()
        assert_balanced(engine)


def test_the_default_engine_serves_successive_loops_and_several_threads():
    async def many(first):
        results = await asyncio.gather(*(clflow.run(TRANSPOSE, numbered(first + k)) for k in range(20)))
        for k, result in enumerate(results):
            assert_same(result["output"], numbered(first + k).T)

    def work(thread):
        for turn in range(3):
            asyncio.run(many(thread * 100 + turn * 20))
            assert_same(clflow.run_sync(TRANSPOSE, numbered(thread))["output"], numbered(thread).T)

    clflow.default_engine().prepare_sync(TRANSPOSE, numbered(0))
    work(0)
    shared, before = clflow.default_engine(), clflow.default_engine().stats()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert clflow.default_engine() is shared
    assert (shared.stats().runs - before.runs, shared.stats().builds) == (4 * 3 * 21, before.builds)


def test_a_loop_may_close_while_its_run_is_on_the_device(engine):
    async def abandon(event):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.run(TRANSPOSE, numbered(1), wait_for=[event]), 0.02)

    engine.run_sync(TRANSPOSE, numbered(0))
    with gate(engine) as event:
        asyncio.run(abandon(event))
    assert_same(engine.run_sync(TRANSPOSE, numbered(2))["output"], numbered(2).T)


def test_trio_runs_cancels_and_streams():
    trio = pytest.importorskip("trio")

    async def frames():
        for number in range(20):
            yield numbered(number)

    async def main():
        async with clflow.Engine() as engine:
            assert_same((await engine.run(TRANSPOSE, numbered(1)))["output"], numbered(1).T)
            with gate(engine) as event, trio.move_on_after(0.02) as scope:
                await engine.run(TRANSPOSE, numbered(2), wait_for=[event])
            assert scope.cancelled_caught
            for source in (frames(), map(numbered, range(20))):
                async with engine.stream(TRANSPOSE, source) as results:
                    async for result in results:
                        assert_same(result["output"], numbered(result.index).T)
                        if result.index == 12:
                            break
                assert result.index == 12

    trio.run(main)


async def test_run_sync_works_inside_a_running_loop(engine):
    assert_same(engine.run_sync(TRANSPOSE, numbered(3))["output"], numbered(3).T)


@pytest.mark.parametrize("mode", MODES)
def test_a_view_of_a_result_outlives_later_runs_and_the_engine(mode):
    with engine_in(mode) as engine:
        views = [engine.run_sync(TRANSPOSE, numbered(k))["output"][2:].T[::2] for k in range(10)]
        exported = memoryview(engine.run_sync(TRANSPOSE, numbered(10))["output"])
        for k in range(20):
            engine.run_sync(TRANSPOSE, numbered(100 + k))
    del engine
    gc.collect()
    with engine_in(mode) as other:
        other.run_sync(TRANSPOSE, numbered(200))
    for k, view in enumerate(views):
        assert_same(view, numbered(k)[::2, 2:])
    assert_same(np.asarray(exported), numbered(10).T)


async def test_an_input_may_be_reused_once_run_returns(each_engine):
    for shape in ((6, 10), (150, 256)):
        frame, results = np.empty(shape, np.int32), []
        for number in range(10):
            frame[...] = numbered(number, shape)
            results.append(await each_engine.run(TRANSPOSE, frame))
        frame[...] = -1
        for number, result in enumerate(results):
            assert_same(result["output"], numbered(number, shape).T)


def test_a_result_is_a_copy_even_where_no_stage_changes_anything(each_engine):
    frame = each_engine.empty((6, 10), "int32")
    frame[...] = numbered(1)
    result = each_engine.run_sync(pipeline([{"op": "reshape", "shape": [6, 10]}]), frame)["output"]
    frame[...] = 0
    assert_same(result, numbered(1))


async def test_a_cancelled_run_keeps_its_input_only_until_the_device_is_done(each_engine):
    frame = numbered(1, (150, 256)).copy()
    await each_engine.run(TRANSPOSE, frame)
    alive = weakref.ref(frame)
    gc.disable()
    try:
        with gate(each_engine) as event:
            task = asyncio.create_task(each_engine.run(TRANSPOSE, frame, wait_for=[event]))
            await until(lambda: "device bytes" in leftovers(each_engine))
            await asyncio.sleep(0.01)
            task.cancel()
            await asyncio.wait([task])
            del frame, task
            assert alive() is not None
        await until(lambda: alive() is None)
    finally:
        gc.enable()


async def test_builds_and_large_copies_never_run_on_the_loop(monkeypatch):
    threads = {"build": set(), "copy": set()}
    build, copy = private.build, copies.copy
    monkeypatch.setattr(private, "build", lambda *given: threads["build"].add(threading.get_ident()) or build(*given))
    monkeypatch.setattr(copies, "copy", lambda *given: threads["copy"].add(threading.get_ident()) or copy(*given))
    frame = numbered(0, (512, 512))

    async def frames():
        for _ in range(3):
            yield frame

    async with engine_in("device") as engine:
        for _ in range(3):
            await engine.run(TRANSPOSE, frame)
        for source in (frames(), [frame] * 3):
            async with engine.stream(TRANSPOSE, source) as results:
                assert len([result async for result in results]) == 3
    assert all(used and threading.get_ident() not in used for used in threads.values())


async def test_cancelling_during_a_build_returns_at_once_and_warm_runs_go_on(monkeypatch):
    building, release, build = threading.Event(), threading.Event(), private.build
    async with clflow.Engine() as engine:
        await engine.run(TRANSPOSE, numbered(0))
        monkeypatch.setattr(private, "build", lambda *given: (building.set(), release.wait(), build(*given))[2])
        try:
            cold = [
                asyncio.create_task(call(TRANSPOSE, noise((3, 4), "uint8"))) for call in (engine.run, engine.prepare)
            ]
            await until(building.is_set)
            assert_same((await engine.run(TRANSPOSE, numbered(1)))["output"], numbered(1).T)
            for task in cold:
                task.cancel()
            await asyncio.wait(cold)
            assert all(task.cancelled() for task in cold)
        finally:
            release.set()
        assert_same((await engine.run(TRANSPOSE, noise((3, 4), "uint8")))["output"], noise((3, 4), "uint8").T)
        assert engine.stats().builds == 2


def test_importing_and_describing_touch_no_opencl():
    assert (
        run_script("clflow.Engine(); clflow.Pipeline.preset('letterbox'); print('pyopencl' in sys.modules)") == "False"
    )


def _read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def _misaligned(array):
    return np.frombuffer(b"x" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


VIEWS = {
    "transposed": lambda x: x.transpose(1, 0, 2),
    "channels reversed": lambda x: x[..., ::-1],
    "all reversed": lambda x: x[::-1, ::-1, ::-1],
    "stepped": lambda x: x[1::2, 3::2],
    "broadcast": lambda x: np.broadcast_to(x[:1, :, :1], x.shape),
    "read-only": _read_only,
    "misaligned": _misaligned,
    "fortran": np.asfortranarray,
    "big-endian": lambda x: x.astype(">i4"),
    "memoryview": memoryview,
    "field of a record": lambda x: np.rec.fromarrays([x.astype("u1"), x], "u1,i4")["f1"],
}


@pytest.mark.parametrize("view", VIEWS)
async def test_views_give_what_their_contiguous_copies_give(each_engine, view):
    given = VIEWS[view](noise((29, 41, 3), "int32"))
    expected = np.array(given, "int32").swapaxes(1, 2)
    assert_same((await each_engine.run(TRANSPOSE, given))["output"], expected)
    async with each_engine.stream(TRANSPOSE, [given]) as results:
        assert_same((await anext(results))["output"], expected)


def test_large_arrays_are_read_right_at_any_address(each_engine):
    store = noise(8 * 150 * 128 + 200, "uint8")
    for offset in (0, 1, 4, 8, 24, 64, 127):
        frame = np.frombuffer(store, "int64", 150 * 128, offset).reshape(150, 128)
        assert_same(each_engine.run_sync(TRANSPOSE, frame)["output"], frame.T, offset)


async def test_empty_tensors_give_empty_results(each_engine):
    before = each_engine.stats().kernel_launches
    for shape in ((0, 5), (3, 0), (0, 0, 2)):
        frame = np.empty(shape, "float32")
        assert_same((await each_engine.run(TRANSPOSE, frame))["output"], frame.swapaxes(-1, -2))
        assert (await each_engine.run(TRANSPOSE, frame, on_device=True))["output"].shape == frame.swapaxes(-1, -2).shape
        async with each_engine.stream(TRANSPOSE, [frame] * 9) as results:
            assert [result["output"].size async for result in results] == [0] * 9
    assert each_engine.stats().kernel_launches == before
    padded = each_engine.run_sync(pipeline([{"op": "pad", "axes": {0: [1, 1]}, "fill": 7}]), np.empty((0, 2), "int32"))
    assert_same(padded["output"], np.full((2, 2), 7, "int32"))


async def test_depth_bounds_the_runs_on_the_device_and_closing_fails_only_those_that_wait():
    async with clflow.Engine(depth=2) as engine:
        await engine.run(TRANSPOSE, numbered(0))
        with gate(engine) as event:
            tasks = [asyncio.create_task(engine.run(TRANSPOSE, numbered(k), wait_for=[event])) for k in range(5)]
            await until(lambda: load(engine) == 5)
            closing = asyncio.create_task(engine.aclose())
            for task in tasks[2:]:
                with pytest.raises(clflow.DeviceError, match="closed"):
                    await task
            assert not any(task.done() for task in (closing, *tasks[:2]))
        await closing
        for k in range(2):
            assert_same((await tasks[k])["output"], numbered(k).T)
        with pytest.raises(clflow.DeviceError, match="closed"):
            await engine.run(TRANSPOSE, numbered(0))
        assert engine.stats().device_bytes == 0


async def test_cancelling_a_batch_of_thousands_does_not_recurse():
    async with engine_with({"specialise_after": 0}) as engine:
        await engine.run(TRANSPOSE, [numbered(0)])
        with gate(engine) as event:
            task = asyncio.create_task(engine.run(TRANSPOSE, [numbered(0)] * 3000, wait_for=[event]))
            await until(lambda: engine.stats().waiting)
            task.cancel()
        await asyncio.wait([task])
        del task
        gc.collect()
        assert_balanced(engine)


def test_an_abandoned_engine_warns_and_ends_its_threads():
    with new_waiters() as waiters:
        engine = clflow.Engine().__enter__()
    with pytest.warns(ResourceWarning, match="never closed"):
        del engine
    for waiter in waiters:
        waiter.join(20)
        assert not waiter.is_alive()


@pytest.mark.parametrize(
    "options",
    [{"depth": 0}, {"compute_queues": 1.5}, {"memory_limit": "1GB"}, {"pinned_limit": -1}, {"compute_queues": None}],
)
def test_wrong_options_are_refused_by_name(options):
    with pytest.raises(clflow.InputError, match=next(iter(options))):
        clflow.Engine(**options)
