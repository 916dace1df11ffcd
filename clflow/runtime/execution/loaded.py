"""A plan on one device, in two parts: what is built for it, and what follows from its sizes."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

from clflow.ir.symbols import Trace
from clflow.ir.tensor import Array, Shape
from clflow.planner.general import Binding, PlanBinder
from clflow.planner.parts import Step
from clflow.planner.plan import Plan
from clflow.runtime.memory.device_pool import Allocation, Key, coarse_class, size_class
from clflow.runtime.memory.rectangles import rectangles_of
from clflow.runtime.opencl.programs import Programs
from clflow.runtime.opencl.queues import Rectangle

_new = tuple.__new__


class Transfer(NamedTuple):
    """An upload of a feed, or a download of an output. `subject` is the position of that."""

    upward: bool
    subject: int
    slot: int
    # Whether its bytes count. Records do not, being arguments. And where the buffer lies over the host's array,
    # nothing is copied: the driver only learns of the change.
    counts: bool


def _transfer(plan: Plan, step: Step) -> Transfer:
    upward = step.kind == "upload"
    slot = (step.writes if upward else step.reads)[0]
    is_records = upward and plan.feeds[step.subject].made == "records"
    return Transfer(upward, step.subject, slot, plan.slots[slot].kind == "scratch" and not is_records)


class BuiltPlan:
    """A plan's kernel objects and the order of its commands. The sizes in `plan` may be symbols."""

    def __init__(self, plan: Plan, trace: Trace | None, programs: Programs, limit: int, largest: int) -> None:
        """`limit` bounds a run's memory, and `largest` each buffer."""
        self.plan, steps, slots = plan, plan.steps, plan.slots
        self.binder, self.limit, self.largest = PlanBinder(plan, trace), limit, largest
        self.launchers = [programs.load(step.kernel, step.label) if step.kernel else None for step in steps]
        self.kernels = sum(launcher is not None for launcher in self.launchers)
        awaited = {at for step in steps for at in step.waits}
        last = {step.queue: at for at, step in enumerate(steps)}
        # The run is over when these are. A queue is flushed after its last step, and before another waits on it.
        self.tails = sorted(set(last.values()) - awaited)
        self.last_queue = steps[self.tails[-1]].queue if self.tails else None
        # The first step on each queue, uploads apart, waits for the caller's events.
        heads = {step.queue: at for at, step in reversed(list(enumerate(steps))) if step.kind != "upload"}.values()
        # Each step with its place, its kernel object or else what it transfers, and whether it is a head or flushed.
        self.commands = [
            (at, step, launcher or _transfer(plan, step), at in heads, at in awaited or at in self.tails)
            for at, (step, launcher) in enumerate(zip(steps, self.launchers))
        ]
        self.one_queue = all(step.queue <= 0 for step in steps)
        # The slots that come from the device's pool, and which of them go to the caller.
        self.pooled = [at for at, slot in enumerate(slots) if slot.kind in ("scratch", "table", "given")]
        self.lent = [place for place, at in enumerate(self.pooled) if slots[at].kind == "given"]
        # Each with itself if it is a table, and whether its size is rounded up.
        rounded = ("scratch", "given") if self.binder.is_general else ("scratch",)
        self.pooled_kinds = [
            (at, slots[at] if slots[at].kind == "table" else None, slots[at].kind in rounded) for at in self.pooled
        ]
        self.table_bytes = sum(slot.nbytes for slot in slots if slot.kind == "table")
        self.input_feeds = {feed.name: feed for feed in plan.feeds if feed.made is None}
        self.host_feeds = [at for at, feed in enumerate(plan.feeds) if feed.way != "on_device"]
        # The feeds and outputs whose slots come from elsewhere, each with its position and its slot.
        placed = [(at, output.slot) for at, output in enumerate(plan.outputs) if output.slot is not None]
        self.borrowed_feeds = [(at, feed.slot) for at, feed in enumerate(plan.feeds) if feed.way != "upload"]
        self.borrowed_outputs = [(at, slot) for at, slot in placed if slot not in self.pooled]
        # The outputs that a kernel writes in host memory, with their slots, and those that are downloaded there.
        self.in_host_memory = {at: slot for at, slot in placed if slots[slot].kind == "host"}
        self.downloads = [s.subject for s in steps if s.kind == "download" and s.subject not in self.in_host_memory]
        # Some runtimes finish compiling in the first launch. Any thread may set this, and none clears it.
        self.launched = False
        # The most sources of a multiplex that the pools have been filled for.
        self.warmed = 0

    def for_one(self, row: Shape) -> SizedPlan:
        return SizedPlan(self, self.binder.bind_one(row), [row], 1)

    def for_many(self, table: Array, capacity: int = 0) -> SizedPlan:
        """Its memory has room for `capacity` such items, so that batches of every length use the same buffers."""
        return SizedPlan(self, self.binder.bind(table), table, max(capacity / len(table), 1))


class SizedPlan:
    """A built plan with the byte counts, launch sizes, arguments and geometry of some items. Those never change."""

    def __init__(self, built: BuiltPlan, binding: Binding, rows: Array | list[Shape], spare: float) -> None:
        self.built, self.plan, self.rows = built, built.plan, rows
        self.first, self.slot_bytes, self.feed_bytes, self.output_bytes, self.calls, self.records = binding
        slot_bytes, images, is_general = self.slot_bytes, self.first.images, self.records is not None
        rounded = coarse_class if is_general else size_class
        host_bytes = sum([slot_bytes[slot] for slot in built.in_host_memory.values()])
        # Rounding sizes up must not be what keeps a run out.
        for factor, most, room in ((spare, built.largest, 4), (1, built.largest, 1), (1, 0, 1)):
            keys = []
            for at, table, is_rounded in built.pooled_kinds:
                nbytes = slot_bytes[at]
                if is_rounded and not images[at]:
                    nbytes = rounded(nbytes if factor == 1 else max(min(round(nbytes * factor), most), nbytes), most)
                keys.append(_new(Key, (nbytes, images[at], table, False)))
            self.allocation = Allocation(keys, host_bytes, built.lent)
            if self.allocation.nbytes * room <= built.limit:
                break
        self.nbytes = self.allocation.nbytes
        # By the position of a feed that is better uploaded in parts, those parts.
        self.rectangles = {} if is_general else self._rectangles(counts_commands=True)

    @cached_property
    def table(self) -> Array:
        return self.built.binder.table_of(self.rows) if isinstance(self.rows, list) else self.rows

    def listed_rows(self, start: int = 0, stop: int | None = None) -> list[Shape]:
        rows = self.rows[start:stop]
        return rows if isinstance(rows, list) else self.built.binder.rows_in(rows).tolist()

    def _rectangles(self, counts_commands: bool) -> dict[int, list[Rectangle]]:
        found = {at: rectangles_of(feed, counts_commands) for at, feed in enumerate(self.first.feeds) if feed.rows}
        return {at: parts for at, parts in found.items() if parts}

    @cached_property
    def rectangles_with_cuda(self) -> dict[int, list[Rectangle]]:
        """Passing blocks to CUDA takes so long that a few more commands do not show."""
        return self._rectangles(counts_commands=False)
