"""Writes expressions as OpenCL C, for one element or for a vector of them along one loop."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import cast

from clflow.compiler.codegen import spelling
from clflow.compiler.codegen.access import Accesses
from clflow.compiler.codegen.body import Body, Wide
from clflow.compiler.codegen.prefetches import scatters
from clflow.compiler.nest import Nest, grouped
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.access import PixelLane, Read, Write
from clflow.ir.expr import Expr, walk
from clflow.ir.index import Clamp, Division, Index
from clflow.ir.ops import Op
from clflow.ir.tables import Position, TableEntry
from clflow.ir.types import FLOATS, SIGNED, Type
from clflow.ir.values import Constant, Fold, Within


class Emitter:
    def __init__(self, body: Body, accesses: Accesses | None = None) -> None:
        self._body, self._source, self._accesses = body, body.source, accesses or Accesses(body)
        # For each condition whose branch is being written, which side of its selects that is.
        self._sides: dict[Expr, int] = {}

    def stores(self, nest: Nest) -> None:
        """Every value is computed before any is stored, which keeps all the reads in flight together."""
        if nest.straight:
            # Addresses are safe to work out whatever the guards say, and most of each is shared.
            reads = [expr for expr in nest.expressions if isinstance(expr, Read)]
            self.write(operand for read in reads for operand in self._operands(read))
            self._accesses.share_pointers([read for read in reads if read.op is Op.LOAD])
        self.write(nest.stores)
        for guard, group in grouped(nest.stores, lambda store: store.guard).items():
            if guard is values.TRUE:
                self._accesses.store(group)
            else:
                with self._body.block(f"if ({self._body.names[guard]})"):
                    self._accesses.store(group)

    def stretch(self, nest: Nest, advance: str = "") -> None:
        """A loop that stores a vector, and more up to the one that starts at `last`. `advance` ends each iteration.

        Tests that step evenly along the row are made once, and the loop ends where an answer would change.
        Where one condition chooses all the values, as at a border, each side of it has a loop of its own. A compiler
        will not move what a row has in common, such as its taps, out of a loop that only sometimes needs it.
        """
        body = self._body
        stop = body.declare(Type.INDEX, "last", qualifier="")
        for test in (expr for expr in nest.expressions if isinstance(expr, Within) and nest.steps_evenly(expr.index)):
            self.write(test.index.args)
            until = self._holds_until(test)
            if test.op is Op.WITHIN:
                body.line(f"if ({until} < {body.names[body.lane]}) return {until};")
            self.write([test])
            body.line(f"{stop} = MIN({stop}, {until});")
        condition, *others = {own.args[0] if own.op is Op.SELECT else None for at in nest.stores for own in at.values}
        if condition is None or others:
            self._loop(nest, advance, stop)
            return
        if any(test.op is Op.ALL_WITHIN and scatters(body, cast(Within, test).index) for test in walk([condition])):
            # A loop for each side would work a warp's coordinates out twice.
            self._loop(nest, advance, stop, early=self._early(nest, condition))
            return
        holds = body.declare(Type.BOOL, "false", qualifier="")
        with body.block():
            self.write([condition])
            body.line(f"{holds} = {body.names[condition]};")
        for side, opening in ((1, f"if ({holds})"), (2, "else")):
            with body.block(opening):
                self._loop(nest, advance, stop, (condition, side))

    def _early(self, nest: Nest, condition: Expr) -> list[Expr]:
        """What leads to a test of the lanes' positions and is used again, if it is safe to work out for any vector."""
        found = dict.fromkeys(expr for expr in walk([condition]) if self._body.varies(expr))
        if any(isinstance(expr, Read | Fold) or expr.op is Op.WITHIN for expr in found):
            return []
        used = {arg for expr in nest.expressions if expr not in found for arg in expr.args}
        return [expr for expr in found if expr in used and expr.type is not Type.INDEX]

    def _work_out(self, kept: Mapping[Expr, str], place: str) -> None:
        """Give these variables their values for the vector at `place`."""
        body = self._body
        if not kept:
            return
        with body.block():
            body.names[body.lane] = place
            self.write(kept)
            for expr, name in kept.items():
                body.line(f"{name} = {body.names[expr]};")

    def _holds_until(self, test: Within) -> str:
        """The start of the last vector in this row whose lanes all give the answer that the present first lane does."""
        body, step = self._body, test.index.stride(cast(Expr, self._body.lane))
        first, size = body.first_lane(test.index, "within"), self._size_of(test)
        # How far the first lane has come, counted from the border that it meets first.
        come = body.declare(Type.INDEX, first if step > 0 else f"{size} - 1 - ({first})")
        room = f"({come} < 0 ? -1 : {size} - 1) - {come}"
        until = f"{body.names[body.lane]} + ({room}) / {abs(step)} - {body.width - 1}"
        return body.declare(Type.INDEX, f"{come} < {size} ? {until} : MAX({body.names[body.lane]}, last)")

    def _loop(
        self, nest: Nest, advance: str, stop: str, branch: tuple[Expr, int] | None = None, early: Sequence[Expr] = ()
    ) -> None:
        """`early` values are worked out one iteration ahead, so that the loads need not wait for them."""
        body, lane = self._body, self._body.names[self._body.lane]
        # Volatile, or a compiler moves their arithmetic back to where they are used.
        kept = {expr: self._copy(expr, "0", "volatile ") for expr in early}
        self._work_out(kept, lane)
        body.line("#pragma unroll 1")
        with body.block("for (;;)"):
            # The blocks keep what is known of one vector from being used for the next.
            with body.block():
                present = {expr: self._copy(expr, name) for expr, name in kept.items()}
                self._work_out(kept, f"({lane} + {body.width})")
                body.names.update(present.items())
                self._sides = dict([branch] if branch else [])
                self.stores(nest)
                self._sides = {}
            body.line(f"{lane} += {body.width}; {advance}".rstrip())
            body.give_up_if(f"{lane} > {stop}")
            if branch:
                with body.block():
                    self.write(branch[:1])
                    body.give_up_if("!" * (branch[1] == 1) + body.names[branch[0]])

    def _operands(self, expr: Expr) -> Iterable[Expr]:
        """What must be written before `expr`, whichever way its conditions go."""
        found: Sequence[Expr] = expr.args
        if expr.op is Op.SELECT:
            found = [found[self._sides.get(found[0], 0)]]
        elif isinstance(expr, Fold):
            found = found[:1]
        elif expr.op is Op.BORDERED:
            found = found[1:]
        elif expr.op in (Op.LOAD, Op.WITHIN, Op.ALL_WITHIN):
            found = found[0].args
        elif isinstance(expr, Write) and expr.op is Op.STORE:
            found = [expr.guard, *expr.offset.args, *expr.values]
        return [operand for operand in found if operand not in self._body.names]

    def write(self, roots: Iterable[Expr]) -> None:
        body = self._body
        pending = list(walk((root for root in roots if root not in body.names), self._operands))
        groups = grouped(pending, _group_key)
        for expr in pending:
            if expr in body.names or expr.type is Type.VOID:
                continue
            group = [member for member in groups[_group_key(expr)] if member not in body.names]
            if expr.op is Op.LOAD:
                self._accesses.load(cast("list[Read]", group))
            elif isinstance(expr, Fold):
                self._folds(cast("list[Fold]", group))
            elif expr.op is not Op.SELECT:
                body.names[expr] = self._plain(expr)
            elif side := self._sides.get(expr.args[0]):
                vector = body.varies(expr)
                body.names[expr] = body.declare(expr.type, body.name(expr.args[side], vector), vector)
            else:
                self._branches(group)

    def _results(self, group: Sequence[Expr]) -> list[str]:
        return [self._copy(expr, "0", "") for expr in group]

    def _copy(self, expr: Expr, text: str, qualifier: str = "const ") -> str:
        return self._body.declare(expr.type, text, self._body.varies(expr) and expr.type is not Type.BOOL, qualifier)

    def _branches(self, selects: list[Expr]) -> None:
        """Selects on one condition share one `if`, and so share whatever their sides have in common."""
        body, condition, results = self._body, selects[0].args[0], self._results(selects)
        for side, opening in ((1, f"if ({body.names[condition]})"), (2, "else")):
            with body.block(opening):
                self._sides[condition] = side
                self.write(select.args[side] for select in selects)
                for result, select in zip(results, selects):
                    body.line(f"{result} = {body.name(select.args[side], body.varies(select))};")
        del self._sides[condition]
        body.names.update(zip(selects, results))

    def _folds(self, folds: list[Fold]) -> None:
        body, results = self._body, self._results(folds)
        name = f"{results[0]}_tap"
        # A compiler dare not move a table's entry out of the loop itself, nor then the sums that follow from it.
        inside = walk((fold.term for fold in folds if fold.term not in body.names), self._operands)
        self.write([expr for expr in inside if isinstance(expr, TableEntry) and folds[0].tap not in expr.variables])
        # An extreme starts from the far end of its type, which any term equals or beats.
        bests = {
            fold: body.declare(fold.term.type, spelling.far_end(fold.op, fold.term.type), body.varies(fold), "")
            for fold in folds
            if fold.op is not Op.SUM
        }
        if any(fold.op is Op.SUM and fold.type in FLOATS for fold in folds):
            body.line("IN_ORDER")
        with body.block(f"for (idx {name} = 0; {name} < {body.names[folds[0].index]}; {name}++)"):
            body.names[folds[0].tap] = name
            body.taps.add(folds[0].tap)
            self.write(fold.term for fold in folds)
            for result, fold in zip(results, folds):
                vector = body.varies(fold)
                term = body.name(fold.term, vector)
                if fold.op is Op.SUM:
                    body.line(f"{result} += {term};")
                    continue
                best, beats = bests[fold], spelling.beats(fold.op, fold.term.type, term, bests[fold])
                if fold.op in (Op.ARGMIN, Op.ARGMAX):
                    tap = f"({body.ctype(fold.type, vector)})(({body.ctype(fold.type, False)}){name})"
                    body.line(f"{result} = {beats} ? {tap} : {result};")
                body.line(f"{best} = {beats} ? {term} : {best};")
        body.names.update(zip(folds, results))
        body.names.update({fold: best for fold, best in bests.items() if fold.op in (Op.MINIMUM, Op.MAXIMUM)})

    def _plain(self, expr: Expr) -> str:
        body, vector = self._body, self._body.varies(expr)
        match expr:
            case Constant(op=Op.LITERAL):
                return spelling.literal(expr.value, expr.type)
            case Constant():
                return self._source.scalar(expr, expr.bits, expr.type)
            case Expr(op=Op.UNIT):
                return "1"
            case Expr(op=Op.BORDERED):
                return body.name(expr.args[1], vector)
            case Within():
                return self._within(expr)
            case Index():
                return body.declare(expr.type, self._linear(expr, vector), vector)
            case Expr(op=Op.EVERY | Op.ANY):
                joint = " & " if expr.op is Op.EVERY else " | "
                return body.declare(Type.BOOL, joint.join(body.names[part] for part in expr.args))
        return body.declare(expr.type, self._operation(expr, vector), vector)

    def _linear(self, index: Index, vector: bool) -> str:
        body = self._body
        if not vector:
            return body.first_lane(index)
        varying = tuple(term for term in index.terms if body.varies(term[0]))
        return f"{body.sum_of(varying, vector=True)} + ({body.first_lane(index - ix.linear(varying), index)})"

    def _operation(self, expr: Expr, vector: bool) -> str:
        body, source = self._body, self._source
        args = [body.name(arg, vector) for arg in expr.args]
        ctype, width = body.ctype(expr.type, vector), str(body.width) if vector else ""
        match expr:
            case Division():
                return self._division(expr, args[0], width)
            case Clamp():
                return f"MIN(MAX({args[0]}, ({ctype})(0)), ({ctype})({source.scalar(expr, expr.size - 1)}))"
            case Position():
                signed = f"as_{body.ctype(Type.I32, vector)}({args[0]})"
                return f"convert_{body.ctype(source.index_type, vector)}({signed})"
            case Read():
                return f"read_imagef({source.pointer(expr.memory)}, exact, (int2)((int){args[0]}, (int){args[1]}))"
            case PixelLane():
                return f"{args[0]}.s{expr.number}"
            case Expr(op=Op.CHOOSE):
                if all(Wide(option) in body.names for option in expr.args[1:]):
                    wide = self._choice(Type.I32, True, args[0], [body.names[Wide(each)] for each in expr.args[1:]])
                    body.names[Wide(expr)] = body.declare(Type.I32, wide, True)
                return self._choice(expr.type, vector, args[0], args[1:])
            case Expr(op=Op.CONVERT) if expr.type.dtype.itemsize >= 4:
                args = [body.names.get(Wide(expr.args[0]), args[0])]
        if expr.type is Type.F64 and expr.op in spelling.OF_DOUBLES:
            return spelling.OF_DOUBLES[expr.op].format(*args)
        if expr.type is Type.F32 and width in ("8", "16") and expr.op in spelling.OF_WIDE_FLOATS:
            source.include("instructions")
            return spelling.OF_WIDE_FLOATS[expr.op].format(*args, N=width)
        if width == "16" and expr.op in spelling.OF_HALVES:
            source.include("halves")
            return f"{spelling.OF_HALVES[expr.op]}({', '.join(args)})"
        source.provide(expr.op, width)
        return spelling.TEMPLATES[expr.op].format(*args, T=ctype, N=width)

    def _choice(self, type: Type, vector: bool, number: str, options: Sequence[str]) -> str:
        mask = f"convert_{self._body.ctype(SIGNED[type.dtype.itemsize], True)}" if vector else ""
        return (
            "".join(f"{mask}({number} == {at}) ? {option} : " for at, option in enumerate(options[:-1])) + options[-1]
        )

    def _division(self, expr: Division, dividend: str, width: str) -> str:
        divisor, key, source = expr.divisor, (expr.index, expr.divisor, expr.baked), self._source
        if expr.baked and divisor & (divisor - 1) == 0:
            shift, mask = divisor.bit_length() - 1, divisor - 1
            return f"{dividend} >> {shift}" if expr.op is Op.QUOTIENT else f"{dividend} & {mask}"
        quotient = source.quotient(key, dividend, divisor, width)
        if expr.op is Op.QUOTIENT:
            return quotient
        return f"{dividend} - {quotient} * {source.scalar((key, 'divisor'), divisor)}"

    def _size_of(self, test: Within) -> str:
        return self._source.scalar((test.index.terms, test.size, test.always), test.size)

    def _within(self, expr: Within) -> str:
        body, index, size = self._body, expr.index, self._size_of(expr)
        if not body.varies(expr):
            return body.declare(Type.BOOL, f"(uidx)({body.first_lane(index, 'within')}) < (uidx){size}")
        _, uneven, step = body.split(index)
        if uneven:
            at = body.declare(Type.INDEX, self._linear(index, True), True)
            inside = body.declare(Type.BOOL, f"all({at} >= 0 && {at} < {size})")
            if expr.op is Op.WITHIN:
                body.give_up_if(f"!{inside} && any({at} >= 0 && {at} < {size})")
            return inside
        first, reach = body.declare(Type.INDEX, body.first_lane(index, "within")), step * (body.width - 1)
        span = self._source.scalar((expr, "reach"), abs(reach))
        low, high = (first, f"{first} + {span}") if reach > 0 else (f"{first} - {span}", first)
        inside = body.declare(Type.BOOL, f"{low} >= 0 && {high} < {size}")
        if expr.op is Op.WITHIN:
            body.give_up_if(f"!{inside} && {high} >= 0 && {low} < {size}")
        return inside


def _group_key(expr: Expr) -> Hashable:
    if isinstance(expr, Read) and expr.op is Op.LOAD:
        return expr.memory, expr.offset.terms
    if isinstance(expr, Fold):
        return expr.index, expr.tap
    return (expr.op, expr.args[0]) if expr.op is Op.SELECT else expr
