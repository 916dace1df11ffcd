"""Exits, Ctrl-C, forks, and caches that are read-only, corrupt or shared. No hang, no abort."""

import os
import signal
import sys

import pytest

import clflow
from tests.support.common import assert_same
from tests.support.engines import TRANSPOSE, finish_script, load, numbered, run_script, start_script

RIGHT = "print((clflow.run_sync(T, x)['output'] == x.T).all(), flush=True)\n"
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


def with_home(home):
    return {name: value for name, value in os.environ.items() if "CACHE" not in name} | {"HOME": str(home)}


def test_exit_with_runs_streams_and_builds_in_flight():
    child = start_script("""
        import asyncio, itertools, threading
        from tests.support.engines import SLOW_COPY

        async def main():
            clflow.run_sync(SLOW_COPY, x)
            streams = [clflow.stream(each, itertools.repeat(x), overflow="drop_oldest") for each in (SLOW_COPY, T)]
            for stream in streams:
                await stream.__aenter__()
            tasks = [asyncio.create_task(clflow.run(SLOW_COPY, x)) for _ in range(50)]
            await anext(streams[0])
            tasks.append(asyncio.create_task(clflow.run(T, x.astype("uint8"))))
            await asyncio.sleep(0.01)
            sys.exit(3)

        asyncio.run(main())
    """)
    assert finish_script(child, status=3) == ("", "")


def test_threads_and_exit_handlers_may_run_after_the_main_thread_ends():
    output = run_script("""
        import asyncio, atexit, threading

        def late():
            print((asyncio.run(clflow.run(T, x))["output"] == x.T).all())

        atexit.register(late)
        threading.Thread(target=lambda: (threading.main_thread().join(), late())).start()
    """)
    assert output.split() == ["True", "True"]


@posix
@pytest.mark.parametrize("style", ["sync", "stream"])
def test_ctrl_c_with_work_in_flight(style):
    child = start_script(f"""
        import asyncio, itertools
        from tests.support.engines import SLOW_COPY

        def sync():
            with clflow.Engine() as engine:
                for number in itertools.count():
                    engine.run_sync(SLOW_COPY, [x] * 8)
                    number or print("busy", flush=True)

        async def stream():
            async with clflow.Engine() as engine, engine.stream(SLOW_COPY, itertools.repeat(x)) as results:
                async for result in results:
                    result.index or print("busy", flush=True)

        sync() if {style == "sync"} else asyncio.run(stream())
    """)
    assert child.stdout.readline() == "busy\n"
    child.send_signal(signal.SIGINT)
    assert finish_script(child, status=-signal.SIGINT)[1].strip().endswith("KeyboardInterrupt")


def test_an_interrupt_at_any_call_of_a_run_leaves_an_engine_that_works_and_closes():
    """Python delivers Ctrl-C as a function begins, which is where a trace function is called."""

    def interrupt(frame, event, _):
        nonlocal countdown
        if "clflow" in frame.f_globals["__name__"] and frame.f_code.co_name not in ("__del__", "give", "<genexpr>"):
            countdown -= 1
            if countdown == 0:
                raise KeyboardInterrupt

    with clflow.Engine(depth=1) as engine:
        engine.run_sync(TRANSPOSE, numbered(0))
        tracer = sys.gettrace()
        for position in range(1, 500):
            countdown = position
            sys.settrace(interrupt)
            try:
                engine.run_sync(TRANSPOSE, numbered(0))
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(tracer)
            assert_same(engine.run_sync(TRANSPOSE, numbered(position))["output"], numbered(position).T)
        assert 15 < position < 499
        assert load(engine) == 0


@posix
def test_fork_works_before_the_first_run_and_is_refused_after_it():
    output = run_script("""
        import asyncio, ctypes

        def in_child(work):
            if os.fork() == 0:
                work()
                sys.exit(0)
            print(os.wait()[1], flush=True)

        def right():
            print((asyncio.run(clflow.run(T, x))["output"] == x.T).all(), flush=True)

        def refused():
            fresh = lambda: clflow.Engine().run_sync(T, x)
            for call in (right, lambda: engine.run_sync(T, x), fresh, clflow.devices, lambda: engine.empty(1)):
                try:
                    call()
                except clflow.DeviceError as error:
                    print("spawn" in str(error), flush=True)
            engine.close()
            # Python shuts down in full. The driver's own exit handlers come later, and may wait for a lock that one
            # of the parent's threads held.
            if hasattr(libc := ctypes.CDLL(None), "on_exit"):
                libc.on_exit(libc._exit, None)

        engine = clflow.Engine()
        in_child(right)
        right()
        kept = engine.run_sync(T, x, on_device=True)
        in_child(refused)
        right()
        engine.close()
    """)
    assert output.split() == ["True", "0", "True", *["True"] * 5, "0", "True"]


def test_a_home_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    source = f"{RIGHT}clflow.default_engine().prepare_sync(T, x, tune=True)\n{RIGHT}"
    assert finish_script(start_script(source, with_home(tmp_path / "file" / "home"))) == ("True\nTrue", "")


def test_several_processes_on_one_cold_cache_and_then_on_a_corrupt_one(tmp_path):
    source = f"clflow.default_engine().prepare_sync(T, x, tune=True)\n{RIGHT}"
    for child in [start_script(source, with_home(tmp_path)) for _ in range(3)]:
        assert finish_script(child)[0] == "True"
    files = [path for path in (tmp_path / ".cache").rglob("*") if path.is_file()]
    assert any(path.name.startswith("tuning") for path in files)
    for damage in (lambda data: data[: len(data) // 2], lambda data: b"\xff junk" * 50):
        for path in [path for path in (tmp_path / ".cache").rglob("*") if path.is_file()]:
            path.write_bytes(damage(path.read_bytes()))
        assert run_script(source, with_home(tmp_path)) == "True"
