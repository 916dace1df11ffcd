"""Finds a hardware video decoder that FFmpeg can use."""

from __future__ import annotations

import importlib.util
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
def accelerator(hardware: bool | str) -> Any:
    """PyAV's `HWAccel` for the device that is named, or for the first that works. None if none does."""
    import av
    from av.codec.hwaccel import HWAccel, hwdevices_available

    # NVIDIA's comes first, as only its frames can stay where they are.
    names = [hardware] if isinstance(hardware, str) else sorted(hwdevices_available(), key=lambda kind: kind != "cuda")
    for name in names:
        kind, _, device = name.partition(":")
        try:
            found = HWAccel(kind, device or None, is_hw_owned=kind == "cuda" and shares_with_cuda())
            if av.CodecContext.create("h264", "r", hwaccel=found).is_hwaccel:
                return found
        except (av.FFmpegError, ValueError):
            continue
    return None
