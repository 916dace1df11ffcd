"""Collects a kernel's arguments while its code is written, and assembles the program.

Sizes, strides and offsets all become arguments, so the text depends on structure alone and a new shape
costs no build. Every name in it is generated; no user's text gets in.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from clflow import resources
from clflow.compiler.target import Target
from clflow.errors import DeviceError
from clflow.ir.expr import Expr, Memory
from clflow.tensor import Array, Shape, ceil_div

_HELPER = re.compile(r"\b(from_half|round_to_half|to_half|to_odd_float|divide)(\d*)\(")

# A loop, and how many of its values one digit of a work-item's number picks among.
Digit = tuple[Expr, int]


@dataclass(frozen=True, eq=False)
class Kernel:
    """A program and one launch of it. The arguments are, in order: the memories, the start of each movable
    one, the table buffer if there is a table, and the scalars."""

    source: str
    function: str
    memories: tuple[Memory, ...]
    table: Array | None
    scalars: tuple[np.generic | Array, ...]
    global_size: Shape
    local_size: Shape | None
    options: str = ""
    # Whether the source is a user's, so that a failed build is the pipeline's fault.
    custom: bool = False


class Source:
    def __init__(self, target: Target, output: Memory, magnitude: int) -> None:
        if magnitude >= 1 << 62:
            raise DeviceError("its indices would not fit 64 bits")
        self.target = target
        # The margin covers rounding up to whole groups and vectors.
        self.idx = "long" if magnitude >= (1 << 31) - (1 << 20) else "int"
        self.largest = (1 << (63 if self.idx == "long" else 31)) - 1
        self._output = output
        self._memories: dict[Memory, str] = {}
        self._tables: dict[Memory, int] = {}
        self._table_size = 0
        self._scalars: dict[Hashable, tuple[str, str, int]] = {}
        self._lines: list[str] = []

    def scalar(self, key: Hashable, value: int, type: str = "idx") -> str:
        """The argument that holds `value`. Only equal keys share one: equal values may be a coincidence."""
        return self._scalars.setdefault(key, (f"p{len(self._scalars)}", self.idx if type == "idx" else type, value))[0]

    def pointer(self, memory: Memory) -> str:
        if memory.local:
            return "staged"
        if memory.table is not None:
            if memory not in self._tables:
                self._tables[memory] = self._table_size
                self._table_size += ceil_div(len(memory.table), 4) * 4
            return f"(tables + {self.scalar(memory, self._tables[memory])})"
        name = self._memories.setdefault(memory, f"m{len(self._memories)}")
        return f"({name} + {name}_start)" if memory.movable else name

    def quotient(self, key: Hashable, dividend: str, divisor: int, width: str = "") -> str:
        """A quotient of numbers that are not negative, without the cost of a division."""
        if self.idx == "long":
            return f"({dividend}) / {self.scalar((key, 'divisor'), divisor)}"
        shift = (divisor - 1).bit_length()
        multiplier = self.scalar((key, "multiplier"), (((1 << shift) - divisor) << 32) // divisor + 1, "uint")
        return f"QUOTIENT({width}, {dividend}, {multiplier}, {self.scalar((key, 'shift'), shift)})"

    def digits(self, number: str, sizes: Sequence[int]) -> tuple[list[str], list[str]]:
        """Statements that cut `number` into digits of `sizes`, fastest first, and the digits' names."""
        lines, names = [], []
        for at, size in enumerate(sizes[:-1]):
            key, name = ("digit", number, at), f"{number}_{at}"
            rest = number if at == 0 else f"{number}_{at - 1}_rest"
            lines.append(f"const idx {name}_rest = {self.quotient(key, rest, size)};")
            lines.append(f"const idx {name} = {rest} - {name}_rest * {self.scalar((key, 'divisor'), size)};")
            names.append(name)
        return lines, [*names, f"{number}_{len(sizes) - 2}_rest" if len(sizes) > 1 else number]

    def define(self, **macros: object) -> None:
        self._lines += [f"#define {name} {value}" for name, value in macros.items()]

    def define_sizes(self, **sizes: int) -> None:
        """Names for the skeleton whose values are arguments."""
        self.define(**{name: self.scalar(name, value) for name, value in sizes.items()})

    def function(self, result: str, name: str, parameters: str, body: Sequence[str]) -> None:
        self._lines += [
            "",
            f"INLINE {result} {name}(PARAMETERS, {parameters}) {{",
            *(f"    {line}" for line in body),
            "}",
        ]

    def finish(self, skeleton: str, items: int, group: int) -> Kernel:
        parameters = [self._declare(memory, name) for memory, name in self._memories.items()]
        parameters += [f"const long {name}_start" for memory, name in self._memories.items() if memory.movable]
        table = np.zeros(self._table_size, np.uint32)
        for memory, start in self._tables.items():
            assert memory.table is not None
            table[start : start + len(memory.table)] = memory.table
        definitions, numbers, table = self._pack(table, self.target.argument_bytes - 8 * (len(parameters) + 2))
        parameters += ["__global const uint *restrict tables"] * bool(table.size) + ["const Numbers numbers"]
        code = "\n".join([*definitions, *self._lines])
        text = [
            *self._preamble(code),
            f"#define PARAMETERS {', '.join(parameters)}",
            f"#define ARGUMENTS {', '.join(parameter.split()[-1] for parameter in parameters)}",
            code,
            "",
            resources.kernel_source(skeleton),
        ]
        exact = self.target.exact_division and "divide" in code
        return Kernel(
            "\n".join(text),
            skeleton,
            tuple(self._memories),
            table if table.size else None,
            (numbers,),
            (ceil_div(items, group) * group,),
            (group,),
            self.target.build_options + " -cl-fp32-correctly-rounded-divide-sqrt" * exact,
        )

    def _declare(self, memory: Memory, name: str) -> str:
        if memory.image:
            return f"{'__write_only' if memory is self._output else '__read_only'} image2d_t {name}"
        return f"__global {'' if memory is self._output else 'const '}{memory.ctype} *restrict {name}"

    def _pack(self, table: Array, room: int) -> tuple[list[str], Array, Array]:
        """The scalars as one argument of 32-bit words, since each argument adds to the cost of every launch.

        Gives their definitions, that argument, and the table with the words that the device has no room for in it.
        """
        # The first word says where in the table those start.
        words, most = [len(table)], max(room // 4, 1)

        def word(bits: int) -> str:
            at = len(words)
            words.append(bits % (1 << 32))
            return f"numbers.words[{at}]" if at < most else f"tables[numbers.words[0] + {at - most}]"

        macros = []
        for name, type, value in self._scalars.values():
            bits = f"upsample({word(value >> 32)}, {word(value)})" if type.endswith("long") else word(value)
            macros.append(f"#define {name} (({type}){bits})")
        numbers, spilled = np.array(words[:most], np.uint32), np.array(words[most:], np.uint32)
        definitions = [f"typedef struct {{ uint words[{len(numbers)}]; }} Numbers;", *macros]
        return definitions, numbers, np.concatenate([table, spilled])

    def _preamble(self, code: str) -> list[str]:
        target, lines = self.target, []
        if "double" in code:
            if not target.doubles:
                raise DeviceError("this device has no float64 arithmetic; convert the data on the host")
            lines.append("#pragma OPENCL EXTENSION cl_khr_fp64 : enable")
        flags = {
            "USES_IMAGES": any(memory.image for memory in self._memories),
            "ON_CPU": target.kind == "cpu",
            "HAS_PREFETCH": target.prefetch,
            "EXACT_DIVISION": target.exact_division,
        }
        lines += [f"#define {name}" for name, on in flags.items() if on]
        lines += [f"#define idx {self.idx}", f"#define uidx u{self.idx}", resources.kernel_source("common")]
        lines += [resources.kernel_source("windows")] * ("pick_words" in code)
        called = set(_HELPER.findall(code))
        if helpers := sorted(called | {("round_to_half", width) for name, width in called if name == "to_half"}):
            lines += [
                resources.kernel_source("numbers"),
                *(f"{name.upper()}({width})" for name, width in helpers),
            ]
        return [*lines, *(f"LOOSE({type})" for type in sorted(set(re.findall(r"\bloose_(\w+)", code))))]


def coordinates(source: Source, number: str, digits: Sequence[Digit]) -> tuple[list[str], dict[Expr, str], str]:
    """Statements that turn a work-item's number into a value for each loop; their names; and the condition
    under which the item lies past the end of a loop that several digits make up."""
    lines, names = source.digits(number, [size for _, size in digits])
    sums: dict[Expr, list[str]] = {}
    weights: dict[Expr, int] = {}
    for at, ((loop, size), name) in enumerate(zip(digits, names)):
        weighted = f"{name} * {source.scalar(('weight', number, at), weights[loop])}" if loop in weights else name
        sums.setdefault(loop, []).append(weighted)
        weights[loop] = weights.get(loop, 1) * size
    bound = {loop: f"i{at}" for at, loop in enumerate(sums)}
    lines += [f"const idx {bound[loop]} = {' + '.join(parts)};" for loop, parts in sums.items()]
    past = [f"{bound[loop]} >= {source.scalar(loop, loop.data)}" for loop, parts in sums.items() if len(parts) > 1]
    return lines, bound, " || ".join(past)


def remaining_digits(loops: Sequence[Expr], inner: Sequence[Digit]) -> list[Digit]:
    """The `inner` digits, cut down to what their loops hold, then one digit for the rest of each loop."""
    left = {loop: int(loop.data) for loop in loops}
    digits = []
    for loop, size in inner:
        # Just over a multiple of `size`, a loop would leave almost half of the items idle.
        size = ceil_div(left[loop], ceil_div(left[loop], size)) if left[loop] < 4 * size else size
        digits.append((loop, size))
        left[loop] = ceil_div(left[loop], size)
    return [*digits, *left.items()]
