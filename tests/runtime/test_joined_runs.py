"""Concurrent runs join up by themselves, and each keeps its own result, error and cancel."""

import asyncio
import contextlib
import gc
import sys

import numpy as np
import pytest

import clflow
from clflow.runtime.memory import host_pool, shared_blocks
from tests.support import cuda, exactness
from tests.support.common import assert_same, noise, pipeline
from tests.support.engines import MODES, TRANSPOSE, assert_balanced, engine_in, gate, leftovers, load, numbered, until
from tests.support.pictures import assert_close


@pytest.fixture(scope="module", params=MODES)
def narrow(request):
    with engine_in(request.param, depth=1) as engine:
        yield engine
        gc.collect()
        assert_balanced(engine)


@contextlib.asynccontextmanager
async def meeting(engine, described, inputs, **options):
    """Gives the tasks of runs that all wait behind another, which ends with the block."""
    await engine.run(TRANSPOSE, numbered(0))
    with gate(engine) as event:
        blocker = asyncio.create_task(engine.run(TRANSPOSE, numbered(0), wait_for=[event]))
        await until(lambda: load(engine) == 1)
        tasks = [asyncio.create_task(engine.run(described, each, **options)) for each in inputs]
        await until(lambda: engine.stats().waiting + sum(task.done() for task in tasks) == len(tasks))
        yield tasks
    await asyncio.wait([blocker, *tasks])


async def test_runs_that_wait_share_their_launches_and_each_has_its_own_outcome(narrow):
    frames = [numbered(k, (20 + k, 50 - k)) for k in range(30)]
    frames[7] = np.zeros((9, 9), object)
    async with meeting(narrow, TRANSPOSE, frames) as tasks:
        before = narrow.stats()
        tasks[3].cancel()
        await asyncio.wait([tasks[3]])
    for number, (frame, task) in enumerate(zip(frames, tasks)):
        if number == 7:
            assert str(task.exception()).startswith("input 'x': dtype object") and task.exception().item is None
        elif number != 3:
            assert_same(task.result()["output"], frame.T)
    after = narrow.stats()
    assert (after.kernel_launches - before.kernel_launches, after.runs - before.runs, after.waiting) == (2, 29, 0)


async def test_an_item_that_a_stage_refuses_fails_alone_and_geometry_is_each_ones_own(narrow):
    stages = [{"op": "space_to_depth", "block": 2}, {"op": "resize", "height": 4, "width": 4, "filter": "nearest"}]
    halving = pipeline([*stages[1:], {"op": "pad_to", "size": [4, 4]}], x={"layout": "HWC", "shape": ["n", "n", 1]})
    frames = [noise((side, side + (side == 12), 1), "uint8") for side in (8, 12, 16)]
    async with meeting(narrow, halving, frames) as tasks:
        pass
    assert isinstance(tasks[1].exception(), clflow.InputError)
    for task, side in zip(tasks[::2], (8, 16)):
        assert task.result().geometry["output"].to_source([0, 0, 4, 4]).tolist() == [0, 0, side, side]


async def test_a_pipeline_that_pads_to_the_largest_is_never_joined(narrow):
    frames = [noise((5 + k, 9, 2), "int32") for k in range(3)]
    async with meeting(narrow, pipeline([{"op": "pad_to", "match": "largest"}], x={"layout": "HWC"}), frames) as tasks:
        pass
    for frame, task in zip(frames, tasks):
        assert_same(task.result()["output"], frame)


async def test_a_kept_result_holds_only_its_own_bytes(narrow):
    gc.collect()
    async with meeting(narrow, TRANSPOSE, [numbered(k, (64, 64)) for k in range(20)]) as tasks:
        pass
    kept = tasks[11].result()["output"]
    del tasks
    await until(lambda: leftovers(narrow) == {"host bytes": kept.nbytes})
    for number in range(20):
        await narrow.run(TRANSPOSE, numbered(number, (64, 64)))
    assert_same(kept, numbered(11, (64, 64)).T)


async def test_keeping_one_result_of_each_batch_does_not_keep_the_batches_memory(narrow, monkeypatch):
    monkeypatch.setattr(host_pool, "IDLE_ALLOWANCE", 0)
    frames, kept = [numbered(k, (64, 64)) for k in range(30)], []
    for _ in range(60):
        async with meeting(narrow, TRANSPOSE, frames) as tasks:
            pass
        kept.append(tasks[17].result()["output"])
    assert narrow.stats().pinned_bytes < 20 * len(frames) * frames[0].nbytes
    assert_same(np.stack(kept), [frames[17].T] * 60)


async def test_cuda_results_share_a_block_only_while_few_such_blocks_are_kept(monkeypatch):
    monkeypatch.setattr(shared_blocks, "_JOINED_BYTES", 1)
    frames, launches = [numbered(k, (8, 10)) for k in range(5)], []
    with cuda.standing_in(), engine_in("device", depth=1) as engine:
        kept = []
        for _ in range(2):
            async with meeting(engine, TRANSPOSE, frames, on_device="cuda") as tasks:
                before = engine.stats().kernel_launches
            kept += [task.result()["output"] for task in tasks]
            launches.append(engine.stats().kernel_launches - before - 1)
        assert launches == [1, 5]
        for array, frame in zip(kept, frames * 2):
            assert_same(cuda.consume(array), frame.T)


def test_a_list_costs_a_few_python_calls_an_item(discrete):
    rng, counts = np.random.default_rng(0), []
    photos = [noise((*rng.integers(24, 200, 2), 3), "uint8") for _ in range(90)]

    def count(frame, event, _):
        counts[-1] += event == "call"

    discrete.run_sync("imagenet", photos[:30])
    for some in (photos[:30], photos):
        counts.append(0)
        sys.setprofile(count)
        try:
            tensor = discrete.run_sync("imagenet", some)["tensor"]
        finally:
            sys.setprofile(None)
    assert (counts[1] - counts[0]) / 60 <= 8
    assert_close(tensor[::9], np.concatenate([exactness.RECIPES["imagenet"](each) for each in photos[::9]]), 1e-6)


async def test_a_streams_large_frames_keep_to_the_plan_of_their_shape():
    frames = [numbered(k, (300, 400)) for k in range(40)]
    async with engine_in("device") as engine:
        async with engine.stream(TRANSPOSE, frames) as results:
            assert_same(np.stack([result["output"] async for result in results]), np.stack(frames).swapaxes(1, 2))
        assert (engine.stats().plans, engine.stats().kernel_launches) == (1, 40)
