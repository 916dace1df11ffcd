"""The scheduler's decisions, with no device."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from clflow import DeviceError
from clflow.runtime.execution.scheduler import Scheduler
from tests.support.waiting import soon


class Thing:
    """Stands for a run or a job."""

    def __init__(self, nbytes=1):
        self.nbytes = nbytes


def test_a_small_run_does_not_pass_a_large_one_that_waits():
    scheduler, (first, large, small) = Scheduler(4, 4, 10, 2), map(Thing, (6, 6, 1))
    assert scheduler.admit(first, wait=False) and not scheduler.admit(large, wait=False)
    with ThreadPoolExecutor(1) as thread:
        admitted = thread.submit(scheduler.admit, large, wait=True)
        soon(lambda: scheduler.waiting)
        assert not scheduler.admit(small, wait=False)
        scheduler.end(first)
        assert admitted.result(30) and scheduler.admit(small, wait=False)
    assert (scheduler.reserved, {large.queue, small.queue}) == (7, {0, 1})


@pytest.mark.parametrize(("joins", "taken"), [(True, 3), (False, 1)])
def test_whatever_waits_when_the_device_has_room_goes_as_one_batch(joins, taken):
    scheduler, run, jobs = Scheduler(1, 1, 10, 1), Thing(), [Thing() for _ in range(4)]
    scheduler.admit(run, wait=False)
    turn, *others = [scheduler.enter(job, "lane", joins) for job in jobs]
    assert others == [None] * 3 and scheduler.take(turn, wait=False) is None
    scheduler.withdraw(jobs.pop(1))
    scheduler.end(run)
    assert scheduler.take(turn, wait=False) == jobs[:taken] and scheduler.waiting == 3 - taken


def test_a_job_skips_its_lane_only_while_it_has_none_to_join_or_to_wait_for():
    scheduler, run, job = Scheduler(2, 2, 10, 1), Thing(), Thing()
    assert scheduler.is_free(joins=True) and scheduler.admit(run, wait=False)
    assert scheduler.is_free(joins=False) and not scheduler.is_free(joins=True)
    scheduler.end(run)
    turn = scheduler.enter(job, "lane", True)
    assert not scheduler.is_free(joins=False) and scheduler.take(turn, wait=False) == [job]
    assert scheduler.give_up(turn, leaves=True) is None and scheduler.is_free(joins=True)


def test_a_lane_keeps_only_a_few_threads_busy():
    scheduler, turns = Scheduler(4, 4, 10, 1), []
    while turn := scheduler.enter(Thing(), "lane", True):
        turns.append(turn)
        scheduler.take(turn, wait=False)
        scheduler.give_up(turn, leaves=False)
    assert len(turns) == 4 and scheduler.give_up(turns[0], leaves=True)


def test_refusing_fails_those_that_wait():
    scheduler, job = Scheduler(1, 1, 10, 1), Thing()
    scheduler.admit(Thing(), wait=False)
    scheduler.enter(job, "lane", True)
    with ThreadPoolExecutor(1) as thread:
        admitted = thread.submit(scheduler.admit, Thing(), wait=True)
        soon(lambda: scheduler.waiting == 2)
        assert scheduler.refuse("closed") == [job]
        assert isinstance(admitted.exception(30), DeviceError)
