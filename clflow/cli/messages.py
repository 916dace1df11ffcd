"""Words for people, which go to standard error so that standard output can carry data."""

from __future__ import annotations

import sys


def note(text: str) -> None:
    print(f"clflow: {text}", file=sys.stderr, flush=True)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
