"""A list of inputs as one batch: each item has a plan of its own, and all deliver into one result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyopencl.array as cla

from clflow.errors import InputError
from clflow.patience import Patience
from clflow.planner.build import image_shape
from clflow.planner.destinations import check_destination
from clflow.runtime import binding
from clflow.runtime.pools import Key, allocate, retrying
from clflow.runtime.run import Run, Sink, empty_output
from clflow.tensor import TensorType


def items(given: Mapping[str, Any], lists: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Each item's inputs. One that is not a list is shared by them all."""
    lengths = {name: len(given[name]) for name in lists}
    if len(set(lengths.values())) > 1:
        raise InputError(f"the lists of a batch differ in length: {lengths}")
    for item in range(lengths[lists[0]]):
        yield {name: value[item] if name in lists else value for name, value in given.items()}


def _joined_type(name: str, types: Sequence[TensorType]) -> TensorType:
    """Items that have an axis N are joined along it; others are stacked along a new one."""
    first = types[0]
    if first.find("N") not in (None, 0) or first.packing not in (None, "activation"):
        raise InputError(
            f"output {name!r}: a list cannot be joined as {first.describe()}, where N is not the first axis"
        )
    types = [
        t if t.find("N") == 0 else replace(t, shape=(1, *t.shape), layout=t.layout and f"N{t.layout}") for t in types
    ]
    for item, type in enumerate(types):
        if (type.dtype, type.shape[1:]) != (first.dtype, types[0].shape[1:]):
            raise InputError(
                f"output {name!r}: item {item} gives {type}, but item 0 gives {types[0]}; "
                "the pipeline must bring a list to one size"
            )
    joined = replace(types[0], shape=(sum(type.shape[0] for type in types), *types[0].shape[1:]))
    joined.check_limits()
    return joined


def join(runs: Sequence[Run], on_device: bool, out: Mapping[str, Any]) -> dict[str, Any]:
    """Make the batch's outputs, and point each run at its share of them."""
    executor, values = runs[0].executor, {}
    sinks: list[dict[str, Sink]] = [{} for _ in runs]
    bound = {f"{item} {name}": each for item, run in enumerate(runs) for name, each in run.inputs.items()}
    destinations, targets = binding.bind_targets(out, bound)
    for name in out.keys() - runs[0].loaded.plan.output_shapes.keys():
        raise InputError(f"out: the pipeline has no output {name!r}")
    for at, output in enumerate(runs[0].loaded.plan.outputs):
        name, types = output.name, [run.loaded.plan.outputs[at].type for run in runs]
        type, offset = _joined_type(name, types), 0
        if name in targets:
            (destination,) = (each for each in destinations if each.name == name)
            check_destination(destination, type)
            if destination.signature.strides or destination.overlaps:
                raise InputError(f"out {name!r}: the target of a list must be contiguous, and apart from the inputs")
            memory, offset, _, values[name] = targets[name]
        elif not type.nbytes:
            memory, values[name] = (
                None,
                empty_output(output._replace(type=type), executor.user_queue if on_device else None),
            )
        elif on_device:
            key = Key(type.nbytes, image_shape(type, executor.target, f"output {name!r}") if type.packing else None)
            memory = retrying(lambda key=key: allocate(executor.context, key), executor.trim)  # type: ignore[misc]
            values[name] = (
                memory if type.packing else cla.Array(executor.user_queue, type.stored_shape, type.dtype, data=memory)
            )
        else:
            values[name] = executor.host.lend(
                executor.host.take(type.nbytes, Patience.COPY), type.stored_shape, type.dtype
            )
            memory = values[name].reshape(-1).view(np.uint8)
        for sink, own in zip(sinks, types):
            on_host = isinstance(memory, np.ndarray)
            sink[name] = Sink(memory[offset : offset + own.nbytes]) if on_host else Sink(memory, offset)
            offset += own.stored_shape[0] if type.packing and not on_host else own.nbytes
    for run, sink in zip(runs, sinks):
        run.sinks = sink
        run.targets = targets
    return values
