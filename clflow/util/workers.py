"""The process's worker threads."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

# The most threads of one crew that are replaced while they stand aside.
_MOST_ASIDE = 64
# Its `crew` is that of the current thread, if that is a worker.
_current = threading.local()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Crew:
    """Threads that share one queue of tasks.

    The thread that worked last is woken first, as its core is still awake and its cache warm. A plain
    ThreadPoolExecutor wakes the one that has slept longest.
    """

    def __init__(self, role: str, count: int) -> None:
        self._role, self._count = role, count
        # Everything below is under the lock, except that any thread may append a task.
        self._lock = threading.Lock()
        self._idle: list[ThreadPoolExecutor] = []
        self._tasks: deque[tuple[Future[Any], list[Callable[[], Any]]]] = deque()
        self.busy = self._aside = 0

    def submit(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.append((future, [partial(function, *arguments)]))
        self._wake_one()
        return future

    def count_aside(self, change: int) -> None:
        with self._lock:
            self._aside += change
        self._wake_one()

    def _wake_one(self) -> None:
        with self._lock:
            if not self._tasks or self.busy >= self._count + min(self._aside, _MOST_ASIDE):
                return
            self.busy += 1
            thread = self._idle.pop() if self._idle else ThreadPoolExecutor(1, f"clflow-{self._role}")
        try:
            thread.submit(self._work, thread)
        except RuntimeError:
            # Python closes every pool when the main thread ends, though other threads and exit handlers go on.
            self._work(thread)

    def _work(self, thread: ThreadPoolExecutor) -> None:
        outer, _current.crew = getattr(_current, "crew", None), self
        while True:
            with self._lock:
                if not self._tasks or self.busy > self._count + self._aside:
                    self.busy -= 1
                    # A thread that is not kept ends when its executor is dropped.
                    if len(self._idle) < self._count:
                        self._idle.append(thread)
                    break
                task = self._tasks.popleft()
            _perform(*task)
            del task
        _current.crew = outer


@contextlib.contextmanager
def standing_aside() -> Iterator[None]:
    """For a long wait that needs no interpreter. If this is a worker, another takes its crew's tasks meanwhile."""
    crew: Crew | None = getattr(_current, "crew", None)
    if crew:
        crew.count_aside(1)
    try:
        yield
    finally:
        if crew:
            crew.count_aside(-1)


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
            with standing_aside():
                lock.acquire()
        try:
            yield
        finally:
            lock.release()


def _perform(future: Future[T], call: list[Callable[[], T]]) -> None:
    """The call is taken out of its list, so that the user's arrays in it are let go before anyone hears of its end."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call.pop()())
        except BaseException as error:
            future.set_exception(error)
            # The error's traceback holds this frame, so the frame must not hold the error.
            del future


@cache
def _crew(role: str) -> Crew:
    """Camera frames get few threads, as more would only wait for the interpreter lock."""
    counts = {"copy": min(cores() + 2, 12), "frame": 3, "build": 4}
    return Crew(role, min(cores(), 32) if role == "decode" else counts[role])


def hand_over(role: str, function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Call a function on a thread for "copy", "build", "decode" or "frame"."""
    return _crew(role).submit(function, arguments)


class _Helper:
    """A thread that joins in its caller's work. A crew's futures would cost as much as they save on one frame."""

    def __init__(self) -> None:
        self.inbox: SimpleQueue[tuple[Callable[[], None], threading.RLock]] = SimpleQueue()
        # Only its own thread writes this, so a caller that is interrupted cannot leave it wrong.
        self.busy = False
        threading.Thread(target=self._serve, name="clflow-split", daemon=True).start()

    def _serve(self) -> None:
        while True:
            work, working = self.inbox.get()
            with working:
                self.busy = True
                work()
                self.busy = False


# Any thread may append. The first that is idle is asked, as its core is the likeliest to be awake.
_helpers: list[_Helper] = []


def ask_for_help(work: Callable[[], None], working: threading.RLock) -> None:
    """If a thread is idle, it calls `work`, which must not raise, and holds `working` meanwhile. It may come late."""
    for helper in _helpers:
        if not helper.busy and helper.inbox.empty():
            helper.inbox.put((work, working))
            return
    if len(_helpers) < min(cores(), 8):
        # Python starts no thread once it is ending.
        with contextlib.suppress(RuntimeError):
            _helpers.append(helper := _Helper())
            helper.inbox.put((work, working))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_crew.cache_clear)
    os.register_at_fork(after_in_child=_helpers.clear)
