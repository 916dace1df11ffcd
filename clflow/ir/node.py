"""A tensor that is not computed yet: its type, and its value at any index."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr
from clflow.ir.frame_formats import Coding
from clflow.ir.handwritten import Handwritten
from clflow.ir.index import Indices
from clflow.ir.origin import Origin
from clflow.ir.sizes import least
from clflow.ir.tensor import Array, Shape, TensorType

Reader = Callable[[Indices], Expr]
# The start and the stop on each axis.
Box = tuple[tuple[int, int], ...]


def whole(shape: Shape) -> Box:
    return tuple((0, size) for size in shape)


@dataclass(frozen=True)
class Patch:
    """How a blit changes its first source, for writing in place: `value` goes wherever `covers` holds."""

    box: Box
    covers: Callable[[Indices], Expr]
    value: Callable[[Indices, Reader], Expr]
    # Whether the region is all of `box`, with no gaps between steps.
    solid: bool
    # For an offset that is data: from readers of the sources between the first and the last, how far to move all that.
    shift: Callable[..., Indices] | None = None

    def fills_blocks(self, axis: int, size: int, block: int) -> bool:
        """Whether, on an axis of `size` that is stored in blocks, it takes all of each block that it touches."""
        start, stop = self.box[axis]
        return start % block == 0 and (stop % block == 0 or stop == size)


class HostTable(Protocol):
    """Numbers that the host works out for each run. It is a named tuple, whose fields may be symbols."""

    def entries(self, given: Any, /) -> Array:
        """From the values of an input, if it has one. Rows are independent, so a whole list's may be given at once."""


class FromHost(NamedTuple):
    """How the host can make a node from `source`, if that is an input. It does so on a device that has no doubles.

    A `cheap` one it makes whenever it has the input's values, which saves a launch.
    """

    table: HostTable
    source: Node
    cheap: bool = False


@dataclass(frozen=True)
class Fork:
    """Two definitions of a node's value, of which sizes choose: `yes` where the symbol `flag` is above 0.

    Both make the same reads, at other indices.
    """

    flag: int
    yes: Callable[..., Expr]
    no: Callable[..., Expr]

    def value(self, index: Indices, *readers: Reader) -> Expr:
        chosen = values.within(ix.fixed(least(self.flag, 1) - 1), 1)
        return values.select(chosen, self.yes(index, *readers), self.no(index, *readers))


@dataclass(frozen=True)
class Yuv:
    """A camera frame's planes, and what is known of its colours."""

    format: str
    planes: tuple[Node, ...]
    matrix: str | None
    range: str | None
    coding: Coding = field(default_factory=Coding)


@dataclass(eq=False)
class Node:
    """`value(index, *readers)` gives the raw bits at `index`, from one reader per source.

    Fusion is no more than handing a source's own `value` to its consumer as the reader. Inputs, and what
    hand-written kernels make, have no `value`.
    """

    type: TensorType
    sources: tuple[Node, ...] = ()
    value: Callable[..., Expr] | None = None
    origin: Origin = field(default_factory=Origin)
    # How many times one element's value reads each source.
    reads: int = 1
    # Whether it looks its reads up in tables, and whether it mixes several, which makes it costly to repeat.
    resamples: bool = False
    filters: bool = False
    # Whether it loops over its source, and so is to be computed once for each of its elements and no more.
    folds: bool = False
    # The size of its own arithmetic, where a usual stage's is 1.
    cost: int = 1
    # Whether fusion must end here.
    stored: bool = False
    label: str = ""
    # Whether it is a mask of ids, from an input whose format is `labels`.
    ids: bool = False
    # For a filter: whether it makes a flat picture brighter or darker.
    scales: bool = False
    # The name of the pipeline input that this is.
    input: str | None = None
    # For a table, such as the taps of boxes or the inverses of matrices.
    from_host: FromHost | None = None
    # For a padded tensor: outside this box, each element equals the nearest one inside it.
    varies: Box | None = None
    fork: Fork | None = None
    yuv: Yuv | None = None
    patch: Patch | None = None
    # Hand-written kernels are one node, which holds no tensor. It is the only source of each of their outputs.
    handwritten: Handwritten | None = None
    # The name by which those kernels know this output.
    output: str | None = None
