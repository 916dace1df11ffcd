"""Lists OpenCL devices, picks among them, and reads the facts that the compiler needs."""

from __future__ import annotations

import itertools
import logging
import os
import re
import sys
import threading
from collections.abc import Sequence
from typing import Any

import pyopencl as cl

from clflow.compiler.target import Target
from clflow.errors import DeviceError
from clflow.runtime.opencl import drivers, pocl_cache, pocl_trial, process
from clflow.runtime.opencl.description import Device

# Graphics drivers that draw on the CPU. Some call themselves GPUs, and all are far slower than a CPU runtime.
_SOFTWARE_RENDERERS = ("llvmpipe", "softpipe", "lavapipe", "swiftshader", "basic render driver")
_AMD = 0x1002

_log = logging.getLogger("clflow")
_lock = threading.Lock()
_platforms: list[cl.Platform] | None = None


def platforms() -> list[cl.Platform]:
    global _platforms
    process.claim()
    with _lock:
        if _platforms is None:
            with drivers.embedded_runtimes():
                try:
                    _platforms = list(cl.get_platforms())
                except cl.Error:
                    _platforms = []
                # PoCL starts its threads when its devices are first listed, so list them while its settings hold.
                for platform in _platforms:
                    _devices_of(platform)
        return _platforms


def _devices_of(platform: cl.Platform) -> list[cl.Device]:
    try:
        return list(platform.get_devices())
    except cl.Error:
        return []


def _visible(platform: cl.Platform) -> list[cl.Device]:
    """Ray and Slurm hand out AMD's GPUs by HIP's variable. AMD's OpenCL ignores it, and reads GPU_DEVICE_ORDINAL."""
    found, listed = _devices_of(platform), os.environ.get("HIP_VISIBLE_DEVICES")
    if listed is None or os.environ.get("GPU_DEVICE_ORDINAL") or not re.fullmatch(r"[-0-9, ]*", listed):
        return found
    amd = [device for device in found if _kind(device) == "gpu" and device.vendor_id == _AMD]
    by_number = {str(number): device for number, device in enumerate(amd)}
    # As in HIP, the list ends at the first number that names no GPU.
    numbers = itertools.takewhile(by_number.__contains__, map(str.strip, listed.split(",")))
    return [by_number[number] for number in numbers] + [device for device in found if device not in amd]


def _kind(device: cl.Device) -> str:
    return "cpu" if device.type & cl.device_type.CPU else "gpu" if device.type & cl.device_type.GPU else "other"


def _is_pocl(device: cl.Device) -> bool:
    return "Portable Computing Language" in device.platform.name


def _trial(device: cl.Device) -> pocl_trial.Verdict:
    if _is_pocl(device) and _kind(device) == "cpu":
        return pocl_trial.verdict(device.platform.version, device.name)
    return pocl_trial.Verdict(vectors=True)


def _shares_memory(device: cl.Device) -> bool:
    try:
        return bool(device.get_info(cl.device_info.HOST_UNIFIED_MEMORY))
    except cl.Error:
        return False


def _is_simulated(device: cl.Device) -> bool:
    return "Oclgrind" in device.name


def _ranked() -> list[cl.Device]:
    """Best first: separate GPUs, integrated ones, CPUs (PoCL is the slower to build), then imitations of a GPU."""
    # One platform can be listed twice.
    found = dict.fromkeys(device for platform in platforms() for device in _visible(platform))
    order = {"gpu": 0, "cpu": 1, "other": 2}
    return sorted(
        found,
        key=lambda d: (
            _is_simulated(d),
            any(renderer in d.name.lower() for renderer in _SOFTWARE_RENDERERS),
            order[_kind(d)],
            _is_pocl(d),
            _shares_memory(d),
            -d.max_compute_units,
        ),
    )


def _too_old(version: str) -> str | None:
    """`version` is "OpenCL 1.1 ..." or "OpenCL C 1.1 ...", where the rest is the vendor's."""
    found = re.match(r"OpenCL (?:C )?1\.[01]\b", version)
    return found and f"it has only {found[0]}, and 1.2 is needed"


def problem(device: cl.Device) -> str | None:
    """Why a device cannot be used, or None if it can."""
    if not (device.available and device.compiler_available):
        return "it is not available, or has no compiler"
    # In this order, since OpenCL 1.0 cannot be asked for its language.
    if reason := _too_old(device.version) or _too_old(device.opencl_c_version):
        return reason
    if device.profile.strip() == "EMBEDDED_PROFILE" and "cles_khr_int64" not in device.extensions.split():
        return "it has no 64-bit integers"
    if not device.single_fp_config & cl.device_fp_config.ROUND_TO_NEAREST:
        return "it rounds floats towards zero, and not to the nearest"
    if not device.endian_little:
        return "it is big-endian"
    return _trial(device).problem


def describe(device: cl.Device, *, check: bool = False) -> Device:
    ranked = _ranked()
    return Device(
        index=ranked.index(device) if device in ranked else -1,
        name=device.name.strip(),
        platform=device.platform.name.strip(),
        driver=device.driver_version.strip(),
        kind=_kind(device),
        memory_bytes=device.global_mem_size,
        compute_units=device.max_compute_units,
        problem=problem(device) if check else None,
        cl_device=device,
    )


def list_devices() -> list[Device]:
    return [describe(device, check=True) for device in _ranked()]


def _label(device: cl.Device) -> str:
    return f"{device.name.strip()} ({device.platform.name.strip()})"


def _matching(choice: Any) -> list[cl.Device]:
    if isinstance(choice, Device | cl.Device):
        process.claim()
        return [choice.cl_device if isinstance(choice, Device) else choice]
    ranked = _ranked()
    if choice is None:
        return ranked
    if isinstance(choice, bool) or not isinstance(choice, int | str):
        raise DeviceError(f"a device is 'gpu', 'cpu', an index, part of a name or a pyopencl.Device, not {choice!r}")
    text = str(choice).strip().lower()
    if text.isdecimal() and (isinstance(choice, int) or len(text) <= 2):
        return ranked[int(text) : int(text) + 1]
    if text in ("gpu", "cpu"):
        return [device for device in ranked if _kind(device) == text]
    return [
        device
        for device in ranked
        if isinstance(choice, str) and text in f"{_label(device)} {device.platform.version}".lower()
    ]


def _from_pyopencl_ctx(value: str) -> list[cl.Device]:
    """pyopencl's own variable: platform:device, each an index or part of a name, in the loader's order."""

    def pick(options: Sequence[Any], text: str) -> list[Any]:
        if text.isdecimal():
            return list(options[int(text) : int(text) + 1])
        return [option for option in options if text.lower() in option.name.lower()]

    platform, _, devices = value.partition(":")
    return [
        device for found in pick(platforms(), platform) for device in pick(_devices_of(found), devices.split(",")[0])
    ]


def choose(choice: Any, within: Sequence[cl.Device] | None = None, taken: Sequence[cl.Device] = ()) -> cl.Device:
    """The best usable device that matches; with no choice, the environment's, or else the best of all.

    `within` are the devices of the caller's context. One that is `taken` comes last, so ["gpu", "gpu"] is two.
    """
    if choice is None and (value := os.environ.get("CLFLOW_DEVICE")):
        asked, candidates = f"CLFLOW_DEVICE={value}", _matching(value)
    elif choice is None and (value := os.environ.get("PYOPENCL_CTX")):
        asked, candidates = f"PYOPENCL_CTX={value}", _from_pyopencl_ctx(value)
    else:
        asked, candidates = repr(choice), _matching(choice)
    if within is not None and candidates and not (candidates := [each for each in candidates if each in within]):
        raise DeviceError(f"{asked} is not a device of the given context")
    reasons = []
    for device in sorted(candidates, key=taken.count):
        if (reason := problem(device)) is None:
            if _is_pocl(device) and sys.platform == "linux":
                pocl_cache.repair()
            _log.info("chose the device %s, driver %s", _label(device), device.driver_version.strip())
            if not _trial(device).vectors:
                _log.info("%s gets slower kernels, as it miscompiles vectors on this processor", _label(device))
            return device
        _log.info("passed over the device %s: %s", _label(device), reason)
        reasons.append(f"{_label(device)}: {reason}")
    if not reasons and _ranked():
        listed = "; ".join(f"{index}: {_label(device)}" for index, device in enumerate(_ranked()))
        raise DeviceError(f"no OpenCL device matches {asked}. The devices are {listed}")
    raise DeviceError("\n".join(["no usable OpenCL device was found.", *reasons, drivers.install_advice()]))


def _is_intel_cpu(device: cl.Device) -> bool:
    return _kind(device) == "cpu" and bool(device.platform.name.startswith("Intel"))


def _divides_exactly(device: cl.Device) -> bool:
    """Whether it takes the build option for correctly rounded quotients and roots."""
    # Intel's CPU runtime takes it without saying so. Its versions start with a year; those before 2026 are untried.
    unsaid = _is_intel_cpu(device) and re.match(r"20(2[6-9]|[3-9]\d)\.", device.driver_version)
    return bool(unsaid or device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT)


def target_of(device: cl.Device) -> Target:
    cpu = _kind(device) == "cpu"
    images, simulated = bool(device.image_support), _is_simulated(device)
    return Target(
        kind="cpu" if cpu else "gpu",
        memory="host" if cpu else "shared" if _shares_memory(device) else "device",
        max_group=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_bytes=device.local_mem_size,
        large_cache="cl_nv_device_attribute_query" in device.extensions
        and device.compute_capability_major_nv in (9, 10),
        argument_bytes=device.max_parameter_size,
        max_allocation=device.max_mem_alloc_size,
        max_image=(device.image2d_max_width, device.image2d_max_height) if images else (0, 0),
        doubles="cl_khr_fp64" in device.extensions,
        exact_division=_divides_exactly(device),
        # Others offer the built-in too, but cannot translate it: Rusticl then ends the process.
        prefetch=(cpu and _is_pocl(device)) or _is_intel_cpu(device),
        # Mesa takes vectors apart again, and then needs minutes to compile them.
        vectors=device.platform.name != "rusticl" and _trial(device).vectors,
        # Told to compile for an older processor, Intel's runtime still gives this one's width.
        wide_vectors=cpu and device.native_vector_width_char >= 64 and "CL_CONFIG_CPU_TARGET_ARCH" not in os.environ,
        # Oclgrind cannot run some of what its optimiser emits: funnel shifts, and marks on restricted pointers.
        build_options="-w -cl-opt-disable -Drestrict=" if simulated else "-w",
        # The more a GPU does at once, the larger a tensor must be before its kernel outlasts its launch.
        specialise_from=max(1 << 15, 0 if cpu else device.max_compute_units << 11),
    )
