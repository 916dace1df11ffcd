"""Writes reads and stores, joining those that lie side by side into wide ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from clflow.compiler.neighbours import growth
from clflow.compiler.nest import access
from clflow.ir import index as ix
from clflow.ir.expr import BITS, Expr, Memory
from clflow.ir.index import Index

if TYPE_CHECKING:
    from clflow.compiler.emit import Body

K = TypeVar("K", bound=Hashable)

# What a GPU moves this many bytes as.
WORDS = {1: "uchar", 2: "ushort", 4: "uint", 8: "uint2", 16: "uint4"}
# A CPU vector whose elements are at most this far apart is loaded whole and shuffled, not gathered.
_NEAR = 8
_AHEAD_BYTES = 2048


def grouped(exprs: Iterable[Expr], key: Callable[[Expr], K]) -> dict[K, list[Expr]]:
    groups: dict[K, list[Expr]] = {}
    for expr in exprs:
        groups.setdefault(key(expr), []).append(expr)
    return groups


def alignment(memory: Memory, index: Index) -> int:
    """A number of elements that divides every value of `index` less its constant, counted from 16 bytes."""
    return math.gcd(16 // memory.itemsize, *(factor for _, factor in index.terms)) if memory.aligned else 1


class _Run:
    """Accesses to one buffer whose offsets differ only by constants."""

    def __init__(self, exprs: Sequence[Expr]) -> None:
        self.by_offset = dict(sorted(((access(e).offset.constant, e) for e in exprs), key=lambda pair: pair[0]))
        self.memory, self.index, _ = access(exprs[0])

    def at(self, constant: int) -> Index:
        return ix.linear(self.index.terms, constant)

    def aligned_pieces(self, most: int) -> Iterator[tuple[int, list[Expr]]]:
        """Cut into consecutive stretches whose lengths are powers of two, up to `most`, and divide their starts."""
        left = dict(self.by_offset)
        while left:
            start, count = next(iter(left)), most
            while start % count or any(start + k not in left for k in range(count)):
                count //= 2
            yield start, [left.pop(start + k) for k in range(count)]


class Accesses:
    def __init__(self, body: Body, join: bool, stream: bool, rows: Expr | None) -> None:
        self._body, self._join, self._stream, self._rows = body, join, stream, rows
        self._shared: dict[tuple[Memory, Index], str] = {}

    def share_pointers(self, loads: Sequence[Expr]) -> None:
        """Give loads that lie close together one pointer, so that each needs only a constant offset."""
        for group in grouped(loads, lambda load: (load.data, access(load).offset.terms)).values():
            run, start, pointer = _Run(group), 0, ""
            for offset in run.by_offset:
                if not (pointer and self._join and offset - start < 2 * _NEAR):
                    start, type = offset, f"__global {run.memory.ctype} *"
                    pointer = self._body.declare(type, self._address(run.memory, run.at(offset)))
                self._shared[run.memory, run.at(offset)] = f"({pointer} + {offset - start})"

    def _address(self, memory: Memory, index: Index) -> str:
        if (memory, index) in self._shared:
            return self._shared[memory, index]
        return f"({self._body.source.pointer(memory)} + ({self._body.first_lane(index, memory)}))"

    def _aligned_pieces(self, run: _Run) -> Iterator[tuple[int, list[Expr]]]:
        return run.aligned_pieces(alignment(run.memory, run.index) if self._join else 1)

    def load(self, loads: Sequence[Expr]) -> None:
        body, run = self._body, _Run(loads)
        _, uneven, step = body.split(run.index)
        if not body.varies(run.index):
            for start, piece in self._aligned_pieces(run):
                self._load_word(run.memory, run.at(start), piece)
        elif not uneven and abs(step) <= _NEAR:
            self._load_shuffled(run, step)
        else:
            self._gather(run)

    def _load_word(self, memory: Memory, index: Index, loads: list[Expr]) -> None:
        body, size = self._body, memory.itemsize
        type = WORDS[size * len(loads)] if len(loads) > 1 else memory.ctype
        word = body.declare(type, f"*(__global const {type} *){self._address(memory, index)}")
        for at, load in enumerate(loads):
            part = f"{word}.s{at * size // 4}" if type[-1].isdigit() else word
            # Shifts, not a vector of bytes, which some compilers would load byte by byte.
            text = f"as_ulong({part}{at * 2 + 1})" if size == 8 else f"({memory.ctype})({part} >> {at * size % 4 * 8})"
            body.bind(load, body.declare(load.type, text) if len(loads) > 1 else word)

    def _load_shuffled(self, run: _Run, step: int) -> None:
        """Lanes a few elements apart, such as one channel of RGB pixels. Nothing outside them is read."""
        body, width = self._body, self._body.width
        vector, left = body.ctype(run.memory.ctype, True), dict(run.by_offset)
        while left:
            lowest = next(iter(left))
            together = {offset: left.pop(offset) for offset in list(left) if offset - lowest < abs(step)}
            start = lowest + min(step * (width - 1), 0)
            span = max(together) - lowest + abs(step) * (width - 1) + 1
            pointer = body.declare(f"__global {run.memory.ctype} *", self._address(run.memory, run.at(start)))
            self._prefetch(run, pointer, span if step > 0 else 0)
            starts = [min(at, span - width) for at in range(0, span, width)]
            chunks = [body.declare(vector, f"*(__global const loose_{vector} *)({pointer} + {at})") for at in starts]
            for offset, load in together.items():
                places = [offset - start + step * lane for lane in range(width)]
                picks = [(chunks[at // width], at - starts[at // width]) for at in places]
                body.bind(load, self._shuffled(vector, picks))

    def _prefetch(self, run: _Run, pointer: str, span: int) -> None:
        """Ask for what will be read later in the place of these `span` elements."""
        body, size = self._body, run.memory.itemsize
        even = ix.linear(body.split(run.index)[0])
        if run.memory.table is not None or any(atom in body.taps for atom in even.args):
            return
        if self._stream:
            # The work on each line would leave a core too few of them in flight.
            ahead = str(_AHEAD_BYTES)
        elif self._rows is not None:
            # A core cannot foresee which row a resize takes next.
            distance = growth(even, self._rows, 1) * size
            ahead = body.source.scalar((run.memory, even.terms, "ahead"), int(distance) if distance < 1 << 30 else 0)
        else:
            return
        for at in range(0, span * size, 64):
            body.line(f"PREFETCH((__global const uchar *)({pointer}) + {ahead} + {at});")

    def _shuffled(self, vector: str, picks: Sequence[tuple[str, int]]) -> str:
        """A vector whose lanes are these lanes of other vectors, taking in one of those at a time."""
        first, *others = dict.fromkeys(name for name, _ in picks)
        result, lanes, width = first, [lane if name == first else 0 for name, lane in picks], len(picks)
        for other in others or [first] * (lanes != list(range(width))):
            lanes = [width + lane if name == other else own for (name, lane), own in zip(picks, lanes)]
            listed = f"LIST{width}({', '.join(map(str, lanes))})"
            result, lanes = (
                self._body.declare(vector, f"SHUFFLE({vector}, {result}, {other}, {listed})"),
                [*range(width)],
            )
        return result

    def _lanes(self, run: _Run, start: int) -> tuple[str, str | None, list[str]]:
        """The pointer that all lanes share, the vector of their uneven offsets if any, and each one's address."""
        body = self._body
        even, uneven, step = body.split(run.index)
        type = f"__global {run.memory.ctype} *"
        pointer = f"({type}){self._address(run.memory, ix.linear(even, start))}"
        if any(atom in body.taps for atom, _ in even):
            # Seeing through this, a compiler would step a pointer per lane, and run out of registers.
            pointer = body.declare(f"{type} volatile", pointer, qualifier="")
        pointer, offsets = body.declare(type, pointer, qualifier=""), None
        lanes = [pointer] * body.width
        if step:
            stride = body.source.scalar((run.memory, run.index.terms, "lane"), step)
            lanes = [f"{address} + {stride} * {lane}" for lane, address in enumerate(lanes)]
        if uneven:
            offsets = body.sum_of(uneven, run.memory, vector=True)
            if ix.linear(uneven).low >= 0:
                # An unsigned lane needs no sign extension to be added to a pointer.
                offsets = f"as_u{body.ctype('idx', True)}({offsets})"
            lanes = [f"{address} + {offsets}.s{lane:x}" for lane, address in enumerate(lanes)]
        return pointer, offsets, lanes

    def _gather(self, run: _Run) -> None:
        """Lanes that lie anywhere. Small neighbours, such as U and V, are fetched as one word."""
        body, size = self._body, run.memory.itemsize
        left = dict(run.by_offset)
        while left:
            start, count = next(iter(left)), 1
            while (count + 1) * size <= 4 and start + count in left:
                count += 1
            piece, word = [left.pop(start + at) for at in range(count)], BITS.get(size * count, "uint")
            if count == 3:
                # An RGB pixel is fetched with the byte after it, so lanes near the buffer's end go singly.
                body.line(f"if (!({self._has_room(run, start + 3)})) return false;")
            pointer, offsets, addresses = self._lanes(run, start)
            for address in addresses[::8] if start == next(iter(run.by_offset)) and offsets else ():
                self._prefetch(run, address, 1)
            lanes = ", ".join(f"*(__global const loose_{word} *)({at})" for at in addresses)
            text = f"({body.ctype(word, True)})({lanes})"
            if near := self._are_near(run, start, count):
                word, text = "uint", f"WINDOWS && {near} ? pick_words({pointer}, {offsets}) : convert_uint16({text})"
            words = body.declare(word, text, True)
            for at, load in enumerate(piece):
                text = f"convert_{body.ctype(load.type, True)}({words} >> {at * size * 8})"
                body.bind(load, body.declare(load.type, text, True) if word != load.type else words)

    def _are_near(self, run: _Run, start: int, count: int) -> str | None:
        """The condition under which 16 bytes hold what four lanes want, or None if they never could."""
        body = self._body
        even, uneven, step = body.split(run.index)
        plain = (run.memory.itemsize, body.width, body.source.idx, step) == (1, 16, "int", 0)
        if not plain or body.lane is None or ix.linear(uneven).low < 0 or any(atom in body.taps for atom, _ in even):
            return None
        # It is a number, not code, so that a new ratio costs no build.
        return self._has_room(run, start + 15, growth(ix.linear(uneven), body.lane, 3) + count <= 16)

    def _has_room(self, run: _Run, offset: int, ever: bool = True) -> str:
        """The condition under which every lane may read as far as `offset`."""
        body = self._body
        even, uneven, step = body.split(run.index)
        farthest = ix.linear(uneven).high + max(step, 0) * (body.width - 1) + offset
        room = min(run.memory.length - farthest, body.source.largest) if ever else -body.source.largest
        return f"{body.sum_of(even, run.memory)} < {body.source.scalar((run.memory, run.at(offset), 'room'), room)}"

    def store(self, stores: Sequence[Expr]) -> None:
        body = self._body
        if stores[0].op == "write":
            for write in stores:
                x, y, *lanes = (body.name(arg) for arg in write.args[1:])
                place, pixel = f"(int2)((int){x}, (int){y})", f"(float4)({', '.join(lanes)})"
                body.line(f"write_imagef({body.source.pointer(write.data)}, {place}, {pixel});")
            return
        for group in grouped(stores, lambda store: access(store).offset.terms).values():
            run = _Run(group)
            if body.lane is not None:
                self._store_vectors(run)
            else:
                for start, piece in self._aligned_pieces(run):
                    self._store_word(run.memory, run.at(start), [body.name(store.args[2]) for store in piece])

    def _store_word(self, memory: Memory, index: Index, names: list[str]) -> None:
        size = memory.itemsize
        type = WORDS[size * len(names)] if len(names) > 1 else memory.ctype
        if len(names) > 1 and size == 8:
            names = [f"as_uint2({name})" for name in names]
        elif len(names) > 1:
            per_word = 4 // size
            names = [
                " | ".join(f"(uint){name} << {k * size * 8}" for k, name in enumerate(names[at : at + per_word]))
                for at in range(0, len(names), per_word)
            ]
        space = "__local" if memory.local else "__global"
        self._body.line(f"*({space} {type} *){self._address(memory, index)} = ({type})({', '.join(names)});")

    def _store_vectors(self, run: _Run) -> None:
        body, width = self._body, self._body.width
        vector, step, left = body.ctype(run.memory.ctype, True), body.split(run.index)[2], dict(run.by_offset)
        while left:
            start = next(iter(left))
            if not 0 < step <= len(left) or any(start + k not in left for k in range(step)):
                value = body.declare(vector, body.name(left.pop(start).args[2], True))
                for lane, address in enumerate(self._lanes(run, start)[2]):
                    body.line(f"*({address}) = {value}.s{lane:x};")
                continue
            parts = [body.declare(vector, body.name(left.pop(start + k).args[2], True)) for k in range(step)]
            lanes = [(part, lane) for lane in range(width) for part in parts]
            address = self._address(run.memory, run.at(start))
            for at in range(step):
                value = self._shuffled(vector, lanes[at * width : (at + 1) * width])
                if self._stream and start % width == 0:
                    body.line(f"STREAM({value}, (__global {vector} *){address} + {at});")
                else:
                    body.line(f"((__global loose_{vector} *){address})[{at}] = {value};")
