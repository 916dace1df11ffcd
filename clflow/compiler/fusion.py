"""Decides which tensors are written to memory, how much of each is needed, and joins the rest into them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from clflow.compiler.storage import Storage
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import BITS, Expr, breathe
from clflow.ir.index import Indices
from clflow.ir.node import Box, Node, whole

# Caps on one kernel. They bound build time, recursion, and the buffers and images that it takes.
_MAX_DEPTH = 48
_MAX_COST = 160
_MAX_LEAVES = 8


def ordered(outputs: Iterable[Node]) -> list[Node]:
    """Every node that the outputs depend on, sources first."""
    order: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(list(outputs))]
    seen: set[Node] = set()
    while stack:
        node, ready = stack.pop()
        if ready:
            order[node] = None
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((source, False) for source in reversed(node.sources))
    return list(order)


@dataclass(frozen=True)
class _Fused:
    """The size of a node's expression, with everything that is fused into it."""

    leaves: frozenset[Node]
    cost: int = 1
    depth: int = 0
    filters: bool = False


def stored_nodes(order: list[Node], forced: Iterable[Node]) -> set[Node]:
    """The nodes that live in memory: inputs, `forced` ones, and those where fusion should end."""
    stored = {node for node in order if node.stored or node.value is None} | set(forced)
    readers = Counter(source for node in order for source in node.sources)
    fused: dict[Node, _Fused] = {}

    def seen_by_reader(source: Node) -> _Fused:
        return _Fused(frozenset([source])) if source in stored else fused[source]

    for node in order:
        breathe()
        for source in node.sources:
            # A filter's taps would be paid for again by each tap of a second filter, or by each reader.
            if node.kernel or (seen_by_reader(source).filters and (node.filters or readers[source] > 1)):
                stored.add(source)
        while True:
            parts = [seen_by_reader(source) for source in node.sources]
            size = fused[node] = _Fused(
                frozenset().union(*(part.leaves for part in parts)),
                1 + node.reads * sum(part.cost for part in parts),
                1 + max((part.depth for part in parts), default=0),
                node.filters or any(part.filters for part in parts),
            )
            loose = [source for source in node.sources if source not in stored]
            if not loose or (size.cost <= _MAX_COST and size.depth <= _MAX_DEPTH and len(size.leaves) <= _MAX_LEAVES):
                break
            stored.add(max(loose, key=lambda source: fused[source].cost))
    return stored


def needed_boxes(order: list[Node], stored: set[Node], outputs: Iterable[Node]) -> dict[Node, Box]:
    """The part of each tensor that can reach an output. Those with no such part are left out."""
    boxes: dict[Node, Box] = {}

    def need(node: Node, box: Box) -> None:
        if all(start < stop for start, stop in box):
            known = boxes.get(node, box)
            boxes[node] = tuple((min(a[0], b[0]), max(a[1], b[1])) for a, b in zip(known, box))

    def record(source: Node, index: Indices) -> Expr:
        need(
            source,
            tuple((max(at.low, 0), min(at.high + 1, size)) for at, size in zip(index, source.type.shape)),
        )
        return _nothing(source)

    for node in outputs:
        need(node, whole(node.type.shape))
    for node in reversed(order):
        if node not in boxes:
            continue
        if node.kernel or (node in stored and (node.type.block or node.type.packing)):
            boxes[node] = whole(node.type.shape)
        if node.value is None:
            for source in node.sources:
                need(source, whole(source.type.shape))
        else:
            index = tuple(ix.of(ix.variable(stop - start)) + start for start, stop in boxes[node])
            node.value(index, *(partial(record, source) for source in node.sources))
    return boxes


def _nothing(node: Node) -> Expr:
    """Stands for a read that is known never to run."""
    return values.literal(0, BITS[node.type.dtype.itemsize])


@dataclass
class Fuser:
    """Gives the value of a node as one expression, which reads only from `storages`."""

    storages: Mapping[Node, Storage]
    boxes: Mapping[Node, Box]
    _known: dict[tuple[Node, Indices], Expr] = field(default_factory=dict)

    def members(self, root: Node) -> list[Node]:
        """The nodes that are computed in `root`'s kernel."""
        found, stack = {root: None}, [root]
        while stack:
            for source in stack.pop().sources:
                if source not in found and source in self.boxes and source not in self.storages:
                    found[source] = None
                    stack.append(source)
        return list(reversed(found))

    def compute(self, node: Node, index: Indices) -> Expr:
        assert node.value is not None
        return node.value(index, *(partial(self.read, source) for source in node.sources))

    def read(self, node: Node, index: Indices) -> Expr:
        if node not in self.boxes:
            return _nothing(node)
        if node in self.storages:
            return self.storages[node].read(index)
        if (node, index) not in self._known:
            self._known[node, index] = self.compute(node, index)
        return self._known[node, index]
