"""Index arithmetic simplifies as it is built. None of that may change a value, or break a bound."""

import numpy as np
import pytest

from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import walk
from clflow.ir.ops import Op
from clflow.ir.rewrite import substitute
from clflow.ir.tables import Constants
from clflow.ir.types import Type
from tests.support.interpreter import evaluate, iterations


def random_index(rng, loops, depth):
    """An index, and a function in plain Python that gives its value."""
    if depth == 0:
        loop = loops[rng.integers(len(loops))]
        return ix.of(loop), lambda iteration: iteration[loop]
    (a, f), (b, g) = random_index(rng, loops, depth - 1), random_index(rng, loops, rng.integers(depth))
    k, n, baked = int(rng.integers(-6, 7)), int(rng.integers(1, 9)), bool(rng.integers(2))
    entries = rng.integers(-5, 20, n, np.int32)
    quotient, remainder = ix.divide(a, n, baked)
    options = [
        (a + b, lambda t: f(t) + g(t)),
        (a * n - b + k, lambda t: f(t) * n - g(t) + k),
        (k - a * k, lambda t: k - f(t) * k),
        (quotient, lambda t: f(t) // n),
        (remainder, lambda t: f(t) % n),
        (ix.dot([quotient, remainder, b], [n * k, k, 2], 3), lambda t: f(t) * k + 2 * g(t) + 3),
        (ix.clamp(a, n), lambda t: min(max(f(t), 0), n - 1)),
        (ix.magnitude(a + k), lambda t: abs(f(t) + k)),
        (Constants(entries).index(remainder), lambda t: int(entries[f(t) % n])),
    ]
    return options[rng.integers(len(options))]


@pytest.mark.parametrize("opaque", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_every_value_within_the_bounds(seed, opaque):
    rng = np.random.default_rng(seed)
    for _ in range(60):
        loops = [ix.variable(int(rng.integers(1, 7)), opaque) for _ in range(2)]
        (index, plain), size = random_index(rng, loops, 3), int(rng.integers(0, 12))
        inside = values.within(index, size)
        for iteration in iterations(loops):
            assert index.low <= evaluate(index, iteration) == plain(iteration) <= index.high
            assert evaluate(inside, iteration) == (0 <= plain(iteration) < size)


@pytest.mark.parametrize("seed", range(4))
def test_cutting_a_loop_in_two_keeps_every_value(seed):
    rng = np.random.default_rng(seed)
    for _ in range(60):
        inner, outer, other = (ix.variable(int(rng.integers(1, 5))) for _ in range(3))
        whole = ix.variable(inner.extent * outer.extent)
        index, plain = random_index(rng, [whole, other], 3)
        (cut,) = substitute([index], {whole: ix.of(outer) * inner.extent + ix.of(inner)})
        for iteration in iterations([inner, outer, other]):
            before = {whole: iteration[outer] * inner.extent + iteration[inner], other: iteration[other]}
            assert cut.low <= evaluate(cut, iteration) == plain(before) <= cut.high


def test_a_division_between_terms_disappears_unless_sizes_must_not_show():
    for opaque in (False, True):
        row, column = ix.of(ix.variable(5, opaque)), ix.of(ix.variable(7, opaque))
        digits = ix.unravel(ix.ravel([row, column], [5, 7]), [5, 7])
        assert (digits == (row, column)) is not opaque
        assert any(expr.op is Op.QUOTIENT for expr in walk(digits)) is opaque


def test_equal_expressions_are_one_object():
    a, b = ix.of(ix.variable(3)), ix.of(ix.variable(3))
    assert a * 2 + b is b + a + a
    assert a is not b
    assert values.literal(1, Type.I32) is not values.literal(1, Type.U32)


@pytest.mark.parametrize(
    "wrong",
    [
        lambda byte, real: values.add(byte, real),
        lambda byte, real: values.shift_right(real, 1),
        lambda byte, real: values.apply(Op.DIVIDE, byte, byte),
        lambda byte, real: values.apply(Op.RINT, real, real),
        lambda byte, real: values.reinterpret(byte, Type.F32),
        lambda byte, real: values.apply(Op.CONVERT, byte),
        lambda byte, real: values.convert(values.TRUE, Type.I32),
    ],
)
def test_operands_of_the_wrong_type_are_refused(wrong):
    with pytest.raises(TypeError, match="cannot take"):
        wrong(values.literal(1, Type.U8), values.real(1))
