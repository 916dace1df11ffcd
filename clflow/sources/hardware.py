"""Finds a hardware video decoder that FFmpeg can use."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

from clflow.errors import InputError

if TYPE_CHECKING:
    import av


@cache
def shares_with_cuda() -> bool:
    """Whether the extra `cuda` is installed, without which frames cannot go from CUDA to OpenCL on the GPU."""
    return bool(importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings"))


def stored_format(frame: av.VideoFrame) -> str:
    """The pixel format of a frame's planes, wherever they are."""
    return str((frame.sw_format or frame.format).name)


def checked_choice(hardware: bool | str) -> bool | str:
    from av.codec.hwaccel import HWDeviceType

    kinds = [kind.name for kind in HWDeviceType if kind.value]
    if not (hardware in (True, False) or (isinstance(hardware, str) and hardware.partition(":")[0] in kinds)):
        raise InputError(f"hardware is True, False, or one of {', '.join(kinds)}, as in 'cuda:1'; not {hardware!r}")
    return hardware


@cache
def _primary_context(device: int) -> Any:
    """The CUDA context that torch and clflow use, which stays open from now on. None if there is no such GPU."""
    from cuda.bindings import driver

    with contextlib.suppress(RuntimeError, OSError):
        if not driver.cuInit(0)[0] and not (found := driver.cuDeviceGet(device))[0]:
            status, context = driver.cuDevicePrimaryCtxRetain(found[1])
            return None if status else context
    return None


@contextlib.contextmanager
def _offering(name: str) -> Iterator[Any]:
    from av.codec.hwaccel import HWAccel

    kind, _, device = name.partition(":")
    if not (kind == "cuda" and shares_with_cuda() and (context := _primary_context(int(device or 0)))):
        yield HWAccel(kind, device or None)
        return
    from cuda.bindings import driver

    # Asked for the primary context, FFmpeg refuses one that another library has opened. It does take the current one.
    driver.cuCtxPushCurrent(context)
    try:
        yield HWAccel(kind, device or None, options={"primary_ctx": "0", "current_ctx": "1"}, is_hw_owned=True)
    finally:
        driver.cuCtxPopCurrent()


@cache
def working_device(hardware: bool | str) -> str | None:
    """The device that is named, if it works, or the first that does."""
    import av
    from av.codec.hwaccel import hwdevices_available

    # NVIDIA's comes first, as only its frames can stay where they are.
    names = [hardware] if isinstance(hardware, str) else sorted(hwdevices_available(), key=lambda kind: kind != "cuda")
    for name in names:
        with contextlib.suppress(av.FFmpegError, ValueError), _offering(name) as accelerator:
            if av.CodecContext.create("h264", "r", hwaccel=accelerator).is_hwaccel:
                return name
    return None


def opening(hardware: bool | str) -> contextlib.AbstractContextManager[Any]:
    """A block in which to open a file, and the `hwaccel` to open it with, which may be None."""
    name = hardware and working_device(hardware)
    return _offering(name) if name else contextlib.nullcontext()
