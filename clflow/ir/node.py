"""A tensor that is not computed yet: its type, and its value at any index."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from clflow.geometry import Origin
from clflow.ir.expr import Expr
from clflow.ir.index import Indices
from clflow.tensor import Array, Shape, TensorType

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

    def fills_blocks(self, axis: int, size: int, block: int) -> bool:
        """Whether, on an axis of `size` that is stored in blocks, it takes all of each block that it touches."""
        start, stop = self.box[axis]
        return start % block == 0 and (stop % block == 0 or stop == size)


@dataclass(frozen=True)
class UserKernel:
    source: str
    function: str
    scalars: tuple[np.generic, ...]
    global_size: Shape
    local_size: Shape | None


@dataclass(frozen=True)
class Yuv:
    """A camera frame's planes, and what is known of its colours."""

    format: str
    planes: tuple[Node, ...]
    matrix: str | None
    range: str | None


@dataclass(eq=False)
class Node:
    """`value(index, *readers)` gives the raw bits at `index`, from one reader per source.

    Fusion is no more than handing a source's own `value` to its consumer as the reader. Inputs and user
    kernels have no `value`.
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
    # Whether fusion must end here.
    stored: bool = False
    label: str = ""
    # The name of the pipeline input that this is, or that `derive` makes this from on the host.
    input: str | None = None
    derive: Callable[[Array], np.ndarray[Any, Any]] | None = None
    yuv: Yuv | None = None
    patch: Patch | None = None
    kernel: UserKernel | None = None
