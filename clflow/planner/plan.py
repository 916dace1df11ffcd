"""A plan: everything needed to run one pipeline on inputs of one shape, as plain data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from clflow.compiler.source import Kernel
from clflow.geometry import Origin
from clflow.signature import Signature
from clflow.tensor import Array, Shape, TensorType

# Compute queues count up from 0.
UPLOAD, DOWNLOAD = -1, -2

# "host": to arrays that the caller keeps. "device": left where they are. "joined": copied into a batch.
Delivery = Literal["host", "device", "joined"]


def queue_name(queue: int) -> str:
    return {UPLOAD: "upload", DOWNLOAD: "download"}.get(queue, f"compute {queue}")


class Destination(NamedTuple):
    """An `out=` target, and the inputs whose memory it overlaps. `same_as` is the one that it is exactly."""

    name: str
    signature: Signature
    overlaps: tuple[str, ...] = ()
    same_as: str | None = None


class Request(NamedTuple):
    """With the pipeline and the device, all that a plan depends on."""

    signatures: tuple[tuple[str, Signature], ...]
    delivery: Delivery = "host"
    destinations: tuple[Destination, ...] = ()
    # Whether host inputs will be copied even where the device could read them in place.
    snapshot: bool = False


class ImageShape(NamedTuple):
    dtype: np.dtype[Any]
    height: int
    width: int


@dataclass(eq=False)
class Slot:
    """One buffer or image of a run.

    A "scratch" slot is borrowed from the device's pool, and a "table" too, with its contents. A "host" slot
    is a block of host memory that the caller gets as a result, and a "given" one is device memory that the
    caller gets. A "bound" slot is an input, or an `out=` target, that already exists.
    """

    kind: Literal["scratch", "table", "host", "given", "bound"]
    nbytes: int
    image: ImageShape | None = None
    table: Array | None = None


class Piece(NamedTuple):
    """A strided part of an input that is packed, in C order, at `target`. All are counted in elements."""

    shape: Shape
    strides: Shape
    source: int
    target: int


class Rows(NamedTuple):
    """An input cut into rows of `size` bytes, and which of those a run reads. What is left over counts as read."""

    size: int
    wanted: Array


class Feed(NamedTuple):
    """How an input gets into its slot. `pieces` are the parts that are needed, or None for all of it.

    With `rows`, the input keeps its layout, but a copy on the host leaves out the rows that nothing reads.
    """

    name: str
    slot: int
    nbytes: int
    itemsize: int
    way: Literal["on_device", "upload", "in_place", "staged"]
    pieces: tuple[Piece, ...] | None = None
    rows: Rows | None = None
    derive: Callable[[Array], Array] | None = None


class Output(NamedTuple):
    name: str
    type: TensorType
    # None if the tensor is empty.
    slot: int | None
    origin: Origin


@dataclass(eq=False)
class Step:
    kind: Literal["upload", "kernel", "download"]
    label: str
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    # A transfer's feed or output, by position.
    subject: int = 0
    kernel: Kernel | None = None
    # The slot of each of the kernel's memories, then that of its table.
    arguments: tuple[int, ...] = ()
    queue: int = 0
    # The earlier steps, on other queues, whose events this one waits for.
    waits: tuple[int, ...] = ()


@dataclass(eq=False)
class Plan:
    """What `Engine.prepare` returns. Only `explain` and `output_shapes` are public."""

    slots: list[Slot]
    steps: list[Step]
    feeds: list[Feed]
    outputs: list[Output]
    inputs: dict[str, TensorType] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        """The device memory that the engine holds during one run."""
        return sum(slot.nbytes for slot in self.slots if slot.kind != "bound")

    @property
    def output_shapes(self) -> dict[str, Shape]:
        return {output.name: output.type.stored_shape for output in self.outputs}

    def explain(self, format: Literal["text", "mermaid"] = "text") -> str:
        """The kernels and the stages fused into each, their queues and waits, and the memory they use."""
        from clflow.planner import explain

        return explain.mermaid(self) if format == "mermaid" else explain.text(self)
