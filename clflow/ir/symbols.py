"""Whole numbers that are known only when a plan is bound to its inputs.

A `Symbol` stands in for an `int`, and is typed as one, so stages and the compiler have one definition for both. It is
a polynomial over atoms, and carries the value that it has for the inputs at hand. A comparison that its bounds do not
settle is answered from that value and kept as a guard: the plan then serves only inputs that give the same answer.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn, cast

from clflow.util.gil import yield_gil

# The terms that a trace may handle in all, which takes a few seconds. A preset needs a few hundredths of it.
_MOST_WORK = 500_000
# A larger product stays one atom.
_MOST_TERMS, _MOST_DEGREE = 16, 5
_SERIAL = attrgetter("serial")


class NeedsNumbers(Exception):
    """Something cannot be worked out with symbols, so each shape needs a plan of its own."""


class Kind(Enum):
    INPUT = auto()
    ALIAS = auto()
    PRODUCT = auto()
    QUOTIENT = auto()
    REMAINDER = auto()
    LEAST = auto()
    MOST = auto()
    # (flag, yes, no)
    EITHER = auto()
    # (function, *arguments), and (that atom, place) for one number of the tuple that it returns.
    CALL = auto()
    PART = auto()


@dataclass(eq=False, slots=True)
class Atom:
    kind: Kind
    operands: tuple[Any, ...]
    value: Any
    # Guards narrow these.
    low: int
    high: int
    serial: int


Monomial = tuple[Atom, ...]
Terms = tuple[tuple[Monomial, int], ...]


class Relation(Enum):
    NOT_NEGATIVE = auto()
    ZERO = auto()
    NOT_ZERO = auto()


class Guard(NamedTuple):
    symbol: Symbol
    relation: Relation


class Trace:
    """The symbols and guards of one plan. It belongs to the thread that compiles that plan."""

    def __init__(self) -> None:
        self.inputs: list[Atom] = []
        self.work = 0
        # In the order in which they were met, so each may rely on those before it.
        self.guards: dict[Guard, None] = {}
        # What other modules keep for each trace, by its class.
        self.attached: dict[type, Any] = {}
        self._atoms: dict[Hashable, Atom] = {}
        self._symbols: dict[tuple[Terms, int], Symbol] = {}
        self._floors: dict[Terms, int] = {}
        self._bounds: dict[Terms, tuple[int, int]] = {}

    def _spend(self, work: int) -> None:
        yield_gil()
        self.work += work
        if self.work > _MOST_WORK:
            raise NeedsNumbers

    def input(self, value: int, low: int, high: int) -> int:
        self.inputs.append(self.atom(Kind.INPUT, (len(self.inputs),), value, low, high))
        return self.of(self.inputs[-1])

    def atom(self, kind: Kind, operands: tuple[Any, ...], value: Any, low: int, high: int) -> Atom:
        key: tuple[Any, ...] = (
            kind,
            *(id(each) if isinstance(each, Symbol) else (type(each), each) for each in operands),
        )
        return self._atoms.setdefault(key, Atom(kind, operands, value, low, high, len(self._atoms)))

    def of(self, atom: Atom) -> int:
        return self.polynomial([((atom,), 1)], 0)

    def derived(self, kind: Kind, operands: tuple[Any, ...], value: int, low: int, high: int) -> int:
        return low if low == high else self.of(self.atom(kind, operands, value, low, high))

    def polynomial(self, terms: Iterable[tuple[Monomial, int]], constant: int) -> int:
        """Equal polynomials are one object, and one with no atoms is a plain number."""
        factors: dict[Monomial, int] = {}
        for monomial, factor in terms:
            factors[monomial] = factors.get(monomial, 0) + factor
        self._spend(1 + len(factors))
        constant += factors.pop((), 0)
        kept = [term for term in factors.items() if term[1]]
        if len(kept) > 1:
            kept.sort(key=lambda term: tuple(map(_SERIAL, term[0])))
        return self.symbol(tuple(kept), constant) if kept else constant

    def symbol(self, terms: Terms, constant: int) -> int:
        """Of terms that are in order already."""
        if (found := self._symbols.get((terms, constant))) is None:
            self._spend(1)
            found = self._symbols[terms, constant] = Symbol(self, terms, constant)
        return cast(int, found)

    def bounds(self, terms: Terms) -> tuple[int, int]:
        """Each atom is counted from its own lowest value, which shows that h * w - w is never negative."""
        if (known := self._bounds.get(terms)) is not None:
            return known
        shifted: dict[Monomial, int] = {}
        for monomial, factor in terms:
            parts: list[tuple[Monomial, int]] = [((), factor)]
            for atom in monomial:
                parts = [((*kept, atom), own) for kept, own in parts] + [(kept, own * atom.low) for kept, own in parts]
            for kept, own in parts:
                shifted[kept] = shifted.get(kept, 0) + own
        self._spend(len(shifted))
        low = high = shifted.pop((), 0)
        for monomial, reach in shifted.items():
            for atom in monomial:
                reach *= atom.high - atom.low
            low, high = (low + reach, high) if reach < 0 else (low, high + reach)
        floors = self._floors
        self._bounds[terms] = max(low, floors.get(terms, low)), min(high, -floors.get(_negated(terms), -high))
        return self._bounds[terms]

    def require(self, symbol: Symbol, relation: Relation) -> None:
        self.guards[Guard(symbol, relation)] = None
        if relation is not Relation.NOT_ZERO:
            self._learn(symbol.terms, -symbol.constant)
        if relation is Relation.ZERO:
            self._learn(_negated(symbol.terms), symbol.constant)

    def _learn(self, terms: Terms, floor: int) -> None:
        self._floors[terms] = max(floor, self._floors.get(terms, floor))
        self._bounds.clear()
        if len(terms) == len(terms[0][0]) == 1:
            (((atom,), factor),) = terms
            if factor > 0:
                atom.low = max(atom.low, -(-floor // factor))
            else:
                atom.high = min(atom.high, floor // factor)


def _negated(terms: Terms) -> Terms:
    return tuple([(monomial, -factor) for monomial, factor in terms])


def _terms(size: Any) -> Terms:
    """With the constant as a term of no atoms."""
    return (*size.terms, ((), size.constant)) if isinstance(size, Symbol) else (((), size),)


def example(size: Any) -> Any:
    """Its value for the inputs at hand. Nothing that must hold for other inputs may depend on this."""
    return size.value if isinstance(size, Symbol) else size


def bounds(size: Any) -> tuple[int, int]:
    """The lowest and the highest value that it can have, for any input that passes the guards so far."""
    if not isinstance(size, Symbol):
        return size, size
    low, high = size.trace.bounds(size.terms)
    return low + size.constant, high + size.constant


def exact_quotient(size: Any, divisor: Any) -> int | None:
    """`size / divisor`, if that can be seen to be whole for every input."""
    if not isinstance(size, Symbol):
        return (None if size else 0) if isinstance(divisor, Symbol) else None if size % divisor else size // divisor
    trace, quotient, rest = size.trace, 0, size
    lead, by = max(_terms(divisor), key=_by_degree)
    while isinstance(rest, Symbol) or rest:
        monomial, factor = max(_terms(rest), key=_by_degree)
        if factor % by or Counter(lead) - Counter(monomial):
            return None
        step = [(tuple((Counter(monomial) - Counter(lead)).elements()), factor // by)]
        quotient += trace.polynomial(step, 0)
        rest -= trace.polynomial(_products(step, _terms(divisor)), 0)
    return quotient


def _by_degree(term: tuple[Monomial, int]) -> tuple[int, list[int]]:
    return len(term[0]), [atom.serial for atom in reversed(term[0])]


def _products(left: Iterable[tuple[Monomial, int]], right: Terms) -> list[tuple[Monomial, int]]:
    pairs = itertools.product(left, right)
    return [(tuple(sorted(a + b, key=_SERIAL)), p * q) for (a, p), (b, q) in pairs if p * q]


def _sum(a: Symbol, b: Any) -> int:
    if isinstance(b, Symbol):
        return a.trace.polynomial(a.terms + b.terms, a.constant + b.constant)
    return a.trace.symbol(a.terms, a.constant + b) if b else cast(int, a)


def _product(a: Symbol, b: Any) -> int:
    if not isinstance(b, Symbol):
        return a.trace.symbol(tuple([(atoms, factor * b) for atoms, factor in a.terms]), a.constant * b) if b else 0
    terms = _products(_terms(a), _terms(b))
    if len(terms) > _MOST_TERMS or max(len(term[0]) for term in terms) > _MOST_DEGREE:
        ends = [p * q for p in bounds(a) for q in bounds(b)]
        return a.trace.derived(Kind.PRODUCT, (a, b), a.value * b.value, min(ends), max(ends))
    return a.trace.polynomial(terms, 0)


def _divided(kind: Kind, trace: Trace, size: Any, divisor: Any) -> int:
    if not divisor > 0:
        raise NeedsNumbers
    if (whole := exact_quotient(size, divisor)) is not None:
        return whole if kind is Kind.QUOTIENT else 0
    quotient, remainder = divmod(example(size), example(divisor))
    if kind is Kind.REMAINDER:
        return trace.derived(kind, (size, divisor), remainder, 0, bounds(divisor)[1] - 1)
    ends = [p // q for p in bounds(size) for q in bounds(divisor)]
    return trace.derived(kind, (size, divisor), quotient, min(ends), max(ends))


def _not_negative(size: Any) -> bool:
    low, high = bounds(size)
    if low >= 0 or high < 0:
        return low >= 0
    holds: bool = size.value >= 0
    size.trace.require(size if holds else -1 - size, Relation.NOT_NEGATIVE)
    return holds


def _is_zero(size: Any) -> bool:
    low, high = bounds(size)
    if low >= 0 or high <= 0:
        return _not_negative(-size if low >= 0 else size)
    size.trace.require(size, Relation.NOT_ZERO if size.value else Relation.ZERO)
    return not size.value


def _on_whole_numbers(operation: Callable[[Symbol, Any], Any]) -> Callable[[Symbol, Any], Any]:
    def method(self: Symbol, other: Any) -> Any:
        if type(other) is not int and not isinstance(other, (Symbol, int)):
            if isinstance(other, float):
                raise NeedsNumbers
            return NotImplemented
        return operation(self, other)

    return method


class Symbol:
    __slots__ = ("constant", "terms", "trace", "value")

    def __init__(self, trace: Trace, terms: Terms, constant: int) -> None:
        self.trace, self.terms, self.constant = trace, terms, constant
        self.value = constant + sum(factor * math.prod(atom.value for atom in monomial) for monomial, factor in terms)

    __add__ = __radd__ = _on_whole_numbers(_sum)
    __sub__ = _on_whole_numbers(lambda a, b: _sum(a, -b))
    __rsub__ = _on_whole_numbers(lambda a, b: -a + b)
    __mul__ = __rmul__ = _on_whole_numbers(_product)
    __lshift__ = _on_whole_numbers(lambda a, b: a * (1 << b))
    __floordiv__ = _on_whole_numbers(lambda a, b: _divided(Kind.QUOTIENT, a.trace, a, b))
    __rfloordiv__ = _on_whole_numbers(lambda a, b: _divided(Kind.QUOTIENT, a.trace, b, a))
    __mod__ = _on_whole_numbers(lambda a, b: _divided(Kind.REMAINDER, a.trace, a, b))
    __rmod__ = _on_whole_numbers(lambda a, b: _divided(Kind.REMAINDER, a.trace, b, a))
    __divmod__ = _on_whole_numbers(lambda a, b: (a // b, a % b))
    __ge__ = _on_whole_numbers(lambda a, b: _not_negative(a - b))
    __gt__ = _on_whole_numbers(lambda a, b: _not_negative(a - b - 1))
    __le__ = _on_whole_numbers(lambda a, b: _not_negative(b - a))
    __lt__ = _on_whole_numbers(lambda a, b: _not_negative(b - a - 1))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Symbol | int) and _is_zero(self - other)

    def __hash__(self) -> int:
        # Far from any number's hash, so that a dict never has to compare the two, which would add a guard.
        return id(self) * 0x9E3779B97F4A7C15 % (1 << 61)

    def __bool__(self) -> bool:
        return not _is_zero(self)

    def __neg__(self) -> int:
        return self.trace.symbol(_negated(self.terms), -self.constant)

    def __abs__(self) -> int:
        return -self if bounds(self)[1] <= 0 or self < 0 else cast(int, self)

    def _needs_numbers(self, *others: object, **options: object) -> NoReturn:
        raise NeedsNumbers

    __index__ = __int__ = __float__ = __truediv__ = __rtruediv__ = __array__ = _needs_numbers

    # An error found while tracing is about the inputs at hand, so its message shows their sizes.
    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)
