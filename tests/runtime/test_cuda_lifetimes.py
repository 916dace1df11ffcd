"""When a block that CUDA shares may be used again, on the stand-in driver; and asking for CUDA where there is none."""

import asyncio
import gc
import random
import threading

import numpy as np
import pytest

import clflow
from clflow.engine import executors_of
from clflow.runtime.memory import shared_blocks
from clflow.runtime.opencl import external
from tests.support import cuda
from tests.support.common import assert_same, to_device
from tests.support.cuda import GRAIN, Tensor, consume
from tests.support.engines import TRANSPOSE, assert_balanced, engine_in, gate, load, numbered, run_script, until


@pytest.fixture
def gpu():
    """By the end of a test, all its memory and events must be gone."""
    with cuda.standing_in() as gpus:
        yield gpus[0]
    gc.collect()
    assert (gpus[0].memory, gpus[0].events) == ({}, 0)


@pytest.fixture
def engine(gpu):
    with engine_in("device") as engine:
        yield engine
        assert_balanced(engine)


def result_of(engine, number):
    return engine.run_sync(TRANSPOSE, numbered(number), on_device="cuda")["output"]


def read_later(stream, array, seen):
    """As a kernel does, it has the address and nothing that keeps the memory."""
    (block,) = [each for at, each in list(stream.gpu.memory.items()) if 0 <= array.ctypes.data - at < each.size]
    view = np.ndarray(array.shape, array.dtype, block, array.ctypes.data - block.ctypes.data)
    stream.enqueue(lambda: seen.append(view.copy()))


@pytest.mark.parametrize("hold", [lambda a: a, lambda a: a[0:], consume, lambda a: a.__dlpack__()])
def test_a_block_is_reused_only_when_nothing_holds_it(engine, gpu, hold):
    first = result_of(engine, 0)
    address, held = first.__cuda_array_interface__["data"][0], hold(first)
    del first
    assert address not in {consume(result_of(engine, number)).ctypes.data for number in range(1, 9)}
    assert_same(gpu.memory[address][:240].view("int32"), numbered(0).T.ravel())
    del held
    assert address in {consume(each).ctypes.data for each in [result_of(engine, number) for number in range(2)]}
    assert len(gpu.memory) == 2


def test_a_result_that_dies_in_a_cycle_leaves_its_block_alive_for_the_next(engine, gpu):
    cycle = [result_of(engine, 0)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    result = consume(result_of(engine, 1))
    assert list(gpu.memory) == [result.ctypes.data]
    assert_same(result, numbered(1).T)


@pytest.mark.parametrize("named", [None, -1, 1, 2, "its own"])
def test_a_dropped_block_waits_for_the_consumers_work_on_any_stream(engine, gpu, named):
    stream, seen = cuda.Stream(gpu), []
    for number in range(6):
        read_later(stream, consume(result_of(engine, number), stream.handle if named == "its own" else named), seen)
    assert (len(gpu.memory), seen) == (6, [])
    stream.finish()
    assert_same(np.stack(seen), np.stack([numbered(number).T for number in range(6)]))
    kept = [result_of(engine, number) for number in range(6)]
    assert len(gpu.memory) == len(kept)


def test_dropping_a_result_makes_no_call_that_could_spoil_a_captured_graph(engine, gpu, monkeypatch):
    tensor, calls = consume(result_of(engine, 0)), []
    with monkeypatch.context() as patch:
        for name in ("new_event", "record_all_streams", "has_passed", "wait", "free"):
            patch.setattr(gpu, name, lambda *_, name=name: calls.append(name))
        del tensor
        executors_of(engine)[0].resources.sweep(busy=False)
    assert calls == []


def test_a_result_that_was_never_handed_on_waits_for_nothing(engine, gpu):
    gpu.legacy.enqueue(lambda: None)
    for number in range(4):
        assert_same(result_of(engine, number)[1][2:3].get(), numbered(number).T[1, 2:3])
        gpu.legacy.enqueue(lambda: None)
    assert (len(gpu.memory), gpu.events) == (1, 0)


@pytest.mark.parametrize("bound", ["memory_limit", "allowance"])
def test_a_slow_consumer_holds_runs_back_and_memory_stays_flat(gpu, monkeypatch, bound):
    limit, seen = 8 * GRAIN, []
    if bound == "allowance":
        monkeypatch.setattr(shared_blocks, "_BUSY_BYTES", limit - GRAIN)
    with engine_in("device", memory_limit=limit if bound == "memory_limit" else None) as engine:
        for number in range(40):
            read_later(gpu.legacy, consume(result_of(engine, number)), seen)
            assert gpu.nbytes <= limit
        assert gpu.waits and engine.stats().allocations < 20
        assert bound != "memory_limit" or engine.stats().peak_device_bytes <= limit
    assert_same(np.stack(seen), np.stack([numbered(number).T for number in range(40)]))


def test_idle_blocks_count_against_the_limit_and_held_ones_do_not(gpu):
    with engine_in("device", memory_limit=4 * GRAIN) as engine:
        held = [result_of(engine, number) for number in range(10)]
        assert gpu.nbytes == 10 * GRAIN and engine.stats().device_bytes < GRAIN
        held.clear()
        result_of(engine, 0)
        assert GRAIN < gpu.nbytes <= 4 * GRAIN and GRAIN < engine.stats().device_bytes <= 4 * GRAIN
    with (
        engine_in("device", memory_limit=GRAIN) as engine,
        pytest.raises(clflow.DeviceError, match="CUDA shares it in blocks of 4,096, but memory_limit is 4,096"),
    ):
        result_of(engine, 0)


def test_when_cuda_is_full_idle_blocks_make_room_and_the_engine_goes_on(engine, gpu):
    gpu.room = 3 * GRAIN
    held = [result_of(engine, number) for number in range(3)]
    with pytest.raises(clflow.DeviceError, match="CUDA is out of memory"):
        result_of(engine, 3)
    held.clear()
    large = numbered(1, (40, 50))
    assert_same(engine.run_sync(TRANSPOSE, large, on_device="cuda")["output"].get(), large.T)


def test_a_tensor_outlives_its_engine_and_is_freed_after_its_work_from_any_thread(gpu):
    with engine_in("device") as engine:
        held, seen = [consume(result_of(engine, 1))], []
        read_later(gpu.legacy, consume(result_of(engine, 2)), seen)
    del engine
    gc.collect()
    assert len(gpu.memory) == 1
    read_later(gpu.legacy, held[0], seen)
    (thread := threading.Thread(target=held.clear)).start()
    thread.join()
    assert not gpu.memory
    assert_same(np.stack(seen), np.stack([numbered(2).T, numbered(1).T]))


async def test_a_cancelled_run_leaves_its_target_to_the_next(engine, gpu):
    target = Tensor(gpu, np.zeros((10, 6), "int32"))
    await engine.run(TRANSPOSE, numbered(0), out={"output": target})
    with gate(engine) as event:
        first = asyncio.create_task(engine.run(TRANSPOSE, numbered(1), out={"output": target}, wait_for=[event]))
        await until(lambda: load(engine) == 1)
        first.cancel()
        await asyncio.wait([first])
    await until(lambda: load(engine) == 0)
    gpu.synchronize()
    assert_same(target.array, numbered(0).T)


async def test_random_cancels_drops_and_busy_streams_spoil_nothing(gpu):
    rng, streams, seen, expected = random.Random(0), [gpu.legacy, cuda.Stream(gpu)], ([], []), ([], [])

    async def one(engine, number):
        x = numbered(number)
        forms = [x, Tensor(gpu, x), [x, x], [Tensor(gpu, x), x, to_device(engine, x)]]
        array = consume((await engine.run(TRANSPOSE, forms[number % 4], on_device="cuda"))["output"])
        read_later(streams[at := rng.randrange(2)], array, seen[at])
        expected[at].append(np.broadcast_to(x.T, array.shape))

    with engine_in("device", memory_limit=24 * GRAIN, depth=2) as engine:
        await asyncio.gather(*[one(engine, number) for number in range(4)])
        for start in range(0, 400, 8):
            tasks = [asyncio.create_task(one(engine, number)) for number in range(start, start + 8)]
            for task in rng.sample(tasks, 3):
                await asyncio.sleep(rng.random() * 1e-3)
                task.cancel()
            await asyncio.wait(tasks)
            assert [task.exception() for task in tasks if not task.cancelled() and task.exception()] == []
            assert gpu.nbytes <= 32 * GRAIN
        assert_balanced(engine)
    assert sum(map(len, seen)) >= 250
    for actual, wanted in zip(seen[0] + seen[1], expected[0] + expected[1], strict=True):
        assert_same(actual, wanted)


@pytest.mark.parametrize("call", ["allocate", "buffer", "start_copies", "acquire", "release", "record_all_streams"])
def test_a_failure_of_any_call_loses_at_most_its_run(gpu, monkeypatch, call):
    owner = cuda.Gpu if hasattr(cuda.Gpu, call) else cuda.Importer
    real, left, failed = getattr(owner, call), [0], 0

    def failing(*arguments):
        left[0] -= 1
        if left[0] == 0:
            raise clflow.DeviceError("planted")
        return real(*arguments)

    def attempt(engine, number):
        x, target = numbered(number), Tensor(gpu, np.zeros((10, 6), "int32"))
        joined = consume(engine.run_sync(TRANSPOSE, [Tensor(gpu, x), x], on_device="cuda")["output"])
        engine.run_sync(TRANSPOSE, x, out={"output": target})
        assert_same(np.stack([*joined, target.array]), np.stack([x.T] * 3))
        del joined
        assert_same(result_of(engine, number).get(), x.T)

    monkeypatch.setattr(owner, call, failing)
    with engine_in("device") as engine:
        while left[0] <= 0:
            executors_of(engine)[0].resources.trim()
            left[0] = failed = failed + 1
            try:
                attempt(engine, failed)
            except clflow.DeviceError as error:
                assert str(error) == "planted"
            remaining, left[0] = left[0], 0
            attempt(engine, -failed)
            assert_balanced(engine)
            left[0] = remaining
    assert failed > 1


def test_a_process_ends_cleanly_with_tensors_and_capsules_alive():
    script = """
        from tests.support import cuda
        (patches := cuda.standing_in()).__enter__()
        results = [clflow.run_sync(T, x, on_device="cuda")["output"] for _ in range(2)]
        sys.kept = [cuda.consume(results.pop()), results.pop().__dlpack__()]
        sys.kept.append(sys.kept)
        print((sys.kept[0] == x.T).all())
    """
    assert run_script(script) == "True"


async def test_asking_for_cuda_on_another_device_says_why():
    async with clflow.Engine() as engine:
        if "NVIDIA" in engine.device.platform:
            pytest.skip("the device is NVIDIA's")
        message = "cannot share memory with CUDA: it is not an NVIDIA GPU"
        for inputs in (numbered(0), [numbered(0)] * 2):
            with pytest.raises(clflow.DeviceError, match=message):
                await engine.run(TRANSPOSE, inputs, on_device="cuda")
        with pytest.raises(clflow.DeviceError, match=message):
            async with engine.stream(TRANSPOSE, [numbered(0)], on_device="cuda") as results:
                await anext(results)
        assert_same(engine.run_sync(TRANSPOSE, numbered(0))["output"], numbered(0).T)


def test_an_array_that_offers_a_host_copy_still_runs_on_a_device_that_cannot_share(gpu, monkeypatch):
    class LikeJax(Tensor):
        def __array__(self):
            return self.array

    monkeypatch.setattr(external, "problem", lambda device: "it is another vendor's")
    with clflow.Engine() as engine:
        result = engine.run_sync(TRANSPOSE, {"x": [LikeJax(gpu, numbered(0)), numbered(1)]})
        assert_same(result["output"], np.stack([numbered(0).T, numbered(1).T]))
        for inputs, on_device in [(Tensor(gpu, numbered(0)), False), (LikeJax(gpu, numbered(0)), "cuda")]:
            with pytest.raises(clflow.DeviceError, match="another vendor's"):
                engine.run_sync(TRANSPOSE, inputs, on_device=on_device)


def test_without_the_extra_the_error_names_it():
    script = """
        sys.modules["cuda"] = None
        from tests.support import cuda
        try:
            clflow.run_sync(T, cuda.Tensor(cuda.Gpu(0), x))
        except clflow.DeviceError as error:
            print(error, "torch" in sys.modules)
    """
    assert run_script(script).endswith('pip install "clflow[cuda]" False')
