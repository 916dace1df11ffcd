"""Connects stages by name, and turns them into nodes for inputs of known types."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from clflow import limits
from clflow.errors import InputError, MismatchError, PipelineError
from clflow.inputs import Input, Source, frame_source, resolve
from clflow.ir.checks import Checked, NumberCheck
from clflow.ir.node import Node
from clflow.ir.signature import Signature
from clflow.ir.sizes import column_rule
from clflow.ir.tensor import Array, Misfit
from clflow.pipeline import frames
from clflow.pipeline.decoded_pictures import from_jpeg, rotated
from clflow.pipeline.orientation import upright
from clflow.stages import ConvertColor, Letterbox, Resize, Stage, Unletterbox
from clflow.stages.base import Draw, retyped
from clflow.util.gil import breathe
from clflow.util.graphs import children_first
from clflow.util.hashing import mixed
from clflow.util.spelling import suggestion

# An input by its name, or a stage by its position.
Reference = str | int
T = TypeVar("T")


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
    # The tensors that stages take as boxes or as matrices, by name.
    boxes: dict[str, Node]
    # Each input as the stages see it.
    inputs: dict[str, Node]
    # By input, a small tensor that comes to the host, and is not zero if the device could not decode that input.
    checks: dict[str, Node]
    # What each random stage draws, by its name or else its position.
    draws: tuple[tuple[str | int, tuple[Draw, ...]], ...]
    # The checks of plain numbers that the host makes before each run, each with its stage's label.
    number_checks: tuple[tuple[str, NumberCheck], ...]


@column_rule(0, (1 << 62) - 1, columns=1)
def _stage_key(key: Array, position: int) -> Array:
    return mixed(key, position)


def build_graph(
    inputs: Mapping[str, Input],
    stages: Sequence[Stage],
    wiring: Wiring,
    signatures: Mapping[str, Signature],
    key: int = 0,
) -> Graph:
    """`key` is the item's random bits, from which every draw follows."""
    checks: dict[str, Node] = {}
    draws: list[tuple[str | int, tuple[Draw, ...]]] = []
    sizes: dict[str, int] = {}
    sources: dict[str, Source] = {}
    nodes: dict[Reference, Node] = {}
    # Images go last, as the other inputs may settle sizes that their sides do not.
    for name in sorted(inputs, key=lambda name: inputs[name].image is not None):
        readers = (stage for stage, operands in zip(stages, wiring.operands) if name in _read(stage, operands))
        try:
            if signatures[name].jpeg:
                sources[name], nodes[name], checks[name] = from_jpeg(name, inputs[name], signatures[name], sizes)
                _label(checks[name], f"input {name!r}")
            else:
                sources[name], nodes[name] = _take_input(name, inputs[name], signatures[name], readers, sizes)
            _label(nodes[name], f"input {name!r}")
        except InputError as error:
            raise type(error)(f"input {name!r}: {error}") from None
    tables, boxes = 0, {}
    for position, (stage, operands) in enumerate(zip(stages, wiring.operands)):
        breathe()
        label = stage_label(position, stage)
        try:
            tensors = [nodes[operand] for operand in operands]
            for at in stage.measured():
                if tensors[at].yuv:
                    tensors[at] = upright(tensors[at], sources[str(operands[at])])
            own_key = _stage_key(key, position) if stage.is_random() else 0
            nodes[position], drawn = _build(stage.sized(sizes), tensors, own_key)
            draws += [(stage.name or position, drawn)] * bool(drawn)
            if isinstance(stage, ConvertColor) and nodes[operands[0]].yuv:
                nodes[position] = upright(nodes[position], sources[str(operands[0])])
            tables += table_entries(stage, nodes[operands[0]], nodes[position])
            if tables > limits.TABLE_ENTRIES:
                raise MismatchError(f"the resize tables so far pass the limit of {limits.TABLE_ENTRIES:,} entries")
        except InputError as error:
            raise MismatchError(f"{label}: {error}") from None
        _label(nodes[position], label)
        if placing := stage.placed_by():
            boxes[placing] = nodes[operands[1]]
    outputs = {}
    for name, reference in wiring.outputs.items():
        node = nodes[reference]
        if node.yuv:
            raise MismatchError(f"output {name!r} is {node.yuv.format}, which must go through convert_color first")
        outputs[name] = node if node.input is None else copy_of(node, f"input {name!r}")
    results = tuple(nodes[position] for position in range(len(stages)))
    numbers = [(node.label, check) for node in results if isinstance(node, Checked) for check in node.checks]
    seen = {name: nodes[name] for name in inputs}
    return Graph(sources, results, outputs, boxes, seen, checks, tuple(draws), tuple(numbers))


def _read(stage: Stage, operands: Sequence[T]) -> list[T]:
    """The operands whose values matter."""
    return [operand for at, operand in enumerate(operands) if at not in stage.measured()]


def _take_input(
    name: str, spec: Input, signature: Signature, readers: Iterable[Stage], sizes: dict[str, int]
) -> tuple[Source, Node]:
    """The input as it is stored, and as the stages see it."""
    if signature.orientation != 1:
        return rotated(name, spec, signature, sizes)
    if signature.frame is None or frames.stays_yuv(spec, signature.frame, readers):
        source = resolve(name, spec, signature, sizes)
        return source, source.node
    source = frame_source(name, signature, signature.frame)
    return source, frames.fitted(source, spec, sizes)


def copy_of(node: Node, label: str) -> Node:
    copy = retyped(node, node.type)
    copy.label = label
    return copy


def table_entries(stage: Stage, x: Node, result: Node) -> int:
    """About how many table entries a stage keeps in the plan: a few for each row and column, at both ends."""
    if not isinstance(stage, Resize | Letterbox | Unletterbox):
        return 0
    return 4 * sum(node.type.size(letter) for node in (x, result) for letter in "HW")


def build_stage(stage: Stage, tensors: Sequence[Node]) -> Node:
    return _build(stage, tensors, 0)[0]


def _build(stage: Stage, tensors: Sequence[Node], key: int) -> tuple[Node, tuple[Draw, ...]]:
    for tensor in _read(stage, tensors):
        if tensor.yuv and not isinstance(stage, ConvertColor):
            raise Misfit(f"{tensor.input!r} is {tensor.yuv.format}, which must go through convert_color first")
    result, drawn = stage.build_random(key, *tensors) if stage.is_random() else (stage.build(*tensors), ())
    result.stored |= stage.materialize
    result.type.check_limits()
    return result, drawn


def _label(result: Node, label: str) -> None:
    def unlabelled(nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if not node.label and node.input is None]

    for node in children_first(unlabelled([result]), lambda node: unlabelled(node.sources)):
        node.label = label
