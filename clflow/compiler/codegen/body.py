"""The statements of one function, and the names of what they have computed so far."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from clflow.compiler.codegen.source import SourceWriter
from clflow.ir.expr import Expr
from clflow.ir.index import Index, IndexTerms
from clflow.ir.sizes import roughly
from clflow.ir.types import Type
from clflow.util.gil import yield_gil


@dataclass(frozen=True)
class Wide:
    """The key for a second name of a vector of small elements: in 32-bit lanes, as they were taken out of words.

    Arithmetic starts from that one. A compiler would pack the lanes, only to spread them again.
    """

    expr: Expr


class Body:
    """With a `lane`, every expression that depends on it is a vector of `width`, and conditions stay scalar:
    the function gives up where one differs among the lanes."""

    def __init__(
        self, source: SourceWriter, bound: Mapping[Expr, str], lane: Expr | None = None, width: int = 1
    ) -> None:
        self.source, self.lane, self.width = source, lane, width
        self.lines: list[str] = []
        # One map for each block that is open.
        self.names: ChainMap[Hashable, str] = ChainMap(dict(bound.items()))
        self._count = 0
        # The variables of the sums that are written as loops.
        self.taps: set[Expr] = set()

    def varies(self, expr: Expr) -> bool:
        return self.lane in expr.variables

    def line(self, text: str) -> None:
        self.lines.append("    " * (len(self.names.maps) - 1) + text)

    def give_up_if(self, condition: str) -> None:
        """Tell the skeleton how far the vectors have come."""
        self.line(f"if ({condition}) return {self.names[self.lane]};")

    def declare(self, type: Type | str, text: str, vector: bool = False, qualifier: str = "const ") -> str:
        """A new variable. Words, pointers and other types that the IR lacks are given as text."""
        yield_gil()
        self._count += 1
        self.line(f"{qualifier}{type if isinstance(type, str) else self.ctype(type, vector)} v{self._count} = {text};")
        return f"v{self._count}"

    def ctype(self, type: Type, vector: bool) -> str:
        return self.source.ctype(type, self.width if vector else 1)

    def name(self, expr: Expr, vector: bool = False) -> str:
        """An expression that has been written, widened if a vector is wanted and it is not one. No condition is."""
        name = self.names[expr]
        if expr is self.lane and vector:
            return f"({name} + ({self.ctype(Type.INDEX, True)})({', '.join(map(str, range(self.width)))}))"
        scalar = not vector or self.varies(expr) or expr.type is Type.BOOL
        return name if scalar else f"({self.ctype(expr.type, True)})({name})"

    @contextmanager
    def block(self, opening: str = "") -> Iterator[None]:
        self.line(f"{opening} {{".lstrip())
        self.names = self.names.new_child()
        yield
        self.names = self.names.parents
        self.line("}")

    def sum_of(self, terms: IndexTerms, owner: Hashable = None, vector: bool = False) -> str:
        """The sum of some terms. As a scalar, it is the sum in the first lane."""
        key = (terms, owner, vector)
        if key not in self.names:
            parts = []
            for at, (atom, factor) in enumerate(terms):
                # A multiplication is as cheap as an addition, except across a CPU's vector, or once for each of those.
                known = (vector or atom is self.lane) and abs(roughly(factor)) <= 4
                parts.append(
                    f"{self.name(atom, vector)} * {factor if known else self.source.scalar((terms, owner, at), factor)}"
                )
            self.names[key] = self.declare(Type.INDEX, " + ".join(parts) or "0", vector)
        return self.names[key]

    def split(self, index: Index) -> tuple[IndexTerms, IndexTerms, int]:
        """The terms that are equal in all lanes or step evenly, the other terms, and that step."""
        uneven = tuple(term for term in index.terms if self.varies(term[0]) and term[0] is not self.lane)
        even = tuple(term for term in index.terms if term not in uneven)
        return even, uneven, index.stride(self.lane) if self.lane else 0

    def first_lane(self, index: Index, owner: Hashable = None) -> str:
        return f"{self.sum_of(index.terms, owner)} + {self.source.scalar((index, owner), index.constant)}"
