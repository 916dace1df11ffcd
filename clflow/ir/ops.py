"""Every operation that an expression can be, and the types that arithmetic takes and gives."""

from __future__ import annotations

from collections.abc import Sequence, Set
from enum import Enum, auto
from typing import NamedTuple

from clflow.ir.types import FLOATS, INTEGERS, NUMBERS, Type


class Op(Enum):
    # Constants. A literal is written into the source; a parameter is an argument, so builds are shared.
    LITERAL = auto()
    PARAMETER = auto()
    # Indices
    VARIABLE = auto()
    UNIT = auto()
    LINEAR = auto()
    QUOTIENT = auto()
    REMAINDER = auto()
    CLAMP = auto()
    BORDERED = auto()
    MAGNITUDE = auto()
    LOOKUP = auto()
    POSITION = auto()
    # Conditions
    WITHIN = auto()
    # For a CPU's vector: whether that holds in every lane.
    ALL_WITHIN = auto()
    EVERY = auto()
    ANY = auto()
    NOT = auto()
    # Control. SELECT evaluates one side; PICK and CHOOSE evaluate all.
    SELECT = auto()
    PICK = auto()
    CHOOSE = auto()
    # Loops. The last four give the first of equal values, and take a NaN to be the most extreme.
    SUM = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    ARGMIN = auto()
    ARGMAX = auto()
    # Memory
    LOAD = auto()
    STORE = auto()
    TEXEL = auto()
    LANE = auto()
    WRITE = auto()
    # Arithmetic on single elements
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    # a * b + c, rounded once. Nothing else is ever contracted.
    FMA = auto()
    # a * b + c * d, and (a * b) >> 16, for operands from 0 to 32,767.
    BLEND = auto()
    HIGH_PRODUCT = auto()
    # A BLEND whose `a` and `c` are still to go through `numbers.fixed_to_byte`.
    BLEND_FIXED = auto()
    MIN = auto()
    MAX = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()
    BIT_AND = auto()
    BIT_OR = auto()
    BIT_XOR = auto()
    # Of unsigned numbers, by one that is not 0.
    WHOLE_DIVIDE = auto()
    FMOD = auto()
    POWER = auto()
    FLOOR = auto()
    RINT = auto()
    SQRT = auto()
    EXP = auto()
    LOG = auto()
    TANH = auto()
    # (a, b, yes, no)
    IF_EQUAL = auto()
    IF_LESS = auto()
    CONVERT = auto()
    REINTERPRET = auto()
    # (high, low)
    JOIN_WORDS = auto()
    # These two keep a NaN's payload; the three after them need not.
    FROM_HALF = auto()
    TO_HALF = auto()
    ROUND_TO_HALF = auto()
    HALF_TO_PIXEL = auto()
    PIXEL_TO_HALF = auto()
    # Rounds to odd, so that a second rounding to float16 does no harm.
    TO_ODD_FLOAT = auto()

    __hash__ = object.__hash__


class OperandTypes(NamedTuple):
    """All `arity` operands have one type, which is among `takes`. With no `gives`, the result has it too."""

    arity: int
    takes: Set[Type]
    gives: Set[Type] | None = None


ARITHMETIC = {
    **dict.fromkeys((Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.MIN, Op.MAX), OperandTypes(2, NUMBERS)),
    **dict.fromkeys((Op.DIVIDE, Op.FMOD, Op.POWER), OperandTypes(2, FLOATS)),
    **dict.fromkeys((Op.SHIFT_LEFT, Op.SHIFT_RIGHT, Op.BIT_AND, Op.BIT_OR, Op.BIT_XOR), OperandTypes(2, INTEGERS)),
    Op.WHOLE_DIVIDE: OperandTypes(2, {Type.U32, Type.U64}),
    **dict.fromkeys((Op.FLOOR, Op.RINT, Op.SQRT, Op.EXP, Op.LOG, Op.TANH), OperandTypes(1, FLOATS)),
    Op.FMA: OperandTypes(3, FLOATS),
    **dict.fromkeys((Op.BLEND, Op.BLEND_FIXED), OperandTypes(4, {Type.I32})),
    Op.HIGH_PRODUCT: OperandTypes(2, {Type.I32}),
    **dict.fromkeys((Op.IF_EQUAL, Op.IF_LESS), OperandTypes(4, NUMBERS)),
    **dict.fromkeys((Op.CONVERT, Op.REINTERPRET), OperandTypes(1, NUMBERS, NUMBERS)),
    Op.JOIN_WORDS: OperandTypes(2, {Type.U32}, {Type.U64}),
    **dict.fromkeys((Op.FROM_HALF, Op.HALF_TO_PIXEL), OperandTypes(1, {Type.U16}, {Type.F32})),
    **dict.fromkeys((Op.TO_HALF, Op.ROUND_TO_HALF, Op.PIXEL_TO_HALF), OperandTypes(1, {Type.F32}, {Type.U16})),
    Op.TO_ODD_FLOAT: OperandTypes(1, {Type.F64}, {Type.F32}),
}


def result_type(op: Op, operands: Sequence[Type], wanted: Type | None = None) -> Type:
    """Raises TypeError, which is a stage's own fault, if the op has no such form."""
    arity, takes, gives = ARITHMETIC[op]
    if len(operands) == operands.count(operands[0]) == arity and operands[0] in takes:
        options = gives or {operands[0]}
        if wanted is None and len(options) == 1:
            (wanted,) = options
        resizes = op is Op.REINTERPRET and wanted and wanted.dtype.itemsize != operands[0].dtype.itemsize
        if wanted and wanted in options and not resizes:
            return wanted
    raise TypeError(f"{op.name} cannot take {', '.join(type.name for type in operands)} and give {wanted}")
