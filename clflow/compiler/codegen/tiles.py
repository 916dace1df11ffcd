"""Writes the functions through which the `transposing` skeleton reaches a nest."""

from __future__ import annotations

from collections.abc import Sequence

from clflow.compiler.codegen.access import Accesses
from clflow.compiler.codegen.body import Body
from clflow.compiler.codegen.emit import Emitter
from clflow.compiler.codegen.prefetches import Ahead
from clflow.compiler.codegen.source import SourceWriter
from clflow.compiler.codegen.units import coordinates
from clflow.compiler.nest import Digit, Nest
from clflow.ir.access import Write
from clflow.ir.expr import Expr
from clflow.ir.index import Variable

_PLACE = "const idx piece, idx y, const idx x, ELEMENT *tile"


def _in_tile(body: Body, plane: int) -> str:
    return f"*({'VECTOR' if body.lane else 'ELEMENT'} *)(tile + {plane} * PITCH * 16)"


class _IntoTile(Accesses):
    def store(self, stores: Sequence[Write]) -> None:
        body = self._body
        for plane, store in enumerate(stores):
            body.line(f"{_in_tile(body, plane)} = {body.name(store.values[0], body.lane is not None)};")


class TileFunctions:
    """The nest's first loop runs down the target, and its second across. The tile has a plane for each of `kept`."""

    def __init__(self, source: SourceWriter, nest: Nest, kept: Sequence[Expr], digits: Sequence[Digit]) -> None:
        self._source, self._nest, self._kept = source, nest, kept
        self._down, self._across = nest.loops[:2]
        self._lines, bound, _ = coordinates(source, "piece", digits)
        self._bound = {**bound, self._down: "y", self._across: "x"}

    def define_digits(self, **loops: Variable) -> None:
        for name, loop in loops.items():
            self._source.function("idx", name, "const idx piece", [*self._lines, f"return {self._bound[loop]};"])

    def define_one(self, nest: Nest) -> None:
        """Here and in `define_many`, the nest stores just what is kept."""
        body = Body(self._source, self._bound)
        Emitter(body, _IntoTile(body)).stores(nest)
        self._source.function("void", "one", _PLACE, [*self._lines, *body.lines])
        self._define_put("put_one", Body(self._source, self._bound))

    def define_many(self, nest: Nest, width: int, stream: bool) -> None:
        body = Body(self._source, self._bound, self._down, width)
        Emitter(body, _IntoTile(body, ahead=Ahead(rows=self._across))).stretch(nest, "tile += PLANES * PITCH * 16;")
        self._source.function("idx", "many", f"{_PLACE}, const idx last", [*self._lines, *body.lines])
        self._define_put("put_many", Body(self._source, self._bound, self._across, width), stream)

    def _define_put(self, name: str, body: Body, stream: bool = False) -> None:
        body.names.update({value: f"({_in_tile(body, plane)})" for plane, value in enumerate(self._kept)})
        # The runs are too short for a core to foresee the next, so each asks for the one a square below it.
        below = None if stream else Ahead(written=self._nest.target.offset.stride(self._down) * 16)
        Emitter(body, Accesses(body, stream=stream, ahead=below)).stores(self._nest)
        self._source.function("void", name, _PLACE, [*self._lines, *body.lines])
