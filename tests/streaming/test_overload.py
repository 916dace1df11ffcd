"""Which frames a multiplex skips when the host cannot copy them all. The clock is simulated."""

import heapq
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

from clflow.streaming.overload import Overload, Pace
from clflow.util.workers import COPIERS

PERIOD = 1 / 30


def simulated(cameras, load, in_step, seconds=12, overload=None):
    """For the second half: each copied frame's camera and delay from capture, and how many frames were skipped."""
    rng, cost = np.random.default_rng(cameras), load * COPIERS * PERIOD / cameras
    starts, overload = rng.random(cameras) * PERIOD * (not in_step), overload or Overload()
    events = sorted((start, "read", camera, start) for camera, start in enumerate(starts))
    pool, copied, skipped = SimpleNamespace(tasks=deque(), count=COPIERS, busy=0, rests=0), [], 0
    paces = [Pace(overload, pool) for _ in range(cameras)]
    in_a_row = [0] * cameras
    while (event := heapq.heappop(events))[0] < seconds:
        now, kind, camera, due = event
        if kind == "read" and paces[camera].admits(now, in_a_row[camera]):
            in_a_row[camera] = 0
            pool.tasks.append((camera, due))
        else:
            if kind == "copied":
                pool.busy, paces[camera].copied = pool.busy - 1, now
                copied += [(camera, now - due)] * bool(now > seconds / 2)
            in_a_row[camera] += kind == "read"
            skipped += kind == "read" and now > seconds / 2
            heapq.heappush(events, (max(now, due + PERIOD), "read", camera, due + PERIOD))
        while pool.busy < COPIERS and pool.tasks:
            pool.busy += 1
            heapq.heappush(events, (now + cost * rng.uniform(0.5, 1.5), "copied", *pool.tasks.popleft()))
        pool.rests += not pool.busy
    return copied, skipped


@pytest.mark.parametrize("in_step", [False, True])
@pytest.mark.parametrize(("cameras", "load"), [(16, 2), (128, 2), (256, 6), (400, 12)])
def test_an_overload_keeps_frames_fresh_and_starves_no_camera(cameras, load, in_step):
    copied, _ = simulated(cameras, load, in_step)
    assert np.percentile([delay for _, delay in copied], 99) < 0.25
    assert {camera for camera, _ in copied} == {*range(cameras)}
    share_of_time_copying = len(copied) * load * PERIOD / cameras / 6
    assert share_of_time_copying > (0.3 if in_step else 0.8)


@pytest.mark.parametrize("in_step", [False, True])
@pytest.mark.parametrize(("cameras", "load"), [(3, 2), (4, 2), (6, 2), (8, 4)])
def test_a_few_slow_cameras_lose_their_backlog_once_skipping_starts(cameras, load, in_step):
    copied, _ = simulated(cameras, load, in_step, seconds=80)
    assert max(delay for _, delay in copied) < 0.25
    assert len(copied) * load * PERIOD / cameras / 40 > 0.7


@pytest.mark.parametrize("in_step", [False, True])
def test_nothing_is_skipped_while_the_host_keeps_up(in_step):
    assert simulated(64, 0.9, in_step)[1] == 0


@pytest.mark.parametrize("in_step", [False, True])
def test_skipping_stops_when_the_overload_does(in_step):
    overload = Overload()
    assert simulated(128, 2, in_step, overload=overload)[1] > 0 == simulated(64, 0.9, in_step, overload=overload)[1]


@pytest.mark.parametrize(("wait", "skips"), [(0.002, False), (0.03, True)])
def test_a_line_that_others_keep_full_makes_a_camera_skip_only_if_its_waits_are_long(wait, skips):
    pace, admitted = Pace(Overload(), SimpleNamespace(tasks=range(20), count=COPIERS, busy=COPIERS, rests=0)), 0
    in_a_row = 0
    for now in np.arange(3000) * PERIOD:
        in_a_row = 0 if pace.admits(now, in_a_row) else in_a_row + 1
        if not in_a_row:
            pace.copied, admitted = now + wait, admitted + 1
    assert (admitted < 3000) == skips
