"""Random numbers for the stages that draw. They are made as columns, with one entry for each item of a batch.

Each is a hash of its item's key and a counter. So no item's numbers depend on the others', and a rule must take as many
of them for one item as for another, even where it then leaves some unused.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from clflow.fields import Number
from clflow.ir.sizes import column_rule
from clflow.ir.symbols import example
from clflow.ir.tensor import Array
from clflow.stages.base import Draw
from clflow.util.hashing import mixed

Probability = Annotated[float, Field(ge=0, le=1), Number]
# By name: a column, or several as the rows of an array.
Columns = Mapping[str, Array]
_INT64 = (-(1 << 63), (1 << 63) - 1)


class Generator:
    """Each method gives a new column, or with `rows` an array of that many."""

    def __init__(self, keys: Array) -> None:
        self._keys, self._counter = keys, 0

    def bits(self, rows: int | None = None) -> Array:
        """62 of them."""
        first, self._counter = self._counter, self._counter + (1 if rows is None else rows)
        return mixed(self._keys, first if rows is None else np.arange(first, self._counter)[:, None])

    def uniform(self, low: Any = 0.0, high: Any = 1.0, rows: int | None = None) -> Array:
        numbers: Array = low + (high - low) * ((self.bits(rows) >> 9) * 2.0**-53)
        return numbers

    def log_uniform(self, low: float, high: float, rows: int | None = None) -> Array:
        numbers: Array = np.exp(self.uniform(math.log(low), math.log(high), rows))
        return numbers

    def normal(self, rows: int | None = None) -> Array:
        numbers: Array = np.sqrt(-2 * np.log1p(-self.uniform(rows=rows))) * np.cos(self.uniform(0, math.tau, rows))
        return numbers

    def happens(self, p: ArrayLike, rows: int | None = None) -> Array:
        return self.uniform(rows=rows) < p

    def below(self, stop: ArrayLike, rows: int | None = None) -> Array:
        """Whole numbers from 0."""
        numbers: Array = self.bits(rows) % stop
        return numbers

    def choice(self, weights: Sequence[float], rows: int | None = None) -> Array:
        """Places in `weights`, each as likely as its weight says."""
        ends = np.cumsum(weights)
        places: Array = np.searchsorted(ends / ends[-1], self.uniform(rows=rows), side="right")
        return places

    def distinct(self, weights: Sequence[float], rows: int) -> Array:
        """As `choice`, where no place is taken twice: the first to arrive, after waits that have those rates."""
        with np.errstate(divide="ignore"):
            waits = -np.log1p(-self.uniform(rows=len(weights))) / np.array(weights)[:, None]
        return np.argsort(waits, axis=0)[:rows]

    def dirichlet(self, alpha: float, rows: int) -> Array:
        """Shares that sum to 1, from gamma variates by Marsaglia and Tsang's method. A try succeeds 19 times in 20."""
        d, tries = alpha + 2 / 3, 8
        x = self.normal(tries * rows).reshape(tries, rows, -1)
        v = np.maximum(1 + x / math.sqrt(9 * d), 1e-9) ** 3
        good = np.log1p(-self.uniform(rows=tries * rows)).reshape(x.shape) < x * x / 2 + d * (1 - v + np.log(v))
        first = np.take_along_axis(v, good.argmax(axis=0)[None], axis=0)[0]
        # Those have the shape alpha + 1, and this factor takes 1 away. With a small alpha, only its logarithm fits.
        logs = np.log(first) + np.log1p(-self.uniform(rows=rows)) / alpha
        gammas = np.exp(logs - logs.max(axis=0))
        shares: Array = gammas / sum(gammas)
        return shares


@column_rule(0, (1 << 62) - 1)
def subkey(keys: Array) -> Array:
    """For a second rule of a stage, which must not get the first one's numbers. No counter comes near this one."""
    return mixed(keys, 1 << 40)


class Drawn(NamedTuple):
    """One item's numbers by name, which may be symbols, and the parameters among them. A float is given as its bits."""

    numbers: Mapping[str, Any]
    draws: tuple[Draw, ...]


def draw(key: int, rule: Callable[..., Columns], *sizes: int, bounds: tuple[int, int] = _INT64) -> Drawn:
    """Applies `rule(generator, *sizes)` once a batch, with each size as a column. Its numbers lie within `bounds`.

    A name that starts with an underscore is for the stage alone. Users see the others.
    """

    @column_rule(*bounds)
    def flattened(keys: Array, *columns: Array) -> tuple[Array, ...]:
        parts = rule(Generator(keys), *columns).values()
        whole = (part.view(np.int64) if part.dtype.kind == "f" else part.astype(np.int64, copy=False) for part in parts)
        return tuple(row for part in whole for row in np.atleast_2d(part))

    flat, numbers, draws = iter(flattened(key, *sizes)), dict[str, Any](), []
    keys, *columns = (np.array([example(each)]) for each in (key, *sizes))
    for name, part in rule(Generator(keys), *columns).items():
        numbers[name] = next(flat) if part.ndim == 1 else tuple(next(flat) for _ in part)
        if not name.startswith("_"):
            draws.append(Draw(name, {"f": "float64", "b": "bool"}.get(part.dtype.kind, "int64"), numbers[name]))
    return Drawn(numbers, tuple(draws))


def applied(key: int, p: float) -> tuple[int, tuple[Draw, ...]]:
    """1 for a share `p` of the items, and else 0."""
    numbers, draws = draw(key, lambda random: {"applied": random.happens(p)}, bounds=(0, 1))
    return numbers["applied"], draws
