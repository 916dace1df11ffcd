"""Works out which positions along each axis of a tensor can reach an output, such as every third row."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import partial
from typing import cast

import numpy as np

from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import BITS, Expr, breathe
from clflow.ir.index import Index, Indices
from clflow.ir.node import Box, Node
from clflow.tensor import Array

# Sorted positions, or None for any at all.
Positions = Array | None
# Sets larger than this would take longer to work out than they could save.
_MOST = 1 << 17


def _between(low: int, high: int) -> Positions:
    return np.arange(low, high + 1) if high - low < _MOST and max(high, -low) < 1 << 31 else None


def _of_atom(atom: Expr, known: Mapping[Expr, Positions]) -> Positions:
    if atom in known:
        return known[atom]
    if atom.op == "position":
        load = atom.args[0].args[0]
        if (
            load.op == "load"
            and load.data.table is not None
            and (at := _of(cast(Index, load.args[0]), known)) is not None
        ):
            entries: Array = load.data.table.view(np.int32)[at[(at >= 0) & (at < len(load.data.table))]]
            return entries.astype(np.int64)
    elif atom.args and (inner := _of(cast(Index, atom.args[0]), known)) is not None:
        match atom.op:
            case "quotient":
                return inner // int(atom.data[0])
            case "remainder":
                return inner % int(atom.data[0])
            case "clamp":
                return np.clip(inner, 0, int(atom.data[0]) - 1)
    return _between(atom.low, atom.high)


def _of(index: Index, known: Mapping[Expr, Positions]) -> Positions:
    """Terms count as independent, which can only add values."""
    breathe()
    if max(index.high, -index.low) >= 1 << 31:
        return None
    found = np.array([index.constant])
    for atom, factor in index.terms:
        own = _of_atom(atom, known)
        if own is None or len(own) * len(found) > _MOST:
            return None
        found = np.unique(found[:, None] + own * factor)
    return found


def needed_positions(
    order: list[Node], boxes: Mapping[Node, Box], outputs: Iterable[Node]
) -> dict[Node, list[Positions]]:
    """For each tensor that has a box, and each axis, the positions that matter. There may be some to spare."""
    needed: dict[Node, list[Positions]] = {node: [None] * node.type.rank for node in outputs}

    def record(known: Mapping[Expr, Positions], source: Node, index: Indices) -> Expr:
        found = [_of(at, known) for at in index]
        found = [own if own is None else own[(own >= 0) & (own < size)] for own, size in zip(found, source.type.shape)]
        before = needed.get(source, found)
        needed[source] = [None if a is None or b is None else np.union1d(a, b) for a, b in zip(before, found)]
        return values.literal(0, BITS[source.type.dtype.itemsize])

    for node in reversed(order):
        if node not in boxes or node not in needed:
            continue
        if node.value is None:
            needed |= {source: [None] * source.type.rank for source in node.sources}
            continue
        loops = [ix.variable(stop - start) for start, stop in boxes[node]]
        known: dict[Expr, Positions] = {}
        for loop, (start, stop), own in zip(loops, boxes[node], needed[node]):
            if own is not None:
                known[loop] = own[(own >= start) & (own < stop)] - start
        index = tuple(ix.of(loop) + start for loop, (start, _) in zip(loops, boxes[node]))
        node.value(index, *(partial(record, known, source) for source in node.sources))
    return needed
