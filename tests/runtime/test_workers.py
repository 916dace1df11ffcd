"""The worker threads."""

import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from clflow.util.event_loop import in_worker
from clflow.util.workers import WorkerPool, long_wait, when_free
from tests.support.waiting import soon


async def test_a_worker_lets_go_of_its_arguments_before_it_says_that_it_is_done():
    frames = [np.zeros(3)]
    alive = weakref.ref(frames[0])
    assert await in_worker(frames.pop().sum) == 0
    assert alive() is None


def test_the_worker_that_worked_last_works_next():
    pool, gates, threads = WorkerPool("test", 3), threading.Barrier(3, timeout=30), queue.SimpleQueue()
    for _ in range(3):
        pool.submit(lambda: (gates.wait(), threads.put(threading.get_ident())))
    assert len({threads.get(timeout=30) for _ in range(3)}) == 3
    later = set()
    for _ in range(10):
        soon(lambda: not pool.busy)
        pool.submit(lambda: threads.put(threading.get_ident()))
        later.add(threads.get(timeout=30))
    assert len(later) == 1


def test_a_worker_that_waits_is_replaced_and_one_that_waits_for_the_user_does_not_hold_up_the_exit():
    pool, go, done = WorkerPool("test", 1), threading.Event(), threading.Event()

    def stall():
        with long_wait(external=True):
            go.wait(60)

    pool.submit(stall)
    pool.submit(done.set)
    assert done.wait(30)
    pool.drain(600)
    assert pool.busy == 1
    go.set()


def test_a_caller_takes_a_free_place_itself_and_else_waits_for_a_worker():
    pool, go = WorkerPool("test", 1), threading.Event()
    assert pool.call(threading.current_thread) is threading.current_thread()
    with ThreadPoolExecutor(3) as callers:
        first = callers.submit(pool.call, lambda: go.wait(30))
        soon(lambda: pool.busy)
        second, third = (callers.submit(pool.call, task) for task in (threading.current_thread, lambda: 1 / 0))
        soon(lambda: len(pool.tasks) == 2)
        go.set()
        assert first.result(30) and second.result(30).name == "test"
        with pytest.raises(ZeroDivisionError):
            third.result(30)
    soon(lambda: not pool.busy)


def test_a_caller_in_a_long_wait_gives_up_its_place():
    pool = WorkerPool("test", 1)

    def stall():
        with long_wait(), ThreadPoolExecutor(1) as other:
            return other.submit(pool.call, lambda: 7).result(30)

    assert pool.call(stall) == 7


def test_a_thread_that_waits_for_a_busy_lock_never_owns_it_meanwhile():
    lock, got = threading.Lock(), []
    with lock:
        (waiter := threading.Thread(target=lambda: got.append(when_free(lock)))).start()
        waiter.join(0.02)
        assert got == []
    waiter.join()
    assert (got, lock.locked()) == ([lock], False)
