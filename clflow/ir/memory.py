"""What kernels read and write."""

from __future__ import annotations

from dataclasses import dataclass

from clflow.ir.tensor import Array
from clflow.ir.types import BITS, Type


@dataclass(eq=False)
class Memory:
    """A buffer, an image or a constant table."""

    itemsize: int
    image: bool = False
    table: Array | None = None
    # A caller's array starts somewhere inside its buffer, so its offset is passed on every run.
    movable: bool = False
    # Whether the first element is known to lie on a 16-byte boundary.
    aligned: bool = True
    # The elements that are known to exist from the first on. In a list, the next item's follow them.
    length: int = 0
    # A caller's `out=` target, whose place in host memory is unknown.
    borrowed: bool = False
    # A work-group's tile or lines, which a kernel writes on the way to its target.
    local: bool = False
    # Tables of taps or of matrices that are made on each run.
    made: bool = False

    @property
    def type(self) -> Type:
        return BITS[self.itemsize]

    @property
    def holds_tensor(self) -> bool:
        return self.table is None and not self.made
