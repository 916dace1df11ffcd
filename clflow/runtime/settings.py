"""An engine's options, checked before any device is touched."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any, Literal

from clflow.errors import InputError

Errors = Literal["raise", "skip"]
_RANGES = {
    "compute_queues": (1, 64),
    "depth": (1, 1 << 16),
    "memory_limit": (1, 1 << 62),
    "pinned_limit": (0, 1 << 62),
}


@dataclass(frozen=True)
class Settings:
    device: Any
    context: Any
    compute_queues: int
    depth: int | None
    memory_limit: int | None
    pinned_limit: int | None
    fuse: bool
    profile: bool
    decode: str = "auto"

    def __post_init__(self) -> None:
        if self.decode not in ("auto", "device", "host"):
            raise InputError(f"decode is 'auto', 'device' or 'host', not {self.decode!r}")
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is None and name != "compute_queues":
                continue
            try:
                number = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
            except TypeError:
                number = -1
            if not low <= number <= high:
                raise InputError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}")
            object.__setattr__(self, name, number)


def skips(errors: object) -> bool:
    if errors not in ("raise", "skip"):
        raise InputError(f"errors is 'raise' or 'skip', not {errors!r}")
    return errors == "skip"


def checked_seed(seed: Any) -> int | None:
    try:
        return None if seed is None else operator.index(seed)
    except TypeError:
        raise InputError(f"seed must be a whole number, not {seed!r}") from None
