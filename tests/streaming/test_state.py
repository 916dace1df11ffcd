"""State equals a plain loop's, for each source."""

import asyncio
import collections
import gc
import itertools
import json
import pickle
import threading
import time
import weakref

import numpy as np
import pytest

import clflow
from tests.support.common import assert_same, noise
from tests.support.engines import MODES, assert_balanced, engine_in


def _described(initial=0, expression="past * 3 + x", state=None, **spec):
    """Whole numbers wrap round, so each result bears the mark of every frame before it, and of their order."""
    return {
        "inputs": {"frame": {"layout": "HW"}, "past": {"initial": initial, **spec}},
        "stages": [
            {"op": "flip", "axes": ["W"], "name": "flipped"},
            {"op": "map", "expression": expression, "name": "next"},
            {"op": "transpose", "name": "output"},
        ],
        "state": {"past": "next"} if state is None else state,
    }


MARKED = clflow.Pipeline.load(_described())


def _frame(source, index, shape=(6, 10)):
    return noise(shape, "int32", [source, index])


def _frames(source, count=None, pause=0, shape=(6, 10)):
    for index in itertools.islice(itertools.count(), count):
        time.sleep(pause)
        yield _frame(source, index, shape)


class _PlainLoops:
    """Checks each delivered result against a loop over the frames of its source that were delivered."""

    def __init__(self):
        self.past, self.seen = collections.defaultdict(int), collections.defaultdict(list)

    def check(self, source, index, output):
        self.past[source] = self.past[source] * 3 + _frame(source, index, output.shape[::-1])[:, ::-1]
        assert_same(output, self.past[source].T, (source, index))
        self.seen[source].append(index)

    def check_batch(self, batch):
        for member, row in zip(batch.members, batch["output"], strict=True):
            self.check(int(member.name), member.index, row)


@pytest.fixture(scope="module", params=MODES)
def each(request):
    with engine_in(request.param) as engine:
        yield engine
        gc.collect()
        assert_balanced(engine)


def test_a_stream_keeps_its_state_on_the_device(each):
    loops, before = _PlainLoops(), each.stats()
    with each.stream(MARKED, _frames(0, 40, shape=(60, 100))) as results:
        for result in results:
            loops.check(0, result.index, result["output"])
    after = each.stats()
    assert loops.seen[0] == [*range(40)]
    assert after.bytes_uploaded - before.bytes_uploaded < 41 * 24_000 * 1.1
    assert after.bytes_downloaded - before.bytes_downloaded <= 40 * 24_000


def test_a_bad_frame_leaves_the_state_as_it_was(each):
    frames, loops = [*_frames(0, 8)], _PlainLoops()
    frames[0], frames[3], frames[4], frames[6] = "no frame", noise((7, 7), "int32"), noise((2, 2, 2)), [frames[6]]
    failed = []
    with each.stream(MARKED, frames) as results:
        for index in range(8):
            try:
                result = next(results)
            except clflow.InputError:
                failed.append(index)
            else:
                loops.check(0, result.index, result["output"])
    assert failed == [0, 3, 4, 6]


def test_a_dropped_frame_leaves_the_state_as_it_was(each):
    loops = _PlainLoops()
    with each.stream(MARKED, _frames(0, 300, pause=0.0002), overflow="drop_oldest") as results:
        for result in results:
            loops.check(0, result.index, result["output"])
            time.sleep(0.004)
    assert loops.seen[0][-1] == 299 and 0 < results.dropped == 300 - len(loops.seen[0])


async def test_cancelled_waits_and_streams_side_by_side(each):
    loops = _PlainLoops()

    async def follow(source):
        async with each.stream(MARKED, _frames(source)) as results:
            while len(loops.seen[source]) < 30:
                try:
                    async with asyncio.timeout(len(loops.seen[source]) % 3 * 1e-4 + np.random.random() * 1e-3):
                        result = await anext(results)
                except TimeoutError:
                    continue
                loops.check(source, result.index, result["output"])

    await asyncio.gather(*map(follow, range(3)))
    assert list(loops.seen.values()) == [[*range(30)]] * 3


@pytest.mark.parametrize("overflow", ["wait", "drop_oldest"])
def test_each_source_of_a_multiplex_has_its_own(each, overflow):
    counts, loops, sizes = [40, 5, 25, 60, 1], _PlainLoops(), set()
    sources = {str(at): _frames(at, count, pause=at % 2 * 0.0005) for at, count in enumerate(counts)}
    with each.multiplex(MARKED, sources, batch=3, overflow=overflow) as batches:
        for batch in batches:
            loops.check_batch(batch)
            sizes.add(len(batch.members))
    assert max(sizes) > 1 and batches.errors == {}
    assert [len(loops.seen[at]) + batches.dropped[str(at)] for at in range(5)] == counts
    assert overflow == "drop_oldest" or not any(batches.dropped.values())


def test_a_source_that_comes_again_starts_afresh(each):
    loops, returns = _PlainLoops(), 0
    with each.multiplex(MARKED, {"0": _frames(0), "1": _frames(1, shape=(3, 20))}, join=False) as batches:
        for number, batch in zip(range(90), batches):
            if any((member.name, member.index) == ("1", 0) for member in batch.members):
                loops.past[1], returns = 0, returns + 1
            loops.check_batch(batch)
            if number % 20 == 19:
                batches.remove("1")
                batches.add("1", _frames(1, shape=(3 + number, 20)))
    assert returns > 1 and loops.seen[0] == [*range(len(loops.seen[0]))]


@pytest.mark.parametrize("others", [0, 2])
def test_a_frame_that_does_not_fit_its_state_ends_only_its_source(each, others):
    changing = itertools.chain(_frames(9, 3), _frames(9, 5, shape=(8, 8)))
    sources, loops = {"9": changing, "8": iter([])} | {str(at): _frames(at, 12) for at in range(others)}, _PlainLoops()
    with each.multiplex(MARKED, sources, join=False) as batches:
        for batch in batches:
            assert batch.members and not batch.errors
            loops.check_batch(batch)
    assert loops.seen == {9: [0, 1, 2]} | {at: [*range(12)] for at in range(others)}
    assert [(name, error.item) for name, error in batches.errors.items()] == [("9", 3)]


def test_state_goes_with_its_source(each):
    go = threading.Event()

    def stalling():
        yield from _frames(0, 3)
        go.wait()

    try:
        with each.multiplex(MARKED, {"0": stalling(), "1": _frames(1, 3)}, keep_open=True) as batches:
            delivered = 0
            while delivered < 6:
                delivered += len(next(batches).members)
            batches.remove("0")
            gc.collect()
            assert_balanced(each)
            go.set()
    finally:
        go.set()


def test_a_multiplex_keeps_a_failed_sources_error_and_none_of_its_frames(engine):
    frames = []

    def failing():
        frame = _frame(0, 0)
        frames.append(weakref.ref(frame))
        yield frame
        raise OSError("unplugged")

    with engine.multiplex(MARKED, {"0": failing(), "1": _frames(1, 2)}) as batches:
        collections.deque(batches, 0)
        gc.collect()
        assert str(batches.errors["0"]) == "unplugged" and frames[0]() is None
        batches.remove("0")
        assert batches.errors == {}


def test_a_lone_run_takes_the_initial_value_unless_it_is_given_another(engine):
    x, pipeline = _frame(0, 0), clflow.Pipeline.load(_described(7))
    for _ in range(2):
        assert_same(engine.run_sync(pipeline, x)["output"], (x[:, ::-1] + 21).T)
    assert_same(engine.run_sync(pipeline, {"frame": x, "past": x})["output"], (x[:, ::-1] + x * 3).T)
    assert_same(engine.run_sync(pipeline, [x, x])["output"], np.stack([(x[:, ::-1] + 21).T] * 2))
    assert pipeline.infer((4, 5))["output"].shape == (5, 4)


def _outputs(engine, described, frames):
    with engine.stream(described, frames) as results:
        return [result["output"] for result in results]


def test_the_first_value_from_a_stage_has_the_dtype_of_the_next(engine):
    frames = [noise((6, 10), "uint8", seed) for seed in range(4)]
    past = frames[0][:, ::-1].astype("float32")
    for frame, found in zip(frames, _outputs(engine, _described("flipped", "(past + x) * 0.25"), frames), strict=True):
        past = (past + frame[:, ::-1]) * 0.25
        assert_same(found, past.T)


def test_the_frame_before_a_count_and_a_filter_of_the_state(engine):
    described = {
        "inputs": {
            "frame": {"layout": "HW"},
            "before": {"initial": "frame"},
            "count": {"initial": 0},
            "trail": {"initial": 0, "layout": "HW", "dtype": "int32"},
        },
        "stages": [
            {"op": "map", "expression": "count + 1", "name": "counted"},
            {"op": "flip", "input": "trail", "axes": ["H"]},
            {"op": "map", "expression": "x + frame - before", "name": "moved"},
            {"op": "map", "expression": "x + count", "name": "output"},
        ],
        "state": {"before": "frame", "count": "counted", "trail": "moved"},
    }
    frames, trail = [*_frames(0, 4)], np.zeros((6, 10), "int32")
    for count, found in enumerate(_outputs(engine, described, frames)):
        trail = trail[::-1] + frames[count] - frames[max(count - 1, 0)]
        assert_same(found, trail.astype("int64") + count)
    assert count == 3


def test_state_is_saved():
    assert clflow.Pipeline.load(json.loads(MARKED.to_json())) == pickle.loads(pickle.dumps(MARKED)) == MARKED
    assert json.loads(MARKED.to_json())["state"] == {"past": "next"}


@pytest.mark.parametrize(
    ("described", "message"),
    [
        (_described(state={"pats": "next"}), "no input is named 'pats'; did you mean 'past'"),
        (_described(state={"past": "nxt"}), "no input or stage is named 'nxt'"),
        (_described(state={}), "not in the pipeline's `state`"),
        (_described(None), "give its `initial`"),
        (_described("output"), "worked out from the input itself"),
        (_described("past"), "worked out from the input itself"),
        (_described(state={"past": "next", "frame": "next"}), "leaves none for the frames"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(described, message):
    with pytest.raises(clflow.PipelineError, match=message):
        clflow.Pipeline.load(described)


def test_a_next_value_that_the_input_could_not_take_is_refused_at_the_first_frame(engine):
    with pytest.raises(clflow.InputError, match=r"state 'past'.*it is float32, but the input is int32"):
        engine.run_sync(_described(0, "float32(past) + float32(x)", dtype="int32"), _frame(0, 0))
