"""Copies that several threads share, and their uploads."""

import itertools
import math
import signal
import threading
import time
from functools import partial

import numpy as np
import pytest

from clflow.runtime.memory import copies as host_copies
from clflow.runtime.opencl import private
from clflow.util import workers
from tests.support.common import assert_same, engine_with, noise, pipeline
from tests.support.engines import TRANSPOSE, assert_balanced


@pytest.fixture
def idle_helpers(monkeypatch):
    monkeypatch.setattr(workers, "_helpers", workers.WorkerPool("clflow-helper", 1))


@pytest.fixture
def uploads(monkeypatch):
    sizes, write = [], private.write_buffer
    monkeypatch.setattr(private, "write_buffer", lambda *each: sizes.append(each[2].nbytes) or write(*each))
    return sizes


def test_copies_do_not_wait_for_threads_that_are_busy(idle_helpers):
    go, done = threading.Event(), []
    workers._helpers.submit(partial(go.wait, 60))
    workers.share_out([partial(done.append, number) for number in range(9)], 4)
    go.set()
    assert done == [*range(9)]


def test_a_large_copy_is_split_among_threads(monkeypatch):
    shares = []
    monkeypatch.setattr(host_copies, "cores", lambda: 4)
    monkeypatch.setattr(host_copies, "share_out", lambda *given: shares.append(given) or workers.share_out(*given))
    source = noise((3, 2001, 3001), "uint8")[:, ::-1]
    target = np.zeros(source.shape, source.dtype)
    host_copies.make([host_copies.Copy(target, source)], source.nbytes)
    assert_same(target, source)
    assert [(len(tasks), threads) for tasks, threads in shares] == [(8, 4)]


def test_a_helpers_error_reaches_the_caller_and_the_helper_goes_on(idle_helpers):
    caller, began, helpers = threading.current_thread(), threading.Barrier(2, timeout=60), set()

    def copy():
        began.wait()
        if threading.current_thread() is not caller:
            helpers.add(threading.current_thread())
            raise MemoryError

    for _ in range(20):
        with pytest.raises(MemoryError):
            workers.share_out([copy, copy], 2)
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
        workers.share_out([copy, copy], 2)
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
            workers.share_out([copy, copy], 2)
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
def test_a_stretch_is_sent_once_and_only_when_it_is_all_copied(seed, monkeypatch):
    rng, copy = np.random.default_rng(seed), host_copies.copy
    for name, value in {"_SHARE_BYTES": 2, "_SENT_BYTES": 4, "GIL_BYTES": 0, "cores": lambda: 2}.items():
        monkeypatch.setattr(host_copies, name, value)
    monkeypatch.setattr(host_copies, "copy", lambda *given: time.sleep(rng.random() / 999) or copy(*given))
    # The last item is empty, and others have several parts.
    edges = np.cumsum([0, *rng.integers(0, 9, 12), 0]).tolist()
    block, sent = np.zeros(edges[-1], np.uint8), []
    parts = [host_copies.Copy(block[a:b], np.ones(b - a, np.uint8), None, a) for a, b in itertools.pairwise(edges)]
    host_copies.make(parts, len(block), lambda a, b: sent.append((a, block[a:b].copy())))
    assert [start for start, _ in sent] == np.cumsum([0, *(len(each) for _, each in sent[:-1])]).tolist()
    assert np.concatenate([each for _, each in sent]).tolist() == [1] * len(block)
    assert all(len(each) for _, each in sent)


async def test_a_long_list_is_uploaded_while_it_is_copied(monkeypatch, uploads):
    pictures = [noise((1100 + 70 * at, 2200 - 33 * at), "int16", at) for at in range(7)]
    # With its helpers busy, the sender makes every copy itself.
    monkeypatch.setattr(host_copies, "cores", lambda: 2)
    monkeypatch.setattr(host_copies, "share_out", lambda tasks, _: [task() for task in tasks])
    with engine_with({"memory": "device"}) as engine:
        result = await engine.run(TRANSPOSE, pictures, join=False)
        assert engine.stats().kernel_launches == 1
    for actual, picture in zip(result["output"], pictures, strict=True):
        assert_same(actual, picture.T)
    assert sum(size > 1 << 20 for size in uploads) >= 4


def test_pinned_frames_that_lie_end_to_end_are_one_upload(uploads):
    with engine_with({"memory": "device"}) as engine:
        frames = engine.empty((6, 200, 256), "int32")
        frames[:] = noise(frames.shape, "int32")
        assert_same(engine.run_sync(TRANSPOSE, [*frames])["output"], frames.swapaxes(1, 2))
        assert_same(engine.run_sync(TRANSPOSE, [*frames[::-2]])["output"], frames[::-2].swapaxes(1, 2))
    assert [size for size in uploads if size > 1000] == [frames.nbytes, *[frames[0].nbytes] * 3]


def test_the_frames_of_a_multiplex_go_up_together_long_after_their_memory_was_first_used(uploads):
    frames = [noise((200, 256 * (1 + at % 3)), "int32", at) for at in range(5)]
    source = itertools.islice(itertools.cycle(frames), 8 * 60)
    options = {"batch": 8, "max_wait": math.inf, "join": False}
    with engine_with({"memory": "device"}) as engine, engine.multiplex(TRANSPOSE, {"a": source}, **options) as results:
        for result in results:
            for actual, member in zip(result["output"], result.members, strict=True):
                assert_same(actual, frames[member.index % 5].T)
    assert sum(size > 100_000 for size in uploads) < 4 * 60


async def test_a_streams_region_is_copied_once_and_uploaded_alone(copies):
    frames = noise((5, 500, 600, 3), "uint8")
    corner = pipeline([{"op": "slice", "axes": {0: [100, 150], 1: [300, 360]}}])
    async with engine_with({"memory": "device"}, depth=1) as engine:
        async with engine.stream(corner, iter(frames)) as results:
            assert_same(np.stack([result["output"] async for result in results]), frames[:, 100:150, 300:360])
        assert engine.stats().bytes_uploaded == sum(copies) == 5 * 50 * 60 * 3
