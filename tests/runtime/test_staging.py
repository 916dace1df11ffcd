"""Copies that several threads share, and their turns at pinning memory."""

import contextlib
import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import numpy as np
import pytest

from clflow.engine import executors_of
from clflow.runtime.execution import executor
from clflow.runtime.memory import host_pool, shared_copies
from clflow.runtime.opencl import private
from clflow.util import workers
from tests.support.common import assert_same, engine_with, noise
from tests.support.engines import TRANSPOSE, assert_balanced


@pytest.fixture
def idle_helpers(monkeypatch):
    monkeypatch.setattr(workers, "_helpers", [])


def test_copies_do_not_wait_for_threads_that_are_busy(idle_helpers):
    go, done = threading.Event(), []
    for _ in range(8):
        workers.ask_for_help(partial(go.wait, 60), threading.RLock())
    shared_copies.share_out([partial(done.append, number) for number in range(9)], 4)
    go.set()
    assert done == [*range(9)]


def test_a_helpers_error_reaches_the_caller_and_the_helper_goes_on(idle_helpers):
    caller, began, helpers = threading.current_thread(), threading.Barrier(2, timeout=60), set()

    def copy():
        began.wait()
        if threading.current_thread() is not caller:
            helpers.add(threading.current_thread())
            raise MemoryError

    for _ in range(20):
        with pytest.raises(MemoryError):
            shared_copies.share_out([copy, copy], 2)
    assert len(helpers) == 1


def test_an_error_is_raised_only_once_the_other_copies_are_over(idle_helpers):
    caller, began, ended = threading.current_thread(), threading.Barrier(2, timeout=60), threading.Event()

    def copy():
        began.wait()
        if threading.current_thread() is caller:
            raise MemoryError
        # This outlasts the error.
        ended.wait(0.05)
        ended.set()

    with pytest.raises(MemoryError):
        shared_copies.share_out([copy, copy], 2)
    assert ended.is_set()


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs a signal for one thread")
def test_ctrl_c_is_raised_only_once_the_other_copies_are_over(idle_helpers):
    caller, began, ended = threading.current_thread(), threading.Barrier(2, timeout=60), threading.Event()

    def copy():
        began.wait()
        if threading.current_thread() is not caller:
            # By then, the caller is waiting for this thread.
            time.sleep(0.05)
            signal.pthread_kill(caller.ident, signal.SIGINT)
            time.sleep(0.05)
            ended.set()

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            shared_copies.share_out([copy, copy], 2)
    finally:
        signal.signal(signal.SIGINT, before)
    assert ended.is_set()


async def test_a_streams_lists_of_large_frames_are_staged_before_the_source_goes_on():
    frames = noise((3, 4, 500, 600), "int32")

    def lists():
        reused = np.empty_like(frames[0])
        for each in frames:
            reused[:] = each
            yield list(reused)

    with engine_with({"memory": "device", "specialise_after": 0}) as engine:
        async with engine.stream(TRANSPOSE, lists()) as results:
            actual = np.stack([result["output"].copy() async for result in results])
        assert_same(actual, frames.swapaxes(2, 3))
        # Each frame was a run of its own.
        assert engine.stats().kernel_launches == 12
        del results
        assert_balanced(engine)


@pytest.mark.parametrize("seed", range(20))
def test_a_stretch_is_sent_once_and_only_when_it_is_all_copied(seed):
    rng = np.random.default_rng(seed)
    # The last item is empty, and others have several parts.
    edges = np.cumsum([0, *rng.integers(0, 5, 12), 0]).tolist()
    block, parts, sent = np.zeros(edges[-1], int), [], []

    def copy(first, stop, pause):
        time.sleep(pause)
        block[first:stop] += 1

    for start, stop in itertools.pairwise(edges):
        for first in range(start, max(stop, start + 1)):
            parts.append(
                shared_copies.Part(start << 20, partial(copy, first, min(first + 1, stop), rng.random() / 999))
            )
    shared_copies.send_as_copied(parts, edges[-1] << 20, lambda a, b: sent.append((a, block[a >> 20 : b >> 20].copy())))
    assert [start >> 20 for start, _ in sent] == np.cumsum([0, *(len(each) for _, each in sent[:-1])]).tolist()
    assert np.concatenate([each for _, each in sent]).tolist() == [1] * edges[-1]
    assert all(len(each) for _, each in sent)


async def test_a_long_list_is_uploaded_while_it_is_copied(monkeypatch):
    pictures = [noise((1100 + 70 * at, 2200 - 33 * at), "int16", at) for at in range(7)]
    uploads, write = [], private.write_buffer
    monkeypatch.setattr(private, "write_buffer", lambda *each: uploads.append(each[2].nbytes) or write(*each))
    # With its helpers busy, the sender makes every copy itself.
    monkeypatch.setattr(shared_copies, "cores", lambda: 2)
    monkeypatch.setattr(shared_copies, "ask_for_help", lambda *_: None)
    with engine_with({"memory": "device"}) as engine:
        result = await engine.run(TRANSPOSE, pictures, join=False)
        assert engine.stats().kernel_launches == 1
    for actual, picture in zip(result["output"], pictures, strict=True):
        assert_same(actual, picture.T)
    assert sum(size > 1 << 20 for size in uploads) >= 4


def test_a_thread_that_waited_its_turn_to_pin_takes_a_block_that_came_back_meanwhile(monkeypatch):
    size, pinning, waiting, go = 1 << 20, threading.Event(), threading.Semaphore(0), threading.Event()

    def slowly(queue, nbytes, real=host_pool.new_pinned):
        pinning.set()
        assert go.wait(60)
        return real(queue, nbytes)

    with engine_with({"memory": "device"}) as engine, ThreadPoolExecutor(2) as threads:
        engine.run_sync(TRANSPOSE, np.zeros((2, 2)))
        pool = executors_of(engine)[0].resources.host
        held, before = pool.take(size, True), pool.allocations

        @contextlib.contextmanager
        def noted(key, real=pool._pinning.holding):
            waiting.release()
            with real(key):
                yield

        monkeypatch.setattr(host_pool, "new_pinned", slowly)
        monkeypatch.setattr(pool._pinning, "holding", noted)
        first = threads.submit(pool.take, size, True)
        assert pinning.wait(60)
        second = threads.submit(pool.take, size, True)
        assert waiting.acquire(timeout=60) and waiting.acquire(timeout=60)
        pool.give(held)
        go.set()
        assert second.result() is held and first.result() is not held
        assert pool.allocations == before + 1


@pytest.mark.parametrize("coming_back", [False, True])
def test_pinning_pauses_for_longer_while_blocks_come_back(coming_back, monkeypatch):
    size = 1 << 20
    monkeypatch.setattr(host_pool, "_LONG_PAUSE", 30)
    with engine_with({"memory": "device"}) as engine, ThreadPoolExecutor(1) as threads:
        engine.run_sync(TRANSPOSE, np.zeros((2, 2)))
        pool = executors_of(engine)[0].resources.host
        held = pool.take(size, True)

        def after_a_turn(meanwhile):
            with pool._pinning.holding(size):
                waiter = threads.submit(pool.take, size, True)
                time.sleep(0.2)
                meanwhile()
            return waiter

        if coming_back:
            assert after_a_turn(partial(pool.give, held)).result() is held
        waiter = after_a_turn(partial(pool.take, 2 * size, True))
        assert bool(wait([waiter], 0.3 if coming_back else 20).done) != coming_back
        pool.give(held)
        assert (waiter.result() is held) == coming_back


@pytest.mark.parametrize("busy", [False, True])
def test_a_sweep_between_runs_unpins_only_a_few_blocks(busy, monkeypatch):
    monkeypatch.setattr(executor, "SWEEP_SECONDS", 600)
    monkeypatch.setattr(host_pool, "IDLE_ALLOWANCE", 0)
    with engine_with({"memory": "device"}) as engine:
        frames = [engine.empty(1 << 20, "uint8") for _ in range(20)]
        del frames
        pool, mebibytes = executors_of(engine)[0].resources.host, []
        for _ in range(5):
            pool.sweep(busy)
            mebibytes.append(engine.stats().pinned_bytes >> 20)
    assert mebibytes == ([20, 20, 12, 4, 0] if busy else [20, 20, 0, 0, 0])
