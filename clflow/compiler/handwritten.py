"""Makes the kernels of a hand-written program: its source, under the generated definition of each name that it uses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from clflow.compiler import passes
from clflow.compiler.codegen.accessors import Accessor, Pointer, define_accessor, define_pointer
from clflow.compiler.codegen.source import SourceWriter
from clflow.compiler.fusion import Fuser
from clflow.compiler.kernel import Kernel
from clflow.compiler.nest import Nest
from clflow.compiler.storage import BufferStorage, Computed
from clflow.compiler.target import Target
from clflow.errors import DeviceError
from clflow.ir import access, values
from clflow.ir import index as ix
from clflow.ir.access import Access
from clflow.ir.expr import Expr
from clflow.ir.handwritten import Program
from clflow.ir.index import Index, Indices, Variable
from clflow.ir.memory import Memory
from clflow.ir.node import Box, Node
from clflow.ir.ops import Op
from clflow.ir.sizes import ceiling, most, same
from clflow.ir.tensor import Shape, ceil_div
from clflow.ir.types import Type
from clflow.ir.values import Fold


def _loops(node: Node, merged: bool) -> tuple[list[Variable], Indices]:
    """One for each index that a kernel gives, fastest first, and the element that they name."""
    shape = node.type.shape
    loops = [ix.variable(size) for size in ((*shape[:-2], shape[-2] * shape[-1]) if merged else shape)]
    index = tuple(map(ix.of, loops))
    return loops[::-1], (*index[:-1], *ix.divide(index[-1], shape[-1])) if merged else index


def _in_box(index: Indices, box: Box, shape: Shape, merged: bool) -> Expr:
    if merged and same(box[-1][1] - box[-1][0], run := shape[-1]):
        index, box = (*index[:-2], ix.ravel(index[-2:], shape[-2:])), (*box[:-2], (box[-2][0] * run, box[-2][1] * run))
    return values.every(*(values.within(at - start, stop - start) for at, (start, stop) in zip(index, box)))


def runs_straight(accessor: Accessor) -> bool:
    """Whether neighbours along its last index are neighbours in all the memory that it touches, and cost little."""
    nest = accessor.nest
    for expr in (expr for expr in nest.expressions if nest.loops and nest.loops[0] in expr.variables):
        if expr.type is Type.INDEX and not isinstance(expr, Index | Variable):
            return False
        if isinstance(expr, Access) and not (same(step := expr.offset.stride(nest.loops[0]), 1) or same(step, 0)):
            return False
    return not any(isinstance(expr, Fold) or expr.op in (Op.CHOOSE, Op.TEXEL) for expr in nest.expressions)


def _if_plain(bits: Expr, loops: Sequence[Variable]) -> Access | None:
    if not (isinstance(bits, Access) and bits.op in (Op.LOAD, Op.STORE) and loops):
        return None
    along = [(atom, factor) for atom, factor in bits.offset.terms if loops[0] in atom.variables]
    return bits if len(along) == 1 and along[0][0] is loops[0] and same(along[0][1], 1) else None


def reader(node: Node, fuser: Fuser, merged: bool) -> Accessor:
    """Whatever stages work `node` out are fused into it."""
    loops, index = _loops(node, merged)
    bits = fuser.read(node, index)
    store = access.store(Memory(node.type.dtype.itemsize), ix.fixed(0), bits)
    return Accessor(Nest(tuple(loops), (store,), specialised=True), node.type.dtype, _if_plain(bits, loops))


def writer(node: Node, last: Node, axes: Sequence[int], storage: BufferStorage, fuser: Fuser, merged: bool) -> Accessor:
    """It takes an element of `node` through the stages up to `last`, whose axes are these of `node`'s."""
    loops, given = _loops(node, merged)
    # To the stages, the value is one from memory: it differs among the lanes of a vector, and may be any NaN.
    value = access.load(Memory(node.type.dtype.itemsize), ix.of(loops[0]) if loops else ix.fixed(0))
    if last not in fuser.boxes:
        return Accessor(Nest(tuple(loops), (), specialised=True), node.type.dtype, value=value)
    index = tuple(given[axis] for axis in axes)
    bits = value if last is node else Fuser({**fuser.storages, node: Computed(value)}, fuser.boxes).compute(last, index)
    needed = _in_box(index, fuser.boxes[last], last.type.shape, merged)
    store = access.store(storage.memory, ix.dot(index, storage.strides, storage.offset), bits, needed)
    nest = passes.run(passes.FOR_ELEMENTS, Nest(tuple(loops), (store,), specialised=True))
    return Accessor(nest, node.type.dtype, _if_plain(store, loops) if bits is value else None, value)


def _number(source: SourceWriter, name: str, number: int | Expr) -> str:
    if not isinstance(number, Expr):
        return source.scalar(name, number)
    bits = number.args[0] if number.op is Op.REINTERPRET else number
    assert isinstance(bits, values.Constant) and bits.op is Op.PARAMETER
    return f"as_{source.ctype(number.type)}({source.scalar(name, bits.bits, bits.type)})"


def _table(entries: np.ndarray[Any, Any]) -> Pointer:
    words = np.zeros(max(ceil_div(entries.nbytes, 4), 1), np.uint32)
    words.view(np.uint8)[: entries.nbytes] = np.frombuffer(entries.tobytes(), np.uint8)
    return Pointer(Memory(4, table=words), entries.dtype)


def _sharing_record(launches: Sequence[Kernel]) -> list[Kernel]:
    """The first has the starts and the sizes of them all. Each later one's section is one word, and follows at once."""
    first, *later = launches
    length = len(first.memories) + len(first.sizes or ())
    return [
        replace(first, scalars=(*first.scalars, np.int32(0))),
        *(
            replace(kernel, scalars=(*kernel.scalars, np.int32(length + at)), sizes=(), shares_record=True)
            for at, kernel in enumerate(later, 1)
        ),
    ]


def kernels(program: Program, operands: Mapping[str, Pointer | Accessor], target: Target) -> list[Kernel]:
    """One for each launch. `operands` are the inputs, the outputs and the scratch buffers."""
    launches = [launch._replace(groups=most(launch.groups, 1)) for launch in program.launches]
    if (largest := max(launch.group_size for launch in launches)) > target.max_group:
        raise DeviceError(f"needs work-groups of {largest}, but the device runs at most {target.max_group}")
    magnitudes = [launch.groups * launch.group_size for launch in launches]
    for operand in operands.values():
        if isinstance(operand, Accessor):
            magnitudes.append(operand.nest.magnitude())
        elif operand.memory:
            magnitudes.append(operand.memory.length)
    source = SourceWriter(target, None, ceiling(*magnitudes))
    source.include("handwritten")
    source.shares_record = target.general and len(launches) > 1
    if program.doubles:
        source.ctype(Type.F64)
    if program.divides:
        source.provide(Op.DIVIDE, "")
    tables = {name: _table(entries) for name, entries in program.tables.items()}
    for name, operand in {**operands, **tables}.items():
        if isinstance(operand, Accessor):
            define_accessor(source, name, operand, program.vectors)
        else:
            define_pointer(source, name, operand)
        source.writes(*operand.written_memories)
    source.define_text(**{name: _number(source, name, number) for name, number in program.numbers.items()})
    source.define_text(
        **{name: own if isinstance(own, str) else str(int(own)) for name, own in program.defines.items()}
    )
    kernel = source.finish(program.files[-1], 1, 1, before=program.files[:-1])
    made = [
        replace(kernel, function=function, global_size=(groups * size,), local_size=(size,))
        for function, groups, size in launches
    ]
    return _sharing_record(made) if source.shares_record else made
