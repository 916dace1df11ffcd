"""The jobs between a stream's sources and its consumers, in order, and who waits for them."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from clflow.result import Result
from clflow.util.event_loop import Flag
from clflow.util.workers import when_free

if TYPE_CHECKING:
    from clflow.runtime.execution.job import Job


class Window:
    """A consumer that must wait leaves a flag, and then looks once more. So whoever makes a change that could end the
    wait needs the lock only if there is such a flag by then. No job is called under the lock."""

    def __init__(self) -> None:
        # Everything is written under the lock.
        self._lock = threading.Lock()
        self._jobs: deque[Job] = deque()
        self._consumers: list[Flag] = []
        # Whether a consumer has asked for a result that it has yet to get. One on an event loop sets it with no lock.
        self.closed = self.awaited = False

    def attend(self) -> Awaitable[None] | None:
        """What a consumer on an event loop does before each `take`."""
        return None

    def take(self) -> Result | Flag | None:
        """The next result, or else what to wait for before asking again, or None at the end."""
        with when_free(self._lock):
            if not (self._jobs and self._jobs[0].done):
                if self.closed or not (self._jobs or self._has_more()):
                    return None
                self._consumers.append(flag := Flag())
                self.awaited = True
                if (self._jobs and self._jobs[0].done) or self._needs_consumer():
                    self._wake_consumers()
                return flag
            self.awaited = False
            job = self._jobs.popleft()
            # They wait for news of this job, which may come too late to find it here.
            if self._consumers:
                self._wake_consumers()
            self._taken(job)
            note, job.note = job.note, None
        return self._result(job, note)

    def give_up(self, flag: object) -> None:
        with when_free(self._lock):
            self.awaited = False
            self._consumers = [each for each in self._consumers if each is not flag]

    def job_done(self, job: Job) -> None:
        if self._consumers:
            with when_free(self._lock):
                if self._jobs and self._jobs[0] is job:
                    self._wake_consumers()

    def close(self) -> None:
        with when_free(self._lock):
            self.closed = True
            abandoned, self._jobs = self._jobs, deque()
            self._closing(abandoned)
            self._wake_consumers()
        for job in reversed(abandoned):
            job.cancel()

    def _wake_consumers(self) -> None:
        while self._consumers:
            self._consumers.pop().set()

    # What a stream and a multiplex each do in their own way. All but the last are called under the lock.

    def _has_more(self) -> bool:
        """Whether another job may come. It may raise what ended the sources."""
        raise NotImplementedError

    def _needs_consumer(self) -> bool:
        """Whether there is work for `attend`."""
        return False

    def _taken(self, job: Job) -> None:
        raise NotImplementedError

    def _closing(self, abandoned: deque[Job]) -> None:
        raise NotImplementedError

    def _result(self, job: Job, note: Any) -> Result:
        raise NotImplementedError
