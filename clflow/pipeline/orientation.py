"""Rotates and mirrors a picture upright, as its EXIF orientation asks."""

from __future__ import annotations

from dataclasses import replace

from clflow import stages
from clflow.frame import ORIENTATIONS
from clflow.inputs import Source
from clflow.ir.node import Node
from clflow.stages.encoding import Encoded, encoded


def upright(x: Node, source: Source) -> Node:
    """The picture that `x` holds of a source, as it is meant to be seen. Geometry leads back only this far."""
    mirrored, degrees = ORIENTATIONS[source.signature.frame.orientation if source.signature.frame else 1]
    if not (mirrored or degrees):
        return x
    if isinstance(x, Encoded):
        return replace(encoded(upright(x.sources[0], source), x.format, x.mixing), stored=x.stored)
    turned = stages.Rotate(degrees=degrees).build(stages.Flip(axes=("W",)).build(x) if mirrored else x)
    turned.origin, turned.stored, x.stored = x.origin, x.stored, False
    return turned
