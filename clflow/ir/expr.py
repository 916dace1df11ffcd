"""The expression graph. Equal expressions are one object, so identity is equality and sharing is free."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from clflow.tensor import Array

_serials = itertools.count()
_interned: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
_NONE: frozenset[Expr] = frozenset()

# Bytes in each C type that memory is read as. Data travels as these raw bits until a stage does sums on it.
BITS = {1: "uchar", 2: "ushort", 4: "uint", 8: "ulong"}


@dataclass(eq=False)
class Memory:
    """A buffer, an image or a constant table that a kernel reads or writes."""

    itemsize: int
    image: bool = False
    table: Array | None = None
    # A caller's array starts somewhere inside its buffer, so its offset is passed on every run.
    movable: bool = False
    # Whether the first element is known to lie on a 16-byte boundary.
    aligned: bool = True
    # The elements that are known to exist from the first on.
    length: int = 0
    # A caller's `out=` target, whose place in host memory is unknown.
    borrowed: bool = False
    # A work-group's tile, which a kernel writes on the way to its target.
    local: bool = False

    @property
    def ctype(self) -> str:
        return BITS[self.itemsize]


class Expr:
    """`op` applied to `args`, giving the C type `type`; `data` holds what is not itself an expression.

    Indices have type "idx" and carry inclusive bounds. An index is `vague` when the source must not depend
    on sizes, which turns off every simplification that would look at those bounds.
    """

    __slots__ = ("__weakref__", "args", "data", "high", "low", "op", "serial", "type", "vague", "variables")

    def __init__(self, op: str, type: str, args: tuple[Expr, ...], data: Any) -> None:
        self.op, self.type, self.args, self.data = op, type, args, data
        self.low = self.high = 0
        self.serial = next(_serials)
        self.vague = False
        self.variables = _NONE
        for arg in args:
            self.vague |= arg.vague
            if not arg.variables <= self.variables:
                self.variables = self.variables | arg.variables
        if self.serial % 32 == 0:
            breathe()


E = TypeVar("E", bound=Expr)


def breathe() -> None:
    """Offer the GIL. Planning runs on a worker, and Python would let it starve an event loop for 5 ms."""
    global _next_breath
    now = time.perf_counter()
    if now > _next_breath:
        time.sleep(1e-6)
        _next_breath = time.perf_counter() + 5e-4


_next_breath = 0.0


def intern(kind: type[E], op: str, type: str, args: tuple[Expr, ...], data: Hashable = None) -> E:
    key = (op, type, args, data)
    found: E | None = _interned.get(key)
    if found is None:
        found = _interned[key] = kind(op, type, args, data)
    return found


def make(op: str, type: str, *args: Expr, data: Hashable = None) -> Expr:
    return intern(Expr, op, type, args, data)


def walk(roots: Iterable[Expr], children: Callable[[Expr], Iterable[Expr]] = lambda expr: expr.args) -> Iterator[Expr]:
    """Each expression under `roots` once, operands first. It does not recurse, as chains can be long."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, ready = stack.pop()
        if ready:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            stack.extend((child, False) for child in reversed(list(children(expr))))
