"""Writes what the skeletons that only move elements need to know of a permutation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from clflow.compiler.codegen.body import Body
from clflow.compiler.codegen.emit import Emitter
from clflow.compiler.codegen.source import SourceWriter
from clflow.compiler.codegen.spelling import ELEMENTS, WORDS
from clflow.compiler.permutation import CopyAxis, MaskBound, Permutation
from clflow.ir import index as ix
from clflow.ir.access import Read
from clflow.ir.expr import Expr
from clflow.ir.memory import Memory
from clflow.ir.rewrite import substitute
from clflow.ir.tensor import Array
from clflow.ir.types import Type
from clflow.ir.values import Constant


class Tiling(NamedTuple):
    """Along one axis of a permutation, some `boxes` lie `advance` apart, and none starts past `last`."""

    axis: int
    boxes: int
    advance: int
    last: int


def define_target(source: SourceWriter, memory: Memory, size: int) -> None:
    source.define_text(TARGET=source.pointer(memory), TARGET_TYPE=ELEMENTS[size])


def define_map(source: SourceWriter, copy: Permutation, width: int = 1) -> None:
    """The two pointers, their types, and the function `map` between those."""
    source.define_text(SOURCE=source.pointer(copy.source), SOURCE_TYPE=ELEMENTS[copy.source_size])
    define_target(source, copy.target, copy.target_size)
    suffix, lines = str(width) if width > 1 else "", ["return loaded;"]
    if copy.change:
        lane, loaded = ix.variable(width), copy.change[0]
        # Giving the load a new address keeps the expression, and makes it depend on the lane alone.
        fresh = dict.fromkeys(loaded.variables, ix.fixed(0)) | {loaded.offset.args[0]: ix.of(lane)}
        before, after = substitute(copy.change, fresh)
        body = Body(source, {before: "loaded"}, lane if width > 1 else None, width)
        Emitter(body).write([after])
        lines = [*body.lines, f"return {body.name(after)};"]
    takes, gives = (ELEMENTS[size] + suffix for size in (copy.source_size, copy.target_size))
    source.function(gives, "map", f"const {takes} loaded", lines)


def define_vectors(source: SourceWriter, copy: Permutation, lanes: int) -> None:
    for name, size in (("VECTOR", copy.source_size), ("TARGET_VECTOR", copy.target_size)):
        vector = f"{ELEMENTS[size]}{lanes}"
        source.define_text(**{name: vector, f"LOOSE_{name}": source.loose(vector)})


def define_word(source: SourceWriter, nbytes: int) -> None:
    source.define_text(VECTOR=WORDS[nbytes])
    source.define(VECTOR_BYTES=nbytes)


def define_table(source: SourceWriter, name: str, numbers: Array) -> None:
    bits = np.ascontiguousarray(numbers, np.int32).reshape(-1).view(np.uint32)
    source.define_text(**{name: source.pointer(Memory(4, table=bits))})


def define_steps(source: SourceWriter, name: str, steps: Array) -> None:
    """An initialiser of arguments. None is negative, so adding one to a pointer needs no sign extension."""
    names = [source.scalar((name, step), offset, Type.U32) for step, offset in enumerate(steps.tolist())]
    source.define_text(**{name: f"{{{', '.join(names)}}}"})


def _weighted_sum(source: SourceWriter, key: str, names: Sequence[str], strides: Sequence[int], offset: int = 0) -> str:
    terms = [f"{name} * {source.scalar((key, at), stride)}" for at, (name, stride) in enumerate(zip(names, strides))]
    return " + ".join([*terms, source.scalar(key, offset)])


def _starts(source: SourceWriter, copy: Permutation, names: Sequence[str], axes: Sequence[CopyAxis]) -> list[str]:
    return [
        f"*from = {_weighted_sum(source, 'from', names, [axis.source for axis in axes], copy.source_offset)};",
        f"*to = {_weighted_sum(source, 'to', names, [axis.target for axis in axes], copy.target_offset)};",
    ]


def define_box_start(
    source: SourceWriter, copy: Permutation, tilings: Sequence[Tiling], patch: Sequence[int], sizes: Sequence[int]
) -> None:
    """Where each box lies, and its number along the first of `tilings`.

    A group's number has digits of `sizes`: first those within a `patch` of boxes, then one for each axis.
    """
    lines, digits = source.digits("box", sizes)
    numbers, corners = digits[len(patch) :], [f"corners[{tiling.axis}]" for tiling in tilings]
    for at, inner in enumerate(patch):
        numbers[at] = f"({numbers[at]} * {source.scalar(('patch', at), inner)} + {digits[at]})"
        lines.append(f"if ({numbers[at]} >= {source.scalar(('count', at), tilings[at].boxes)}) return false;")
    for at, (corner, number, tiling) in enumerate(zip(corners, numbers, tilings)):
        advance, last = source.scalar(("advance", at), tiling.advance), source.scalar(("last", at), tiling.last)
        lines.append(f"{corner} = min({number} * {advance}, {last});")
    lines += _starts(source, copy, corners, [copy.axes[tiling.axis] for tiling in tilings])
    lines += [f"*number = {numbers[0]};", "return true;"]
    source.define(RANK=len(tilings))
    source.function("bool", "box_start", "const idx box, idx *corners, idx *from, idx *to, idx *number", lines)


def define_offsets(source: SourceWriter, across: list[CopyAxis], along: list[CopyAxis]) -> None:
    """Where the rows of a block lie in the source, and its columns in the target."""
    for side, number, group in (("source", "across", across), ("target", "along", along)):
        lines, digits = source.digits(number, [axis.size for axis in group])
        offset = _weighted_sum(source, number, digits, [getattr(axis, side) for axis in group])
        source.function("idx", f"{side}_offset", f"const idx {number}", [*lines, f"return {offset};"])


def define_block_start(source: SourceWriter, copy: Permutation, counts: list[int], rest: list[CopyAxis]) -> None:
    lines, digits = source.digits("block", counts)
    lines += [f"*along = MIN({digits[0]} * ALONG, LAST_ALONG);", f"*across = MIN({digits[1]} * ACROSS, LAST_ACROSS);"]
    lines += _starts(source, copy, digits[2:], rest)
    source.function("void", "block_start", "const idx block, idx *from, idx *to, idx *across, idx *along", lines)


def define_quotient(source: SourceWriter, name: str, nbytes: int) -> None:
    """The bytes in a row or a pixel, and how many whole ones a number of bytes holds."""
    source.define_sizes(**{f"{name}_BYTES": nbytes})
    source.define_text(**{f"WHOLE_{name}S(bytes)": source.quotient(name, "bytes", nbytes)})


def define_buffers(source: SourceWriter, copy: Permutation) -> None:
    """The two pointers, and the bytes of the source, for skeletons that count in those."""
    source.include("words")
    source.define_text(SOURCE=source.pointer(copy.source), TARGET=source.pointer(copy.target))
    source.define_sizes(SOURCE_BYTES=copy.source.length * copy.source_size)


def define_row_starts(source: SourceWriter, copy: Permutation) -> None:
    """The bytes of the source and the target where each run along the first axis starts."""
    size = copy.source_size
    axes = [CopyAxis(count, own * size, other * size) for count, own, other in copy.axes[1:]]
    in_bytes = replace(copy, source_offset=copy.source_offset * size, target_offset=copy.target_offset * size)
    lines, digits = source.digits("row", [axis.size for axis in axes])
    lines += _starts(source, in_bytes, digits, axes)
    source.function("void", "row_starts", "const idx row, idx *from, idx *to", lines)


def define_rows(source: SourceWriter, copy: Permutation, rank: int, ranges: Sequence[range]) -> None:
    """The byte of the source where each row of `rank` axes starts, if it is in the `ranges`."""
    axes, size = copy.axes[rank:], copy.source_size
    lines, digits = source.digits("row", [axis.size for axis in axes])
    start = _weighted_sum(source, "from", digits, [axis.source * size for axis in axes], copy.source_offset * size)
    tests = [
        f"((uidx)({digit} - {source.scalar(('low', at), own.start)}) < (uidx){source.scalar(('count', at), len(own))})"
        for at, (digit, own) in enumerate(zip(digits, ranges))
    ]
    lines += [f"*from = {start};", f"return {' & '.join(tests) or 'row == 0'};"]
    source.function("bool", "row_start", "const idx row, idx *from", lines)


def define_fill(source: SourceWriter, fill: Expr) -> None:
    """A constant, repeated to 64 bits."""
    assert isinstance(fill, Constant)
    bits = np.full(8 // fill.type.dtype.itemsize, fill.value, fill.type.dtype).view(np.uint64)
    source.define_sizes(Type.U64, FILL=int(bits[0]))


def define_rest(source: SourceWriter, rest: Expr) -> None:
    """What is stored where nothing is copied, by its byte in the target: a constant, or a buffer like the target."""
    if isinstance(rest, Read):
        pointer = source.pointer(rest.memory)
        byte = f"((__global const uchar *){pointer})[at]"
        vector = f"*(__global const uint4 *)((__global const uchar *){pointer} + (at))"
    else:
        define_fill(source, rest)
        byte, vector = "(uchar)(FILL >> (at) % 8 * 8)", "as_uint4((ulong2)(FILL))"
    source.define_text(**{"REST_BYTE(at)": byte, "REST_VECTOR(at)": vector})


def define_margins(
    source: SourceWriter, bounds: Sequence[MaskBound], reaches: Sequence[int], ends: Sequence[int]
) -> None:
    """An initialiser of each bound's `Margin`, for the box at `corners`."""
    margins = []
    for at, (bound, reach, end) in enumerate(zip(bounds, reaches, ends)):
        axes = [axis for axis, step in enumerate(bound.steps) if step]
        corners, steps = [f"corners[{axis}]" for axis in axes], [bound.steps[axis] for axis in axes]
        numbers = [source.scalar(("margin", at, field), each) for field, each in enumerate((bound.size, reach, end))]
        margins.append(
            f"{{{', '.join([_weighted_sum(source, f'margin {at}', corners, steps, bound.start), *numbers])}}}"
        )
    source.define(MARGIN_COUNT=len(margins))
    source.define_text(MARGINS=f"{{{', '.join(margins)}}}")
