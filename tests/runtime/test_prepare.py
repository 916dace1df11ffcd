"""Preparing, tuning and tracing."""

import collections
import itertools
import json

import numpy as np
import pytest

import clflow
from clflow.compiler.target import TUNINGS
from clflow.engine import executors_of
from clflow.runtime import prepare
from clflow.runtime.execution import compiling, trace
from clflow.runtime.opencl import binaries, private
from tests.support.common import assert_same, noise, pipeline
from tests.support.engines import TRANSPOSE, engine_in, numbered


async def test_prepare_builds_and_warms_without_counting_a_run():
    typed = pipeline([{"op": "transpose"}], x={"dtype": "int32", "shape": [6, 10]})
    async with clflow.Engine() as engine:
        for inputs in (None, (6, 10), {"x": [6, 10]}, numbered(0)):
            assert (await engine.prepare(typed, inputs)).outputs[0].type.shape == (10, 6)
        warm = engine.stats()
        assert (warm.runs, warm.builds, warm.kernel_launches) == (0, 1, 0)
        assert_same((await engine.run(typed, numbered(1)))["output"], numbered(1).T)
        assert (engine.stats().builds, engine.stats().allocations) == (1, warm.allocations)


@pytest.mark.parametrize("inputs", [None, (3, -1), (1 << 30, 1 << 30), {"y": (2, 2)}, (4,)])
def test_prepare_refuses_shapes_that_it_cannot_use(engine, inputs):
    with pytest.raises((clflow.InputError, clflow.PipelineError)):
        engine.prepare_sync(TRANSPOSE, inputs)


def test_tuning_remembers_the_winner_and_survives_a_corrupt_file(tmp_path, monkeypatch):
    monkeypatch.setenv("CLFLOW_CACHE_DIR", str(tmp_path))
    frame, tried, planned_with = noise((256, 320)), [], []
    measure, build = prepare.kernel_time, compiling.build_plan

    def rigged(executor, job, item, tuning):
        """The trials are real, but the second tuning is made the winner."""
        tried.append(tuning)
        assert measure(executor, job, item, tuning) > 0
        return 1 if tuning == TUNINGS[executor.resources.target.kind][1] else 2

    def noting(graph, request, target, **options):
        """Only a shape's own plan is tuned."""
        planned_with.extend([] if options["trace"] else [target.tuning])
        return build(graph, request, target, **options)

    monkeypatch.setattr(prepare, "kernel_time", rigged)
    monkeypatch.setattr(compiling, "build_plan", noting)

    def tuning_in_use(tune):
        with clflow.Engine() as engine:
            engine.prepare_sync(TRANSPOSE, frame, tune=tune)
            assert_same(engine.run_sync(TRANSPOSE, frame)["output"], frame.T)
            return TUNINGS[executors_of(engine)[0].resources.target.kind].index(planned_with[-1])

    assert tuning_in_use(tune=True) == 1 and len(set(tried)) >= 3
    tried.clear()
    assert tuning_in_use(tune=False) == tuning_in_use(tune=True) == 1 and tried == []
    (file,) = tmp_path.glob("tuning-*")
    for junk in (b"\xff\x00{", b'{"group": 0}'):
        file.write_bytes(junk)
        assert tuning_in_use(tune=False) == 0
    assert tuning_in_use(tune=True) == 1 and json.loads(file.read_bytes())["group"]


async def test_a_trace_has_one_track_per_queue_and_each_run_in_order(tmp_path):
    async with engine_in("device", profile=True, depth=1) as engine:
        await engine.prepare(TRANSPOSE, numbered(0, (100, 100)))
        async with engine.stream(TRANSPOSE, [numbered(0, (100, 100))] * 12) as results:
            assert len([result async for result in results]) == 12
    engine.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert list(tracks.values()) == ["upload", "compute 0", "compute 1", "download"]
    runs = collections.defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            runs[event["args"]["run"]].append(event)
    assert len(runs) == 12
    for spans in runs.values():
        assert [tracks[span["tid"]].split()[0] for span in spans] == ["upload", "compute", "download"]
        assert all(0 <= a["ts"] <= b["ts"] and a["dur"] >= 0 for a, b in itertools.pairwise(spans))


def test_a_trace_keeps_only_the_latest_commands(tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "MOST_SPANS", 5)
    with clflow.Engine(profile=True) as engine:
        for _ in range(20):
            engine.run_sync(TRANSPOSE, np.eye(3))
        engine.save_trace(tmp_path / "trace.json")
    assert sum(event["ph"] == "X" for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]) == 5


def test_a_trace_needs_profiling(engine, tmp_path):
    with pytest.raises(clflow.InputError, match="profile=True"):
        engine.save_trace(tmp_path / "trace.json")


def test_intels_programs_are_kept_on_disk_and_damaged_ones_are_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("CLFLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(binaries, "MOST_FILES", 2)
    new_program, from_source = private.new_program, []
    monkeypatch.setattr(
        private, "new_program", lambda *given: from_source.append(len(given) == 2) or new_program(*given)
    )

    def run(dtype="int32"):
        frame = noise((6, 10), dtype)
        with clflow.Engine() as engine:
            if not binaries.Binaries.of(engine.device.cl_device):
                pytest.skip("this driver has a cache of its own")
            assert_same(engine.run_sync(TRANSPOSE, frame)["output"], frame.T)
        return from_source.pop()

    assert [run(), run()] == [True, False]
    (file,) = (tmp_path / "programs").iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    assert [run(), run()] == [True, False]
    assert [run("uint8"), run("int16"), run("int16"), run()] == [True, True, False, True]
