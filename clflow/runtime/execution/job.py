"""What a caller asked for: one item or a list of them, and in the end a result or an error."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from clflow.errors import ClflowError, InputError
from clflow.ir.signature import Signature
from clflow.ir.tensor import Array
from clflow.pipeline.model import Pipeline
from clflow.result import Result
from clflow.runtime.cuda.foreign import borrow
from clflow.runtime.execution.traits import Traits, traits_of
from clflow.runtime.opencl.handles import Event, as_clflow_error
from clflow.runtime.tracebacks import without_traceback

# Where results stay: on the host, in pyopencl arrays, or in CUDA arrays.
OnDeviceOption = bool | Literal["cuda"]


class Item:
    """One set of inputs. `values` has each as a `Bound`, or else as a picture that is still to be decoded.

    `signatures`, `headers` and `data` are what a run gets. A cancel takes `values` and `data` away, at any time.
    """

    __slots__ = ("boxes", "data", "headers", "job", "key", "on_host", "place", "signatures", "values")

    signatures: tuple[Signature, ...]

    def __init__(self, job: Job, place: int, values: list[Any]) -> None:
        self.job, self.place, self.key, self.headers = job, place, 0, b""
        self.values: list[Any] | None = values
        self.data: Sequence[Any] | None = None
        # The boxes and matrices that the way back needs, by name.
        self.boxes: dict[str, Array] = {}
        # Whether its pictures must be decoded on the host.
        self.on_host = False


@dataclass(slots=True, eq=False, repr=False)
class Job:
    """It needs no event loop, and outlives a cancel. `notify` is called once, from any thread; never after `cancel`.

    It must be made on the thread that brought the inputs, as CUDA libraries keep a current stream for each. Whoever
    makes it may set the first two groups of fields before submitting it.
    """

    executors: Sequence[Any]
    pipeline: Pipeline
    inputs: Any
    on_device: OnDeviceOption = False
    notify: Callable[[Job], None] | None = None
    # What its window wants to know of it again on delivery.
    note: Any = None

    out: Mapping[str, Any] | None = None
    wait_for: Sequence[Event] = ()
    join: bool = True
    skips: bool = False
    # Draws follow from these and from each item's number, which is its place in the list unless `numbers` gives them.
    seed: int | None = None
    epoch: int = 0
    numbers: Sequence[int] | None = None
    # Whether a joined output must have just one row for each item.
    one_row_each: bool = False
    # Its place in its source, if it has one. That is a lone item's number.
    index: int | None = None
    # What an error about an item of a list starts with.
    label: str = "item {} of the batch: "
    # The most items that a run like this one will have, if those come in a flow. Its memory is made fit for that many.
    capacity: int = 0
    # Whether `states` is to be filled.
    keeps_state: bool = False
    # Whether the counters and the trace see it.
    counted: bool = True

    # From here on, the runtime's own. `executor` is the device whose lane it goes through.
    executor: Any = None
    items: Sequence[Item] | None = None
    is_list: bool = False
    has_pictures: bool = False
    has_files: bool = False
    reads_device: bool = False
    # Whether the device reads memory that is the caller's, and that cannot be copied as the job is taken in.
    borrows: bool = False
    # Whether making its inputs its own takes a large copy.
    has_large_copy: bool = False
    # Whether a short run is left for its caller to see end; and if one was, its executor and that run.
    may_poll: bool = False
    polled: Any = None
    # Whether it has left its lane; whether it may no longer share a run; whether memory ran out once.
    started: bool = False
    alone: bool = False
    retried: bool = False
    # By output, how many rows the joined list has, if an earlier attempt found that out.
    rows: Sequence[int] | None = None
    # The places of a list's items that its result holds.
    kept: Sequence[int] = ()
    done: bool = False
    result: Result | None = None
    error: BaseException | None = None
    # The errors of the items that were skipped, by their numbers.
    errors: dict[int, InputError] = field(default_factory=dict)
    # By an item's place, the values that the state inputs of its source's next frame take.
    states: dict[int, dict[str, Any]] = field(default_factory=dict)
    traits: Traits = field(init=False)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self.traits, self.executor = traits_of(self.pipeline), self.executors[0] if len(self.executors) == 1 else None
        if type(self.inputs) is not np.ndarray:
            self.inputs = borrow(self.inputs)

    def number_of(self, item: Item) -> int | None:
        if not self.is_list:
            return self.index
        return item.place if self.numbers is None else int(self.numbers[item.place])

    def blame(self, item: Item, error: InputError) -> InputError:
        """The error, saying which item it is about."""
        number = self.number_of(item)
        own = type(error)(f"{self.label.format(number) if self.is_list else ''}{error}")
        own.item, own.__cause__ = number, error.__cause__
        return own

    def reject(self, item: Item, error: ClflowError) -> None:
        """Leave out an item that is at fault. Unless the job skips such, that is its end."""
        item.values = item.data = None
        if not isinstance(error, InputError):
            self.fail(error)
        elif self.skips and self.is_list:
            error = self.blame(item, error)
            # A cause's traceback would keep the item's data for as long as the error is kept.
            error.__cause__, self.errors[error.item or 0] = None, error
        else:
            self.fail(self.blame(item, error))

    def fail(self, error: BaseException) -> None:
        self.deliver(None, as_clflow_error(without_traceback(error)))

    def deliver(self, result: Result | None, error: BaseException | None = None) -> None:
        with self._lock:
            if self.done:
                return
            self.result, self.error = result, error
            self.done, notify = True, self.notify
        self.let_go()
        if (error or self.errors) and self.counted:
            (self.executor or self.executors[0]).scheduler.count("failed", len(self.errors) + (error is not None))
        if notify:
            notify(self)

    def cancel(self) -> None:
        """Detach the caller. What is on the device finishes, and is then thrown away."""
        with self._lock:
            self.done, self.result, self.error, self.note = True, None, None, None
        if executor := self.executor:
            executor.withdraw(self)
        self.let_go()

    def let_go(self) -> None:
        """Drop the inputs. The items refer back to their job, which would keep both until a collection."""
        for item in self.items or ():
            item.values = item.data = None
        self.inputs = self.out = self.notify = self.polled = None
        self.items = ()

    def outcome(self) -> Result:
        result, error, self.result, self.error = self.result, self.error, None, None
        if error is not None:
            try:
                raise error
            finally:
                del error
        assert result is not None
        return result
