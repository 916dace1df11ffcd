"""Several sources in batches: what arrives, when, and in which shares."""

import asyncio
import collections
import itertools
import math
import threading
import time

import anyio
import numpy as np
import pyopencl.array as cla
import pytest

import clflow
from clflow.runtime.memory import copies
from clflow.streaming import overload
from clflow.util import workers
from tests.support import multiplexing
from tests.support.common import assert_same, noise, pipeline
from tests.support.engines import SLOW_COPY, TRANSPOSE, as_async, engine_in, numbered
from tests.support.multiplexing import by_name, checked, frames, stalling
from tests.support.waiting import soon

go = multiplexing.go
LARGE = (150, 256)
NEVER = math.inf


@pytest.mark.parametrize("shape", [(6, 10), LARGE])
@pytest.mark.parametrize("name", ["engine", "discrete"])
async def test_sources_may_reuse_their_buffers_and_a_batch_is_one_launch(name, shape, request, kind):
    engine = request.getfixturevalue(name)

    def camera(base):
        frame = np.empty(shape, np.int32)
        for frame[...] in frames(base, 20, shape):
            yield frame
        frame[...] = -1

    before = engine.stats()
    sources = {str(base): kind(camera(base)) for base in (100, 200, 300)}
    async with engine.multiplex(TRANSPOSE, sources, batch=6, max_wait=NEVER) as results:
        kept = [result async for result in results]
    assert by_name(checked(result, shape) for result in kept) == {name: list(range(20)) for name in sources}
    assert [len(result.members) for result in kept] == [6] * 10
    assert engine.stats().kernel_launches - before.kernel_launches == 10
    assert (results.errors, results.dropped) == ({}, dict.fromkeys(sources, 0))


def test_plainly_on_the_shared_engine_with_sources_of_both_kinds():
    items = list(frames(100, 9))
    sources = {"100": items, "200": as_async(frames(200, 5)), "300": []}
    with clflow.default.multiplex(TRANSPOSE, sources, keep_source=True) as results:
        kept = list(results)
    assert by_name(map(checked, kept)) == {"100": list(range(9)), "200": list(range(5))}
    assert all(each.source is items[each.index] for result in kept for each in result.members if each.name == "100")


def test_under_trio(engine):
    async def main():
        async def stalled():
            yield numbered(300)
            await anyio.sleep_forever()

        sources, seen = {"100": frames(100, 9), "200": as_async(frames(200, 9, (6, 10))), "300": stalled()}, []
        async with engine.multiplex(TRANSPOSE, sources, max_wait=0) as results:
            while sum(map(len, seen)) < 19:
                seen.append(checked(await anext(results)))
        return by_name(seen), results.errors

    pytest.importorskip("trio")
    assert anyio.run(main, backend="trio") == ({"100": [*range(9)], "200": [*range(9)], "300": [0]}, {})


def test_sizes_and_formats_mix_with_no_compiling_and_boxes_map_back_to_each(discrete):
    cv2 = pytest.importorskip("cv2")
    shrink = pipeline([{"op": "resize", "height": 8, "width": 8, "filter": "nearest"}], x={"format": "rgb"})
    pictures = {}

    def camera(name, height, width):
        for k in range(30):
            if name == "nv12":
                data = noise((height * 3 // 2, width + 2 * k), "uint8", k)
                pictures[name, k] = cv2.cvtColor(data, cv2.COLOR_YUV2RGB_NV12)
                yield clflow.Frame(data, height=height, width=width + 2 * k, format="nv12")
            else:
                pictures[name, k] = noise((height + k, width, 3), "uint8", k)
                yield pictures[name, k]

    def run_all(batch):
        sources = {name: camera(name, *size) for name, size in {"nv12": (24, 40), "a": (16, 16), "b": (31, 57)}.items()}
        with discrete.multiplex(shrink, sources, batch=batch, max_wait=0.001) as results:
            for result in results:
                for row, member in enumerate(result.members):
                    rgb = pictures.pop((member.name, member.index))
                    assert_same(result["output"][row], cv2.resize(rgb, (8, 8), interpolation=cv2.INTER_NEAREST))
                    box = result.geometry["output"].to_source([0, 0, 8, 8], item=row)
                    assert box.tolist() == pytest.approx([0, 0, *rgb.shape[1::-1]])
        assert pictures == {}
        return discrete.stats().plans

    before = discrete.stats().plans
    # One for each format, alone and as a part of a batch.
    assert run_all(7) == run_all(3) == run_all(1) <= before + 4


def test_a_frame_is_copied_once_and_only_the_rows_that_are_read(discrete, copies):
    cv2 = pytest.importorskip("cv2")
    shrink = pipeline([{"op": "resize", "height": 40, "width": 50}], x={"layout": "HW"})
    pictures = [noise((400, 1000), "uint8", seed) for seed in range(5)]
    delivered = 0
    with discrete.multiplex(shrink, {name: itertools.cycle(pictures) for name in "ab"}, batch=4) as results:
        for result in itertools.islice(results, 5000):
            for row, member in zip(result["output"], result.members):
                assert_same(row, cv2.resize(pictures[member.index % 5], (50, 40)))
                delivered += 1
            if copies.count(80 * 1000) > 60:
                break
    assert set(copies) == {400 * 1000, 80 * 1000}
    # One more is for the kernels' first launch.
    soon(lambda: len(copies) - 1 <= delivered + sum(results.dropped.values()))


def test_batches_of_every_length_use_the_same_memory(go):
    sources = {name: stalling([], go) for name in "abcdefgh"}
    with engine_in("device") as engine, engine.multiplex(TRANSPOSE, sources, batch=8, max_wait=0.005) as results:
        allocations = []
        for count in range(1, 9):
            results.add(str(count), frames(count, count, LARGE))
            while count:
                count -= len(checked(next(results), LARGE))
                allocations.append(engine.stats().allocations)
        go.set()
    assert allocations[-1] <= allocations[0] + 2


def test_views_pinned_arrays_and_device_arrays(discrete):
    def on_device():
        frame = cla.empty(discrete.queue, (6, 10), "int32")
        for each in frames(400, 8):
            frame.set(each)
            yield frame

    def pinned():
        for each in frames(300, 8):
            (frame := discrete.empty((6, 10), "int32"))[...] = each
            yield frame

    def spread(base, step):
        whole = np.zeros((6, 10 * step), np.int32)
        for whole[::-1, ::step] in frames(base, 8):
            yield whole[::-1, ::step]

    sources = {"100": spread(100, 1), "200": spread(200, 50), "300": pinned(), "400": on_device()}
    with discrete.multiplex(TRANSPOSE, sources, max_wait=NEVER, batch=4) as results:
        assert by_name(map(checked, results)) == {name: list(range(8)) for name in sources}


@pytest.mark.heavy
def test_results_on_the_device_from_a_kernel_stage_on_two_devices(engine):
    sources = {str(base): frames(base, 4, (8,)) for base in (100, 200)}
    with clflow.Engine([engine.device] * 2) as pair, pair.multiplex(SLOW_COPY, sources, on_device=True) as results:
        kept = [(result["output"].get(), result.members) for result in results]
    for rows, members in kept:
        assert_same(rows, [numbered(int(member.name) + member.index, (8,)) for member in members])
    assert sum(len(members) for _, members in kept) == 8


@pytest.mark.parametrize("join", [True, False])
def test_results_of_differing_sizes_go_in_separate_batches_unless_they_are_not_joined(engine, join):
    shapes, sizes = {"100": (6, 10), "200": (7, 12)}, []
    sources = {name: frames(int(name), 6, shape) for name, shape in shapes.items()}
    with engine.multiplex(TRANSPOSE, sources, max_wait=NEVER, join=join) as results:
        for result in results:
            sizes.append(len(result.members))
            for row, member in zip(result["output"], result.members, strict=True):
                assert_same(row, numbered(int(member.name) + member.index, shapes[member.name]).T)
    assert sizes == ([6, 6] if join else [12])


@pytest.mark.heavy
def test_a_batch_is_padded_to_its_largest_and_halved_if_that_does_not_join_it(engine):
    padded = pipeline([{"op": "pad_to", "match": "largest"}], x={"layout": "HWC"})
    items = {"a": noise((3, 9, 2), "int32"), "b": noise((7, 4, 2), "int32"), "c": noise((5, 5, 3), "int32")}
    with engine.multiplex(padded, {name: [items[name]] for name in "ab"}, max_wait=NEVER) as results:
        assert [result["output"].shape for result in results] == [(2, 7, 9, 2)]
    with engine.multiplex(padded, {name: [items[name]] for name in "ac"}, max_wait=NEVER) as results:
        found = {result.members[0].name: result["output"] for result in results}
    for name in "ac":
        assert_same(found[name], items[name][None])


def test_a_frame_that_gives_several_rows_needs_join_false(engine):
    flip, clip = pipeline([{"op": "flip", "axes": ["W"]}], x={"layout": "NHW"}), noise((2, 6, 10), "int32")
    with (
        engine.multiplex(flip, {"a": [clip]}) as results,
        pytest.raises(clflow.InputError, match=r"2 rows.*join=False"),
    ):
        next(results)
    with engine.multiplex(flip, {"a": [clip]}, join=False) as results:
        assert_same(next(results)["output"][0], clip[..., ::-1])


async def test_a_batch_waits_until_it_is_full_or_due_and_a_timeout_loses_nothing(engine, go):
    async with engine.multiplex(TRANSPOSE, {"100": stalling(frames(100, 2), go)}, batch=3, max_wait=NEVER) as results:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(results), 0.05)
        results.add("200", stalling(frames(200, 1), go))
        assert sorted(checked(await anext(results))) == [("100", 0), ("100", 1), ("200", 0)]
    # The wait counts from the frame's arrival, which may be before the block's first line.
    start = asyncio.get_running_loop().time()
    async with engine.multiplex(TRANSPOSE, {"100": stalling(frames(100, 1), go)}, max_wait=0.02) as results:
        assert checked(await anext(results)) == [("100", 0)]
        assert asyncio.get_running_loop().time() - start >= 0.02
        go.set()


def test_stalled_sources_leave_their_share_to_one_that_is_not(engine, go):
    sources = {"100": frames(100)} | {name: stalling([], go) for name in "abcdefg"}
    with engine.multiplex(TRANSPOSE, sources, batch=8, max_wait=NEVER) as results:
        assert by_name(map(checked, itertools.islice(results, 5))) == {"100": list(range(40))}
        go.set()


@pytest.mark.parametrize("overflow", ["wait", "drop_oldest"])
def test_a_fast_source_cannot_starve_a_slow_one(engine, overflow):
    """The slow one's frame is in the first batch that forms after it, though the fast ones always have more."""
    requests, taken = threading.Semaphore(0), threading.Semaphore(0)

    def slow():
        for frame in frames(900, 10):
            requests.acquire()
            yield frame
            taken.release()

    sources = {"100": frames(100), "200": frames(200), "900": slow()}
    with engine.multiplex(TRANSPOSE, sources, batch=4, overflow=overflow) as results:
        for index in range(10):
            requests.release()
            taken.acquire()
            # Up to `depth` batches had formed before it.
            assert any(("900", index) in checked(result) for result in itertools.islice(results, 4 + 1))


def test_each_source_overflows_in_its_own_way(engine):
    read = collections.Counter()

    def counted(base):
        for frame in frames(base, 200):
            read[base] += 1
            yield frame

    sources = {"100": counted(100), "500": counted(500)}
    with engine.multiplex(TRANSPOSE, sources, batch=4, overflow={"500": "drop_oldest"}) as results:
        soon(lambda: read[500] == 200)
        # Four batches, and what waits for the next.
        assert read[100] <= 4 * 4 + 5
        seen = by_name(map(checked, results))
    assert seen["100"] == list(range(200)) and results.dropped["100"] == 0
    assert seen["500"] == sorted(set(seen["500"])) and seen["500"][-1] == 199
    assert len(seen["500"]) + results.dropped["500"] == 200 and len(seen["500"]) < 30


async def test_frames_that_the_host_has_no_time_to_copy_are_dropped_before_the_copy(discrete, monkeypatch, kind):
    """Two slow copies go at once, and eight cameras have all their frames ready."""
    make, lock, counts = copies.make, threading.Lock(), collections.Counter()

    def slowly(*arguments, **options):
        if options.get("crowded"):
            copies.before_slow_work()
            with lock:
                counts.update(made=1, now=1)
                counts["most"] = max(counts["most"], counts["now"])
            time.sleep(0.02)
            with lock:
                counts["now"] -= 1
        make(*arguments, **options)

    monkeypatch.setattr("clflow.streaming.multiplex.copiers", workers.WorkerPool("clflow-worker", 2))
    monkeypatch.setattr(overload, "_LASTING_FRAMES", 10)
    monkeypatch.setattr(copies, "make", slowly)
    sources = {str(base): kind(frames(base, 40)) for base in range(100, 900, 100)}
    async with discrete.multiplex(TRANSPOSE, sources, overflow="drop_oldest") as results:
        seen = by_name([checked(result) async for result in results])
    assert counts["most"] <= 2 and counts["made"] < 8 * 40 // 2
    for name in sources:
        assert seen[name] == sorted(set(seen[name])) and len(seen[name]) + results.dropped[name] == 40
