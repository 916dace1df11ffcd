"""Decides how a result gets into the caller's `out=` target, which may also be one of the inputs."""

from __future__ import annotations

from typing import NamedTuple

from clflow.errors import InputError
from clflow.ir import values
from clflow.ir.node import Node, Patch
from clflow.ir.tensor import PACKINGS, TensorType
from clflow.pipeline.graph import Graph, copy_of
from clflow.planner.parts import Destination


class Written(NamedTuple):
    destination: Destination
    # Whether only the node's patch is written.
    in_place: bool


def check_destination(destination: Destination, type: TensorType) -> None:
    signature = destination.signature
    if (signature.place == "image") != (type.packing is not None):
        kind = "an image" if type.packing else "a buffer"
        raise InputError(f"out {destination.name!r}: the output is {kind}, but the target is not")
    if (signature.dtype, signature.shape) != (type.dtype, type.stored_shape):
        raise InputError(
            f"out {destination.name!r}: the output is {type.dtype}{list(type.stored_shape)}, "
            f"but the target is {signature.dtype}{list(signature.shape)}"
        )


def _fills_pixels(node: Node, patch: Patch) -> bool:
    """An image is written a pixel at a time, and cannot be read by the kernel that writes it."""
    axis = node.type.image_letters().find(PACKINGS[node.type.packing or ""].lane)
    return patch.solid and (axis < 0 or patch.fills_blocks(axis, node.type.shape[axis], 4))


def is_plain_target(destination: Destination) -> bool:
    """Whether a hand-written kernel can write it: a dense buffer, which need not wait until an input is done with."""
    return destination.signature.place != "image" and not (destination.overlaps or destination.signature.strides)


def route(destination: Destination, graph: Graph, order: list[Node]) -> tuple[Node, Written]:
    """The node to store in the target: the output itself where that is safe, or else a copy of it."""
    node, patch = graph.outputs[destination.name], graph.outputs[destination.name].patch
    if not destination.overlaps:
        # Only what a hand-written kernel stores through a function is safe there. A user's kernel is never trusted.
        work = node.sources[0].handwritten if node.output is not None else None
        direct = node.value is not None or (work and node.output in work.fused and is_plain_target(destination))
        return (node if direct else copy_of(node, node.label)), Written(destination, in_place=False)
    into = node.sources[0]
    if patch is None or into.input is None or into.input != destination.same_as:
        return copy_of(node, node.label), Written(destination, in_place=False)
    alone = len(destination.overlaps) == 1 and sum(other.sources.count(into) for other in order) == 1
    if alone and (not node.type.packing or _fills_pixels(node, patch)):
        return node, Written(destination, in_place=True)
    copy = copy_of(node, node.label)
    if patch.shift:
        return copy, Written(destination, in_place=False)
    covers = (lambda index: values.TRUE) if node.type.packing else patch.covers
    copy.patch = Patch(patch.box, covers, lambda index, read: read(index), patch.solid)
    return copy, Written(destination, in_place=True)
