"""Gives each term of an expression the dtype that numpy would, and casts its operands to suit."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.small_floats import register
from clflow.ir.tensor import DTYPE, Misfit
from clflow.stages import elementwise
from clflow.stages.elementwise import COMPARISONS, DType
from clflow.stages.expression import CASTS, Term

_BOOL, _INT64, _FLOAT32, _FLOAT64 = map(np.dtype, ("bool", "int64", "float32", "float64"))


def _require_fit(number: int | float, dtype: DType) -> None:
    if not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max:
        raise Misfit(f"{number} is not a value of {dtype}; cast the other side to a wider dtype", DTYPE)


class Value(NamedTuple):
    """A `plain` number is one of Python's, which takes on the dtype of what it meets. One in the text has no bits."""

    dtype: DType
    bits: Expr | None
    plain: bool = False
    number: int | float = 0
    # For a plain whole number that a run supplies: takes note of each dtype that has to hold it.
    must_fit: Callable[[DType], None] | None = None

    def as_dtype(self, dtype: DType) -> Expr:
        if self.bits is not None:
            if self.must_fit and dtype.kind in "iu" and dtype != _INT64:
                self.must_fit(dtype)
            return elementwise.astype(self.bits, self.dtype, dtype)
        if dtype.kind in "iu":
            _require_fit(self.number, dtype)
        with np.errstate(all="ignore"):
            return values.parameter(np.array(float(self.number) if numbers.is_float(dtype) else self.number, dtype))


def _constant(number: int | float) -> Value:
    dtype = _BOOL if isinstance(number, bool) else _FLOAT64 if isinstance(number, float) else _INT64
    return Value(np.dtype("uint64") if dtype == _INT64 and number >= 1 << 63 else dtype, None, dtype != _BOOL, number)


def _kept_narrow(dtype: DType, operands: Sequence[Value]) -> DType:
    """numpy widens freely to float64, which is slow on most devices and missing on some."""
    firm = [each.dtype.itemsize for each in operands if not each.plain]
    return _FLOAT32 if dtype == _FLOAT64 and firm and max(firm) < 8 else dtype


def _in_numpy(function: str) -> Any:
    """numpy has no sigmoid, but its exp takes the same dtypes, and is true or false alike."""
    return getattr(np, "exp" if function == "sigmoid" else function)


def _loop(function: str, operands: Sequence[Value]) -> list[DType]:
    """The dtypes of the operands in which numpy works the function out."""
    ufunc = _in_numpy(function)
    all_plain = all(each.plain for each in operands)
    given = [(float if e.dtype.kind == "f" else int) if e.plain and not all_plain else e.dtype for e in operands]
    try:
        found = ufunc.resolve_dtypes((*given, None))[:-1]
    except TypeError:
        raise Misfit(f"{function} does not take {' and '.join(e.dtype.name for e in operands)}", DTYPE) from None
    return [_kept_narrow(dtype, operands) for dtype in found]


def _in_common(operands: Sequence[Value]) -> DType:
    return _loop("maximum", operands)[0]


def _folded(function: str, operands: Sequence[Value]) -> Value:
    """A function of numbers in the text."""
    ufunc, dtypes = getattr(np, function), _loop(function, operands)
    try:
        with np.errstate(all="ignore"):
            number = ufunc(*(dtype.type(each.number) for each, dtype in zip(operands, dtypes))).item()
            a, *others = (np.float64(each.number) for each in operands)
            grows = function in ("add", "subtract", "multiply", "power", "negative", "absolute", "floor_divide")
            rough = np.exp2(others[0]) * a if function == "left_shift" else ufunc(a, *others) if grows else 0
    except ValueError as error:
        raise Misfit(str(error)) from None
    if isinstance(number, int) and abs(rough) >= 2.0**63:
        raise Misfit(f"{function} of these whole numbers has no result in 63 bits")
    return _constant(number)


def _power(base: Value, exponent: Value) -> Value:
    dtype, known = _loop("power", (base, exponent))[0], exponent.bits is None
    bits = base.as_dtype(dtype)
    if numbers.is_float(dtype):
        # numpy's operator works these three out in ways that round correctly.
        exact = {2: ("multiply", bits, bits), 0.5: ("sqrt", bits), -1: ("divide", _constant(1).as_dtype(dtype), bits)}
        function, *operands = (known and exact.get(exponent.number)) or ("power", bits, exponent.as_dtype(dtype))
        return Value(dtype, elementwise.compute(function, dtype, *operands))  # type: ignore[arg-type]
    if not known or exponent.number < 0:
        raise Misfit("a whole number's exponent must be written out, and not be negative; cast to a float first", DTYPE)
    result = _constant(1).as_dtype(dtype)
    for digit in f"{int(exponent.number):b}":
        result = elementwise.compute("multiply", dtype, result, result)
        result = elementwise.compute("multiply", dtype, result, bits) if digit == "1" else result
    return Value(dtype, result)


def _compared(function: str, a: Value, b: Value) -> Value:
    first, second = _loop(function, (a, b))
    if first.kind in "iu" and not all(_fits(each, first) for each in (a, b)):
        # A plain number is compared as it is, though the other's dtype cannot hold it.
        first, second = (each.dtype if each.dtype == np.uint64 else _INT64 for each in (a, b))
    return Value(_BOOL, elementwise.compare(function, (first, second), a.as_dtype(first), b.as_dtype(second)))


def _fits(value: Value, dtype: DType) -> bool:
    ends = np.iinfo(dtype)
    return not value.plain or (value.bits is None and ends.min <= value.number <= ends.max)


def _saturated(value: Value, dtype: DType) -> Value:
    """A plain whole number as the nearest that `dtype` holds, which is as good for a bound."""
    if dtype.kind not in "iu" or _fits(value, dtype):
        return value
    if value.bits is None:
        return _constant(min(max(value.number, np.iinfo(dtype).min), np.iinfo(dtype).max))
    return Value(dtype, numbers.encode(numbers.decode(value.bits, value.dtype), dtype))


def _clip(x: Value, low: Value, high: Value) -> Value:
    dtype = _in_common([Value(_in_common([x, low]), None, x.plain and low.plain), high])
    x, low, high = (Value(dtype, _saturated(each, dtype).as_dtype(dtype)) for each in (x, low, high))
    return _apply("minimum", [_apply("maximum", [x, low]), high])


def _where(truth: Value, yes: Value, no: Value) -> Value:
    dtype = _kept_narrow(_in_common([yes, no]), [yes, no])
    # Between two plain floats there is no dtype to follow, so they are narrow too.
    dtype = _FLOAT32 if dtype == _FLOAT64 and yes.plain and no.plain else dtype
    return Value(dtype, elementwise.where(truth.as_dtype(_BOOL), yes.as_dtype(dtype), no.as_dtype(dtype)))


_SPECIAL: dict[str, Callable[..., Value]] = {"clip": _clip, "where": _where, "power": _power}


def _apply(function: str, operands: Sequence[Value]) -> Value:
    first = operands[0]
    if function in CASTS:
        register(function)
        return Value(np.dtype(function), first.as_dtype(np.dtype(function)))
    if function in ("round", "floor", "ceil") and not numbers.is_float(first.dtype):
        return first
    function = "rint" if function == "round" else function
    if all(each.bits is None for each in operands) and function not in ("clip", "where", "sigmoid"):
        return _folded(function, operands)
    if function in COMPARISONS:
        return _compared(function, *operands)
    if function in _SPECIAL:
        result = _SPECIAL[function](*operands)
    else:
        dtype = _loop(function, operands)[0]
        given = [_saturated(each, dtype) for each in operands] if function in ("minimum", "maximum") else operands
        result = Value(dtype, elementwise.compute(function, dtype, *(each.as_dtype(dtype) for each in given)))
    return result._replace(plain=all(each.plain for each in operands))


def evaluate(term: Term, tensors: Mapping[Any, Value], must_fit: Callable[[Term, DType], None] | None = None) -> Value:
    """Raises Misfit, with the column at fault. `must_fit` is told of the terms that only a run can check."""
    if not term.operands:
        value = tensors[term.value] if isinstance(term.value, str) else _constant(term.value)
    else:
        operands = [evaluate(operand, tensors, must_fit) for operand in term.operands]
        try:
            value = _apply(str(term.value), operands)
        except Misfit as error:
            raise Misfit(f"column {term.column}: {error}", error.rests_on) from None
    if must_fit and value.plain and value.dtype == _INT64:
        return value._replace(must_fit=partial(must_fit, term))
    return value


def _plain_value(term: Term, given: Mapping[Any, int | float]) -> Any:
    """What a term of plain numbers comes to."""
    if not term.operands:
        return given.get(term.value, term.value)
    return _in_numpy(str(term.value))(*(_plain_value(operand, given) for operand in term.operands))


def check_fit(term: Term, dtype: DType, names: Sequence[str], *given: int | float) -> None:
    """Raises Misfit, as numpy would raise OverflowError, unless `dtype` holds the term for these plain numbers."""
    try:
        with np.errstate(all="ignore"):
            _require_fit(int(_plain_value(term, dict(zip(names, given)))), dtype)
    except Misfit as error:
        stated = ", ".join(f"{name} is {number}" for name, number in zip(names, given))
        raise Misfit(f"column {term.column}: where {stated}, {error}", DTYPE) from None
