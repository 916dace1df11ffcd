"""Lets one fetch serve several neighbouring pixels of a resize on a CPU."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from clflow.ir import index as ix
from clflow.ir import values
from clflow.ir.expr import Expr, walk
from clflow.ir.index import Index
from clflow.ir.rewrite import replace


def _halved(load: Expr, lane: Expr) -> Iterator[tuple[Expr, int]]:
    """The terms of a load's offset that halve a looked-up position, and step by two bytes at most."""
    for atom, factor in cast(Index, load.args[0]).terms:
        halves = atom.op == "quotient" and atom.data == (2, True)
        if halves and lane in atom.variables and 0 < factor * load.data.itemsize <= 2:
            yield atom, factor


def pair_chroma(stores: Sequence[Expr], lane: Expr) -> Sequence[Expr]:
    """Where both x / 2 and (x + 1) / 2 are read, the first becomes a choice between the second and the sample
    before that. Those two lie side by side, and so are fetched together."""
    loads = {expr: None for expr in walk(stores) if expr.op == "load"}
    changes: dict[Expr, Expr] = {}
    for load in loads:
        for atom, factor in _halved(load, lane):
            half, odd = ix.divide(cast(Index, atom.args[0]) + 1, 2, baked=True)
            offset = cast(Index, load.args[0]) + (half - ix.of(atom)) * factor
            following = values.load(load.data, offset)
            # The sample before is read even where it is not chosen, so it must be inside the buffer.
            if following in loads and following not in changes and offset.low >= factor:
                changes[load] = values.choose(odd, [values.load(load.data, offset - factor), following])
    return replace(stores, changes) if changes else stores


def growth(index: Index, lane: Expr, lanes: int) -> float:
    """The most that `index` grows from one lane to that `lanes` further on; infinite if it may ever shrink."""
    total = 0.0
    for atom, factor in index.terms:
        if lane in atom.variables:
            total += factor * _atom_growth(atom, lane, lanes) if factor > 0 else math.inf
    return total


def _atom_growth(atom: Expr, lane: Expr, lanes: int) -> float:
    if atom is lane:
        return lanes
    if atom.op == "quotient":
        return float(np.ceil(growth(cast(Index, atom.args[0]), lane, lanes) / atom.data[0]))
    load = atom.args[0].args[0] if atom.op == "position" else atom
    if load.op != "load" or load.data.table is None:
        return math.inf
    at = cast(Index, load.args[0])
    entries = load.data.table.view(np.int32)[max(at.low, 0) : max(at.high + 1, 0)]
    if growth(at, lane, 1) != 1 or len(entries) <= lanes or (np.diff(entries) < 0).any():
        return math.inf
    return float((entries[lanes:] - entries[:-lanes]).max())
