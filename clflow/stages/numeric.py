"""Stages that change each element's value or dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, field_serializer, model_validator

from clflow import limits
from clflow.fields import DType, Integer, Reals, listed
from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.index import Indices
from clflow.ir.node import Node, Reader
from clflow.stages.base import Stage, buffer_type, per_channel, retyped

_FLOAT32 = np.dtype("float32")


def _nonzero(given: tuple[float, ...]) -> tuple[float, ...]:
    if not np.array(given, np.float32).all():
        raise ValueError("cannot be 0, as it is divided by")
    return given


def _real_dtype(name: str) -> str:
    if np.dtype(name).kind not in "biuf":
        raise ValueError(f"cannot cast to {name}, only to real numbers and bool")
    return name


def _bare(given: tuple[float, ...]) -> float | tuple[float, ...]:
    return given[0] if len(given) == 1 else given


def _floats(x: Node, field: str, given: tuple[float, ...]) -> Callable[[Indices], Expr]:
    bits = per_channel(x.type, field, np.array(given, np.float32))
    return lambda index: values.reinterpret(bits(index), "float")


_Divisors = Annotated[Reals, AfterValidator(_nonzero)]
_DIVIDE = "divide{N}({0}, {1})"


class Cast(Stage):
    """Convert to another dtype, rounding to the nearest even value.

    Integers saturate, and NaN becomes integer 0. A float too large for a narrower float becomes infinite.
    """

    op: Literal["cast"] = "cast"
    dtype: Annotated[DType, AfterValidator(_real_dtype)] = Field(description="The result's dtype.")

    def build(self, *tensors: Node) -> Node:
        x = tensors[0]
        numbers.require_numeric(x.type.dtype)
        type = buffer_type(x, dtype=np.dtype(self.dtype))
        if type.dtype == x.type.dtype:
            return retyped(x, type)

        def value(index: Indices, read: Reader) -> Expr:
            return numbers.encode(numbers.decode(read(index), x.type.dtype), type.dtype)

        return Node(type, (x,), value, x.origin)


class Normalize(Stage):
    """Compute (x * scale - mean) / std in float32, rounding after each operation as numpy does."""

    op: Literal["normalize"] = "normalize"
    scale: Reals = Field((1.0,), description="A number, or one per channel.")
    mean: Reals = Field((0.0,), description="A number, or one per channel.")
    std: _Divisors = Field((1.0,), description="A number, or one per channel.")

    _save = field_serializer("scale", "mean", "std")(staticmethod(_bare))

    def build(self, *tensors: Node) -> Node:
        x = tensors[0]
        numbers.require_numeric(x.type.dtype)
        steps = [
            (template, _floats(x, field, given))
            for template, field, given, neutral in [
                ("{0} * {1}", "scale", self.scale, 1),
                ("{0} - {1}", "mean", self.mean, 0),
                (_DIVIDE, "std", self.std, 1),
            ]
            if given != (neutral,)
        ]

        def value(index: Indices, read: Reader) -> Expr:
            number = numbers.to_float(read(index), x.type.dtype)
            for template, operand in steps:
                number = values.apply(template, "float", number, operand(index))
            return numbers.encode(number, _FLOAT32)

        return Node(buffer_type(x, dtype=_FLOAT32), (x,), value, x.origin)


class Quantize(Stage):
    """Compute round(x / scale) + zero_point and saturate, as ONNX QuantizeLinear does on float32."""

    op: Literal["quantize"] = "quantize"
    scale: _Divisors = Field(description="A number, or one per channel.")
    zero_point: Annotated[
        tuple[Integer, ...],
        Field(min_length=1, max_length=limits.CHANNEL_VALUES, fail_fast=True),
        BeforeValidator(listed, json_schema_input_type=int | list[int]),
    ] = Field((0,), description="A number, or one per channel. NaN becomes this.")
    dtype: DType = Field("uint8", description="uint8, int8, uint16 or int16.")

    _save = field_serializer("scale", "zero_point")(staticmethod(_bare))

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.dtype not in ("uint8", "int8", "uint16", "int16"):
            raise ValueError(f"dtype must be uint8, int8, uint16 or int16, not {self.dtype}")
        for point in self.zero_point:
            if not np.iinfo(self.dtype).min <= point <= np.iinfo(self.dtype).max:
                raise ValueError(f"zero_point {point} is not a value of {self.dtype}")
        return self

    def build(self, *tensors: Node) -> Node:
        x = tensors[0]
        numbers.require_numeric(x.type.dtype)
        type = buffer_type(x, dtype=np.dtype(self.dtype))
        scale, zero_point = _floats(x, "scale", self.scale), _floats(x, "zero_point", self.zero_point)

        def value(index: Indices, read: Reader) -> Expr:
            ratio = values.apply(_DIVIDE, "float", numbers.to_float(read(index), x.type.dtype), scale(index))
            shifted = values.apply("{0} == {0} ? rint({0}) + {1} : {1}", "float", ratio, zero_point(index))
            return numbers.encode(shifted, type.dtype)

        return Node(type, (x,), value, x.origin)
