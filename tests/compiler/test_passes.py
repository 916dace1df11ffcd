"""Each pass does its job and changes no stored value. No device is needed."""

import numpy as np
import pytest

from clflow.compiler import passes
from clflow.compiler.fusion import ordered, stored_nodes
from clflow.compiler.growth import growth
from clflow.compiler.needed import needed_boxes, needed_positions
from clflow.compiler.nest import Nest
from clflow.ir import index as ix
from clflow.ir import numbers, values
from clflow.ir.access import load, store
from clflow.ir.expr import walk
from clflow.ir.memory import Memory
from clflow.ir.ops import Op
from clflow.ir.real import Real
from clflow.ir.signature import Signature
from clflow.ir.tables import Constants, position
from clflow.ir.types import Type
from clflow.pipeline.model import graph_for
from clflow.stages.point_sampling import Arithmetic, Sampler
from tests.ir.test_index import random_index
from tests.support.common import noise, pipeline
from tests.support.interpreter import evaluate, iterations, stored

SOURCE, TARGET = Memory(1), Memory(1)
DATA = {SOURCE: noise((60,), "uint8")}


def nest_of(shape, value, guard=lambda *index: values.TRUE):
    loops = [ix.variable(size) for size in shape]
    index = [ix.of(loop) for loop in loops]
    return Nest(tuple(reversed(loops)), (store(TARGET, ix.ravel(index, shape), value(*index), guard(*index)),), True)


def after(each, nest):
    changed = each(nest)
    assert stored(changed, DATA) == stored(nest, DATA)
    return changed


def ops(nest):
    return [expr.op for expr in nest.expressions]


def padded(at, fill=9):
    return values.select(values.within(at, 60), load(SOURCE, at), values.literal(fill, Type.U8))


@pytest.mark.parametrize(("size", "baked"), [(12, False), (11, True)])
def test_split_loops_removes_a_division(size, baked):
    nest = nest_of([size], lambda i: load(SOURCE, ix.dot(ix.divide(i, 3, baked), [1, 7])))
    assert Op.QUOTIENT in ops(nest)
    assert not {Op.QUOTIENT, Op.REMAINDER} & set(ops(after(passes.split_loops, nest)))


def test_merge_loops_joins_only_those_that_run_on():
    nest = nest_of([2, 3, 5], lambda i, j, k: load(SOURCE, i * 20 + j * 5 + k))
    assert [loop.extent for loop in after(passes.merge_loops, nest).loops] == [15, 2]


def test_unroll_short_settles_a_choice_by_channel():
    nest = nest_of([7, 3], lambda x, c: values.choose(c, [load(SOURCE, x * 3 + at) for at in (2, 1, 0)]))
    unrolled = after(passes.unroll_short, nest)
    assert (len(unrolled.loops), len(unrolled.stores)) == (1, 3)
    assert Op.CHOOSE not in ops(unrolled)


def test_guard_reads_leaves_only_reads_conditional():
    nest = nest_of([70], lambda i: values.select(values.within(i, 30), values.add(padded(i - 4), 1), padded(i + 2)))
    straight = after(passes.guard_reads, nest)
    assert straight.straight
    assert {expr.args[1].op for expr in straight.expressions if expr.op is Op.SELECT} == {Op.LOAD}


def test_guard_values_keeps_a_skipped_store_from_reading():
    nest = nest_of([70], lambda i: load(SOURCE, i), guard=lambda i: values.within(i, 60))
    (value,) = after(passes.guard_values, nest).target.values
    assert evaluate(value, {nest.loops[0]: 69}, DATA) == 0


def test_into_branches_works_the_padding_out_apart():
    def value(i):
        half = values.shift_right(padded(i - 5), 1)
        return values.apply(Op.IF_LESS, half, 40, values.add(half, 3), half)

    (top,) = after(passes.into_branches, nest_of([70], value)).target.values
    assert top.op is Op.SELECT
    assert not top.args[2].variables


def test_pair_chroma_reads_two_neighbours_in_place_of_two_halves():
    table = Constants(np.array([0, 1, 4, 7, 8, 13], np.int32))

    def value(i):
        return values.add(*(load(SOURCE, ix.divide(table.index(i) + k, 2, baked=True)[0] + 10) for k in (0, 1)))

    assert len({read.offset.terms for read in nest_of([6], value).reads}) == 2
    assert len({read.offset.terms for read in after(passes.pair_chroma, nest_of([6], value)).reads}) == 1


@pytest.mark.parametrize(("shift", "op"), [(0, Op.BLEND_FIXED), (1, Op.BLEND)])
def test_clamp_in_pairs_leaves_the_clamps_to_a_blend_that_takes_them_directly(shift, op):
    def byte(at):
        # From far below 0 to far above 255.
        fixed = values.multiply(values.add(values.convert(load(SOURCE, at), Type.I32), -80), 3_000_001)
        return values.convert(numbers.fixed_to_byte(fixed), Type.I32)

    def value(i):
        second = values.shift_right(byte(i + 1), shift) if shift else byte(i + 1)
        return values.convert(values.shift_right(values.apply(Op.BLEND, byte(i), 700, second, 1348), 11), Type.U8)

    assert op in ops(after(passes.clamp_in_pairs, nest_of([59], value)))


@pytest.mark.parametrize(("before", "size", "tests"), [(4, 60, 1), (0, 60, 1), (3, 60, 2), (4, 59, 2), (-5, 40, 2)])
def test_join_borders_tests_a_pair_once_unless_a_border_parts_it(before, size, tests):
    def value(i):
        inside = (values.within(i * 2 + k - before, size) for k in (0, 1))
        return values.add(
            *(values.select(own, values.literal(1 + k, Type.U8), padded(i)) for k, own in enumerate(inside))
        )

    nest = nest_of([40], value)
    assert ops(nest).count(Op.WITHIN) == 2
    assert ops(after(passes.join_borders, nest)).count(Op.WITHIN) == tests


@pytest.mark.parametrize("last", [passes.FOR_ITEMS, passes.FOR_ELEMENTS, passes.FOR_VECTORS])
def test_random_nests_store_the_same_after_every_pass(last):
    rng = np.random.default_rng(0)

    def value(*index):
        a, b, c = (random_index(rng, [at.args[0] for at in index], 2)[0] for _ in range(3))
        return values.add(values.select(values.within(c, 4), padded(a), padded(b, 2)), 5)

    for _ in range(40):
        nest = nest_of(rng.integers(1, 7, 3).tolist(), value)
        for each in (*passes.SIMPLIFY, *passes.UNROLL, *last):
            nest = after(each, nest)


def test_growth_is_read_from_a_table_but_not_guessed_for_a_computed_position():
    table, loop = Constants(np.array([0, 2, 3, 9, 10, 11], np.int32)), ix.variable(6)
    at = ix.of(loop)
    assert growth(table.index(at) * 3 + at, loop, 2) == 3 * 7 + 2
    assert growth(table.index(5 - at), loop, 2) is None
    assert growth(position(values.multiply(table.bits(at), 5), 0, 55), loop, 2) is None
    assert [evaluate(table.index(at), iteration) for iteration in iterations([loop])] == [0, 2, 3, 9, 10, 11]


def graph_of(stages, shape):
    graph = graph_for(pipeline(stages, x={"layout": "HW"}), {"x": Signature(shape, np.dtype("uint8"))})
    return graph, ordered(graph.outputs.values())


def test_a_filter_is_stored_before_a_second_one_but_a_flip_is_not():
    resize = {"op": "resize", "height": 7, "width": 9}
    graph, order = graph_of([{"op": "flip", "axes": "H"}, resize, resize | {"height": 5}], (20, 30))
    assert stored_nodes(order, graph.outputs.values()) == {graph.sources["x"].node, *graph.results[1:]}


def test_only_what_reaches_an_output_is_needed():
    nearest = {"op": "resize", "height": 10, "width": 30, "filter": "nearest"}
    graph, order = graph_of([nearest, {"op": "slice", "axes": {"H": [2, 5], "W": [4, 9]}}], (30, 30))
    outputs, x = list(graph.outputs.values()), graph.sources["x"].node
    boxes = needed_boxes(order, set(), outputs)
    assert boxes[x] == ((6, 13), (4, 9))
    assert [each.tolist() for each in needed_positions(order, boxes, outputs)[x]] == [[6, 9, 12], [4, 5, 6, 7, 8]]


@pytest.mark.parametrize("border", ["constant", "edge"])
@pytest.mark.parametrize(("filter", "taps"), [("nearest", 1), ("linear", 4), ("cubic", 16)])
def test_split_sampled_reads_all_of_a_points_taps_from_one_address(filter, taps, border):
    sample = getattr(Sampler(6, 10, np.dtype("uint8"), border, Arithmetic.OPENCV), filter)

    def value(i):
        across, down = Real.of(i) * 0.3, Real.of(i) * 0.2
        return sample(lambda y, x: load(SOURCE, y * 10 + x), across, down, values.literal(9, Type.U8))

    nest = nest_of([40], value)
    (top,) = passes.split_sampled(nest).target.values
    reads = [expr for expr in walk([top.args[1]]) if expr.op is Op.LOAD]
    assert top.args[2] is nest.target.values[0]
    assert (len(reads), len({read.offset.terms for read in reads})) == (taps, 1)


def test_choose_last_makes_a_mask_with_one_comparison():
    def value(i):
        truth = values.apply(Op.IF_LESS, values.convert(load(SOURCE, i), Type.I32), 100, 1, 0)
        wide = values.apply(Op.IF_EQUAL, values.convert(truth, Type.U64), 0, 7, 511)
        return values.convert(wide, Type.U8)

    changed = after(passes.choose_last, nest_of([60], value))
    varying = [expr for expr in changed.expressions if expr.variables]
    assert [expr.op for expr in varying if expr.op in (Op.IF_LESS, Op.IF_EQUAL)] == [Op.IF_LESS]
    assert Type.U64 not in {expr.type for expr in varying}
