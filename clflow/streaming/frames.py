"""The frames of one source that have been read and are not yet delivered.

At thousands of frames a second, passing each between threads costs more than its run. So a consumer on an event loop
launches short runs itself and polls them, and the reader is woken for several frames at once.
"""

from __future__ import annotations

import itertools
import logging
from collections import deque
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from clflow.result import Result
from clflow.streaming.relay import Relay
from clflow.streaming.window import Window
from clflow.util.event_loop import Flag
from clflow.util.workers import when_free

if TYPE_CHECKING:
    from clflow.runtime.execution.job import Job

_log = logging.getLogger("clflow")


class Frames(Window):
    """A job's note is the source's item, if that is kept."""

    # These are set before the first frame: the runtime, and what a pipeline with state needs.
    flow: Any
    relay: Relay | None = None

    def __init__(self, drops: bool) -> None:
        super().__init__()
        self.stop, self._drops = Flag(), drops
        # How many may be between the source and the consumer. Only the reader writes it.
        self.capacity = 1
        # Whether the reader is copying a frame, and will then wake a consumer. Polling would keep the GIL from it.
        self.is_copying = False
        self._reader: Flag | None = None
        # The jobs that consumers are to launch. It needs no lock.
        self._unstarted: deque[Job] = deque()
        # The job that the device reads in the source's own memory.
        self._borrower: Job | None = None
        # The source's own error, until it is raised.
        self._errors: list[BaseException] = []
        self.dropped, self._ended = 0, False

    def add(self, job: Job, borrows: bool) -> bool:
        """Before the job is submitted. Gives whether any frame was dropped."""
        with when_free(self._lock):
            if not self.closed:
                self._jobs.append(job)
                self._borrower = job if borrows and not job.done else None
                if self._consumers and self._jobs[0].done:
                    self._wake_consumers()
            stale = [job] if self.closed else self._take_out_stale() if self._drops else ()
        for job in stale:
            job.cancel()
        return bool(stale)

    @property
    def is_idle(self) -> bool:
        """Whether a consumer sleeps, with no frame to wait for but the newest."""
        return len(self._jobs) == 1 and bool(self._consumers)

    def leave_to_consumer(self, job: Job) -> bool:
        """For a job that was added. Gives False unless a consumer waits, or has enough frames to take before it."""
        if is_near := not job.done and (self.awaited or len(self._jobs) > self.capacity // 4 + 1):
            self._unstarted.append(job)
        return is_near

    def call_consumer(self) -> None:
        """Once a frame is ready: wake a consumer, if there is a run for it to launch or to poll."""
        self.is_copying = False
        if self._consumers and self._needs_consumer():
            self._wake_consumers()

    def attend(self) -> Awaitable[None] | None:
        try:
            while self._unstarted:
                self.flow.submit_soon(self._unstarted.popleft(), polls=True)
            head = self._jobs[0]
        except IndexError:
            return None
        polled = head.polled
        return self.flow.poll(head) if polled and polled[0].poll(polled[1]) and not self.is_copying else None

    def _needs_consumer(self) -> bool:
        return bool(self._unstarted or ((head := self._head()) and head.polled and not self.is_copying))

    def job_done(self, job: Job) -> None:
        if self._drops or self.relay or job is self._borrower:
            with when_free(self._lock):
                self._taken(job)
                stale = self._take_out_stale() if self._drops else ()
            for each in stale:
                each.cancel()
        super().job_done(job)
        if self.relay:
            self.pass_state_on()

    def pass_state_on(self) -> None:
        """Start the next frame, if the one before has left its state.

        A frame that has begun is never dropped, since later ones would show its mark. So where frames are dropped, the
        next begins only once the last is taken, or the results would go stale.
        """
        if relay := self.relay:
            with when_free(self._lock):
                jobs = itertools.islice(self._jobs, 1 if self._drops else None)
                job = None if relay.busy else next((job for job in jobs if not job.done), None)
                relay.busy = relay.busy or job
            if job:
                relay.hand_to(job)
                self.flow.submit_soon(job)

    def _is_full(self, slack: int = 0) -> bool:
        """Errors are never dropped, so even with drop_oldest a consumer that is away can hold the source back."""
        most = 2 * self.capacity + 2 if self._drops else self.capacity
        return (len(self._jobs) + slack >= most or self._borrower is not None) and not self.closed

    def room(self) -> Flag | None:
        # Only the reader fills the window, so a glance that finds room is right.
        if not self._is_full():
            return None
        with when_free(self._lock):
            self._reader = Flag() if self._is_full() else None
            return self._reader

    def end(self, error: BaseException | None) -> None:
        with when_free(self._lock):
            self._ended, self._errors = True, [] if error is None or self.closed else [error]
            self.is_copying = False
            self._wake_consumers()

    def _wake_reader(self) -> None:
        # Where the window is deep, the reader is woken for several frames at once, as each waking costs the GIL.
        if self._reader and not self._is_full(0 if self._drops else self.capacity // 8 * 4):
            self._reader.set()
            self._reader = None

    def _has_more(self) -> bool:
        if self._errors:
            raise self._errors.pop()
        return not self._ended

    def _taken(self, job: Job) -> None:
        """Also for a job that is only done, as the consumer may take it before the news of that arrives."""
        if self.relay:
            self.relay.take_from(job)
        if job is self._borrower:
            self._borrower = None
        self._wake_reader()

    def _closing(self, abandoned: deque[Job]) -> None:
        self._unstarted.clear()
        self.relay = None
        self.stop.set()
        self._wake_reader()

    def _result(self, job: Job, note: Any) -> Result:
        if self.relay:
            self.pass_state_on()
        result = job.outcome()
        result.index, result.source = job.index or 0, note
        return result

    def _may_drop(self, job: Job) -> bool:
        if self.relay:
            return not job.done and job is not self.relay.busy
        return (job.done or not job.started) and job.error is None

    def _take_out_stale(self) -> list[Job]:
        """Shrink to the capacity by the oldest frames that are finished or have not begun, unless one is awaited.

        Dropping frames that are on the device would waste it, and a fast source would then starve the consumer.
        The newest stays too, as it may be the last.
        """
        if (excess := len(self._jobs) - self.capacity) <= 0:
            return []
        stale = [*filter(self._may_drop, itertools.islice(self._jobs, self.awaited, len(self._jobs) - 1))][:excess]
        for job in stale:
            self._jobs.remove(job)
            _log.debug("a stream dropped frame %d", job.index)
        self.dropped += len(stale)
        self._wake_reader()
        if self._jobs[0].done:
            self._wake_consumers()
        return stale
