"""Splits a data set's items into the pipeline's inputs and the rest, and stacks the rest as columns."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from clflow.errors import InputError
from clflow.inputs import Input
from clflow.sources import intake, pictures
from clflow.sources.file_bytes import is_cell

# WebDataset names each member of a sample by its file's suffix.
_PICTURE_KEYS = frozenset({"jpg", "jpeg", "png", "webp", "avif", "heic", "bmp", "gif", "tif", "tiff", "ppm", "pgm"})
_NUMBERS = (int, float, np.number, np.bool_)

# What an item holds beside its inputs.
Rest = tuple[Any, ...] | dict[Any, Any]


def _picture_key(item: Mapping[Any, Any]) -> Any:
    found = [
        key
        for key, value in item.items()
        if str(key).rpartition(".")[2].lower() in _PICTURE_KEYS or is_cell(value) or pictures.is_pil_image(value)
    ]
    return found[0] if len(found) == 1 else None


def _split(item: Any, specs: Mapping[str, Input]) -> tuple[Sequence[Any], Rest]:
    """An input that the item lacks becomes an error, which the run reports in the item's place."""
    count, first = len(specs), next(iter(specs.values()))
    is_picture = intake.takes_pictures(first) and "T" not in (first.layout or "")
    if isinstance(item, Mapping) and not is_cell(item):
        rest, keys = dict(item), [*specs]
        if count == 1 and is_picture and keys[0] not in rest:
            keys = [_picture_key(rest)]
        if rest.keys() >= {*keys}:
            return [rest.pop(key) for key in keys], rest
        lack = f"the item has no such key, only {', '.join(map(repr, rest))}"
        return [rest.get(name, InputError(lack)) for name in specs], {}
    # To any other input, a list may be a clip or an array.
    values = tuple(item) if isinstance(item, tuple) or (isinstance(item, list) and is_picture) else (item,)
    if len(values) < count:
        values += (InputError(f"the item must be a dict, or a tuple that starts with {', '.join(specs)}"),) * count
        return values[:count], ()
    return values[:count], values[count:]


def split(items: Sequence[Any], specs: Mapping[str, Input]) -> tuple[dict[str, list[Any]], Sequence[Rest]]:
    """A list of values for each input, and the rest of each item."""
    count = len(specs)
    if {*map(type, items)} == {tuple} and min(map(len, items)) >= count:
        return {name: [item[at] for item in items] for at, name in enumerate(specs)}, [item[count:] for item in items]
    inputs, rests = zip(*[_split(item, specs) for item in items])
    return {name: [*column] for name, column in zip(specs, zip(*inputs))}, rests


def _column(values: Sequence[Any]) -> Any:
    kinds, tensor = {*map(type, values)}, getattr(sys.modules.get("torch"), "Tensor", ())
    if all(issubclass(kind, _NUMBERS) for kind in kinds):
        numbers = np.array(values)
        # Whole numbers past int64 would turn into floats, and so lose their last digits.
        return [*values] if numbers.dtype == object or (kinds == {int} and numbers.dtype.kind == "f") else numbers
    are_arrays = any(all(issubclass(kind, array) for kind in kinds) for array in (np.ndarray, tensor))
    if are_arrays and len({(value.shape, value.dtype) for value in values}) == 1:
        return np.stack(values) if isinstance(values[0], np.ndarray) else sys.modules["torch"].stack([*values])
    return [*values]


def stacked(rests: Sequence[Rest], kept: Sequence[int]) -> Rest:
    """The columns of the items at the `kept` places. An item that lacks a column has None there."""
    rows: list[Any] = [rests[place] for place in kept]
    if not rows:
        # Code that unpacks the columns must work on an empty batch too.
        whole = stacked(rests, [max(range(len(rests)), key=lambda place: len(rests[place]))])
        if isinstance(whole, dict):
            return {key: column[:0] for key, column in whole.items()}
        return tuple(column[:0] for column in whole)
    if not any(isinstance(row, dict) for row in rows):
        return tuple(map(_column, itertools.zip_longest(*rows)))
    rows = [row if isinstance(row, dict) else dict(enumerate(row)) for row in rows]
    return {key: _column([row.get(key) for row in rows]) for key in dict.fromkeys(itertools.chain(*rows))}
