"""How many threads copy a frame, on hosts whose clocks are made up."""

import numpy as np
import pytest

from clflow.runtime.memory import copy_trials, staging
from tests.support.common import engine_with, noise
from tests.support.engines import assert_balanced
from tests.support.pictures import assert_close, opencv_resize, opencv_slack, resizing

FRAME = 3 << 20


class Host:
    """A copy on n threads takes `microseconds[n - 1]`."""

    def __init__(self, monkeypatch, microseconds, cores=16):
        self.microseconds, self.now, self.trials = microseconds, 0, copy_trials.CopyTrials()
        monkeypatch.setattr(copy_trials, "perf_counter", lambda: self.now)
        monkeypatch.setattr(copy_trials, "cores", lambda: cores)

    def threads_of(self, copies, nbytes=FRAME, meanwhile=lambda: None):
        used = []

        def on_threads(count):
            used.append(count)
            meanwhile()
            self.now += self.microseconds[count - 1] * 1e-6

        for _ in range(copies):
            self.trials.copy(on_threads, nbytes)
        return used


@pytest.mark.parametrize(
    ("microseconds", "cores", "settled", "most_tried"),
    [
        ([140, 90], 16, 1, 1),
        ([850, 480, 280, 200], 16, 3, 3),
        ([850, 480, 450], 16, 2, 3),
        ([850, 900], 16, 1, 2),
        ([4000, 2000, 1400, 1000, 800], 64, 4, 4),
        ([850, 480, 280], 4, 2, 2),
        ([850, 480], 2, 1, 1),
    ],
)
def test_threads_are_added_while_a_copy_is_slow_and_they_pay(microseconds, cores, settled, most_tried, monkeypatch):
    used = Host(monkeypatch, microseconds, cores).threads_of(1200)
    assert max(used) == most_tried and used.count(settled) > 1100


def test_one_stall_changes_nothing_and_a_lasting_change_is_followed(monkeypatch):
    host = Host(monkeypatch, [9000, 250])
    host.threads_of(1)
    host.microseconds = [140, 90]
    assert set(host.threads_of(100)) == {1}
    host.microseconds = [850, 250]
    assert host.threads_of(600)[-1] == 2
    host.microseconds = [140, 90]
    assert host.threads_of(600)[-1] == 1


def test_each_size_has_trials_of_its_own(monkeypatch):
    host = Host(monkeypatch, [850, 250])
    assert host.threads_of(20)[-1] == 2
    assert host.threads_of(1, FRAME // 2) == [1]


def test_copies_that_overlap_get_one_thread_each(monkeypatch):
    host, inner = Host(monkeypatch, [850, 250]), []
    assert host.threads_of(20)[-1] == 2
    assert host.threads_of(50, meanwhile=lambda: inner.extend(host.threads_of(1)))[1:] == [1] * 49
    assert inner == [1] * 50


@pytest.mark.parametrize("filter", ["linear", "area"], ids=["some rows", "all rows"])
async def test_a_shared_copy_is_over_before_the_source_reuses_its_frame(filter, monkeypatch):
    host = Host(monkeypatch, [4000, 2000, 1400, 1000])
    used, copy_on, frames = set(), staging._copy_on, noise((30, 720, 960, 3), "uint8")

    def timed(target, source, wanted, threads):
        used.add(threads)
        host.now += host.microseconds[threads - 1] * 1e-6
        copy_on(target, source, wanted, threads)

    def camera():
        reused = np.empty_like(frames[0])
        for frame in frames:
            reused[:] = frame
            yield reused

    monkeypatch.setattr(staging, "_trials", host.trials)
    monkeypatch.setattr(staging, "_copy_on", timed)
    with engine_with({"memory": "device"}) as engine:
        async with engine.stream(resizing(120, 160, filter, format="rgb"), camera()) as results:
            actual = [result["output"].copy() async for result in results]
        del results
        assert_balanced(engine)
    for own, frame in zip(actual, frames, strict=True):
        assert_close(own, opencv_resize(frame, 120, 160, filter), opencv_slack(filter))
    assert used == {1, 2, 3, 4}
