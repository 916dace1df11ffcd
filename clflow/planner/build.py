"""Builds a plan: gives stored tensors their memory, compiles a kernel for each, and schedules the steps."""

from __future__ import annotations

import math
from functools import cache, partial

from clflow.compiler import fusion
from clflow.compiler.lower import lower
from clflow.compiler.positions import needed_positions
from clflow.compiler.source import Kernel
from clflow.compiler.storage import BufferStorage, ImageStorage, Storage
from clflow.compiler.target import Target
from clflow.errors import DeviceError, MismatchError
from clflow.graph import Graph, copy_of
from clflow.ir.expr import Memory
from clflow.ir.node import Node
from clflow.planner import feeds, schedule
from clflow.planner.destinations import Written, check_destination, route
from clflow.planner.plan import Feed, ImageShape, Output, Plan, Request, Slot, Step
from clflow.signature import reach
from clflow.tensor import TensorType, dense_strides

# Below this many bytes, an event between queues costs more than overlapping the transfers could gain.
_TINY_TRANSFERS = 16384


def image_shape(type: TensorType, target: Target, label: str) -> ImageShape:
    height, width, _ = type.stored_shape
    widest, tallest = target.max_image
    if width > widest or height > tallest:
        limit = f"at most {widest} wide and {tallest} high" if widest else "no images"
        raise MismatchError(
            f"{label}: {type} needs an image {width} wide and {height} high, but the device takes {limit}; "
            "use a buffer instead: to_layout NC4HW4 has the same groups of four channels"
        )
    return ImageShape(type.dtype, height, width)


class _Builder:
    def __init__(self, graph: Graph, request: Request, target: Target, fuse: bool) -> None:
        self.graph, self.request, self.target = graph, request, target
        self.tensors: list[Slot] = []
        self.steps: list[Step] = []
        self.feeds: list[Feed] = []
        self.storages: dict[Node, Storage] = {}
        self.tensor_of: dict[Memory, int] = {}

        self.order = fusion.ordered(graph.outputs.values())
        self._copy_awkward_operands()
        self.outputs = dict(graph.outputs)
        self.written: dict[Node, Written] = {}
        for destination in request.destinations:
            check_destination(destination, self.outputs[destination.name].type)
            node, written = route(destination, graph, self.order)
            self.outputs[destination.name], self.written[node] = node, written
        # A target that overlaps an input is written last, once nothing else needs that input.
        self.order = fusion.ordered(graph.outputs.values())
        self.order += [node for node in self.written if node not in graph.outputs.values()]
        results = [*graph.outputs.values(), *self.outputs.values()]
        self.stored = fusion.stored_nodes(self.order, results if fuse else [*results, *graph.results])
        self.boxes = fusion.needed_boxes(self.order, self.stored, results)
        self.positions = cache(partial(needed_positions, self.order, self.boxes, results))

    def _copy_awkward_operands(self) -> None:
        """A user's kernel is promised dense buffers, which a strided view is not."""
        for node in self.order:
            if node.kernel:
                node.sources = tuple(
                    copy_of(x, node.label) if x.input and not feeds.is_plain(self.graph.sources[x.input]) else x
                    for x in node.sources
                )

    def _add(self, memory: Memory, slot: Slot, label: str) -> int:
        if slot.nbytes > self.target.max_allocation and not slot.image:
            raise DeviceError(
                f"{label}: needs a buffer of {slot.nbytes:,} bytes, but the device's largest is "
                f"{self.target.max_allocation:,}"
            )
        memory.length = slot.nbytes // memory.itemsize
        self.tensor_of[memory] = len(self.tensors)
        self.tensors.append(slot)
        return len(self.tensors) - 1

    def _add_feed(self, feed: Feed, storages: dict[Node, Storage]) -> None:
        node, storage = next(iter(storages.items()))
        label = f"input {feed.name!r}"
        image = image_shape(node.type, self.target, label) if node.type.packing else None
        tensor = self._add(
            storage.memory, Slot("scratch" if feed.way == "upload" else "bound", feed.nbytes, image), label
        )
        self.storages |= storages
        if feed.way == "upload" or (feed.way == "staged" and self.target.memory == "shared"):
            self.steps.append(Step("upload", feed.name, (), (tensor,), subject=len(self.feeds)))
        self.feeds.append(feed._replace(slot=tensor))

    def add_inputs(self) -> None:
        plain = {source.input for node in self.order if node.kernel for source in node.sources}
        for name, source in self.graph.sources.items():
            if any(plane.node in self.boxes for plane in source.planes):
                options = {"snapshot": self.request.snapshot, "plain": name in plain}
                self._add_feed(*feeds.plan_feed(name, source, self.boxes, self.positions, self.target, **options))
        for node in self.order:
            if node.derive and node.input and node in self.boxes:
                feed = Feed(node.input, -1, node.type.nbytes, 4, "upload", derive=node.derive)
                feed = feed if self.target.memory == "device" else feed._replace(way="staged")
                self._add_feed(feed, {node: BufferStorage.dense(node.type, Memory(4))})

    def _allocate(self, node: Node) -> Storage:
        type, written = node.type, self.written.get(node)
        image = image_shape(type, self.target, node.label) if type.packing else None
        memory, box = Memory(type.dtype.itemsize, image=image is not None), None
        slot = Slot("scratch", type.nbytes, image)
        if written:
            signature = written.destination.signature
            memory.movable, memory.aligned, slot.kind = signature.shifted, signature.aligned, "bound"
            memory.borrowed = True
        elif node not in self.outputs.values():
            box = None if image or type.block else self.boxes[node]
            slot.nbytes = type.nbytes if box is None else math.prod(b - a for a, b in box) * memory.itemsize
        elif self.request.delivery == "device":
            slot.kind = "given"
        elif self.request.delivery == "host" and self.target.memory != "device" and not image:
            slot.kind = "host"
        self._add(memory, slot, node.label)
        if image:
            return ImageStorage(type, memory)
        if written:
            strides = signature.strides or dense_strides(signature.shape)
            return BufferStorage(type, memory, reach(signature.shape, strides)[0], strides)
        return BufferStorage.dense(type, memory, box)

    def _user_kernel(self, node: Node) -> Kernel:
        assert node.kernel is not None
        for source in node.sources:
            if source not in self.storages:
                raise MismatchError(f"{node.label}: cannot take the empty tensor {source.type} and give a full one")
        memories = tuple(self.storages[each].memory for each in (*node.sources, node))
        call = node.kernel
        return Kernel(
            call.source,
            call.function,
            memories,
            None,
            call.scalars,
            call.global_size,
            call.local_size,
            custom=True,
        )

    def add_kernel(self, node: Node) -> None:
        storage = self.storages[node] = self._allocate(node)
        written, fuser = self.written.get(node), fusion.Fuser(self.storages, self.boxes)
        in_place = written is not None and written.in_place
        if (in_place and node.patch and any(a == b for a, b in node.patch.box)) or (
            node.kernel and 0 in node.kernel.global_size
        ):
            return
        try:
            kernel = (
                self._user_kernel(node) if node.kernel else lower(node, fuser, storage, self.target, in_place=in_place)
            )
        except DeviceError as error:
            raise DeviceError(f"{node.label}: {error}") from None
        arguments = [self.tensor_of[memory] for memory in kernel.memories]
        if kernel.table is not None:
            arguments.append(self._add(Memory(4), Slot("table", kernel.table.nbytes, table=kernel.table), node.label))
        output = self.tensor_of[storage.memory]
        overlaps = written.destination.overlaps if written else ()
        writes = (output, *(feed.slot for feed in self.feeds if feed.name in overlaps and not feed.derive))
        label = ", ".join(dict.fromkeys(member.label for member in fuser.members(node)))
        reads = tuple(dict.fromkeys(tensor for tensor in arguments if tensor != output))
        self.steps.append(Step("kernel", label, reads, writes, kernel=kernel, arguments=tuple(arguments)))

    def add_download(self, position: int, name: str, node: Node) -> None:
        tensor = self.tensor_of[self.storages[node].memory]
        kind = self.tensors[tensor].kind
        if kind == "scratch" or (kind == "host" and self.target.memory == "shared"):
            self.steps.append(Step("download", name, (tensor,), (), subject=position))


def build_plan(graph: Graph, request: Request, target: Target, *, compute_queues: int = 2, fuse: bool = True) -> Plan:
    builder = _Builder(graph, request, target, fuse)
    builder.add_inputs()
    names = {node: (position, name) for position, (name, node) in enumerate(builder.outputs.items())}
    for node in builder.order:
        if node in builder.stored and node in builder.boxes and node.input is None:
            builder.add_kernel(node)
            if node in names:
                builder.add_download(*names[node], node)

    tensors, steps = builder.tensors, builder.steps
    results = {node: builder.tensor_of[builder.storages[node].memory] for node in names if node in builder.storages}
    moved = sum(tensors[tensor].nbytes for step in steps if not step.kernel for tensor in step.reads + step.writes)
    schedule.assign_queues(steps, compute_queues, separate_transfers=moved >= _TINY_TRANSFERS)
    slots, slot_of = schedule.share_slots(tensors, steps, set(results.values()))
    schedule.derive_waits(steps)
    return Plan(
        slots,
        steps,
        [feed._replace(slot=slot_of[feed.slot]) for feed in builder.feeds],
        [
            Output(name, node.type, slot_of[results[node]] if node in results else None, node.origin)
            for name, node in builder.outputs.items()
        ],
        {name: source.node.type for name, source in graph.sources.items()},
    )
