"""`Loader`: the order of a data set's items, and a job for each batch of them."""

from __future__ import annotations

import itertools
import operator
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence, Sized
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from clflow.default import default_engine
from clflow.engine import Engine, executors_of
from clflow.errors import InputError
from clflow.loading import columns
from clflow.loading.epoch import Batches, Epoch
from clflow.pipeline.model import PipelineLike, as_pipeline
from clflow.runtime.settings import Errors, checked_seed, skips
from clflow.util.event_loop import Flag
from clflow.util.hashing import mixed

if TYPE_CHECKING:
    from clflow.runtime.execution.job import Job

# The batches that are read ahead, for each device.
_AHEAD = 3

# Some items' indices, and those items.
_Batch = tuple[Sequence[int], Sequence[Any]]


def _has_indices(dataset: object) -> bool:
    # The IterableDataset of torch, and that of Hugging Face, have a `__getitem__` that gives no items.
    streams = any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)
    return isinstance(dataset, Sized) and hasattr(dataset, "__getitem__") and not streams


def _whole_number(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or operator.index(value) < least:
        raise InputError(f"{name} must be a whole number from {least}, not {value!r}")
    return operator.index(value)


class Loader:
    """Runs a pipeline on a data set, in batches. Each pass, with `for` or `async for`, is an epoch.

    `dataset` has `__len__` and `__getitem__`, or is any iterable. An item is an input, a tuple that starts with the
    pipeline's inputs in order, or a dict that has them by name. The rest of the items is each batch's `extra`, and its
    `members` have their indices.

    The shuffled order, and what random stages draw, follow from `seed` and the epoch. `sampler` and `drop_last` are as
    in torch. With `errors="skip"`, a bad item is logged and put in its batch's `errors`. `on_device` and `join` are as
    in `run`.
    """

    def __init__(
        self,
        dataset: Any,
        pipeline: PipelineLike,
        batch_size: int = 64,
        *,
        shuffle: bool = False,
        sampler: Iterable[int] | None = None,
        drop_last: bool = False,
        seed: int | None = None,
        errors: Errors = "raise",
        on_device: bool | Literal["cuda"] = False,
        join: bool = True,
        engine: Engine | None = None,
    ) -> None:
        self._has_indices = _has_indices(dataset)
        if isinstance(dataset, str | bytes | os.PathLike) or not (self._has_indices or isinstance(dataset, Iterable)):
            hint = "; for a folder, pass sorted(folder.iterdir())" * isinstance(dataset, str | os.PathLike)
            raise InputError(f"the data set must be a sequence or an iterable, not {type(dataset).__name__}{hint}")
        if shuffle and sampler is not None:
            raise InputError("pass shuffle or a sampler, not both")
        if (shuffle or sampler is not None) and not self._has_indices:
            raise InputError("shuffle and sampler need a data set with __len__ and __getitem__")
        self.dataset, self.pipeline, self.sampler = dataset, as_pipeline(pipeline), sampler
        self.batch_size, self.drop_last = _whole_number("batch_size", batch_size, 1), drop_last
        self._shuffle, self._skips, self._on_device, self._join = shuffle, skips(errors), on_device, join
        self._seed = secrets.randbits(62) if (given := checked_seed(seed)) is None else given % (1 << 63)
        self._engine, self._epoch = engine, 0

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch, for the sampler and the data set too if they have a `set_epoch`."""
        self._epoch = _whole_number("epoch", epoch, 0)
        for each in (self.sampler, self.dataset):
            if set_epoch := getattr(each, "set_epoch", None):
                set_epoch(self._epoch)

    def __len__(self) -> int:
        counted: Any = self.dataset if self.sampler is None else self.sampler
        return (len(counted) + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size

    def __iter__(self) -> Epoch:
        epoch, self._epoch = self._epoch, self._epoch + 1
        # A sampler may draw from a global generator, which the caller has seeded for this very moment.
        indices = None if self.sampler is None else iter(self.sampler)
        first = [*itertools.islice(indices or (), 1)]
        return Epoch(partial(self._jobs, epoch, indices and itertools.chain(first, indices)))

    __aiter__ = __iter__

    def _order(self, epoch: int) -> Iterable[int]:
        count = len(self.dataset)
        if not self._shuffle:
            return range(count)
        # numpy's own shuffles may change from one release to the next.
        keys = mixed(mixed(mixed(self._seed, 1), epoch), np.arange(count))
        order: Iterable[int] = np.argsort(keys, kind="stable")
        return order

    def _fetched(self, indices: Iterator[Any], stop: Flag) -> Iterator[_Batch]:
        dataset, many = self.dataset, getattr(self.dataset, "__getitems__", None)
        while numbers := [*map(operator.index, itertools.islice(indices, self.batch_size))]:
            if self.drop_last and len(numbers) < self.batch_size:
                return
            items: list[Any] = []
            try:
                # A list keeps what was added to it before an error.
                items += many(numbers) if many else (dataset[number] for number in numbers if not stop.is_set)
            except Exception as error:
                which = f"one of the items {numbers}" if many else f"item {numbers[len(items)]}"
                error.add_note(f"The data set raised it for {which}.")
                raise
            yield numbers, items

    def _streamed(self, stop: Flag) -> Iterator[_Batch]:
        source, start = iter(self.dataset), 0
        while True:
            items: list[Any] = []
            try:
                items += itertools.takewhile(lambda _: not stop.is_set, itertools.islice(source, self.batch_size))
            except Exception:
                # What was read before the error cannot be read again.
                if items and not self.drop_last:
                    yield range(start, start + len(items)), items
                raise
            if items and (len(items) == self.batch_size or not self.drop_last):
                yield range(start, start := start + len(items)), items
            if len(items) < self.batch_size:
                return

    def _jobs(self, epoch: int, indices: Iterator[Any] | None, window: Batches) -> Iterator[Job]:
        """It runs on the epoch's reader, as opening the device and asking the data set may both take long."""
        executors = executors_of(self._engine or default_engine())
        from clflow.runtime import flow

        specs = {name: spec for name, spec in self.pipeline.inputs.items() if spec.initial is None}
        window.capacity, stop = _AHEAD * len(executors), window.stop
        batches = (
            self._fetched(indices or iter(self._order(epoch)), stop) if self._has_indices else self._streamed(stop)
        )
        for number, (numbers, items) in enumerate(batches):
            if stop.is_set:
                return
            inputs, rests = columns.split(items, specs)
            job = flow.Job(executors, self.pipeline, inputs, self._on_device, window.job_done)
            job.join, job.skips, job.capacity = self._join, self._skips, self.batch_size
            job.seed, job.epoch, job.numbers, job.label = self._seed, epoch, numbers, "item {} of the data set: "
            # Among several outputs, one may say how many rows each item has in another.
            job.one_row_each = len(job.traits.outputs) == 1
            job.note = number, rests
            yield job
