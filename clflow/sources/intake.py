"""The step before a run, which turns what the caller gave into arrays and `Frame`s."""

from __future__ import annotations

import os
import sys
from collections import deque
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import numpy as np

from clflow.errors import InputError
from clflow.frame import Frame
from clflow.inputs import PICTURE_CHANNELS, Input
from clflow.sources import boxes, pictures
from clflow.sources.decoded import DecodedFrame, as_frame
from clflow.util.workers import cores, hand_over, standing_aside

# The types that need no reading.
READY = (np.ndarray, Frame, DecodedFrame)
_SMALL_BYTES = 64 << 10


def is_video_frame(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("av"), "VideoFrame", ()))


def _takes_pictures(spec: Input) -> bool:
    return spec.format in PICTURE_CHANNELS and not spec.image


def _needs_decoding(value: object, spec: Input) -> bool:
    """To an input with no colour format, bytes and PIL images are plain arrays."""
    return pictures.is_picture(value) if _takes_pictures(spec) else isinstance(value, os.PathLike | str)


def read_item(value: Any, spec: Input, holds_boxes: bool = False) -> Any:
    """One value, read on this thread. What needs no reading is given back as it is."""
    if holds_boxes:
        return boxes.from_torchvision(value, spec.dtype) if boxes.states_its_form(value) else value
    if _needs_decoding(value, spec):
        return pictures.for_input(value, spec)
    return as_frame(value) if is_video_frame(value) else value


def _read_all(
    values: Collection[Any],
    spec: Input,
    holds_boxes: bool,
    label: Callable[[int], str],
    abandoned: Callable[[], bool],
    decode: Callable[[Any, Input], Any],
) -> list[Any]:
    """Workers decode the pictures. They are handed a few at a time, so that a long list holds no other caller up."""
    found, waiting = list(values), deque[tuple[int, Future[Any]]]()

    def put(at: int, read: Callable[..., Any], *arguments: Any) -> None:
        try:
            found[at] = read(*arguments)
        except InputError as error:
            raise InputError(f"{label(at)}: {error}") from error.__cause__

    def collect(leaving: int) -> None:
        while len(waiting) > leaving:
            at, future = waiting[0]
            if not future.done():
                with standing_aside():
                    future.exception()
            put(at, waiting.popleft()[1].result)

    try:
        for at, value in enumerate(values):
            if type(value) in READY:
                continue
            if holds_boxes or not _needs_decoding(value, spec):
                put(at, read_item, value, spec, holds_boxes)
            elif abandoned():
                raise InputError("the run was cancelled")
            else:
                waiting.append((at, hand_over("decode", decode, value, spec)))
                collect(leaving=4 * cores())
        collect(leaving=0)
    finally:
        # After an error the caller may close its files, so no worker is left reading one.
        if waiting:
            wait([future for _, future in waiting if not future.cancel()])
    return found


def take_in(
    given: Mapping[str, Any],
    specs: Mapping[str, Input],
    lists: Collection[str],
    with_boxes: Collection[str],
    abandoned: Callable[[], bool] = bool,
    memory: pictures.NewPixels | None = None,
) -> dict[str, Any]:
    """The inputs by name, all read. Those named in `lists` are batches. It blocks only while pictures are decoded."""
    taken = dict(given)
    decode: Callable[..., Any] = partial(pictures.for_input_in, memory) if memory else pictures.for_input
    for name, value in given.items():
        if type(value) not in READY:
            is_list = name in lists

            def label(at: int, name: str = name, is_list: bool = is_list) -> str:
                return f"item {at} of the batch: " * is_list + f"input {name!r}"

            found = _read_all(value if is_list else [value], specs[name], name in with_boxes, label, abandoned, decode)
            taken[name] = found if is_list else found[0]
    return taken


def detached(given: Mapping[str, Any], specs: Mapping[str, Input], may_block: bool) -> dict[str, Any] | None:
    """Copies of the inputs that can be decoded at any later time, or None unless they are encoded pictures, with at
    most some small arrays beside them. Unless it `may_block`, it reads no file."""
    small = {name for name, value in given.items() if type(value) is np.ndarray and value.nbytes <= _SMALL_BYTES}
    held = {}
    for name in given.keys() - small:
        held[name] = pictures.encoded_copy(given[name], may_block) if _takes_pictures(specs[name]) else None
        if held[name] is None:
            return None
    return held | {name: given[name].copy() for name in small} if held else None
