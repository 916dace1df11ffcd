"""Ends fusion wherever a tensor is cheaper to store than to work out again for each read of it."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from clflow.compiler import cost, passes
from clflow.compiler.cpu import lines
from clflow.compiler.fusion import Fuser
from clflow.compiler.needed import transposes
from clflow.compiler.nest import Nest
from clflow.compiler.storage import BufferStorage
from clflow.compiler.target import Target
from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.memory import Memory
from clflow.ir.node import Box, Node
from clflow.ir.sizes import is_known
from clflow.ir.symbols import example

Stored = Mapping[Node, BufferStorage]

# All three are a fused kernel's time, in hundredths of the time after a cut.
# From here a cut is made. Estimates are rough, and a stored tensor takes memory.
_WORTH = 115
# On a CPU, a kernel with scattered reads tends to take longer than its estimate.
_WORTH_IF_SCATTERED = 100
# Where pictures of any size become one size, the better choice depends on the picture, and would split a list.
_WORTH_FOR_ANY_SIZE = 250
# A general plan serves sizes down to the first of these if it has the cut, and up to the second if it has not.
_TOLERATED = 70, 300
# How many times as long a scattered read takes where its neighbours lie down a column.
_ACROSS_ROWS = {"cpu": 3, "gpu": 5}
# A cut may take this many times the memory that its kernel reads and writes, or else this many bytes.
_MOST_GROWTH, _ALWAYS_FITS = 4, 32 << 20


def _bytes(nodes: Iterable[Node], boxes: Mapping[Node, Box]) -> int:
    return sum(math.prod(stop - start for start, stop in boxes[x]) * x.type.dtype.itemsize for x in nodes)


def _leaves(members: list[Node], stored: Stored, boxes: Mapping[Node, Box]) -> list[Node]:
    return [*dict.fromkeys(x for member in members for x in member.sources if x in stored and x in boxes)]


def _storage(node: Node) -> BufferStorage:
    """Every tensor is taken to lie in C order."""
    memory = Memory(node.type.dtype.itemsize, made=bool(node.from_host))
    return BufferStorage.dense(replace(node.type, block=0, packing=None), memory)


def _work(root: Node, stored: Stored, boxes: Mapping[Node, Box], target: Target) -> cost.Work:
    fuser, loops = Fuser(stored, boxes), [ix.variable(stop - start) for start, stop in boxes[root]]
    value = fuser.compute(root, tuple(ix.of(loop) + start for loop, (start, _) in zip(loops, boxes[root])))
    members = fuser.members(root)
    work = cost.work(value, loops[::-1], root.type.dtype.itemsize, _bytes(_leaves(members, stored, boxes), boxes))
    # A warp's reads follow no pattern that shows, but they mostly go along rows, unless a rotation is fused with it.
    if example(work.scattered) and not example(work.transposed) and sum(map(transposes, members)) % 2:
        return work._replace(scattered=_ACROSS_ROWS[target.kind] * work.scattered, crossed=work.crossed + 1)
    return work


def _candidates(root: Node, stored: Stored, boxes: Mapping[Node, Box], target: Target) -> list[Node]:
    """Between stages that each read one element in its place, a cut could only lose."""
    members = Fuser(stored, boxes).members(root)
    work = _work(root, stored, boxes, target) if len(members) > 1 else cost.Work()
    uneven = [node for node in members if node.resamples or node.filters]
    # A border makes chroma reads uneven. That shows only if the result is bytes, as writing a wider one takes longer.
    gathers = not uneven and root.type.dtype.itemsize == 1 and example(work.near + work.scattered)
    if gathers or example(work.crossed):
        uneven = members
    found = {each for node in uneven for each in (*node.sources, node) if not (each.type.block or each.type.packing)}
    touched = example(_bytes([root, *_leaves(members, stored, boxes)], boxes))
    room = min(max(_MOST_GROWTH * touched, _ALWAYS_FITS), target.max_allocation)
    return [node for node in members[:-1] if node in found and example(_bytes([node], boxes)) <= room]


def _pays(fused: int, apart: int, one_size: bool, guarded: bool, worth: int) -> bool:
    """The sizes at hand decide. With symbols, the last comparison becomes the plan's guard."""
    worth = _WORTH_FOR_ANY_SIZE if one_size and not is_known(fused, apart) else worth
    pays = bool(example(fused) > example(apart) * worth)
    return fused > apart * _TOLERATED[not pays] if guarded else pays


def _is_first_half(node: Node, order: list[Node]) -> bool:
    """Whether it is a resize's pass along rows, and only the second pass reads it."""
    readers = [each for each in order if node in each.sources]
    return node.resamples and not node.filters and node.reads > 1 and len(readers) == 1


def _shares_lines(root: Node, stored: Stored, boxes: Mapping[Node, Box], target: Target) -> bool:
    """Whether a CPU's kernel would keep a resize's first half in the cache, which beats storing it."""
    if root.type.block or root.type.packing:
        return False
    value = partial(Fuser(stored, boxes).compute, root)
    loops, store = stored[root].fill(boxes[root], value, lambda index: values.TRUE, opaque=False)
    nest = passes.run((*passes.SIMPLIFY, *passes.UNROLL), Nest(tuple(loops), (store,), specialised=True))
    return lines.worth_sharing(nest, target) is not None


def cuts_by_cost(
    order: list[Node], stored: set[Node], boxes: Mapping[Node, Box], target: Target, guarded: bool
) -> set[Node]:
    """The tensors that it pays to store, besides those that are. If `guarded`, sizes far off get a new plan."""
    storages = {node: _storage(node) for node in stored}

    def time(root: Node, *cut: Node) -> int:
        with_cut = ChainMap({node: _storage(node) for node in cut}, storages)
        return cost.time(_work(root, with_cut, boxes, target), target.kind)

    for root in (node for node in reversed(order) if node in boxes and node.value):
        while root in storages and (candidates := _candidates(root, storages, boxes, target)):
            apart = {node: time(root, node) + time(node) for node in candidates}
            best = min(apart, key=lambda node: example(apart[node]))
            fused = _work(root, storages, boxes, target)
            worth = _WORTH_IF_SCATTERED if target.kind == "cpu" and example(fused.scattered) else _WORTH
            if not _pays(100 * cost.time(fused, target.kind), apart[best], is_known(*root.type.shape), guarded, worth):
                break
            storages[best] = _storage(best)
    cuts = storages.keys() - stored
    for root in (node for node in order if node in storages and node in boxes and node.value and target.kind == "cpu"):
        for half in (node for node in _leaves(Fuser(storages, boxes).members(root), storages, boxes) if node in cuts):
            others = {node: own for node, own in storages.items() if node is not half}
            if _is_first_half(half, order) and _shares_lines(root, others, boxes, target):
                storages = others
    return storages.keys() - stored
