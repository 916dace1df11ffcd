"""Recognises nests that only permute one buffer, perhaps changing each element on its own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from clflow.compiler.access import WORDS
from clflow.compiler.emit import Body
from clflow.compiler.nest import Nest, access
from clflow.compiler.source import Source
from clflow.ir import index as ix
from clflow.ir.expr import BITS, Expr, Memory, walk
from clflow.ir.rewrite import substitute


class Axis(NamedTuple):
    """Strides are in elements."""

    size: int
    source: int
    target: int


def by_stride(strides: Sequence[int]) -> list[int]:
    """Axes from the fastest to the slowest, and then those that repeat one element."""
    return sorted(range(len(strides)), key=lambda axis: abs(strides[axis]) or math.inf)


@dataclass(frozen=True)
class Permutation:
    # Fastest in the target first.
    axes: tuple[Axis, ...]
    source: Memory
    target: Memory
    source_offset: int
    target_offset: int
    source_size: int
    target_size: int
    # The stored value in terms of the loaded one, or None if they are the same.
    change: tuple[Expr, Expr] | None
    magnitude: int

    def source_order(self) -> list[int]:
        return by_stride([axis.source for axis in self.axes])

    def common_factor(self, but_source: int, but_target: int) -> int:
        """What divides both offsets and every stride, but the source's of one axis and the target's of one."""
        strides = [axis.source for at, axis in enumerate(self.axes) if at != but_source]
        strides += [axis.target for at, axis in enumerate(self.axes) if at != but_target]
        sizes = self.axes[but_source].size, self.axes[but_target].size
        return math.gcd(self.source_offset, self.target_offset, *sizes, *strides)

    def widened(self, most_bytes: int) -> Permutation:
        """The same copy in larger elements, where both sides share their fastest axis."""
        first = self.axes[0]
        if self.change or (first.source, first.target) != (1, 1):
            return self
        factor = math.gcd(self.common_factor(0, 0), max(most_bytes // self.source_size, 1))
        axes = [
            Axis(first.size // factor, 1, 1),
            *(Axis(n, s // factor, t // factor) for n, s, t in self.axes[1:]),
        ]
        return replace(
            self,
            axes=tuple(axis for axis in axes if axis.size > 1) or (Axis(1, 1, 1),),
            source_offset=self.source_offset // factor,
            target_offset=self.target_offset // factor,
            source_size=self.source_size * factor,
            target_size=self.target_size * factor,
        )

    def write_map(self, source: Source, width: int = 1) -> None:
        """Define the two pointers, their types, and the function `map` between those."""
        types = [BITS.get(size) or WORDS[size] for size in (self.source_size, self.target_size)]
        source.define(
            SOURCE=source.pointer(self.source),
            TARGET=source.pointer(self.target),
            SOURCE_TYPE=types[0],
            TARGET_TYPE=types[1],
        )
        suffix, lines = str(width) if width > 1 else "", ["return loaded;"]
        if self.change:
            lane, (loaded, stored) = ix.variable(width), self.change
            # Giving the load a new address keeps the expression, and makes it depend on the lane alone.
            fresh = dict.fromkeys(loaded.variables, ix.fixed(0)) | {loaded.args[0].args[0]: ix.of(lane)}
            loaded, stored = substitute([loaded, stored], fresh)
            body = Body(source, {loaded: "loaded"}, lane if width > 1 else None, width)
            body.write([stored])
            lines = [*body.lines, f"return {body.name(stored)};"]
        source.function(types[1] + suffix, "map", f"const {types[0]}{suffix} loaded", lines)


def weighted_sum(source: Source, key: str, names: Sequence[str], strides: Sequence[int], offset: int = 0) -> str:
    terms = [f"{name} * {source.scalar((key, at), stride)}" for at, (name, stride) in enumerate(zip(names, strides))]
    return " + ".join([*terms, source.scalar(key, offset)])


def as_permutation(nest: Nest) -> Permutation | None:
    store = nest.stores[0]
    if len(nest.stores) != 1 or store.op != "store" or store.args[0].op != "truth":
        return None
    value = store.args[2]
    reads = [
        e
        for e in walk([value], lambda e: e.args if e.op == "apply" else ())
        if e.op not in ("apply", "literal", "parameter")
    ]
    if len(reads) != 1 or reads[0].op != "load" or reads[0].data.table is not None:
        return None
    source, target = access(reads[0]), nest.target
    loops = [loop for loop in nest.loops if ix.extent(loop) > 1]
    if not loops or not source.offset.args or not set(source.offset.args) <= set(nest.loops):
        return None
    return Permutation(
        tuple(Axis(ix.extent(loop), source.offset.stride(loop), target.offset.stride(loop)) for loop in loops),
        source.memory,
        target.memory,
        source.offset.constant,
        target.offset.constant,
        source.memory.itemsize,
        target.memory.itemsize,
        None if value is reads[0] else (reads[0], value),
        nest.magnitude(),
    )
