"""`Engine.batcher`: each request gets its own answer or its own error."""

import asyncio
import gc
import os
import random
import threading

import anyio
import numpy as np
import pytest

from clflow import ClflowError, InputError, Overloaded
from tests.support.common import assert_same, noise, pipeline
from tests.support.engines import assert_balanced, engine_in, until
from tests.support.picture_files import encoded
from tests.support.pictures import opencv_resize, resizing

PICTURES = [noise((9 + k, 40 - k, 3), "uint8", k) for k in range(16)]
FILES = [encoded(picture) for picture in PICTURES]
SHRINK = resizing(7, 11, "nearest", format="rgb")
SHRUNK = [opencv_resize(picture, 7, 11, "nearest") for picture in PICTURES]


def copies(result):
    return result["output"].copy()


def gathered(batcher, requests):
    return asyncio.gather(*map(batcher.submit, requests), return_exceptions=True)


async def test_requests_share_batches_and_a_plain_model_runs_off_the_loop(engine):
    calls = []

    def model(result):
        calls.append((len(result.members), threading.current_thread()))
        return {"same": result["output"], "sum": result["output"].sum((1, 2, 3)).tolist()}

    async with engine.batcher(SHRINK, model, batch=8, max_wait=60) as batcher:
        answers = await gathered(batcher, FILES)
    for answer, expected in zip(answers, SHRUNK, strict=True):
        assert_same(answer["same"], expected)
        assert answer["sum"] == expected.sum()
    assert [size for size, _ in calls] == [8, 8]
    assert threading.current_thread() not in {thread for _, thread in calls}


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_lone_request_leaves_after_max_wait_with_an_async_model(engine, backend, wrapped):
    pytest.importorskip(backend)

    async def model(result):
        await anyio.sleep(0)
        return result["output"]

    async def main():
        async with engine.batcher(SHRINK, (lambda result: model(result)) if wrapped else model) as batcher:
            return await batcher.submit(PICTURES[3])

    assert_same(anyio.run(main, backend=backend), SHRUNK[3])


@pytest.mark.parametrize("mode", ["native", "device"])
async def test_256_clients_with_bad_uploads_timeouts_cancels_and_a_model_that_raises(mode):
    rng, outcomes = random.Random(0), {"answer": 0, "bad": 0, "model": 0, "gave up": 0}
    calls = iter(range(10**6))

    def model(result):
        if next(calls) % 5 == 4:
            raise ZeroDivisionError
        return copies(result)

    async def client(batcher):
        for _ in range(6):
            k, is_bad = rng.randrange(16), rng.random() < 0.1
            bad = rng.choice([b"", FILES[k][:60], None, "text", np.zeros(3), [FILES[0], FILES[1]]])
            try:
                async with asyncio.timeout(rng.random() * 0.02 if rng.random() < 0.2 else None):
                    answer = await batcher.submit(bad if is_bad else rng.choice([FILES, PICTURES])[k])
            except TimeoutError:
                outcomes["gave up"] += 1
            except InputError as error:
                assert is_bad, error
                assert error.item is None
                outcomes["bad"] += 1
            except ZeroDivisionError:
                assert not is_bad
                outcomes["model"] += 1
            else:
                assert not is_bad
                assert_same(answer, SHRUNK[k])
                outcomes["answer"] += 1

    async with engine_in(mode) as engine:
        async with engine.batcher(SHRINK, model, max_wait=0.002) as batcher, asyncio.timeout(60):
            clients = [asyncio.create_task(client(batcher)) for _ in range(256)]
            await until(lambda: outcomes["answer"] > 50)
            for each in clients[:40]:
                each.cancel()
            await asyncio.gather(*clients[40:])
        await asyncio.sleep(0)
        assert_balanced(engine)
    assert all(outcomes.values()), outcomes


async def test_overload_is_refused_at_once_and_a_cancel_makes_room(engine):
    async with engine.batcher(SHRINK, copies, batch=4, max_wait=60, max_queue=3) as batcher:
        waiting = [asyncio.create_task(batcher.submit(each)) for each in FILES[:3]]
        await asyncio.sleep(0)
        with pytest.raises(Overloaded, match="3 requests are waiting"):
            batcher.submit(FILES[3]).send(None)
        waiting.pop().cancel()
        await asyncio.sleep(0)
        waiting.append(asyncio.create_task(batcher.submit(FILES[3])))
        await asyncio.sleep(0)
        assert not any(task.done() for task in waiting)
    for task in waiting:
        with pytest.raises(ClflowError, match="the batcher is closed"):
            await task
    with pytest.raises(ClflowError, match="the batcher is closed"):
        await batcher.submit(FILES[0])


async def test_leaving_ends_the_requests_of_a_model_that_hangs(engine):
    began = asyncio.Event()

    async def model(result):
        began.set()
        await asyncio.Event().wait()

    async with engine.batcher(SHRINK, model, batch=2) as batcher:
        answers = gathered(batcher, FILES)
        await began.wait()
    assert {str(error) for error in await answers} == {"the batcher is closed"}


async def test_a_request_that_cannot_be_joined_fails_no_other(engine):
    flip = pipeline([{"op": "flip", "axes": ["W"]}], x={"layout": "NHW"})
    arrays = [noise(shape, "int16", k) for k, shape in enumerate([(1, 3, 4), (2, 3, 4), (0, 3, 4), (1, 5, 2)] * 2)]
    async with engine.batcher(flip, copies, batch=8, max_wait=60) as batcher:
        for x, answer in zip(arrays, await gathered(batcher, arrays)):
            if len(x) == 1:
                assert_same(answer, x[0, :, ::-1])
            else:
                assert f"an item gives {len(x)} rows" in str(answer)
    async with engine.batcher(flip, lambda result: result["output"], join=False) as batcher:
        for x, answer in zip(arrays, await gathered(batcher, arrays)):
            assert_same(answer, x[..., ::-1])


@pytest.mark.parametrize("layout", ["HWC", "BNHWC"])
async def test_across_a_bus_batches_share_a_run_and_the_model_gets_its_own_size(layout):
    stages = [{"op": "resize", "height": 7, "width": 11, "filter": "nearest"}]
    stages += [{"op": "rearrange", "pattern": "h w c -> 1 1 h w c", "layout": layout}] * (layout != "HWC")
    sizes = []

    def model(result):
        sizes.append(len(result.members))
        if layout == "HWC":
            assert result.geometry["output"].to_source([0, 0, 11, 7], item=0)[2] == pytest.approx(40 - sum(sizes[:-1]))
        return result["output"].reshape(-1, 7, 11, 3)

    async with engine_in("device") as engine:
        async with engine.batcher(pipeline(stages, x={"format": "rgb"}), model, batch=4, max_wait=60) as batcher:
            assert_same(np.stack(await gathered(batcher, FILES)), np.stack(SHRUNK))
        assert sizes == [4] * 4
        assert layout != "HWC" or engine.stats().kernel_launches <= 2


async def test_an_upload_that_stalls_holds_up_no_batch(engine):
    ours, theirs = os.pipe()
    with open(ours, "rb") as pipe:
        async with engine.batcher(SHRINK, copies) as batcher:
            stalled = asyncio.create_task(batcher.submit(pipe))
            await asyncio.sleep(0)
            assert_same(await batcher.submit(FILES[1]), SHRUNK[1])
            os.write(theirs, FILES[2])
            os.close(theirs)
            assert_same(await stalled, SHRUNK[2])


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (None, "must have a row for each request, but is NoneType"),
        ({"a": [1]}, "answer['a'] has 1 rows for a batch of 2"),
    ],
)
async def test_an_answer_without_a_row_each_is_an_error(engine, answer, cause):
    async with engine.batcher(SHRINK, lambda _: answer, batch=2, max_wait=60) as batcher:
        assert [cause in str(error) for error in await gathered(batcher, FILES[:2])] == [True, True]


async def test_a_tuple_holds_several_outputs_even_if_it_is_as_long_as_the_batch(engine):
    async with engine.batcher(SHRINK, lambda rows: (copies(rows), ["a", "b"]), batch=2, max_wait=60) as batcher:
        for (output, letter), expected in zip(await gathered(batcher, PICTURES[:2]), zip(SHRUNK, "ab")):
            assert_same(output, expected[0])
            assert letter == expected[1]


async def test_a_tuple_of_words_has_one_for_each_request(engine):
    async with engine.batcher(SHRINK, lambda _: ("ox", "ai"), batch=2, max_wait=60) as batcher:
        assert await gathered(batcher, PICTURES[:2]) == ["ox", "ai"]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("kind", [asyncio.CancelledError, BaseException])
async def test_the_next_batch_goes_on_whatever_the_model_raises(engine, kind, is_async):
    failures = [kind()]

    def model(result):
        if failures:
            raise failures.pop()
        return copies(result)

    async def awaited(result):
        return model(result)

    async with engine.batcher(SHRINK, awaited if is_async else model) as batcher, asyncio.timeout(60):
        with pytest.raises(ClflowError, match=f"the model raised {kind.__name__}"):
            await batcher.submit(PICTURES[0])
        assert_same(await batcher.submit(PICTURES[1]), SHRUNK[1])


@pytest.mark.parametrize("options", [{"batch": 0}, {"max_wait": -1}, {"max_queue": 0}, {"model": 3}])
def test_refusals(engine, options):
    with pytest.raises(InputError, match=next(iter(options))):
        engine.batcher(SHRINK, **{"model": copies} | options)


async def test_closing_during_a_model_keeps_no_batch():
    async def model(result):
        called.set()
        await asyncio.Event().wait()

    called = asyncio.Event()
    gc.disable()
    try:
        async with engine_in("native") as engine:
            async with engine.batcher(SHRINK, model) as batcher:
                request = asyncio.create_task(batcher.submit(PICTURES[0]))
                await called.wait()
                request.cancel()
            assert_balanced(engine)
    finally:
        gc.enable()
