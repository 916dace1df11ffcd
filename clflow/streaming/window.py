"""The jobs between a stream's sources and its consumers, in order, and who waits for them."""

from __future__ import annotations

import contextlib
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
    wait needs no lock to wake it. On every frame's way none is held: waking a loop lets go of the GIL, and the consumer
    would then find the lock taken. No job is called under the lock."""

    def __init__(self) -> None:
        self._consumers: list[Flag] = []
        # Everything below is written under the lock.
        self._lock = threading.Lock()
        self._jobs: deque[Job] = deque()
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

    def give_up(self, flag: Any) -> None:
        self.awaited = False
        with contextlib.suppress(ValueError):
            self._consumers.remove(flag)

    def job_done(self, job: Job) -> None:
        if self._consumers and self._head() is job:
            self._wake_consumers()

    def _head(self) -> Job | None:
        """It needs no lock."""
        try:
            return self._jobs[0]
        except IndexError:
            return None

    def close(self) -> None:
        with when_free(self._lock):
            self.closed = True
            abandoned, self._jobs = self._jobs, deque()
            self._closing(abandoned)
            self._wake_consumers()
        for job in reversed(abandoned):
            job.cancel()

    def _wake_consumers(self) -> None:
        # One that sleeps again at once must not be woken again, for ever.
        for _ in range(len(self._consumers)):
            try:
                flag = self._consumers.pop(0)
            except IndexError:
                return
            flag.set()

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
