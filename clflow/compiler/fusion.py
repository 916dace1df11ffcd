"""Decides which tensors are written to memory, and joins the rest into them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial

from clflow.compiler.needed import elementwise_axes, unread
from clflow.compiler.storage import Computed, Storage
from clflow.ir.expr import Expr
from clflow.ir.index import Indices
from clflow.ir.node import Box, Node
from clflow.ir.sizes import same
from clflow.util.gil import yield_gil
from clflow.util.graphs import children_first

# Caps on one kernel. They bound build time, recursion, and the buffers and images that it takes.
_MAX_DEPTH = 48
_MAX_COST = 160
_MAX_LEAVES = 8


def ordered(outputs: Iterable[Node]) -> list[Node]:
    """Every node that the outputs depend on, sources first."""
    return list(children_first(outputs, lambda node: node.sources))


@dataclass(frozen=True)
class _Fused:
    """The size of a node's expression, with everything that is fused into it."""

    leaves: frozenset[Node]
    cost: int = 1
    depth: int = 0
    filters: bool = False
    folds: frozenset[Node] = frozenset()


def _reads_once(node: Node, source: Node) -> bool:
    """Whether each of the source's elements serves one of the node's."""
    alike = same(math.prod(node.type.shape), math.prod(source.type.shape))
    return alike and node.reads == 1 and not (node.resamples or node.filters or node.folds)


def unfused_inputs(node: Node) -> list[Node]:
    """The sources that hand-written kernels take as dense buffers."""
    work = node.handwritten
    return [source for name, source in zip(work.inputs, node.sources) if name not in work.fused] if work else []


def epilogue(
    output: Node, order: list[Node], stored: set[Node], kept: set[Node], is_ready: Callable[[Node], bool]
) -> tuple[list[Node], list[int]]:
    """The stages that a hand-written kernel can apply to an output as it stores it, and where their axes come from.

    They are elementwise, and end with a stored tensor. What they replace has no other reader, and is not to be `kept`.
    Any other tensor that they read is one that `is_ready` by the time that the kernel runs.
    """
    alone = [output], list(range(output.type.rank))
    chain, axes = [output], alone[1]
    while (last := chain[-1]) is output or last not in stored:
        reader, *others = [node for node in order if last in node.sources] or [last]
        if others or last in kept or last.stored or reader.type.block or reader.type.packing:
            return alone
        own = elementwise_axes(reader, last)
        if own is None or not all(source is last or is_ready(source) for source in reader.sources):
            return alone
        chain.append(reader)
        axes = [axes[axis] for axis in own]
    return chain, axes


def stored_nodes(order: list[Node], forced: Iterable[Node]) -> set[Node]:
    """The nodes that live in memory: inputs, `forced` ones, and those where fusion should end."""
    stored = {node for node in order if node.stored or node.value is None} | set(forced)
    readers = Counter(source for node in order for source in node.sources)
    fused: dict[Node, _Fused] = {}

    def seen_by_reader(source: Node) -> _Fused:
        return _Fused(frozenset([source])) if source in stored else fused[source]

    for node in order:
        yield_gil()
        stored.update(unfused_inputs(node))
        has_taps = node.filters or (node.resamples and node.reads > 1)
        for source in node.sources:
            # A filter's taps would be paid for again by each tap of a second filter, or by each reader.
            if seen_by_reader(source).filters and (has_taps or readers[source] > 1):
                stored.add(source)
            if source not in stored and (readers[source] > 1 or not _reads_once(node, source)):
                stored |= fused[source].folds
        while True:
            parts = [seen_by_reader(source) for source in node.sources]
            size = fused[node] = _Fused(
                frozenset().union(*(part.leaves for part in parts)),
                node.cost + node.reads * sum(part.cost for part in parts),
                1 + max((part.depth for part in parts), default=0),
                node.filters or any(part.filters for part in parts),
                frozenset([node] * node.folds).union(*(part.folds for part in parts)),
            )
            loose = [source for source in node.sources if source not in stored]
            if not loose or (size.cost <= _MAX_COST and size.depth <= _MAX_DEPTH and len(size.leaves) <= _MAX_LEAVES):
                break
            stored.add(max(loose, key=lambda source: fused[source].cost))
    return stored


@dataclass
class Fuser:
    """Gives the value of a node as one expression, which reads only from `storages`."""

    storages: Mapping[Node, Storage | Computed]
    boxes: Mapping[Node, Box]
    _known: dict[tuple[Node, Indices], Expr] = field(default_factory=dict)

    def members(self, root: Node) -> list[Node]:
        """The nodes that are computed in `root`'s kernel."""

        def fused(node: Node) -> list[Node]:
            return [source for source in node.sources if source in self.boxes and source not in self.storages]

        return list(children_first([root], fused))

    def compute(self, node: Node, index: Indices) -> Expr:
        assert node.value is not None
        return node.value(index, *(partial(self.read, source) for source in node.sources))

    def read(self, node: Node, index: Indices) -> Expr:
        if node not in self.boxes:
            return unread(node)
        if node in self.storages:
            return self.storages[node].read(index)
        if (node, index) not in self._known:
            self._known[node, index] = self.compute(node, index)
        return self._known[node, index]
