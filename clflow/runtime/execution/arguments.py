"""Reads what a caller passed to `run`: its items, and the device memory and events that they involve."""

from __future__ import annotations

import contextlib
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from clflow.errors import InputError
from clflow.frame import Frame
from clflow.ir.signature import Signature
from clflow.ir.tensor import Array, Shape
from clflow.pipeline.model import Pipeline, box_inputs
from clflow.runtime.cuda.foreign import Borrowed
from clflow.runtime.cuda.layout import FromCuda
from clflow.runtime.memory import binding
from clflow.runtime.memory.binding import Bound, OnDevice
from clflow.runtime.memory.host_pool import HostPool, lease_of
from clflow.runtime.opencl.handles import Context, Event
from clflow.runtime.opencl.memory import DeviceArray, Image
from clflow.runtime.opencl.queues import context_of
from clflow.sources import intake

# The one set of inputs of a call, or one of a list's: the inputs by name, and their boxes by name.
Given = tuple[dict[str, Bound], dict[str, Array]]
Signatures = tuple[tuple[str, Signature], ...]
_BYTE = np.dtype("uint8")
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class ReadList(NamedTuple):
    """In place of a job's inputs: a list whose items were read one by one, as they came."""

    signatures: list[Signatures]
    items: list[Given]
    on_device: bool


@lru_cache(64)
def _plain(name: str, shape: Shape, dtype: np.dtype[Any]) -> list[Signatures] | None:
    """The signatures of a lone, dense array. None unless it holds plain numbers that could not be boxes."""
    plain = dtype.isbuiltin == 1 and dtype.kind in "biuf" and shape[1:] != (4,)
    return [((name, Signature(shape, dtype)),)] if plain else None


def read(
    pipeline: Pipeline, inputs: Any, may_block: bool, abandoned: Callable[[], bool], pool: HostPool
) -> tuple[list[Signatures], list[Given], bool, bool] | None:
    """Each item's signatures, the items, whether they are a list, and whether any input is on a device.

    Unless it `may_block`, it gives None where a picture might have to be decoded, or a list walked. CUDA arrays
    must have been through `foreign.borrow`.
    """
    specs = pipeline.inputs
    # The usual frame needs none of the rest.
    if type(inputs) is np.ndarray and len(specs) == 1 and inputs.flags.c_contiguous:
        (name,) = specs
        if plain := _plain(name, inputs.shape, inputs.dtype):
            flat = inputs.ravel()
            lone = Bound(plain[0][0][1], flat if flat.dtype is _BYTE else flat.view(_BYTE))
            return plain, [({name: lone}, {})], False, False
    if type(inputs) is ReadList:
        return inputs.signatures, inputs.items, True, inputs.on_device
    with_boxes = box_inputs(pipeline)
    given, lists, unread = binding.named(inputs, specs), [], False
    for name in given:
        if type(value := given[name]) is not np.ndarray:
            if not (may_block or binding.is_at_hand(value, name in with_boxes)):
                return None
            if binding.is_batch(value, name in with_boxes):
                lists.append(name)
            unread = unread or not isinstance(value, (Frame, DeviceArray, Image))
    if unread:
        given = intake.take_in(given, specs, lists, with_boxes, abandoned, pool.new_pixels)
    every: list[Signatures] = []
    items: list[Given] = []
    on_device = False
    for each in _split(given, lists) if lists else (given,):
        signatures: Signatures = ()
        bound, boxes = {}, {}
        for name in specs:
            value = each[name]
            try:
                if name in with_boxes and not isinstance(value, (DeviceArray, Borrowed)):
                    value = boxes[name] = binding.boxes_array(value, specs[name])
                own = bound[name] = binding.bind(value, specs[name])
            except InputError as error:
                item = f"item {len(items)} of the batch: " if lists else ""
                raise InputError(f"{item}input {name!r}: {error}") from None
            signatures += ((name, own.signature),)
            if type(own.data) in (OnDevice, FromCuda):
                on_device = True
        every.append(signatures)
        items.append((bound, boxes))
    return every, items, lists != [], on_device


def _split(given: Mapping[str, Any], lists: Sequence[str]) -> list[Mapping[str, Any]]:
    """Each item's inputs. One that is not a list is shared by them all."""
    lengths = {name: len(given[name]) for name in lists}
    if len(set(lengths.values())) > 1:
        raise InputError(f"the lists of a batch differ in length: {lengths}")
    return [
        {name: value[item] if name in lists else value for name, value in given.items()}
        for item in range(lengths[lists[0]])
    ]


def is_pageable(item: Given) -> bool:
    """Whether any of its inputs is in ordinary host memory."""
    data = (bound.data for bound in item[0].values())
    return any(type(own) is list or (type(own) is np.ndarray and lease_of(own) is None) for own in data)


def all_inputs(items: Sequence[Given]) -> dict[str, Bound]:
    """By name, or by item and name if there are several."""
    if len(items) == 1:
        return items[0][0]
    return {f"{at} {name}": each for at, (bound, _) in enumerate(items) for name, each in bound.items()}


def contexts(items: Sequence[Given], targets: Mapping[str, OnDevice], events: Sequence[Event]) -> list[Context]:
    """Those that the caller's device memory and events belong to."""
    if not isinstance(events, list | tuple) or not all(isinstance(event, Event) for event in events):
        raise InputError("wait_for must be a list of pyopencl events")
    places = [each.data for bound, _ in items for each in bound.values() if type(each.data) is OnDevice]
    memories = [place.memory for place in (*places, *targets.values()) if place.memory is not None]
    return [*(memory.context for memory in memories), *map(context_of, events)]


def let_go_of_inputs(error: BaseException | None) -> None:
    """The frames of a traceback hold views of the caller's buffers, which could then not be closed."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        for frame, _ in traceback.walk_tb(error.__traceback__):
            # Clearing a suspended frame would close it, and one that is running refuses.
            if frame.f_globals.get("__name__", "").startswith("clflow.") and not frame.f_code.co_flags & _RESUMABLE:
                with contextlib.suppress(RuntimeError):
                    frame.clear()
        error = error.__cause__ or error.__context__
