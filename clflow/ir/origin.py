"""How a tensor's pixels have moved since its source picture, so that coordinates and masks can do the same."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from clflow.errors import InputError
from clflow.ir.box_taps import BoxTaps
from clflow.ir.sizes import is_known
from clflow.ir.tensor import Array, TensorType
from clflow.ir.warp_matrices import WarpMatrices


class Ratio(NamedTuple):
    """A quotient of sizes, which is not worked out until they are known."""

    dividend: int
    divisor: int


class FloatBits(NamedTuple):
    """A float64 as the int64 that has its bits, since only whole numbers can be symbols."""

    bits: int


Entry = float | Ratio | FloatBits
_IDENTITY = (1, 0, 0, 0, 1, 0, 0, 0, 1)
_DIFFER = "it mixes tensors whose own mappings differ; make the one that you mean an output, and take its geometry"


def _number(entry: Entry) -> float:
    if isinstance(entry, FloatBits):
        return float(np.int64(entry.bits).view(np.float64))
    return entry.dividend / entry.divisor if isinstance(entry, Ratio) else entry


def _no_mapping(reason: str) -> InputError:
    return InputError(f"no single mapping leads back to the source: {reason}")


class Matrix(NamedTuple):
    """The rows of a matrix on (x, y, 1), end to end."""

    entries: tuple[Entry, ...]

    def matrices(self, boxes: Mapping[str, Array]) -> Array:
        return np.array([*map(_number, self.entries)], np.float64).reshape(1, 3, 3)


class PerBox(NamedTuple):
    """One matrix for each of the boxes, or of a warp's matrices, that the tensor of this name holds."""

    name: str
    use: BoxTaps | WarpMatrices

    def matrices(self, boxes: Mapping[str, Array]) -> Array:
        return self.use.matrices(boxes[self.name])


class Stops(NamedTuple):
    """Where `count` windows start along an axis: `step` apart, but no later than `last`."""

    count: int  # type: ignore[assignment]
    step: int
    last: int


class Grid(NamedTuple):
    """One matrix for each window of each item."""

    items: int
    down: Stops
    across: Stops

    def matrices(self, boxes: Mapping[str, Array]) -> Array:
        tops, lefts = (np.minimum(np.arange(count) * step, last) for count, step, last in (self.down, self.across))
        matrices = np.tile(np.eye(3), (self.items, len(tops), len(lefts), 1, 1))
        matrices[..., 0, 2], matrices[..., 1, 2] = lefts, tops[:, None]
        return matrices.reshape(-1, 3, 3)


class Agreement(NamedTuple):
    """Moves nothing, but stands where two ways meet. Only the sizes of a run can tell whether they are the same."""

    ways: tuple[tuple[Matrix, ...], tuple[Matrix, ...]]

    def matrices(self, boxes: Mapping[str, Array]) -> Array:
        first, second = (_product(way, 1, boxes) for way in self.ways)
        if not np.allclose(first, second, rtol=1e-9, atol=1e-9):
            raise _no_mapping(_DIFFER)
        return np.eye(3)[None]


class Choice(NamedTuple):
    """The steps `yes` where the flag is above 0, and else `no`."""

    flag: int
    yes: tuple[Step, ...]
    no: tuple[Step, ...]

    def matrices(self, boxes: Mapping[str, Array]) -> Array:
        return _product(self.yes if self.flag > 0 else self.no, 1, boxes)


Step = Matrix | PerBox | Grid | Agreement | Choice


def _product(steps: Sequence[Step], items: int, boxes: Mapping[str, Array]) -> Array:
    total = np.eye(3)
    for step in steps:
        own = step.matrices(boxes)
        with np.errstate(all="ignore"):
            # Each item that was later cut into windows stands for all of those.
            total = (own.repeat(items // len(own), axis=0) if len(own) > 1 else own) @ total
    return np.broadcast_to(total, (items, 3, 3))


class WayBack(NamedTuple):
    """The steps in the order in which they are taken. `lost` says why no mapping exists."""

    steps: tuple[Step, ...]
    lost: str | None
    # The source's height and width; None if nothing was moved.
    source_size: tuple[int, int] | None
    # A result's pixel's width over its height.
    aspect: float = 1.0

    def matrices(self, items: int, boxes: Mapping[str, Array]) -> Array:
        if self.lost:
            raise _no_mapping(self.lost)
        return _product(self.steps, items, boxes)


class Following(NamedTuple):
    """How a mask follows a picture: its padding, and whose nearest samples it takes if not the picture's own."""

    fill: float | tuple[float, ...]
    convention: str | None


class Move(NamedTuple):
    """`replay` takes a mask's node, with this height and width, and moves it as the picture was moved."""

    size: tuple[int, int]
    replay: Callable[[Any, Following], Any]


def _identical(a: Any, b: Any) -> bool:
    """Whether two steps are the same for every input. Comparing their symbols with == would add guards."""
    if isinstance(a, tuple):
        return type(a) is type(b) and len(a) == len(b) and all(map(_identical, a, b))
    return a is b or (is_known(a, b) and a == b)


@dataclass(frozen=True, eq=False)
class Origin:
    """One step back towards the source, then the steps of `parent`."""

    parent: Origin | None = None
    step: Step | None = None
    move: Move | None = None
    lost: str | None = None
    # Whether the items of a batch each have their own way back.
    through_boxes: bool = False
    # A pixel's width over its height.
    aspect: float = 1.0
    # The same object for all that was made from one picture.
    source: object = field(default_factory=object)
    # After a resize to be like another picture, the way back to that one's source too.
    aligned: Origin | None = None

    @property
    def pixel(self) -> tuple[int, int]:
        """A pixel's height and width as whole numbers, which sizes that are symbols can be multiplied by."""
        width, height = Fraction(self.aspect).limit_denominator(1 << 12).as_integer_ratio()
        return height, max(width, 1)

    def _after(self, step: Step | None, several: bool = False) -> Origin:
        aligned = self.aligned and self.aligned._after(step, several)
        through_boxes = self.through_boxes or several
        return replace(self, parent=self, step=step, move=None, through_boxes=through_boxes, aligned=aligned)

    def then(self, matrix: Sequence[Sequence[Entry]]) -> Origin:
        """An affine matrix needs no third row."""
        entries = (*matrix[0], *matrix[1], *(matrix[2] if len(matrix) > 2 else (0, 0, 1)))
        return self._after(None if _identical(entries, _IDENTITY) else Matrix(entries))

    def per_box(self, name: str, use: BoxTaps | WarpMatrices, several: bool = True) -> Origin:
        return self._after(PerBox(name, use), several)

    def per_window(self, grid: Grid) -> Origin:
        return self._after(grid, True)

    def unmapped(self, reason: str) -> Origin:
        """After a move that no matrix describes."""
        return replace(self._after(None), lost=reason, aligned=None)

    def resampled(self) -> Origin:
        """A stage that makes new pixels makes square ones."""
        return replace(self, aspect=1.0)

    def aligned_with(self, like: Origin) -> Origin:
        return replace(self, aspect=like.aspect, aligned=replace(like, aligned=None))

    def repeated_by(self, before: TensorType, replay: Callable[[Any, Following], Any]) -> Origin:
        """The same origin, whose last step `replay` can repeat on a mask. That step was taken from `before`."""
        if before.find("H") is None or before.find("W") is None:
            return self
        return replace(self, move=Move((before.size("H"), before.size("W")), replay))

    def either(self, flag: int, yes: Origin, no: Origin) -> Origin:
        """After whichever of two branches from this origin the flag picks."""
        ways = [tuple(link.step for link in branch.links(self) if link.step) for branch in (yes, no)]
        if yes.lost or no.lost or any(isinstance(step, PerBox | Grid) for way in ways for step in way):
            return self.unmapped(yes.lost or no.lost or "it is one of two batches of crops")
        return replace(self._after(Choice(flag, *ways)), aspect=yes.aspect)

    def links(self, since: Origin | None = None) -> list[Origin]:
        """One for each step, from the last to the first."""
        links, origin = [], self
        while origin.parent and origin is not since:
            links.append(origin)
            origin = origin.parent
        return links

    def way_back(self) -> WayBack:
        links = self.links()
        steps = () if self.lost else tuple(link.step for link in links if link.step)
        size = next((link.move.size for link in reversed(links) if link.move), None)
        return WayBack(steps, self.lost, size, self.aspect)

    def mixed_with(self, other: Origin) -> Origin:
        """For a tensor whose pixels come from both. It has a way back only where theirs are the same."""
        pairs = [(a, b) for a in (self, self.aligned) for b in (other, other.aligned) if a and b]
        ours, theirs = next(((a, b) for a, b in pairs if a.source is b.source), pairs[0])
        if ours is theirs or self.lost:
            return self
        first, second = list(ours.way_back().steps), list(theirs.way_back().steps)
        while first and second and _identical(first[-1], second[-1]):
            del first[-1], second[-1]
        ways = tuple(s for s in first if isinstance(s, Matrix)), tuple(s for s in second if isinstance(s, Matrix))
        # Our own agreements stay in the chain, so they need not be compared.
        others = [*(step for step in first if not isinstance(step, Agreement)), *second]
        if ours.lost or theirs.lost or len(others) > len(ways[0]) + len(ways[1]):
            return self.unmapped(_DIFFER)
        return self._after(Agreement(ways)) if others else self
