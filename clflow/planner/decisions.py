"""Decides which tensors of a graph get memory, which the host makes, and how much of each is worked out."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cache, partial

from clflow.compiler import fusion
from clflow.compiler.cuts import cuts_by_cost
from clflow.compiler.needed import needed_boxes, needed_positions
from clflow.compiler.target import Target
from clflow.errors import DeviceError, MismatchError
from clflow.ir import taps
from clflow.ir.handwritten import UserKernel
from clflow.ir.node import HostTable, Node
from clflow.ir.origin import PerBox
from clflow.pipeline.graph import Graph, copy_of
from clflow.planner import feeds
from clflow.planner.destinations import Written, check_destination, route
from clflow.planner.parts import Request


def is_users(node: Node) -> bool:
    return node.handwritten is not None and isinstance(node.handwritten.program, UserKernel)


class Decisions:
    """Every node in `order`, those that are `stored`, and the `boxes` of them that are needed. It changes the graph."""

    def __init__(self, graph: Graph, request: Request, target: Target, fuse: bool, frugal: bool) -> None:
        self.graph, self.request, self.target = graph, request, target
        self.order = fusion.ordered([*graph.outputs.values(), *graph.checks.values()])
        self._copy_awkward_operands()
        self.host_tables = self._leave_tables_to_host()
        self.order = fusion.ordered(graph.outputs.values())
        self.outputs = dict(graph.outputs)
        self.written: dict[Node, Written] = {}
        for destination in request.destinations:
            check_destination(destination, self.outputs[destination.name].type)
            node, written = route(destination, graph, self.order)
            self.outputs[destination.name], self.written[node] = node, written
        # A target that overlaps an input is written last, once nothing else needs that input.
        self.order = fusion.ordered(graph.outputs.values())
        self.order += [node for node in self.written if node not in graph.outputs.values()]
        self.way_back = {name: node.origin.way_back() for name, node in self.outputs.items()}
        self.fetched = self._boxes_to_fetch() | graph.checks
        self.order = list(dict.fromkeys([*fusion.ordered(self.fetched.values()), *self.order]))
        results = [*graph.outputs.values(), *self.outputs.values(), *self.fetched.values()]
        self.kept = {*results} if fuse else {*results, *graph.results}
        self.stored = fusion.stored_nodes(self.order, self.kept)
        self.boxes = needed_boxes(self.order, self.stored, results)
        # No draw may cost a compilation, whatever sizes it leads to.
        if not frugal and (cuts := cuts_by_cost(self.order, self.stored, self.boxes, target, guarded=not graph.draws)):
            self.stored |= cuts
            self.boxes = needed_boxes(self.order, self.stored, results, in_pairs=cuts)
        self.positions = cache(partial(needed_positions, self.order, self.boxes, results))

    def _copy_awkward_operands(self) -> None:
        """Hand-written kernels are promised dense buffers, which a strided view is not."""
        for node in self.order:
            awkward = [x for x in fusion.unfused_inputs(node) if not self._suits(node, x)]
            copies = {x: copy_of(x, node.label) for x in awkward}
            for copy in copies.values():
                copy.type = replace(copy.type, packing=None)
            node.sources = tuple(copies.get(x, x) for x in node.sources)

    def _suits(self, node: Node, x: Node) -> bool:
        """A user's kernel may take an image, but cannot be told where in a buffer a tensor starts."""
        source = self.graph.sources.get(x.input or "")
        if is_users(node):
            return source is None or feeds.is_plain(source)
        return not x.type.packing and (source is None or (x is source.node and not source.signature.strides))

    def _leave_tables_to_host(self) -> dict[Node, HostTable]:
        """The tables that the host is to make. They then count as inputs, under the name of what each is made from."""
        found = {}
        for node in self.order:
            if node.from_host is None:
                continue
            table, source, cheap = node.from_host
            if source.input is not None and (not self.target.doubles or (cheap and self._on_host(source.input))):
                try:
                    taps.check_table(0 if cheap else math.prod(node.type.shape))
                except MismatchError as error:
                    raise MismatchError(f"{node.label}: {error}") from None
                found[node], node.input, node.sources, node.value, node.output = table, source.input, (), None, None
            elif not (cheap or self.target.doubles):
                raise DeviceError(
                    f"{node.label}: this device has no float64 arithmetic to work out taps with, so the boxes must be "
                    "an input of the pipeline"
                )
        return found

    def _boxes_to_fetch(self) -> dict[str, Node]:
        """Copies of the boxes that a way back leads through, where the host does not have them."""
        names = [step.name for way in self.way_back.values() for step in way.steps if isinstance(step, PerBox)]
        return {name: copy_of(self.graph.boxes[name], f"boxes {name!r}") for name in names if not self._on_host(name)}

    def _on_host(self, name: str | None) -> bool:
        return name in self.graph.sources and self.graph.sources[name].signature.place in ("host", "parts")
