"""The expression graph. Equal expressions are one object, so identity is equality and sharing is free.

An op that has facts beside its operands, such as a divisor, has a subclass of `Expr` that names them.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, ParamSpec, Self, TypeVar
from weakref import WeakValueDictionary

from clflow.ir.ops import Op
from clflow.ir.types import Type
from clflow.util.graphs import children_first

_serials = itertools.count()
# Threads compile at once. Reading needs no lock; adding takes `_adding`.
_interned: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
_adding = threading.RLock()
_NONE: frozenset[Expr] = frozenset()


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Expr:
    """`op` applied to `args`.

    Indices carry inclusive bounds. One is `opaque` when the source must not depend on sizes, which iterations off
    every simplification that would look at those bounds.
    """

    op: Op
    type: Type
    args: tuple[Expr, ...]
    low: int = field(init=False, default=0)
    high: int = field(init=False, default=0)
    opaque: bool = field(init=False, default=False)
    # The loop variables that it depends on.
    variables: frozenset[Expr] = field(init=False, default=_NONE)
    serial: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        self.serial = next(_serials)
        for arg in self.args:
            self.opaque |= arg.opaque
            if not arg.variables <= self.variables:
                self.variables = self.variables | arg.variables
        if self.type is Type.INDEX:
            self.low, self.high = self.bounds()

    def bounds(self) -> tuple[int, int]:
        raise NotImplementedError

    def with_args(self, args: Iterable[Expr]) -> Self:
        """The same op and facts on other operands, with nothing simplified."""
        kind: Callable[..., Self] = type(self)
        names: tuple[str, ...] = self.__match_args__
        facts = (getattr(self, name) for name in names[3:])
        return make(kind, self.op, self.type, tuple(args), *facts)

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.type.name} #{self.serial}>"


E = TypeVar("E", bound=Expr)
P = ParamSpec("P")


def make(kind: Callable[P, E], *fields: P.args, **_: P.kwargs) -> E:
    """The one expression of this class that has these fields."""
    key = (kind, fields)
    found: E | None = _interned.get(key)
    if found is None:
        with _adding:
            found = _interned.setdefault(key, kind(*fields, **_))
    return found


def walk(roots: Iterable[Expr], children: Callable[[Expr], Iterable[Expr]] = attrgetter("args")) -> Iterator[Expr]:
    """Each expression under `roots` once, operands first."""
    return children_first(roots, children)
