"""Makes the OpenCL runtimes that pip installed visible, and finds out whether they work."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_POCL_THREADS = ("POCL_AFFINITY", "POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT", "POCL_CPU_MIN_CU_COUNT")
_PROBE = """
import sys, numpy, pyopencl as cl
platforms = [p for p in cl.get_platforms() if p.version == sys.argv[1]]
device = next(d for p in platforms for d in p.get_devices() if d.name == sys.argv[2])
context = cl.Context([device])
queue, buffer = cl.CommandQueue(context), cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)
cl.Program(context, "kernel void probe(global int *x) { *x = 7; }").build().probe(queue, (1,), (1,), buffer)
answer = numpy.zeros(1, "int32")
cl.enqueue_copy(queue, answer, buffer)
sys.exit(int(answer[0] != 7))
"""


def _writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


@cache
def can_cache(name: str) -> bool:
    """Whether the library that keeps this folder in the user's cache can write to it."""
    return _writable(user_cache() / name)


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="clflow-", ignore_cleanup_errors=True)


def cache_folder() -> Path:
    """Where findings are remembered: the user's cache, or a folder for this process if that is read-only."""
    folder = Path(os.environ.get("CLFLOW_CACHE_DIR") or user_cache() / "clflow")
    return folder if _writable(folder) else Path(_scratch().name)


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
    folder that holds the system's files and a right one.
    """
    if "POCL_CACHE_DIR" not in os.environ and not can_cache("pocl"):
        # With nowhere to write, PoCL lists no device at all.
        os.environ["POCL_CACHE_DIR"] = str(cache_folder() / "pocl")
    with contextlib.ExitStack() as stack:
        # Woken for a millisecond, PoCL's threads often share a core. It ties thread n to core n, whatever the mask.
        if not any(name in os.environ for name in _POCL_THREADS) and _has_every_core():
            stack.enter_context(_variable("POCL_AFFINITY", "1"))
        library, chosen = _intel_library(), os.environ.get("OCL_ICD_VENDORS")
        # A variable that names one driver rather than a folder asks for that driver alone.
        if library is not None and (not chosen or os.path.isdir(chosen)):
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="clflow-"))
            for number, file in enumerate(_vendor_files()):
                shutil.copyfile(file, Path(folder, f"{number}-{file.name}"))
            Path(folder, "embedded-intel.icd").write_text(f"{library}\n")
            setting = ("OCL_ICD_FILENAMES", str(library)) if os.name == "nt" else ("OCL_ICD_VENDORS", folder)
            stack.enter_context(_variable(*setting))
        yield


@cache
def probe(platform_version: str, device_name: str) -> str | None:
    """Why a PoCL device cannot run a kernel, or None if it can.

    PoCL links each kernel with the system's tools and aborts the process when they are missing, so the
    trial runs in a child. Success is remembered for as long as the linker and the compilers stay the same.
    """
    tools = [shutil.which("ld"), *map(str, Path("/usr/lib/gcc").glob("*/*"))]
    facts = [
        platform_version,
        device_name,
        sys.prefix,
        [(tool, os.stat(tool).st_mtime) for tool in tools if tool and os.path.exists(tool)],
    ]
    mark = cache_folder() / f"works-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"
    if mark.exists():
        return None
    with tempfile.TemporaryDirectory(prefix="clflow-") as folder:
        # An empty cache makes it link for real.
        environment = {**os.environ, "POCL_CACHE_DIR": folder, "PYOPENCL_NO_CACHE": "1"}
        command = [sys.executable, "-c", _PROBE, platform_version, device_name]
        try:
            trial = subprocess.run(command, env=environment, cwd=folder, capture_output=True, timeout=120, check=False)
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"a trial kernel could not be run: {error}"
    if trial.returncode:
        return (
            "a trial kernel failed; PoCL needs ld and gcc's libraries (apt install gcc), and a processor that it knows"
        )
    with contextlib.suppress(OSError):
        mark.touch()
    return None


def install_advice() -> str:
    machine = platform.machine().lower()
    if sys.platform == "darwin":
        return "On macOS, install PoCL: conda install -c conda-forge pocl pyopencl"
    if machine in ("x86_64", "amd64"):
        return (
            "Install your GPU's OpenCL driver, or a CPU runtime: pip install intel-opencl-rt intel-cmplr-lib-rt "
            '(the extra `cpu`; in a checkout, pip install ".[cpu]")'
        )
    return "Install your GPU's OpenCL driver, or PoCL for the CPU: sudo apt install pocl-opencl-icd"
