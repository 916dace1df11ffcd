"""Rotates and mirrors a picture upright, as its EXIF orientation asks."""

from __future__ import annotations

from dataclasses import replace

from clflow import stages
from clflow.frame import ORIENTATIONS
from clflow.inputs import Source
from clflow.ir import index as ix
from clflow.ir.index import Indices
from clflow.ir.node import Node
from clflow.ir.sizes import column_rule, either, is_known
from clflow.stages.base import moved
from clflow.stages.encoding import Encoded, encoded


@column_rule(0, 1, takes_ints=True)
def _moves(orientation: int) -> tuple[int, int, int]:
    """Whether rows and columns change places, and whether the stored ones are read from the bottom and the right."""
    return (orientation - 1) // 4, 0b011011000 >> orientation & 1, 0b110001100 >> orientation & 1


def _by_data(x: Node, orientation: int) -> Node:
    """One kernel serves every orientation. Its result is stored, so the later ones are those of an upright picture."""
    h, w = x.type.axis("H"), x.type.axis("W")
    (swapped, *backwards), height, width = _moves(orientation), x.type.shape[h], x.type.shape[w]

    def source_index(index: Indices) -> Indices:
        moved_axes = {}
        for axis, other, size, is_reversed in zip((h, w), (w, h), (height, width), backwards):
            at = index[axis] * (1 - swapped) + index[other] * swapped
            moved_axes[axis] = ix.clamp(ix.magnitude(at - is_reversed * (size - 1)), size)
        return ix.replaced(index, moved_axes)

    type = x.type.resized({h: either(swapped, width, height), w: either(swapped, height, width)})
    return replace(moved(x, type, source_index, x.origin), stored=True)


def upright(x: Node, source: Source) -> Node:
    """The picture that `x` holds of a source, as it is meant to be seen. Geometry leads back only this far."""
    orientation = source.signature.frame.orientation if source.signature.frame else 1
    if orientation == 1:
        return x
    if isinstance(x, Encoded):
        return replace(encoded(upright(x.sources[0], source), x.format, x.mixing), stored=x.stored)
    if not is_known(orientation):
        x.stored = False
        return _by_data(x, orientation)
    mirrored, degrees = ORIENTATIONS[orientation]
    turned = stages.Rotate(degrees=degrees).build(stages.Flip(axes=("W",)).build(x) if mirrored else x)
    turned.origin, turned.stored, x.stored = x.origin, x.stored, False
    return turned
