"""Puts steps on queues, lets tensors share memory, and works out what each step must wait for.

Queues run in order, so "step k of queue q is over" implies the same of every earlier step of q. A clock
holds, for each queue, the latest step that is known to be over.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from clflow.ir.sizes import most, never_above, roughly, same
from clflow.planner.parts import DOWNLOAD, UPLOAD, Slot, Step

VectorClock = dict[int, int]


def _hazards(steps: list[Step]) -> Iterator[tuple[Step, set[int]]]:
    """Each step, and the earlier ones that wrote what it touches or read what it writes."""
    writer: dict[int, int] = {}
    readers: dict[int, list[int]] = defaultdict(list)
    for at, step in enumerate(steps):
        earlier = {writer[slot] for slot in (*step.reads, *step.writes) if slot in writer}
        for slot in step.writes:
            earlier.update(readers.pop(slot, ()))
            writer[slot] = at
        for slot in step.reads:
            readers[slot].append(at)
        yield step, earlier


def assign_queues(steps: list[Step], compute_queues: int, separate_transfers: bool) -> None:
    """A kernel follows one of its producers on the same queue; a new branch takes the queue idle longest."""
    tails = [-1] * compute_queues
    for at, (step, earlier) in enumerate(_hazards(steps)):
        if step.kind == "kernel":
            follows = [queue for queue, tail in enumerate(tails) if tail in earlier]
            step.queue = follows[0] if follows else tails.index(min(tails))
            tails[step.queue] = at
    together = not separate_transfers and max(tails[1:], default=-1) < 0
    for step in steps:
        if step.kind != "kernel":
            step.queue = 0 if together else UPLOAD if step.kind == "upload" else DOWNLOAD


def derive_waits(steps: list[Step]) -> list[VectorClock]:
    """Give each step the fewest waits that order it after its hazards. Returns the clock as each starts."""
    clocks: list[VectorClock] = []
    tails: dict[int, int] = {}
    for at, (step, earlier) in enumerate(_hazards(steps)):
        clock, waits = {}, []
        if step.queue in tails:
            clock = {**clocks[tails[step.queue]], step.queue: tails[step.queue]}
        for other in sorted(earlier, reverse=True):
            if clock.get(steps[other].queue, -1) < other:
                waits.append(other)
                for queue, known in {**clocks[other], steps[other].queue: other}.items():
                    clock[queue] = max(clock.get(queue, -1), known)
        step.waits = tuple(sorted(waits))
        clocks.append(clock)
        tails[step.queue] = at
    return clocks


def share_slots(tensors: list[Slot], steps: list[Step], results: set[int]) -> tuple[list[Slot], list[int]]:
    """Let a tensor take the slot of one that is finished with. Gives the slots, and each tensor's.

    `steps` name tensors on entry and slots on return. A slot is only taken if that needs no new wait, so
    sharing never makes one branch queue behind another.
    """
    clocks = derive_waits(steps)
    uses: dict[int, VectorClock] = defaultdict(dict)
    for at, step in enumerate(steps):
        for tensor in (*step.reads, *step.writes):
            uses[tensor][step.queue] = at
    slots: list[Slot] = []
    placed: dict[int, int] = {}
    free: dict[int, VectorClock] = {}

    def place(tensor: int, clock: VectorClock) -> None:
        wanted = tensors[tensor]
        ready = [
            slot
            for slot, last in free.items()
            if _can_hold(slots[slot], wanted) and all(clock.get(queue, -1) >= at for queue, at in last.items())
        ]
        if not ready:
            placed[tensor] = len(slots)
            slots.append(wanted)
            return
        # The smallest that is large enough, or else the one that has to grow the least.
        spare = {slot: roughly(slots[slot].nbytes) - roughly(wanted.nbytes) for slot in ready}
        slot = min(ready, key=lambda slot: (spare[slot] < 0, abs(spare[slot])))
        del free[slot]
        placed[tensor] = slot
        slots[slot] = replace(wanted, nbytes=most(wanted.nbytes, slots[slot].nbytes))

    for at, step in enumerate(steps):
        touched = dict.fromkeys((*step.reads, *step.writes))
        for tensor in touched:
            if tensor not in placed:
                place(tensor, clocks[at])
        for tensor in touched:
            if max(uses[tensor].values()) == at and tensors[tensor].kind == "scratch" and tensor not in results:
                free[placed[tensor]] = uses[tensor]
        step.reads, step.writes, step.arguments = (
            tuple(placed[tensor] for tensor in group) for group in (step.reads, step.writes, step.arguments)
        )
    for tensor in range(len(tensors)):
        if tensor not in placed:
            place(tensor, {})
    return slots, [placed[tensor] for tensor in range(len(tensors))]


def _can_hold(slot: Slot, tensor: Slot) -> bool:
    if (a := slot.image) and (b := tensor.image):
        if not (a.dtype == b.dtype and same(a.height, b.height) and same(a.width, b.width)):
            return False
    elif slot.image or tensor.image:
        return False
    # A caller may keep a result for long, so it must not carry a much larger block with it.
    return tensor.kind == "scratch" or (tensor.kind == "host" and never_above(slot.nbytes, 2 * tensor.nbytes))
