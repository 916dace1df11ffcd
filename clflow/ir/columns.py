"""Arithmetic for column rules, which works on plain numbers and on numpy columns alike."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy import ndarray


def where(condition: Any, yes: Any, no: Any) -> Any:
    return np.where(condition, yes, no) if type(condition) is ndarray else yes if condition else no


def clip(number: Any, low: Any, high: Any) -> Any:
    if type(number) is ndarray or type(high) is ndarray or type(low) is ndarray:
        return np.minimum(np.maximum(number, low), high)
    return low if number < low else high if number > high else number


def floor(number: Any) -> Any:
    return np.floor(number).astype(np.int64) if type(number) is ndarray else math.floor(number)


def truncate(number: Any) -> Any:
    return number.astype(np.int64) if type(number) is ndarray else int(number)


def bit_length(number: Any) -> Any:
    """For numbers from 0 to 2**53."""
    return np.frexp(number)[1].astype(np.int64) if type(number) is ndarray else number.bit_length()
