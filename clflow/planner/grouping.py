"""Sorts a batch's items by their outlines, and gives the numbers of each outline's items as one array.

A long list of small JPEGs is limited by the Python objects that each one takes. So they all have the one signature
`ANY_JPEG`, and what their headers say stays packed until it is copied into that array.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from clflow import jpeg
from clflow.ir.signature import Signature
from clflow.ir.tensor import Array, Shape
from clflow.planner.outline import OpenSizes, outline

_LONG_LIST = 16
ANY_JPEG = Signature((16,), np.dtype("uint8"), jpeg=(1,) * len(jpeg.FACT_BOUNDS))


class Described(Protocol):
    """`headers` has the row of each input that is `ANY_JPEG`, end to end. Random stages draw from `key`."""

    signatures: tuple[Signature, ...]
    headers: bytes
    key: int


T = TypeVar("T", bound=Described)


def full_signatures(item: Described) -> Sequence[Signature]:
    """With each JPEG's own length and facts."""
    if not item.headers:
        return item.signatures
    jpegs = (ANY_JPEG._replace(shape=row[:1], jpeg=row[1:]) for row in jpeg.ROW.iter_unpack(item.headers))
    return [next(jpegs) if each is ANY_JPEG else each for each in item.signatures]


@dataclass
class Group(Generic[T]):
    """Items of one outline. `numbers` has a row for each, in the order of `request_outline`."""

    items: list[T]
    numbers: Array

    def take(self, places: Sequence[int]) -> list[T]:
        """Takes out the items at those rising places."""
        items, taken = self.items, {*places}
        left = [at for at in range(len(items)) if at not in taken] if len(taken) < len(items) else []
        self.items, self.numbers = [items[at] for at in left], self.numbers[left]
        return [items[at] for at in places] if left else items


def _shapes_alone(items: Sequence[Described], rules: Sequence[OpenSizes]) -> list[list[int]] | None:
    """For each axis of each input, the items' sizes, if they are dense arrays of one outline."""
    columns = []
    # `zip` would make an iterator for each item, and so many objects at once set off the garbage collector.
    for at, rule in enumerate(rules):
        signatures = [item.signatures[at] for item in items]
        if (first := signatures[0]).strides or first.frame or first.jpeg or first.orientation != 1:
            return None
        shapes = [signature[0] for signature in signatures]
        if len({signature[1:] for signature in signatures}) > 1 or len({*map(len, shapes)}) > 1:
            return None
        axes = [[shape[axis] for shape in shapes] for axis in range(len(first.shape))]
        # An axis is open for them all, or else has one size.
        if any(min(axis) < least and len({*axis}) > 1 for axis, least in zip(axes, rule[len(axes)])):
            return None
        columns += axes
    return columns


def by_outline(items: Sequence[T], rules: Sequence[OpenSizes], shared: Shape) -> dict[tuple[Any, ...], Group[T]]:
    """`shared` are the numbers that follow the inputs' in every row."""
    if len(items) >= _LONG_LIST and (sizes := _shapes_alone(items, rules)) is not None:
        columns = [*sizes, *[(number,) * len(items) for number in shared], [item.key for item in items]]
        return {outline(items[0].signatures, rules)[0]: Group([*items], np.array(columns, np.int64).T)}
    # Neighbours that have the same signatures share a row, which is repeated for them.
    found: dict[tuple[Any, ...], tuple[list[T], list[Shape], list[int]]] = {}
    for signatures, alike in itertools.groupby(items, attrgetter("signatures")):
        kind, own = outline(signatures, rules)
        members, rows, repeats = found.get(kind) or found.setdefault(kind, ([], [], []))
        before = len(members)
        members += alike
        rows.append((*own, *shared, 0))
        repeats.append(len(members) - before)
    groups = {}
    for kind, (members, rows, repeats) in found.items():
        numbers, signatures = np.array(rows, np.int64).repeat(repeats, axis=0), members[0].signatures
        numbers[:, -1] = [item.key for item in members]
        if members[0].headers:
            starts = [len(outline(signatures[:at], rules)[1]) for at, each in enumerate(signatures) if each is ANY_JPEG]
            headers = np.frombuffer(b"".join([item.headers for item in members]), np.int64)
            for start, part in zip(starts, headers.reshape(len(members), len(starts), -1).swapaxes(0, 1)):
                numbers[:, start : start + part.shape[1]] = part
        groups[kind] = Group(members, numbers)
    return groups
