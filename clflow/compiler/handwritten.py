"""Makes the kernels of a hand-written program: its source, under the generated definition of each name that it uses."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from clflow.compiler import passes
from clflow.compiler.codegen.body import Body
from clflow.compiler.codegen.emit import Emitter
from clflow.compiler.codegen.source import Source
from clflow.compiler.fusion import Fuser
from clflow.compiler.kernel import Kernel
from clflow.compiler.nest import Nest
from clflow.compiler.storage import BufferStorage, Computed
from clflow.compiler.target import Target
from clflow.errors import DeviceError
from clflow.ir import access, numbers, values
from clflow.ir import index as ix
from clflow.ir.expr import Expr
from clflow.ir.handwritten import Launch, Program
from clflow.ir.memory import Memory
from clflow.ir.node import Node
from clflow.ir.ops import Op
from clflow.ir.sizes import ceiling, most
from clflow.ir.tensor import ceil_div
from clflow.ir.types import Type


class Pointer(NamedTuple):
    """A dense buffer. An empty tensor has no `memory`."""

    memory: Memory | None
    dtype: np.dtype[Any]
    written: bool = False

    @property
    def written_memories(self) -> list[Memory]:
        return [self.memory] if self.memory and self.written else []


class Accessor(NamedTuple):
    """A generated function of an index. It returns what `nest` would store or, given a `value`, stores that."""

    nest: Nest
    dtype: np.dtype[Any]
    value: Expr | None = None

    @property
    def written_memories(self) -> list[Memory]:
        return [store.memory for store in self.nest.stores if self.value]


def reader(node: Node, fuser: Fuser) -> Accessor:
    """Whatever stages work `node` out are fused into it."""
    loops = tuple(ix.variable(size, vague=True) for size in node.type.shape)
    bits = fuser.read(node, tuple(map(ix.of, loops)))
    store = access.store(Memory(node.type.dtype.itemsize), ix.fixed(0), bits)
    return Accessor(Nest(loops, (store,), specialised=False), node.type.dtype)


def writer(node: Node, last: Node, axes: Sequence[int], fuser: Fuser) -> Accessor:
    """It takes an element of `node` through the stages up to `last`, whose axes are these of `node`'s."""
    loops = tuple(ix.variable(size, vague=True) for size in node.type.shape)
    # To the stages, the value is one from memory, and so may be any NaN.
    value = access.load(Memory(node.type.dtype.itemsize), ix.fixed(0))
    if last not in fuser.boxes:
        return Accessor(Nest(loops, (), specialised=False), node.type.dtype, value)
    storage, index = fuser.storages[last], tuple(ix.of(loops[axis]) for axis in axes)
    assert isinstance(storage, BufferStorage)
    bits = value if last is node else Fuser({node: Computed(value)}, fuser.boxes).compute(last, index)
    needed = (values.within(at - start, stop - start) for at, (start, stop) in zip(index, fuser.boxes[last]))
    store = access.store(storage.memory, ix.dot(index, storage.strides, storage.offset), bits, values.every(*needed))
    return Accessor(Nest(loops, (store,), specialised=False), node.type.dtype, value)


def _define_accessor(source: Source, name: str, accessor: Accessor) -> None:
    nest, dtype, value = accessor
    if not source.target.doubles:
        nest = passes.run(passes.WITHOUT_DOUBLES, nest)
    ctype, function = source.ctype(numbers.stored_type(dtype)), f"access_{name.lower()}"
    bound: dict[Expr, str] = {loop: f"i{at}" for at, loop in enumerate(nest.loops)}
    parameters = dict.fromkeys(bound.values(), "idx")
    if value is None:
        body, (bits,) = Body(source, bound), nest.target.values
        Emitter(body).write([bits])
        body.line(f"return as_{ctype}({body.name(bits)});")
    else:
        body = Body(source, bound | {value: f"as_{source.ctype(value.type)}(value)"})
        parameters["value"] = ctype
        Emitter(body).stores(nest)
    declared = [f"const {type} {parameter}" for parameter, type in parameters.items()]
    source.function(ctype if value is None else "void", function, ", ".join(declared), body.lines)
    source.define_text(
        **{f"{name}({', '.join(parameters)})": f"{function}({', '.join(['ARGUMENTS', *parameters])})"},
        **{f"{name}_TYPE": ctype},
    )


def _define_pointer(source: Source, name: str, pointer: Pointer) -> None:
    memory, dtype, written = pointer
    ctype = source.ctype(numbers.stored_type(dtype))
    address = source.pointer(memory) if memory else "0"
    source.define_text(**{name: f"((__global {'const ' * (not written)}{ctype} *){address})", f"{name}_TYPE": ctype})


def _number(source: Source, name: str, number: int | Expr) -> str:
    if not isinstance(number, Expr):
        return source.scalar(name, number)
    bits = number.args[0] if number.op is Op.REINTERPRET else number
    assert isinstance(bits, values.Constant) and bits.op is Op.PARAMETER
    return f"as_{source.ctype(number.type)}({source.scalar(name, bits.bits, bits.type)})"


def _table(entries: np.ndarray[Any, Any]) -> Pointer:
    words = np.zeros(max(ceil_div(entries.nbytes, 4), 1), np.uint32)
    words.view(np.uint8)[: entries.nbytes] = np.frombuffer(entries.tobytes(), np.uint8)
    return Pointer(Memory(4, table=words), entries.dtype)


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
    source = Source(target, None, ceiling(*magnitudes))
    source.include("handwritten")
    if program.doubles:
        source.ctype(Type.F64)
    if program.divides:
        source.provide(Op.DIVIDE, "")
    tables = {name: _table(entries) for name, entries in program.tables.items()}
    for name, operand in {**operands, **tables}.items():
        define: Callable[..., None] = _define_accessor if isinstance(operand, Accessor) else _define_pointer
        define(source, name, operand)
        source.writes(*operand.written_memories)
    source.define_text(**{name: _number(source, name, number) for name, number in program.numbers.items()})
    source.define_text(
        **{name: own if isinstance(own, str) else str(int(own)) for name, own in program.defines.items()}
    )
    kernel = source.finish(program.files[-1], 1, 1, before=program.files[:-1])
    return [
        replace(kernel, function=function, global_size=(groups * size,), local_size=(size,))
        for function, groups, size in launches
    ]


def zeroing(memory: Memory, target: Target) -> Kernel:
    share, group = (max(16 // memory.itemsize, 1), target.group) if target.kind == "gpu" else (1 << 16, 1)
    launch = Launch("zero", ceil_div(memory.length, share * group), group)
    program = Program(["zero"], [launch], defines={"SHARE": share}, numbers={"LENGTH": memory.length})
    return kernels(program, {"BUFFER": Pointer(memory, memory.type.dtype, written=True)}, target)[0]
