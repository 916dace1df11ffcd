"""The frames of several sources that have been read and are not yet delivered, and the batches that they form."""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

from clflow.errors import InputError
from clflow.result import Member, Result
from clflow.runtime.tracebacks import without_traceback
from clflow.streaming.failures import all_failed, log_failure
from clflow.streaming.relay import Relay
from clflow.streaming.window import Window
from clflow.util.event_loop import Flag
from clflow.util.workers import when_free

if TYPE_CHECKING:
    from clflow.runtime.execution.job import Job

_log = logging.getLogger("clflow")

# Where frames are dropped to keep results fresh, more batches than this would go stale ahead of a slow consumer.
_FRESH_BATCHES = 2


class Lane:
    """One source. Its fields are written under the lock of its `Lanes`, except by `skip`."""

    def __init__(self, name: str, drops: bool) -> None:
        self.name, self.drops = name, drops
        # For a pipeline with state. Once the source has stopped, only its last frames keep it.
        self.relay: Relay | None = None
        self.frames: deque[Queued] = deque()
        # Set once no more is to be read.
        self.stop = Flag()
        self.read = 0
        # Whether the device has yet to read a frame in the source's own memory.
        self.lent = False
        # The frames that were dropped as they came, and are not yet counted. Only its reader writes it.
        self.skips = 0

    def skip(self) -> None:
        """It takes no lock, as hundreds of readers may be at it."""
        self.read, self.skips = self.read + 1, self.skips + 1


class Queued(NamedTuple):
    """A frame that fits the pipeline, in the job that read it. Those of one `kind` give results that can be joined."""

    lane: Lane
    member: Member
    job: Job
    kind: Hashable
    since: float
    relay: Relay | None


class _Batch(NamedTuple):
    """A job's note. The last two lists are emptied as its job ends."""

    members: list[Member]
    # The lanes whose memory it borrows.
    lenders: list[Lane]
    # For a pipeline with state, each frame's lane and relay.
    relays: list[tuple[Lane, Relay]]


class Lanes(Window):
    """Readers put frames in, and one batcher turns them into jobs."""

    def __init__(self, batch: int, max_wait: float, keep_open: bool) -> None:
        super().__init__()
        self._size, self._max_wait, self._keep_open = batch, max_wait, keep_open
        # The runs at once on a device, and the devices. They are set before the first frame.
        self.depth = self.devices = 1
        # For a pipeline with state, so is what makes a source's relay.
        self.new_relay: Callable[[], Relay] | None = None
        # Everything below is written under the lock.
        self._batcher = threading.Condition(self._lock)
        # The sources that were not removed, and those of them that are still read.
        self._named: dict[str, Lane] = {}
        self._live: set[Lane] = set()
        # The lanes that have frames. The first has the next turn.
        self._turns: dict[Lane, None] = {}
        self._queued = 0
        # The frames that the batcher has taken, and has not yet settled.
        self._forming = 0
        self._readers: dict[Lane, Flag] = {}
        self._errors: dict[str, BaseException] = {}
        self._dropped: dict[str, int] = {}
        # A log's handler may do anything, so none is called under the lock.
        self._unlogged: deque[tuple[str, BaseException]] = deque()
        self._raised = self._any_drops = False

    def errors(self) -> dict[str, BaseException]:
        with when_free(self._lock):
            return dict(self._errors)

    def dropped(self) -> dict[str, int]:
        with when_free(self._lock):
            return self._dropped | {name: self._dropped[name] + lane.skips for name, lane in self._named.items()}

    @property
    def count(self) -> int:
        return len(self._live)

    def open(self, name: str, drops: bool) -> Lane:
        with when_free(self._lock):
            if self.closed:
                raise InputError(f"cannot add {name!r}: the block has been left")
            lane, before = Lane(name, drops), self._named.get(name)
            if before in self._live:
                raise InputError(f"there is already a source named {name!r}; remove it first")
            if before and before.frames:
                # What is left of the name's last source goes first.
                lane.frames, before.frames = before.frames, lane.frames
                self._turns[lane] = self._turns.pop(before)
            self._named[name], self._raised = lane, False
            self._errors.pop(name, None)
            self._dropped.setdefault(name, 0)
            self._live.add(lane)
            self._any_drops |= drops
            return lane

    def remove(self, name: str) -> None:
        with when_free(self._lock):
            if name not in self._named:
                raise InputError(f"there is no source named {name!r}")
            lane = self._named.pop(name)
            self._stop(lane)
            self._empty(lane)
            self._errors.pop(name, None)

    def end(self, lane: Lane, error: BaseException | None = None, lost: int = 0) -> None:
        """The source has no more, or has failed with `lost` frames read in vain. Those before them still arrive."""
        with when_free(self._lock):
            self._dropped[lane.name] += lost + lane.skips
            lane.skips = 0
            if lane not in self._live:
                return
            if error is not None:
                self._errors[lane.name] = without_traceback(error, of_source=True)
            self._stop(lane)
        if error is not None:
            log_failure(lane.name, error)

    def _stop(self, lane: Lane) -> None:
        self._live.discard(lane)
        lane.relay = None
        self._any_drops = any(each.drops for each in self._live)
        lane.stop.set()
        self._wake_all()

    def _empty(self, lane: Lane) -> None:
        self._drop_oldest(lane, len(lane.frames))
        self._turns.pop(lane, None)
        self._wake_readers()

    def _drop_oldest(self, lane: Lane, count: int) -> None:
        self._dropped[lane.name] += count
        self._queued -= count
        for _ in range(count):
            lane.frames.popleft().job.let_go()

    def _closing(self, abandoned: deque[Job]) -> None:
        self._live.clear()
        for lane in self._named.values():
            lane.relay = None
            lane.stop.set()
            self._empty(lane)
        for job in abandoned:
            self._count_dropped(job.note.members)
        self._wake_all()

    def _count_dropped(self, members: Sequence[Member]) -> None:
        for member in members:
            self._dropped[member.name] += 1

    def _wake_all(self) -> None:
        self._batcher.notify()
        self._wake_readers()
        self._wake_consumers()

    # For a source's reader.

    def put(self, lane: Lane, job: Job, kind: Hashable, source: Any, since: float, borrows: bool) -> bool:
        """Gives whether a frame was dropped."""
        with when_free(self._lock):
            if self.new_relay and not (lane.relay or lane.stop.is_set):
                lane.relay = self.new_relay()
            queued = Queued(lane, Member(lane.name, lane.read, source), job, kind, since, lane.relay)
            lane.read += 1
            stale = [queued]
            if not lane.stop.is_set:
                # Frames from before a skip are too old to keep.
                excess = len(lane.frames) if lane.skips else lane.drops and self._is_full(lane)
                stale = [lane.frames.popleft() for _ in range(excess)]
                lane.frames.append(queued)
                lane.lent, self._turns[lane] = borrows, None
                self._queued += 1 - excess
                # The first frame starts the batcher's clock.
                if self._queued in (1, self._size) or lane.lent or lane.relay:
                    self._batcher.notify()
            self._dropped[lane.name] += len(stale) + lane.skips
            lane.skips = 0
        for frame in stale:
            frame.job.let_go()
            _log.debug("source %r dropped frame %d", lane.name, frame.member.index)
        return bool(stale)

    def _is_full(self, lane: Lane) -> bool:
        """A source may go past its own share to fill a batch, so that one that stalls slows no other.

        With state that would fill none, as a batch has one frame of each source.
        """
        return len(lane.frames) >= self.depth and (self._queued >= self._size or lane.relay is not None)

    def _holds_back(self, lane: Lane) -> bool:
        return (lane.lent or (not lane.drops and self._is_full(lane))) and not lane.stop.is_set

    def room(self, lane: Lane) -> Flag | None:
        """What to wait for, if anything, before the source is read again."""
        if lane.drops and not lane.lent:
            return None
        with when_free(self._lock):
            return self._readers.setdefault(lane, Flag()) if self._holds_back(lane) else None

    def _wake_readers(self) -> None:
        for lane in [lane for lane in self._readers if not self._holds_back(lane)]:
            self._readers.pop(lane).set()

    # For the batcher, which hands each batch that it takes to `add`.

    def next_batch(self) -> list[Queued]:
        """Blocks until one is due. It is empty once the block is left."""
        with when_free(self._lock):
            while not self.closed:
                if (left := self._time_left()) is not None and left <= 0:
                    return self._take_turns()
                self._batcher.wait(left)
            return []

    def _time_left(self) -> float | None:
        """Until the next batch is due, or None if that takes more than time."""
        most = min(self.depth, _FRESH_BATCHES) if self._any_drops and not self.awaited else self.depth
        if not self._queued or len(self._jobs) >= most * self.devices:
            return None
        if not (ready := self._ready()):
            return None
        if self.new_relay:
            waited_for = (lane for lane in self._live if not (lane.frames or (lane.relay and lane.relay.busy)))
            is_due = len(ready) >= self._size or not any(waited_for)
        else:
            is_due = self._queued >= self._size or all(lane.lent for lane in self._live)
        if is_due:
            return 0
        oldest = min([lane.frames[0].since for lane in ready])
        return min(oldest + self._max_wait - monotonic(), threading.TIMEOUT_MAX)

    def _ready(self) -> Collection[Lane]:
        """The lanes whose first frames may go, in turn. With state, a frame waits until the one before is done."""
        if not self.new_relay:
            return self._turns
        return [lane for lane in self._turns if not ((relay := lane.frames[0].relay) and relay.busy)]

    def _take_turns(self) -> list[Queued]:
        """A frame from each lane in turn. One whose results cannot join the first's keeps its turn for the next."""
        taken, lanes = list[Queued](), deque(self._ready())
        # A source that overflows while others wait would else stay a whole lane's length behind.
        for lane in itertools.islice(lanes, self._size if len(self._turns) > self._size else 0):
            if lane.drops and (lane.skips or len(lane.frames) >= self.depth):
                self._drop_oldest(lane, len(lane.frames) - 1)
        kind = lanes[0].frames[0].kind
        while lanes and len(taken) < self._size:
            if (lane := lanes.popleft()).frames[0].kind == kind:
                taken.append(lane.frames.popleft())
                del self._turns[lane]
                if lane.frames:
                    self._turns[lane] = None
                    if not self.new_relay:
                        lanes.append(lane)
        self._queued -= len(taken)
        self._forming = len(taken)
        self._wake_readers()
        # In the order of their arrival they mostly lie end to end, and so go up in one piece.
        return sorted(taken, key=lambda frame: frame.since)

    def add(self, job: Job, frames: Sequence[Queued], borrows: bool) -> bool:
        """Before the job is submitted. Gives whether it is still wanted."""
        members = [frame.member for frame in frames]
        relays = [(frame.lane, frame.relay) for frame in frames if frame.relay]
        lenders = [frame.lane for frame in frames if frame.job.borrows] if borrows else []
        with when_free(self._lock):
            self._forming = 0
            if self.closed:
                self._count_dropped(members)
            else:
                job.note = _Batch(members, lenders, relays)
                self._jobs.append(job)
                for _, relay in relays:
                    relay.busy = job
            return not self.closed

    def _settle(self, job: Job) -> None:
        """For a job that is done. The consumer may take it before the news of that arrives, so both call this."""
        members, lenders, relays = job.note
        while lenders:
            lenders.pop().lent = False
            self._wake_readers()
        while relays:
            (lane, relay), place = relays.pop(), len(relays)
            relay.take_from(job, place)
            if (error := job.errors.get(place)) and job.error is None:
                error.item = members.pop(place).index
                self._fail(lane, error)
            self._batcher.notify()

    def _fail(self, lane: Lane, error: InputError) -> None:
        """A frame did not fit its source's state, which ends that source. The frames behind it are not run."""
        self._dropped[lane.name] += 1
        if self._named.get(lane.name) is lane:
            self._errors[lane.name] = without_traceback(error, of_source=True)
            self._stop(lane)
            self._empty(lane)
        self._unlogged.append((lane.name, error))

    def take(self) -> Result | Flag | None:
        # A batch may have lost all its frames.
        while isinstance(found := super().take(), Result) and not found.members:
            pass
        with contextlib.suppress(IndexError):
            while self._unlogged:
                log_failure(*self._unlogged.popleft())
        return found

    def job_done(self, job: Job) -> None:
        with when_free(self._lock):
            if job in self._jobs:
                self._settle(job)
        super().job_done(job)

    def _taken(self, job: Job) -> None:
        self._settle(job)
        if self._queued:
            self._batcher.notify()
        if job.error is not None:
            self._count_dropped(job.note.members)

    def _result(self, job: Job, note: Any) -> Result:
        result = job.outcome()
        result.members, result.errors = tuple(note.members), {}
        return result

    def _has_more(self) -> bool:
        if self._keep_open or self._live or self._queued or self._forming:
            return True
        if self._named and self._named.keys() <= self._errors.keys() and not self._raised:
            self._raised = True
            raise all_failed({name: self._errors[name] for name in self._named})
        return False
