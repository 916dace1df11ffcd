"""The jobs between a stream's sources and its consumers, in order, and who waits for them."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any, NamedTuple

from clflow.result import Result
from clflow.util.event_loop import Flag
from clflow.util.workers import when_free

if TYPE_CHECKING:
    from clflow.runtime.execution.job import Job


class Entry(NamedTuple):
    """A job, and what its window wants to know of it again on delivery."""

    job: Job
    note: Any


class Window:
    """Whoever must wait looks and leaves a flag in one step under the lock, and every change that could end a wait sets
    such flags under it too. No job is called under the lock."""

    def __init__(self) -> None:
        # Everything is written under the lock.
        self._lock = threading.Lock()
        self._entries: deque[Entry] = deque()
        self._consumers: list[Flag] = []
        # The jobs that consumers are to launch. Those take them out without the lock.
        self._unstarted: deque[Job] = deque()
        # Whether a consumer has had to wait since the last result was taken.
        self.closed = self.awaited = False

    def attend(self) -> Awaitable[None] | None:
        """What a consumer on an event loop does before each `take`."""
        return None

    def take(self) -> Result | Flag | None:
        """The next result, or else what to wait for before asking again, or None at the end."""
        with when_free(self._lock):
            if not (self._entries and self._entries[0].job.done):
                if self.closed or not (self._entries or self._has_more()):
                    return None
                self._consumers.append(flag := Flag())
                self.awaited = True
                if self._unstarted or (self._entries and self._entries[0].job.polled):
                    self._wake_consumers()
                return flag
            self.awaited = False
            entry = self._entries.popleft()
            # They wait for news of this job, which may come too late to find it here.
            self._wake_consumers()
            self._taken(entry)
        result = entry.job.outcome()
        self._describe(result, entry.note)
        return result

    def give_up(self, flag: Flag) -> None:
        with when_free(self._lock), contextlib.suppress(ValueError):
            self.awaited = False
            self._consumers.remove(flag)

    def job_done(self, job: Job) -> None:
        with when_free(self._lock):
            if self._entries and self._entries[0].job is job:
                self._wake_consumers()
            stale = self._finished(job)
        for each in stale:
            each.cancel()

    def close(self) -> None:
        with when_free(self._lock):
            self.closed = True
            abandoned, self._entries = self._entries, deque()
            self._unstarted.clear()
            self._closing(abandoned)
            self._wake_consumers()
        for entry in reversed(abandoned):
            entry.job.cancel()

    def _wake_consumers(self) -> None:
        while self._consumers:
            self._consumers.pop().set()

    # What a stream and a multiplex each do in their own way. All but the last are called under the lock.

    def _has_more(self) -> bool:
        """Whether another job may come. It may raise what ended the sources."""
        raise NotImplementedError

    def _taken(self, entry: Entry) -> None:
        raise NotImplementedError

    def _finished(self, job: Job) -> list[Job]:
        """Gives the jobs that are dropped."""
        raise NotImplementedError

    def _closing(self, abandoned: deque[Entry]) -> None:
        raise NotImplementedError

    def _describe(self, result: Result, note: Any) -> None:
        raise NotImplementedError
