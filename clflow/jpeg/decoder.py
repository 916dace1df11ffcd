"""A JPEG's picture as a node: the launches and the memory of kernels/jpeg_*.cl, for the part that is needed."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clflow.ir import values
from clflow.ir.expr import Expr
from clflow.ir.handwritten import Boxes, DeviceFacts, Launch, Program, Scratch
from clflow.ir.node import Node
from clflow.ir.origin import Origin
from clflow.ir.sizes import as_one, either, least, most
from clflow.ir.tensor import TensorType, ceil_div
from clflow.ir.types import Type
from clflow.jpeg.headers import Facts, facts_of
from clflow.jpeg.tables import STANDARD_HUFFMAN, ZIGZAG
from clflow.stages.base import handwritten, moved

_FILES = [f"jpeg_{part}" for part in ("common", "tables", "unstuff", "segments", "blocks", "pixels")]
# What one work-item takes: bytes to unstuff, bytes to decode, and the side of a tile of pixels.
_PIECE_BYTES, _SEGMENT_BYTES, _TILE = 16, 128, 4
# The rows of tiles that neighbouring work-items share.
_BAND = 4
# Work-groups up to these sizes fit 32 KiB of local memory. Each work-item of the transform has 128 bytes there.
_MOST_GROUP, _MOST_BLOCK_GROUP = 256, 128
# The bits that index a Huffman table's quick entries.
_QUICK_BITS = 10
# The size of the kernels' `Picture`: six Huffman tables, three of quantizers, and its flags.
_PICTURE_BYTES = 6 * ((4 << _QUICK_BITS) + 384) + 3 * 256 + 16
_SEGMENT_ARRAYS = 4
# The host decodes one smaller picture in less time than the launches take.
_LEAST_LONE_PIXELS = 200 * 200

_DEFINES: dict[str, int | str] = {
    "SEGMENT_BITS": 8 * _SEGMENT_BYTES,
    "SEGMENT_ARRAYS": _SEGMENT_ARRAYS,
    "QUICK_BITS": _QUICK_BITS,
    "BAND": _BAND,
    # The time that segments get to fall into step, within their work-groups and then across them. It is counted in
    # steps of a decoder that follow one another; an H100 makes 5,000 to 7,000 in a millisecond. A file that needs more
    # goes to the host. The budgets stay under ten times what a photo takes, so a larger file gets more.
    "GROUP_BUDGET": 3_000,
    "PICTURE_BUDGET": 8_500,
    "BUDGET_PER_GROUP": 224,
    "ZIGZAG": ", ".join(map(str, ZIGZAG)),
    "STANDARD_TABLES": ", ".join(map(str, b"".join(STANDARD_HUFFMAN))),
    "STANDARD_TABLE_BYTES": len(STANDARD_HUFFMAN[0]),
    # Work-items read each other's writes after a barrier, which a compiler may ignore for a restricted pointer.
    "restrict": "",
}


class _Axis(NamedTuple):
    """One side of the stored picture."""

    pixels: int
    mcu_pixels: int
    # 1 if the upright picture has it reversed.
    flipped: int

    @property
    def mcus(self) -> int:
        return ceil_div(self.pixels, self.mcu_pixels)

    @property
    def padded(self) -> int:
        return _TILE * ceil_div(self.pixels, _TILE)

    def needed(self, start: int, stop: int) -> tuple[int, int, int, int]:
        """The first tile and the number of tiles for this part of the padded, upright side, and the same in MCUs."""
        start, stop = either(self.flipped, self.padded - stop, start), either(self.flipped, self.padded - start, stop)
        # Chroma is mixed with that of the next pixel.
        tile, mcu = start // _TILE, most(start - 1, 0) // self.mcu_pixels
        mcus = least(stop // self.mcu_pixels + 1, self.mcus) - mcu
        return tile, as_one(ceil_div(stop, _TILE) - tile), mcu, as_one(mcus)


def _axes(facts: Facts) -> tuple[_Axis, _Axis, int]:
    """The stored rows and columns, and 1 if the upright picture has them swapped."""
    # Rows are reversed by orientations 3, 4, 6 and 7, and columns by 2, 3, 7 and 8.
    code, swapped = facts.orientation, (facts.orientation - 1) // 4
    rows = _Axis(facts.height, facts.mcu_height, (code - 1 + swapped) // 2 % 2)
    return rows, _Axis(facts.width, facts.mcu_width, (code - swapped) // 2 % 2), swapped


def _program(facts: Facts, device: DeviceFacts, needed: Boxes) -> Program:
    rows, columns, swapped = _axes(facts)
    down, across = needed["PIXELS"][:2] if "PIXELS" in needed else [(0, 1)] * 2
    tile_top, tiles_down, mcu_top, mcus_down = rows.needed(*map(either, [swapped] * 2, across, down))
    tile_left, tiles_across, mcu_left, mcus_across = columns.needed(*map(either, [swapped] * 2, down, across))

    group, block_group = min(device.group, _MOST_GROUP), min(device.group, _MOST_BLOCK_GROUP)
    mcus = as_one(rows.mcus * columns.mcus)
    blocks, intervals = mcus * facts.mcu_blocks, ceil_div(mcus, facts.interval_mcus)
    # The first piece starts on a 16-byte boundary, before the scan does.
    segments = most(facts.file_length - facts.scan_start + _PIECE_BYTES, 0) // _SEGMENT_BYTES + 1
    chunks, segment_groups = ceil_div(segments * (_SEGMENT_BYTES // _PIECE_BYTES), group), ceil_div(segments, group)
    # The chunks' counts borrow one of the segments' arrays.
    room = segments if group * _PIECE_BYTES >= _SEGMENT_BYTES else chunks
    launches = [
        Launch("jpeg_make_tables", 1, group),
        Launch("jpeg_count_bytes", chunks, group),
        Launch("jpeg_unstuff", chunks, group),
        Launch("jpeg_settle_groups", segment_groups, group),
        Launch("jpeg_settle_picture", 1, group),
        Launch("jpeg_list_blocks", segment_groups, group),
        Launch("jpeg_sum_dc", 1, group),
        Launch("jpeg_transform", ceil_div(mcus_down * mcus_across, block_group) * facts.mcu_blocks, block_group),
        Launch("jpeg_color", ceil_div(ceil_div(tiles_down, _BAND) * _BAND * tiles_across, group), group),
    ]
    numbers: dict[str, int | Expr] = {
        **{name.upper(): fact for name, fact in facts._asdict().items() if name != "orientation"},
        "TABLE_CHOICES": values.from_bits(facts.table_choices, Type.I64),
        "MCUS_DOWN": rows.mcus,
        "MCUS_ACROSS": columns.mcus,
        "INTERVALS": intervals,
        "FLIP_Y": rows.flipped,
        "FLIP_X": columns.flipped,
        "TRANSPOSE": swapped,
        "BOX_MCU_TOP": mcu_top,
        "BOX_MCU_LEFT": mcu_left,
        "BOX_MCUS_DOWN": mcus_down,
        "BOX_MCUS_ACROSS": mcus_across,
        "BOX_TILE_TOP": tile_top,
        "BOX_TILE_LEFT": tile_left,
        "BOX_TILES_DOWN": tiles_down,
        "BOX_TILES_ACROSS": tiles_across,
        "SEGMENT_ROOM": room,
    }
    # A reader fetches a few words past the last segment.
    by_segment = _PICTURE_BYTES + room * (16 * _SEGMENT_ARRAYS + _SEGMENT_BYTES) + 32
    scratch = {
        "BY_SEGMENT": Scratch("uint8", by_segment),
        # A block's samples, and where it starts.
        "BY_BLOCK": Scratch("uint8", (64 + 8) * blocks),
        "INTERVAL_ENDS": Scratch("int32", intervals),
    }
    return Program(_FILES, launches, _DEFINES | {"GROUP": group, "BLOCK_GROUP": block_group}, numbers, scratch)


def decode(data: Node, facts: tuple[int, ...]) -> tuple[Node, Node]:
    """The upright RGB picture in a file, and one number that is not zero if the host must decode it instead.

    `facts` are those of the file's header. `data` starts on a 16-byte boundary, and is padded to the next.
    """
    known = Facts(*facts)
    rows, columns, swapped = _axes(known)

    def upright(of_rows: int, of_columns: int) -> tuple[int, int]:
        return either(swapped, of_columns, of_rows), either(swapped, of_rows, of_columns)

    def rgb(sides: tuple[int, int]) -> TensorType:
        return TensorType(np.dtype("uint8"), (*sides, 3), "HWC", color="rgb")

    height, width = upright(rows.padded // _TILE, columns.padded // _TILE)
    outputs = {"PIXELS": rgb((_TILE * height, _TILE * width)), "IRREGULAR": TensorType(np.dtype("int32"), (1,))}
    tiles, irregular = handwritten({"FILE": data}, outputs, functools.partial(_program, known))
    # The kernels write whole tiles, so a reversed side starts with its padding.
    top, left = upright(*(either(axis.flipped, -axis.pixels % _TILE, 0) for axis in (rows, columns)))
    picture = rgb(upright(rows.pixels, columns.pixels))
    return moved(tiles, picture, lambda at: (at[0] + top, at[1] + left, at[2]), Origin()), irregular


def is_faster_on_device(target: DeviceFacts, rows: Sequence[bytes]) -> bool:
    """For the rows of supported files that go together. A CPU's cores are better used by libjpeg-turbo."""
    is_slight = len(rows) == 1 and math.prod(facts_of(rows[0])[:2]) < _LEAST_LONE_PIXELS
    return target.kind == "gpu" and not is_slight
