"""The frames of one source that have been read and are not yet delivered.

At thousands of frames a second, passing each between threads costs more than its run. So a consumer on an event loop
launches short runs itself and polls them, and the reader is woken for several frames at once.
"""

from __future__ import annotations

import itertools
import logging
import threading
from collections import deque
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

from clflow.result import Result
from clflow.streaming.relay import Relay
from clflow.streaming.window import Entry, Window
from clflow.util.event_loop import Flag
from clflow.util.workers import when_free

if TYPE_CHECKING:
    from clflow.runtime.execution.job import Job

_log = logging.getLogger("clflow")


class Frames(Window):
    """An entry's note is the frame's index, and the item if that is kept."""

    def __init__(self, drops: bool) -> None:
        super().__init__()
        self.stop, self._drops = Flag(), drops
        # How many may be between the source and the consumer. Only the reader writes it.
        self.capacity = 1
        self._reader: Flag | None = None
        # The job that the device reads in the source's own memory.
        self._borrower: Job | None = None
        # The source's own error, until it is raised.
        self._errors: list[BaseException] = []
        self.dropped, self._ended = 0, False
        # These are set before the first frame: the runtime, and what a pipeline with state needs.
        self.flow: Any = None
        self.relay: Relay | None = None

    def leave_to_consumer(self, job: Job) -> bool:
        """For a job that was added. Gives False unless a consumer waits, or has enough frames to take before it."""
        with when_free(self._lock):
            if is_near := not self.closed and (self.awaited or len(self._entries) > self.capacity // 4 + 1):
                self._unstarted.append(job)
                self._wake_consumers()
            return is_near

    def attend(self) -> Awaitable[None] | None:
        try:
            while self._unstarted:
                job = self._unstarted.popleft()
                job.caller = threading.get_ident()
                self.flow.submit_soon(job)
            head = self._entries[0].job
        except IndexError:
            return None
        polled = head.polled
        return self.flow.poll(head) if polled and polled[0].poll(polled[1]) else None

    def take(self) -> Result | Flag | None:
        try:
            return super().take()
        finally:
            if self.relay:
                self.pass_state_on()

    def job_done(self, job: Job) -> None:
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
                entries = itertools.islice(self._entries, 1 if self._drops else None)
                job = None if relay.busy else next((entry.job for entry in entries if not entry.job.done), None)
                relay.busy = relay.busy or job
            if job:
                relay.hand_to(job)
                self.flow.submit_soon(job)

    def add(self, entry: Entry, borrows: bool) -> bool:
        """Before the job is submitted. Gives whether any frame was dropped."""
        with when_free(self._lock):
            if not self.closed:
                self._entries.append(entry)
                self._borrower = entry.job if borrows and not entry.job.done else None
                if self._entries[0].job.done:
                    self._wake_consumers()
            stale = [entry.job] if self.closed else self._take_out_stale()
        for job in stale:
            job.cancel()
        return bool(stale)

    def _is_full(self, slack: int = 0) -> bool:
        """Errors are never dropped, so even with drop_oldest a consumer that is away can hold the source back."""
        most = 2 * self.capacity + 2 if self._drops else self.capacity
        return (len(self._entries) + slack >= most or self._borrower is not None) and not self.closed

    def room(self) -> Flag | None:
        with when_free(self._lock):
            self._reader = Flag() if self._is_full() else None
            return self._reader

    def end(self, error: BaseException | None) -> None:
        with when_free(self._lock):
            self._ended, self._errors = True, [] if error is None or self.closed else [error]
            self._wake_consumers()

    def _wake_reader(self) -> None:
        # Where the window is deep, the reader is woken for several frames at once, as each waking costs the GIL.
        slack = 0 if self._drops or self.closed else self.capacity // 8 * 4
        if self._reader and not self._is_full(slack):
            self._reader.set()
            self._reader = None

    def _has_more(self) -> bool:
        if self._errors:
            raise self._errors.pop()
        return not self._ended

    def _taken(self, entry: Entry) -> None:
        if self.relay:
            self.relay.take_from(entry.job)
        if entry.job is self._borrower:
            self._borrower = None
        self._wake_reader()

    def _finished(self, job: Job) -> list[Job]:
        if self.relay:
            self.relay.take_from(job)
        if job is not self._borrower and not self._drops:
            return []
        self._borrower = None if job is self._borrower else self._borrower
        stale = self._take_out_stale()
        self._wake_reader()
        return stale

    def _closing(self, abandoned: deque[Entry]) -> None:
        self.relay = None
        self.stop.set()
        self._wake_reader()

    def _describe(self, result: Result, note: Any) -> None:
        result.index, result.source = note

    def _may_drop(self, job: Job) -> bool:
        if self.relay:
            return not job.done and job is not self.relay.busy
        return (job.done or not job.started) and job.error is None

    def _take_out_stale(self) -> list[Job]:
        """Shrink to the capacity by the oldest frames that are finished or have not begun, unless one is awaited.

        Dropping frames that are on the device would waste it, and a fast source would then starve the consumer.
        The newest stays too, as it may be the last.
        """
        if not self._drops or (excess := len(self._entries) - self.capacity) <= 0:
            return []
        older = itertools.islice(self._entries, self.awaited, len(self._entries) - 1)
        stale = [entry for entry in older if self._may_drop(entry.job)][:excess]
        for entry in stale:
            self._entries.remove(entry)
            _log.debug("a stream dropped frame %d", entry.note[0])
        self.dropped += len(stale)
        if self._entries[0].job.done:
            self._wake_consumers()
        return [entry.job for entry in stale]
