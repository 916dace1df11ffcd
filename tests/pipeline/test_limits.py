"""Past a limit comes a refusal, not a large allocation. Up to it, work grows only in step with the pipeline."""

import json
import random
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import clflow
from clflow import Pipeline, limits
from clflow.compiler.target import Target
from clflow.pipeline.inference import signatures
from clflow.pipeline.model import graph_for
from clflow.planner.build import build_plan
from clflow.planner.parts import Request
from tests.support.common import ROOT, assert_same, pipeline
from tests.support.mutating import random_rearrange
from tests.support.oclgrind import run_under_oclgrind

FLIP = {"op": "flip", "axes": 0}


def described(stages, **spec):
    return {"inputs": {"x": spec}, "stages": stages}


def holding_itself():
    stages = []
    stages.append(stages)
    return described(stages)


def plan(data, shape, **options):
    loaded = Pipeline.load(data)
    found = signatures(loaded.inputs, shape)
    return build_plan(graph_for(loaded, found), Request(tuple(found.items())), Target(), **options)


TALL, WIDE = ({"op": "resize", "height": height, "width": 65537 - height} for height in (65536, 1))
PAST_A_LIMIT = {
    "stages": (lambda: described([FLIP] * (limits.STAGES + 1)), "the limit is 4,096"),
    "inputs": (lambda: {"inputs": {str(n): {} for n in range(257)}, "stages": [FLIP]}, "the limit is 256"),
    "operands": (lambda: described([{"op": "concat", "inputs": ["x"] * 4000, "axis": 0}] * 5), "limit is 16,384"),
    "values": (lambda: described([0] * 300_000), "more values than the limit of 262,144"),
    "wrong stages": (lambda: described([0] * 200_000), "stage"),
    "wrong sizes": (lambda: described([FLIP], shape=[-1] * 200_000), "input 'x': shape"),
    "entries": (lambda: described([FLIP | {str(n): 0 for n in range(2000)}]), "the limit is 1,024"),
    "a loop": (holding_itself, "more values than the limit"),
    "name": (lambda: described([FLIP | {"name": "n" * 201}]), "the limit of 200 characters"),
    "pattern": (lambda: described([{"op": "rearrange", "pattern": "(" * 501}]), "the limit of 500 characters"),
    "channels": (lambda: described([{"op": "normalize", "mean": [0] * 65537}]), "the limit is 65,536"),
    "rank": (lambda: described([{"op": "reshape", "shape": [1] * 9}]), "the limit is 8"),
    "bytes": (lambda: described([{"op": "pad", "axes": {0: [2**35, 2**35]}}]), "the limit is 68,719,476,736"),
    "doubling": (
        lambda: described(
            [FLIP | {"name": "0"}]
            + [{"op": "concat", "inputs": [str(n)] * 2, "axis": 0, "name": str(n + 1)} for n in range(100)]
        ),
        "the limit is 68,719,476,736",
    ),
    "side": (lambda: described([TALL | {"width": 65537}], layout="HW"), "must be at most 65,536"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_a_limit_refuses_in_little_memory(case):
    make, message = PAST_A_LIMIT[case]
    data = make()
    Pipeline.preset("letterbox")
    tracemalloc.start()
    try:
        with pytest.raises(clflow.PipelineError, match=re.escape(message)):
            plan(data, (2, 2))
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_resize_tables_are_limited_over_the_whole_pipeline():
    stages = [stage | {"filter": "nearest"} for stage in (TALL, WIDE)] * 1000
    with pytest.raises(clflow.PipelineError, match=r"stage 64 \(resize\): the resize tables so far pass the limit"):
        plan(described(stages, layout="HW"), (2, 2))


def test_the_manual_states_every_limit():
    page = (ROOT / "docs" / "limits.md").read_text(encoding="utf-8")
    for name, value in vars(limits).items():
        if name.isupper():
            assert re.search(rf"\| {value:,}\b.*`{name}`", page), name


@pytest.mark.parametrize("far", [2**15, 2**31, 2**34])
def test_indices_stay_right_through_huge_tensors_that_are_never_stored(engine, far):
    x = np.uint8([1, 2, 3])
    # Each round keeps the middle element, between two of the fill.
    pad, pick = {"op": "pad", "axes": {0: [far - 1, far]}, "fill": 9}, {"op": "slice", "axes": {0: [0, None, far]}}
    assert_same(engine.run_sync(pipeline([pad, pick] * 3), x)["output"], np.uint8([9, 2, 9]))
    assert_same(engine.run_sync(pipeline([pick] * 6), x)["output"], np.uint8([1]))
    assert_same(engine.run_sync(pipeline([pad, pick, pick, pick, pad, pick]), x[:1])["output"], np.uint8([9, 9]))


def _chain(count):
    cycle = [
        {"op": "pad", "axes": {"H": [1, 1]}},
        {"op": "transpose"},
        {"op": "normalize", "scale": 2},
        {"op": "slice", "axes": {"H": [1, -1]}},
        {"op": "flip", "axes": "W"},
    ]
    return described(cycle * (count // 5), layout="CHW")


def _fan(count):
    stages = [FLIP | {"input": "x", "name": f"s{n}"} for n in range(count)]
    return described(stages) | {"outputs": [stage["name"] for stage in stages]}


def _ladder(count):
    blits = [
        {"op": "blit", "input": "x", "into": f"s{n}", "size": [1, 2, 2], "name": f"s{n + 1}"} for n in range(count)
    ]
    return described([FLIP | {"name": "s0"}, *blits])


def _lines_run(function):
    """Lines rather than calls, so that a loop with no call in it counts too."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize(("make", "fuse"), [(_chain, True), (_chain, False), (_fan, True), (_ladder, True)])
def test_planning_is_linear_in_the_stages(make, fuse):
    plan(make(10), (3, 8, 8))
    short, long = (_lines_run(lambda count=count: plan(make(count), (3, 8, 8), fuse=fuse)) for count in (250, 1000))
    assert long < 4.4 * short


def test_the_longest_pipeline_plans_without_deep_recursion():
    assert plan(_chain(limits.STAGES), (3, 8, 8)).outputs[0].type.shape == (3, 8, 8)


def test_patterns_mean_what_they_do_to_einops():
    einops = pytest.importorskip("einops")
    accepted = 0
    for seed in range(1500):
        stage, shape = random_rearrange(random.Random(seed))
        try:
            ours = Pipeline.load(described([stage])).infer(shape)["output"].shape
        except clflow.PipelineError:
            ours = None
        try:
            theirs = einops.rearrange(np.zeros(shape), stage["pattern"], **stage["sizes"]).shape
        except (einops.EinopsError, ValueError, ZeroDivisionError):
            theirs = None
        if max(len(shape), len(theirs or ())) <= limits.RANK:
            assert ours == theirs, (stage, shape)
        accepted += ours is not None
    assert 500 < accepted < 1200


def _fuzz(*arguments):
    pytest.importorskip("resource")
    pytest.importorskip("psutil")
    command = [sys.executable, "-m", "tests.support.fuzzing", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize("count", [2000, pytest.param(20_000, marks=[pytest.mark.heavy, pytest.mark.exhaustive])])
def test_damaged_files_raise_only_clflows_errors(count):
    report = _fuzz("--count", str(count), "--seed", str(count))
    assert min(report[outcome] for outcome in ("refused at load", "refused at planning", "planned")) > count // 20


@pytest.mark.heavy
def test_damaged_files_that_are_accepted_run_clean_under_oclgrind():
    run_under_oclgrind("tests.support.fuzzing", "--run", "--count", "90")
