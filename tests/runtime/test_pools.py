"""Results on the device are pooled, idle memory goes back, and rounding never passes the largest buffer."""

import gc
import sys
import time

import numpy as np
import pyopencl as cl
import pytest

import clflow
from clflow.engine import executors_of
from clflow.runtime.execution import executor
from clflow.runtime.memory import device_pool, host_pool
from tests.support.common import assert_same, engine_with, noise, pipeline, to_host
from tests.support.engines import MODES, TRANSPOSE, assert_balanced, engine_in, gate, numbered

SHAPE = (256, 256)
TO_IMAGE = pipeline([{"op": "to_image"}], x={"layout": "NCHW"})


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("batch", [False, True])
async def test_a_stream_that_stays_on_the_device_stops_allocating(mode, batch):
    frames = [[numbered(k)] * 2 if batch else numbered(k) for k in range(200)]
    async with engine_in(mode, depth=4) as engine, engine.stream(TRANSPOSE, frames, on_device=True) as results:
        async for result in results:
            assert_same(result["output"].get(), np.swapaxes(frames[result.index], -1, -2))
        # Some 20 fill the pools. A slow marker on `engine.queue` may add a few.
        assert engine.stats().allocations < 50


def test_images_are_pooled_too():
    with clflow.Engine() as engine:
        engine.prepare_sync(TO_IMAGE, (1, 4, 6, 8), on_device=True)
        for seed in range(20):
            tensor = noise((1, 4, 6, 8), seed=seed)
            image = engine.run_sync(TO_IMAGE, tensor, on_device=True)["output"]
            assert_same(to_host(engine, image, "float32"), tensor[0].transpose(1, 2, 0))
        assert engine.stats().allocations < 10


HOLDS = {
    "a view": lambda array: array[1:].base_data,
    "a sub-buffer": lambda array: array.base_data.get_sub_region(0, array.nbytes),
    "a slice of the buffer": lambda array: array.base_data[: array.nbytes],
    "a retained handle": lambda array: cl.Buffer.from_int_ptr(array.base_data.int_ptr),
}


def run_others(engine):
    for number in range(2, 12):
        engine.run_sync(TRANSPOSE, numbered(number), on_device=True)
        time.sleep(0.001)


@pytest.mark.parametrize("hold", HOLDS)
def test_a_result_is_not_reused_while_anything_refers_to_it(engine, hold):
    held = HOLDS[hold](engine.run_sync(TRANSPOSE, numbered(1), on_device=True)["output"])
    run_others(engine)
    seen = np.empty((10, 6), np.int32)
    cl.enqueue_copy(engine.queue, seen, held)
    assert_same(seen, numbered(1).T)


def test_a_dropped_result_is_not_reused_before_the_commands_that_read_it(engine):
    array, seen = engine.run_sync(TRANSPOSE, numbered(1), on_device=True)["output"], np.empty((10, 6), np.int32)
    copy = cl.Buffer(engine.context, cl.mem_flags.READ_WRITE, array.nbytes)
    with gate(engine) as event:
        cl.enqueue_copy(engine.queue, copy, array.base_data, wait_for=[event])
        del array
        run_others(engine)
    cl.enqueue_copy(engine.queue, seen, copy)
    assert_same(seen, numbered(1).T)


@pytest.mark.parametrize("on_device", [False, True])
def test_idle_memory_goes_back_with_no_further_call(on_device, monkeypatch):
    allowance, frame = 1 << 20, numbered(0, SHAPE)
    monkeypatch.setattr(executor, "SWEEP_SECONDS", 0.01)
    for pool in (host_pool, device_pool):
        monkeypatch.setattr(pool, "IDLE_ALLOWANCE", allowance)
    with engine_in("device") as engine:
        kept = [engine.run_sync(TRANSPOSE, frame, on_device=on_device)["output"] for _ in range(40)]
        last = kept[0]
        del kept
        time.sleep(0.1)
        deadline = time.monotonic() + 30
        while max((stats := engine.stats()).pinned_bytes - frame.nbytes, stats.device_bytes) > allowance:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert (stats.device_bytes if on_device else stats.pinned_bytes) > allowance // 4
        assert_same(last.get() if on_device else last, frame.T)


LARGEST = 1_060_000


@pytest.fixture(params=MODES)
def limited(request, monkeypatch):
    """An engine whose driver refuses a buffer of more than LARGEST bytes, as real ones do past their limit."""
    real = cl.Buffer

    def buffer(context, flags, size=0, hostbuf=None):
        assert (size or memoryview(hostbuf).nbytes) <= LARGEST
        return real(context, flags, size, hostbuf)

    monkeypatch.setattr(cl, "Buffer", buffer)
    with engine_with({**MODES[request.param], "max_allocation": LARGEST}, fuse=False) as engine:
        yield engine


@pytest.mark.parametrize("rows", [1050, 1060])
async def test_a_tensor_that_just_fits_the_largest_buffer_runs(limited, rows):
    frame, twice = noise((rows, 250), "int32"), pipeline([{"op": "transpose"}, {"op": "flip", "axes": [0]}])
    lent = limited.empty(frame.shape, frame.dtype)
    lent[...] = frame
    for given in (frame, lent):
        assert_same(limited.run_sync(twice, given)["output"], frame.T[::-1])
    async with limited.stream(twice, [frame], on_device=True) as results:
        assert_same((await anext(results))["output"].get(), frame.T[::-1])
    with pytest.raises(clflow.DeviceError, match=r"input 'x': .* largest is 1,060,000"):
        limited.run_sync(twice, noise((1061, 250), "int32"))


def test_a_joined_list_may_pass_the_largest_buffer_only_on_the_host(limited):
    frames = [numbered(k, SHAPE) for k in range(5)]
    assert_same(limited.run_sync(TRANSPOSE, frames)["output"], np.stack(frames).swapaxes(1, 2))
    with pytest.raises(clflow.DeviceError, match=r"output 'output': .* 1,310,720 bytes, .* largest is 1,060,000"):
        limited.run_sync(TRANSPOSE, frames, on_device=True)


@pytest.mark.parametrize("seed", range(3))
def test_host_blocks_never_overlap_and_all_come_back(seed):
    rng, held = np.random.default_rng(seed), {}
    with engine_in("device", pinned_limit=8 << 20) as engine:
        pool = executors_of(engine)[0].resources.host
        for number in range(1500):
            sizes = rng.integers(0, 1 << rng.integers(1, 17), rng.integers(1, 4)).tolist()
            block = pool.take(sum(sizes))
            assert block.ctypes.data % 128 == 0
            for part, own in enumerate(pool.split(block, sizes) if len(sizes) > 1 else [block]):
                own[:], held[number, part] = (number + part) % 256, own
            while len(held) > 150:
                number, part = key = [*held][rng.integers(len(held))]
                assert (held.pop(key) == (number + part) % 256).all()
        assert 0 < pool.nbytes <= 8 << 20
        del block, own
        held.clear()
        pool.trim()
        assert (pool.nbytes, pool.settled().in_use) == (0, 0)


@pytest.mark.parametrize("busy", [False, True])
def test_a_sweep_between_runs_unpins_one_chunk_at_a_time(busy, monkeypatch):
    monkeypatch.setattr(executor, "SWEEP_SECONDS", 600)
    monkeypatch.setattr(host_pool, "IDLE_ALLOWANCE", 0)
    with engine_in("device") as engine:
        frames = [engine.empty(1 << 20, "uint8") for _ in range(8)]
        del frames
        pool, mebibytes = executors_of(engine)[0].resources.host, []
        for _ in range(6):
            pool.sweep(busy)
            mebibytes.append(engine.stats().pinned_bytes >> 20)
    assert mebibytes == ([8, 8, 4, 2, 1, 0] if busy else [8, 8, 0, 0, 0, 0])


def test_dropping_a_result_runs_no_python_that_could_swallow_ctrl_c():
    with clflow.Engine() as engine:
        array, calls = engine.run_sync(TRANSPOSE, numbered(0))["output"], []
        gc.collect()
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
        del array
        sys.setprofile(None)
        assert calls == []
        assert_balanced(engine)
