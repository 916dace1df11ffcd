"""Indices: a constant plus a sum of bounded terms.

The form makes strides visible to the compiler, and lets a division vanish when it cuts between terms. Factors,
extents and bounds may be symbols. The constant never is: its symbolic part is the factor of the atom `UNIT`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import cast

from clflow.ir.expr import Expr, make
from clflow.ir.ops import Op
from clflow.ir.sizes import constant_part, is_known, least, most, never_above, same
from clflow.ir.symbols import exact_quotient
from clflow.ir.types import Type

IndexTerms = tuple[tuple[Expr, int], ...]


@dataclass(eq=False, repr=False, slots=True)
class Index(Expr):
    constant: int
    # One for each of `args`, which are called its atoms.
    factors: tuple[int, ...]

    def bounds(self) -> tuple[int, int]:
        low = high = self.constant
        for atom, factor in self.terms:
            # Asking first whether it is never positive spares a guard on a factor that is -1 or 0.
            rises = atom is UNIT or (not never_above(factor, 0) and factor >= 0)
            first, last = (atom.low, atom.high) if rises else (atom.high, atom.low)
            low += first * factor
            high += last * factor
        return low, high

    @property
    def terms(self) -> IndexTerms:
        return tuple(zip(self.args, self.factors))

    def stride(self, variable: Expr) -> int:
        return next((factor for atom, factor in self.terms if atom is variable), 0)

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return linear(self.terms, self.constant + other)
        return linear(self.terms + other.terms, self.constant + other.constant)

    __radd__ = __add__

    def __mul__(self, factor: int) -> Index:
        return linear([(atom, own * factor) for atom, own in self.terms], self.constant * factor)

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return self * -1 + other


Indices = tuple[Index, ...]


@dataclass(eq=False, repr=False, slots=True)
class _Unit(Expr):
    def bounds(self) -> tuple[int, int]:
        return 1, 1


UNIT = _Unit(Op.UNIT, Type.INDEX, ())


@dataclass(eq=False, repr=False, slots=True)
class Variable(Expr):
    """Runs from 0 up to `extent`. No two are equal."""

    extent: int

    def bounds(self) -> tuple[int, int]:
        return 0, most(self.extent - 1, 0)


@dataclass(eq=False, repr=False, slots=True)
class OfIndex(Expr):
    """An expression whose first operand is an index."""

    @property
    def index(self) -> Index:
        return cast(Index, self.args[0])


@dataclass(eq=False, repr=False, slots=True)
class Division(OfIndex):
    """The QUOTIENT or REMAINDER of an index that is not negative. A `baked` divisor goes in the source."""

    divisor: int
    baked: bool

    def bounds(self) -> tuple[int, int]:
        high = self.index.high
        return 0, high // self.divisor if self.op is Op.QUOTIENT else least(high, self.divisor - 1)


@dataclass(eq=False, repr=False, slots=True)
class Clamp(OfIndex):
    size: int

    def bounds(self) -> tuple[int, int]:
        return _nearest(self.index.low, self.size), _nearest(self.index.high, self.size)


@dataclass(eq=False, repr=False, slots=True)
class Bordered(OfIndex):
    """Its second operand, which is known to equal the first wherever that lies in an axis of `size`."""

    size: int

    def bounds(self) -> tuple[int, int]:
        return self.args[1].low, self.args[1].high


@dataclass(eq=False, repr=False, slots=True)
class Magnitude(OfIndex):
    def bounds(self) -> tuple[int, int]:
        return 0, most(-self.index.low, self.index.high)


def _nearest(place: int, size: int) -> int:
    return least(most(place, 0), size - 1)


def linear(terms: Iterable[tuple[Expr, int]], constant: int = 0) -> Index:
    factors: dict[Expr, int] = {}
    for atom, factor in terms:
        factors[atom] = factors.get(atom, 0) + factor
    if UNIT in factors or not is_known(constant):
        whole = constant + factors.get(UNIT, 0)
        constant = constant_part(whole)
        factors[UNIT] = whole - constant
    atoms = tuple(sorted((atom for atom in factors if not same(factors[atom], 0)), key=lambda atom: atom.serial))
    return make(Index, Op.LINEAR, Type.INDEX, atoms, constant, tuple(factors[atom] for atom in atoms))


def fixed(value: int) -> Index:
    return linear((), value)


def of(atom: Expr) -> Index:
    return linear([(atom, 1)])


def variable(extent: int, opaque: bool = False) -> Variable:
    made = Variable(Op.VARIABLE, Type.INDEX, (), extent)
    made.opaque, made.variables = opaque, frozenset([made])
    return made


def _division(op: Op, index: Index, divisor: int, baked: bool) -> Division:
    return make(Division, op, Type.INDEX, (index,), divisor, baked)


def divide(index: Index, divisor: int, baked: bool = False) -> tuple[Index, Index]:
    """The floored quotient and the remainder. A `baked` divisor never varies, so it goes in the source."""
    divisor = most(divisor, 1)
    if not index.args:
        return fixed(index.constant // divisor), fixed(index.constant % divisor)
    parts = [(atom, exact_quotient(factor, divisor)) for atom, factor in index.terms if baked or not index.opaque]
    whole = [(atom, factor) for atom, factor in parts if factor is not None]
    rest = index - linear(whole) * divisor
    # C truncates where Python floors, so what is left to divide must not be negative.
    carry = 0 if not is_known(rest.low, divisor) and never_above(0, rest.low) else rest.low // divisor
    rest -= carry * divisor
    quotient = linear(whole, carry)
    if never_above(rest.high + 1, divisor) and not (index.opaque and rest.args):
        return quotient, rest
    return quotient + of(_division(Op.QUOTIENT, rest, divisor, baked)), of(
        _division(Op.REMAINDER, rest, divisor, baked)
    )


def lies_in(index: Index, size: int) -> bool:
    return never_above(0, index.low) and never_above(index.high + 1, size)


def clamp(index: Index, size: int) -> Index:
    """The nearest index in an axis of `size`."""
    if not index.args:
        return fixed(_nearest(index.constant, size))
    if lies_in(index, size) and not index.opaque:
        return index
    return of(make(Clamp, Op.CLAMP, Type.INDEX, (index,), size))


def bordered(index: Index, size: int, anywhere: Index) -> Index:
    """`anywhere`, which must equal `index` inside an axis of `size`, as a reflection does. There it costs nothing."""
    if not index.args:
        return anywhere
    if lies_in(index, size) and not index.opaque:
        return index
    return of(make(Bordered, Op.BORDERED, Type.INDEX, (index, anywhere), size))


def magnitude(index: Index) -> Index:
    return of(make(Magnitude, Op.MAGNITUDE, Type.INDEX, (index,))) if index.args else fixed(abs(index.constant))


def dot(indices: Sequence[Index], strides: Sequence[int], offset: int = 0) -> Index:
    """A memory offset. Digits that `divide` took apart, and the strides put back together, are rejoined."""
    total = linear(
        [(atom, factor * stride) for index, stride in zip(indices, strides) for atom, factor in index.terms],
        offset + sum(index.constant * stride for index, stride in zip(indices, strides)),
    )
    while not total.opaque and (joined := _rejoin(total)) is not None:
        total = joined
    return total


def _rejoin(index: Index) -> Index | None:
    for atom, factor in index.terms:
        if isinstance(atom, Division) and atom.op is Op.REMAINDER:
            quotient = _division(Op.QUOTIENT, atom.index, atom.divisor, atom.baked)
            if same(index.stride(quotient), factor * atom.divisor):
                return index + (atom.index - linear([(atom, 1), (quotient, atom.divisor)])) * factor
    return None


def ravel(indices: Sequence[Index], sizes: Sequence[int]) -> Index:
    """The position of `indices` in a C-ordered array of `sizes`."""
    total = fixed(0)
    for index, size in zip(indices, sizes):
        total = dot((total, index), (size, 1))
    return total


def unravel(index: Index, sizes: Sequence[int]) -> Indices:
    """The inverse of `ravel`."""
    digits = []
    for size in reversed(sizes[1:]):
        index, digit = divide(index, size)
        digits.append(digit)
    return (index, *reversed(digits)) if sizes else ()


def replaced(indices: Indices, changes: dict[int, Index]) -> Indices:
    return tuple(changes.get(axis, index) for axis, index in enumerate(indices))
