"""Cuts a list into as few runs as its items' plans and the device's memory allow. Usually that is one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from clflow.errors import InputError
from clflow.ir.signature import LARGEST, Signature
from clflow.pipeline.model import Pipeline, list_pads, resamples
from clflow.planner.parts import Delivery
from clflow.runtime.execution.arguments import Signatures
from clflow.runtime.execution.loaded import BuiltPlan, SizedPlan
from clflow.runtime.execution.plan_cache import Fit, Plans, Want, input_bytes

# A list up to the first size is one run. A longer one goes in pieces of the second, whose transfers overlap.
_WHOLE_BYTES, _PIECE_BYTES = 1 << 30, 128 << 20
# From this size, an item with a specialised plan gains more from it than from sharing a launch. The second
# is for pageable items across a bus, whose copies go far quicker if no thread wants the interpreter meanwhile.
_ALONE_BYTES, _ALONE_IF_PAGEABLE = 1 << 20, 4 << 20

# A run's plan, and the places in the list of its items.
Piece = tuple[SizedPlan, Sequence[int]]


def _cut(places: list[int], fits: list[Fit], limit: int, largest: int) -> Iterator[list[int]]:
    sizes = [fit.item.slot_bytes for fit in fits]
    totals = [*map(sum, zip(*sizes))]
    if sum(totals) <= min(limit, _WHOLE_BYTES) and max(totals, default=0) <= largest:
        yield places
        return
    room, piece, used = min(limit // 2, largest, _PIECE_BYTES), list[int](), 0
    for place, own in zip(places, map(sum, sizes)):
        if piece and used + own > room:
            yield piece
            piece, used = [], 0
        piece.append(place)
        used += own
    yield piece


def _pieces(plans: Plans, found: list[SizedPlan | Fit]) -> list[Piece]:
    pieces: list[Piece] = []
    groups: dict[BuiltPlan, dict[int, Fit]] = {}
    for place, own in enumerate(found):
        if isinstance(own, Fit) and own.general.takes_lists:
            groups.setdefault(own.built, {})[place] = own
        else:
            pieces.append((plans.bind([own]) if isinstance(own, Fit) else own, [place]))
    for fits in groups.values():
        for places in _cut([*fits], [*fits.values()], plans.compiler.limit, plans.compiler.target.max_allocation):
            pieces.append((plans.bind([fits[place] for place in places]), places))
    return pieces


def _in_item(place: int, error: InputError) -> InputError:
    return type(error)(f"item {place} of the batch: {error}")


def _with_largest(
    plans: Plans, pipeline: Pipeline, signatures: Sequence[Signatures], may_compile: bool
) -> list[Signatures] | None:
    """Each item's signatures, and with them the sizes that the list is padded to. None if that takes compiling."""
    pads = list_pads(pipeline).values()
    largest = Signature((1,) * sum(len(stage.axes) for stage in pads), np.dtype("uint8"))
    # A stage may read what an earlier one has padded, so each round settles at least one more.
    for _ in pads:
        found = []
        for place, own in enumerate(signatures):
            try:
                sizes = plans.sizes_to_pad(pipeline, ((*own, (LARGEST, largest)), "host", (), False), may_compile)
            except InputError as error:
                raise _in_item(place, error) from None
            if sizes is None:
                return None
            found.append(sizes)
        largest = largest._replace(shape=tuple(map(max, zip(*found))))
    return [(*own, (LARGEST, largest)) for own in signatures]


def plan_list(
    plans: Plans,
    pipeline: Pipeline,
    signatures: Sequence[Signatures],
    deliveries: tuple[Delivery, Delivery],
    snapshot: bool,
    want: Want,
    may_compile: bool,
    given_up: Callable[[], bool],
    pageable: bool = False,
) -> tuple[list[Piece], Delivery] | None:
    """`deliveries` are those for one run and for several. None if it takes compiling and may not, or is given up.

    Items are `pageable` if they must be copied into pinned memory.
    """

    def attempt(delivery: Delivery, copied: bool, want: Want, count: int) -> list[Piece] | None:
        found: list[SizedPlan | Fit] = []
        match: SizedPlan | Fit | None = None
        # Frames from many cameras come in a few sizes.
        seen: dict[Signatures, SizedPlan | Fit] = {}
        for place, own in enumerate(signatures[:count]):
            if own in seen:
                found.append(seen[own])
                continue
            request = own, delivery, (), copied
            try:
                match = plans.match_like(pipeline, request, match) if isinstance(match, Fit) else None
                match = match or (None if given_up() else plans.match(pipeline, request, may_compile, want))
            except InputError as error:
                raise _in_item(place, error) from None
            if match is None:
                return None
            found.append(match)
            seen[own] = match
        return _pieces(plans, found)

    count, (whole, in_parts) = len(signatures), deliveries
    request: tuple[Any, ...] = (signatures[0], in_parts, (), snapshot)
    alone = (nbytes := input_bytes(request)) >= _ALONE_BYTES and signatures.count(signatures[0]) == count
    may_share = pageable and count > 1 and nbytes < _ALONE_IF_PAGEABLE and want is not Want.SPECIALISED
    # Only where there is a resize has `prepare` made the general plan ready too.
    if alone and may_share and resamples(pipeline):
        if (pair := attempt(whole, True, Want.GENERAL, 2)) is None:
            return None
        alone = len(pair) > 1
    if alone and plans.has_specialised(pipeline, request, want):
        pieces = attempt(in_parts, snapshot, Want.SPECIALISED, 1)
        return ([(pieces[0][0], [place]) for place in range(count)], in_parts) if pieces else None
    if count > 1 and in_parts == "joined" and list_pads(pipeline):
        if (padded := _with_largest(plans, pipeline, signatures, may_compile)) is None:
            return None
        signatures = padded
    pieces, delivery = attempt(whole, snapshot or count > 1, Want.GENERAL, count), whole
    if pieces and len(pieces) > 1 and in_parts != whole:
        pieces, delivery = attempt(in_parts, True, Want.GENERAL, count), in_parts
    return (pieces, delivery) if pieces else None
