"""Lays a permutation out for the `any_tile` skeleton, which is `tile` for sizes that are symbols."""

from __future__ import annotations

import math
from collections.abc import Sequence

from clflow.compiler.codegen import copies
from clflow.compiler.codegen.source import SourceWriter
from clflow.compiler.codegen.spelling import ELEMENTS
from clflow.compiler.kernel import Kernel
from clflow.compiler.nest import SHORT
from clflow.compiler.permutation import CopyAxis, Permutation
from clflow.compiler.target import Target
from clflow.ir.columns import bit_length, clip
from clflow.ir.sizes import column_rule, roughly
from clflow.ir.tensor import ceil_div

_GROUP_BITS, _STEP_BITS = 8, 4


@column_rule(1, 1 << _GROUP_BITS, takes_ints=True)
def _sides(rows: int, columns: int, usual_bits: int) -> tuple[int, int, int, int]:
    """A rectangle's height and width, and their logarithms. What a short side leaves spare goes to the other."""
    total = _GROUP_BITS + _STEP_BITS
    row_bits = clip(total - bit_length(columns - 1), usual_bits, _GROUP_BITS)
    row_bits = clip(bit_length(rows - 1), _STEP_BITS, row_bits)
    return 1 << row_bits, 1 << total - row_bits, row_bits, total - row_bits


def _split(axes: Sequence[CopyAxis]) -> tuple[list[int], list[int], list[int]]:
    """The rows' axes, the columns', and the rest. Each side takes its next fastest in turn, until the two meet."""
    orders = list(range(len(axes))), sorted(range(len(axes)), key=lambda at: abs(roughly(axes[at].source)) or math.inf)
    if orders[1][0] == 0:
        del orders[1][0]
    columns, rows = sides = list[int](), list[int]()
    for place in range(len(axes)):
        for side, order in zip(sides, orders):
            if len(side) == place < len(order) and order[place] not in (*rows, *columns):
                side.append(order[place])
    return rows, columns, [at for at in range(len(axes)) if at not in (*rows, *columns)]


def _offsets(source: SourceWriter, number: str, digits: Sequence[str], axes: Sequence[CopyAxis]) -> str:
    """Where these digits lead in the source and in the target."""
    sums = (
        [
            f"{digit} * {source.scalar((number, at, side), axis[side])}"
            for at, (digit, axis) in enumerate(zip(digits, axes))
        ]
        for side in (1, 2)
    )
    return f"(OFFSETS)({', '.join(' + '.join(terms) or '0' for terms in sums)})"


def any_tile(copy: Permutation, target: Target) -> Kernel | None:
    """None where `direct` does as well: for one run, or a short fastest axis, which it unrolls."""
    group, held_size = 1 << _GROUP_BITS, max(copy.source_size, 4)
    # The tile with its padding, and four lists of offsets that may be 64-bit.
    local_bytes = group * (held_size * ((1 << _STEP_BITS) + 1) + 32)
    if len(copy.axes) < 2 or group > target.max_group or local_bytes > target.local_bytes:
        return None
    rows, columns, rest = ([copy.axes[at] for at in part] for part in _split(copy.axes))
    transposes = 0 < abs(roughly(rows[0].source)) < abs(roughly(columns[0].source))
    height, width = (math.prod(axis.size for axis in side) for side in (rows, columns))
    if transposes and min(roughly(height), roughly(width)) <= SHORT:
        return None
    down, across, row_bits, column_bits = _sides(height, width, 6 if transposes else _STEP_BITS)
    counts = [ceil_div(width, across), ceil_div(height, down), *(axis.size for axis in rest)]

    source = SourceWriter(target, copy.target, copy.magnitude)
    copies.define_map(source, copy)
    source.define(GROUP=group, STEPS=1 << _STEP_BITS, TRANSPOSES=transposes)
    source.define_text(OFFSETS=source.ctype(source.index_type, 2), HELD_TYPE=ELEMENTS[held_size])
    source.define_sizes(ROWS=height, COLUMNS=width, ROW_BITS=row_bits, COLUMN_BITS=column_bits)
    for name, side in (("row", rows), ("column", columns)):
        lines, digits = source.digits(name, [axis.size for axis in side])
        lines.append(f"return {_offsets(source, name, digits, side)};")
        source.function("OFFSETS", f"{name}_offsets", f"const idx {name}", lines)
    lines, (strip, band, *digits) = source.digits("tile", counts)
    starts = source.scalar("source start", copy.source_offset), source.scalar("target start", copy.target_offset)
    lines.append(f"*top = {band} << ROW_BITS; *left = {strip} << COLUMN_BITS;")
    lines.append(f"return {_offsets(source, 'tile', digits, rest)} + (OFFSETS)({', '.join(starts)});")
    source.function("OFFSETS", "tile_start", "const idx tile, idx *top, idx *left", lines)
    return source.finish("any_tile", math.prod(counts) * group, group)
