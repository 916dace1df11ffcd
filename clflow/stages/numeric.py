"""Stages that change each element's value or dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, field_serializer, model_validator

from clflow.fields import Axis, DType, Positive, Reals
from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.index import Indices
from clflow.ir.node import Node, Reader
from clflow.ir.ops import Op
from clflow.ir.real import Real
from clflow.ir.small_floats import SMALL_FLOATS
from clflow.ir.tensor import DTYPE, Misfit
from clflow.ir.types import BITS, SIGNED, Type
from clflow.stages.base import Stage, buffer_type, per_channel, retyped
from clflow.stages.listed import as_tensor
from clflow.stages.scales import Divisor, Scale, ZeroPoint, nonzero, placement

_FLOAT32 = np.dtype("float32")
_LARGEST_FLOAT8 = {"float8_e4m3fn": 448, "float8_e5m2": 57344}
_FORMS = "A number; one for each place on `axis`, or for each block; or the name of such a tensor"


def _real_dtype(name: str) -> str:
    if np.dtype(name).kind not in "biuf" and name not in SMALL_FLOATS:
        raise ValueError(f"cannot cast to {name}, only to real numbers and bool")
    return name


def _bare(given: str | tuple[Any, ...]) -> Any:
    return given[0] if len(given) == 1 and not isinstance(given[0], tuple) else given


def _floats(x: Node, field: str, given: tuple[float, ...]) -> Callable[[Indices], Expr]:
    bits = per_channel(x.type, field, np.array(given, np.float32))
    return lambda index: values.reinterpret(bits(index), Type.F32)


_Divisors = Annotated[Reals, AfterValidator(nonzero)]
RealDType = Annotated[DType, AfterValidator(_real_dtype)]


class Cast(Stage):
    """Convert to another dtype, rounding to the nearest even value.

    Integers saturate, and NaN becomes integer 0. A float too large for a narrower float becomes infinite.
    """

    op: Literal["cast"] = "cast"
    dtype: RealDType = Field(description="The result's dtype.")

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
            (op, _floats(x, field, given))
            for op, field, given, neutral in [
                (Op.MULTIPLY, "scale", self.scale, 1),
                (Op.SUBTRACT, "mean", self.mean, 0),
                (Op.DIVIDE, "std", self.std, 1),
            ]
            if given != (neutral,)
        ]

        def value(index: Indices, read: Reader) -> Expr:
            number = numbers.to_float(read(index), x.type.dtype)
            for op, operand in steps:
                number = values.apply(op, number, operand(index))
            return numbers.encode(number, _FLOAT32)

        return Node(buffer_type(x, dtype=_FLOAT32), (x,), value, x.origin)


class _Scaled(Stage):
    """What quantizing and its inverse share."""

    scale: Scale = Field(description=f"{_FORMS}.")
    zero_point: ZeroPoint = Field((0,), description=f"{_FORMS}.")
    axis: Axis | None = Field(
        None,
        description="The axis that they vary along. By default C, or for a name or blocks, 1 if there is no layout.",
    )
    block_size: Positive | None = Field(
        None, description="How many elements along `axis` share a scale. Scales then have all of the tensor's axes."
    )

    _save = field_serializer("scale", "zero_point")(staticmethod(_bare))

    def operands(self) -> tuple[str | None, ...]:
        return self.input, *(given for given in (self.scale, self.zero_point) if isinstance(given, str))

    def _node(
        self, tensors: Sequence[Node], dtype: str | None, quantized: np.dtype[Any], formula: Callable[..., Expr]
    ) -> Node:
        """`formula` takes an element, its scale and its zero point, as float32. With no `dtype`, it is the scale's."""
        x, named = tensors[0], list(tensors[1:])
        scale, zero = (
            named.pop(0) if isinstance(given, str) else as_tensor(np.array(given, np.float32))
            for given in (self.scale, self.zero_point)
        )
        numbers.require_numeric(x.type.dtype)
        if not numbers.is_float(scale.type.dtype):
            raise Misfit(f"scale {self.scale!r} must hold floats, not {scale.type.dtype}", DTYPE)
        if isinstance(self.zero_point, str) and zero.type.dtype != quantized:
            raise Misfit(
                f"zero_point {self.zero_point!r} is {zero.type.dtype}, but the quantized values are {quantized}", DTYPE
            )
        as_onnx = not x.type.layout and (self.block_size or len(tensors) > 1)
        axis = self.axis if self.axis is not None else 1 if as_onnx else "C"
        places = [
            placement(field, own.type.shape, x.type, axis, self.block_size)
            for field, own in (("scale", scale), ("zero_point", zero))
        ]
        type = buffer_type(
            x, dtype=np.dtype(dtype or (_FLOAT32 if scale.type.dtype.itemsize == 8 else scale.type.dtype))
        )

        def value(index: Indices, *readers: Reader) -> Expr:
            read = zip((x, scale, zero), readers, (index, *(place(index) for place in places)))
            return numbers.encode(
                formula(*(numbers.to_float(r(at), own.type.dtype) for own, r, at in read)), type.dtype
            )

        return Node(type, (x, scale, zero), value, x.origin)


class Quantize(_Scaled):
    """Compute round(x / scale) + zero_point and saturate, as ONNX QuantizeLinear does on float32.

    NaN becomes the zero point, except in a float8.
    """

    op: Literal["quantize"] = "quantize"
    scale: Divisor = Field(description=f"{_FORMS}.")
    dtype: DType = Field("uint8", description="uint8, int8, uint16, int16, float8_e4m3fn or float8_e5m2.")

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.dtype not in _LARGEST_FLOAT8 and self.dtype not in ("uint8", "int8", "uint16", "int16"):
            raise ValueError(f"dtype must be uint8, int8, uint16 or int16, or a float8, not {self.dtype}")
        low, high = (0, 0) if self.dtype in _LARGEST_FLOAT8 else (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        for point in () if isinstance(self.zero_point, str) else np.array(self.zero_point).flat:
            if not low <= point <= high:
                raise ValueError(
                    f"zero_point {point} is not {'0, as it must be for' if not high else 'a value of'} {self.dtype}"
                )
        return self

    def build(self, *tensors: Node) -> Node:
        largest = _LARGEST_FLOAT8.get(self.dtype)

        def formula(x: Expr, scale: Expr, zero_point: Expr) -> Expr:
            ratio = values.apply(Op.DIVIDE, x, scale)
            if largest is None:
                # The limits are whole numbers, so it makes no difference that they come before the rounding.
                ends, point, own = np.iinfo(self.dtype), Real(zero_point), Real(ratio)
                inside = own.if_equal(own, own, 0).at_least(ends.min - point).at_most(ends.max - point)
                whole = values.add(inside.whole(), point.whole())
                return values.convert(whole, (SIGNED if ends.min else BITS)[ends.bits // 8])
            ratio = values.add(ratio, zero_point) if isinstance(self.zero_point, str) else ratio
            ratio = values.apply(Op.IF_LESS, ratio, -largest, -largest, ratio)
            return values.apply(Op.IF_LESS, values.literal(largest, Type.F32), ratio, largest, ratio)

        return self._node(tensors, self.dtype, np.dtype(self.dtype), formula)


class Dequantize(_Scaled):
    """Compute (x - zero_point) * scale in float32, as ONNX DequantizeLinear does."""

    op: Literal["dequantize"] = "dequantize"
    dtype: DType | None = Field(
        None, description="float32, float16 or bfloat16; by default, a named scale's, or float32."
    )

    @model_validator(mode="after")
    def _check_dtype(self) -> Self:
        if self.dtype not in (None, "float32", "float16", "bfloat16"):
            raise ValueError(f"dtype must be float32, float16 or bfloat16, not {self.dtype}")
        return self

    def build(self, *tensors: Node) -> Node:
        dtype = tensors[0].type.dtype
        if not (dtype.name in _LARGEST_FLOAT8 or (dtype.kind in "iu" and dtype.itemsize <= 4)):
            raise Misfit(f"works on integers of up to 32 bits and on float8, not {dtype}", DTYPE)

        def formula(x: Expr, scale: Expr, zero_point: Expr) -> Expr:
            return values.multiply(values.apply(Op.SUBTRACT, x, zero_point), scale)

        return self._node(tensors, self.dtype, dtype, formula)
