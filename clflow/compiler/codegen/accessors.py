"""Writes the macros through which a hand-written kernel reaches its buffers. kernels/handwritten.cl lists them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from clflow.compiler import passes
from clflow.compiler.codegen.body import Body
from clflow.compiler.codegen.emit import Emitter
from clflow.compiler.codegen.source import SourceWriter
from clflow.compiler.nest import Nest
from clflow.ir import numbers
from clflow.ir.access import Access
from clflow.ir.expr import Expr
from clflow.ir.memory import Memory

_WIDTH = 16


class Pointer(NamedTuple):
    """A dense buffer. An empty tensor has no `memory`."""

    memory: Memory | None
    dtype: np.dtype[Any]
    written: bool = False

    @property
    def written_memories(self) -> list[Memory]:
        return [self.memory] if self.memory and self.written else []


class Accessor(NamedTuple):
    """A function of an index. It returns what `nest` would store or, given a `value`, stores that.

    `plain` is its one access, if it does no more than that, and neighbours on the last axis lie side by side.
    """

    nest: Nest
    dtype: np.dtype[Any]
    plain: Access | None = None
    value: Expr | None = None

    @property
    def written_memories(self) -> list[Memory]:
        return [store.memory for store in self.nest.stores if self.value]


def define_pointer(source: SourceWriter, name: str, pointer: Pointer) -> None:
    memory, dtype, written = pointer
    ctype, address = source.ctype(numbers.stored_type(dtype)), source.pointer(memory) if memory else "0"
    source.define_text(**{name: f"((__global {'const ' * (not written)}{ctype} *){address})", f"{name}_TYPE": ctype})


def _define(source: SourceWriter, macro: str, result: str, parameters: Mapping[str, str], lines: Sequence[str]) -> None:
    function = f"access_{macro.lower()}"
    source.function(result, function, ", ".join(f"{type} {name}" for name, type in parameters.items()), lines)
    source.define_text(**{f"{macro}({', '.join(parameters)})": f"{function}({', '.join(['ARGUMENTS', *parameters])})"})


def _transfer(body: Body, nest: Nest, value: Expr | None, ctype: str) -> None:
    """The statements of a reader, which set `result`, or of a writer."""
    vector = body.lane is not None
    if value is None:
        (bits,) = nest.target.values
        Emitter(body).write([bits])
        body.line(f"*result = as_{ctype}({body.name(bits, vector)});")
    else:
        body.names[value] = f"as_{body.ctype(value.type, vector)}(value)"
        Emitter(body).stores(nest)


def _define_vectors(source: SourceWriter, name: str, accessor: Accessor, bound: Mapping[Expr, str], ctype: str) -> None:
    """Where a condition differs among the lanes, as at a padded border, they go singly."""
    nest, _, _, value = accessor
    vector, indices = f"{ctype}{_WIDTH}", dict.fromkeys(bound.values(), "idx")
    *outer, last = indices
    single = ", ".join([*outer, f"{last} + lane"])
    each = f"for (int lane = 0; lane < {_WIDTH}; lane++)"
    if value is None:
        own, handed = {"*result": vector}, "&result"
        first, slow = f"{vector} result;", [f"{each} lanes[lane] = {name}({single});", "return vload16(0, lanes);"]
    else:
        own, handed = {"value": vector}, "value"
        first, slow = "", ["vstore16(value, 0, lanes);", f"{each} {name}({single}, lanes[lane]);"]
    quick = []
    if source.target.vectors and source.target.kind == "cpu" and nest.stores and nest.suits_vectors:
        body = Body(source, bound, nest.loops[0], _WIDTH)
        _transfer(body, passes.run(passes.FOR_VECTORS, nest), value, vector)
        declared = ", ".join(f"{type} {parameter}" for parameter, type in (indices | own).items())
        source.function("idx", attempt := f"attempt_{name.lower()}", declared, [*body.lines, "return -1;"])
        done = "return result;" if value is None else "return;"
        quick = [first, f"if ({attempt}(ARGUMENTS, {', '.join(indices)}, {handed}) < 0) {done}"]
    lines = [*quick, f"{ctype} lanes[{_WIDTH}];", *slow]
    _define(source, f"{name}_{_WIDTH}", *((vector, indices) if value is None else ("void", indices | own)), lines)


def define_accessor(source: SourceWriter, name: str, accessor: Accessor, vectors: bool) -> None:
    if not source.target.doubles:
        accessor = accessor._replace(nest=passes.run(passes.WITHOUT_DOUBLES, accessor.nest))
    nest, dtype, plain, value = accessor
    ctype = source.ctype(numbers.stored_type(dtype))
    bound: dict[Expr, str] = {loop: f"i{at}" for at, loop in enumerate(reversed(nest.loops))}
    indices, body = dict.fromkeys(bound.values(), "idx"), Body(source, bound)
    source.define_text(**{f"{name}_TYPE": ctype})
    _transfer(body, nest, value, ctype)
    if value is None:
        _define(source, name, ctype, indices, [f"{ctype} result[1];", *body.lines, "return *result;"])
    else:
        _define(source, name, "void", indices | {"value": ctype}, body.lines)
    if plain:
        body, pointer = Body(source, bound), f"__global {'const ' * (value is None)}{ctype} *"
        Emitter(body).write([plain.offset])
        address = f"return ({pointer}){source.pointer(plain.memory)} + {body.name(plain.offset)};"
        _define(source, f"{name}_AT", pointer, indices, [*body.lines, address])
    if vectors and nest.loops:
        _define_vectors(source, name, accessor, bound, ctype)
