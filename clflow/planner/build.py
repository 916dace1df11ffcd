"""Builds a plan: gives stored tensors their memory, compiles a kernel for each, and schedules the steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from clflow.compiler import fusion, handwritten
from clflow.compiler.codegen.accessors import Accessor, Pointer
from clflow.compiler.handwritten import runs_straight
from clflow.compiler.kernel import Kernel
from clflow.compiler.lower import lower
from clflow.compiler.needed import output_boxes
from clflow.compiler.storage import BufferStorage, ImageStorage, Storage
from clflow.compiler.target import Target
from clflow.compiler.user_kernels import user_kernel
from clflow.errors import DeviceError, MismatchError
from clflow.ir.axis_taps import TapTables
from clflow.ir.handwritten import Handwritten, Program, UserKernel
from clflow.ir.memory import Memory
from clflow.ir.node import Node
from clflow.ir.origin import WayBack
from clflow.ir.signature import reach
from clflow.ir.sizes import as_one, most, roughly
from clflow.ir.symbols import Trace
from clflow.ir.tensor import TensorType, ceil_div, dense_strides
from clflow.pipeline.graph import Graph
from clflow.planner import feeds, schedule
from clflow.planner.decisions import Decisions, is_users
from clflow.planner.destinations import is_plain_target
from clflow.planner.parts import RECORDS_HEADER, Feed, ImageShape, Output, Request, Slot, Step
from clflow.planner.plan import Plan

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


class _Builder(Decisions):
    def __init__(self, graph: Graph, request: Request, target: Target, fuse: bool, frugal: bool) -> None:
        super().__init__(graph, request, target, fuse, frugal)
        self.tensors: list[Slot] = []
        self.steps: list[Step] = []
        self.feeds: list[Feed] = []
        self.storages: dict[Node, Storage] = {}
        self.tensor_of: dict[Memory, int] = {}
        # Each output that hand-written kernels store through a function, with the stages after it that are fused in.
        self.epilogues: dict[Node, list[Node]] = {}
        # The first word of the next kernel's section of a record.
        self.section = 0
        self.fuser = fusion.Fuser(self.storages, self.boxes)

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

    def _add_feed(self, feed: Feed, memory: Memory, type: TensorType | None = None) -> int:
        label = f"input {feed.name!r}"
        image = image_shape(type, self.target, label) if type and type.packing else None
        tensor = self._add(memory, Slot("scratch" if feed.way == "upload" else "bound", feed.nbytes, image), label)
        if feed.way == "upload" or (feed.way == "staged" and self.target.memory == "shared"):
            self.steps.append(Step("upload", feed.name, (), (tensor,), subject=len(self.feeds)))
        self.feeds.append(feed._replace(slot=tensor))
        return tensor

    def _add_made(self, feed: Feed, memory: Memory) -> int:
        """A feed that the host works out for each run."""
        feed = feed._replace(way="upload" if self.target.memory == "device" else "staged")
        return self._add_feed(feed, memory)

    def add_records(self) -> None:
        """Their size is known once the kernels are."""
        self.records = self._add_made(Feed("", -1, 0, 8, "upload", made="records"), Memory(8, made=True))

    def add_tables(self, tables: TapTables) -> None:
        memory, label = tables.memory, "the taps of resizes"
        if not self.target.doubles:
            self._add_made(Feed("", -1, memory.length * 4, 4, "upload", made=tables.on_host()), memory)
            return
        self._add(memory, Slot("scratch", memory.length * 4), label)
        operands = {"TABLES": Pointer(memory, np.dtype("int32"), written=True)}
        (kernel,) = handwritten.kernels(tables.program(self.target.group), operands, self.target)
        self._add_step(kernel, label, [memory])

    def add_inputs(self, copied: int) -> None:
        plain = {source.input for node in self.order if is_users(node) for source in node.sources}
        for name, source in self.graph.sources.items():
            if any(plane.node in self.boxes for plane in source.planes):
                options = self.boxes, self.positions, self.target
                feed, storages = feeds.plan_feed(name, source, *options, copied=copied, plain=name in plain)
                self._add_feed(feed, next(iter(storages.values())).memory, source.node.type)
                self.storages |= storages
        for node, table in self.host_tables.items():
            if node in self.boxes:
                memory = Memory(node.type.dtype.itemsize, made=True)
                self.storages[node] = BufferStorage.dense(node.type, memory)
                self._add_made(
                    Feed(node.input or "", -1, node.type.nbytes, memory.itemsize, "upload", made=table), memory
                )

    def _allocate(self, node: Node, dense: bool = False) -> Storage:
        """Only its box gets memory, unless it is to be `dense`."""
        type, written = node.type, self.written.get(node)
        image = image_shape(type, self.target, node.label) if type.packing else None
        memory, box = Memory(type.dtype.itemsize, image=image is not None, made=bool(node.from_host)), None
        slot = Slot("scratch", type.nbytes, image)
        if written:
            signature = written.destination.signature
            memory.movable, memory.aligned, slot.kind = signature.shifted, signature.aligned, "bound"
            memory.borrowed = True
        elif node in self.fetched.values():
            slot.kind = "scratch" if self.target.memory == "device" else "host"
        elif node not in self.outputs.values():
            box = None if image or type.block or dense else self.boxes[node]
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

    def _add_users(self, node: Node, call: UserKernel) -> None:
        (y,) = (each for each in self.order if node in each.sources)
        for x in node.sources:
            if x not in self.storages:
                raise MismatchError(f"{node.label}: cannot take the empty tensor {x.type} and give a full one")
        self.storages[y] = self._allocate(y, dense=True)
        if 0 not in call.global_size:
            operands = [Pointer(self.storages[each].memory, each.type.dtype) for each in (*node.sources, y)]
            self._add_step(user_kernel(call, operands, self.target), node.label, [self.storages[y].memory])

    def _scratch(self, dtype: np.dtype[Any], length: int, label: str) -> Pointer:
        memory = Memory(dtype.itemsize)
        self._add(memory, Slot("scratch", as_one(ceil_div(most(length, 1) * dtype.itemsize, 16)) * 16), label)
        return Pointer(memory, dtype, written=True)

    def _is_ready(self, node: Node) -> bool:
        """Whether it can be worked out from what the steps so far have stored."""
        if node in self.storages or node not in self.boxes:
            return True
        return node not in self.stored and all(map(self._is_ready, node.sources))

    def _input_of(self, work: Handwritten, program: Program, name: str, x: Node) -> Pointer | Accessor:
        if name not in work.fused:
            return Pointer(self.storages[x].memory if x in self.storages else None, x.type.dtype)
        read = partial(handwritten.reader, x, self.fuser, name in work.merged)
        # Kernels that run along rows would do other stages lane by lane, and far worse than a kernel of their own.
        if (program.vectors or name in work.merged) and x not in self.storages and not runs_straight(read()):
            self.add_kernel(x)
        return read()

    def _output_of(self, work: Handwritten, program: Program, name: str, y: Node) -> Pointer | Accessor:
        if name not in work.fused:
            if y not in self.boxes:
                return self._scratch(y.type.dtype, math.prod(y.type.stored_shape), y.label)
            self.storages[y] = self._allocate(y, dense=True)
            return Pointer(self.storages[y].memory, y.type.dtype, written=True)

        def write(storage: Storage | None = None) -> Accessor:
            storage = storage or BufferStorage.dense(chain[-1].type, Memory(chain[-1].type.dtype.itemsize))
            assert isinstance(storage, BufferStorage)
            return handwritten.writer(y, chain[-1], axes, storage, self.fuser, name in work.merged)

        chain, axes = fusion.epilogue(y, self.order, self.stored, self.kept, self._is_ready)
        slow = (program.vectors or name in work.merged) and not runs_straight(write())
        target = self.written.get(chain[-1])
        if slow or (target and not is_plain_target(target.destination)):
            chain, axes = [y], list(range(y.type.rank))
        if chain[-1] in self.boxes:
            self.storages[chain[-1]] = self._allocate(chain[-1])
        self.epilogues[y] = chain
        return write(self.storages.get(chain[-1]))

    def add_handwritten(self, node: Node) -> None:
        work = node.handwritten
        assert work is not None
        if isinstance(work.program, UserKernel):
            self._add_users(node, work.program)
            return
        program = work.program(self.target, output_boxes(node, self.boxes))
        operands = {name: self._input_of(work, program, name, x) for name, x in zip(work.inputs, node.sources)}
        members, outputs = self.fuser.members(node), {y.output: y for y in self.order if node in y.sources}
        for name, type in work.outputs.items():
            y = outputs.get(name) or Node(type, label=node.label)
            operands[name] = self._output_of(work, program, name, y)
            members += self.epilogues.get(y, ())
        for name, (dtype, length) in program.scratch.items():
            operands[name] = self._scratch(np.dtype(dtype), length, node.label)
        label = ", ".join(dict.fromkeys(member.label for member in members))
        try:
            written = [memory for operand in operands.values() for memory in operand.written_memories]
            for kernel in handwritten.kernels(program, operands, self.target):
                self._add_step(kernel, label, written)
        except DeviceError as error:
            raise DeviceError(f"{node.label}: {error}") from None

    def add_kernel(self, node: Node) -> None:
        storage = self.storages[node] = self._allocate(node)
        written, fuser = self.written.get(node), fusion.Fuser(self.storages, self.boxes)
        in_place = written is not None and written.in_place
        if in_place and node.patch and any(a == b for a, b in node.patch.box):
            return
        try:
            kernel = lower(node, fuser, storage, self.target, in_place=in_place)
        except DeviceError as error:
            raise DeviceError(f"{node.label}: {error}") from None
        overlaps = written.destination.overlaps if written else ()
        label = ", ".join(dict.fromkeys(member.label for member in fuser.members(node)))
        overwritten = [feed.slot for feed in self.feeds if feed.name in overlaps and not feed.made]
        self._add_step(kernel, label, [storage.memory], *overwritten)

    def _add_step(self, kernel: Kernel, label: str, written: Sequence[Memory], *overwritten: int) -> None:
        arguments = [self.tensor_of[each] for each in kernel.memories]
        if kernel.table is not None:
            arguments.append(self._add(Memory(4), Slot("table", kernel.table.nbytes, table=kernel.table), label))
        if kernel.sizes is not None:
            arguments.append(self.records)
            kernel = replace(kernel, scalars=(*kernel.scalars, np.int32(self.section)))
            self.section += 1 + len(kernel.recorded) + len(kernel.sizes or ())
        outputs = [self.tensor_of[memory] for memory in written]
        reads = tuple(dict.fromkeys(tensor for tensor in arguments if tensor not in outputs))
        self.steps.append(
            Step("kernel", label, reads, (*outputs, *overwritten), kernel=kernel, arguments=tuple(arguments))
        )

    def add_download(self, position: int, name: str, node: Node) -> None:
        tensor = self.tensor_of[self.storages[node].memory]
        kind = self.tensors[tensor].kind
        if kind == "scratch" or (kind == "host" and self.target.memory == "shared"):
            # OpenCL lets no other command use a buffer while it is read into its own host memory.
            writes = (tensor,) if kind == "host" else ()
            self.steps.append(Step("download", name, (tensor,), writes, subject=position))


def build_plan(
    graph: Graph,
    request: Request,
    target: Target,
    *,
    compute_queues: int = 2,
    fuse: bool = True,
    trace: Trace | None = None,
    frugal: bool = False,
) -> Plan:
    """With a `trace`, whose symbols the graph was built on, the plan is a general one.

    A `frugal` plan takes less memory: it stores no tensor only to save time.
    """
    builder = _Builder(graph, request, replace(target, general=True) if trace else target, fuse, frugal)
    if trace:
        builder.add_records()
        if TapTables.of(trace).tables:
            builder.add_tables(TapTables.of(trace))
    builder.add_inputs(request.snapshot)
    delivered = [*builder.outputs.items(), *builder.fetched.items()]
    names = {node: (position, name) for position, (name, node) in enumerate(delivered)}
    for node in builder.order:
        if node in builder.stored and node in builder.boxes and node.input is None:
            if node.handwritten:
                builder.add_handwritten(node)
            elif node not in builder.storages and node not in builder.epilogues:
                builder.add_kernel(node)
            if node in names:
                builder.add_download(*names[node], node)

    tensors, steps = builder.tensors, builder.steps
    if trace:
        tensors[builder.records].nbytes = 8 * (RECORDS_HEADER + builder.section)
    results = {node: builder.tensor_of[builder.storages[node].memory] for node in names if node in builder.storages}
    moved = sum(tensors[tensor].nbytes for step in steps if not step.kernel for tensor in step.reads or step.writes)
    schedule.assign_queues(steps, compute_queues, separate_transfers=roughly(moved) >= _TINY_TRANSFERS)
    slots, slot_of = schedule.share_slots(tensors, steps, set(results.values()))
    schedule.derive_waits(steps)

    def slot(node: Node) -> int | None:
        return slot_of[results[node]] if node in results else None

    return Plan(
        slots,
        steps,
        [feed._replace(slot=slot_of[feed.slot]) for feed in builder.feeds],
        [
            *(Output(name, node.type, slot(node), builder.way_back[name]) for name, node in builder.outputs.items()),
            *(
                Output(name, node.type, slot(node), WayBack((), None, None), True)
                for name, node in builder.fetched.items()
            ),
        ],
        {name: source.node.type for name, source in graph.sources.items()},
    )
