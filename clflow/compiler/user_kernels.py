"""Makes the kernel of a `kernel` stage: as its user wrote it or, for a general plan, rewritten to take a whole list.

The rewrite moves each pointer and size into the function's body, where it is set from the item's record. Within that
body, get_global_id and its like are macros that answer for the item's own launch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from clflow import resources
from clflow.compiler.codegen.accessors import Pointer
from clflow.compiler.kernel import Kernel
from clflow.compiler.target import Target
from clflow.compiler.user_source import REWRITTEN, Function, find_function, is_plain_number
from clflow.ir.handwritten import NamedSize, UserKernel
from clflow.ir.sizes import roughly
from clflow.ir.tensor import Shape, ceil_div

# The work-items in a group, where the user leaves that open. A CPU finds its item's record once for each group.
_CPU_GROUP = 2048


def _takes_lists(kernel: Kernel, function: Function, target: Target) -> bool:
    count, local = len(kernel.memories), kernel.local_size
    if len(function.parameters) != count + len(kernel.scalars) or any(memory.image for memory in kernel.memories):
        return False
    scalars = zip(kernel.scalars, function.parameters[count:])
    if not all(is_plain_number(parameter) for scalar, parameter in scalars if isinstance(scalar, NamedSize)):
        return False
    if function.uses_groups and local is None:
        return False
    # Items lie end to end, so each must end where a pointer to the next may start.
    pairs = zip(kernel.memories, function.alignments)
    aligned = all(alignment and memory.length * memory.itemsize % alignment == 0 for memory, alignment in pairs)
    return aligned and math.prod(local or ()) <= target.max_group and math.prod(kernel.global_size) < 1 << 31


def _group_shape(sizes: Shape, target: Target) -> Shape:
    """For a kernel that has none of its own. Its rows are short enough that few work-items lie past an item's edge."""
    left, shape = min(_CPU_GROUP, target.max_group) if target.kind == "cpu" else target.group, []
    for at, size in enumerate(sizes):
        side = min(left if at == len(sizes) - 1 and at < 2 else min(left, 64), 1 << (roughly(size) - 1).bit_length())
        shape.append(side)
        left //= side
    return tuple(shape)


def _listed(entries: Sequence[str]) -> str:
    return f"{{{', '.join([*entries, *['1'] * (4 - len(entries))])}}}"


def _for_lists(kernel: Kernel, function: Function, target: Target) -> Kernel:
    count, rank = len(kernel.memories), len(kernel.global_size)
    local = kernel.local_size or _group_shape(kernel.global_size, target)
    groups = [ceil_div(size, side) for size, side in zip(kernel.global_size, local)]
    sizes: list[int] = []

    def from_record(size: int) -> str:
        sizes.append(size)
        return f"clflow_words[{count + len(sizes)}]"

    parameters = [f"__global char *restrict clflow_m{at}" for at in range(count)]
    parameters.append("__global const long *restrict clflow_records")
    counts = (_listed([*map(from_record, each)]) for each in (kernel.global_size, groups))
    lines = [
        "__global const long *const clflow_words = clflow_find_record(clflow_records, clflow_section);",
        f"clflow_Place clflow_place = {{{', '.join(counts)}}};",
        f"clflow_locate(&clflow_place, get_group_id(0) - clflow_words[0], {rank});",
    ]
    for at, (memory, parameter) in enumerate(zip(kernel.memories, function.parameters)):
        lines.append(f"{parameter} = (__global void *)(clflow_m{at} + clflow_words[{1 + at}] * {memory.itemsize});")
    scalars = []
    for scalar, parameter in zip(kernel.scalars, function.parameters[count:]):
        # A short axis's size is a number, not a symbol. Treating both alike keeps the source the same.
        if isinstance(scalar, NamedSize) or (scalar.dtype.kind == "i" and is_plain_number(parameter)):
            lines.append(f"{parameter} = {from_record(scalar.size if isinstance(scalar, NamedSize) else int(scalar))};")
        else:
            parameters.append(parameter)
            scalars.append(scalar)
    if kernel.local_size is None:
        past = (f"CLFLOW_ASK(global_id, {at}) >= CLFLOW_ASK(global_size, {at})" for at in range(rank))
        lines.append(f"if ({' || '.join(past)}) return;")
    for name in REWRITTEN:
        lines += [f'#pragma push_macro("get_{name}")', f"#undef get_{name}"]
        lines.append(f"#define get_{name}(dimension) CLFLOW_ASK({name}, dimension)")
    text = [
        *map(resources.kernel_source, ("records", "user_kernel")),
        f"{kernel.source[: function.start]}{', '.join(parameters)}, const int clflow_section) {{",
        *lines,
        kernel.source[function.body : function.end],
        *(f'#pragma pop_macro("get_{name}")' for name in REWRITTEN),
        kernel.source[function.end :],
    ]
    launch = (math.prod(groups) * math.prod(local),), local
    source, memories = "\n".join(text), kernel.memories
    return Kernel(source, kernel.function, memories, None, (*scalars,), *launch, "-w", sizes=(*sizes,), original=kernel)


def user_kernel(call: UserKernel, operands: Sequence[Pointer], target: Target) -> Kernel:
    """`operands` are the inputs, then the output."""
    memories = tuple(operand.memory for operand in operands if operand.memory)
    dtypes = tuple(operand.dtype for operand in operands)
    scalars, sizes = call.scalars, (call.global_size, call.local_size)
    kernel = Kernel(call.source, call.function, memories, None, scalars, *sizes, custom=True, dtypes=dtypes)
    function = find_function(call.source, call.function) if target.general else None
    return _for_lists(kernel, function, target) if function and _takes_lists(kernel, function, target) else kernel
