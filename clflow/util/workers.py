"""The process's worker threads."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

T = TypeVar("T")
_log = logging.getLogger("clflow")
# The most threads of a pool that are replaced while they wait.
_MOST_WAITING = 256
_LOCK_NAP_SECONDS = 20e-6


class WouldBlock(BaseException):
    """Work that was tried on an event loop came to something slow, and is to start again on a worker.

    It is no `Exception`, so that nothing on the way takes it for a failure.
    """


class _Current(threading.local):
    # Whether the thread is doing work that must not block.
    on_loop = False
    # A worker's pool, and what to call when the worker's task begins a long wait.
    pool: WorkerPool | None = None
    on_wait: Callable[[], None] | None = None
    # Whether a large copy counts as such a wait.
    waits_on_copies = True


current = _Current()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def when_free(lock: threading.Lock) -> threading.Lock:
    """For `with`, on a lock that many threads take briefly.

    A thread that sleeps on a lock wakes up owning it, but without the GIL. Others then queue behind it, each to do the
    same, and the queue never clears. So this waits beside the lock instead.
    """
    while lock.locked():
        time.sleep(_LOCK_NAP_SECONDS)
    return lock


def before_slow_work() -> None:
    """Call this before a large copy, an allocation or anything else that an event loop must not do."""
    if current.on_loop:
        raise WouldBlock


@contextlib.contextmanager
def long_wait(external: bool = False) -> Iterator[None]:
    """For a long wait. If this thread is a worker, another takes its place meanwhile.

    An `external` wait is for something of the user's, such as a pipe, and so may never end.
    """
    before_slow_work()
    if current.on_wait:
        current.on_wait()
    pool, current.pool = current.pool, None
    if pool:
        pool.count_waiting(1, external)
    try:
        yield
    finally:
        current.pool = pool
        if pool:
            pool.count_waiting(-1, external)


class WorkerPool:
    """Threads that share one queue of tasks.

    The thread that worked last is woken first, as its core is still awake and its cache warm. A ThreadPoolExecutor
    wakes the one that has slept longest, cannot replace one that waits, and would hold up the exit for a stalled pipe.
    """

    def __init__(self, name: str, count: int) -> None:
        self._name, self.count = name, count
        self.forget_threads()

    def forget_threads(self) -> None:
        """A forked child has none of them."""
        # Everything below is under the lock.
        self._lock = threading.Lock()
        self._settled = threading.Condition(self._lock)
        self.tasks: deque[Callable[[], object]] = deque()
        # Each idle thread waits for a lock of its own.
        self._idle: list[threading.Lock] = []
        self.busy = self._waiting = self._external = 0
        # The times that it has run out of work.
        self.rests = 0

    def submit(self, function: Callable[..., object], *arguments: object) -> None:
        """The function should deal with its own errors."""
        self.tasks.append(partial(function, *arguments))
        self._wake_one()

    def call(self, task: Callable[[], T]) -> T:
        """Do a task on this thread, in a worker's place. If none is free, wait for a worker to do it."""
        with when_free(self._lock):
            is_free = not self.tasks and self.busy < self.count + self._waiting
            self.busy += is_free
        if not is_free:
            self.submit(_fulfil, future := Future[T](), task)
            return future.result()
        current.pool = self
        try:
            return task()
        finally:
            current.pool = None
            with when_free(self._lock):
                self._leave()
            if self.tasks:
                self._wake_one()

    def _leave(self) -> None:
        self.busy -= 1
        self.rests += not (self.busy or self.tasks)
        if self.busy <= self._external:
            self._settled.notify_all()

    def count_waiting(self, change: int, external: bool) -> None:
        with when_free(self._lock):
            self._waiting += change
            self._external += change * external
            self._settled.notify_all()
        self._wake_one()

    def drain(self, timeout: float) -> None:
        """Wait until every task is over, but for those in an external wait."""
        with when_free(self._lock):
            self._settled.wait_for(lambda: self.busy <= self._external, timeout)

    def _wake_one(self) -> None:
        with when_free(self._lock):
            if not self.tasks or self.busy >= self.count + min(self._waiting, _MOST_WAITING):
                return
            self.busy += 1
            if self._idle:
                self._idle.pop().release()
                return
        try:
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
        except RuntimeError:
            # Python starts no thread once it is ending, though exit handlers may still run pipelines.
            self._work(None)

    def _serve(self) -> None:
        current.pool, wake = self, threading.Lock()
        while wake.acquire() and self._work(wake):
            wake.acquire()
            wake.release()

    def _work(self, wake: threading.Lock | None) -> bool:
        """Do tasks until there are none. Gives whether this thread is kept for more."""
        while True:
            with when_free(self._lock):
                if not self.tasks or self.busy > self.count + self._waiting:
                    self._leave()
                    if wake is None or len(self._idle) >= self.count:
                        return False
                    self._idle.append(wake)
                    return True
                task = self.tasks.popleft()
            try:
                task()
            except Exception:
                _log.exception("a worker's task failed")
            del task


def _fulfil(future: Future[T], task: Callable[[], T]) -> None:
    try:
        future.set_result(task())
    except BaseException as error:
        future.set_exception(error)


# Workers prepare batches and compile. Helpers join in others' copies and decoding.
workers, _helpers = WorkerPool("clflow-worker", min(cores() + 4, 16)), WorkerPool("clflow-helper", min(cores(), 32))
# For frames. Under load these few never sleep, and more would only keep the GIL from the thread that launches runs.
COPIERS = 3
copiers = WorkerPool("clflow-worker", COPIERS)
POOLS, hand_over = (copiers, workers, _helpers), workers.submit
for _pool in POOLS if hasattr(os, "register_at_fork") else ():
    os.register_at_fork(after_in_child=_pool.forget_threads)


def share_out(tasks: Iterable[Callable[[], object]], threads: int) -> None:
    """Do some tasks on up to that many threads, this one among them. It never waits for one that has not begun."""
    left, errors, helpers = deque(tasks), list[BaseException](), list[threading.RLock]()

    def work() -> None:
        while True:
            try:
                task = left.popleft()
            except IndexError:
                return
            try:
                task()
            except BaseException as error:
                left.clear()
                errors.append(error)

    def help_out(working: threading.RLock) -> None:
        with working:
            work()

    try:
        for _ in range(min(threads, len(left)) - 1):
            # If Ctrl-C leaves it held, this thread can take it again.
            helpers.append(working := threading.RLock())
            _helpers.submit(help_out, working)
        work()
    finally:
        # Even after an error or Ctrl-C, memory must not go back to its pool while a task is writing it.
        while helpers:
            try:
                left.clear()
                with helpers[-1]:
                    del helpers[-1]
            except BaseException as error:
                errors.insert(0, error)
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()


class KeyedLocks:
    """A lock for each key, for as long as anyone holds it or waits for it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Under the lock.
        self._locks: weakref.WeakValueDictionary[Hashable, threading.Lock] = weakref.WeakValueDictionary()

    @contextlib.contextmanager
    def holding(self, key: Hashable) -> Iterator[None]:
        with self._lock:
            lock = self._locks.setdefault(key, threading.Lock())
        if not lock.acquire(blocking=False):
            with long_wait():
                lock.acquire()
        try:
            yield
        finally:
            lock.release()
