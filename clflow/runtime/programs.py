"""Builds programs, and makes kernels whose constant arguments are already set.

Only this module and `transfers` use pyopencl's private names. Here there are three reasons: its public build
warns about every log that a driver writes, its binary cache holds the GIL and needs a writable home, and its
public `set_arg` takes 20 microseconds to recognise a number.
"""

from __future__ import annotations

import contextlib
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from clflow.compiler.source import Kernel
from clflow.errors import DeviceError, PipelineError
from clflow.runtime.drivers import can_cache

_MOST_PROGRAMS = 256
_SCALAR_BYTES = {"char": 1, "short": 2, "int": 4, "long": 8, "half": 2, "float": 4, "double": 8}
_private: Any = cl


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
        self._context, self._device = context, device
        self._built: OrderedDict[tuple[str, str], Any] = OrderedDict()
        self._lock = threading.Lock()
        self.builds = 0

    def _build(self, kernel: Kernel, label: str) -> Any:
        program = _private._Program(self._context, kernel.source)
        options = "-cl-kernel-arg-info" if kernel.custom else kernel.options
        try:
            program._build(options=options.encode(), devices=[self._device])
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
        self.builds += 1
        return program

    def has(self, kernel: Kernel) -> bool:
        return (kernel.source, kernel.options) in self._built

    def load(self, kernel: Kernel, label: str) -> Launcher:
        key = (kernel.source, kernel.options)
        with self._lock:
            program = self._built[key] = self._built.pop(key, None) or self._build(kernel, label)
            if len(self._built) > _MOST_PROGRAMS:
                self._built.popitem(last=False)
        if kernel.custom and kernel.function not in (names := program.get_info(cl.program_info.KERNEL_NAMES)).split(
            ";"
        ):
            raise PipelineError(f"{label}: the source has no kernel {kernel.function}, only: {names or 'none'}")
        made = _make_kernel(program, kernel.function)
        largest = made.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
        group = int(np.prod(kernel.local_size or 1))
        if kernel.custom:
            _check_call(made, kernel, label, group, largest)
        elif group > largest:
            raise GroupTooLarge(largest)
        try:
            return Launcher(made, kernel)
        except cl.LogicError as error:
            if kernel.custom:
                raise PipelineError(f"{label}: a scalar does not have the size of its parameter: {error}") from None
            raise


def _make_kernel(program: Any, name: str) -> cl.Kernel:
    """Making a kernel opens a database in the user's cache, which may be read-only, locked or corrupt."""
    if not can_cache("pytools"):
        _private._PYOPENCL_NO_CACHE = True
    try:
        return cl.Kernel(program, name)
    except cl.Error:
        raise
    except Exception:
        _private._PYOPENCL_NO_CACHE = True
        return cl.Kernel(program, name)


def _check_call(made: cl.Kernel, kernel: Kernel, label: str, group: int, largest: int) -> None:
    """A number passed where a pointer is expected would crash the process, so the parameters are compared."""
    passed = ["image" if memory.image else "buffer" for memory in kernel.memories]
    passed += ["float" if scalar.dtype.kind == "f" else "integer" for scalar in kernel.scalars]
    if made.num_args != len(passed):
        raise PipelineError(
            f"{label}: {kernel.function} takes {made.num_args} arguments, but the inputs, the output and the "
            f"scalars make {len(passed)}"
        )
    if group > largest:
        raise PipelineError(f"{label}: local_size makes groups of {group}, but the device runs at most {largest}")
    for at, kind in enumerate(passed):
        type = str(made.get_arg_info(at, cl.kernel_arg_info.TYPE_NAME))
        local = made.get_arg_info(at, cl.kernel_arg_info.ADDRESS_QUALIFIER) == cl.kernel_arg_address_qualifier.LOCAL
        if local or "*" in type or "image" in type:
            fits = not local and kind == ("buffer" if "*" in type else "image")
        elif size := _SCALAR_BYTES.get(type.removeprefix("u")):
            fits = kind == ("float" if type in ("half", "float", "double") else "integer")
            # Not every driver checks this, and the kernel would then read stray bytes.
            if fits and (own := kernel.scalars[at - len(kernel.memories)].itemsize) != size:
                fits, kind = False, f"{own}-byte {kind}; give the scalar a dtype"
        else:
            fits = kind in ("float", "integer") and type != "sampler_t"
        if not fits:
            declared, given = f"{'__local ' * local}{type}", f"{'an' if kind[0] in 'i8' else 'a'} {kind}"
            raise PipelineError(f"{label}: argument {at} of {kernel.function} is {declared}, but gets {given}")


class Launcher:
    """One kernel of one plan. Only its memories change from run to run."""

    def __init__(self, made: cl.Kernel, kernel: Kernel) -> None:
        self._kernel, self._sizes = made, (kernel.global_size, kernel.local_size)
        self._set_number: Callable[[int, Any], None] = getattr(made, "_set_arg_buf", made.set_arg)
        count = len(kernel.memories)
        movable = [at for at, memory in enumerate(kernel.memories) if memory.movable]
        self._movable, after_starts = list(enumerate(movable, count)), count + len(movable)
        self._places = [*range(count), *[after_starts] * (kernel.table is not None)]
        for at, scalar in enumerate(kernel.scalars, start=after_starts + (kernel.table is not None)):
            self._set_number(at, scalar)
        # A kernel object holds its arguments, so two threads cannot launch it at once.
        self._lock = threading.Lock()

    def launch(
        self,
        queue: cl.CommandQueue,
        slots: Sequence[int],
        memories: Sequence[Any],
        starts: dict[int, int],
        waits: list[cl.Event] | None,
    ) -> cl.Event:
        with self._lock:
            set_arg = self._kernel.set_arg
            for place, slot in zip(self._places, slots):
                set_arg(place, memories[slot])
            for place, at in self._movable:
                self._set_number(place, starts.get(slots[at], 0).to_bytes(8, "little"))
            return cl.enqueue_nd_range_kernel(queue, self._kernel, *self._sizes, None, waits)
