"""The `kernel` stage: a user's own OpenCL C."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self, TypeVar, cast

import numpy as np
from pydantic import BaseModel, Field, model_validator

from clflow.errors import MismatchError
from clflow.fields import DType, Model, Names, NumberOrName, Positive, Size
from clflow.inputs import Input, array_type, image_type
from clflow.ir.frame_formats import YUV_FORMATS
from clflow.ir.handwritten import NamedSize, UserKernel
from clflow.ir.node import Node
from clflow.ir.sizes import is_known
from clflow.ir.tensor import Shape, TensorType
from clflow.stages.base import Stage, handwritten, lost

M = TypeVar("M", bound=Model)


def _with(model: M, **sizes: Any) -> M:
    """A copy that is not validated again, as sizes may be symbols."""
    return BaseModel.model_copy(model, update=sizes)


class Scalar(Model):
    """A kernel argument of a stated type."""

    dtype: DType
    value: NumberOrName


def _scalar(given: Scalar | int | float | str) -> np.generic | NamedSize:
    value = given.value if isinstance(given, Scalar) else given
    dtype = np.dtype(given.dtype if isinstance(given, Scalar) else "float32" if isinstance(value, float) else "int32")
    if not is_known(value) and dtype.kind in "iuf":
        size = cast(int, value)
        if size <= int(np.finfo(dtype).max if dtype.kind == "f" else np.iinfo(dtype).max):
            return NamedSize(dtype, size)
    try:
        if dtype.kind not in "iuf" or (dtype.kind != "f" and value != int(value)):
            raise ValueError
        with np.errstate(over="raise"):
            number: np.generic = dtype.type(value)
    except (ArithmeticError, ValueError):
        raise MismatchError(f"scalar {value} is not a value of {dtype}") from None
    return number


class Kernel(Stage):
    """Run your own OpenCL C, scheduled and pooled like any other stage.

    The function is called with the inputs, the output, then the scalars. A buffer is a `__global` pointer
    to dense elements; an image is a `read_only` or `write_only image2d_t`. The output is recycled memory, so
    write all of it. A pointer must be to its tensor's type or a vector of it, or else to raw bits: `void`,
    bytes, or unsigned words no narrower than an element. Nothing checks the kernel's reads and writes, so a
    pipeline that comes from data is refused unless it is loaded with `allow_kernels=True`.

    A list takes one launch, in which `get_global_id` and its like answer for each item alone. It takes a launch an
    item if the function uses images, leaves those calls to a helper function, or uses work-groups without a
    `local_size`; and so do items whose sizes would misalign a pointer to vectors.
    """

    op: Literal["kernel"] = "kernel"
    source: str = Field(description="OpenCL C.")
    function: str = Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", description="The `__kernel` function to call.")
    inputs: Names | None = Field(None, description="The tensors to pass; by default, the stage's `input`.")
    output: Input = Field(
        default_factory=Input,
        description="An input's fields. Sizes may be the inputs' names; dtype and shape default to the first input's.",
    )
    scalars: tuple[NumberOrName | Scalar, ...] = Field(
        (), description="Whole numbers and size names go as `int`, others as `float`; or give {dtype, value}."
    )
    global_size: Annotated[tuple[Size, ...], Field(min_length=1, max_length=3)] | None = Field(
        None, description="By default, one item per element of a buffer, or an image's (width, height)."
    )
    local_size: Annotated[tuple[Positive, ...], Field(min_length=1, max_length=3)] | None = Field(
        None, description="If given, the global size is rounded up to a multiple of it."
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.inputs is not None and self.input is not None:
            raise ValueError("give `inputs` or `input`, not both")
        if self.output.format in YUV_FORMATS:
            raise ValueError(f"the output cannot have format {self.output.format}")
        return self

    def operands(self) -> tuple[str | None, ...]:
        return self.inputs or (self.input,)

    def sized(self, sizes: Mapping[str, int]) -> Self:
        def number(size: Any) -> Any:
            if isinstance(size, Scalar):
                return _with(size, value=number(size.value))
            if isinstance(size, str) and size not in sizes:
                raise MismatchError(f"no input's shape names a size {size!r}")
            return sizes[size] if isinstance(size, str) else size

        shape = self.output.shape and tuple(map(number, self.output.shape))
        return _with(
            self,
            output=_with(self.output, shape=shape),
            scalars=tuple(map(number, self.scalars)),
            global_size=self.global_size and tuple(map(number, self.global_size)),
        )

    def _output_type(self, first: TensorType) -> TensorType:
        spec, dtype = self.output, np.dtype(self.output.dtype or first.dtype)
        if spec.shape is None and spec.layout is None and spec.format is None:
            return replace(first, dtype=dtype, packing=None)
        own = first.shape if first.packing or not spec.layout or spec.layout.isalpha() else first.stored_shape
        if spec.shape is not None and None in spec.shape and len(spec.shape) != len(own):
            raise MismatchError(f"a null in the output's shape needs the rank of the first input, {first}")
        shape = (
            own
            if spec.shape is None
            else tuple(own[a] if s is None else cast(int, s) for a, s in enumerate(spec.shape))
        )
        return (image_type if spec.image else array_type)(spec, dtype, shape)

    def build(self, *tensors: Node) -> Node:
        type = self._output_type(tensors[0].type)
        stored = type.stored_shape
        items = cast(Shape, self.global_size or ((stored[1], stored[0]) if type.packing else (math.prod(stored),)))
        if self.local_size is not None:
            if len(self.local_size) != len(items):
                raise MismatchError(f"local_size has {len(self.local_size)} entries, but global_size has {len(items)}")
            items = tuple(size + -size % group for size, group in zip(items, self.local_size))
        call = UserKernel(self.source, self.function, tuple(map(_scalar, self.scalars)), items, self.local_size)
        (result,) = handwritten({f"INPUT{at}": x for at, x in enumerate(tensors)}, {"OUTPUT": type}, call)
        result.origin = lost("a user's kernel made it")
        return result
