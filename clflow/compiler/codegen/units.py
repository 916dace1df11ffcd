"""Writes the functions through which the `direct`, `rows` and `sectors` skeletons reach a nest."""

from __future__ import annotations

from collections.abc import Sequence

from clflow.compiler.codegen.access import Accesses
from clflow.compiler.codegen.body import Body
from clflow.compiler.codegen.emit import Emitter
from clflow.compiler.codegen.prefetches import Ahead
from clflow.compiler.codegen.source import SourceWriter
from clflow.compiler.nest import Digit, Nest
from clflow.ir.expr import Expr
from clflow.ir.index import Variable

_PLACE = "const idx piece, const idx y, idx x"
_LONG_FUNCTION = 250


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

    def __init__(
        self, source: SourceWriter, lane: Variable, down: Variable | None, piece: Variable, digits: Sequence[Digit]
    ) -> None:
        self._source = source
        self._lines, bound, past = coordinates(source, "piece", digits)
        self._bound = {**bound, lane: "x"} | ({down: "y"} if down else {})
        start = f"return {past or 'false'} ? ROW_LENGTH : {bound[piece]} * PIECE_LENGTH;"
        source.function("idx", "piece_start", "const idx piece", [*self._lines, start])

    def define_one(self, nest: Nest, seldom: bool) -> None:
        lines = _statements(nest, Body(self._source, self._bound))
        # Intel's compiler can crash on what it would hoist from two long functions at once.
        inline = not seldom or len(lines) < _LONG_FUNCTION
        self._source.function("void", "one", _PLACE, [*self._lines, *lines], inline)

    def define_many(self, nest: Nest, width: int, count: int, stream: bool, ahead: Ahead) -> None:
        """One iteration of this nest's first loop stores `count` vectors of each row."""
        body = Body(self._source, self._bound | {nest.loops[0]: "x"}, nest.loops[0], width)
        advance = f"x += {(count - 1) * width};" if count > 1 else ""
        Emitter(body, Accesses(body, stream=stream, ahead=ahead)).stretch(nest, advance)
        self._source.function("idx", "many", f"{_PLACE}, const idx last", [*self._lines, *body.lines])
