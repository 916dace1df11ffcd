"""Cuts a batch into as few runs as its items' plans and the device's memory allow. Usually that is one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from clflow.errors import ClflowError, InputError
from clflow.ir.tensor import Array, Shape
from clflow.planner.grouping import Group, by_outline, full_signatures
from clflow.planner.parts import Destination, Request
from clflow.runtime.execution.job import Item, Job
from clflow.runtime.execution.loaded import BuiltPlan, SizedPlan
from clflow.runtime.execution.plan_cache import Plans, input_bytes, may_vary

# A list up to the first size is one run. A longer one goes in pieces of the second, whose transfers overlap.
_WHOLE_BYTES, _PIECE_BYTES = 1 << 30, 128 << 20
# The most for a run that several jobs share, each of which would rather not wait for the others.
JOINED_BYTES = 32 << 20
_new = tuple.__new__


class Piece(NamedTuple):
    sized: SizedPlan
    items: Sequence[Item]


def alone_bytes(plans: Plans) -> int:
    """From this size an item gains less from sharing a launch than from a plan of its own, or from not being copied."""
    return 4 << 20 if plans.compiler.target.memory == "device" else 1 << 20


def request_of(item: Item, destinations: tuple[Destination, ...] = (), largest: Shape = ()) -> Request:
    job = item.job
    signatures = tuple(zip(job.traits.names, full_signatures(item) if item.headers else item.signatures))
    return _new(Request, (signatures, "device" if job.on_device else "host", destinations, 0, item.key, largest))


class Planner:
    """Plans the items of one batch. One that cannot run is handed to `refuse`, with the cause."""

    def __init__(self, plans: Plans, job: Job, refuse: Callable[[Item, ClflowError], None]) -> None:
        self._plans, self._job, self._refuse = plans, job, refuse
        self.largest: Shape = ()

    def alone(self, item: Item, destinations: tuple[Destination, ...] = ()) -> Piece | None:
        try:
            sized = self._plans.find(self._job.pipeline, request_of(item, destinations, self.largest))
        except ClflowError as error:
            self._refuse(item, error)
            return None
        return Piece(sized, (item,)) if not sized.plan.number_checks or self._passes(sized.built, item) else None

    def _passes(self, built: BuiltPlan, item: Item) -> bool:
        """Whether the plain numbers among its inputs fit the dtypes that they meet."""
        for label, (names, check) in built.plan.number_checks:
            places = [self._job.traits.place_of[name] for name in names]
            if (data := item.data) and all(item.signatures[at].place == "host" for at in places):
                try:
                    check(*[data[at].view(item.signatures[at].dtype).item() for at in places])
                except InputError as error:
                    self._refuse(item, InputError(f"{label}: {error}"))
                    return False
        return True

    def pieces(self, items: Sequence[Item]) -> Iterator[Piece]:
        """Those whose plans are ready come first, so that compiling holds up no other."""
        job, plans, traits = self._job, self._plans, self._job.traits
        apart = [*items] if len(items) == 1 and not job.capacity else self._large_and_specialised(items)
        # The items of a batch are copied, as they must lie end to end.
        shared, left_out, cold = (1, *self.largest), {*apart}, []
        together = [item for item in items if item not in left_out] if apart else items
        for kind, members in by_outline(together, traits.open_sizes, shared).items():
            family = plans.family(job.pipeline, (kind, "device" if job.on_device else "host", len(self.largest)))
            for built in family.variants:
                yield from self._suited(built, members)
            cold += [(family, members)] * bool(members.items)
        yield from filter(None, map(self.alone, apart))
        for family, members in cold:
            while members.items:
                item, numbers = members.items[0], tuple(members.numbers[0].tolist())
                request = request_of(item, (), self.largest)
                # Jobs that only happened to meet never wait for a general plan if one of their own will do.
                is_general = job.is_list or (not plans.own(traits.key, request) and may_vary(job.pipeline, request))
                if item.values and is_general:
                    found = plans.add_variant(job.pipeline, request._replace(snapshot=1), numbers, family)
                    if found:
                        yield from self._suited(found[0], members)
                        continue
                members.take([0])
                yield from filter(None, [item.values and self.alone(item)])

    def _large_and_specialised(self, items: Sequence[Item]) -> list[Item]:
        """Sizes that never repeat are not worth a look each, so only the first item's and the last's are tried."""
        plans, job, found = self._plans, self._job, []
        for signatures, sample in {item.signatures: item for item in (items[0], items[-1])}.items():
            # For each run that reads CUDA's memory, the GPU has to switch to CUDA and back.
            in_cuda = any(signature.place == "cuda" for signature in signatures)
            if input_bytes(signatures) >= alone_bytes(plans) and not (self.largest or in_cuda):
                if plans.own(job.traits.key, request := request_of(sample)):
                    found += [item for item in items if item.signatures == signatures]
                else:
                    plans.count_repeat(job.pipeline, request)
        return found

    def _suited(self, built: BuiltPlan, members: Group[Item]) -> Iterator[Piece]:
        """The pieces of the members that the plan suits, which are taken out of the group."""
        passed, table = built.binder.table(members.numbers) if members.items else ([], None)
        if table is None or not passed:
            return
        items = members.take(passed)
        if not built.binder.takes_lists:
            yield from filter(None, map(self.alone, items))
            return
        if built.plan.number_checks:
            good = [self._passes(built, item) for item in items]
            items, table = [item for item, is_good in zip(items, good) if is_good], table[good]
        for start, stop, capacity in self._cuts(built, table) if items else ():
            yield Piece(built.for_many(table[start:stop], capacity), items[start:stop])

    def _cuts(self, built: BuiltPlan, table: Array) -> Iterator[tuple[int, int, int]]:
        """Each piece's first row and its end, and the items that its memory is to have room for."""
        job, sizes = self._job, built.binder.slot_bytes(table)
        totals = sizes.sum(axis=0).tolist()
        whole, piece = (_WHOLE_BYTES, _PIECE_BYTES) if job.is_list else (JOINED_BYTES, JOINED_BYTES)
        capacity = min(job.capacity, len(table) * piece // max(sum(totals), 1))
        if sum(totals) <= min(built.limit, whole) and max(totals, default=0) <= built.largest:
            yield 0, len(table), capacity
            return
        room, ends, start = min(built.limit // 2, built.largest, piece), sizes.sum(axis=1).cumsum(), 0
        while start < len(table):
            stop = max(int(np.searchsorted(ends, room + (ends[start - 1] if start else 0), "right")), start + 1)
            yield start, stop, capacity
            start = stop

    def largest_of(self, items: Sequence[Item], so_far: Shape) -> Shape:
        """The largest sizes along padded axes, among these items and those before, were they padded to `largest`."""
        for item in items:
            try:
                sizes = self._plans.sizes_to_pad(self._job.pipeline, request_of(item, (), self.largest))
            except InputError as error:
                self._refuse(item, error)
            else:
                so_far = tuple(map(max, so_far, sizes))
        return so_far
