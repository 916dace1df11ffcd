"""Connects stages by name, and turns them into nodes for inputs of known types."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from clflow import limits
from clflow.errors import InputError, MismatchError, PipelineError
from clflow.inputs import Input, Source, resolve
from clflow.ir.expr import breathe
from clflow.ir.node import Node
from clflow.signature import Signature
from clflow.stages import ConvertColor, CropResize, Letterbox, Resize, Stage
from clflow.stages.base import retyped
from clflow.tensor import Misfit

# An input by its name, or a stage by its position.
Reference = str | int


def suggestion(word: str, known: Iterable[str]) -> str:
    # Comparing costs the square of the length, so only the start of each name counts.
    folded = {name[:40].lower(): name for name in known}
    close = difflib.get_close_matches(word[:40].lower(), list(folded), n=1)
    return f"; did you mean {folded[close[0]]!r}?" if close else ""


def stage_label(position: int, stage: Stage) -> str:
    return f"stage {position} ({stage.op}{f' {stage.name!r}' if stage.name else ''})"


@dataclass(frozen=True)
class Wiring:
    operands: tuple[tuple[Reference, ...], ...]
    outputs: dict[str, Reference]


def wire(inputs: Mapping[str, Input], stages: Sequence[Stage], outputs: Sequence[str] | None) -> Wiring:
    """Resolve every name, or raise PipelineError."""
    reads = sum(len(stage.operands()) for stage in stages)
    if reads > limits.OPERANDS:
        raise PipelineError(f"stages: they read {reads:,} tensors in all; the limit is {limits.OPERANDS:,}")
    names: dict[str, Reference] = {name: name for name in inputs}
    for position, stage in enumerate(stages):
        if stage.name in names:
            raise PipelineError(f"{stage_label(position, stage)}: the name is already taken")
        if stage.name:
            names[stage.name] = position
    operands = []
    for position, stage in enumerate(stages):
        try:
            operands.append(_operands(position, stage, inputs, names))
        except PipelineError as error:
            raise PipelineError(f"{stage_label(position, stage)}: {error}") from None
    if stages[-1].name is None:
        if outputs is None and "output" in names:
            raise PipelineError("the last stage would be called 'output', which is taken; name it, or list `outputs`")
        names.setdefault("output", len(stages) - 1)
    chosen: dict[str, Reference] = {}
    for name in outputs or [stages[-1].name or "output"]:
        if name not in names:
            raise PipelineError(f"outputs: no input or stage is named {name!r}{suggestion(name, names)}")
        if name in chosen:
            raise PipelineError(f"outputs: {name!r} is listed twice")
        chosen[name] = names[name]
    return Wiring(tuple(operands), chosen)


def _operands(
    position: int, stage: Stage, inputs: Mapping[str, Input], names: dict[str, Reference]
) -> tuple[Reference, ...]:
    found: list[Reference] = []
    for name in stage.operands():
        if name is None:
            found.append(position - 1 if position else _only_input(stage, inputs))
        elif name not in names:
            raise PipelineError(f"no input or stage is named {name!r}{suggestion(name, names)}")
        elif isinstance(target := names[name], int) and target >= position:
            raise PipelineError(f"reads {name!r}, which does not come before it; the graph cannot have a cycle")
        else:
            found.append(target)
    if isinstance(stage, CropResize) and stage.boxes not in inputs:
        raise PipelineError(f"boxes must be one of the pipeline's inputs, but {stage.boxes!r} is a stage")
    return tuple(found)


def _only_input(stage: Stage, inputs: Mapping[str, Input]) -> str:
    # An input that the stage takes in another role is not a candidate.
    free = [name for name in inputs if len(inputs) == 1 or name not in stage.operands()]
    if len(free) != 1:
        raise PipelineError(f"there are several inputs, so say which to read: {', '.join(list(inputs)[:8])}")
    return free[0]


@dataclass(frozen=True)
class Graph:
    sources: dict[str, Source]
    # The result of each stage, by position.
    results: tuple[Node, ...]
    outputs: dict[str, Node]


def build_graph(
    inputs: Mapping[str, Input], stages: Sequence[Stage], wiring: Wiring, signatures: Mapping[str, Signature]
) -> Graph:
    sizes: dict[str, int] = {}
    sources = {}
    # Images go last, as the other inputs may settle sizes that their sides do not.
    for name in sorted(inputs, key=lambda name: inputs[name].image is not None):
        try:
            sources[name] = resolve(name, inputs[name], signatures[name], sizes)
        except InputError as error:
            raise type(error)(f"input {name!r}: {error}") from None
    nodes: dict[Reference, Node] = {name: source.node for name, source in sources.items()}
    tables = 0
    for position, (stage, operands) in enumerate(zip(stages, wiring.operands)):
        breathe()
        label = stage_label(position, stage)
        try:
            nodes[position] = build_stage(stage.sized(sizes), [nodes[operand] for operand in operands])
            tables += table_entries(stage, nodes[operands[0]], nodes[position])
            if tables > limits.TABLE_ENTRIES:
                raise MismatchError(f"the resize tables so far pass the limit of {limits.TABLE_ENTRIES:,} entries")
        except InputError as error:
            raise MismatchError(f"{label}: {error}") from None
        _label(nodes[position], label)
    outputs = {}
    for name, reference in wiring.outputs.items():
        node = nodes[reference]
        if node.yuv:
            raise MismatchError(f"output {name!r} is {node.yuv.format}, which must go through convert_color first")
        outputs[name] = node if node.input is None else copy_of(node, f"input {name!r}")
    return Graph(sources, tuple(nodes[position] for position in range(len(stages))), outputs)


def copy_of(node: Node, label: str) -> Node:
    copy = retyped(node, node.type)
    copy.label = label
    return copy


def table_entries(stage: Stage, x: Node, result: Node) -> int:
    """About how many table entries a stage keeps in the plan: a few for each row and column, at both ends."""
    if not isinstance(stage, Resize | Letterbox):
        return 0
    return 4 * sum(node.type.size(letter) for node in (x, result) for letter in "HW")


def build_stage(stage: Stage, tensors: Sequence[Node]) -> Node:
    for tensor in tensors:
        if tensor.yuv and not isinstance(stage, ConvertColor):
            raise Misfit(f"{tensor.input!r} is {tensor.yuv.format}, which must go through convert_color first")
    result = stage.build(*tensors)
    result.stored |= stage.materialize
    result.type.check_limits()
    return result


def _label(result: Node, label: str) -> None:
    fresh = [result]
    while fresh:
        node = fresh.pop()
        if not node.label and node.input is None:
            node.label = label
            fresh.extend(node.sources)
