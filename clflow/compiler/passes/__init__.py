"""The passes over a nest, in the order in which a kernel goes through them. Each stores the same values.

Between `UNROLL` and the last three, a skeleton lays the loops out for its device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from clflow.compiler.nest import Nest
from clflow.compiler.passes.choose_last import choose_last
from clflow.compiler.passes.clamp_in_pairs import clamp_in_pairs
from clflow.compiler.passes.guard_reads import guard_reads
from clflow.compiler.passes.guard_values import guard_values
from clflow.compiler.passes.into_branches import into_branches
from clflow.compiler.passes.join_borders import join_borders
from clflow.compiler.passes.join_guards import join_guards
from clflow.compiler.passes.merge_loops import merge_loops
from clflow.compiler.passes.narrow_doubles import narrow_doubles
from clflow.compiler.passes.pair_chroma import pair_chroma
from clflow.compiler.passes.round_by_adding import round_by_adding
from clflow.compiler.passes.split_interior import split_interior
from clflow.compiler.passes.split_loops import split_loops
from clflow.compiler.passes.split_sampled import split_sampled
from clflow.compiler.passes.unroll_short import unroll_short
from clflow.util.gil import yield_gil

Pass = Callable[[Nest], Nest]

WITHOUT_DOUBLES = (narrow_doubles,)
# After these, a nest that only permutes can be recognised.
SIMPLIFY = (split_loops, merge_loops)
UNROLL = (unroll_short,)
# One of these comes last: for a GPU's work-item, for single elements on a CPU, or for its vectors.
FOR_ITEMS = (guard_reads, guard_values)
FOR_ELEMENTS = (guard_values,)
FOR_VECTORS = (
    pair_chroma,
    join_borders,
    into_branches,
    clamp_in_pairs,
    round_by_adding,
    choose_last,
    join_guards,
    guard_values,
    split_sampled,
    split_interior,
)


def run(passes: Iterable[Pass], nest: Nest) -> Nest:
    for each in passes:
        yield_gil()
        nest = each(nest)
    return nest
