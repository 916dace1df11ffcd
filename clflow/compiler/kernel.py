"""What the compiler hands on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from clflow.ir.handwritten import NamedSize
from clflow.ir.memory import Memory
from clflow.ir.tensor import Array, Shape


@dataclass(frozen=True, eq=False)
class Kernel:
    """A program and one launch of it. The arguments are, in order: the memories, the start of each movable
    one, the table buffer if there is a table, the records if it has `sizes`, and the scalars."""

    source: str
    function: str
    memories: tuple[Memory, ...]
    table: Array | None
    scalars: tuple[np.generic | Array | NamedSize, ...]
    global_size: Shape
    local_size: Shape | None
    options: str = ""
    # Whether the source is a user's, so that a failed build is the pipeline's fault.
    custom: bool = False
    # For a user's source, the element type of each memory, to check its parameters against.
    dtypes: tuple[np.dtype[Any], ...] = ()
    # What a general kernel reads from an item's record. Its `global_size` is for one item.
    sizes: tuple[int, ...] | None = None
    # The user's kernel that this one is a rewrite of. That is built too, as its errors name the user's own lines.
    original: Kernel | None = None
    # Whether its section of a record has only its first group, as it reads the rest from an earlier launch's.
    shares_record: bool = False

    @property
    def recorded(self) -> tuple[Memory, ...]:
        """The memories whose starts are in its section."""
        return () if self.shares_record else self.memories
