"""The frames of a stream that have been read and are not yet delivered."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from time import perf_counter
from typing import TYPE_CHECKING

from clflow.patience import NONE, POLL_SECONDS, Patience, Signal, TooSlow, next_turn
from clflow.result import Result
from clflow.workers import hand_over

if TYPE_CHECKING:
    from clflow.runtime.job import Job

# The longest that a consumer whose results are always ready goes without letting the loop's other tasks run.
_TURN_SECONDS = 1e-3
# The longest that such a consumer stands aside for the reader thread.
_ASIDE_SECONDS = 100e-6


class Window:
    """One feeder puts jobs in, from a thread or from the loop, and consumers take results out in order.

    At thousands of frames a second, handing each between threads would cost more than the frame. So consumers
    poll the jobs that are not yet due, rather than have a waiter thread do it. And while deliveries are `brisk`,
    the source is read in bursts, and consumers start the jobs too.
    """

    def __init__(self, capacity: int, drops: bool, borrows: bool, stages_ahead: bool) -> None:
        """With `borrows`, the source waits while the device reads a frame in the caller's device memory.
        With `stages_ahead`, frames may still need their staging copy, and workers make several at once."""
        self.capacity, self._drops, self._borrows, self._stages_ahead = capacity, drops, borrows, stages_ahead
        self.dropped = 0
        self.closed = False
        # Each job with its place in the source.
        self._jobs: deque[tuple[int, Job]] = deque()
        self._lock = threading.Lock()
        self._room = threading.Condition(self._lock)
        self._filled = threading.Condition(self._lock)
        self._reader_waits = False
        self._feeder: Signal | None = None
        self._sleepers: list[Signal] = []
        self._borrower: Job | None = None
        self._staging: set[Job] = set()
        # The jobs that a consumer is to start, and whether each has been staged.
        self._unstarted: deque[tuple[Job, bool]] = deque()
        self._read = self._consumers = 0
        self._ended = False
        # The source's own error, until it is raised.
        self._errors: list[BaseException] = []
        self._brisk_until = self._turn_due = 0.0

    @property
    def brisk(self) -> bool:
        return perf_counter() < self._brisk_until

    @property
    def full(self) -> bool:
        """Errors are never dropped, so even with drop_oldest a consumer that is away can hold the source back."""
        most = 2 * self.capacity + 2 if self._drops else self.capacity
        return (len(self._jobs) >= most or self._borrower is not None) and not self.closed

    def block_until_room(self) -> None:
        with self._lock:
            while self.full:
                self._reader_waits = True
                self._filled.notify()
                self._room.wait()
            self._reader_waits = False

    async def wait_for_room(self) -> None:
        while self.full:
            self._feeder = Signal()
            # A waiter thread may have ended the wait before it could see the signal.
            if self.full:
                await self._feeder.wait()

    def put(self, job: Job, on_loop: bool = False) -> None:
        with self._lock:
            victim = job if self.closed else self._stalest() if self._drops else None
            if victim is not job:
                self._jobs.append((self._read, job))
            if job.touches_device and self._borrows and not job.done:
                self._borrower = job
            self._read += 1
            if self._sleepers and self._jobs and self._jobs[0][1].done:
                self._wake_consumers()
            soon = not self._sleepers and (on_loop or perf_counter() < self._brisk_until)
            attended = not (self._drops or self.closed or self._borrower or job.done)
            job.polled = attended and (soon or len(self._jobs) > 1)
            if attended and soon and not on_loop:
                self._unstarted.append((job, False))
                return
        if victim:
            victim.cancel()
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
        for _index, job in reversed(abandoned):
            job.cancel()
        while self._unstarted:
            self._unstarted.popleft()[0].discard()

    def job_done(self, job: Job) -> None:
        with self._lock:
            if self._sleepers and self._jobs and self._jobs[0][1] is job:
                self._wake_consumers()
            if job is self._borrower:
                self._borrower = None
                self._room.notify()
                if self._feeder:
                    self._feeder.set()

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
                with self._lock:
                    head = self._jobs[0][1] if self._jobs else None
                pending = head.poll() if head else False
                with self._lock:
                    now = perf_counter()
                    if self._jobs and self._jobs[0][1].done:
                        index, job = self._jobs.popleft()
                        self._make_room(now)
                        break
                    if self.closed or (self._ended and not self._jobs):
                        raise self._errors.pop() if self._errors else StopAsyncIteration
                    soon = pending or (head is None and now < self._brisk_until)
                    signal = None if self._unstarted or (soon and now < deadline) else Signal()
                    if signal:
                        self._sleepers.append(signal)
                        # The worker that stages a job wakes the consumer itself.
                        head = self._jobs[0][1] if self._jobs and self._jobs[0][1] not in self._staging else None
                await (self._sleep(signal, head) if signal else self._give_turn())
        finally:
            self._consumers -= 1
        result = job.outcome()
        result.index = index
        return result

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
        if brisk and len(self._jobs) > self.capacity // 2:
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

    def _stalest(self) -> Job | None:
        """If there is no room, take out the oldest frame that is finished or has not begun, unless it is due.

        Dropping frames that are on the device would waste it, and a fast source would then starve the consumer.
        """
        for at, (_, job) in enumerate(self._jobs if len(self._jobs) >= self.capacity else ()):
            if (job.done or not job.started) and job.error is None and not (at == 0 and self._consumers):
                del self._jobs[at]
                self.dropped += 1
                return job
        return None

    def _start(self, job: Job, staged: bool = False) -> None:
        if self._stages_ahead and job.polled and not staged:
            try:
                job.stage(NONE)
            except TooSlow as slow:
                if slow.needed is Patience.COPY and job.is_frame:
                    self._staging.add(job)
                    hand_over("frame", self._stage, job)
                    return
            except Exception as error:
                job.fail(error)
        job.start(NONE)

    def _stage(self, job: Job) -> None:
        """A worker only copies. Each OpenCL call would cost it another wait for the interpreter lock."""
        try:
            job.stage(Patience.COPY)
        except Exception as error:
            job.fail(error)
        with self._lock:
            self._staging.discard(job)
            if self._consumers and not self.closed:
                self._unstarted.append((job, True))
                self._wake_consumers()
                return
        job.start(NONE)
