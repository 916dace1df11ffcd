"""What a plan is made from, and made of, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from clflow.compiler.kernel import Kernel
from clflow.ir.checks import NumberCheck
from clflow.ir.node import HostTable
from clflow.ir.origin import WayBack
from clflow.ir.signature import Signature
from clflow.ir.tensor import Array, Shape, TensorType

# Compute queues count up from 0.
UPLOAD, DOWNLOAD = -1, -2
# The words before the first record, as in kernels/records.cl.
RECORDS_HEADER = 2

# "host": to arrays that the caller keeps. "device": left where they are.
Delivery = Literal["host", "device"]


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
    # 1 if host inputs will be copied even where the device could read them in place.
    snapshot: int = 0
    # The item's random bits, if the pipeline draws, and the sizes that its list is padded to, if it pads so.
    key: int = 0
    largest: Shape = ()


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
    """How an input gets into its slot. If `packed` is above 0, only its `pieces` do.

    Otherwise `pieces` may still say what is read. With `rows`, the input keeps its layout, but a copy on the host
    leaves out the rows that nothing reads.
    """

    name: str
    slot: int
    nbytes: int
    itemsize: int
    way: Literal["on_device", "upload", "in_place", "staged"]
    pieces: tuple[Piece, ...] = ()
    packed: int = 0
    rows: Rows | None = None
    # In place of the input: tables that the host makes, or a general plan's records.
    made: HostTable | Literal["records"] | None = None


class Output(NamedTuple):
    name: str
    type: TensorType
    # None if the tensor is empty.
    slot: int | None
    way_back: WayBack
    # Whether it is no result, but boxes that come to the host for the sake of a way back.
    boxes: bool = False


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
class Parts:
    slots: list[Slot]
    steps: list[Step]
    feeds: list[Feed]
    outputs: list[Output]
    inputs: dict[str, TensorType] = field(default_factory=dict)
    # What each random stage draws for an item, by the stage's name or else its position.
    draws: tuple[tuple[str | int, tuple[Any, ...]], ...] = ()
    # The checks of plain numbers that the host makes before each run, each with its stage's label.
    number_checks: tuple[tuple[str, NumberCheck], ...] = ()

    @property
    def nbytes(self) -> int:
        """The device memory that the engine holds during one run."""
        return sum(slot.nbytes for slot in self.slots if slot.kind != "bound")
