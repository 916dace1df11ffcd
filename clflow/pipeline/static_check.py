"""Finds what is wrong with a pipeline whatever data it gets, and never anything else.

Each input is stood in for by a few guesses, one for each rank that it may have, with made-up sizes where
none are declared. A guess remembers which of its facts are made up. The stages run on the guesses, and an
error rules a guess out only if it rests on no made-up fact. A stage is wrong if it rules out every guess.
After any other error, nothing is known of that stage's result, so what reads it goes unchecked.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from clflow import limits
from clflow import stages as s
from clflow.errors import InputError, MismatchError
from clflow.inputs import CHANNELS, Input, array_type, image_type, resolve
from clflow.ir.frame_formats import BAYER_FORMATS, YUV_FORMATS, array_shape
from clflow.ir.node import Node
from clflow.ir.signature import Signature
from clflow.ir.tensor import DTYPE, PACKINGS, SIZES, Misfit, Shape, TensorType, ceil_div, split_layout
from clflow.pipeline.graph import Reference, Wiring, build_stage, stage_label, table_entries
from clflow.stages.size_rules import BY_SHORTER_SIDE
from clflow.util.gil import yield_gil

# Most blocks and patches divide this side, so few stages fail on made-up sizes.
_SIDE = 672
_MADE_UP = {"N": 1, "C": 3, "H": _SIDE, "W": _SIDE}
_MOST_COMBINATIONS = 100
# These give each axis a size that follows from the same letter's size in their operands.
_BY_LETTER = (
    *(s.ToLayout, s.ToImage, s.FromImage, s.Permute, s.Transpose, s.Slice, s.Pad, s.Flip, s.Concat, s.Blit),
    *(s.SpaceToBatch, s.BatchToSpace, s.SpaceToDepth, s.DepthToSpace, s.Cast, s.Normalize, s.ConvertColor),
)


def _letters(type: TensorType) -> str:
    return type.layout or SIZES * type.rank


class _Guess(NamedTuple):
    node: Node
    # DTYPE, and the letters of axes; SIZES stands for the axes of a tensor with no layout.
    made_up: frozenset[str]

    def __str__(self) -> str:
        type = self.node.type
        sizes = ("?" if letter in self.made_up else str(size) for letter, size in zip(_letters(type), type.shape))
        return f"{'tensor' if DTYPE in self.made_up else type.dtype}[{', '.join(sizes)}]"


def _yuv_guesses(name: str, spec: Input, made_up: str) -> list[_Guess]:
    frame = array_shape(spec.format or "", _SIDE, _SIDE)
    open_spec, dtype = Input(format=spec.format), np.dtype(spec.dtype or spec.default_dtype())
    made_up += DTYPE * (spec.format in BAYER_FORMATS and not spec.dtype)
    return [
        _Guess(resolve(name, open_spec, Signature(shape, dtype), {}).node, frozenset(letters + made_up))
        for shape, letters in ((frame, "HW"), ((1, *frame), "NHW"))
        if spec.shape is None or len(shape) == len(spec.shape)
    ]


def _shapes(spec: Input) -> list[tuple[Shape, list[int]]]:
    """A shape of each form that the input may have, and the axes whose sizes are made up."""
    layout, block = split_layout(spec.layout or "")
    usual_ranks = [2, 3, 4] if spec.format == "labels" else [3, 4] if spec.format else [2, 3, 4, 1, 0, 5, 6, 7, 8]
    ranks = [len(layout) + bool(block)] if layout else usual_ranks
    found = []
    for rank in ranks if spec.shape is None else [len(spec.shape)]:
        implied = ("NHWC" if rank == 4 else "HWC") if spec.format else PACKINGS[spec.image].layout if spec.image else ""
        letters = (layout or implied).ljust(rank, SIZES)
        settled = {"C": CHANNELS[spec.format]} if spec.format else {}
        if block:
            settled = {SIZES: block} | ({"C": ceil_div(spec.channels, block)} if spec.channels else {})
        declared = [
            size if isinstance(size, int) else settled.get(letter)
            for letter, size in zip(letters, spec.shape or [None] * rank)
        ]
        usual = _MADE_UP | ({"C": 1} if block else {})
        shape = tuple(usual.get(letter, 4) if size is None else size for letter, size in zip(letters, declared))
        made_up = [axis for axis, size in enumerate(declared) if size is None]
        found.append((shape, made_up))
        if (
            spec.format in ("gray", "labels")
            and not layout
            and rank == 3
            and spec.shape
            and not isinstance(spec.shape[2], int)
        ):
            # This may be a batch with no axis C, too.
            found.append(((*shape[:2], _SIDE), [*made_up, 2]))
    return found


def _input_guesses(name: str, spec: Input) -> list[_Guess]:
    if spec.format in YUV_FORMATS:
        return _yuv_guesses(name, spec, "")
    guesses, dtype = [], np.dtype(spec.dtype or spec.default_dtype())
    for shape, axes in _shapes(spec):
        try:
            type = (image_type if spec.image else array_type)(spec, dtype, shape)
            if not axes and spec.dtype:
                type.check_limits()
        except InputError as error:
            # Made-up sizes suit the layout and the format, so they are not the cause.
            open_shape = ", ".join("?" if axis in axes else str(size) for axis, size in enumerate(shape))
            raise MismatchError(f"input {name!r}: {str(error).replace(str(list(shape)), f'[{open_shape}]')}") from None
        made_up = {_letters(type)[axis] for axis in axes} | (set() if spec.dtype else {DTYPE})
        guesses.append(_Guess(Node(type, input=name, ids=spec.format == "labels"), frozenset(made_up)))
    if spec.format is None and (spec.shape is None or len(spec.shape) == 2):
        # A Frame may bring a YUV format of its own.
        guesses += _yuv_guesses(name, Input(format="nv12"), DTYPE)[:1]
    return guesses


def _sets_sides(stage: s.Stage) -> bool:
    if isinstance(stage, s.Resize):
        return bool(stage.height and stage.width) and not stage.fit and stage.size_rule in BY_SHORTER_SIDE
    return isinstance(stage, s.CenterCrop) or (isinstance(stage, s.Letterbox) and not stage.stride)


def _made_up_after(stage: s.Stage, operands: Sequence[_Guess], result: TensorType) -> frozenset[str]:
    before = frozenset().union(*(guess.made_up for guess in operands))
    sizes, letters = before - {DTYPE}, frozenset(_letters(result))
    by_letter = SIZES not in sizes | letters
    if isinstance(stage, s.Quantize | s.Dequantize):
        return operands[0].made_up - {DTYPE} | (before & {DTYPE} if stage.dtype is None else set())
    if isinstance(stage, s.CropResize):
        return operands[0].made_up & {"C", DTYPE} | {"N"}
    if _sets_sides(stage):
        sizes -= {"H", "W"}
    elif isinstance(stage, s.Resize | s.Letterbox | s.Rotate):
        sizes |= {"H", "W"} if sizes & {"H", "W"} else set()
    elif isinstance(stage, s.Reshape) and -1 not in stage.shape:
        sizes = frozenset()
    elif sizes and not (by_letter and isinstance(stage, _BY_LETTER)):
        sizes = letters
    sets_dtype = isinstance(stage, s.Cast | s.Normalize)
    return sizes & letters | (frozenset() if sets_dtype else before & {DTYPE})


def _is_certain(error: InputError, operands: Sequence[_Guess]) -> bool:
    made_up = frozenset().union(*(guess.made_up for guess in operands))
    if not isinstance(error, Misfit):
        return not made_up
    any_size = SIZES in error.rests_on or (SIZES in made_up and error.rests_on.strip(DTYPE))
    return made_up.isdisjoint(error.rests_on) and not (any_size and made_up - {DTYPE})


def _without_made_up(message: str, operands: Sequence[_Guess]) -> str:
    if not any(guess.made_up for guess in operands):
        return message
    masked = {str(guess.node.type): str(guess) for guess in operands}
    return re.sub(r"\w+\[[\d, ]*\]", lambda match: masked.get(match[0], "the tensor"), message)


def _most_telling(causes: list[str]) -> str:
    """Most guesses fail alike, for their rank. One that fails otherwise has got further."""
    kinds = [re.sub(r"\[.*?\]|\d+", "", cause) for cause in causes]
    return causes[kinds.index(min(kinds, key=kinds.count))]


class _Checker:
    def __init__(self, budget: int) -> None:
        self.budget, self.tables = budget, 0

    def results(self, stage: s.Stage, choices: Sequence[list[_Guess] | None]) -> list[_Guess] | None:
        """What the stage may give, or None if that is unknown. Raises MismatchError if it can give nothing."""
        known = [each for each in choices if each]
        count = math.prod(map(len, known))
        if len(known) < len(choices) or count > _MOST_COMBINATIONS or isinstance(stage, s.Kernel):
            return None
        self.budget -= count * len(choices)
        found: dict[tuple[TensorType, frozenset[str]], _Guess] = {}
        causes: list[str] = []
        for operands in itertools.product(*known):
            yield_gil()
            if self.budget < 0 or self.tables > limits.TABLE_ENTRIES // 16:
                return None
            try:
                node = build_stage(stage, [guess.node for guess in operands])
            except InputError as error:
                if not _is_certain(error, operands):
                    return None
                # A YUV guess comes last, and is the least likely to be what was meant.
                if not (causes and any(guess.node.yuv for guess in operands)):
                    causes.append(_without_made_up(str(error), operands))
                continue
            self.tables += table_entries(stage, operands[0].node, node)
            made_up = _made_up_after(stage, operands, node.type)
            found[node.type, made_up] = _Guess(Node(node.type, origin=node.origin, ids=node.ids), made_up)
        if not found:
            raise MismatchError(_most_telling(causes) if len(choices) == 1 else causes[0])
        return list(found.values())


def check_graph(inputs: Mapping[str, Input], stages: Sequence[s.Stage], wiring: Wiring, budget: int) -> None:
    """Raise MismatchError if no data can pass. `budget` bounds the stages tried; the rest go unchecked."""
    guesses: dict[Reference, list[_Guess] | None] = {name: _input_guesses(name, spec) for name, spec in inputs.items()}
    names = {size: 1 for spec in inputs.values() for size in spec.shape or () if isinstance(size, str)}
    checker = _Checker(budget)
    for position, (stage, operands) in enumerate(zip(stages, wiring.operands)):
        try:
            stage.sized(names)
            guesses[position] = checker.results(stage, [guesses[operand] for operand in operands])
        except InputError as error:
            raise MismatchError(f"{stage_label(position, stage)}: {error}") from None
    for name, reference in wiring.outputs.items():
        if isinstance(reference, str) and (format := inputs[reference].format) in YUV_FORMATS:
            raise MismatchError(f"output {name!r} is {format}, which must go through convert_color first")
