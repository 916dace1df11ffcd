"""Splits a request into its outline, which a general plan belongs to, and the numbers that the plan is bound to.

Leaving a size open is always safe, as a plan guards whatever it assumes. Short axes stay fixed so that kernels can
unroll them.
"""

from __future__ import annotations

import sys
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any

from clflow import jpeg
from clflow.compiler.nest import SHORT
from clflow.frame import ORIENTATIONS
from clflow.inputs import Input
from clflow.ir.frame_formats import YUV_FORMATS, FrameFacts
from clflow.ir.signature import Signature
from clflow.ir.symbols import Trace
from clflow.ir.tensor import Shape, split_layout
from clflow.planner.parts import Request

_NEVER = 1 << 62
# The least size, and the least stride, that are left open unless the axis is known to vary.
_LONG, _LONG_STRIDE = SHORT + 1, 9


class OpenSizes(dict[int, Shape]):
    """For one input, by rank: the least size at which each axis of an array is left open."""

    def __init__(self, spec: Input, holds_boxes: bool) -> None:
        self._spec, self._holds_boxes = spec, holds_boxes

    def __missing__(self, rank: int) -> Shape:
        spec = self._spec
        letters, block = split_layout(spec.layout or "")
        if spec.image or spec.format in ("yuyv", "uyvy"):
            letters = "NHWC"[-rank:]
        elif spec.format in YUV_FORMATS:
            letters = "NHW"
        elif spec.format and not letters:
            letters = "NHWC" if rank == 4 else "HWC"
        elif self._holds_boxes and not letters:
            letters = "N"
        least = [1 if letter in "NTHW" else _LONG for letter in letters.ljust(rank, "C")[:rank]]
        declared = spec.shape if spec.shape and len(spec.shape) == rank and not spec.image else [None] * rank
        fixed = [isinstance(size, int) or (block and axis == 4) for axis, size in enumerate(declared)]
        self[rank] = tuple(_NEVER if is_fixed else size for size, is_fixed in zip(least, fixed))
        return self[rank]


def open_sizes(specs: Mapping[str, Input], boxes: Container[str]) -> list[OpenSizes]:
    return [OpenSizes(spec, name in boxes) for name, spec in specs.items()]


_TARGET = OpenSizes(Input(), False)


def _least(signature: Signature, rule: OpenSizes) -> Shape:
    return (1,) * len(signature.shape) if signature.frame or signature.jpeg else rule[len(signature.shape)]


def _frame_outline(frame: FrameFacts) -> tuple[Hashable, Shape]:
    numbers = (frame.height, frame.width, frame.orientation, *frame.offsets, *frame.pitches)
    kind = frame._replace(height=0, width=0, offsets=(), pitches=(), orientation=frame.orientation != 1)
    return (kind, len(numbers)), numbers


def outline(signatures: Sequence[Signature], rules: Sequence[OpenSizes]) -> tuple[tuple[Any, ...], Shape]:
    """What general plans of these inputs depend on, and all their numbers. This runs for each item of a list."""
    kinds: tuple[Any, ...] = ()
    numbers: Shape = ()
    for signature, rule in zip(signatures, rules):
        shape, dtype, strides, place, frame, shifted, _, orientation, facts = signature
        least = (1,) * len(shape) if frame or facts else rule[len(shape)]
        # A size that reaches its bound shows as that bound.
        kinds += (*map(min, shape, least), dtype, place, shifted)
        numbers += shape
        if strides:
            kinds += (tuple([min(max(stride, -_LONG_STRIDE), _LONG_STRIDE) for stride in strides]),)
            numbers += strides
        if frame:
            kind, more = _frame_outline(frame)
            kinds, numbers = (*kinds, kind), numbers + more
        elif facts:
            kinds, numbers = (*kinds, "jpeg"), numbers + facts
        elif orientation != 1:
            kinds, numbers = (*kinds, "rotated"), (*numbers, orientation)
    return kinds, numbers


def request_outline(request: Request, rules: Sequence[OpenSizes]) -> tuple[Hashable, Shape]:
    """As `outline`, for a whole request. Its numbers are those of the inputs, then the targets', then the rest."""
    kinds, numbers = outline([signature for _, signature in request.signatures], rules)
    for name, signature, *sharing in request.destinations:
        kind, more = outline([signature], [_TARGET])
        kinds, numbers = (*kinds, (name, kind, *sharing)), numbers + more
    return (kinds, request.delivery, len(request.largest)), (*numbers, request.snapshot, *request.largest, request.key)


def has_open_sizes(request: Request, rules: Sequence[OpenSizes]) -> bool:
    trace = Trace()
    with_symbols(request, rules, trace)
    # The last two are for the copy and the key, unless there are sizes to pad to.
    return any(atom.low < atom.high for atom in trace.inputs[:-2])


def with_symbols(request: Request, rules: Sequence[OpenSizes], trace: Trace) -> Request:
    """The request with a symbol for each open number. The trace's inputs are in the order of `request_outline`."""

    def number(value: int, low: int, high: int = sys.maxsize) -> int:
        if low <= value <= high:
            return trace.input(value, low, high)
        trace.input(value, value, value)
        return value

    def stride(value: int) -> int:
        return number(value, -sys.maxsize, -_LONG_STRIDE) if value < 0 else number(value, _LONG_STRIDE)

    def symbolic(own: Signature, rule: OpenSizes) -> Signature:
        shape = tuple(map(number, own.shape, _least(own, rule)))
        own = own._replace(shape=shape, strides=own.strides and tuple(map(stride, own.strides)), aligned=False)
        if frame := own.frame:
            return own._replace(
                frame=frame._replace(
                    height=number(frame.height, 1),
                    width=number(frame.width, 1),
                    orientation=number(frame.orientation, 2, len(ORIENTATIONS)),
                    offsets=tuple(number(offset, 0) for offset in frame.offsets),
                    pitches=tuple(number(pitch, 1) for pitch in frame.pitches),
                )
            )
        if own.jpeg:
            return own._replace(jpeg=tuple(number(fact, *bounds) for fact, bounds in zip(own.jpeg, jpeg.FACT_BOUNDS)))
        return own if own.orientation == 1 else own._replace(orientation=number(own.orientation, 2, len(ORIENTATIONS)))

    return Request(
        tuple((name, symbolic(own, rule)) for (name, own), rule in zip(request.signatures, rules)),
        request.delivery,
        tuple(each._replace(signature=symbolic(each.signature, _TARGET)) for each in request.destinations),
        snapshot=number(request.snapshot, 0, 1),
        largest=tuple(number(size, 1) for size in request.largest),
        key=number(request.key, 0),
    )
