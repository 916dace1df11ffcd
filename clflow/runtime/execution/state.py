"""Carries a pipeline's state from one frame of a source to the next.

A plan takes the state as an input and fetches the next one as an output. Across a bus, those transfers become copies
from and to a buffer of the source's own, so the frames of several sources can still share a launch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from clflow.inputs import Input
from clflow.ir.signature import Signature
from clflow.runtime.execution.job import Item, Job
from clflow.runtime.execution.loaded import SizedPlan
from clflow.runtime.memory import binding
from clflow.runtime.memory.binding import Bound
from clflow.sources.file_bytes import is_cell

# A state input that the caller has not given, before and after it is bound.
LEFT_OUT = object()
INITIAL = Bound(Signature((), np.dtype("uint8"), place="initial"), LEFT_OUT)


def named(inputs: Any, specs: Mapping[str, Input], state: Sequence[str]) -> Mapping[str, Any]:
    if not isinstance(inputs, Mapping) or is_cell(inputs):
        inputs = binding.named(inputs, {name: spec for name, spec in specs.items() if name not in state})
    return binding.named({**dict.fromkeys(state, LEFT_OUT), **inputs}, specs)


def set_state(job: Job, state: Mapping[str, Bound]) -> None:
    """For a job that has been read: what its source's last frame left. An input that the frame brings itself stays."""
    for item in job.items or ():
        for name, value in state.items():
            if (values := item.values) and values[at := job.traits.place_of[name]] is INITIAL:
                values[at] = value


def keep(sized: SizedPlan, items: Sequence[Item], at: int, memory: Any) -> None:
    """`memory` holds the output at that position: a host block with all the items, or else a buffer for each."""
    start = 0
    for number, (item, row) in enumerate(zip(items, sized.listed_rows())):
        name, type, *_ = sized.built.binder.share(row).outputs[at]
        signature = Signature(type.stored_shape, type.dtype)
        if not type.nbytes:
            value = Bound(signature, np.empty(0, np.uint8))
        elif isinstance(memory, list):
            value = Bound(signature._replace(place="state"), memory[number])
        else:
            value = Bound(signature, memory[start : start + type.nbytes])
        item.job.states.setdefault(item.place, {})[name] = value
        start += type.nbytes
