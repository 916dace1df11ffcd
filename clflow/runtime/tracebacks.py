"""Lets an error be kept without keeping the memory of the work that failed."""

from __future__ import annotations

import traceback
from typing import TypeVar

from clflow.errors import ClflowError

E = TypeVar("E", bound=BaseException)


def without_traceback(error: E, of_source: bool = False) -> E:
    """A frame holds its callers' frames, and those hold pooled blocks and views of the user's buffers.

    So each traceback in the error's chain becomes a note. An error that the user was handling when they called clflow
    is in that chain too, and is left as it is, unless the whole chain is `of_source`.
    """
    seen: set[int] = set()
    left: list[BaseException | None] = [error]
    while left:
        if (each := left.pop()) is None or id(each) in seen:
            continue
        seen.add(id(each))
        left += [each.__cause__, each.__context__, *getattr(each, "exceptions", ())]
        if (trace := each.__traceback__) is None:
            continue
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(trace.tb_frame))
        if of_source or any(module.startswith("clflow.") for module in modules):
            if not isinstance(each, ClflowError):
                each.add_note("It was raised at:\n" + "".join(traceback.format_tb(trace)).rstrip())
            each.__traceback__ = None
    return error
