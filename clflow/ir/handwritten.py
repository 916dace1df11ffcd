"""Describes work that is done by hand-written OpenCL C, from kernels/, for one item or for a whole list at once.

Each name that is given here is a macro in that source, so names are in capitals. kernels/handwritten.cl shows
how a kernel is written against them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from clflow.ir.expr import Expr
from clflow.ir.tensor import Array, Shape, TensorType

# By name, the start and the stop on each axis.
Boxes = Mapping[str, tuple[tuple[int, int], ...]]


class DeviceFacts(Protocol):
    """What the choice of a program may depend on. `compiler.target.Target` explains each."""

    @property
    def kind(self) -> Literal["gpu", "cpu"]: ...
    @property
    def group(self) -> int: ...
    @property
    def max_group(self) -> int: ...
    @property
    def local_bytes(self) -> int: ...
    @property
    def doubles(self) -> bool: ...
    @property
    def vectors(self) -> bool: ...


class Launch(NamedTuple):
    """One `__kernel` function, with `groups` work-groups for each item: a number or a symbol, and at least 1."""

    function: str
    groups: int
    group_size: int


class Scratch(NamedTuple):
    """A buffer for the launches alone, which starts with anything in it. Each item's part is aligned to 16 bytes."""

    dtype: str
    length: int


@dataclass(frozen=True)
class Program:
    """Files of kernels/, and their launches in order. Every launch sees every name, so all share one build."""

    files: Sequence[str]
    launches: Sequence[Launch]
    # Written into the source, so each new value costs a build. For the sizes of local arrays, and for `#if`.
    defines: Mapping[str, int | str] = field(default_factory=dict)
    # Arguments, which may be symbols. A plain number is an `idx`; `values.from_bits` gives any other type.
    numbers: Mapping[str, int | Expr] = field(default_factory=dict)
    scratch: Mapping[str, Scratch] = field(default_factory=dict)
    # Constants of any dtype, which all items share.
    tables: Mapping[str, Array] = field(default_factory=dict)
    # Whether fused operands can also be reached in vectors of 16.
    vectors: bool = False
    # Whether the source uses `double`, and whether it needs float32 division, as `divide(a, b)`, correctly rounded.
    doubles: bool = False
    divides: bool = False


class NamedSize(NamedTuple):
    """A scalar for a user's kernel whose value is a symbol."""

    dtype: np.dtype[Any]
    size: int


@dataclass(frozen=True)
class UserKernel:
    """In the place of a program: a user's own function, whose arguments are the inputs, the output and `scalars`."""

    source: str
    function: str
    scalars: tuple[np.generic | NamedSize, ...]
    global_size: Shape
    local_size: Shape | None


@dataclass(frozen=True)
class Handwritten:
    """The names of a node's sources and outputs, and how its program is chosen. `stages.base.handwritten` makes one."""

    inputs: tuple[str, ...]
    outputs: Mapping[str, TensorType]
    program: Callable[[DeviceFacts, Boxes], Program] | UserKernel
    fused: Collection[str]
    merged: Collection[str]
    needs: Callable[[Boxes], Boxes] | None
