"""Value expressions: constants, arithmetic, conditions, and reads and writes of memory."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from clflow.ir.expr import BITS, Expr, Memory, make
from clflow.ir.index import Index, bounded
from clflow.tensor import Array

TRUE = make("truth", "bool", data=True)
FALSE = make("truth", "bool", data=False)


def literal(value: int, type: str = "int") -> Expr:
    """A whole number that is written into the source."""
    return make("literal", type, data=int(value))


def parameter(value: np.generic | Array) -> Expr:
    """The raw bits of a number from the pipeline. They are a kernel argument, so builds are shared."""
    bits = np.asarray(value).view(f"u{value.dtype.itemsize}")
    return make("parameter", BITS[value.dtype.itemsize], data=int(bits))


def apply(template: str, type: str, *args: Expr) -> Expr:
    """C arithmetic: `{0}`, `{1}` are the operands, `{T}` the result's type and `{N}` its vector width.

    The template must be right for scalars and for vectors. It is always clflow's text, never a user's.
    """
    return make("apply", type, *args, data=template)


def convert(value: Expr, type: str, mode: str = "") -> Expr:
    return value if value.type == type else apply(f"convert_{{T}}{mode}({{0}})", type, value)


def reinterpret(value: Expr, type: str) -> Expr:
    if value.op == "apply" and value.data == "as_{T}({0})":
        value = value.args[0]
    return value if value.type == type else apply("as_{T}({0})", type, value)


def real(value: float) -> Expr:
    return reinterpret(parameter(np.float32(value)), "float")


def add(*values: Expr) -> Expr:
    return functools.reduce(lambda a, b: apply("{0} + {1}", a.type, a, b), values)


def multiply(a: Expr, b: Expr) -> Expr:
    return apply("{0} * {1}", a.type, a, b)


def shift_right(value: Expr, bits: int) -> Expr:
    return apply(f"{{0}} >> {bits}", value.type, value)


def within(index: Index, size: int, always: bool = False) -> Expr:
    """Whether 0 <= index < size. With `always`, the test stays even where sizes decide it: one build."""
    if not index.args or not (always or index.vague):
        if index.low >= 0 and index.high < size:
            return TRUE
        if index.high < 0 or index.low >= size:
            return FALSE
    return FALSE if size <= 0 else make("within", "bool", index, data=(size, always))


def every(*conditions: Expr) -> Expr:
    parts = dict.fromkeys(
        part for condition in conditions for part in (condition.args if condition.op == "every" else [condition])
    )
    parts.pop(TRUE, None)
    if FALSE in parts:
        return FALSE
    return make("every", "bool", *parts) if len(parts) > 1 else next(iter(parts), TRUE)


def select(condition: Expr, yes: Expr, no: Expr) -> Expr:
    """Only the chosen side is evaluated, so the condition may guard a read."""
    if condition is TRUE or yes is no:
        return yes
    return no if condition is FALSE else make("select", yes.type, condition, yes, no)


def choose(index: Index, options: Sequence[Expr]) -> Expr:
    """One of a few values, all of which are safe to evaluate."""
    if not index.args or len(set(options)) == 1:
        return options[min(max(index.constant, 0), len(options) - 1)]
    return make("choose", options[0].type, index, *options)


def total(tap: Expr, count: Index, term: Expr) -> Expr:
    """The sum of `term` as the variable `tap` runs from 0 up to `count`, added in that order."""
    return make("sum", term.type, count, tap, term)


def load(memory: Memory, offset: Index) -> Expr:
    return make("load", memory.ctype, offset, data=memory)


def texel(image: Memory, x: Index, y: Index, lane: Index) -> Expr:
    pixel = make("texel", "float4", x, y, data=image)
    return choose(lane, [make("lane", "float", pixel, data=k) for k in range(4)])


def store(memory: Memory, offset: Index, value: Expr, guard: Expr = TRUE) -> Expr:
    return make("store", "void", guard, offset, value, data=memory)


def write(image: Memory, x: Index, y: Index, lanes: Sequence[Expr], guard: Expr = TRUE) -> Expr:
    return make("write", "void", guard, x, y, *lanes, data=image)


def position(value: Expr, low: int, high: int) -> Index:
    """An index from 32 bits in memory, which the host has promised to lie between `low` and `high`."""
    return bounded("position", reinterpret(value, "int"), (low, high), low, high)


class Table:
    """32-bit constants that the host works out once per plan."""

    def __init__(self, values: np.ndarray[Any, Any]) -> None:
        self._values = np.ascontiguousarray(values).reshape(-1)
        self._memory = Memory(4, table=self._values.view(np.uint32))

    def bits(self, at: Index) -> Expr:
        return load(self._memory, at)

    def index(self, at: Index) -> Index:
        # Bounds from just the entries in reach let a crop shrink the work of the stages before it.
        reach = self._values[max(at.low, 0) : max(at.high + 1, 0)]
        low, high = (int(reach.min()), int(reach.max())) if reach.size else (0, 0)
        return position(self.bits(at), low, high)
