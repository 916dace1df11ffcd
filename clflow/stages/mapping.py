"""The `map` stage: element-wise arithmetic on tensors that are broadcast together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, model_validator

from clflow import limits
from clflow.ir import index as ix
from clflow.ir import numbers, values
from clflow.ir.checks import Checked, NumberCheck
from clflow.ir.expr import Expr
from clflow.ir.index import Indices
from clflow.ir.node import Node, Reader
from clflow.ir.origin import Origin
from clflow.ir.sizes import same
from clflow.ir.tensor import SIZES, Misfit, Shape, TensorType
from clflow.ir.types import BITS
from clflow.stages.base import Stage
from clflow.stages.elementwise import DType
from clflow.stages.expression import Term, names_in, parse
from clflow.stages.numeric import RealDType
from clflow.stages.promotion import Value, check_fit, evaluate

_USUAL_ORDER = "NTDHWC"


def _checked(text: str) -> str:
    count = len(names_in(text))
    if not 0 < count <= limits.EXPRESSION_NAMES:
        raise ValueError(f"it names {count} tensors, but must name from 1 to {limits.EXPRESSION_NAMES}")
    return text


def _merged(layouts: Sequence[str]) -> str:
    """All the letters, in the order of the longest layout, and where that allows, of the others and the usual one."""
    merged: list[str] = []
    for layout in sorted(layouts, key=len, reverse=True):
        for at, letter in enumerate(layout):
            if letter not in merged:
                first = max((merged.index(each) + 1 for each in layout[:at]), default=0)
                last = min((merged.index(each) for each in layout[at:] if each in merged), default=len(merged))
                later = _USUAL_ORDER.partition(letter)[2]
                merged.insert(next((p for p in range(first, last) if merged[p] in later), max(first, last)), letter)
    return "".join(merged)


def _places(type: TensorType, rank: int, letters: str) -> Sequence[int]:
    """The result's axis for each of an operand's. The `letters` name its last axes."""
    if type.layout:
        return [rank - len(letters) + letters.index(letter) for letter in type.layout]
    return range(rank - type.rank, rank)


def _broadcast(names: Sequence[str], types: Sequence[TensorType], places: Sequence[Sequence[int]], rank: int) -> Shape:
    sizes: dict[int, tuple[int, int]] = {}
    for at, (type, axes) in enumerate(zip(types, places)):
        for axis, size in zip(axes, type.shape):
            found, owner = sizes.setdefault(axis, (size, at))
            if same(size, 1) or same(size, found):
                continue
            if same(found, 1) or (size != found and found == 1):
                sizes[axis] = size, at
            elif size != found and size != 1:
                raise Misfit(
                    f"{names[owner]} is {types[owner]} and {names[at]} is {type}: they do not broadcast", SIZES
                )
    return tuple(sizes[axis][0] for axis in range(rank))


def _is_plain(x: Node) -> bool:
    return x.input is not None and x.type.rank == 0 and x.type.dtype.name in ("int64", "float64")


def _names(term: Term) -> list[str]:
    return list(dict.fromkeys(each.value for each in term.walk() if isinstance(each.value, str) and not each.operands))


def _origin(term: Term, pictures: dict[str, Origin]) -> Origin:
    """That of the first picture, if those that it is mixed with agree."""
    first, *_ = pictures.values()
    choices = (branch for each in term.walk() if each.value == "where" for branch in each.operands[1:])
    chosen, mixed = {name for branch in choices for name in _names(branch)}, first
    for name, other in list(pictures.items())[1:]:
        # Another input that is used as it is, such as a mask or a background, was made to suit the first.
        if name in chosen or other.source is first.source or other.way_back().steps:
            mixed = mixed.mixed_with(other)
    return mixed


class Map(Stage):
    """Work out an expression for each element, with numpy's dtypes, rounding and broadcasting."""

    op: Literal["map"] = "map"
    expression: Annotated[str, Field(max_length=limits.EXPRESSION_LENGTH), AfterValidator(_checked)] = Field(
        description="Such as `clip((x - background) * gain, 0, 255)`. `x` is the stage's input, and any other name "
        "an input or an earlier stage."
    )
    dtype: RealDType | None = Field(None, description="What the result is cast to, as by numpy's `astype`.")

    @model_validator(mode="after")
    def _check_input(self) -> Self:
        if self.input is not None and "x" not in names_in(self.expression):
            raise ValueError(f"the expression has no x, which would stand for the input {self.input!r}")
        return self

    def operands(self) -> tuple[str | None, ...]:
        return tuple(self.input if name == "x" else name for name in names_in(self.expression))

    def _result(
        self, tensors: Sequence[Node], bits: Sequence[Expr], must_fit: Callable[[Term, DType], None] | None = None
    ) -> Value:
        named = {n: Value(x.type.dtype, b, _is_plain(x)) for n, x, b in zip(names_in(self.expression), tensors, bits)}
        result = evaluate(parse(self.expression), named, must_fit)
        dtype = np.dtype(self.dtype or result.dtype)
        return Value(dtype, result.as_dtype(dtype))

    def _dtype_and_checks(self, tensors: Sequence[Node]) -> tuple[DType, tuple[NumberCheck, ...]]:
        inputs = {name: x.input or "" for name, x in zip(names_in(self.expression), tensors)}
        checks = {}

        def must_fit(term: Term, dtype: DType) -> None:
            names = _names(term)
            check = partial(check_fit, term, dtype, names)
            checks[term, dtype] = NumberCheck(tuple(inputs[name] for name in names), check)

        zeros = [values.literal(0, BITS[x.type.dtype.itemsize]) for x in tensors]
        return self._result(tensors, zeros, must_fit).dtype, tuple(checks.values())

    def build(self, *tensors: Node) -> Node:
        types = [x.type for x in tensors]
        for type in types:
            numbers.require_numeric(type.dtype)
        letters = _merged([type.layout for type in types if type.layout])
        rank = max(len(letters), *(type.rank for type in types))
        layout = letters if letters and len(letters) == rank else None
        places = [_places(type, rank, letters) for type in types]
        shape = _broadcast(names_in(self.expression), types, places, rank)
        # The axis that each of an operand's follows, or None where its one element is repeated.
        follows = [
            [axis if same(size, shape[axis]) or size == shape[axis] else None for axis, size in zip(axes, type.shape)]
            for type, axes in zip(types, places)
        ]

        def value(index: Indices, *readers: Reader) -> Expr:
            at = [tuple(ix.fixed(0) if axis is None else index[axis] for axis in axes) for axes in follows]
            bits = self._result(tensors, [read(own) for read, own in zip(readers, at)]).bits
            assert bits is not None
            return bits

        def spanning(letters: str) -> dict[str, Node]:
            """The operands that vary along all of these axes, or those that the result has."""
            wanted = {layout.index(letter) for letter in letters if layout and letter in layout}
            operands = zip(names_in(self.expression), tensors, follows)
            return {name: x for name, x, axes in operands if wanted <= set(axes)}

        term, (dtype, checks) = parse(self.expression), self._dtype_and_checks(tensors)
        colors = {x.type.color for x in spanning("C").values()} - {None}
        block = types[0].block if types[0].layout == layout else 0
        type = TensorType(dtype, shape, layout, block, color=colors.pop() if len(colors) == 1 else None)
        origin = _origin(term, {name: x.origin for name, x in spanning("HW").items()} or {"x": tensors[0].origin})
        return Checked(type, tensors, value, origin, cost=1 + sum(1 for _ in term.walk()) // 8, checks=checks)
