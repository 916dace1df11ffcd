"""Finds what a PoCL device can run. PoCL aborts the process over a kernel that it cannot, so a child tries."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from clflow.runtime.opencl.caches import cache_folder, temporary_folder

_CHILD = """
import sys, numpy, pyopencl as cl
platforms = [p for p in cl.get_platforms() if p.version == sys.argv[1]]
device = next(d for p in platforms for d in p.get_devices() if d.name == sys.argv[2])
context = cl.Context([device])
x = numpy.arange(16, dtype="float32") + 0.75
queue, buffer = cl.CommandQueue(context), cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=x)
cl.Program(context, sys.argv[3]).build().trial(queue, (1,), (1,), buffer)
cl.enqueue_copy(queue, x, buffer)
sys.exit(x.tolist() != [*range(1, 17)])
"""
# On a processor newer than its compiler, PoCL may link built-ins made for AVX-512 to kernels made for AVX2.
# The two pass a 64-byte vector in different ways, so such a call crashes or gives garbage.
_KERNELS = {
    "vectors": "kernel void trial(global float16 *x) { *x = convert_float16(convert_int16(rint(*x))); }",
    "scalars": "kernel void trial(global float *x) { for (int i = 0; i < 16; i++) x[i] = convert_int(rint(x[i])); }",
}


class Verdict(NamedTuple):
    problem: str | None = None
    vectors: bool = False


def _processor() -> str | None:
    """Its features. Machines that share a cache folder may differ in them, and yet give PoCL the same names."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), None)
    return None


def _passes(platform_version: str, device_name: str, kernel: str) -> bool:
    with temporary_folder() as folder:
        # An empty cache makes it link for real.
        environment = {**os.environ, "POCL_CACHE_DIR": folder, "PYOPENCL_NO_CACHE": "1"}
        command = [sys.executable, "-c", _CHILD, platform_version, device_name, kernel]
        child = subprocess.run(command, env=environment, cwd=folder, capture_output=True, timeout=120, check=False)
    return child.returncode == 0


@cache
def verdict(platform_version: str, device_name: str) -> Verdict:
    """A success is remembered for as long as the processor, the linker and the compilers stay the same."""
    tools = [shutil.which("ld"), *map(str, Path("/usr/lib/gcc").glob("*/*"))]
    stamps = [(tool, os.stat(tool).st_mtime) for tool in tools if tool and os.path.exists(tool)]
    facts = [platform_version, device_name, sys.prefix, _processor(), stamps]
    key = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    marks = {kind: cache_folder() / f"works-{kind}-{key}" for kind in _KERNELS}
    for kind, mark in marks.items():
        if mark.exists():
            return Verdict(vectors=kind == "vectors")
    for kind, mark in marks.items():
        try:
            passed = _passes(platform_version, device_name, _KERNELS[kind])
        except (OSError, subprocess.TimeoutExpired) as error:
            return Verdict(f"a trial kernel could not be run: {error}")
        if passed:
            with contextlib.suppress(OSError):
                mark.touch()
            return Verdict(vectors=kind == "vectors")
    return Verdict(
        "a trial kernel failed; PoCL needs ld and gcc's libraries (apt install gcc), and a processor that it knows"
    )
