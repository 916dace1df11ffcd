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
from clflow.compiler.user_source import WORK_ITEM_FUNCTIONS, Function, find_function, is_plain_number
from clflow.ir.handwritten import NamedSize, UserKernel
from clflow.ir.tensor import ceil_div

# The work-items of the user's that one of a CPU's stands for.
_CPU_SHARE = 8192


def _takes_lists(kernel: Kernel, function: Function, target: Target) -> bool:
    count, local = len(kernel.memories), kernel.local_size
    if len(function.parameters) != count + len(kernel.scalars) or any(memory.image for memory in kernel.memories):
        return False
    scalars = zip(kernel.scalars, function.parameters[count:])
    if not all(is_plain_number(parameter) for scalar, parameter in scalars if isinstance(scalar, NamedSize)):
        return False
    if function.uses_groups if local is None else function.fixes_group_shape and len(local) > 1:
        return False
    # Items lie end to end, so each must end where a pointer to the next may start.
    pairs = zip(kernel.memories, function.alignments)
    aligned = all(alignment and memory.length * memory.itemsize % alignment == 0 for memory, alignment in pairs)
    return aligned and math.prod(local or ()) <= target.max_group and math.prod(kernel.global_size) < 1 << 31


def _place(sizes: Sequence[str], local: Sequence[int]) -> str:
    """The start of a `clflow_Place`. Past the launch's dimensions, every place is 0 and every size is 1."""

    def listed(entries: Sequence[object]) -> str:
        return f"{{{', '.join([*map(str, entries), *['1'] * (4 - len(entries))])}}}"

    groups = [f"{size} / {own}" for size, own in zip(sizes, local)]
    return f"clflow_Place clflow_place = {{{{0}}, {listed(sizes)}, {{0}}, {listed(local)}, {{0}}, {listed(groups)}}};"


def _for_lists(kernel: Kernel, function: Function, target: Target) -> Kernel:
    count, dimensions, local = len(kernel.memories), len(kernel.global_size), kernel.local_size
    sizes, scalars = list(kernel.global_size), []
    parameters = [f"__global char *restrict clflow_m{at}" for at in range(count)]
    parameters.append("__global const long *restrict clflow_records")
    moved = [
        f"{parameter} = (__global void *)(clflow_m{at} + clflow_words[{1 + at}] * {memory.itemsize});"
        for at, (memory, parameter) in enumerate(zip(kernel.memories, function.parameters))
    ]
    for scalar, parameter in zip(kernel.scalars, function.parameters[count:]):
        # A short axis's size is a number, not a symbol. Treating both alike keeps the source the same.
        if isinstance(scalar, NamedSize) or (scalar.dtype.kind == "i" and is_plain_number(parameter)):
            moved.append(f"{parameter} = clflow_size{len(sizes)};")
            sizes.append(scalar.size if isinstance(scalar, NamedSize) else scalar.item())
        else:
            parameters.append(parameter)
            scalars.append(scalar)
    names = [f"clflow_size{at}" for at in range(len(sizes))]
    opening = [
        "__global const long *const clflow_words = clflow_find_record(clflow_records, clflow_section);",
        "const size_t clflow_group = get_group_id(0) - clflow_words[0], clflow_lane = get_local_id(0);",
        *(f"const long {name} = clflow_words[{at}];" for at, name in enumerate(names, 1 + count)),
        _place(names[:dimensions], local or ()),
    ]
    macros = {f"get_{name}": f"(dimension) CLFLOW_ASK({name}, dimension)" for name in WORK_ITEM_FUNCTIONS}
    macros["get_work_dim"] = f"() {dimensions}u"
    if local:
        group, share, closing = math.prod(local), 1, ""
        opening.append(f"CLFLOW_IN_GROUPS({dimensions})")
    else:
        (group, share), closing = (1, _CPU_SHARE) if target.kind == "cpu" else (target.group, 1), "CLFLOW_END_OF_ROWS"
        opening.append(f"CLFLOW_IN_ROWS({dimensions}, {group}, {share}, {' * '.join(names[:dimensions])})")
        macros["return"] = " goto clflow_next"
    saved = [f'#pragma push_macro("{name}")\n#undef {name}\n#define {name}{text}' for name, text in macros.items()]
    text = [
        *map(resources.kernel_source, ("records", "user_kernel")),
        f"{kernel.source[: function.start]}{', '.join(parameters)}, const int clflow_section) {{",
        *opening,
        *moved,
        *saved,
        kernel.source[function.body : function.end],
        *(f'#pragma pop_macro("{name}")' for name in macros),
        closing + kernel.source[function.end :],
    ]
    return Kernel(
        "\n".join(text),
        kernel.function,
        kernel.memories,
        None,
        tuple(scalars),
        (ceil_div(math.prod(kernel.global_size), group * share) * group,),
        (group,),
        "-w",
        sizes=tuple(sizes),
        original=kernel,
    )


def user_kernel(call: UserKernel, operands: Sequence[Pointer], target: Target) -> Kernel:
    """`operands` are the inputs, then the output."""
    memories = tuple(operand.memory for operand in operands if operand.memory)
    dtypes = tuple(operand.dtype for operand in operands)
    scalars, sizes = call.scalars, (call.global_size, call.local_size)
    kernel = Kernel(call.source, call.function, memories, None, scalars, *sizes, custom=True, dtypes=dtypes)
    function = find_function(call.source, call.function) if target.general else None
    return _for_lists(kernel, function, target) if function and _takes_lists(kernel, function, target) else kernel
