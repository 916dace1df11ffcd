"""Choosing devices, the embedded runtimes, and one engine on several devices."""

import asyncio
import dataclasses
import os

import pyopencl as cl
import pyopencl.array as cla
import pytest

import clflow
from clflow.runtime import devices, drivers
from tests.runtime_support import SLOW_COPY, TRANSPOSE, gate, numbered, run_script, until
from tests.support import assert_same


@pytest.fixture
def usable(monkeypatch):
    monkeypatch.delenv("CLFLOW_DEVICE", raising=False)
    monkeypatch.delenv("PYOPENCL_CTX", raising=False)
    return [device for device in clflow.devices() if device.problem is None]


def chosen(*choice, **options):
    with clflow.Engine(*choice, **options) as engine:
        return engine.device.cl_device


def test_each_way_of_naming_a_device(usable, monkeypatch):
    assert chosen() == usable[0].cl_device
    for device in usable:
        assert chosen(device) == chosen(device.index) == chosen(device.cl_device) == device.cl_device
        assert chosen(device.platform[1:].upper()).platform == device.cl_device.platform
        assert chosen(device.kind) == next(each for each in usable if each.kind == device.kind).cl_device
        platform = device.cl_device.platform
        place = f"{devices.platforms().index(platform)}:{platform.get_devices().index(device.cl_device)}"
        for variable, value in (("CLFLOW_DEVICE", str(device.index)), ("PYOPENCL_CTX", place)):
            with monkeypatch.context() as patch:
                patch.setenv(variable, value)
                assert chosen() == device.cl_device


def test_the_argument_beats_clflow_device_which_beats_pyopencl_ctx(usable, monkeypatch):
    monkeypatch.setenv("PYOPENCL_CTX", "nowhere")
    with pytest.raises(clflow.DeviceError, match="PYOPENCL_CTX=nowhere"):
        chosen()
    monkeypatch.setenv("CLFLOW_DEVICE", str(usable[-1].index))
    assert chosen() == usable[-1].cl_device
    assert chosen(usable[0].index) == usable[0].cl_device


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("abacus", "matches 'abacus'. The devices are 0: "),
        (99, "matches 99"),
        (-1, "matches -1"),
        (1.5, "not 1.5"),
        ([], "empty"),
    ],
)
def test_a_choice_that_matches_nothing_is_refused(choice, message):
    with pytest.raises(clflow.DeviceError, match=message):
        chosen(choice)


def test_a_context_narrows_the_choice(usable):
    context = cl.Context([usable[-1].cl_device])
    assert chosen(context=context) == chosen(usable[-1].kind, context=context) == usable[-1].cl_device
    for other in usable[:-1]:
        with pytest.raises(clflow.DeviceError, match="not a device of the given context"):
            chosen(other, context=context)


@dataclasses.dataclass(frozen=True)
class Fake:
    name: str
    type: int = cl.device_type.GPU
    integrated: bool = False
    max_compute_units: int = 8
    available: bool = True
    compiler_available = endian_little = True
    platform = property(lambda self: self)
    version = "1.2"

    def get_info(self, _):
        return self.integrated

    def get_devices(self):
        return [self]


def test_a_working_gpu_comes_first_and_a_repeated_choice_takes_the_next(usable, monkeypatch):
    cpu, integrated = (
        Fake("cpu", cl.device_type.CPU, True, 64),
        Fake("integrated", integrated=True, max_compute_units=96),
    )
    broken, separate = Fake("broken", max_compute_units=132, available=False), Fake("separate")
    monkeypatch.setattr(devices, "_platforms", [cpu, integrated, broken, separate, separate])
    assert devices._ranked() == [broken, separate, integrated, cpu]
    assert devices.choose(None) == separate
    assert devices.choose("gpu", taken=[separate]) == integrated


@pytest.mark.parametrize(
    ("system", "machine", "command"),
    [
        ("linux", "x86_64", "pip install intel-opencl-rt"),
        ("win32", "AMD64", "pip install intel-opencl-rt"),
        ("linux", "aarch64", "apt install pocl-opencl-icd"),
        ("darwin", "arm64", "conda install"),
    ],
)
def test_with_no_device_the_error_says_how_to_install_one(usable, monkeypatch, system, machine, command):
    monkeypatch.setattr(devices, "_platforms", [])
    monkeypatch.setattr(drivers.platform, "machine", lambda: machine)
    with monkeypatch.context() as patch, pytest.raises(clflow.DeviceError, match=f"(?s)no usable .*{command}"):
        patch.setattr(drivers.sys, "platform", system)
        clflow.Engine().run_sync(TRANSPOSE, numbered(0))


@pytest.mark.parametrize("how", ["by default", "refused", "under a mask"])
def test_pocls_threads_get_a_core_each_where_the_process_has_them_all(usable, how):
    if not any("Portable" in device.platform and device.kind == "cpu" for device in usable):
        pytest.skip("needs PoCL")
    if not drivers._has_every_core() or os.cpu_count() < 2:
        pytest.skip("needs the whole of a machine with several cores")
    source = f"""
        if {how == "under a mask"}:
            os.sched_setaffinity(0, {{1}})
        engine = clflow.Engine("pocl")
        engine.run_sync(T, x)
        masks = [os.sched_getaffinity(int(thread)) for thread in os.listdir("/proc/self/task")]
        print(sorted({{min(mask) for mask in masks if len(mask) == 1}})[:2], os.environ.get("POCL_AFFINITY"))
    """
    output = run_script(source, os.environ | ({"POCL_AFFINITY": "0"} if how == "refused" else {}))
    assert output == {"by default": "[0, 1] None", "refused": "[] 0", "under a mask": "[1] None"}[how]


def test_a_pocl_that_would_abort_is_passed_over(usable, tmp_path):
    """With no linker to be found, the PoCL of the wheel aborts at its first launch."""
    if not any(device.driver.startswith("3.0") and "Portable" in device.platform for device in usable):
        pytest.skip("needs the extra `pocl`")
    (tmp_path / "ld").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "ld").chmod(0o755)
    environment = os.environ | {
        "PATH": str(tmp_path),
        "COMPILER_PATH": str(tmp_path),
        "CLFLOW_CACHE_DIR": str(tmp_path),
    }
    source = """
        from clflow.runtime import devices
        pocl = next(device for device in clflow.devices() if "Portable" in device.platform)
        print(pocl.problem)
        try:
            clflow.Engine("pocl").run_sync(T, x)
        except clflow.DeviceError as error:
            print(error)
        try:
            print(devices.choose("cpu") != pocl.cl_device)
        except clflow.DeviceError:
            print(True)
    """
    output = run_script(source, environment)
    assert output.count("apt install gcc") == 2 and "no usable OpenCL device" in output and output.endswith("True")


@pytest.fixture(params=["devices", "sub-devices"])
def pair(request, usable):
    if request.param == "devices":
        two = usable[:2]
    else:
        equally = cl.device_partition_property.EQUALLY
        whole = [d.cl_device for d in usable if d.compute_units > 1 and equally in d.cl_device.partition_properties]
        two = whole and whole[0].create_sub_devices([equally, whole[0].max_compute_units // 2])[:2]
    if len(two) < 2:
        pytest.skip(f"needs two {request.param}")
    with clflow.Engine(two, depth=2) as engine:
        yield engine


async def test_runs_spread_over_two_devices_by_load_and_streams_stay_in_order(pair):
    def runs():
        return [executor.stats().runs for executor in pair._executors]

    await pair.prepare(SLOW_COPY, (8,))
    assert pair.stats().builds == 2
    async with pair.stream(SLOW_COPY, (numbered(k, (8,)) for k in range(40))) as results:
        kept = [result async for result in results]
    for number, result in enumerate(kept):
        assert_same(result["output"], numbered(number, (8,)))
    assert min(runs()) >= 4 and pair.stats().runs == len(kept) == 40

    # Device data and events tie a run to their device. While that one is stuck, the other takes the rest.
    frame, before = numbered(1, (8,)), runs()
    there = cla.to_device(pair.queue, frame)
    with gate(pair) as event:
        stuck = [asyncio.create_task(pair.run(SLOW_COPY, each, wait_for=[event])) for each in (there, frame, frame)]
        await until(lambda: pair._executors[0].load == 3)
        for _ in range(5):
            assert_same((await pair.run(SLOW_COPY, frame))["output"], frame)
    for result in await asyncio.gather(*stuck):
        assert_same(result["output"], frame)
    assert runs() == [before[0] + 3, before[1] + 5]
