"""Binds a plan to the sizes of one item, or of a batch.

    sizes of a batch ──Binder──► table, a row an item ──bind──► Binding: bytes of each slot, launch sizes, records

The items of a batch lie end to end in every slot, and in every launch. A specialised plan has no symbols, so its rows
are empty.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from clflow.compiler.kernel import Kernel
from clflow.ir.binder import Binder
from clflow.ir.handwritten import NamedSize
from clflow.ir.symbols import Trace
from clflow.ir.tensor import Array, Shape
from clflow.planner.parts import Feed, ImageShape, Output
from clflow.planner.plan import Plan

# From a table of rows to some of its items' numbers, as columns.
Selector = Callable[[Array], Array]


class Call(NamedTuple):
    """What varies among the launches of a kernel. `scalars` are a user's kernel's, by their place among those."""

    global_size: Shape
    scalars: tuple[tuple[int, NamedSize], ...] = ()


_TRANSFER = Call(())


class Share(NamedTuple):
    """One item's share of a run. Its `record` is as for a first item; later ones start past the `amounts` before."""

    record: Shape
    amounts: Shape
    slot_bytes: Shape
    images: tuple[ImageShape | None, ...]
    feeds: tuple[Feed, ...]
    outputs: tuple[Output, ...]
    output_bytes: Shape
    # By step. A kernel that has records is launched for all the items together, and so has none here.
    calls: tuple[Call | None, ...]
    draws: tuple[tuple[str | int, tuple[Any, ...]], ...]


class Binding(NamedTuple):
    """A run's numbers. The bytes are those of all its items together."""

    first: Share
    slot_bytes: Sequence[int]
    feed_bytes: Sequence[int]
    output_bytes: Sequence[int]
    calls: list[Call]
    # None if the plan is a specialised one.
    records: Array | None


def _call(kernel: Kernel | None) -> Call | None:
    if kernel is None or kernel.sizes is not None:
        return None if kernel else _TRANSFER
    return Call(kernel.global_size, tuple((at, s) for at, s in enumerate(kernel.scalars) if isinstance(s, NamedSize)))


class PlanBinder:
    """`trace` has the plan's symbols, and is None for a specialised plan."""

    def __init__(self, plan: Plan, trace: Trace | None) -> None:
        self.is_general = trace is not None
        record: list[int] = []
        amounts: list[int] = []
        summed: list[int] = []
        # By the step of each kernel that has records: its count of groups among the amounts, and the size of a group.
        self._groups: dict[int, tuple[int, int]] = {}
        for at, step in enumerate(plan.steps):
            if (kernel := step.kernel) and kernel.sizes is not None:
                group = math.prod(kernel.local_size or ())
                self._groups[at] = len(summed), group
                summed += range(len(record), len(record) + 1 + len(kernel.recorded))
                amounts += [kernel.global_size[0] // group, *(each.length for each in kernel.recorded)]
                record += [*[0] * (1 + len(kernel.recorded)), *kernel.sizes]
        self._summed = np.array(summed, np.intp)
        whole = Share(
            tuple(record),
            tuple(amounts),
            tuple(slot.nbytes for slot in plan.slots),
            tuple(slot.image for slot in plan.slots),
            tuple(plan.feeds),
            tuple(plan.outputs),
            tuple(output.type.nbytes for output in plan.outputs),
            tuple(_call(step.kernel) for step in plan.steps),
            plan.draws,
        )
        groups = [whole.record, whole.amounts, [feed.nbytes for feed in whole.feeds], whole.slot_bytes]
        groups += [whole.output_bytes, *(output.type.shape for output in whole.outputs)]
        binder = Binder(trace or Trace(), whole, [*groups, *((feed.nbytes, feed.packed) for feed in whole.feeds)])
        self.row, self.table, self.table_of, self.share = (
            binder.row,
            binder.table,
            binder.table_of,
            binder.reader(whole),
        )
        self.rows_in: Selector = itemgetter(np.s_[:, : binder.row_length])
        selectors: list[Selector] = [itemgetter(np.s_[:, span]) for span in binder.spans]
        self._records, self._amounts, self._feed_bytes, self.slot_bytes, self.output_bytes, *others = selectors
        # For each output, its logical shape. For each feed, its bytes and whether it is packed.
        self.output_shapes, self.feed_sizes = others[: len(whole.outputs)], others[len(whole.outputs) :]
        self.feed_readers = [binder.reader(feed) for feed in whole.feeds]
        # An image, a device array and a kernel without records each hold one item.
        self.takes_lists = self.is_general and not (
            any(call and call is not _TRANSFER for call in whole.calls)
            or any(whole.images)
            or any(feed.way == "on_device" for feed in plan.feeds)
        )

    def _calls(self, first: Share, amounts: Sequence[int]) -> list[Call]:
        calls: list[Any] = [*first.calls]
        for at, (column, group) in self._groups.items():
            calls[at] = Call((amounts[column] * group,))
        return calls

    def bind_one(self, row: Sequence[int]) -> Binding:
        """As `bind`, without the fixed cost of numpy's calls."""
        own = self.share(row)
        records = np.array((1, len(own.record), *own.record), np.int64) if self.is_general else None
        feed_bytes = [feed.nbytes for feed in own.feeds]
        return Binding(own, own.slot_bytes, feed_bytes, own.output_bytes, self._calls(own, own.amounts), records)

    def bind(self, table: Array) -> Binding:
        row = self.rows_in(table)[0].tolist()
        if len(table) == 1:
            return self.bind_one(row)
        first, unplaced, ends = self.share(row), self._records(table), self._amounts(table).cumsum(axis=0)
        words = np.empty(2 + unplaced.size, np.int64)
        words[:2], records = unplaced.shape, words[2:].reshape(unplaced.shape)
        records[:] = unplaced
        records[1:, self._summed] = ends[:-1]
        slots, feeds, outputs = (
            select(table).sum(axis=0).tolist() for select in (self.slot_bytes, self._feed_bytes, self.output_bytes)
        )
        return Binding(first, slots, feeds, outputs, self._calls(first, ends[-1].tolist()), words)
