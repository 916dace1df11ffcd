"""Collects a kernel's arguments while its code is written, and assembles the program.

Sizes, strides and offsets all become arguments, so the text depends on structure alone and a new shape
costs no build. Those that are symbols come from the item's record. Every name in it is generated; no user's text
gets in.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from clflow import resources
from clflow.compiler.codegen import spelling
from clflow.compiler.kernel import Kernel
from clflow.compiler.target import Target
from clflow.errors import DeviceError
from clflow.ir.columns import bit_length
from clflow.ir.memory import Memory
from clflow.ir.ops import Op
from clflow.ir.sizes import column_rule, is_known
from clflow.ir.tensor import Array, ceil_div
from clflow.ir.types import Type


@column_rule(0, 1 << 32, takes_ints=True)
def _reciprocal(divisor: int) -> tuple[int, int]:
    """The multiplier and the shift that `QUOTIENT` takes."""
    shift = bit_length(divisor - 1)
    return (((1 << shift) - divisor) << 32) // divisor + 1, shift


class SourceWriter:
    def __init__(self, target: Target, output: Memory | None, magnitude: int) -> None:
        self.target = target
        # The margin covers rounding up to whole groups and vectors.
        self.index_type = Type.I64 if magnitude >= (1 << 31) - (1 << 20) else Type.I32
        if magnitude >= 1 << 62:
            raise DeviceError("its indices would not fit 64 bits")
        self.largest = int(np.iinfo(self.index_type.dtype).max)
        self._outputs = {output}
        self._memories: dict[Memory, str] = {}
        self._tables: dict[Memory, int] = {}
        self._table_size = 0
        self._scalars: dict[Hashable, tuple[str, Type, int]] = {}
        self._lines: list[str] = []
        # What the code calls for: types, functions by macro and width, unaligned types, and files of kernels/.
        self._types: set[Type] = set()
        self._helpers: set[tuple[str, str]] = set()
        self._loose: set[str] = set()
        self._included = {"common": None}
        # Whether launches take the argument `behind`: how far before their own section the one that they read lies.
        self.shares_record = False

    def ctype(self, type: Type, width: int = 1) -> str:
        self._types.add(type)
        if width == 1:
            return spelling.NAMES[type]
        return f"{spelling.NAMES[self.index_type if type is Type.INDEX else type]}{width}"

    def loose(self, ctype: str) -> str:
        """The same type, at any address."""
        self._loose.add(ctype)
        return f"loose_{ctype}"

    def include(self, name: str) -> None:
        self._included[name] = None

    def writes(self, *memories: Memory) -> None:
        self._outputs.update(memories)

    def provide(self, op: Op, width: str) -> None:
        """Define the functions, if any, that an op is written with."""
        for macro in spelling.HELPERS.get(op, ()):
            self.include("numbers")
            self._helpers.add((macro, width))

    def scalar(self, key: Hashable, value: int, type: Type = Type.INDEX) -> str:
        """The argument that holds `value`. Only equal keys share one: equal values may be a coincidence."""
        type = self.index_type if type is Type.INDEX else type
        return self._scalars.setdefault(key, (f"p{len(self._scalars)}", type, value))[0]

    def pointer(self, memory: Memory) -> str:
        if memory.local:
            return "staged"
        if memory.table is not None:
            if memory not in self._tables:
                self._tables[memory] = self._table_size
                self._table_size += ceil_div(len(memory.table), 4) * 4
            return f"(tables + {self.scalar(memory, self._tables[memory])})"
        name = self._memories.setdefault(memory, f"m{len(self._memories)}")
        starts = [f"{name}_start"] * memory.movable + [f"record.{name}"] * (self.target.general and not memory.image)
        return f"({' + '.join([name, *starts])})" if starts else name

    def quotient(self, key: Hashable, dividend: str, divisor: int, width: str = "") -> str:
        """A quotient of numbers that are not negative, without the cost of a division."""
        if self.index_type is Type.I64:
            return f"({dividend}) / {self.scalar((key, 'divisor'), divisor)}"
        factor, shift = _reciprocal(divisor)
        multiplier = self.scalar((key, "multiplier"), factor, Type.U32)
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

    def define_text(self, **macros: str) -> None:
        self._lines += [f"#define {name} {text}" for name, text in macros.items()]

    def define(self, **numbers: int) -> None:
        """Names for the skeleton whose values are part of the source."""
        self.define_text(**{name: str(int(number)) for name, number in numbers.items()})

    def define_sizes(self, type: Type = Type.INDEX, /, **sizes: int) -> None:
        """Names for the skeleton whose values are arguments."""
        self.define_text(**{name: self.scalar(name, value, type) for name, value in sizes.items()})

    def function(self, result: str, name: str, parameters: str, body: Sequence[str], inline: bool = True) -> None:
        kind = "INLINE" if inline else "static __attribute__((noinline))"
        self._lines += [
            "",
            f"{kind} {result} {name}(PARAMETERS{', ' * bool(parameters)}{parameters}) {{",
            *(f"    {line}" for line in body),
            "}",
        ]

    def finish(self, skeleton: str, items: int, group: int, before: Sequence[str] = ()) -> Kernel:
        """`before` are files that go ahead of the skeleton, and like it use the generated definitions."""
        parameters = [self._declare(memory, name) for memory, name in self._memories.items()]
        parameters += [f"const long {name}_start" for memory, name in self._memories.items() if memory.movable]
        table = np.zeros(self._table_size, np.uint32)
        for memory, start in self._tables.items():
            assert memory.table is not None
            table[start : start + len(memory.table)] = memory.table
        definitions, numbers, table = self._pack(table, self.target.argument_bytes - 8 * (len(parameters) + 4))
        general = self.target.general
        sizes, record = self._record() if general else ((), ["#define READ_RECORD", "#define FIRST_GROUP 0"])
        parameters += ["__global const uint *restrict tables"] * bool(table.size)
        launched = [*parameters, *["__global const long *restrict records"] * general, "const Numbers numbers"]
        parameters += ["const Numbers numbers", *["const Record record"] * general]
        places = ["const int behind"] * self.shares_record + ["const int section"] * general
        code = "\n".join([*definitions, *record, *self._lines])
        text = [
            *self._preamble(),
            f"#define KERNEL_PARAMETERS {', '.join(launched + places)}",
            f"#define PARAMETERS {', '.join(parameters)}",
            f"#define ARGUMENTS {', '.join(parameter.split()[-1] for parameter in parameters)}",
            code,
            "",
            *map(resources.kernel_source, [*(name for name in before if name not in self._included), skeleton]),
        ]
        exact = self.target.exact_division and any(macro in ("DIVIDE", "ROOT") for macro, _ in self._helpers)
        return Kernel(
            "\n".join(text),
            skeleton,
            tuple(self._memories),
            table if table.size else None,
            (numbers,),
            (ceil_div(items, group) * group,),
            (group,),
            self.target.build_options + " -cl-fp32-correctly-rounded-divide-sqrt" * exact,
            sizes=sizes if general else None,
        )

    def _record(self) -> tuple[tuple[int, ...], list[str]]:
        """The symbols among the scalars, and the definitions by which a skeleton reads them from its record."""
        self.include("records")
        symbols = [(name, type, value) for name, type, value in self._scalars.values() if not is_known(value)]
        sizes = tuple(dict.fromkeys(value for _, _, value in symbols))
        places = {size: at for at, size in enumerate(sizes, 1 + len(self._memories))}
        fields = [("long", name, at) for at, name in enumerate(["group", *self._memories.values()])]
        fields += [(spelling.NAMES[type], f"own_{name}", places[value]) for name, type, value in symbols]
        found = "__global const long *const words = clflow_find_record(records, section)"
        entries = (f"words[{at}{' - behind' * (self.shares_record and at > 0)}]" for *_, at in fields)
        return sizes, [
            f"typedef struct {{ {' '.join(f'{ctype} {name};' for ctype, name, _ in fields)} }} Record;",
            f"#define READ_RECORD {found}; const Record record = {{{', '.join(entries)}}}",
            "#define FIRST_GROUP record.group",
            *(f"#define {name} record.own_{name}" for name, _, _ in symbols),
        ]

    def _declare(self, memory: Memory, name: str) -> str:
        if memory.image:
            return f"{'__write_only' if memory in self._outputs else '__read_only'} image2d_t {name}"
        return f"__global {'' if memory in self._outputs else 'const '}{spelling.NAMES[memory.type]} *restrict {name}"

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
        for name, type, value in (scalar for scalar in self._scalars.values() if is_known(scalar[2])):
            bits = f"upsample({word(value >> 32)}, {word(value)})" if type.dtype.itemsize == 8 else word(value)
            macros.append(f"#define {name} (({spelling.NAMES[type]}){bits})")
        numbers, spilled = np.array(words[:most], np.uint32), np.array(words[most:], np.uint32)
        definitions = [f"typedef struct {{ uint words[{len(numbers)}]; }} Numbers;", *macros]
        return definitions, numbers, np.concatenate([table, spilled])

    def _preamble(self) -> list[str]:
        target, lines = self.target, []
        if Type.F64 in self._types:
            if not target.doubles:
                raise DeviceError("this device has no float64 arithmetic; convert the data on the host")
            lines.append("#pragma OPENCL EXTENSION cl_khr_fp64 : enable")
        flags = {
            "USES_IMAGES": any(memory.image for memory in self._memories),
            "ON_CPU": target.kind == "cpu",
            "WIDE_VECTORS": target.wide_vectors and "byte_tables" in self._included,
            "HAS_PREFETCH": target.prefetch,
            "EXACT_DIVISION": target.exact_division,
        }
        lines += [f"#define {name}" for name, on in flags.items() if on]
        index = spelling.NAMES[self.index_type]
        lines += [f"#define idx {index}", f"#define uidx u{index}", *map(resources.kernel_source, self._included)]
        lines += [f"{macro}({width})" for macro, width in sorted(self._helpers)]
        return [*lines, *(f"LOOSE({type})" for type in sorted(self._loose))]
