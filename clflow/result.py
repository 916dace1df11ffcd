"""What a run gives back."""

from __future__ import annotations

import bisect
import copy
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from clflow.errors import InputError
from clflow.geometry import Geometry, geometry_of
from clflow.ir.tensor import Array
from clflow.util import tensors

_Share = Callable[[Any], Any]
_Entry = tuple[_Share, Any, Mapping[str, Array]]


class ListEntries(Sequence[_Entry]):
    """A list's entries in a `Trail`, made on request.

    Each run has one function, and a row for each of its items. The runs' items are numbered end to end, as in `boxes`,
    and `order` has those numbers in the list's order.
    """

    def __init__(
        self, runs: Sequence[tuple[_Share, Any]], boxes: Sequence[Mapping[str, Array]], order: Sequence[int]
    ) -> None:
        self._runs, self._boxes, self._order = runs, boxes, order
        self._starts = [0, *itertools.accumulate([len(rows) for _, rows in runs])]

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return ListEntries(self._runs, self._boxes, self._order[at])
        number = self._order[at]
        run = bisect.bisect(self._starts, number) - 1
        share, rows = self._runs[run]
        return share, rows[number - self._starts[run]], self._boxes[number]


class Trail:
    """What each item's geometry and draws are made from, if they are ever asked for.

    An entry has a function from a row of sizes to the item's share of its plan, that row, and its boxes by name.
    """

    __slots__ = ("_entries",)

    def __init__(self, entries: Sequence[_Entry]) -> None:
        self._entries = entries

    def __len__(self) -> int:
        return len(self._entries)

    def _share(self, at: int) -> Any:
        share, row, _ = self._entries[at]
        return share(row.tolist() if isinstance(row, np.ndarray) else row)

    def __getitem__(self, at: Any) -> Any:
        """An item's outputs and its boxes, or the trail of a slice of the items."""
        return Trail(self._entries[at]) if isinstance(at, slice) else (self._share(at).outputs, self._entries[at][2])

    def draws(self) -> dict[str | int, dict[str, Array]]:
        found: dict[str | int, dict[str, Array]] = {}
        for stages in zip(*[self._share(at).draws for at in range(len(self))]):
            found[stages[0][0]] = {}
            for rows in zip(*[draws for _, draws in stages]):
                numbers, dtype = np.array([row.numbers for row in rows], np.int64), rows[0].dtype
                found[stages[0][0]][rows[0].name] = numbers.view(dtype) if dtype == "float64" else numbers.astype(dtype)
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        shares = [self._share(at) for at in range(len(self))]
        kept = [SimpleNamespace(outputs=share.outputs, draws=share.draws) for share in shares]
        return Trail, ([(copy.copy, share, entry[2]) for share, entry in zip(kept, self._entries)],)


def _as_tensor(name: str, value: Any) -> Any:
    import torch

    if isinstance(value, list):
        return [_as_tensor(name, item) for item in value]
    if isinstance(value, np.ndarray):
        return tensors.as_tensor(value)
    if isinstance(value, torch.Tensor):
        return value
    if not hasattr(value, "__dlpack__"):
        raise InputError(f'output {name!r} is in OpenCL\'s memory, which torch cannot share; run with on_device="cuda"')
    return torch.from_dlpack(value)


class _Geometries(Mapping[str, Geometry]):
    """Worked out on request, since most results are never asked."""

    def __init__(self, names: Collection[str], trail: Trail) -> None:
        self._names, self._trail = names, trail

    def __getitem__(self, name: str) -> Geometry:
        if name not in self._names:
            raise KeyError(name)
        items = (self._trail[at] for at in range(len(self._trail)))
        found = [(next(output for output in outputs if output.name == name), boxes) for outputs, boxes in items]
        try:
            return geometry_of((output.way_back, output.type, boxes) for output, boxes in found)
        except InputError as error:
            raise InputError(f"output {name!r}: {error}") from None

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@dataclass(frozen=True, eq=False)
class Member:
    """Whose a row of a batch is: its place in its list, source or data set.

    From `multiplex` it has its source's name too and, with `keep_source`, the item.
    """

    name: str
    index: int
    source: Any = None


class Members(Sequence[Member]):
    """Those of a list. They are made on request, since most results are never asked."""

    def __init__(self, indices: Sequence[int]) -> None:
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, at: Any) -> Any:
        return Members(self.indices[at]) if isinstance(at, slice) else Member("", self.indices[at])

    def __repr__(self) -> str:
        return repr(tuple(self))


class Result(Mapping[str, Any]):
    """A run's outputs by name: numpy arrays, or pyopencl arrays and images if they were left on the device, or
    CUDA arrays with `on_device="cuda"`.

    With `join=False`, each output of a list is a list of those.

    They are the caller's to keep. `index` is the frame's place in its stream's source, and 0 outside a stream.
    With `keep_source`, `source` is the item as that source gave it. For a batch, `members` says whose each row is, and
    `errors` has each skipped item's error, by its place. From a `Loader`, `extra` has the items' other keys.
    """

    __slots__ = ("_trail", "_values", "errors", "extra", "index", "members", "source")

    def __init__(
        self,
        values: dict[str, Any],
        trail: Trail,
        members: Sequence[Member] = (),
        errors: Mapping[int, InputError] | None = None,
    ) -> None:
        self._values, self._trail, self.members, self.index = values, trail, members, 0
        self.errors: Mapping[int, InputError] = dict(sorted(errors.items())) if errors else {}
        self.source: Any = None
        self.extra: Any = ()

    @property
    def draws(self) -> dict[str | int, dict[str, Array]]:
        """What each random stage drew, by its name or else its position: a dict of arrays, with a row for each item."""
        return self._trail.draws()

    @property
    def geometry(self) -> Mapping[str, Geometry]:
        """By output, the way back to the source image. Asking for one that has none raises InputError."""
        return _Geometries(self._values, self._trail)

    def torch(self) -> dict[str, Any]:
        """The outputs as torch tensors that share their memory, on the host or in CUDA."""
        return {name: _as_tensor(name, value) for name, value in self._values.items()}

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        shown = {name: f"{len(own)} items" if isinstance(own, list) else list(own.shape) for name, own in self.items()}
        return f"Result({', '.join(f'{name}: {text}' for name, text in shown.items())})"


def rows_of(result: Result, start: int, stop: int) -> Result:
    """Some items of a list whose outputs each have a row for every item."""
    values = {name: value[start:stop] for name, value in result.items()}
    return Result(values, result._trail[start:stop], Members(range(stop - start)))


@dataclass(frozen=True)
class Stats:
    """An engine's counters, summed over its devices.

    The bytes uploaded and downloaded are those of tensors that OpenCL copied, so zero copy adds nothing to them.
    `pinned_bytes` is the pool of host blocks, those lent out as results included. `allocations` counts the
    buffers, images and blocks ever made. `plans` counts the times that a pipeline was compiled to a plan.
    `waiting` is the runs that have no place on a device yet, and `failed` those that raised, plus skipped items.
    """

    runs: int = 0
    builds: int = 0
    kernel_launches: int = 0
    bytes_uploaded: int = 0
    bytes_downloaded: int = 0
    device_bytes: int = 0
    peak_device_bytes: int = 0
    pinned_bytes: int = 0
    allocations: int = 0
    plans: int = 0
    waiting: int = 0
    failed: int = 0
    decoded_on_device: int = 0
    decoded_on_host: int = 0
