"""A plan on one device, in two parts: what is built for it, and what follows from its sizes."""

from __future__ import annotations

import itertools
from functools import cached_property
from typing import NamedTuple

from clflow.planner.general import Binding
from clflow.planner.parts import Step
from clflow.planner.plan import Plan
from clflow.runtime.memory.device_pool import Key, Kit, coarse_class, size_class
from clflow.runtime.memory.rectangles import rectangles_of
from clflow.runtime.opencl.programs import Programs
from clflow.runtime.opencl.queues import Rectangle

# A run of about one camera frame, which is over in well under a millisecond on a GPU.
FRAME_BYTES = 16 << 20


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

    def __init__(self, plan: Plan, programs: Programs) -> None:
        self.plan, steps, slots = plan, plan.steps, plan.slots
        self.launchers = [programs.load(step.kernel, step.label) if step.kernel else None for step in steps]
        self.kernels = sum(launcher is not None for launcher in self.launchers)
        # Each step with its kernel object, or else with what it transfers.
        self.commands = [(step, launcher or _transfer(plan, step)) for step, launcher in zip(steps, self.launchers)]
        awaited = {at for step in steps for at in step.waits}
        last = {step.queue: at for at, step in enumerate(steps)}
        # The run is over when these are. A queue is flushed after its last step, and before another waits on it.
        self.tails = sorted(set(last.values()) - awaited)
        self.last_queue = steps[self.tails[-1]].queue if self.tails else None
        self.flushes = [at in awaited or at in self.tails for at in range(len(steps))]
        # The first step on each queue, uploads apart, which waits for the caller's events.
        self.heads = {step.queue: at for at, step in reversed(list(enumerate(steps))) if step.kind != "upload"}.values()
        self.one_lane = all(step.queue <= 0 for step in steps)
        # The slots that come from the device's pool, and whether any comes from elsewhere, and which go to the caller.
        self.pooled = [at for at, slot in enumerate(slots) if slot.kind in ("scratch", "table", "given")]
        self.borrows = len(self.pooled) < len(slots)
        self.lent = [place for place, at in enumerate(self.pooled) if slots[at].kind == "given"]
        self.table_bytes = sum(slot.nbytes for slot in slots if slot.kind == "table")
        self.host_feeds = [at for at, feed in enumerate(plan.feeds) if feed.way != "on_device"]
        # The feeds and outputs whose slots come from elsewhere, each with its position and its slot.
        placed = [(at, output.slot) for at, output in enumerate(plan.outputs) if output.slot is not None]
        self.borrowed_feeds = [(at, feed.slot) for at, feed in enumerate(plan.feeds) if feed.way != "upload"]
        self.borrowed_outputs = [(at, slot) for at, slot in placed if slot not in self.pooled]
        # The outputs that a kernel writes in host memory, with their slots, and those that are downloaded there.
        self.in_host_memory = {at: slot for at, slot in placed if slots[slot].kind == "host"}
        self.downloads = [s.subject for s in steps if s.kind == "download" and s.subject not in self.in_host_memory]
        # By feed and whether it is a lone item's, the largest block so far. Pictures of all sizes then share one, which
        # stays in the cache. Any thread may write it; a lost update only costs a block of another size.
        self.staging_sizes: dict[tuple[int, bool], int] = {}
        # Some runtimes finish compiling in the first launch. Any thread may set this, and none clears it.
        self.launched = False


class SizedPlan:
    """A built plan with the byte counts, launch sizes, arguments and geometry of some items. Those never change."""

    def __init__(self, built: BuiltPlan, binding: Binding, limit: int, largest: int) -> None:
        """`limit` bounds the run's memory, and `largest` each buffer."""
        self.built, self.plan = built, built.plan
        self.items, slot_bytes, self.calls, self.records = binding
        first, slots, is_general = self.items[0], built.plan.slots, self.records is not None
        self.images, alone = first.images, len(self.items) == 1
        rounded = coarse_class if is_general else size_class
        host_bytes = sum([slot_bytes[slot] for slot in built.in_host_memory.values()])
        # Rounding sizes up must not be what keeps a run out.
        for round_up_to in (largest, 0):
            keys = []
            for at in built.pooled:
                kind, nbytes, image = slots[at].kind, slot_bytes[at], self.images[at]
                if not image and (kind == "scratch" or (kind == "given" and is_general)):
                    nbytes = rounded(nbytes, round_up_to)
                keys.append(Key(nbytes, image, slots[at] if kind == "table" else None))
            self.kit = Kit(keys, host_bytes, built.lent)
            if self.kit.nbytes <= limit:
                break
        self.nbytes = self.kit.nbytes
        # Its forms for runs with CUDA, by the places of their shared blocks. Any thread may add one.
        self.shared_kits: dict[frozenset[int], Kit] = {}
        # A result that stays on the device takes it a small part of the time that a download would.
        self.poll_bytes = self.nbytes // 8 if built.lent else self.nbytes
        self.is_frame = self.nbytes <= FRAME_BYTES
        # Each feed that comes from the host: its position, itself for the first item, and the size of a block for it.
        self.host_feeds = []
        for at in built.host_feeds:
            feed = first.feeds[at]
            if self.records is not None and feed.made == "records":
                nbytes = self.records.nbytes
            else:
                nbytes = feed.nbytes if alone else sum([item.feeds[at].nbytes for item in self.items])
            size = rounded(nbytes, largest)
            if is_general and size <= FRAME_BYTES:
                size = built.staging_sizes[at, alone] = max(size, built.staging_sizes.get((at, alone), 0))
            self.host_feeds.append((at, feed, size))
        self.outputs = [*zip(itertools.count(), first.outputs, first.output_shapes)]
        self.output_bytes = first.output_bytes if alone else [*map(sum, zip(*[own.output_bytes for own in self.items]))]
        # Each output that needs a host block: its position, and the block's size.
        self.block_sizes = [(at, rounded(self.output_bytes[at], largest)) for at in built.downloads]
        self.block_sizes += [(at, rounded(slot_bytes[slot], largest)) for at, slot in built.in_host_memory.items()]
        # By the position of a feed that is better uploaded in parts, those parts.
        self.rectangles = {at: parts for at, feed, _ in self.host_feeds if feed.rows and (parts := rectangles_of(feed))}

    @cached_property
    def rectangles_with_cuda(self) -> dict[int, list[Rectangle]]:
        """Passing blocks to CUDA takes so long that a few more commands do not show."""
        return {at: parts for at, feed, _ in self.host_feeds if (parts := rectangles_of(feed, counts_commands=False))}
