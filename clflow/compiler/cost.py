"""Estimates how long a kernel takes, from the expression for one of its elements. Fusion is decided by this."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from clflow.compiler.growth import growth
from clflow.compiler.nest import SHORT
from clflow.compiler.target import CACHE_LINE
from clflow.ir import index as ix
from clflow.ir.access import Read
from clflow.ir.expr import Expr, walk
from clflow.ir.index import Bordered, Clamp, Division, Index, Variable
from clflow.ir.memory import Memory
from clflow.ir.ops import Op
from clflow.ir.sizes import roughly
from clflow.ir.symbols import example
from clflow.ir.tables import Position
from clflow.ir.values import Fold, Within


class Work(NamedTuple):
    """What a kernel does, or the time that one of each takes."""

    launches: int = 0
    bytes: int = 0
    # Arithmetic that differs along a row, and that which a whole row shares.
    arithmetic: int = 0
    shared: int = 0
    # Words that are read: side by side along a row, at places that grow along it, and anywhere.
    straight: int = 0
    near: int = 0
    scattered: int = 0
    # Tests whose answers may change anywhere in a row.
    branches: int = 0
    # Bytes that go through a transpose.
    transposed: int = 0
    # Words that such a kernel reads at places that it has to work out, which no skeleton for copies can take.
    crossed: int = 0


# Fitted to the kernels of benchmarks/suites/fusion.py: in picoseconds on a Zen 5 core, and in hundredths of one on an
# H100. They are small so that a batch's estimates, which are guards, fit 64 bits.
_TIMES = {
    "cpu": Work(5 * 10**6, 16, 6, 0, 6, 120, 300, 210, 100, 35),
    "gpu": Work(4 * 10**8, 20, 4, 11, 50, 70, 70, 9, 70, 700),
}
# In units of an addition.
_ARITHMETIC = {
    **dict.fromkeys((Op.REINTERPRET, Op.CHOOSE, Op.SELECT, Op.LITERAL, Op.PARAMETER, Op.VARIABLE, Op.UNIT), 0),
    **dict.fromkeys((Op.QUOTIENT, Op.REMAINDER, Op.DIVIDE, Op.SQRT, Op.TO_HALF, Op.FROM_HALF), 6),
    **dict.fromkeys((Op.EXP, Op.LOG, Op.TANH, Op.POWER, Op.FMOD, Op.WHOLE_DIVIDE), 30),
}
# What a loop is taken to run for if data decides that.
_USUAL_TAPS = 4
# Counts are kept in whole numbers, as sizes may be symbols. This many make one.
_PARTS = 16


def _share(condition: Expr) -> float:
    """About how often a condition holds."""
    if isinstance(condition, Within):
        return min(float(example(condition.size) / (example(condition.index.high - condition.index.low) + 1)), 1)
    return math.prod(map(_share, condition.args)) if condition.op is Op.EVERY else 1


def _shares(expressions: Sequence[Expr]) -> dict[Expr, float]:
    """For each expression, the share of the elements that need it."""
    shares = {expressions[-1]: 1.0}
    for expr in reversed(expressions):
        holds = _share(expr.args[0]) if expr.op is Op.SELECT else None
        for arg, part in zip(expr.args, [1] * len(expr.args) if holds is None else (1, holds, 1 - holds)):
            shares[arg] = max(shares.get(arg, 0), shares[expr] * part)
    return shares


def _sharers(expressions: Sequence[Expr], loops: Sequence[Variable]) -> Iterator[int]:
    """For each expression, how many neighbours have it in common, as four pixels have the work on a chroma sample."""
    directly: dict[Expr, frozenset[Expr]] = {}
    for expr in expressions:
        halves = isinstance(expr, Division) and expr.op is Op.QUOTIENT and expr.baked and {*expr.index.args} <= {*loops}
        below = (directly[arg] for arg in expr.args if not halves)
        directly[expr] = frozenset([expr] if expr in loops else ()).union(*below)
        yield 1 << len(expr.variables.intersection(loops) - directly[expr])


def _step(read: Read, loop: Variable) -> int:
    factors = (abs(roughly(factor)) for atom, factor in read.offset.terms if loop in atom.variables)
    return sum(factors) * read.memory.itemsize


def _lane(loops: Sequence[Variable], reads: Iterable[Read]) -> Variable:
    """The loop that neighbouring lanes follow: the target's fastest, unless the source lies across that."""
    tensors = [read for read in reads if read.memory.holds_tensor]
    steps = {loop: max((_step(read, loop) for read in tensors), default=0) for loop in loops}
    along = (loop for loop in loops if 0 < steps[loop] <= 16)
    return loops[0] if steps[loops[0]] <= CACHE_LINE else next(along, loops[0])


def _is_even(part: Expr, lane: Variable, in_pairs: bool = False) -> bool:
    """Whether lanes step evenly through it: inside a border, or in pairs that share a chroma sample.

    It cannot be both, as a loop is not split into pairs through a border.
    """
    if isinstance(part, Index):
        return all(_is_even(atom, lane, in_pairs) for atom in part.args if lane in atom.variables)
    if isinstance(part, Bordered | Clamp):
        return not in_pairs and _is_even(part.index, lane)
    if isinstance(part, Division) and part.baked:
        return _is_even(part.index, lane, in_pairs=part.op is Op.QUOTIENT)
    return part is lane


def _run_of(read: Read, short: Container[Expr], lane: Variable) -> Hashable:
    """What reads that are fetched together have in common. So are the chroma samples of neighbouring taps."""
    terms = ((atom, factor) for atom, factor in read.offset.terms if atom not in short)
    return tuple(
        (atom.index.terms if isinstance(atom, Division) and lane in atom.variables else atom, by) for atom, by in terms
    )


def _kind(offset: Index, lane: Variable, itemsize: int) -> str:
    along = [(atom, factor) for atom, factor in offset.terms if lane in atom.variables]
    if not along:
        return "shared"
    if sum(abs(roughly(factor)) for _, factor in along) * itemsize > CACHE_LINE:
        return "scattered"
    if _is_even(offset, lane):
        return "straight"
    return "scattered" if growth(ix.linear(along), lane, 1) is None else "near"


def work(value: Expr, loops: Sequence[Variable], itemsize: int, bytes_read: int) -> Work:
    """Of the kernel that stores `value` for all of `loops`, fastest first. It may read up to `bytes_read`."""
    expressions = list(walk([value]))
    long = [loop for loop in loops if roughly(loop.extent) > SHORT] or [ix.variable(1)]
    lane, shares = _lane(long, (expr for expr in expressions if isinstance(expr, Read))), _shares(expressions)
    # Short axes are unrolled, so what does not depend on one is done once for all its elements.
    short = {loop for loop in loops if loop not in long}
    taps = {
        expr.tap: _USUAL_TAPS if expr.index.args and ix.UNIT not in expr.index.args else expr.tap.extent
        for expr in expressions
        if isinstance(expr, Fold)
    }
    # By the loops of taps that they are in: counts, and for each run of neighbours that is read, its elements.
    counts: defaultdict[frozenset[Expr], Counter[str]] = defaultdict(Counter)
    runs: dict[tuple[frozenset[Expr], Memory, Hashable], tuple[Read, int]] = {}
    inside: dict[Expr, frozenset[Expr]] = {}
    for expr, sharers in zip(expressions, _sharers(expressions, long)):
        shares[expr] /= sharers
        own = frozenset([expr] if expr in taps else ()).union(*(inside[arg] for arg in expr.args))
        inside[expr] = own - {expr.tap} if isinstance(expr, Fold) else own
        copies = math.prod(loop.extent for loop in short & expr.variables)
        if isinstance(expr, Read):
            key = own, expr.memory, _run_of(expr, short, lane)
            runs[key] = expr, copies + runs.get(key, (expr, 0))[1]
        elif isinstance(expr, Within) and not _is_even(expr.index, lane):
            counts[own]["branches"] += round(_PARTS * shares[expr])
        elif not isinstance(expr, Index):
            kind = "arithmetic" if lane in expr.variables else "shared"
            counts[own][kind] += round(_PARTS * shares[expr] * copies * _ARITHMETIC.get(expr.op, 1))
    for (own, _, _), (read, elements) in runs.items():
        offset = read.offset
        words = math.ceil(elements * read.memory.itemsize / 4)
        count = round(_PARTS * shares[read] * words)
        counts[own][_kind(offset, lane, read.memory.itemsize)] += count
        if lane is not long[0] and any(isinstance(atom, Position | Bordered | Clamp) for atom in walk([offset])):
            counts[own]["crossed"] += count * read.memory.holds_tensor
    places, written = (math.prod(loop.extent for loop in each) for each in (long, loops))
    totals: Counter[str] = Counter()
    for own, parts in counts.items():
        for kind, count in parts.items():
            totals[kind] += count * math.prod(extent for tap, extent in taps.items() if tap in own)
    moved = Work(bytes=written * itemsize + bytes_read, transposed=written * (lane is not long[0]), launches=1)
    return Work(*(_PARTS * fixed + places * totals[kind] for kind, fixed in zip(Work._fields, moved)))


def time(work: Work, kind: str) -> int:
    """It is only for comparing kernels on one kind of device."""
    return sum(count * each for count, each in zip(work, _TIMES[kind]))
