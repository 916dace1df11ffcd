"""Writes expressions as OpenCL C, for one element or for a vector of them along one loop."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import cast

from clflow.compiler.access import Accesses, grouped
from clflow.compiler.predicates import without_branches
from clflow.compiler.source import Source
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr, breathe, make, walk
from clflow.ir.index import Index, Terms

_MASKS = {"uchar": "char", "ushort": "short", "ulong": "long", "double": "long"}


def _literal(value: int, type: str) -> str:
    if type in ("float", "double"):
        return float(value).hex() + "f" * (type == "float")
    return f"({type})({value}{'UL' if value >= 1 << 63 else 'L' if abs(value) >= 1 << 31 else ''})"


class Body:
    """The statements of one function.

    With a `lane`, every expression that depends on it is a vector of `width`, and conditions stay scalar:
    the function returns false where one differs among the lanes. The options are to `join` neighbouring
    accesses into aligned words, to `stream` stores past the cache, to keep the code `straight`, with no branches,
    and to prefetch for the next turn of the loop `rows`.
    """

    def __init__(
        self,
        source: Source,
        bound: Mapping[Expr, str],
        lane: Expr | None = None,
        width: int = 1,
        *,
        join: bool = False,
        stream: bool = False,
        straight: bool = False,
        rows: Expr | None = None,
    ) -> None:
        self.source, self.lane, self.width = source, lane, width
        self.lines: list[str] = []
        self._names: ChainMap[Hashable, str] = ChainMap(dict(bound.items()))
        self._accesses = Accesses(self, join, stream, rows)
        self._straight = straight
        self._count = 0
        # The variables of the sums that are written as loops.
        self.taps: set[Expr] = set()

    def varies(self, expr: Expr) -> bool:
        return self.lane in expr.variables

    def line(self, text: str) -> None:
        self.lines.append("    " * (len(self._names.maps) - 1) + text)

    def declare(self, type: str, text: str, vector: bool = False, qualifier: str = "const ") -> str:
        breathe()
        self._count += 1
        self.line(f"{qualifier}{self.ctype(type, vector)} v{self._count} = {text};")
        return f"v{self._count}"

    def ctype(self, type: str, vector: bool) -> str:
        return f"{self.source.idx if type == 'idx' else type}{self.width}" if vector else type

    def name(self, expr: Expr, vector: bool = False) -> str:
        """An expression that has been written, widened if a vector is wanted and it is not one."""
        name = self._names[expr]
        if expr is self.lane and vector:
            return f"({name} + ({self.ctype('idx', True)})({', '.join(map(str, range(self.width)))}))"
        return f"({self.ctype(expr.type, True)})({name})" if vector and not self.varies(expr) else name

    def bind(self, expr: Expr, name: str) -> None:
        self._names[expr] = name

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{")
        self._names = self._names.new_child()
        yield
        self._names = self._names.parents
        self.line("}")

    def sum_of(self, terms: Terms, owner: Hashable = None, vector: bool = False) -> str:
        """The sum of some terms. As a scalar, it is the sum in the first lane."""
        key = (terms, owner, vector)
        if key not in self._names:
            parts = []
            for at, (atom, factor) in enumerate(terms):
                # A multiplication is as cheap as an addition, except across a CPU's vector.
                known = vector and abs(factor) <= 4
                parts.append(
                    f"{self.name(atom, vector)} * {factor if known else self.source.scalar((terms, owner, at), factor)}"
                )
            self._names[key] = self.declare("idx", " + ".join(parts) or "0", vector)
        return self._names[key]

    def split(self, index: Index) -> tuple[Terms, Terms, int]:
        """The terms that are equal in all lanes or step evenly, the other terms, and that step."""
        uneven = tuple(term for term in index.terms if self.varies(term[0]) and term[0] is not self.lane)
        even = tuple(term for term in index.terms if term not in uneven)
        return even, uneven, index.stride(self.lane) if self.lane else 0

    def first_lane(self, index: Index, owner: Hashable = None) -> str:
        return f"{self.sum_of(index.terms, owner)} + {self.source.scalar((index, owner), index.constant)}"

    def stores(self, stores: Sequence[Expr]) -> None:
        """Every value is computed before any is stored, which keeps all the reads in flight together."""
        guarded = without_branches(stores) if self._straight else None
        if guarded:
            # Addresses are safe to work out whatever the guards say, and most of each is shared.
            reads = [expr for expr in walk(stores) if expr.op in ("load", "texel")]
            self.write(operand for read in reads for operand in self._operands(read))
            self._accesses.share_pointers([read for read in reads if read.op == "load"])
        guarded = guarded or [_guard_values(store) for store in stores]
        self.write(guarded)
        for guard, group in grouped(guarded, lambda store: store.args[0]).items():
            if guard is values.TRUE:
                self._accesses.store(group)
            else:
                with self.block(f"if ({self._names[guard]})"):
                    self._accesses.store(group)

    def _operands(self, expr: Expr) -> Iterable[Expr]:
        """What must be written before `expr`, whichever way its conditions go."""
        if expr.op == "select":
            found: Sequence[Expr] = expr.args[:1]
            known = self._names.get(("holds", expr.args[0]))
            found = [expr.args[1 if known == "true" else 2]] if known else found
        elif expr.op == "sum":
            found = expr.args[:1]
        elif expr.op in ("load", "within"):
            found = expr.args[0].args
        elif expr.op == "store":
            found = [expr.args[0], *expr.args[1].args, expr.args[2]]
        else:
            found = expr.args
        return [operand for operand in found if operand not in self._names]

    def _pending(self, roots: Iterable[Expr]) -> list[Expr]:
        return list(walk((root for root in roots if root not in self._names), self._operands))

    def write(self, roots: Iterable[Expr]) -> None:
        pending = self._pending(roots)
        groups = grouped(pending, _group_key)
        for expr in pending:
            if expr in self._names or expr.type == "void":
                continue
            group = [member for member in groups[_group_key(expr)] if member not in self._names]
            if expr.op == "load":
                self._accesses.load(group)
            elif expr.op == "sum":
                self._sums(group)
            elif expr.op != "select":
                self.bind(expr, self._plain(expr))
            elif known := self._names.get(("holds", expr.args[0])):
                chosen = self.name(expr.args[1 if known == "true" else 2], self.varies(expr))
                self.bind(expr, self.declare(expr.type, chosen, self.varies(expr)))
            else:
                self._branches(group)

    def _results(self, group: Sequence[Expr]) -> list[str]:
        return [self.declare(expr.type, "0", self.varies(expr), qualifier="") for expr in group]

    def _branches(self, selects: list[Expr]) -> None:
        """Selects on one condition share one `if`, and so share whatever their sides have in common."""
        condition, results = selects[0].args[0], self._results(selects)
        for side, opening in ((1, f"if ({self._names[condition]})"), (2, "else")):
            with self.block(opening):
                self._names["holds", condition] = "true" if side == 1 else "false"
                self.write(select.args[side] for select in selects)
                for result, select in zip(results, selects):
                    self.line(f"{result} = {self.name(select.args[side], self.varies(select))};")
        self._names.update(zip(selects, results))

    def _sums(self, sums: list[Expr]) -> None:
        count, tap = sums[0].args[:2]
        results = self._results(sums)
        name = f"{results[0]}_tap"
        with self.block(f"for (idx {name} = 0; {name} < {self._names[count]}; {name}++)"):
            self.bind(tap, name)
            self.taps.add(tap)
            self.write(total.args[2] for total in sums)
            for result, total in zip(results, sums):
                self.line(f"{result} += {self.name(total.args[2], self.varies(total))};")
        self._names.update(zip(sums, results))

    def _plain(self, expr: Expr) -> str:
        if expr.op == "truth":
            return "true" if expr.data else "false"
        if expr.op == "literal":
            return _literal(expr.data, expr.type)
        if expr.op == "parameter":
            return self.source.scalar(expr, expr.data, expr.type)
        if expr.op == "within":
            return self._within(expr)
        if expr.op == "every":
            return self.declare("bool", " & ".join(self._names[part] for part in expr.args))
        vector = self.varies(expr)
        text = self._linear(expr, vector) if isinstance(expr, Index) else self._operation(expr, vector)
        return self.declare(expr.type, text, vector)

    def _linear(self, index: Index, vector: bool) -> str:
        if not vector:
            return self.first_lane(index)
        varying = tuple(term for term in index.terms if self.varies(term[0]))
        return f"{self.sum_of(varying, vector=True)} + ({self.first_lane(index - ix.linear(varying), index)})"

    def _operation(self, expr: Expr, vector: bool) -> str:
        args = [self.name(arg, vector) for arg in expr.args]
        ctype, width = self.ctype(expr.type, vector), str(self.width) if vector else ""
        match expr.op:
            case "apply":
                return cast(str, expr.data).format(*args, T=ctype, N=width)
            case "quotient" | "remainder":
                return self._division(expr, args[0], width)
            case "clamp":
                return f"MIN(MAX({args[0]}, ({ctype})(0)), ({ctype})({self.source.scalar(expr, expr.data[0] - 1)}))"
            case "magnitude":
                return f"MAX({args[0]}, -{args[0]})"
            case "position":
                return f"convert_{self.source.idx}{width}({args[0]})"
            case "texel":
                return f"read_imagef({self.source.pointer(expr.data)}, exact, (int2)((int){args[0]}, (int){args[1]}))"
            case "lane":
                return f"{args[0]}.s{expr.data}"
        assert expr.op == "choose", expr.op
        mask = f"convert_{_MASKS.get(expr.type, 'int')}{width}" if vector else ""
        tests = [f"{mask}({args[0]} == {at}) ? {option} : " for at, option in enumerate(args[1:-1])]
        return "".join(tests) + args[-1]

    def _division(self, expr: Expr, dividend: str, width: str) -> str:
        (divisor, baked), key = expr.data, (expr.args[0], expr.data)
        if baked and divisor & (divisor - 1) == 0:
            return (
                f"{dividend} >> {divisor.bit_length() - 1}" if expr.op == "quotient" else f"{dividend} & {divisor - 1}"
            )
        quotient = self.source.quotient(key, dividend, divisor, width)
        return (
            quotient
            if expr.op == "quotient"
            else f"{dividend} - {quotient} * {self.source.scalar((key, 'divisor'), divisor)}"
        )

    def _within(self, expr: Expr) -> str:
        index, size = cast(Index, expr.args[0]), self.source.scalar(_limit_key(expr), expr.data[0])
        if not self.varies(expr):
            return self.declare("bool", f"(uidx)({self.first_lane(index, 'within')}) < (uidx){size}")
        _, uneven, step = self.split(index)
        if uneven:
            at = self.declare("idx", self._linear(index, True), True)
            inside = self.declare("bool", f"all({at} >= 0 && {at} < {size})")
            self.line(f"if (!{inside} && any({at} >= 0 && {at} < {size})) return false;")
            return inside
        first, reach = self.declare("idx", self.first_lane(index, "within")), step * (self.width - 1)
        span = self.source.scalar((expr, "reach"), abs(reach))
        low, high = (first, f"{first} + {span}") if reach > 0 else (f"{first} - {span}", first)
        inside = self.declare("bool", f"{low} >= 0 && {high} < {size}")
        self.line(f"if (!{inside} && {high} >= 0 && {low} < {size}) return false;")
        return inside


def _group_key(expr: Expr) -> Hashable:
    if expr.op == "load":
        return expr.data, cast(Index, expr.args[0]).terms
    return (expr.op, *expr.args[: 1 if expr.op == "select" else 2]) if expr.op in ("select", "sum") else expr


def _guard_values(store: Expr) -> Expr:
    """A store whose values are not even computed unless its guard holds."""
    at = 2 if store.op == "store" else 3
    guarded = [values.select(store.args[0], value, values.literal(0, value.type)) for value in store.args[at:]]
    return make(store.op, store.type, *store.args[:at], *guarded, data=store.data)


def _limit_key(within: Expr) -> Hashable:
    return cast(Index, within.args[0]).terms, within.data
