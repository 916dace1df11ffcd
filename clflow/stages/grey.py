"""The default padding of `letterbox`: what a grey of 114 has become in the stages before it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from clflow.fields import Fill
from clflow.ir import index as ix
from clflow.ir import numbers
from clflow.ir.expr import Expr
from clflow.ir.index import Indices
from clflow.ir.node import Node, Reader
from clflow.ir.sizes import same
from clflow.ir.tensor import DTYPE, Misfit, TensorType
from clflow.stages.region import filler, first_pixel
from clflow.util.graphs import children_first

_GREY = 114


def _sides(type: TensorType) -> list[int]:
    return [axis for letter in "HW" if (axis := type.find(letter)) is not None]


def _one_pixel(type: TensorType) -> TensorType:
    return type.resized(dict.fromkeys(_sides(type), 1))


def _moves_pixels(x: Node) -> bool:
    """Whether it only moves or mixes the pixels of its first source, and so leaves a flat colour as it is."""
    new_step = x.origin.move is not None and all(x.origin is not source.origin for source in x.sources)
    return new_step or x.filters or x.value is None


def _pictures(x: Node) -> Sequence[Node]:
    """The sources that the grey comes through. Others, such as a gain or a picture's mean, keep their values."""
    if x.input is not None and x.type.dtype.name in ("uint16", "int16"):
        advice = "declare its dtype as uint8, or " * (x.type.color not in (None, "gray")) + "give fill"
        raise Misfit(f"{x.input!r} is {x.type.dtype}, in which a grey could pass for a reading; {advice}", DTYPE)
    if x.type.dtype == "uint8":
        return ()
    if x.scales:
        raise Misfit("a grey cannot follow the weights of the `convolve` before it; give fill", DTYPE)
    if x.output:
        # Hand-written kernels cannot be run on one pixel. Those that keep a tensor's form are taken to be filters.
        return [y for y in x.sources[0].sources[:1] if (y.type.dtype, y.type.rank) == (x.type.dtype, x.type.rank)]
    if _moves_pixels(x):
        return x.sources[:1]
    pictures = [source for source in x.sources if len(_sides(source.type)) == 2]
    varying = [each for each in pictures if not all(same(each.type.shape[axis], 1) for axis in _sides(each.type))]
    # Beside a photo, a tensor with no colours is a field of gains, a mask or the like.
    photos = [each for each in varying if _has_colours(each)] if len(varying) > 1 else []
    photos = photos or [each for each in varying if each.type.find("C") is not None]
    return photos or varying or pictures or x.sources[:1]


def _has_colours(x: Node) -> bool:
    return any(node.type.color for node in children_first([x], lambda node: node.sources) if node.input is not None)


def _plain_grey(type: TensorType) -> Fill:
    return (0, 0, _GREY) if type.color == "hsv" else _GREY


def _untouched(x: Node) -> Node:
    return Node(_one_pixel(x.type), (), filler(x.type, _plain_grey(x.type)))


def _carried(x: Node, before: Node) -> Node:
    """The pixel `before`, with the axes and the dtype of `x`."""
    by_letter = x.type.layout and before.type.layout
    axes = [x.type.find(letter) for letter in before.type.layout or ""] if by_letter else range(before.type.rank)

    def value(index: Indices, read: Reader) -> Expr:
        at = (ix.fixed(0) if a is None else ix.clamp(index[a], size) for a, size in zip(axes, before.type.shape))
        return numbers.encode(numbers.decode(read(tuple(at)), before.type.dtype), x.type.dtype)

    return Node(_one_pixel(x.type), (before,), value)


def _computed(x: Node, greys: dict[Node, Node]) -> Node:
    """The first pixel of `x`, from these pixels in place of its pictures."""

    def read_flat(source: Node, read: Reader, index: Indices) -> Expr:
        return read(first_pixel(source.type, index) if source in greys else index)

    def value(index: Indices, *readers: Reader) -> Expr:
        assert x.value is not None
        return x.value(first_pixel(x.type, index), *(partial(read_flat, *pair) for pair in zip(x.sources, readers)))

    sources = tuple(greys.get(source, source) for source in x.sources)
    return Node(_one_pixel(x.type), sources, value, reads=x.reads, folds=x.folds, cost=x.cost)


def grey(x: Node) -> Fill | Node:
    """As a fill for `window`. The grey enters at the last uint8 tensor, or else at the input."""
    if x.ids:
        raise Misfit("a grey would pass for an id of the mask; give fill")
    # A tensor whose grey is still 114 has no entry.
    greys: dict[Node, Node] = {}
    for node in children_first([x], _pictures):
        if not (pictures := _pictures(node)):
            continue
        if not _moves_pixels(node):
            greys[node] = _computed(node, {each: greys.get(each) or _untouched(each) for each in pictures})
        elif before := greys.get(pictures[0]):
            greys[node] = _carried(node, before)
    return greys.get(x, _plain_grey(x.type))
