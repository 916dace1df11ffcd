"""Each wait in a stream's window, or a multiplex's lanes, is ended by what it waits for.

The jobs are stand-ins, so the order is the test's.
"""

import logging
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from clflow.result import Result
from clflow.streaming.frames import Frames
from clflow.streaming.lanes import Lanes

DEPTH, MOST = 4, 10


class HeldJob:
    """A frame that goes to the device at once, and stays there until the test says otherwise."""

    done, started, error, polled, note = False, True, None, None, None

    def __init__(self, borrows=False):
        self.borrows = borrows

    def cancel(self):
        self.done = True

    let_go = cancel

    def outcome(self):
        return Result({}, [])


def window_with(count, drops):
    window, jobs = Frames(drops), [HeldJob() for _ in range(count)]
    window.capacity = DEPTH
    for index, job in enumerate(jobs):
        job.index = index
        window.add(job, borrows=False)
    return window, jobs


def finish(window, jobs):
    for job in jobs:
        job.done = True
        window.job_done(job)


def remaining(window):
    window.end(None)
    return [result.index for result in iter(window.take, None)]


def test_frames_that_finish_while_the_consumer_is_away_make_room_for_the_source(caplog):
    caplog.set_level(logging.DEBUG, "clflow")
    window, jobs = window_with(MOST, drops=True)
    reader = window.room()
    assert not reader.is_set and window.dropped == 0
    finish(window, jobs)
    assert reader.is_set and remaining(window) == [6, 7, 8, 9]
    assert window.dropped == sum("dropped frame" in message for message in caplog.messages) == MOST - DEPTH


def test_the_newest_frame_is_kept_even_if_it_alone_has_finished():
    window, jobs = window_with(MOST, drops=True)
    finish(window, reversed(jobs))
    assert remaining(window)[-1] == MOST - 1


def test_a_consumer_of_errors_lets_a_dropping_source_go_on():
    window, jobs = window_with(MOST, drops=True)
    for job in jobs:
        job.error = OSError()
    finish(window, jobs)
    reader = window.room()
    assert not reader.is_set
    window.take()
    assert reader.is_set


def test_a_sleeping_consumer_is_woken_when_another_takes_its_frame_before_the_news_arrives():
    window, (first, second) = window_with(2, drops=False)
    sleeper = window.take()
    finish(window, [second])
    first.done = True
    assert window.take().index == 0 and sleeper.is_set and window.take().index == 1


@pytest.mark.parametrize("fails", [False, True])
def test_a_consumer_sleeps_through_a_copy_and_is_then_woken_to_poll(fails):
    window, (first,) = window_with(1, drops=False)
    first.polled = "a run"
    assert window.take().is_set
    window.is_copying = True
    sleeper, second = window.take(), HeldJob()
    second.done = fails
    window.add(second, borrows=False)
    assert not sleeper.is_set
    assert window.leave_to_consumer(second) is not fails
    window.call_consumer()
    assert sleeper.is_set


def lanes_with(batch, depth):
    lanes = Lanes(batch, math.inf, keep_open=False)
    lanes.depth = depth
    return lanes, lanes.open("a", drops=False)


def put(lanes, lane, borrowed=False):
    lanes.put(lane, HeldJob(borrowed), None, None, 0, borrowed)


def submitted(lanes, lane, borrowed=False):
    put(lanes, lane, borrowed)
    lanes.add(job := HeldJob(), lanes.next_batch(), borrows=True)
    return job


def test_a_batch_that_is_taken_before_its_news_arrives_still_wakes_its_source_and_the_other_consumers():
    lanes, lane = lanes_with(batch=1, depth=2)
    first, second = submitted(lanes, lane), submitted(lanes, lane, borrowed=True)
    reader, sleeper = lanes.room(lane), lanes.take()
    first.done = second.done = True
    assert not (reader.is_set or sleeper.is_set)
    assert lanes.take().members[0].index == 0 and sleeper.is_set and not reader.is_set
    assert lanes.take().members[0].index == 1 and reader.is_set


@pytest.mark.parametrize("event", ["filled", "lent", "ended", "failed", "closed", "taken"])
def test_the_batcher_is_woken_by_whatever_makes_a_batch_due(event):
    lanes, lane = lanes_with(batch=3, depth=1)
    if event == "taken":
        submitted(lanes, lane, borrowed=True).done = True
    for _ in range(3 if event == "taken" else 1):
        put(lanes, lane)
    happen, length = {
        "filled": (lambda: [put(lanes, lane) for _ in range(2)], 3),
        "lent": (lambda: put(lanes, lane, borrowed=True), 2),
        "ended": (lambda: lanes.end(lane), 1),
        "failed": (lambda: lanes.end(lane, OSError()), 1),
        "closed": (lanes.close, 0),
        "taken": (lanes.take, 3),
    }[event]
    with ThreadPoolExecutor(1) as thread:
        batch = thread.submit(lanes.next_batch)
        try:
            with pytest.raises(TimeoutError):
                batch.result(0.01)
            happen()
            assert len(batch.result(30)) == length
        finally:
            lanes.close()
