"""Writes reads and stores, joining those that lie side by side into wide ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from clflow.compiler.codegen.body import Body, Wide
from clflow.compiler.codegen.prefetches import Ahead, scatters
from clflow.compiler.codegen.spelling import ELEMENTS, WORDS
from clflow.compiler.growth import growth
from clflow.compiler.nest import alignment, grouped
from clflow.ir import index as ix
from clflow.ir.access import Access, Read, Write
from clflow.ir.index import Index
from clflow.ir.memory import Memory
from clflow.ir.sizes import either, is_known, least, most, never_above, roughly, same
from clflow.ir.types import BITS, Type

# A CPU vector whose elements are at most this far apart is loaded whole and shuffled, not gathered.
_NEAR = 8


class _Run:
    """Accesses to one buffer whose offsets differ only by constants."""

    def __init__(self, accesses: Sequence[Access]) -> None:
        self.by_offset = {at.offset.constant: at for at in sorted(accesses, key=lambda at: at.offset.constant)}
        self.first, self.memory, self.index = accesses[0], accesses[0].memory, accesses[0].offset
        self.ctype = ELEMENTS[self.memory.itemsize]

    def at(self, constant: int) -> Index:
        return ix.linear(self.index.terms, constant)

    def aligned_pieces(self, most: int) -> Iterator[tuple[int, list[Access]]]:
        """Cut into consecutive stretches whose lengths are powers of two, up to `most`, and divide their starts."""
        left = dict(self.by_offset)
        while left:
            start, count = next(iter(left)), most
            while start % count or any(start + k not in left for k in range(count)):
                count //= 2
            yield start, [left.pop(start + k) for k in range(count)]


def _space(memory: Memory) -> str:
    return "__local" if memory.local else "__global"


def _word_around(run: _Run, offsets: Sequence[int], step: int) -> tuple[int, int]:
    """Where the words start that hold these elements of each lane, and the elements in each; 1 if there are none."""
    low, high = offsets[0], offsets[-1]
    for count in (4, 2):
        if count * run.memory.itemsize <= 4 and is_known(step) and step % count == 0 and step:
            spare = -(high + 1 - low) % count
            for first in range(low - spare, low + 1):
                last = first + high - low + spare
                inside = never_above(0, run.at(first).low) and never_above(run.at(last).high + 1, run.memory.length)
                if inside or not spare:
                    return first, count
    return low, 1


class Accesses:
    """The options are to `join` neighbours into aligned words, to `stream` stores past the cache, and to prefetch."""

    def __init__(self, body: Body, *, join: bool = False, stream: bool = False, ahead: Ahead | None = None) -> None:
        self._body, self._join, self._stream, self._ahead = body, join, stream, ahead or Ahead()
        self._shared: dict[tuple[Memory, Index], str] = {}

    def share_pointers(self, loads: Sequence[Read]) -> None:
        """Give loads that lie close together one pointer, so that each needs only a constant offset."""
        for group in grouped(loads, lambda load: (load.memory, load.offset.terms)).values():
            run, start, pointer = _Run(group), 0, ""
            for offset in run.by_offset:
                if not (pointer and self._join and offset - start < 2 * _NEAR):
                    start, type = offset, f"__global {run.ctype} *"
                    pointer = self._body.declare(type, self._address(run.memory, run.at(offset)))
                self._shared[run.memory, run.at(offset)] = f"({pointer} + {offset - start})"

    def _address(self, memory: Memory, index: Index) -> str:
        if (memory, index) in self._shared:
            return self._shared[memory, index]
        if memory.local and self._body.lane is not None:
            # A CPU's lines lie at the same distances for every size, so their loads can share an address.
            return (
                f"({self._body.source.pointer(memory)} + {self._body.sum_of(index.terms, memory)} + {index.constant})"
            )
        return f"({self._body.source.pointer(memory)} + ({self._body.first_lane(index, memory)}))"

    def _aligned_pieces(self, run: _Run) -> Iterator[tuple[int, list[Access]]]:
        return run.aligned_pieces(alignment(run.memory, run.index) if self._join else 1)

    def load(self, loads: Sequence[Read]) -> None:
        body, run = self._body, _Run(loads)
        _, uneven, step = body.split(run.index)
        if not body.varies(run.index):
            for start, piece in self._aligned_pieces(run):
                self._load_word(run.memory, run.at(start), piece)
        elif not uneven and abs(roughly(step)) <= _NEAR:
            self._load_shuffled(run, step)
        else:
            self._gather(run)

    def _load_word(self, memory: Memory, index: Index, loads: list[Access]) -> None:
        body, size = self._body, memory.itemsize
        type = WORDS[size * len(loads)] if len(loads) > 1 else ELEMENTS[memory.itemsize]
        word = body.declare(type, f"*({_space(memory)} const {type} *){self._address(memory, index)}")
        for at, load in enumerate(loads):
            part = f"{word}.s{at * size // 4}" if type[-1].isdigit() else word
            # Shifts, not a vector of bytes, which some compilers would load byte by byte.
            text = (
                f"as_ulong({part}{at * 2 + 1})"
                if size == 8
                else f"({ELEMENTS[memory.itemsize]})({part} >> {at * size % 4 * 8})"
            )
            body.names[load] = body.declare(load.type, text) if len(loads) > 1 else word

    def _load_shuffled(self, run: _Run, step: int) -> None:
        """Lanes a few elements apart, such as one channel of RGB pixels. Nothing outside the buffer is read."""
        body, width, size = self._body, self._body.width, run.memory.itemsize
        left, space = dict(run.by_offset), _space(run.memory)
        while left:
            lowest = next(iter(left))
            together = {offset: left.pop(offset) for offset in list(left) if offset - lowest < abs(step)}
            # Shifts take a word apart faster than shuffles do.
            first, count = _word_around(run, [*together], step)
            word, apart = BITS[size * count] if count > 1 else run.memory.type, step // count
            vector, start = body.ctype(word, True), first + min(step * (width - 1), 0)
            span = (max(together) - first) // count + abs(apart) * (width - 1) + 1
            pointer = body.declare(f"{space} {run.ctype} *", self._address(run.memory, run.at(start)))
            self._ahead.of_span(body, run.first, pointer, span * count if step > 0 or self._ahead.rows else 0)
            starts = [min(at, span - width) for at in range(0, span, width)]
            chunks = [
                body.declare(vector, f"*({space} const {body.source.loose(vector)} *)({pointer} + {at * count})")
                for at in starts
            ]
            words: dict[int, str] = {}
            for offset, load in together.items():
                number, part = divmod(offset - start, count)
                if number not in words:
                    places = [number + apart * lane for lane in range(width)]
                    picks = [(chunks[at // width], at - starts[at // width]) for at in places]
                    words[number] = self._shuffled(vector, picks)
                self._take(load, words[number], word, part)

    def _take(self, load: Access, words: str, word: Type, part: int) -> None:
        """Name a load whose lanes are one part of each of these words."""
        body, bits = self._body, load.memory.itemsize * 8
        if word is load.type:
            body.names[load] = words
            return
        body.names[load] = body.declare(
            load.type, f"convert_{body.ctype(load.type, True)}({words} >> {part * bits})", True
        )
        wide = f"convert_{body.ctype(Type.I32, True)}({words}) >> {part * bits} & {(1 << bits) - 1}"
        body.names[Wide(load)] = body.declare(Type.I32, wide, True)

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

    def _interleaved(self, vector: str, parts: Sequence[str]) -> Iterator[str]:
        """As many vectors again, which hold the first lane of each part, then the second of each, and so on."""
        width, half = self._body.width, len(parts) // 2
        if half > 1 and len(parts) % 2 == 0:
            # Zipping pairs first takes fewer shuffles.
            zipped = [[*self._interleaved(vector, parts[at::half])] for at in range(half)]
            return (each for own in zip(*zipped) for each in self._interleaved(vector, own))
        picks = [(part, lane) for lane in range(width) for part in parts]
        return (self._shuffled(vector, picks[at : at + width]) for at in range(0, len(picks), width))

    def _lanes(self, run: _Run, start: int) -> tuple[str, str | None, list[str]]:
        """The pointer that all lanes share, the vector of their uneven offsets if any, and each one's address."""
        body = self._body
        even, uneven, step = body.split(run.index)
        type = f"__global {run.ctype} *"
        pointer = f"({type}){self._address(run.memory, ix.linear(even, start))}"
        if any(atom in body.taps for atom, _ in even):
            # Seeing through this, a compiler would step a pointer per lane, and run out of registers.
            pointer = body.declare(f"{type} volatile", pointer, qualifier="")
        pointer, offsets = body.declare(type, pointer, qualifier=""), None
        lanes = [pointer] * body.width
        if not same(step, 0):
            stride = body.source.scalar((run.memory, run.index.terms, "lane"), step)
            lanes = [f"{address} + {stride} * {lane}" for lane, address in enumerate(lanes)]
        if uneven:
            offsets = body.sum_of(uneven, run.memory, vector=True)
            if never_above(0, ix.linear(uneven).low):
                # An unsigned lane needs no sign extension to be added to a pointer.
                offsets = f"as_u{body.ctype(Type.INDEX, True)}({offsets})"
            lanes = [f"{address} + {offsets}.s{lane:x}" for lane, address in enumerate(lanes)]
        return pointer, offsets, lanes

    def _gather(self, run: _Run) -> None:
        """Lanes that lie anywhere. Each lane's neighbours, such as U and V or a few pixels, are fetched together."""
        size, left = run.memory.itemsize, dict(run.by_offset)
        while left:
            start, count = next(iter(left)), 1
            while (count + 1) * size <= (16 if size <= 4 else size) and start + count in left:
                count += 1
            self._gather_piece(run, start, [left.pop(start + at) for at in range(count)])

    def _gather_piece(self, run: _Run, start: int, piece: Sequence[Access]) -> None:
        body, size = self._body, run.memory.itemsize
        fetched = 1 << (len(piece) * size - 1).bit_length()
        word = BITS[max(min(fetched, 4), size)]
        per_word = word.dtype.itemsize // size
        firsts = range(start, start + len(piece), per_word)
        if fetched > len(piece) * size:
            # An RGB pixel is fetched with the byte after it, so lanes near the buffer's end go singly.
            room = self._all_have_room if fetched > 4 or scatters(body, run.index) else self._has_room
            body.give_up_if(f"!({room(run, start + fetched // size - 1)})")
        pointer, offsets, addresses = self._lanes(run, start)
        if offsets and start == next(iter(run.by_offset)):
            self._ahead.of_lanes(body, run.first, addresses)
        singly = self._lane_by_lane(addresses, word, fetched)
        if near := self._are_near(run, firsts[-1], min(len(piece), 4)):
            body.source.include("windows")
            if (key := ("windows", offsets)) not in body.names:
                body.names[key] = body.declare("Windows", f"WINDOWS_AT({offsets})")
            picked = [f"pick_words({pointer} + {first - start}, {body.names[key]})" for first in firsts]
            words, word = self._either(f"WINDOWS && {near}", picked, singly), Type.U32
        elif fetched == 1 and self._is_byte_table(run, start):
            body.source.include("byte_tables")
            words, word = self._either("BYTE_TABLES", [f"look_up_bytes({pointer}, {offsets})"], singly), Type.U32
        else:
            words = [own for _, own in zip(firsts, singly)]
        for at, load in enumerate(piece):
            self._take(load, words[at // per_word], word, at % per_word)

    def _either(self, condition: str, quick: Sequence[str], singly: Iterator[str]) -> list[str]:
        """Vectors of 32-bit words, which are fetched the quick way under this condition."""
        body = self._body
        words = [body.declare(Type.U32, "0", True, qualifier="") for _ in quick]
        with body.block(f"if ({condition})"):
            for name, own in zip(words, quick):
                body.line(f"{name} = {own};")
        with body.block("else"):
            for name, own in zip(words, singly):
                body.line(f"{name} = convert_uint16({own});")
        return words

    def _is_byte_table(self, run: _Run, start: int) -> bool:
        """Whether the lanes pick among 256 bytes that are all in the buffer."""
        body, whole = self._body, run.at(start)
        _, uneven, step = body.split(run.index)
        places = ix.linear(uneven)
        plain = body.width == 16 and body.source.index_type is Type.I32 and same(step, 0)
        inside = never_above(0, whole.low) and never_above(whole.high + 1, run.memory.length)
        return plain and same(places.low, 0) and same(places.high, 255) and inside

    def _lane_by_lane(self, addresses: Sequence[str], word: Type, nbytes: int) -> Iterator[str]:
        """From so many bytes at each lane's address: a vector of their first words, one of the second, and so on."""
        body, count = self._body, nbytes // word.dtype.itemsize
        vector, per_chunk = body.ctype(word, True), body.width // count
        # Volatile, or a compiler may join them into a gather instruction, which is slower on many processors.
        type = f"__global const volatile {body.source.loose(body.source.ctype(word, count))}"
        loads = [f"*({type} *)({at})" for at in addresses]
        chunks = [
            body.declare(vector, f"({vector})({', '.join(loads[at : at + per_chunk])})")
            for at in range(0, body.width, per_chunk)
        ]
        for number in range(count):
            places = (divmod(lane * count + number, body.width) for lane in range(body.width))
            yield self._shuffled(vector, [(chunks[chunk], place) for chunk, place in places])

    def _are_near(self, run: _Run, start: int, count: int) -> str | None:
        """The condition under which 16 bytes hold what four lanes want, or None if they never could."""
        body = self._body
        even, uneven, step = body.split(run.index)
        plain = (run.memory.itemsize, body.width, body.source.index_type, roughly(step)) == (1, 16, Type.I32, 0)
        forwards = never_above(0, ix.linear(uneven).low)
        if not (plain and forwards) or body.lane is None:
            return None
        if scatters(body, run.index):
            return None
        apart = growth(ix.linear(uneven), body.lane, 3)
        spare = 0 if apart is None else 17 - apart - count
        if is_known(spare) and spare <= 0 and any(atom in body.taps for atom, _ in even):
            # Even a branch that is never taken slows a loop over taps.
            return None
        # It is a number, not code, so that a new ratio costs no build.
        return self._has_room(run, start + 15, spare)

    def _has_room(self, run: _Run, offset: int, ever: int = 1) -> str:
        """The condition under which every lane may read as far as `offset`. It fails unless `ever` is above 0."""
        body = self._body
        even, uneven, step = body.split(run.index)
        farthest = ix.linear(uneven).high + most(step, 0) * (body.width - 1) + offset
        room = either(ever, least(run.memory.length - farthest, body.source.largest), -body.source.largest)
        return f"{body.sum_of(even, run.memory)} < {body.source.scalar((run.memory, run.at(offset), 'room'), room)}"

    def _all_have_room(self, run: _Run, offset: int) -> str:
        """As `_has_room`, from each lane's own place, since the farthest that a lane might read is the very end."""
        body = self._body
        even, uneven, step = body.split(run.index)
        room = least(run.memory.length - most(step, 0) * (body.width - 1) - offset, body.source.largest)
        places = f"{body.sum_of(uneven, run.memory, vector=True)} + {body.sum_of(even, run.memory)}"
        return f"all({places} < {body.source.scalar((run.memory, run.at(offset), 'room'), room)})"

    def store(self, stores: Sequence[Write]) -> None:
        body = self._body
        if stores[0].memory.image:
            for write in stores:
                x, y, *lanes = (body.name(arg) for arg in (*write.place, *write.values))
                place, pixel = f"(int2)((int){x}, (int){y})", f"(float4)({', '.join(lanes)})"
                body.line(f"write_imagef({body.source.pointer(write.memory)}, {place}, {pixel});")
            return
        for group in grouped(stores, lambda store: store.offset.terms).values():
            run = _Run(group)
            if body.lane is not None:
                self._store_vectors(run)
            else:
                for start, piece in self._aligned_pieces(run):
                    self._store_word(run.memory, run.at(start), [body.name(store.args[-1]) for store in piece])

    def _store_word(self, memory: Memory, index: Index, names: list[str]) -> None:
        size = memory.itemsize
        type = WORDS[size * len(names)] if len(names) > 1 else ELEMENTS[memory.itemsize]
        if len(names) > 1 and size == 8:
            names = [f"as_uint2({name})" for name in names]
        elif len(names) > 1:
            per_word = 4 // size
            names = [
                " | ".join(f"(uint){name} << {k * size * 8}" for k, name in enumerate(names[at : at + per_word]))
                for at in range(0, len(names), per_word)
            ]
        self._body.line(f"*({_space(memory)} {type} *){self._address(memory, index)} = ({type})({', '.join(names)});")

    def _joined(self, stores: Sequence[Access]) -> tuple[Type, list[str]]:
        """The vectors for some neighbouring stores, joined in words of up to 4 bytes: shifts beat shuffles."""
        body, size = self._body, stores[0].memory.itemsize
        each = math.gcd(max(4 // size, 1), len(stores))
        vector, words = body.ctype(word := BITS[size * each], True), []
        for first in range(0, len(stores), each):
            parts = [body.name(store.args[-1], True) for store in stores[first : first + each]]
            shifted = (f"convert_{vector}({part}) << {at * size * 8}" for at, part in enumerate(parts))
            words.append(body.declare(vector, " | ".join(shifted) if each > 1 else parts[0]))
        return word, words

    def _store_lanes(self, run: _Run, left: dict[int, Access]) -> None:
        """Store the first of `left` lane by lane, each time with as many of its neighbours as 16 bytes hold."""
        body, start, count = self._body, next(iter(left)), 16 // run.memory.itemsize
        while any(start + at not in left for at in range(count)):
            count //= 2
        word, words = self._joined([left.pop(start + at) for at in range(count)])
        chunks, per_lane = [*self._interleaved(body.ctype(word, True), words)], len(words)
        type = body.source.loose(body.source.ctype(word, per_lane))
        for lane, address in enumerate(self._lanes(run, start)[2]):
            chunk, first = divmod(lane * per_lane, body.width)
            digits = "".join(f"{first + at:x}" for at in range(per_lane))
            body.line(f"*(__global {type} *)({address}) = {chunks[chunk]}.s{digits};")

    def _store_vectors(self, run: _Run) -> None:
        body, left = self._body, dict(run.by_offset)
        step, pitches = body.split(run.index)[2], [factor for atom, factor in run.index.terms if atom is not body.lane]
        while left:
            start = next(iter(left))
            if not 0 < roughly(step) <= len(left) or any(start + k not in left for k in range(step)):
                self._store_lanes(run, left)
                continue
            word, words = self._joined([left.pop(start + k) for k in range(step)])
            vector, address = body.ctype(word, True), self._address(run.memory, run.at(start))
            streams = self._stream and math.gcd(start, *pitches) % (body.width * step // len(words)) == 0
            self._ahead.of_store(body, address, body.width * step * run.memory.itemsize)
            for at, value in enumerate(self._interleaved(vector, words)):
                if streams:
                    body.line(f"STREAM({value}, (__global {vector} *){address} + {at});")
                else:
                    body.line(f"(({_space(run.memory)} {body.source.loose(vector)} *){address})[{at}] = {value};")
