"""Checks on the values of plain numbers, which the host makes before each run since a plan serves any value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from clflow.ir.node import Node


class NumberCheck(NamedTuple):
    """`check` takes the values of these inputs, and raises InputError if the stage cannot use them."""

    inputs: tuple[str, ...]
    check: Callable[..., None]


@dataclass(eq=False)
class Checked(Node):
    checks: tuple[NumberCheck, ...] = ()
