"""The process's worker threads."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Crew:
    """Threads that share one queue of tasks.

    The thread that worked last is woken first, as its core is still awake and its cache warm. A plain
    ThreadPoolExecutor wakes the one that has slept longest.
    """

    def __init__(self, role: str, count: int) -> None:
        self._idle = [ThreadPoolExecutor(1, f"clflow-{role}") for _ in range(count)]
        self._tasks: deque[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]] = deque()
        self._lock = threading.Lock()

    def submit(self, function: Callable[..., T], arguments: tuple[Any, ...]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._tasks.append((future, function, arguments))
            thread = self._idle.pop() if self._idle else None
        if thread:
            try:
                thread.submit(self._work, thread)
            except RuntimeError:
                # Python closes every pool when the main thread ends, though other threads and exit handlers go on.
                self._work(thread)
        return future

    def _work(self, thread: ThreadPoolExecutor) -> None:
        while True:
            with self._lock:
                if not self._tasks:
                    self._idle.append(thread)
                    return
                task = self._tasks.popleft()
            _perform(*task)
            del task


def _perform(future: Future[T], function: Callable[..., T], arguments: tuple[Any, ...]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)
            # The error's traceback holds this frame, so the frame must not hold the error.
            del future


@cache
def _crew(role: str) -> _Crew:
    """Camera frames get few threads, as more would only wait for the interpreter lock."""
    return _Crew(role, {"copy": min(cores() + 2, 12), "frame": 3, "build": 2, "split": min(cores(), 8)}[role])


def hand_over(role: str, function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Call a function on a thread for "copy", "build", "split" (the parts of one large copy) or "frame"."""
    return _crew(role).submit(function, arguments)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_crew.cache_clear)
