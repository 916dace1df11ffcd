"""A pipeline's `state`: inputs that take what a stage gave for the frame before, or else their `initial`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from clflow.errors import InputError, PipelineError
from clflow.inputs import Input, array_type, match_shape
from clflow.ir.frame_formats import YUV_FORMATS
from clflow.ir.node import Node
from clflow.ir.origin import Origin
from clflow.ir.tensor import Shape, TensorType
from clflow.stages import Stage
from clflow.stages.base import buffer_type, moved
from clflow.stages.layout import as_stored, to_layout
from clflow.stages.plain_nodes import cast
from clflow.stages.region import filler
from clflow.util.graphs import children_first
from clflow.util.spelling import suggestion

# An input by its name, or a stage by its position.
Reference = str | int


class Carried(NamedTuple):
    """Where a state input's values come from: the later ones, and the first unless that is a number."""

    next: Reference
    initial: Reference | None


def wire_state(
    inputs: Mapping[str, Input], stages: Sequence[Stage], state: Mapping[str, str], names: Mapping[str, Reference]
) -> dict[str, Carried]:
    """Resolve the names in `state` and in each `initial`, or raise PipelineError."""

    def find(place: str, name: str) -> Reference:
        if name not in names:
            raise PipelineError(f"{place}: no input or stage is named {name!r}{suggestion(name, names)}")
        return names[name]

    for name in state.keys() - inputs.keys():
        raise PipelineError(f"state: no input is named {name!r}{suggestion(name, inputs)}")
    if len(state) == len(inputs):
        raise PipelineError("state: it names every input, which leaves none for the frames")
    found = {}
    for name, spec in inputs.items():
        if name not in state:
            if spec.initial is not None:
                raise PipelineError(f"input {name!r}: it has an `initial`, but is not in the pipeline's `state`")
            continue
        if spec.initial is None:
            raise PipelineError(f"input {name!r}: it is in `state`, so give its `initial`: a number, or a stage's name")
        if spec.image or spec.format in YUV_FORMATS:
            raise PipelineError(f"input {name!r}: state is a plain tensor, not an image or a camera's format")
        if any(stage.placed_by() == name for stage in stages):
            raise PipelineError(f"input {name!r}: state cannot be boxes or matrices itself; name a `cast` of it")
        initial = find(f"input {name!r}: initial", spec.initial) if isinstance(spec.initial, str) else None
        found[name] = Carried(find("state", state[name]), initial)
    return found


def in_order(
    roots: Iterable[Reference], operands: Sequence[Sequence[Reference]], starting: Mapping[str, Carried]
) -> Iterator[Reference]:
    """All that `roots` are made from, sources first. The `starting` inputs are made from their `initial`."""

    def sources(reference: Reference) -> Sequence[Reference]:
        if isinstance(reference, int):
            return operands[reference]
        initial = starting[reference].initial if reference in starting else None
        return () if initial is None else (initial,)

    return children_first(roots, sources)


def check_initials(operands: Sequence[Sequence[Reference]], state: Mapping[str, Carried]) -> None:
    for name, (_, initial) in state.items():
        if initial is not None and name in in_order([initial], operands, state):
            raise PipelineError(f"input {name!r}: its `initial` is worked out from the input itself")


def as_input(x: Node, spec: Input, sizes: dict[str, int]) -> Node:
    """A tensor as the state input would see it. Raises InputError if it could not take that."""
    if x.yuv:
        raise InputError(f"it is {x.yuv.format}, which must go through convert_color first")
    if spec.dtype not in (None, x.type.dtype.name):
        raise InputError(f"it is {x.type.dtype}, but the input is {spec.dtype}; cast it")
    x = to_layout(x, spec.layout) if spec.layout and x.type.layout else as_stored(x)
    shape, rank = buffer_type(x).stored_shape, x.type.rank
    match_shape(spec, shape, sizes)
    type = array_type(spec, x.type.dtype, shape)
    if type.block and not x.type.block:
        raise InputError(f"it has no layout to convert to {spec.layout} from")
    # A grey picture gains an axis C.
    return moved(x, type, lambda index: index[:rank], Origin())


def _declared_shape(spec: Input, sizes: Mapping[str, int]) -> Shape | None:
    shape = [sizes.get(size) if isinstance(size, str) else size for size in spec.shape or ()]
    known = tuple(size for size in shape if size is not None)
    return known if spec.shape is not None and len(known) == len(shape) else None


def _filled(spec: Input, dtype: np.dtype[Any], shape: Shape) -> Node:
    assert isinstance(spec.initial, int | float)
    type = array_type(spec, dtype, shape)
    return Node(type, (), filler(type, spec.initial))


def is_settled(spec: Input, sizes: Mapping[str, int]) -> bool:
    """Whether the first value's dtype and shape are known without looking at the next one."""
    return spec.dtype is not None and (isinstance(spec.initial, str) or _declared_shape(spec, sizes) is not None)


def first_value(spec: Input, initial: Node | None, like: TensorType | None, sizes: dict[str, int]) -> Node:
    """`initial` is None for a number. What the input does not declare is as in `like`, the type of the next value."""
    dtype = np.dtype(spec.dtype or (like and like.dtype))
    if initial is not None:
        return as_input(initial if initial.yuv else cast(initial, dtype), spec, sizes)
    shape = _declared_shape(spec, sizes)
    return _filled(spec, dtype, like.stored_shape if like and shape is None else shape or ())


def stand_in(name: str, spec: Input, initial: Node | None, with_axes: bool, sizes: dict[str, int]) -> Node:
    """A first value from which to learn the type of the next. A bare number takes on the type of what it meets."""
    if initial is not None:
        return first_value(spec, initial, initial.type, sizes)
    if not (with_axes and (spec.shape or spec.layout)):
        dtype = spec.dtype or ("float64" if isinstance(spec.initial, float) else "int64")
        return Node(TensorType(np.dtype(dtype), ()), input=name)
    ones = tuple(size if isinstance(size, int) else 1 for size in spec.shape or (None,) * len(spec.layout or ""))
    return _filled(spec, np.dtype(spec.dtype or spec.default_dtype()), _declared_shape(spec, sizes) or ones)
