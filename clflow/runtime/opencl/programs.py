"""Builds programs, and launches their kernels."""

from __future__ import annotations

import contextlib
import logging
import math
import re
import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from clflow.compiler.kernel import Kernel
from clflow.errors import DeviceError, PipelineError
from clflow.ir.handwritten import NamedSize
from clflow.planner.general import Call
from clflow.runtime.opencl import private
from clflow.runtime.opencl.binaries import Binaries
from clflow.runtime.opencl.user_kernels import check_call
from clflow.util.workers import KeyedLocks, long_wait

_log = logging.getLogger("clflow")

_MOST_PROGRAMS = 256


class GroupTooLarge(Exception):
    """A kernel needs more registers than the device has for a group of the planned size."""

    def __init__(self, largest: int) -> None:
        self.largest = largest


def _compile_error(source: str, log: str) -> str:
    """The compiler's errors, each followed by the line of `source` that it points at."""
    lines, report = source.splitlines(), []
    for entry in log.splitlines():
        found = (
            re.search(r":(\d+):\d+:? (?:<[^>]*>: )?(?:(?:fatal )?error: )?(.*)", entry) if "error" in entry else None
        )
        if found and 0 < int(found[1]) <= len(lines):
            report += [f"line {found[1]}: {found[2]}", f"    {lines[int(found[1]) - 1].strip()}"]
    return "\n".join(report[:10]) or log.strip()[-2000:]


class Programs:
    """The programs built in one context, most recently used last."""

    def __init__(self, context: cl.Context, device: cl.Device) -> None:
        self._context, self._device, self._binaries = context, device, Binaries.of(device)
        # Held while that one program is built, so that those who need the same share the work.
        self._building = KeyedLocks()
        # Never held while building. The fields below are written under it.
        self._lock = threading.Lock()
        self._built: OrderedDict[tuple[str, str], Any] = OrderedDict()
        self.builds = 0

    def _program(self, kernel: Kernel, label: str) -> Any:
        key = (kernel.source, kernel.options)
        with self._building.holding(key):
            with self._lock:
                if key in self._built:
                    self._built.move_to_end(key)
                    return self._built[key]
            program = self._build(kernel, label)
            with self._lock:
                self._built[key] = program
                self.builds += 1
                evicted = self._built.popitem(last=False) if len(self._built) > _MOST_PROGRAMS else None
        if evicted:
            _log.debug("evicted the program that was used longest ago")
        return program

    def _build(self, kernel: Kernel, label: str) -> Any:
        # A user's kernel is checked against its parameters, which only a build from source describes.
        binaries, start = None if kernel.custom else self._binaries, time.perf_counter()
        saved = binaries.get(kernel.source, kernel.options) if binaries else None
        program = private.new_program(self._context, *(([self._device], [saved]) if saved else (kernel.source,)))
        options = "-cl-kernel-arg-info" if kernel.custom else kernel.options
        try:
            with long_wait():
                private.build(program, options, self._device)
        except cl.Error as error:
            log = ""
            with contextlib.suppress(cl.Error):
                log = program.get_build_info(self._device, cl.program_build_info.LOG)
            if kernel.custom and error.code == cl.status_code.BUILD_PROGRAM_FAILURE:
                raise PipelineError(
                    f"{label}: the source does not compile\n{_compile_error(kernel.source, log)}"
                ) from None
            raise DeviceError(
                f"{label}: the kernel failed to build: {error}\n{_compile_error(kernel.source, log)}".strip()
            ) from error
        if binaries and not saved:
            devices, built = (program.get_info(each) for each in (cl.program_info.DEVICES, cl.program_info.BINARIES))
            binaries.put(kernel.source, kernel.options, built[devices.index(self._device)])
        _log.debug("built the kernel for %s in %.0f ms", label, (time.perf_counter() - start) * 1e3)
        return program

    def load(self, kernel: Kernel, label: str) -> Launcher:
        if kernel.original:
            self.load(kernel.original, label)
        program = self._program(kernel, label)
        if kernel.custom:
            names = program.get_info(cl.program_info.KERNEL_NAMES)
            if kernel.function not in names.split(";"):
                raise PipelineError(f"{label}: the source has no kernel {kernel.function}, only: {names or 'none'}")
        made = private.new_kernel(program, kernel.function)
        largest = made.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
        group = int(np.prod(kernel.local_size or 1))
        if kernel.custom:
            check_call(made, kernel, label)
        if group > largest and kernel.custom:
            raise PipelineError(f"{label}: local_size makes groups of {group}, but the device runs at most {largest}")
        if group > largest:
            raise GroupTooLarge(largest)
        try:
            return Launcher(made, kernel)
        except cl.LogicError as error:
            if kernel.custom:
                raise PipelineError(f"{label}: a scalar does not have the size of its parameter: {error}") from None
            raise


class Launcher:
    """One kernel object. Its launch sizes and memories come with each launch."""

    def __init__(self, made: cl.Kernel, kernel: Kernel) -> None:
        self._kernel, self._set_number, self._group = made, private.number_setter(made), kernel.local_size
        # Record kernels count work-items in one dimension. Where groups have more, they all lie in one row.
        self._sides = kernel.local_size[1:] if kernel.local_size and kernel.sizes is not None else ()
        count, buffers = len(kernel.memories), (kernel.table is not None) + (kernel.sizes is not None)
        self._movable = list(enumerate((at for at, memory in enumerate(kernel.memories) if memory.movable), count))
        after_starts = count + len(self._movable)
        self._first_scalar = after_starts + buffers
        self._places = list(enumerate([*range(count), *range(after_starts, self._first_scalar)]))
        for at, scalar in enumerate(kernel.scalars, self._first_scalar):
            self._set_number(at, scalar.dtype.type(0) if isinstance(scalar, NamedSize) else scalar)
        # A kernel object holds its arguments, so two threads cannot launch it at once.
        self._lock = threading.Lock()

    def launch(
        self,
        queue: cl.CommandQueue,
        slots: Sequence[int],
        call: Call,
        memories: Sequence[Any],
        starts: dict[int, int],
        waits: list[cl.Event] | None,
    ) -> cl.Event:
        """`memories` and `starts` are by slot."""
        with self._lock:
            set_arg = self._kernel.set_arg
            for at, place in self._places:
                set_arg(place, memories[slots[at]])
            for place, at in self._movable:
                self._set_number(place, starts.get(slots[at], 0).to_bytes(8, "little"))
            for at, (dtype, size) in call.scalars:
                self._set_number(self._first_scalar + at, dtype.type(size))
            extents = call.global_size
            if self._sides:
                extents = (extents[0] // math.prod(self._sides), *self._sides)
            return cl.enqueue_nd_range_kernel(queue, self._kernel, extents, self._group, None, waits)
