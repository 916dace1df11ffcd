"""Splits a request into its outline, which a general plan belongs to, and the sizes that the plan is bound to.

Leaving a size open is always safe, as a plan guards whatever it assumes. Short axes stay fixed so that kernels can
unroll them.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from clflow.compiler.nest import SHORT
from clflow.inputs import Input
from clflow.ir.frame_formats import YUV_FORMATS
from clflow.ir.signature import LARGEST, Signature
from clflow.ir.symbols import Trace
from clflow.ir.tensor import Shape, split_layout
from clflow.planner.parts import Request

_NEVER = 1 << 62
# In an outline, an open size is minus the least that it can be. An open stride is plus or minus `_NEVER`.
_LONG = SHORT + 1
_SHORT_STRIDE = 8


@functools.lru_cache(1024)
def _least_open(format: str | None, layout: str | None, image: bool, shape: Any, rank: int, holds_boxes: bool) -> Shape:
    """For each axis of an array, the least size at which it is left open."""
    letters, block = split_layout(layout or "")
    if image or format in ("yuyv", "uyvy"):
        letters = "NHWC"[-rank:]
    elif format in YUV_FORMATS:
        letters = "NHW"
    elif format and not letters:
        letters = "NHWC" if rank == 4 else "HWC"
    elif holds_boxes and not letters:
        letters = "N"
    least = [1 if letter in "NTHW" else _LONG for letter in letters.ljust(rank, "C")[:rank]]
    declared = shape if shape and len(shape) == rank and not image else [None] * rank
    fixed = [isinstance(size, int) or (block and axis == 4) for axis, size in enumerate(declared)]
    return tuple(_NEVER if is_fixed else size for size, is_fixed in zip(least, fixed))


def _outline(signature: Signature, least: Shape, sizes: list[int]) -> Signature:
    """The signature without its open sizes, which are added to `sizes`."""
    shape, dtype, strides, place, frame, shifted, *_ = signature
    marks = []
    for size, bound in zip(shape, (1,) if frame else least):
        marks.append(size if size < bound else -bound)
        if size >= bound:
            sizes.append(size)
    if strides:
        sizes += [abs(stride) for stride in strides if abs(stride) > _SHORT_STRIDE]
        strides = tuple(s if abs(s) <= _SHORT_STRIDE else _NEVER if s > 0 else -_NEVER for s in strides)
    if frame:
        sizes += [frame.height, frame.width, *frame.offsets, *frame.pitches]
        frame = frame._replace(height=-1, width=-1, offsets=(0,) * len(frame.offsets), pitches=())
    return Signature(tuple(marks), dtype, strides, place, frame, shifted, False)


def _with_symbols(outlined: Signature, trace: Trace, sizes: Iterator[int]) -> Signature:
    def symbol(low: int) -> int:
        return trace.input(next(sizes), low, sys.maxsize)

    shape = tuple(symbol(-size) if size < 0 else size for size in outlined.shape)
    strides, frame = outlined.strides, outlined.frame
    if strides:
        strides = tuple(symbol(_SHORT_STRIDE + 1) * (s // _NEVER) if abs(s) == _NEVER else s for s in strides)
    if frame:
        height, width, offsets = symbol(1), symbol(1), tuple(symbol(0) for _ in frame.offsets)
        frame = frame._replace(height=height, width=width, offsets=offsets, pitches=tuple(symbol(1) for _ in offsets))
    return outlined._replace(shape=shape, strides=strides, frame=frame)


def outline(
    request: tuple[Any, ...], specs: Mapping[str, Input], boxes: Container[str]
) -> tuple[tuple[Any, ...], list[int]]:
    """Both have a Request's fields. Whether inputs are copied is the last of the sizes, and None in the outline."""
    signatures, delivery, destinations, snapshot = request
    sizes: list[int] = []
    inputs = []
    for name, own in signatures:
        if name == LARGEST:
            least = (1,) * len(own.shape)
        else:
            spec = specs[name]
            least = _least_open(spec.format, spec.layout, bool(spec.image), spec.shape, len(own.shape), name in boxes)
        inputs.append((name, _outline(own, least, sizes)))
    targets = [
        each._replace(signature=_outline(each.signature, (_LONG,) * len(each.signature.shape), sizes))
        for each in destinations
    ]
    sizes.append(int(snapshot))
    return (tuple(inputs), delivery, tuple(targets), None), sizes


def with_symbols(outlined: Request, trace: Trace, sizes: Sequence[int]) -> Request:
    """The inverse of `outline`, with a new symbol for each size."""
    left = iter(sizes)
    return Request(
        tuple((name, _with_symbols(own, trace, left)) for name, own in outlined.signatures),
        outlined.delivery,
        tuple(each._replace(signature=_with_symbols(each.signature, trace, left)) for each in outlined.destinations),
        trace.input(next(left), 0, 1),
    )
