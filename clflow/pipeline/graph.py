"""Connects stages by name, and turns them into nodes for inputs of known types."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from clflow import limits
from clflow.errors import InputError, MismatchError, PipelineError
from clflow.inputs import Input, Source, frame_source, resolve
from clflow.ir.checks import Checked, NumberCheck
from clflow.ir.node import Node
from clflow.ir.signature import Signature
from clflow.ir.sizes import column_rule
from clflow.ir.tensor import Array, Misfit, TensorType
from clflow.pipeline import frames, state
from clflow.pipeline.decoded_pictures import from_jpeg, rotated
from clflow.pipeline.orientation import upright
from clflow.pipeline.state import Carried
from clflow.pipeline.state import Reference as Reference
from clflow.stages import ConvertColor, Letterbox, Resize, Stage, Unletterbox, ids
from clflow.stages.base import Draw, retyped
from clflow.util.gil import yield_gil
from clflow.util.graphs import children_first
from clflow.util.hashing import mixed
from clflow.util.spelling import suggestion

T = TypeVar("T")
_Draws = list[tuple[str | int, tuple[Draw, ...]]]


def stage_label(position: int, stage: Stage) -> str:
    return f"stage {position} ({stage.op}{f' {stage.name!r}' if stage.name else ''})"


@dataclass(frozen=True)
class Wiring:
    operands: tuple[tuple[Reference, ...], ...]
    outputs: dict[str, Reference]
    state: dict[str, Carried]


def wire(
    inputs: Mapping[str, Input], stages: Sequence[Stage], outputs: Sequence[str] | None, carried: Mapping[str, str]
) -> Wiring:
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
    kept = state.wire_state(inputs, stages, carried, names)
    operands, ordinary = [], [name for name in inputs if name not in kept]
    for position, stage in enumerate(stages):
        try:
            operands.append(_operands(position, stage, ordinary, names))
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
    state.check_initials(operands, kept)
    return Wiring(tuple(operands), chosen, kept)


def _operands(position: int, stage: Stage, inputs: Sequence[str], names: dict[str, Reference]) -> tuple[Reference, ...]:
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


def _only_input(stage: Stage, inputs: Sequence[str]) -> str:
    # An input that the stage takes in another role is not a candidate.
    free = [name for name in inputs if len(inputs) == 1 or name not in stage.operands()]
    if len(free) != 1:
        raise PipelineError(f"there are several inputs, so say which to read: {', '.join(inputs[:8])}")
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
    # By input, a tensor that is fetched beside the outputs. For a JPEG, it is not zero if the device could not decode
    # that. For state, it is the next value.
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
    """`key` is the item's random bits, from which every draw follows. A state input needs no signature."""
    checks: dict[str, Node] = {}
    sizes: dict[str, int] = {}
    sources: dict[str, Source] = {}
    nodes: dict[Reference, Node] = {}
    given = [name for name in inputs if name in signatures and signatures[name].place != "initial"]
    # Images go last, as the other inputs may settle sizes that their sides do not.
    for name in sorted(given, key=lambda name: inputs[name].image is not None):
        readers = (stage for stage, operands in zip(stages, wiring.operands) if name in _read(stage, operands))
        try:
            if signatures[name].jpeg:
                sources[name], nodes[name], checks[name] = from_jpeg(name, inputs[name], signatures[name], sizes)
                _label(checks[name], f"input {name!r}")
            else:
                sources[name], nodes[name] = _take_input(name, inputs[name], signatures[name], readers, sizes)
            if name in wiring.state and not nodes[name].type.rank:
                # A plain number would take on the dtype of what it meets, which the state's first value does not.
                nodes[name] = retyped(nodes[name], nodes[name].type)
            nodes[name].ids = inputs[name].format == "labels"
            _label(nodes[name], f"input {name!r}")
        except InputError as error:
            raise type(error)(f"input {name!r}: {error}") from None
    builder = _StageBuilder(inputs, stages, wiring, sources, nodes, sizes, key)
    nodes, draws = builder.build_all()
    for name in wiring.state:
        checks[name] = builder.next_value(name, nodes)
        _label(checks[name], f"state {name!r}")
    placing = ((stage.placed_by(), operands) for stage, operands in zip(stages, wiring.operands))
    boxes = {name: nodes[operands[1]] for name, operands in placing if name}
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


@dataclass(frozen=True)
class _StageBuilder:
    """Makes the nodes of the stages, and of the state inputs that were not `given`."""

    inputs: Mapping[str, Input]
    stages: Sequence[Stage]
    wiring: Wiring
    sources: Mapping[str, Source]
    given: Mapping[Reference, Node]
    sizes: dict[str, int]
    key: int

    @property
    def _starting(self) -> dict[str, Carried]:
        return {name: own for name, own in self.wiring.state.items() if name not in self.given}

    def build_all(self) -> tuple[dict[Reference, Node], _Draws]:
        like = self._learn_types(
            [name for name in self._starting if not state.is_settled(self.inputs[name], self.sizes)]
        )
        return self._build(
            [*range(len(self.stages)), *self._starting],
            lambda name, initial: state.first_value(self.inputs[name], initial, like.get(name), self.sizes),
        )

    def next_value(self, name: str, nodes: Mapping[Reference, Node]) -> Node:
        try:
            return state.as_input(nodes[self.wiring.state[name].next], self.inputs[name], {**self.sizes})
        except InputError as error:
            raise MismatchError(f"state {name!r}: its next value does not suit the input: {error}") from None

    def _learn_types(self, names: Sequence[str], with_axes: bool = False) -> dict[str, TensorType]:
        """Those of these inputs' next values, found by building the stages once on stand-ins."""
        try:
            nodes, _ = self._build(
                [self.wiring.state[name].next for name in names],
                lambda name, initial: state.stand_in(name, self.inputs[name], initial, with_axes, self.sizes),
            )
        except InputError:
            if with_axes:
                raise
            return self._learn_types(names, with_axes=True)
        return {name: self.next_value(name, nodes).type for name in names}

    def _build(
        self, roots: Sequence[Reference], start: Callable[[str, Node | None], Node]
    ) -> tuple[dict[Reference, Node], _Draws]:
        """`start` gives a state input's first value, from the node of its `initial` if that is no number."""
        nodes, draws, starting, tables = {**self.given}, _Draws(), self._starting, 0
        for at in state.in_order(roots, self.wiring.operands, starting):
            if at in nodes:
                continue
            yield_gil()
            label = f"input {at!r}: its `initial`" if isinstance(at, str) else stage_label(at, self.stages[at])
            try:
                if isinstance(at, str):
                    initial = starting[at].initial
                    nodes[at] = start(at, None if initial is None else nodes[initial])
                else:
                    nodes[at], drawn = self._stage(at, nodes)
                    draws += [(self.stages[at].name or at, drawn)] * bool(drawn)
                    tables += table_entries(self.stages[at], nodes[self.wiring.operands[at][0]], nodes[at])
                if tables > limits.TABLE_ENTRIES:
                    raise MismatchError(f"the resize tables so far pass the limit of {limits.TABLE_ENTRIES:,} entries")
            except InputError as error:
                raise MismatchError(f"{label}: {error}") from None
            _label(nodes[at], label)
        return nodes, draws

    def _stage(self, position: int, nodes: Mapping[Reference, Node]) -> tuple[Node, tuple[Draw, ...]]:
        stage, operands = self.stages[position], self.wiring.operands[position]
        tensors = [nodes[operand] for operand in operands]
        for at in stage.measured():
            if tensors[at].yuv:
                tensors[at] = upright(tensors[at], self.sources[str(operands[at])])
        own_key = _stage_key(self.key, position) if stage.is_random() else 0
        result, drawn = _build(stage.sized(self.sizes), tensors, own_key)
        if isinstance(stage, ConvertColor) and nodes[operands[0]].yuv:
            result = upright(result, self.sources[str(operands[0])])
        return result, drawn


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
    has_ids = bool(tensors) and tensors[0].ids
    stage = ids.with_nearest_samples(stage) if has_ids else stage
    result, drawn = stage.build_random(key, *tensors) if stage.is_random() else (stage.build(*tensors), ())
    result.ids = has_ids and ids.keeps_ids(stage, tensors, result)
    result.stored |= stage.materialize
    result.type.check_limits()
    return result, drawn


def _label(result: Node, label: str) -> None:
    def unlabelled(nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if not node.label and node.input is None]

    for node in children_first(unlabelled([result]), lambda node: unlabelled(node.sources)):
        node.label = label
