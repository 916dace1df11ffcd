"""What OpenCL demands but lenient drivers forgive, and pyopencl without its private names."""

import threading

import numpy as np
import pyopencl as cl
import pytest

import clflow
from clflow.engine import executors_of
from clflow.runtime.memory import host_pool
from tests.support.common import assert_same, noise, pipeline
from tests.support.engines import TRANSPOSE, engine_in, numbered, run_script


async def test_a_polled_run_is_waited_for_before_its_result_is_given(engine, monkeypatch):
    waited, wait = [], cl.Event.wait
    monkeypatch.setattr(cl.Event, "wait", lambda event: waited.append(threading.get_ident()) or wait(event))
    monkeypatch.setattr("clflow.runtime.execution.dispatch._POLL_SECONDS", 60)
    await engine.run(TRANSPOSE, numbered(0))
    waited.clear()
    assert_same((await engine.run(TRANSPOSE, numbered(1)))["output"], numbered(1).T)
    assert waited == [threading.get_ident()]


def test_no_kernel_uses_shared_memory_while_it_is_downloaded():
    stages = [{"op": "transpose", "name": "first"}, {"op": "flip", "axes": [0], "name": "second"}]
    with engine_in("shared") as engine:
        steps = engine.prepare_sync(pipeline(stages, ["first", "second"]), numbered(0, (200, 200))).steps
    download = next(at for at, step in enumerate(steps) if step.kind == "download")
    (reader,) = (step for step in steps if step.kernel and steps[download].reads[0] in step.reads)
    assert reader.queue != steps[download].queue and download in reader.waits


def test_a_cpu_driver_that_keeps_copies_of_host_memory_still_gives_right_values(monkeypatch):
    real, flags = cl.Buffer, cl.mem_flags

    def copying(context, given, size=0, hostbuf=None):
        if given & flags.USE_HOST_PTR:
            given = given & ~flags.USE_HOST_PTR | flags.COPY_HOST_PTR
        return real(context, given, size, hostbuf)

    monkeypatch.setattr(cl, "Buffer", copying)
    with clflow.Engine() as engine:
        for number, shape in enumerate([(6, 10), (256, 256)] * 2):
            assert_same(engine.run_sync(TRANSPOSE, numbered(number, shape))["output"], numbered(number, shape).T)


@pytest.mark.parametrize(("second", "wrapped"), [(0, 1), (100, 1), (200, 1), (300, 2)])
def test_inputs_that_overlap_never_get_two_buffers_over_the_same_memory(engine, second, wrapped, copies):
    if executors_of(engine)[0].resources.target.memory != "host":
        pytest.skip("only a CPU device works on ordinary memory")
    store = noise(500 * 256 + 32, "int32")
    # Each row starts 16 bytes past an aligned address, so even neighbours would share the bytes below it.
    rows = store[(16 - store.ctypes.data) % 128 // 4 :][: 500 * 256].reshape(500, 256)
    inputs = {"a": rows[:200], "b": rows[second:][:200]}
    joined = engine.run_sync(pipeline([{"op": "concat", "inputs": ["a", "b"], "axis": 0}], a={}, b={}), inputs)
    assert_same(joined["output"], np.concatenate(list(inputs.values())))
    assert len(copies) == 2 - wrapped


def test_the_public_calls_stand_in_for_private_names_that_are_gone():
    script = """
        import importlib, inspect, warnings
        from unittest import mock
        import pyopencl as cl
        from clflow.runtime.opencl import private
        warnings.simplefilter("ignore")
        with mock.patch.object(cl, "_cl", None), mock.patch("inspect.signature", lambda _: inspect.Signature()):
            importlib.reload(private)
        del cl._Program, cl.Kernel._set_arg_buf
        from tests.support.engines import engine_in
        with engine_in("device") as engine:
            there = engine.run_sync(T, x, on_device=True)["output"]
            print((engine.run_sync(T, x)["output"] == x.T).all(), (there.get() == x.T).all())
        print(private.write_buffer.__module__ == private.read_buffer.__module__ == private.__name__)
    """
    assert run_script(script).split() == ["True"] * 3


def test_runs_of_one_shape_make_no_new_buffers_over_their_blocks(monkeypatch):
    made, original = [], host_pool.buffer_over
    monkeypatch.setattr(host_pool, "buffer_over", lambda *arguments: made.append(0) or original(*arguments))
    with engine_in("shared") as engine:
        engine.prepare_sync(TRANSPOSE, numbered(0))
        for number in range(20):
            assert_same(engine.run_sync(TRANSPOSE, numbered(number))["output"], numbered(number).T)
    assert 0 < len(made) <= 4
