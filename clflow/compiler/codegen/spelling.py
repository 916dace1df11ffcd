"""How types, literals and arithmetic are written in OpenCL C."""

from __future__ import annotations

import numpy as np

from clflow.ir.ops import Op
from clflow.ir.types import FLOATS, Type

NAMES = {
    Type.U8: "uchar",
    Type.U16: "ushort",
    Type.U32: "uint",
    Type.U64: "ulong",
    Type.I8: "char",
    Type.I16: "short",
    Type.I32: "int",
    Type.I64: "long",
    Type.F32: "float",
    Type.F64: "double",
    Type.BOOL: "bool",
    Type.INDEX: "idx",
    Type.PIXEL: "float4",
}
# By size in bytes: one element's raw bits, and what a GPU moves several as.
ELEMENTS = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong", 16: "uint4"}
WORDS = ELEMENTS | {8: "uint2"}

# Each is right for scalars and for vectors. {T} is the result's type, and {N} its width.
TEMPLATES = {
    Op.ADD: "{0} + {1}",
    Op.SUBTRACT: "{0} - {1}",
    Op.MULTIPLY: "{0} * {1}",
    Op.FMA: "fma({0}, {1}, {2})",
    Op.BLEND: "{0} * {1} + {2} * {3}",
    Op.BLEND_FIXED: "clamp({0} >> 20, 0, 255) * {1} + clamp({2} >> 20, 0, 255) * {3}",
    Op.HIGH_PRODUCT: "{0} * {1} >> 16",
    Op.MIN: "MIN({0}, {1})",
    Op.MAX: "MAX({0}, {1})",
    Op.SHIFT_LEFT: "{0} << {1}",
    Op.SHIFT_RIGHT: "{0} >> {1}",
    Op.BIT_AND: "{0} & {1}",
    Op.BIT_OR: "{0} | {1}",
    Op.BIT_XOR: "{0} ^ {1}",
    Op.WHOLE_DIVIDE: "{0} / {1}",
    Op.FMOD: "fmod({0}, {1})",
    Op.POWER: "pow({0}, {1})",
    Op.FLOOR: "floor({0})",
    Op.RINT: "rint({0})",
    Op.EXP: "exp({0})",
    Op.LOG: "log({0})",
    Op.TANH: "tanh({0})",
    Op.IF_EQUAL: "{0} == {1} ? {2} : {3}",
    Op.IF_LESS: "{0} < {1} ? {2} : {3}",
    Op.CONVERT: "convert_{T}({0})",
    Op.REINTERPRET: "as_{T}({0})",
    Op.JOIN_WORDS: "upsample({0}, {1})",
    Op.HALF_TO_PIXEL: "half_to_pixel({0})",
    Op.PIXEL_TO_HALF: "pixel_to_half({0})",
    Op.MAGNITUDE: "MAX({0}, -{0})",
    Op.NOT: "!{0}",
    Op.PICK: "{0} ? {1} : {2}",
    Op.DIVIDE: "divide{N}({0}, {1})",
    Op.SQRT: "root{N}({0})",
    Op.FROM_HALF: "from_half{N}({0})",
    Op.ROUND_TO_HALF: "round_to_half{N}({0})",
    Op.TO_HALF: "to_half{N}({0})",
    Op.TO_ODD_FLOAT: "to_odd_float{N}({0})",
}
# In doubles, these are correctly rounded as they stand.
OF_DOUBLES = {Op.DIVIDE: "{0} / {1}", Op.SQRT: "sqrt({0})"}
# For wide vectors of float32, from instructions.cl.
OF_WIDE_FLOATS = {Op.FMA: "FMA{N}({0}, {1}, {2})", Op.FLOOR: "FLOOR{N}({0})", Op.RINT: "RINT{N}({0})"}
# For sixteen ints, from halves.cl.
OF_HALVES = {Op.BLEND: "blend16", Op.BLEND_FIXED: "blend_fixed16", Op.HIGH_PRODUCT: "high_product16"}
# The macros of numbers.cl that define what an op calls.
HELPERS = {
    Op.DIVIDE: ["DIVIDE"],
    Op.SQRT: ["ROOT"],
    Op.FROM_HALF: ["FROM_HALF"],
    Op.ROUND_TO_HALF: ["ROUND_TO_HALF"],
    Op.TO_HALF: ["ROUND_TO_HALF", "TO_HALF"],
    Op.TO_ODD_FLOAT: ["TO_ODD_FLOAT"],
}


def literal(value: int | float, type: Type) -> str:
    if type is Type.BOOL:
        return "true" if value else "false"
    if type is Type.PIXEL:
        return f"(float4)({literal(value, Type.F32)})"
    if type in FLOATS:
        return float(type.dtype.type(value)).hex() + "f" * (type is Type.F32)
    return f"({NAMES[type]})({int(value)}{'UL' if value >= 1 << 63 else 'L' if abs(value) >= 1 << 31 else ''})"


def far_end(op: Op, type: Type) -> str:
    """Where the search for an extreme starts."""
    seeks_least = op in (Op.MINIMUM, Op.ARGMIN)
    if type in FLOATS:
        return "INFINITY" if seeks_least else "-INFINITY"
    ends = np.iinfo(type.dtype)
    return literal(ends.max if seeks_least else ends.min, type)


def beats(op: Op, type: Type, term: str, best: str) -> str:
    """The condition under which `term` is the new extreme. The first NaN is, and stays so."""
    low, high = (term, best) if op in (Op.MINIMUM, Op.ARGMIN) else (best, term)
    return f"(!({low} >= {high}) & ({best} == {best}))" if type in FLOATS else f"({low} < {high})"
