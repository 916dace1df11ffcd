"""Small nodes that the filters and the stages that count or rank put round their kernels."""

from __future__ import annotations

from typing import Any

import numpy as np

from clflow.ir import values
from clflow.ir.node import Node
from clflow.ir.tensor import TensorType
from clflow.ir.types import BITS
from clflow.stages.numeric import Cast


def cast(x: Node, dtype: np.dtype[Any]) -> Node:
    """`x` itself if it has that dtype already, so that a kernel can still read it as plain memory."""
    return x if x.type.dtype == dtype else Cast(dtype=dtype.name).build(x)


def zeros(type: TensorType) -> Node:
    return Node(type, (), lambda index: values.literal(0, BITS[type.dtype.itemsize]))
