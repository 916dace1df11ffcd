"""Makes the OpenCL runtimes that pip installed visible, and finds out whether they work."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from clflow.runtime.opencl.caches import cache_folder, can_cache, can_write, temporary_folder

_POCL_THREADS = ("POCL_AFFINITY", "POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT", "POCL_CPU_MIN_CU_COUNT")


def _intel_library() -> Path | None:
    try:
        files = importlib.metadata.files("intel-opencl-rt") or []
    except importlib.metadata.PackageNotFoundError:
        return None
    found = (Path(file.locate()).resolve() for file in files if file.name in ("libintelocl.so", "intelocl64.dll"))
    return next((path for path in found if path.exists()), None)


def _vendor_files() -> list[Path]:
    """The drivers that the loader would find by itself."""
    chosen = os.environ.get("OCL_ICD_VENDORS") or os.environ.get("OPENCL_VENDOR_PATH")
    folders = [chosen] if chosen else ["/etc/OpenCL/vendors", f"{sys.prefix}/etc/OpenCL/vendors"]
    return [file for folder in folders for file in sorted(Path(folder).glob("*.icd")) if os.access(file, os.R_OK)]


def _has_every_core() -> bool:
    """Whether neither an affinity mask nor a container's quota leaves this process only part of the machine."""
    if not hasattr(os, "sched_getaffinity") or os.sched_getaffinity(0) != set(range(os.cpu_count() or 0)):
        return False
    for quota in ("/sys/fs/cgroup/cpu.max", "/sys/fs/cgroup/cpu/cpu.cfs_quota_us"):
        with contextlib.suppress(OSError):
            return Path(quota).read_text().startswith(("max", "-1"))
    return True


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


@contextlib.contextmanager
def embedded_runtimes() -> Iterator[None]:
    """The environment for the first look at the devices, when the loader reads its list and PoCL starts its threads.

    The driver file in Intel's wheel names a path that does not exist, so the loader is shown a private
    folder that holds the system's files and a right one. On Windows it takes a list of further libraries.
    """
    if "POCL_CACHE_DIR" not in os.environ and not can_cache("pocl"):
        # With nowhere to write, PoCL lists no device at all.
        os.environ["POCL_CACHE_DIR"] = str(cache_folder() / "pocl")
    with contextlib.ExitStack() as stack:
        # Woken for a millisecond, PoCL's threads often share a core. It ties thread n to core n, whatever the mask.
        if not any(name in os.environ for name in _POCL_THREADS) and _has_every_core():
            stack.enter_context(_variable("POCL_AFFINITY", "1"))
        library, chosen = _intel_library(), os.environ.get("OCL_ICD_VENDORS")
        if library is not None and sys.platform == "win32":
            listed = filter(None, [os.environ.get("OCL_ICD_FILENAMES"), str(library)])
            stack.enter_context(_variable("OCL_ICD_FILENAMES", ";".join(listed)))
        # A variable that names one driver rather than a folder asks for that driver alone.
        elif library is not None and (not chosen or os.path.isdir(chosen)) and can_write():
            folder = stack.enter_context(temporary_folder())
            for number, file in enumerate(_vendor_files()):
                shutil.copyfile(file, Path(folder, f"{number}-{file.name}"))
            Path(folder, "embedded-intel.icd").write_text(f"{library}\n")
            stack.enter_context(_variable("OCL_ICD_VENDORS", folder))
        yield


def install_advice() -> str:
    if not can_write():
        return "The CPU runtimes need a folder that they can write to: name one in TMPDIR or CLFLOW_CACHE_DIR"
    machine = platform.machine().lower()
    if sys.platform == "darwin":
        return "On macOS, install PoCL: conda install -c conda-forge pocl pyopencl"
    if machine in ("x86_64", "amd64"):
        return (
            "Install your GPU's OpenCL driver, or a CPU runtime: pip install intel-opencl-rt intel-cmplr-lib-rt "
            '(the extra `cpu`; in a checkout, pip install ".[cpu]")'
        )
    return "Install your GPU's OpenCL driver, or PoCL for the CPU: sudo apt install pocl-opencl-icd"
