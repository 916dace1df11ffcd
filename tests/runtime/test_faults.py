"""A failing device fails only the runs that it touches, and leaks nothing."""

import asyncio
import collections
import functools
import gc
import itertools
import threading
import traceback
from unittest import mock

import numpy as np
import pyopencl as cl
import pytest

import clflow
from clflow.engine import executors_of
from clflow.runtime.memory import copies
from clflow.runtime.opencl import private
from tests.support.common import assert_same, engine_with, noise, pipeline
from tests.support.engines import MODES, TRANSPOSE, assert_balanced, engine_in, gate, load, new_waiters, numbered, until

FUNCTIONS = ["Buffer", "create_image", "enqueue_copy", "enqueue_map_buffer", "enqueue_marker"]
CALLS = [
    *((cl, name) for name in (*FUNCTIONS, "enqueue_nd_range_kernel", "Kernel")),
    *((cl.Kernel, name) for name in ("set_arg", "_set_arg_buf", "get_work_group_info")),
    (private, "write_buffer"),
    (private, "read_buffer"),
    (cl.CommandQueue, "flush"),
    (cl.CommandQueue, "finish"),
    (cl.Event, "wait"),
    (cl.Event, "get_info"),
    (cl._Program, "_build"),
]
NO_MEMORY = cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE


class Faults:
    """Wraps the OpenCL calls that clflow makes. `rule(number, name)` gives the code to fail a call with, if any."""

    def __init__(self, monkeypatch):
        self.rule, self.seen, self.failed, self._lock = None, 0, [], threading.Lock()
        for owner, name in CALLS:
            monkeypatch.setattr(owner, name, self._wrap(name, getattr(owner, name)))

    def _wrap(self, name, real):
        def call(*arguments, **options):
            with self._lock:
                code = self.rule and self.rule(self.seen, name)
                self.seen += 1
            if code:
                self.failed.append(name)
                raise cl.RuntimeError(cl._cl._ErrorRecord(msg="injected", code=code, routine=name))
            return real(*arguments, **options)

        return call

    def arm(self, rule):
        self.rule, self.seen, self.failed = rule, 0, []


@pytest.fixture
def faults(monkeypatch):
    return Faults(monkeypatch)


def nth(position, code, number, name):
    return code if number == position else None


def each_call_in_turn(faults):
    """Rules that each fail one call. Each kind is counted by itself, as threads and polls call in any order."""

    def rule(kind, position, counter, _, name):
        return cl.status_code.OUT_OF_RESOURCES if name == kind and next(counter) == position else None

    for _, kind in CALLS:
        for position in itertools.count():
            yield functools.partial(rule, kind, position, itertools.count())
            if not faults.failed:
                break


BRANCHES = pipeline(
    [{"op": "to_image", "name": "image"}, {"op": "flip", "input": "x", "axes": ["H"], "name": "flipped"}],
    ["image", "flipped"],
    x={"layout": "NCHW"},
)
SOME_ROWS = pipeline([{"op": "slice", "axes": {"0": [None, None, 4]}}])


def run_branches(engine, seed):
    tensor = noise((1, 4, 80, 104), seed=seed)
    result = engine.run_sync(BRANCHES, tensor)
    assert_same(result["image"], tensor[0].transpose(1, 2, 0))
    assert_same(result["flipped"], tensor[:, :, ::-1])


def run_batch(engine, seed):
    frames = [numbered(seed + k) for k in range(3)]
    assert_same(engine.run_sync(TRANSPOSE, frames)["output"], np.stack(frames).swapaxes(1, 2))


def run_long_list(engine, seed):
    """It is uploaded in parts as they are copied. No helper takes any, so the calls are the same each time."""
    alone = {"cores": lambda: 2, "share_out": lambda tasks, _: [task() for task in tasks]}
    with mock.patch.multiple(copies, _SHARE_BYTES=200, _SENT_BYTES=1, GIL_BYTES=1, **alone):
        run_batch(engine, seed)


def run_some_rows(engine, seed):
    """They are uploaded as a rectangle."""
    x = noise((1200, 1024), "int32", seed)
    assert_same(engine.run_sync(SOME_ROWS, x)["output"], x[::4])


def run_stream(engine, seed):
    async def main():
        async with engine.stream(TRANSPOSE, [numbered(seed + k) for k in range(3)]) as results:
            outcomes = [(await asyncio.gather(anext(results), return_exceptions=True))[0] for _ in range(3)]
        failures = [each for each in outcomes if isinstance(each, BaseException)]
        for k, outcome in enumerate(outcomes):
            if isinstance(outcome, clflow.Result):
                assert_same(outcome["output"], numbered(seed + k).T)
        assert len(failures) <= 1
        # A failure's traceback holds this frame.
        del outcomes, outcome
        return failures

    for failure in asyncio.run(main()):
        raise failure


@pytest.mark.parametrize(
    ("mode", "work"),
    [
        *((mode, run_branches) for mode in MODES),
        *(("device", work) for work in (run_batch, run_long_list, run_some_rows, run_stream)),
    ],
)
@pytest.mark.parametrize("after", [0, 1 << 60], ids=["specialised", "general"])
def test_a_fault_at_each_call_in_turn_leaves_the_pools_balanced_and_the_next_run_right(mode, work, after, faults):
    hit, errors = collections.Counter(), 0
    with engine_with({**MODES[mode], "specialise_after": after}, depth=2) as engine:
        if work is run_some_rows:
            engine.prepare_sync(SOME_ROWS, np.empty((1200, 1024), "int32"))
        work(engine, 0)
        resources = executors_of(engine)[0].resources
        for position, rule in enumerate(each_call_in_turn(faults)):
            # Cold pools, so that allocations are among the calls. Planning has a test of its own.
            resources.trim()
            faults.arm(rule)
            try:
                work(engine, position)
            except clflow.DeviceError as error:
                assert faults.failed and "injected" in str(error)
                errors += 1
            faults.rule = None
            hit.update(faults.failed)
            gc.collect(1)
            assert_balanced(engine, faults.failed)
            work(engine, position + 1)
        assert_balanced(engine)
        resources.trim()
        assert (engine.stats().device_bytes, engine.stats().pinned_bytes) == (0, 0)
    assert hit.keys() >= {"Buffer", "set_arg", "enqueue_nd_range_kernel", "flush"}
    upload = "enqueue_copy" if work is run_some_rows else "write_buffer"
    assert hit.keys() >= ({"enqueue_copy"} if work is run_branches else {upload, "read_buffer"})
    # A blocking run's end is waited for. A stream's may all be polled, if the device is quick enough.
    assert "wait" in hit or (work is run_stream and "get_info" in hit)
    assert errors >= 6


def run_list_in_pieces(engine, seed):
    with mock.patch.multiple("clflow.runtime.execution.pieces", _WHOLE_BYTES=1, _PIECE_BYTES=1):
        run_batch(engine, seed)


@pytest.mark.parametrize("work", [run_stream, run_batch, run_list_in_pieces])
@pytest.mark.parametrize("after", [0, 1 << 60], ids=["specialised", "general"])
def test_an_error_that_is_kept_holds_no_result(work, after, faults):
    kept = []
    with engine_with({"memory": "device", "specialise_after": after}, depth=2) as engine:
        work(engine, 0)
        for position in range(30):
            faults.arm(functools.partial(nth, position, cl.status_code.OUT_OF_RESOURCES))
            try:
                work(engine, position)
            except clflow.DeviceError as error:
                kept.append(error)
        assert kept
        assert_balanced(engine)


def test_a_failure_says_where_it_came_from_and_spares_the_traceback_of_an_error_being_handled(faults):
    with engine_in("device") as engine:
        run_batch(engine, 0)
        faults.arm(lambda _, name: cl.status_code.OUT_OF_RESOURCES if name == "set_arg" else None)
        try:
            raise KeyError("the caller's own")
        except KeyError as own:
            with pytest.raises(clflow.DeviceError) as caught:
                run_batch(engine, 1)
            assert caught.value.__cause__.__context__ is own and own.__traceback__ and not hasattr(own, "__notes__")
    assert "set_arg(" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("call", ["_build", "Kernel", "get_work_group_info", "_set_arg_buf"])
def test_a_failed_build_is_a_device_error_and_is_not_remembered(call, faults):
    with clflow.Engine() as engine:
        faults.arm(lambda _, name: cl.status_code.OUT_OF_RESOURCES if name == call else None)
        for attempt in (engine.run_sync, engine.prepare_sync):
            with pytest.raises(clflow.DeviceError, match="injected"):
                attempt(TRANSPOSE, numbered(0))
        faults.rule = None
        assert_balanced(engine)
        assert_same(engine.run_sync(TRANSPOSE, numbered(1))["output"], numbered(1).T)


@pytest.mark.parametrize("call", ["Buffer", "write_buffer", "read_buffer", "enqueue_nd_range_kernel", "wait"])
def test_a_failed_allocation_trims_the_pools_and_is_tried_once_more(call, faults):
    """Drivers allocate lazily, so an enqueue or a wait may be what reports it."""
    with engine_in("device") as engine:
        engine.run_sync(TRANSPOSE, numbered(0, (100, 100)))
        idle = engine.stats().device_bytes
        faults.arm(lambda _, name: NO_MEMORY if name == call and not faults.failed else None)
        assert_same(engine.run_sync(TRANSPOSE, numbered(1))["output"], numbered(1).T)
        assert faults.failed == [call] and engine.stats().device_bytes < idle
        if call != "wait":
            faults.arm(lambda _, name: NO_MEMORY if name == call else None)
            with pytest.raises(clflow.DeviceError, match="ALLOCATION_FAILURE"):
                engine.run_sync(TRANSPOSE, numbered(1, (50, 50)))
            assert faults.failed == [call] * 2
        faults.rule = None
        assert_balanced(engine)


async def test_thousands_of_waiting_runs_may_fail_in_a_row():
    async with clflow.Engine(depth=1) as engine:
        await engine.run(TRANSPOSE, numbered(0))
        with gate(engine) as event:
            first = asyncio.create_task(engine.run(TRANSPOSE, numbered(0), wait_for=[event]))
            await until(lambda: load(engine))
            (failed := cl.UserEvent(engine.context)).set_status(-5)
            rest = [asyncio.create_task(engine.run(TRANSPOSE, numbered(0), wait_for=[failed])) for _ in range(2000)]
            await until(lambda: load(engine) == 2001)
        await first
        assert {type(error) for error in await asyncio.gather(*rest, return_exceptions=True)} == {clflow.DeviceError}


@pytest.mark.parametrize("first_call", ["an enqueue", "an allocation", "a build"])
async def test_after_a_lost_device_calls_fail_fast_and_the_default_engine_is_made_anew(first_call, faults):
    clflow.default_engine().close()
    with new_waiters() as waiters:
        await clflow.run(TRANSPOSE, numbered(0))
    lost = clflow.default_engine()
    if first_call == "an allocation":
        executors_of(lost)[0].resources.trim()
    frame = noise((3, 4), "uint8") if first_call == "a build" else numbered(0)
    faults.arm(lambda *_: cl.status_code.OUT_OF_RESOURCES)
    outcomes = await asyncio.gather(*(lost.run(TRANSPOSE, frame) for _ in range(20)), return_exceptions=True)
    assert {type(each) for each in outcomes} == {clflow.DeviceError}
    assert_balanced(lost)
    faults.arm(None)
    with pytest.raises(clflow.DeviceError, match="lost"):
        await lost.run(TRANSPOSE, numbered(0))
    assert faults.seen == 0
    assert_same((await clflow.run(TRANSPOSE, numbered(1)))["output"], numbered(1).T)
    assert clflow.default_engine() is not lost
    await until(lambda: not any(waiter.is_alive() for waiter in waiters))
    clflow.default_engine().close()


def test_the_other_devices_carry_on_when_one_is_lost(engine, faults):
    with clflow.Engine([engine.device, engine.device]) as pair:
        faults.arm(lambda *_: cl.status_code.OUT_OF_RESOURCES)
        with pytest.raises(clflow.DeviceError):
            pair.run_sync(TRANSPOSE, numbered(0))
        faults.rule = None
        assert [each.lost for each in executors_of(pair)] == [True, False]
        for number in range(4):
            assert_same(pair.run_sync(TRANSPOSE, numbered(number))["output"], numbered(number).T)
        assert pair.empty(3).shape == (3,)
