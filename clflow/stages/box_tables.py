"""The node that makes a table of taps for each box of `crop_resize`."""

from __future__ import annotations

import numpy as np

from clflow.ir import index as ix
from clflow.ir import numbers, values
from clflow.ir.box_taps import BoxTaps
from clflow.ir.expr import Expr
from clflow.ir.handwritten import Boxes, DeviceFacts, Launch, Program
from clflow.ir.index import Indices
from clflow.ir.node import FromHost, Node, Reader
from clflow.ir.real import Real
from clflow.ir.tensor import TensorType, ceil_div
from clflow.ir.types import Type
from clflow.stages.base import handwritten


def _corners(boxes: Node, taps: BoxTaps) -> Node:
    """x1, y1, x2, y2 in float64, counted from the padding's corner."""

    def value(index: Indices, read: Reader) -> Expr:
        decoded = (numbers.decode(read((index[0], ix.fixed(at))), boxes.type.dtype) for at in range(4))
        corners = taps.corners([Real(values.convert(each, Type.F64)) for each in decoded], Real.rint)
        padded = (corner + Real.of(taps.padding, Type.F64) for corner in corners)
        return values.choose(index[1], [values.reinterpret(corner.expr, Type.U64) for corner in padded])

    return Node(TensorType(np.dtype("float64"), boxes.type.shape), (boxes,), value, reads=4)


def box_tables(boxes: Node, taps: BoxTaps) -> Node:
    """(K, length) int32. Whatever stages work the boxes out are fused into its kernel."""
    count, length = boxes.type.shape[0], taps.start(2)

    def program(device: DeviceFacts, needed: Boxes) -> Program:
        group = min(device.group, 64)
        sizes = {
            "GROUPS_PER_BOX": ceil_div(sum(taps.crop), group),
            "TABLE_LENGTH": length,
            "CENTRED": int(taps.centred),
        }
        for axis, letter in enumerate("YX"):
            facts = {"SIZE": taps.size[axis], "CROP": taps.crop[axis], "PIXEL": taps.pixel[axis]}
            facts |= {"MOST_TAPS": taps.taps(axis), "START": taps.start(axis)}
            sizes |= {f"{name}_{letter}": size for name, size in facts.items()}
        return Program(
            ["taps", "box_taps"],
            [Launch("box_tables", count * sizes["GROUPS_PER_BOX"], group)],
            defines={"METHOD": taps.method, "FIXED": taps.fixed, "FITS": taps.fits, "ORDER": taps.order},
            numbers=sizes,
            doubles=True,
        )

    outputs = {"TABLES": TensorType(np.dtype("int32"), (count, length))}
    (tables,) = handwritten({"CORNERS_OF": _corners(boxes, taps)}, outputs, program, fused=["CORNERS_OF"])
    tables.from_host = FromHost(taps, boxes)
    return tables
