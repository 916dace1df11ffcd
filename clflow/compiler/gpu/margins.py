"""Padding in the `sectors` skeleton: it is copied into the tile like the rest, and then filled."""

from __future__ import annotations

import math

import numpy as np

from clflow.compiler.codegen import copies
from clflow.compiler.codegen.source import SourceWriter
from clflow.compiler.gpu import boxes
from clflow.compiler.gpu.sectors import SectorBox, Tile
from clflow.compiler.permutation import Masked
from clflow.ir.values import Constant

# The share of the target that must come from the source.
_LEAST_COPIED = 0.75


def are_thin(masked: Masked) -> bool:
    """Whether they hold a constant, and are too small a part of the target for their loads to matter."""
    sums = [bound.over([axis.size for axis in masked.copy.axes]) for bound in masked.bounds]
    held = [len(range(max(own.start, 0), min(own.stop, bound.size))) for own, bound in zip(sums, masked.bounds)]
    share = math.prod(held) / math.prod(map(len, sums))
    return isinstance(masked.rest, Constant) and share >= _LEAST_COPIED and max(map(len, sums)) < 1 << 30


def define(source: SourceWriter, masked: Masked, box: SectorBox, tile: Tile) -> None:
    """For each bound, the cells that fail it in some box: their places in the tile and along the bound."""
    within, bounds, reaches, cells = [range(side) for side in box.sides], [], [], []
    places = boxes.grid(within, tile.strides)
    for bound in masked.bounds:
        along = boxes.grid(within, bound.steps)
        starts = bound.over([axis.size - side + 1 for axis, side in zip(masked.copy.axes, box.sides)])
        fails = (along + starts[0] < 0) | (along + starts[-1] >= bound.size)
        bounds.append(bound._replace(start=bound.start + int(along.min())))
        reaches.append(int(np.ptp(along)))
        cells.append(np.stack([places[fails], along[fails] - along.min()], axis=1))
    copies.define_table(source, "MARGIN_CELLS", np.concatenate(cells))
    copies.define_margins(source, bounds, reaches, np.cumsum([len(each) for each in cells]).tolist())
    copies.define_fill(source, masked.rest)
