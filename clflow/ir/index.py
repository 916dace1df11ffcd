"""Indices: a constant plus a sum of bounded terms.

The form makes strides visible to the compiler, and lets a division vanish when it cuts between terms.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from clflow.ir.expr import Expr, intern, make

Terms = tuple[tuple[Expr, int], ...]


class Index(Expr):
    __slots__ = ()

    @property
    def constant(self) -> int:
        constant: int = self.data[0]
        return constant

    @property
    def terms(self) -> Terms:
        return tuple(zip(self.args, self.data[1]))

    def stride(self, variable: Expr) -> int:
        return next((factor for atom, factor in self.terms if atom is variable), 0)

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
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


def linear(terms: Iterable[tuple[Expr, int]], constant: int = 0) -> Index:
    factors: dict[Expr, int] = {}
    for atom, factor in terms:
        factors[atom] = factors.get(atom, 0) + factor
    atoms = tuple(sorted((atom for atom in factors if factors[atom]), key=lambda atom: atom.serial))
    index = intern(Index, "linear", "idx", atoms, (constant, tuple(factors[atom] for atom in atoms)))
    low = high = constant
    for atom in atoms:
        ends = (atom.low * factors[atom], atom.high * factors[atom])
        low += min(ends)
        high += max(ends)
    index.low, index.high = low, high
    return index


def fixed(value: int) -> Index:
    return linear((), value)


def of(atom: Expr) -> Index:
    return linear([(atom, 1)])


def variable(extent: int, vague: bool = False) -> Expr:
    """A new loop variable that runs from 0 up to `extent`."""
    made = Expr("variable", "idx", (), extent)
    made.high, made.vague, made.variables = max(extent - 1, 0), vague, frozenset([made])
    return made


def extent(loop: Expr) -> int:
    size: int = loop.data
    return size


def bounded(op: str, argument: Expr, data: tuple[int, ...], low: int, high: int) -> Index:
    atom = make(op, "idx", argument, data=data)
    atom.low, atom.high = low, high
    return of(atom)


def divide(index: Index, divisor: int, baked: bool = False) -> tuple[Index, Index]:
    """The floored quotient and the remainder. A `baked` divisor never varies, so it goes in the source."""
    divisor = max(divisor, 1)
    exact = baked or not index.vague
    whole = [(atom, factor // divisor) for atom, factor in index.terms if exact and factor % divisor == 0]
    rest = index - linear(whole) * divisor
    # C truncates where Python floors, so what is left to divide must not be negative.
    carry = rest.low // divisor
    rest -= carry * divisor
    quotient = linear(whole, carry)
    if not rest.args or (rest.high < divisor and not index.vague):
        return quotient, rest
    data = (divisor, baked)
    return (
        quotient + bounded("quotient", rest, data, 0, rest.high // divisor),
        bounded("remainder", rest, data, 0, min(rest.high, divisor - 1)),
    )


def clamp(index: Index, size: int) -> Index:
    """The nearest index in an axis of `size`."""
    low, high = (min(max(end, 0), size - 1) for end in (index.low, index.high))
    if not index.args:
        return fixed(low)
    if (low, high) == (index.low, index.high) and not index.vague:
        return index
    return bounded("clamp", index, (size,), low, high)


def magnitude(index: Index) -> Index:
    if not index.args:
        return fixed(abs(index.constant))
    return bounded("magnitude", index, (), 0, max(-index.low, index.high))


def dot(indices: Sequence[Index], strides: Sequence[int], offset: int = 0) -> Index:
    """A memory offset. Digits that `divide` took apart, and the strides put back together, are rejoined."""
    total = linear(
        [(atom, factor * stride) for index, stride in zip(indices, strides) for atom, factor in index.terms],
        offset + sum(index.constant * stride for index, stride in zip(indices, strides)),
    )
    while not total.vague and (joined := _rejoin(total)) is not None:
        total = joined
    return total


def _rejoin(index: Index) -> Index | None:
    for atom, factor in index.terms:
        if atom.op == "remainder":
            quotient, dividend = make("quotient", "idx", *atom.args, data=atom.data), atom.args[0]
            if index.stride(quotient) == factor * atom.data[0]:
                assert isinstance(dividend, Index)
                return index + (dividend - linear([(atom, 1), (quotient, atom.data[0])])) * factor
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
