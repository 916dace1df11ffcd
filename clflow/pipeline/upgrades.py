"""Opens what earlier releases stored, files and pickles alike, with the meaning that it had then.

Three things can differ in a stored pipeline:

- A field may be missing. `Model.__setstate__` gives it its default, as validation does for a file.
- A field's default or meaning may have changed. That takes a new `VERSION`, and a function in `_UPGRADES`.
- A stage's class may have moved. `forward_stage_modules` sees to that.
"""

from __future__ import annotations

import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from clflow import stages as s
from clflow.inputs import Input
from clflow.pipeline import error_messages
from clflow.pipeline.graph import Reference, Wiring

VERSION = 2
# The modules of `clflow.stages` that pickles of a release name. No name may ever leave this list.
_PICKLED_MODULES = (
    "color", "combine", "crops", "custom", "gaussian", "indexing", "layout", "mapping", "numeric", "pad_to",
    "rearrange", "reduce", "region", "resize", "shapes", "space", "tiles", "views", "warps", "windows",
)  # fmt: skip


def read_version(given: Any) -> int:
    if isinstance(given, str) and (found := re.fullmatch(r"\s*v?([0-9]{1,9}(\.[0-9]{1,9})?)(\.0)?\s*", given)):
        given = float(found[1])
    is_number = isinstance(given, int | float | np.integer) and not isinstance(given, bool)
    if is_number and given > VERSION:
        raise ValueError(
            f"the pipeline is in a newer format ({error_messages.shown(given).removesuffix('.0')}) than this clflow "
            f"reads ({VERSION}); upgrade clflow"
        )
    if not is_number or given not in range(1, VERSION + 1):
        raise ValueError(f"expected a whole number from 1 to {VERSION}, not {error_messages.shown(given)}")
    return int(given)


def _from_version_1(stage: s.Stage, sources: Sequence[Input]) -> dict[str, Any]:
    if isinstance(stage, s.Resize) and stage.fit and stage.size_rule == "torchvision":
        # Every `fit` had transformers' arithmetic.
        return {"size_rule": "detr"}
    if isinstance(stage, s.Letterbox) and (stage.fill is None or "fill" not in stage.model_fields_set):
        # A pickle holds the old default of 114, and gets today's as a file does.
        # That is refused on 16 bits, where the pipeline must still open.
        is_deep = any((spec.dtype or spec.default_dtype().name) in ("uint16", "int16") for spec in sources)
        return {"fill": 114 if is_deep else None}
    return {}


# By version: the fields to change in one of its stages, given the inputs that the stage's result is made from.
_UPGRADES: dict[int, Callable[[s.Stage, Sequence[Input]], dict[str, Any]]] = {1: _from_version_1}


def upgraded(
    stages: Sequence[s.Stage], inputs: Mapping[str, Input], wiring: Wiring, version: int
) -> tuple[s.Stage, ...]:
    """The stages of a pipeline of that version, as the current one writes them."""
    found = list(stages)
    sources: dict[Reference, set[str]] = {name: {name} for name in inputs}
    for at, operands in enumerate(wiring.operands):
        sources[at] = set().union(*(sources[each] for each in operands))
        for each in range(version, VERSION):
            if changes := _UPGRADES[each](found[at], [inputs[name] for name in sources[at]]):
                found[at] = found[at].model_copy(update=changes)
    return tuple(found)


def _stage_class(name: str) -> Any:
    if name not in s.__all__:
        raise AttributeError(name)
    return getattr(s, name)


def forward_stage_modules(names: Iterable[str] = _PICKLED_MODULES) -> None:
    """A pickle names the module that a class was in. Each of those, even one that is gone, now finds every stage."""
    for name in (f"{s.__name__}.{each}" for each in names):
        if name not in sys.modules:
            sys.modules[name] = importlib.import_module(name) if importlib.util.find_spec(name) else ModuleType(name)
        vars(sys.modules[name]).setdefault("__getattr__", _stage_class)
