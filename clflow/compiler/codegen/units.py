"""Writes the functions through which the `direct`, `rows`, `lines` and `sectors` skeletons reach a nest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from clflow.compiler.codegen.access import Accesses
from clflow.compiler.codegen.body import Body
from clflow.compiler.codegen.emit import Emitter
from clflow.compiler.codegen.prefetches import Ahead
from clflow.compiler.codegen.source import SourceWriter
from clflow.compiler.nest import Digit, Nest
from clflow.ir.expr import Expr
from clflow.ir.index import Index, Variable

_LONG_FUNCTION = 250


class Vectors(NamedTuple):
    """A nest that has been through the passes for vectors, whether it stores past the cache, and its prefetches."""

    nest: Nest
    streams: bool
    ahead: Ahead


def coordinates(source: SourceWriter, number: str, digits: Sequence[Digit]) -> tuple[list[str], dict[Expr, str], str]:
    """Statements that turn a work-item's number into a value for each loop; their names; and the condition
    under which the item lies past the end of a loop that several digits make up."""
    lines, names = source.digits(number, [size for _, size in digits])
    sums: dict[Variable, list[str]] = {}
    weights: dict[Variable, int] = {}
    for at, ((loop, size), name) in enumerate(zip(digits, names)):
        weighted = f"{name} * {source.scalar(('weight', number, at), weights[loop])}" if loop in weights else name
        sums.setdefault(loop, []).append(weighted)
        weights[loop] = weights.get(loop, 1) * size
    bound: dict[Expr, str] = {loop: f"i{at}" for at, loop in enumerate(sums)}
    lines += [f"const idx {bound[loop]} = {' + '.join(parts)};" for loop, parts in sums.items()]
    past = [f"{bound[loop]} >= {source.scalar(loop, loop.extent)}" for loop, parts in sums.items() if len(parts) > 1]
    return lines, bound, " || ".join(past)


def _statements(nest: Nest, body: Body, accesses: Accesses | None = None) -> list[str]:
    Emitter(body, accesses).stores(nest)
    return body.lines


def define_unit(source: SourceWriter, nest: Nest, digits: Sequence[Digit]) -> None:
    """One work-item's share, for `direct`."""
    lines, bound, past = coordinates(source, "item", digits)
    body = Body(source, bound)
    lines += [f"if ({past}) return;"] * bool(past) + _statements(
        nest, body, Accesses(body, join=nest.specialised and not source.target.general)
    )
    source.function("void", "unit", "const idx item", lines)


def define_staging_unit(source: SourceWriter, nest: Nest, digits: Sequence[Digit], corners: Sequence[Expr]) -> None:
    """One work-item's share of filling a local tile, for `sectors`. `corners` stand for the box's place."""
    lines, bound, _ = coordinates(source, "item", digits)
    body = Body(source, bound | {corner: f"corners[{axis}]" for axis, corner in enumerate(corners)})
    lines += _statements(nest, body, Accesses(body, join=True))
    source.function("void", "unit", "const idx item, const idx *corners, __local TARGET_TYPE *staged", lines)


class RowFunctions:
    """Those of `rows`. `piece` runs over the pieces of a row, and is among the loops that `digits` make up.
    `down`, if any, runs inside a piece."""

    _parameters = "const idx piece, const idx y"

    def __init__(
        self, source: SourceWriter, lane: Variable, down: Variable | None, piece: Variable, digits: Sequence[Digit]
    ) -> None:
        self._source = source
        self._lines, bound, past = coordinates(source, "piece", digits)
        self._bound = {**bound, lane: "x"} | ({down: "y"} if down else {})
        names = (parameter.split()[-1].lstrip("*") for parameter in self._parameters.split(","))
        source.define_text(ROW_PARAMETERS=self._parameters, ROW_ARGUMENTS=", ".join(names))
        start = f"return {past or 'false'} ? ROW_LENGTH : {bound[piece]} * PIECE_LENGTH;"
        source.function("idx", "piece_start", "const idx piece", [*self._lines, start])

    def _joined(self, bodies: Sequence[list[str]]) -> list[str]:
        (body,) = bodies
        return [*self._lines, *body]

    def define_one(self, *nests: Nest, seldom: bool) -> None:
        bodies = [_statements(nest, Body(self._source, self._bound)) for nest in nests]
        # Intel's compiler can crash on what it would hoist from two long functions at once.
        inline = not seldom or sum(map(len, bodies)) < _LONG_FUNCTION
        self._source.function("void", "one", "ROW_PARAMETERS, idx x", self._joined(bodies), inline)

    def define_many(self, *ways: Vectors, width: int, count: int = 1) -> None:
        """One iteration of a nest's first loop stores `count` vectors of each row."""
        bodies, advance = [], f"x += {(count - 1) * width};" if count > 1 else ""
        for nest, streams, ahead in ways:
            body = Body(self._source, self._bound | {nest.loops[0]: "x"}, nest.loops[0], width)
            Emitter(body, Accesses(body, stream=streams, ahead=ahead)).stretch(nest, advance)
            bodies.append(body.lines)
        self._source.function("idx", "many", "ROW_PARAMETERS, idx x, const idx last", self._joined(bodies))


class LineFunctions(RowFunctions):
    """Those of `lines`. `one` and `many` each take two nests: that which fills a line, and that which mixes lines."""

    _parameters = "const idx piece, const idx y, const bool fills, __local ELEMENT *staged, const int4 slots"

    def _joined(self, bodies: Sequence[list[str]]) -> list[str]:
        filling, mixing = ([f"    {line}" for line in body] for body in bodies)
        return [*self._lines, "if (fills) {", *filling, "} else {", *mixing, "}"]

    def define_lines(
        self, row: Variable, slots: Sequence[Variable], band: Variable, taps: Sequence[Index], condition: Expr
    ) -> None:
        """Where a band starts, and the source's rows that a row mixes. It mixes none unless `condition` holds."""
        start = f"return {self._bound[band]} * BAND_HEIGHT;"
        self._source.function("idx", "band_start", "const idx piece", [*self._lines, start])
        body = Body(self._source, self._bound)
        Emitter(body).write([condition])
        body.line(f"if (!{body.name(condition)}) return 0;")
        Emitter(body).write(taps)
        ending = [*(f"wanted[{at}] = {body.name(tap)};" for at, tap in enumerate(taps)), "return TAPS;"]
        parameters = "const idx piece, const idx y, idx *wanted"
        self._source.function("int", "lines_of", parameters, [*self._lines, *body.lines, *ending])
        self._bound |= {row: "y"} | {slot: f"slots.s{at}" for at, slot in enumerate(slots)}
