"""Who goes next on one device. Jobs wait in lanes, and runs wait for a place. No I/O is here.

A lane holds the waiting jobs of one pipeline and kind of input. One thread at a time has the lane's turn: it waits
until the device has room, and takes whatever waits by then as one batch. So batches grow with the load, and need no
timer. A thread gives up the turn when it starts something slow that needs no GIL, such as a copy, so that the next
batch overlaps it.
"""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Hashable
from itertools import islice
from typing import Any, Protocol

from clflow.errors import DeviceError
from clflow.runtime.execution.job import Job
from clflow.util.workers import when_free

# Runs beyond `depth`, up to `deepest`, are admitted while they all fit these bytes.
_DEEP_BYTES = 128 << 20
# The threads that one lane keeps busy, and the jobs that go as one batch.
_LANE_THREADS, _MOST_JOINED = 4, 256


class Scheduled(Protocol):
    """What the scheduler knows of a run: the device memory that it needs, and the compute queue that it is given."""

    nbytes: int
    queue: int


class Lane:
    def __init__(self, key: Hashable, joins: bool) -> None:
        self.key, self.joins = key, joins
        self.jobs: dict[Job, None] = {}
        # The threads that work for it, and the one of those that has the turn.
        self.threads: set[Turn] = set()
        self.turn: Turn | None = None


class Turn:
    """Stands for one thread in a lane, which starts with the turn."""

    def __init__(self, lane: Lane) -> None:
        self.lane, lane.turn = lane, self
        lane.threads.add(self)


class Scheduler:
    """Any thread may call it. Everything in it is written under its lock."""

    def __init__(self, depth: int, deepest: int, limit: int, queues: int) -> None:
        self.depth, self._deepest, self._limit = depth, deepest, limit
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        # Why no more runs are taken, once that is so.
        self.refusal: str | None = None
        self._lanes: dict[Hashable, Lane] = {}
        self._lane_of: dict[Job, Lane] = {}
        # The runs that have a place; and the runs and lanes that wait for one, in order of arrival.
        self.running: set[Scheduled] = set()
        self._line: deque[Any] = deque()
        self.reserved, self._queue_loads = 0, [0] * queues
        # By the name of a field of `Stats`.
        self.counts = defaultdict[str, int](int)

    @property
    def waiting(self) -> int:
        with when_free(self._lock):
            return len(self._lane_of) + sum(type(each) is not Turn for each in self._line)

    @property
    def load(self) -> int:
        return len(self.running) + self.waiting

    def count(self, name: str, count: int) -> None:
        with when_free(self._lock):
            self.counts[name] += count

    def depth_for(self, nbytes: int) -> int:
        """How many runs of this size are admitted at once."""
        return min(max(_DEEP_BYTES // max(nbytes, 1), self.depth), self._deepest)

    def is_free(self, joins: bool) -> bool:
        """Whether a job would gain nothing by waiting, though it `joins` others. It is a glance, without the lock."""
        return not (self._lanes or self._line or self.refusal) and (
            not self.running if joins else self._has_room(joins)
        )

    def enter(self, job: Job, key: Hashable, joins: bool) -> Turn | None:
        """Put a job in its lane. Gives a turn for a new worker, if the lane needs one."""
        with when_free(self._lock):
            if self.refusal:
                raise DeviceError(self.refusal)
            if (lane := self._lanes.get(key)) is None:
                lane = self._lanes[key] = Lane(key, joins)
            lane.jobs[job], self._lane_of[job] = None, lane
            return self._next_turn(lane)

    def _next_turn(self, lane: Lane) -> Turn | None:
        return Turn(lane) if lane.turn is None and lane.jobs and len(lane.threads) < _LANE_THREADS else None

    def give_up(self, turn: Turn, leaves: bool) -> Turn | None:
        """Give up the lane's turn, and with `leaves` the lane too. Gives the next turn, if jobs are waiting."""
        lane = turn.lane
        with when_free(self._lock):
            if lane.turn is turn:
                lane.turn = None
            if leaves:
                lane.threads.discard(turn)
                if not (lane.threads or lane.jobs) and self._lanes.get(lane.key) is lane:
                    del self._lanes[lane.key]
            return self._next_turn(lane)

    def take(self, turn: Turn, wait: bool) -> list[Job] | None:
        """The lane's next batch, once the device has room. None if it has none now, and the thread may not `wait`."""
        lane = turn.lane
        with when_free(self._lock):
            if lane.jobs and (self._line or not self._has_room(lane.joins)):
                if not wait:
                    return None
                self._wait_in_line(turn, lambda: not lane.jobs or self._has_room(lane.joins))
            jobs = [*islice(lane.jobs, _MOST_JOINED if lane.joins else 1)]
            for job in jobs:
                job.started = True
                del lane.jobs[job], self._lane_of[job]
            return jobs

    def _has_room(self, joins: bool) -> bool:
        """Jobs that can join would rather go in few large runs than in many small ones."""
        deep = not joins and self.reserved < _DEEP_BYTES
        return len(self.running) < (self._deepest if deep else self.depth)

    def _wait_in_line(self, waiter: object, is_ready: Any) -> None:
        self._line.append(waiter)
        try:
            self._changed.wait_for(lambda: self.refusal or (self._line[0] is waiter and is_ready()))
        finally:
            self._line.remove(waiter)
            self._changed.notify_all()

    def withdraw(self, job: Job) -> None:
        with when_free(self._lock):
            if lane := self._lane_of.pop(job, None):
                del lane.jobs[job]

    def admit(self, run: Scheduled, wait: bool) -> bool:
        """Give a run a place. False if there is none now, and the thread may not `wait`."""
        with when_free(self._lock):
            # A lane that waits for room has no claim before a batch that is already on its way.
            if not self._fits(run) or (self._line and any(type(each) is not Turn for each in self._line)):
                if not wait:
                    return False
                self._wait_in_line(run, lambda: self._fits(run))
            if self.refusal:
                raise DeviceError(self.refusal)
            loads = self._queue_loads
            run.queue = loads.index(min(loads)) if self.running else 0
            self.running.add(run)
            self.reserved += run.nbytes
            loads[run.queue] += 1
            return True

    def _fits(self, run: Scheduled) -> bool:
        reserved = self.reserved + run.nbytes
        return (
            len(self.running) < (self._deepest if reserved <= _DEEP_BYTES else self.depth) and reserved <= self._limit
        )

    def end(self, run: Scheduled, launches: int = 0, uploaded: int = 0, downloaded: int = 0) -> None:
        """Free a run's place, if it has one. The last two count bytes."""
        with when_free(self._lock):
            if run in self.running:
                self.running.remove(run)
                self.reserved -= run.nbytes
                self._queue_loads[run.queue] -= 1
                self.counts["kernel_launches"] += launches
                self.counts["bytes_uploaded"] += uploaded
                self.counts["bytes_downloaded"] += downloaded
                if self._line or self.refusal:
                    self._changed.notify_all()

    def refuse(self, reason: str) -> list[Job]:
        """Take no more runs. Gives the jobs that were in the lanes."""
        with when_free(self._lock):
            self.refusal = self.refusal or reason
            jobs, self._lane_of = [*self._lane_of], {}
            for lane in self._lanes.values():
                lane.jobs.clear()
            self._changed.notify_all()
            return jobs

    def wait_until_idle(self, timeout: float | None) -> bool:
        """After `refuse`. Gives whether the last run ended in time."""
        with when_free(self._lock):
            return self._changed.wait_for(lambda: not self.running, timeout)
