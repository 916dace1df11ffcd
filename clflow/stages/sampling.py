"""The arithmetic of each resize, given the taps of its two axes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from clflow.ir import index as ix
from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.index import Index
from clflow.stages.taps import Window
from clflow.tensor import Array

# Reads the source at a row and a column.
Pixels = Callable[[Index, Index], Expr]
DType = np.dtype[Any]


@dataclass(frozen=True)
class Taps:
    """One output position's column of a tap table: `pixel(row)` reads an index, and `bits(row)` a weight."""

    pixel: Callable[[int], Index]
    bits: Callable[[Index], Expr]
    # The taps in a window, and the variable that runs over them.
    count: Index
    loop: Expr


def window_rows(window: Window) -> Array:
    """(K, 1 + taps, count) int32: the first pixel, then the weights."""
    weights = window.weights if window.weights.dtype == np.int32 else window.weights.astype(np.float32)
    return np.concatenate([window.first[:, None].astype(np.int32), weights.view(np.int32)], axis=1)


def nearest(pixels: Pixels, rows: Taps, columns: Taps) -> Expr:
    return pixels(rows.pixel(0), columns.pixel(0))


def _weighted(number: Expr, weight_bits: Expr, dtype: DType) -> Expr:
    weight = values.reinterpret(weight_bits, number.type)
    if dtype.kind != "f":
        return values.multiply(number, weight)
    # A tap that has no weight must not spread its infinity or NaN.
    return values.apply("{1} != {2} ? {0} * {1} : {2}", "float", number, weight, values.literal(0, "float"))


def linear(pixels: Pixels, rows: Taps, columns: Taps, dtype: DType, width: int) -> Expr:
    """OpenCV's 2x2 mix. For uint8 it drops the same low bits that OpenCV's vector code does."""
    fixed = dtype == np.uint8
    left = columns.pixel(0)
    lines = []
    for row in range(2):
        terms = []
        for column in range(2):
            bits = pixels(rows.pixel(row), left + min(column, width - 1))
            number = values.convert(bits, "int") if fixed else numbers.to_float(bits, dtype)
            terms.append(_weighted(number, columns.bits(ix.fixed(2 + column)), dtype))
        line = values.shift_right(values.add(*terms), 4) if fixed else values.add(*terms)
        line = _weighted(line, rows.bits(ix.fixed(2 + row)), dtype)
        lines.append(values.shift_right(line, 16) if fixed else line)
    if fixed:
        return values.convert(values.shift_right(values.add(*lines, values.literal(2)), 2), "uchar")
    return numbers.encode(values.add(*lines), dtype)


def window_sum(taps: Taps, number_at: Callable[[Index], Expr], dtype: DType) -> Expr:
    tap = ix.of(taps.loop)
    term = _weighted(number_at(taps.pixel(0) + tap), taps.bits(tap + 1), dtype)
    return values.total(taps.loop, taps.count, term)


def windows(pixels: Pixels, rows: Taps, columns: Taps, dtype: DType) -> Expr:
    """Any separable filter in one pass, with float sums."""

    def line(y: Index) -> Expr:
        return window_sum(columns, lambda x: numbers.to_float(pixels(y, x), dtype), dtype)

    return numbers.encode(window_sum(rows, line, dtype), dtype)


def pillow_pass(bits_at: Callable[[Index], Expr], taps: Taps, source: DType, target: DType) -> Expr:
    """One axis of Pillow's resize, which rounds integers after each pass, with ties going up."""
    if source == np.uint8:
        total = window_sum(taps, lambda at: values.convert(bits_at(at), "int"), source)
        return numbers.encode(values.shift_right(values.add(total, values.literal(1 << 21)), 22), target)
    total = window_sum(taps, lambda at: numbers.to_float(bits_at(at), source), source)
    return numbers.encode(total if target.kind == "f" else values.apply("floor({0} + 0.5f)", "float", total), target)
