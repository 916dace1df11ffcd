"""Works backwards from the outputs to the part of each tensor that can reach one: its box, and within that,
the positions along each axis, such as every third row."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial
from typing import cast

import numpy as np

from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr
from clflow.ir.index import Bordered, Clamp, Division, Index, Indices, Variable
from clflow.ir.node import Box, Node, whole
from clflow.ir.ops import Op
from clflow.ir.sizes import as_one, either, least, most, same
from clflow.ir.tables import Constants, TableEntry
from clflow.ir.tensor import Array, ceil_div, distinct
from clflow.ir.types import BITS
from clflow.util.gil import yield_gil

# Sorted positions, or None for any at all.
Positions = Array | None
# Sets larger than this would take longer to work out than they could save.
_MOST = 1 << 17


def unread(node: Node) -> Expr:
    """Stands for a read that is known never to run."""
    return values.literal(0, BITS[node.type.dtype.itemsize])


def _reads(node: Node, box: Box, value: Callable[..., Expr]) -> tuple[list[Variable], list[tuple[Node, Indices]]]:
    """A loop for each axis of a box, and where the node reads its sources while those run over it."""
    yield_gil()
    loops, reads = [ix.variable(stop - start) for start, stop in box], []

    def record(source: Node, index: Indices) -> Expr:
        reads.append((source, index))
        return unread(source)

    index = tuple(ix.of(loop) + start for loop, (start, _) in zip(loops, box))
    value(index, *(partial(record, source) for source in node.sources))
    return loops, reads


def _boxes_read(node: Node, box: Box, value: Callable[..., Expr]) -> list[tuple[Node, Box]]:
    def of(value: Callable[..., Expr]) -> list[tuple[Node, Box]]:
        return [
            (x, tuple((most(at.low, 0), least(at.high + 1, size)) for at, size in zip(index, x.type.shape)))
            for x, index in _reads(node, box, value)[1]
        ]

    if not (fork := node.fork):
        return of(value)
    return [
        (source, tuple((either(fork.flag, a[0], b[0]), either(fork.flag, a[1], b[1])) for a, b in zip(yes, no)))
        for (source, yes), (_, no) in zip(of(fork.yes), of(fork.no), strict=True)
    ]


def elementwise_axes(node: Node, source: Node) -> list[int] | None:
    """If each element reads one of the source's, and each of those serves one: the source's axis for each axis."""
    if node.value is None or source.type.rank != node.type.rank:
        return None
    loops, reads = _reads(node, whole(node.type.shape), node.value)
    indices = {index for read, index in reads if read is source}
    if len(indices) != 1 or set(index := indices.pop()) != set(map(ix.of, loops)):
        return None
    axes = [index.index(ix.of(loop)) for loop in loops]
    return axes if all(same(source.type.shape[a], size) for a, size in zip(axes, node.type.shape)) else None


def transposes(node: Node) -> bool:
    """Whether its rows are the columns of a picture that it reads."""
    if node.value is None or node.resamples or (across := node.type.find("W")) is None:
        return False
    loops, reads = _reads(node, whole(node.type.shape), node.value)
    return any((down := x.type.find("H")) is not None and loops[across] in index[down].variables for x, index in reads)


def output_boxes(work: Node, boxes: Mapping[Node, Box]) -> dict[str, Box]:
    """Of those outputs of some hand-written kernels that are needed at all."""
    return {node.output: box for node, box in boxes.items() if node.output and node.sources[0] is work}


def _boxes_asked_for(node: Node, boxes: Mapping[Node, Box]) -> list[tuple[Node, Box]]:
    """What a node with no `value` needs of its sources: all, but for what hand-written kernels say of fused ones."""
    work, found = node.handwritten, [(source, whole(source.type.shape)) for source in node.sources]
    if work and work.needs:
        for name, box in work.needs(output_boxes(node, boxes)).items():
            if name in work.fused:
                source = node.sources[at := work.inputs.index(name)]
                found[at] = source, tuple((most(a, 0), least(b, size)) for (a, b), size in zip(box, source.type.shape))
    return found


def needed_boxes(
    order: list[Node], stored: set[Node], outputs: Iterable[Node], in_pairs: Container[Node] = ()
) -> dict[Node, Box]:
    """Tensors of which no part can reach an output are left out.

    The boxes of those `in_pairs` start and end at even places, as a kernel is slow on pixels that part a chroma sample.
    """
    boxes: dict[Node, Box] = {}

    def need(node: Node, box: Box) -> None:
        if all(start < stop for start, stop in box):
            boxes[node] = tuple((least(a[0], b[0]), most(a[1], b[1])) for a, b in zip(boxes.get(node, box), box))

    for node in outputs:
        need(node, whole(node.type.shape))
    for node in reversed(order):
        if node not in boxes:
            continue
        if node in in_pairs:
            boxes[node] = tuple(
                (a // 2 * 2, least(ceil_div(b, 2) * 2, n)) for (a, b), n in zip(boxes[node], node.type.shape)
            )
        boxes[node] = tuple((start, start + as_one(stop - start)) for start, stop in boxes[node])
        if node.from_host or (node in stored and (node.type.block or node.type.packing)):
            boxes[node] = whole(node.type.shape)
        for source, box in _boxes_read(node, boxes[node], node.value) if node.value else _boxes_asked_for(node, boxes):
            need(source, box)
    return boxes


def _between(low: int, high: int) -> Positions:
    return np.arange(low, high + 1) if high - low < _MOST and max(high, -low) < 1 << 31 else None


def _of_atom(atom: Expr, known: Mapping[Expr, Positions]) -> Positions:
    if atom in known:
        return known[atom]
    if isinstance(atom, TableEntry) and isinstance(atom.table, Constants) and (at := _of(atom.at, known)) is not None:
        entries = atom.table.entries
        return entries[at[(at >= 0) & (at < len(entries))]].astype(np.int64)
    if isinstance(atom, Bordered):
        return _of(cast(Index, atom.args[1]), known)
    if isinstance(atom, Division | Clamp) and (inner := _of(atom.index, known)) is not None:
        if isinstance(atom, Clamp):
            return np.clip(inner, 0, atom.size - 1)
        return inner // atom.divisor if atom.op is Op.QUOTIENT else inner % atom.divisor
    return _between(atom.low, atom.high)


def _of(index: Index, known: Mapping[Expr, Positions]) -> Positions:
    """Terms count as independent, which can only add values."""
    yield_gil()
    if max(index.high, -index.low) >= 1 << 31:
        return None
    found = np.array([index.constant])
    for atom, factor in index.terms:
        own = _of_atom(atom, known)
        if own is None or len(own) * len(found) > _MOST:
            return None
        found = distinct(found[:, None] + own * factor)
    return found


def needed_positions(
    order: list[Node], boxes: Mapping[Node, Box], outputs: Iterable[Node]
) -> dict[Node, list[Positions]]:
    """For each tensor that has a box, and each axis, the positions that matter. There may be some to spare."""
    needed: dict[Node, list[Positions]] = {node: [None] * node.type.rank for node in outputs}

    def record(known: Mapping[Expr, Positions], source: Node, index: Indices) -> None:
        found = [_of(at, known) for at in index]
        found = [own if own is None else own[(own >= 0) & (own < size)] for own, size in zip(found, source.type.shape)]
        before = needed.get(source, found)
        needed[source] = [None if a is None or b is None else distinct(a, b) for a, b in zip(before, found)]

    for node in reversed(order):
        if node not in boxes or node not in needed:
            continue
        if node.value is None:
            needed |= {source: [None] * source.type.rank for source in node.sources}
            continue
        loops, reads = _reads(node, boxes[node], node.value)
        known: dict[Expr, Positions] = {}
        for loop, (start, stop), own in zip(loops, boxes[node], needed[node]):
            if own is not None:
                known[loop] = own[(own >= start) & (own < stop)] - start
        for source, index in reads:
            record(known, source, index)
    return needed
