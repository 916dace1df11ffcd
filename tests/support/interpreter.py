"""Evaluates expressions and nests in plain Python, by each op's definition and with no simplifying."""

import itertools
import operator

import numpy as np

from clflow.ir.ops import Op

_ARITHMETIC = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.BLEND: lambda a, p, b, q: a * p + b * q,
    Op.BLEND_FIXED: lambda a, p, b, q: min(max(a >> 20, 0), 255) * p + min(max(b >> 20, 0), 255) * q,
    Op.MIN: min,
    Op.MAX: max,
    Op.SHIFT_RIGHT: operator.rshift,
    Op.IF_EQUAL: lambda a, b, yes, no: yes if a == b else no,
    Op.IF_LESS: lambda a, b, yes, no: yes if a < b else no,
    Op.CONVERT: lambda a: a,
    Op.REINTERPRET: lambda a: a,
}
_OTHERS = {
    Op.LITERAL: lambda e: e.value,
    Op.PARAMETER: lambda e: e.value,
    Op.UNIT: lambda e: 1,
    Op.MAGNITUDE: lambda e, a: abs(a),
    Op.LOOKUP: lambda e, a: a - (a >> 31 << 32),
    Op.BORDERED: lambda e, index, anywhere: anywhere,
    Op.POSITION: lambda e, a: a,
    Op.EVERY: lambda e, *parts: all(parts),
    Op.ANY: lambda e, *parts: any(parts),
    Op.NOT: lambda e, a: not a,
    Op.PICK: lambda e, condition, yes, no: yes if condition else no,
    Op.CHOOSE: lambda e, at, *options: options[at],
}
# These have sizes of their own, which may be symbols.
_SIZED = {
    Op.LINEAR: lambda e, number, *atoms: e.constant + sum(map(operator.mul, atoms, map(number, e.factors))),
    Op.CLAMP: lambda e, number, a: min(max(a, 0), number(e.size) - 1),
    **dict.fromkeys((Op.WITHIN, Op.ALL_WITHIN), lambda e, number, a: 0 <= a < number(e.size)),
    # As in C, which truncates.
    Op.QUOTIENT: lambda e, number, a: int(a / number(e.divisor)),
    Op.REMAINDER: lambda e, number, a: a - int(a / number(e.divisor)) * number(e.divisor),
}


def evaluate(expr, variables, memories=None, number=int):
    """For whole numbers only. A read outside its memory fails. `number` gives the value of a symbol."""

    def of(inner):
        return evaluate(inner, variables, memories, number)

    if expr.op is Op.VARIABLE:
        return variables[expr]
    if expr.op is Op.SELECT:
        return of(expr.args[1 if of(expr.args[0]) else 2])
    if expr.op is Op.SUM:
        return sum(evaluate(expr.term, variables | {expr.tap: tap}, memories) for tap in range(of(expr.index)))
    args = [of(arg) for arg in expr.args]
    if expr.op is Op.LOAD:
        data = memories[expr.memory] if expr.memory.holds_tensor else expr.memory.table
        assert 0 <= args[0] < len(data), "a read lies outside its memory"
        return int(data[args[0]])
    if expr.op in _ARITHMETIC:
        return int(np.array(_ARITHMETIC[expr.op](*args)).astype(expr.type.dtype))
    return _SIZED[expr.op](expr, number, *args) if expr.op in _SIZED else _OTHERS[expr.op](expr, *args)


def iterations(loops):
    return [dict(zip(loops, each)) for each in itertools.product(*(range(loop.extent) for loop in loops))]


def stored(nest, memories):
    """What a nest writes, by offset. A value is evaluated only where its store's guard holds."""
    return {
        evaluate(store.offset, iteration): evaluate(store.values[0], iteration, memories)
        for iteration in iterations(nest.loops)
        for store in nest.stores
        if evaluate(store.guard, iteration)
    }
