"""The frames of a stream that have been read and are not yet delivered."""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
from collections import deque
from collections.abc import Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from clflow.result import Result
from clflow.streaming.readers import Flag
from clflow.util.event_loop import COPY, POLL_SECONDS, QUICK, Signal, next_turn
from clflow.util.workers import hand_over

if TYPE_CHECKING:
    from clflow.runtime.execution.job import Job

_log = logging.getLogger("clflow")

# The longest that a consumer whose results are always ready goes without letting the loop's other tasks run.
_TURN_SECONDS = 1e-3
# The longest that such a consumer stands aside for the reader thread.
_ASIDE_SECONDS = 100e-6

# A frame's place in the source, its job, and the item itself if that is kept.
_Entry = tuple[int, "Job", Any]


class Window:
    """One feeder puts jobs in, from a thread or from the loop, and consumers take results out in order.

    At thousands of frames a second, handing each between threads would cost more than the frame. So consumers
    poll the jobs that are not yet due, rather than have a waiter thread do it. And while deliveries are `brisk`,
    the source is read in bursts, and consumers start the jobs too. They also do so for a reader that copies one frame
    after another, as its copies are all that limit the stream.
    """

    def __init__(self, capacity: int, drops: bool, borrows: bool, stages_ahead: bool, plain: bool = False) -> None:
        """With `borrows`, the source waits while the device reads a frame in the caller's device memory.
        With `stages_ahead`, frames may still need their staging copy, and workers make several at once.
        A `plain` window's consumers neither start nor poll a job, as Ctrl-C could leave it half ended."""
        self._drops, self._borrows, self._stages_ahead, self.plain = drops, borrows, stages_ahead, plain
        # Whether consumers may start and poll jobs.
        self.attended = not (drops or plain)
        # Only the feeder writes these.
        self.capacity, self._most = capacity, 2 * capacity + 2 if drops else capacity
        self._expected = False
        # Only the loop's thread writes these, unless the window is plain.
        self._feeder: Signal | None = None
        self._consumers = 0
        self._brisk_until = self._turn_due = 0.0
        # Whoever starts a job adds it here, and the worker that staged it takes it out, under the lock.
        self._staging: set[Job] = set()
        # The jobs that a consumer is to start, and whether each is staged. Added under the lock; the loop takes them.
        self._unstarted: deque[tuple[Job, bool]] = deque()
        # Everything below is written under the lock.
        self._lock = threading.Lock()
        self._room = threading.Condition(self._lock)
        self._filled = threading.Condition(self._lock)
        self._jobs: deque[_Entry] = deque()
        self._sleepers: list[Signal | Flag] = []
        self._borrower: Job | None = None
        # The source's own error, until it is raised.
        self._errors: list[BaseException] = []
        self.dropped = self._read = 0
        self.closed = self._ended = self._reader_waits = False

    @property
    def brisk(self) -> bool:
        return perf_counter() < self._brisk_until

    @property
    def full(self) -> bool:
        """Errors are never dropped, so even with drop_oldest a consumer that is away can hold the source back."""
        return (len(self._jobs) >= self._most or self._borrower is not None) and not self.closed

    def widen(self, frames: int) -> None:
        self.capacity += frames
        self._most += frames

    def expect(self) -> None:
        """The reader will put a job in once it has copied one frame. Until then consumers sleep, and leave it the
        interpreter."""
        self._expected = True

    def block_until_room(self) -> None:
        with self._lock:
            while self.full:
                self._reader_waits = True
                self._filled.notify()
                self._room.wait()
            self._reader_waits = False

    async def wait_for_room(self) -> None:
        """For a feeder on the loop that has found the window full."""
        while True:
            self._feeder = Signal()
            # A waiter thread may have ended the wait before it could see the signal.
            if self.full:
                await self._feeder.wait()
            if not self.full:
                return

    def put(self, job: Job, source: Any = None, on_loop: bool = False) -> None:
        with self._lock:
            if not self.closed:
                self._jobs.append((self._read, job, source))
            victims = [(self._read, job, source)] if self.closed else self._take_out_stale() if self._drops else ()
            if job.touches_device and self._borrows and not job.done:
                self._borrower = job
            self._read += 1
            awaited, self._expected = self._expected and self._consumers > 0, False
            if self._sleepers and (awaited or (self._jobs and self._jobs[0][1].done)):
                self._wake_consumers()
            soon = not self._sleepers and (on_loop or awaited or perf_counter() < self._brisk_until)
            attended = self.attended and not (self.closed or self._borrower or job.done)
            job.polled = attended and (soon or len(self._jobs) > 1)
            if attended and soon and not on_loop:
                self._unstarted.append((job, False))
                return
        if victims:
            self._drop(victims)
        self._start(job)

    def end(self, error: BaseException | None) -> None:
        with self._lock:
            self._ended, self._errors = True, [] if error is None or self.closed else [error]
            self._wake_consumers()

    def close(self) -> None:
        with self._lock:
            self.closed = True
            abandoned = list(self._jobs)
            self._jobs.clear()
            self._room.notify()
            self._wake_consumers()
        for _, job, _ in reversed(abandoned):
            job.cancel()
        while self._unstarted:
            self._unstarted.popleft()[0].discard()

    def job_done(self, job: Job) -> None:
        with self._lock:
            if self._sleepers and self._jobs and self._jobs[0][1] is job:
                self._wake_consumers()
            victims = self._take_out_stale() if self._drops else ()
            if victims or job is self._borrower:
                self._borrower = None if job is self._borrower else self._borrower
                self._wake_feeder()
        if victims:
            self._drop(victims)

    async def take(self) -> Result:
        """Cancelling loses no frame."""
        self._consumers += 1
        try:
            if (now := perf_counter()) >= self._turn_due:
                await self._give_turn()
            deadline = now + POLL_SECONDS
            while True:
                while self._unstarted:
                    self._start(*self._unstarted.popleft())
                try:
                    head: Job | None = self._jobs[0][1]
                except IndexError:
                    head = None
                pending = head.poll() if head else False
                with self._lock:
                    now = perf_counter()
                    if self._jobs and self._jobs[0][1].done:
                        index, job, source = self._take_head(now)
                        break
                    if self.closed or (self._ended and not self._jobs):
                        raise self._errors.pop() if self._errors else StopAsyncIteration
                    soon = (pending or (head is None and now < self._brisk_until)) and not self._expected
                    signal = None if self._unstarted or (soon and now < deadline) else Signal()
                    if signal:
                        self._sleepers.append(signal)
                        # Whoever is staging a job wakes the consumer itself.
                        woken = self._expected or not self._jobs or self._jobs[0][1] in self._staging
                        head = None if woken else self._jobs[0][1]
                await (self._sleep(signal, head) if signal else self._give_turn())
        finally:
            self._consumers -= 1
        result = job.outcome()
        result.index, result.source = index, source
        return result

    def take_blocking(self) -> Result:
        with self._lock:
            self._consumers += 1
        try:
            while True:
                with self._lock:
                    if self._jobs and self._jobs[0][1].done:
                        index, job, source = self._take_head(0)
                        break
                    if self.closed or (self._ended and not self._jobs):
                        raise self._errors.pop() if self._errors else StopIteration
                    self._sleepers.append(flag := Flag())
                flag.block()
        finally:
            with self._lock:
                self._consumers -= 1
        result = job.outcome()
        result.index, result.source = index, source
        return result

    def _take_head(self, now: float) -> _Entry:
        entry = self._jobs.popleft()
        if self._sleepers:
            # They wait for news of this job, which may come too late to find it at the head.
            self._wake_consumers()
        if self.plain:
            self._wake_feeder()
        else:
            self._make_room(now)
        return entry

    def _wake_feeder(self) -> None:
        self._room.notify()
        if feeder := self._feeder:
            feeder.set()

    async def _give_turn(self) -> None:
        self._turn_due = perf_counter() + _TURN_SECONDS
        await next_turn()

    async def _sleep(self, signal: Signal, head: Job | None) -> None:
        try:
            if head:
                head.watch()
            await signal.wait()
        except BaseException:
            with self._lock, contextlib.suppress(ValueError):
                self._sleepers.remove(signal)
            raise

    def _wake_consumers(self) -> None:
        while self._sleepers:
            self._sleepers.pop().set()

    def _make_room(self, now: float) -> None:
        brisk, self._brisk_until = now < self._brisk_until, now + POLL_SECONDS
        # Reading in bursts leaves the source unread for a while, which would make a dropping stream stale.
        if brisk and not self._drops and len(self._jobs) > self.capacity // 2:
            return
        if self._feeder:
            self._feeder.set_here()
            self._turn_due = now
            return
        self._room.notify()
        # A busy loop lets go of the interpreter too briefly for the reader to get it. That thread has been
        # waking since the window was half empty, so by now it is quick to take its turn.
        if brisk and self._reader_waits and len(self._jobs) <= self.capacity // 4:
            self._reader_waits = False
            self._filled.wait(_ASIDE_SECONDS)
            self._brisk_until = perf_counter() + POLL_SECONDS

    def _take_out_stale(self) -> list[_Entry]:
        """Shrink to the capacity by the oldest frames that are finished or have not begun, unless one is due.

        Dropping frames that are on the device would waste it, and a fast source would then starve the consumer.
        The newest stays too, as it may be the last.
        """
        excess = len(self._jobs) - self.capacity
        if excess <= 0:
            return []
        older = itertools.islice(self._jobs, 1 if self._consumers else 0, len(self._jobs) - 1)
        stale = [entry for entry in older if ((job := entry[1]).done or not job.started) and job.error is None][:excess]
        for entry in stale:
            self._jobs.remove(entry)
        self.dropped += len(stale)
        return stale

    def _drop(self, victims: Sequence[_Entry]) -> None:
        for index, job, _ in victims:
            job.cancel()
            _log.debug("a stream dropped frame %d", index)

    def _start(self, job: Job, staged: bool = False) -> None:
        if self._stages_ahead and job.polled and not staged:
            try:
                if job.stage(QUICK) is COPY and job.is_frame:
                    self._staging.add(job)
                    hand_over("frame", self._stage, job)
                    return
            except Exception as error:
                job.fail(error)
        job.start(QUICK)

    def _stage(self, job: Job) -> None:
        """A worker only copies. Each OpenCL call would cost it another wait for the interpreter lock."""
        try:
            job.stage(COPY)
        except Exception as error:
            job.fail(error)
        with self._lock:
            self._staging.discard(job)
            if self._consumers and not self.closed:
                self._unstarted.append((job, True))
                self._wake_consumers()
                return
        job.start(QUICK)
