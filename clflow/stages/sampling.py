"""The arithmetic of each resize, given the taps of its two axes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from clflow.ir import index as ix
from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.index import Index
from clflow.ir.ops import Op
from clflow.ir.taps import WEIGHT_BITS
from clflow.ir.types import Type

# Reads the source at a row and a column.
Pixels = Callable[[Index, Index], Expr]
DType = np.dtype[Any]


@dataclass(frozen=True)
class Taps:
    """One output position's column of a tap table: `pixel(row)` reads an index, and `bits(row)` a weight."""

    pixel: Callable[..., Index]
    bits: Callable[[Index], Expr]
    # The taps in a window, and the variable that runs over them.
    count: Index
    loop: ix.Variable


def nearest(pixels: Pixels, rows: Taps, columns: Taps) -> Expr:
    return pixels(rows.pixel(0), columns.pixel(0))


def lone_tap(pixels: Pixels, rows: Taps, columns: Taps, dtype: DType) -> Expr:
    """What `linear` gives for floats where one tap has all the weight. Adding the others' zeros changes -0.0."""
    return numbers.encode(values.add(numbers.to_float(nearest(pixels, rows, columns), dtype), 0), dtype)


def weighted(number: Expr, weight_bits: Expr, dtype: DType) -> Expr:
    weight = values.reinterpret(weight_bits, number.type)
    if dtype.kind != "f":
        return values.multiply(number, weight)
    # A tap that has no weight must not spread its infinity or NaN.
    return values.apply(Op.IF_EQUAL, weight, 0, 0, values.multiply(number, weight))


def linear_across(bits_at: Callable[[Index], Expr], columns: Taps, dtype: DType, width: int) -> Expr:
    """The first half of OpenCV's 2x2 mix. For uint8 it drops the same low bits that OpenCV's vector code does."""
    left, weights = columns.pixel(0), [columns.bits(ix.fixed(2 + column)) for column in range(2)]
    pair = [bits_at(left + (column if width > 1 else 0)) for column in range(2)]
    if dtype == np.uint8:
        (a, b), (p, q) = (values.convert(x, Type.I32) for x in pair), (values.reinterpret(x, Type.I32) for x in weights)
        return values.shift_right(values.apply(Op.BLEND, a, p, b, q), 4)
    return values.add(*(weighted(numbers.to_float(bits, dtype), own, dtype) for bits, own in zip(pair, weights)))


def linear_down(line_at: Callable[[Index], Expr], rows: Taps, dtype: DType) -> Expr:
    taps = [(line_at(rows.pixel(row)), rows.bits(ix.fixed(2 + row))) for row in range(2)]
    if dtype == np.uint8:
        shares = (values.apply(Op.HIGH_PRODUCT, line, values.reinterpret(bits, Type.I32)) for line, bits in taps)
        return values.convert(values.shift_right(values.add(*shares, 2), 2), Type.U8)
    return numbers.encode(values.add(*(weighted(line, bits, dtype) for line, bits in taps)), dtype)


def linear(pixels: Pixels, rows: Taps, columns: Taps, dtype: DType, width: int) -> Expr:
    return linear_down(lambda row: linear_across(partial(pixels, row), columns, dtype, width), rows, dtype)


def mean_of_four(pixels: Pixels, rows: Taps, columns: Taps) -> Expr:
    """What `linear` gives for uint8 where all four weights are equal."""
    four = [pixels(rows.pixel(0) + down, columns.pixel(0) + across) for down in range(2) for across in range(2)]
    total = values.add(*(values.convert(pixel, Type.I32) for pixel in four), 2)
    return values.convert(values.shift_right(total, 2), Type.U8)


def window_sum(taps: Taps, number_at: Callable[[Index], Expr], dtype: DType) -> Expr:
    tap = ix.of(taps.loop)
    term = weighted(number_at(taps.pixel(0) + tap), taps.bits(tap + 1), dtype)
    return values.total(taps.loop, taps.count, term)


def _window_total(pixels: Pixels, rows: Taps, columns: Taps, dtype: DType) -> Expr:
    def line(y: Index) -> Expr:
        return window_sum(columns, lambda x: numbers.to_float(pixels(y, x), dtype), dtype)

    return window_sum(rows, line, dtype)


def windows(pixels: Pixels, rows: Taps, columns: Taps, dtype: DType) -> Expr:
    """Any separable filter in one pass, with float sums."""
    return numbers.encode(_window_total(pixels, rows, columns, dtype), dtype)


def scaled_windows(pixels: Pixels, rows: Taps, columns: Taps, dtype: DType, gain: Expr, bias: Expr) -> Expr:
    return numbers.encode(values.add(values.multiply(_window_total(pixels, rows, columns, dtype), gain), bias), dtype)


def rounded_pass(bits_at: Callable[[Index], Expr], taps: Taps, source: DType, target: DType) -> Expr:
    """One axis of a resize by Pillow or torch, which round integers after each pass, with ties going up."""
    if source == np.uint8:
        total = window_sum(taps, lambda at: values.convert(bits_at(at), Type.I32), source)
        return numbers.encode(values.shift_right(values.add(total, 1 << (WEIGHT_BITS - 1)), WEIGHT_BITS), target)
    total = window_sum(taps, lambda at: numbers.to_float(bits_at(at), source), source)
    return numbers.encode(total if target.kind == "f" else values.apply(Op.FLOOR, values.add(total, 0.5)), target)
