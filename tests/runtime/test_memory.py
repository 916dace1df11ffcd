"""Memory is reused within a run and between runs, stays within its limits, and is copied no more than needed."""

import asyncio
import gc

import numpy as np
import pytest

import clflow
from clflow.engine import executors_of
from clflow.runtime.execution import plan_cache
from tests.support.common import assert_same, engine_with, noise, pipeline
from tests.support.engines import MODES, TRANSPOSE, assert_balanced, engine_in, numbered

SHAPE = (256, 256)
TENSOR = 256 * 256 * 4


@pytest.mark.parametrize("mode", MODES)
def test_an_unfused_chain_of_twenty_peaks_at_three_tensors(mode):
    frame = noise(SHAPE)
    with engine_in(mode, fuse=False) as engine:
        result = engine.run_sync(pipeline([{"op": "transpose"}] * 19 + [{"op": "flip", "axes": [0]}]), frame)
        assert_same(result["output"], frame.T[::-1])
        assert engine.stats().kernel_launches == 20
        assert 2 * TENSOR <= engine.stats().peak_device_bytes <= 3 * TENSOR


@pytest.mark.parametrize("mode", MODES)
async def test_a_warm_stream_allocates_and_builds_nothing(mode):
    frame = numbered(0, SHAPE)
    for depth, options in ((4, {}), (1, {"copy": False})):
        async with engine_in(mode, depth=depth) as engine:
            await engine.prepare(TRANSPOSE, frame)
            builds = engine.stats().builds
            async with engine.stream(TRANSPOSE, iter([frame] * 150), **options) as results:
                await anext(results)
                warm = engine.stats()
                async for result in results:
                    if result.index % 10 == 0:
                        await asyncio.sleep(0.002)
            stats = engine.stats()
            assert (stats.runs, stats.builds) == (150, builds)
            assert (stats.allocations, stats.pinned_bytes) == (warm.allocations, warm.pinned_bytes)


@pytest.mark.parametrize("mode", MODES)
def test_bursts_of_many_small_shapes_allocate_nothing_the_second_time(mode):
    frames = [numbered(0, (17, columns)) for columns in sorted({round(17 * 1.07**k) for k in range(50)})]
    with engine_with({**MODES[mode], "specialise_after": 0}) as engine:
        counts = []
        for _ in range(2):
            for frame in frames:
                burst = [engine.run_sync(TRANSPOSE, frame)["output"] for _ in range(20)]
                assert_same(np.stack(burst), np.stack([frame.T] * 20))
                del burst
            counts.append(engine.stats().allocations)
        assert 0 < counts[0] == counts[1]


@pytest.mark.parametrize("mode", MODES)
async def test_runs_wait_for_memory_and_kept_results_do_not_count(mode):
    async with engine_in(mode, memory_limit=2 * TENSOR, pinned_limit=3 * TENSOR) as engine:
        kept = await asyncio.gather(*(engine.run(TRANSPOSE, numbered(k, SHAPE)) for k in range(12)))
        there = await asyncio.gather(*(engine.run(TRANSPOSE, numbered(k, SHAPE), on_device=True) for k in range(12)))
        for k in range(12):
            assert_same(kept[k]["output"], numbered(k, SHAPE).T)
            assert_same(there[k]["output"].get(), numbered(k, SHAPE).T)
        assert engine.stats().peak_device_bytes <= 2 * TENSOR and engine.stats().pinned_bytes <= 3 * TENSOR
        with pytest.raises(clflow.DeviceError, match=r"needs \d,\d{3},\d{3} bytes .* memory_limit is 524,288"):
            await engine.run(TRANSPOSE, numbered(0, (512, 512)))


async def test_with_no_pinned_memory_results_are_still_right():
    async with engine_in("device", pinned_limit=0) as engine:
        async with engine.stream(TRANSPOSE, [numbered(k) for k in range(9)]) as results:
            kept = [result["output"] async for result in results]
        assert_same(np.stack(kept), np.stack([numbered(k).T for k in range(9)]))
        assert engine.stats().pinned_bytes == 0


async def test_memory_returns_to_the_pools_without_the_collector():
    async with engine_in("device") as engine:
        gc.disable()
        try:
            for _ in range(2):
                await engine.run(TRANSPOSE, numbered(0))
                await engine.run(TRANSPOSE, [numbered(0), numbered(1)])
                async with engine.stream(TRANSPOSE, map(numbered, range(30))) as results:
                    await anext(results)
            await asyncio.sleep(0.01)
            assert_balanced(engine)
        finally:
            gc.enable()


def test_only_the_region_that_is_read_is_uploaded(discrete, copies):
    frame, before = noise((1000, 1200, 3), "uint8"), discrete.stats().bytes_uploaded
    result = discrete.run_sync(pipeline([{"op": "slice", "axes": {0: [100, 150], 1: [300, 360]}}]), frame)
    assert_same(result["output"], frame[100:150, 300:360])
    assert discrete.stats().bytes_uploaded - before == sum(copies) == 50 * 60 * 3


def test_a_strided_view_costs_one_host_copy(discrete, copies):
    whole = noise((64, 300), "int32")
    for view in (whole.T, whole[::-1, ::-1], whole[:, :100], whole[::3], np.broadcast_to(whole[0], whole.shape)):
        copies.clear()
        assert_same(discrete.run_sync(TRANSPOSE, view)["output"], view.T)
        assert 0 < sum(copies) <= view.nbytes


@pytest.mark.parametrize("mode", MODES)
async def test_arrays_from_empty_are_pooled_aligned_and_never_copied(mode, copies):
    async with engine_in(mode) as engine:
        frame = engine.empty(SHAPE, "int32")
        address = frame.ctypes.data
        assert (frame.shape, frame.dtype, address % 128) == (SHAPE, np.int32, 0)
        frame[...] = numbered(1, SHAPE)
        assert_same((await engine.run(TRANSPOSE, frame))["output"], frame.T)
        async with engine.stream(TRANSPOSE, [frame]) as results:
            assert_same((await anext(results))["output"], frame.T)
        assert copies == []
        allocations = engine.stats().allocations
        for _ in range(50):
            engine.empty(SHAPE, "int32")
        assert engine.stats().allocations == allocations
        assert engine.empty((0, 3)).shape == (0, 3)


@pytest.mark.parametrize(("shape", "dtype"), [((-1, 2), "uint8"), ((2,), object), ((1 << 40,), "uint8"), ("a", "u1")])
def test_empty_refuses_what_it_cannot_make(engine, shape, dtype):
    with pytest.raises(clflow.InputError, match="cannot make"):
        engine.empty(shape, dtype)


def test_a_cpu_reads_and_writes_in_place(engine, copies):
    if engine.device.kind != "cpu":
        pytest.skip("only a CPU device works on ordinary memory")
    frame, before = numbered(0, SHAPE), engine.stats()
    assert_same(engine.run_sync(TRANSPOSE, frame)["output"], frame.T)
    after = engine.stats()
    assert (copies, after.bytes_uploaded, after.bytes_downloaded) == (
        [],
        before.bytes_uploaded,
        before.bytes_downloaded,
    )


def test_the_plan_cache_is_bounded(discrete, monkeypatch):
    monkeypatch.setattr(plan_cache, "MOST_PLANS", 8)
    for width in range(2, 40):
        assert_same(discrete.run_sync(TRANSPOSE, numbered(0, (3, width)))["output"], numbered(0, (3, width)).T)
        assert len(executors_of(discrete)[0].plans) <= 8
