"""Choosing devices, the embedded runtimes, and one engine on several devices."""

import asyncio
import dataclasses
import importlib.metadata
import logging
import os
import sys
from unittest import mock

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest

import clflow
from clflow.cli.commands.devices import devices as devices_command
from clflow.runtime.opencl import caches, devices, drivers
from tests.support.common import ROOT, assert_same, noise
from tests.support.engines import SLOW_COPY, TRANSPOSE, gate, numbered, run_script, until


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
        assert chosen(device.platform[1:].upper()).platform.name == device.platform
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
    """A device that is also its own platform."""

    name: str
    type: int = cl.device_type.GPU
    integrated: bool = False
    max_compute_units: int = 8
    available: bool = True
    version: str = "OpenCL 1.2 "
    opencl_c_version: str = "OpenCL C 1.2 "
    profile: str = "FULL_PROFILE"
    extensions: str = ""
    vendor_id: int = 0
    single_fp_config: int = cl.device_fp_config.ROUND_TO_NEAREST
    compiler_available = endian_little = True
    platform = property(lambda self: self)
    driver_version, global_mem_size = "1", 1 << 30

    def get_info(self, _):
        return self.integrated

    def get_devices(self):
        return [self]


CPU = Fake("cpu", cl.device_type.CPU, True, 64)


@pytest.fixture
def install(usable, monkeypatch):
    """Makes these the machine's only devices."""
    return lambda *fakes: monkeypatch.setattr(devices, "platforms", lambda: fakes)


def test_a_working_gpu_comes_first_and_a_repeated_choice_takes_the_next(install):
    integrated = Fake("integrated", integrated=True, max_compute_units=96)
    broken, separate = Fake("broken", max_compute_units=132, available=False), Fake("separate")
    install(CPU, integrated, broken, separate, separate)
    assert [device.name for device in clflow.devices()] == ["broken", "separate", "integrated", "cpu"]
    assert devices.choose(None) == separate
    assert devices.choose("gpu", taken=[separate]) == integrated


@pytest.mark.parametrize("kind", [cl.device_type.GPU, cl.device_type.CPU])
@pytest.mark.parametrize(
    "name", ["llvmpipe (LLVM 15.0.6, 256 bits)", "zink Vulkan 1.3(llvmpipe)", "Microsoft Basic Render Driver"]
)
def test_a_software_renderer_comes_after_every_real_runtime(install, name, kind):
    renderer = Fake(name, kind, max_compute_units=128)
    install(renderer, Fake("accelerator", cl.device_type.ACCELERATOR), CPU)
    assert [device.name for device in clflow.devices()] == ["cpu", "accelerator", name]
    install(renderer)
    assert devices.choose(None) == renderer


@pytest.mark.parametrize(
    ("facts", "reason"),
    [
        ({"version": "OpenCL 1.0 ", "opencl_c_version": None}, "it has only OpenCL 1.0, and 1.2 is needed"),
        ({"version": "OpenCL 1.1 Mesa 22.3.6"}, "it has only OpenCL 1.1, and 1.2 is needed"),
        ({"version": "OpenCL 3.0 ", "opencl_c_version": "OpenCL C 1.1"}, "it has only OpenCL C 1.1, and 1.2 is needed"),
        ({"profile": "EMBEDDED_PROFILE", "extensions": "cl_khr_int64_base_atomics"}, "it has no 64-bit integers"),
    ],
)
def test_a_device_that_cannot_build_the_kernels_is_passed_over(install, caplog, capsys, facts, reason):
    install(CPU, Fake("old", **facts))
    with caplog.at_level(logging.INFO, "clflow"):
        assert devices.choose(None) == CPU
    assert caplog.messages == [f"passed over the device old (old): {reason}", "chose the device cpu (cpu), driver 1"]
    with pytest.raises(clflow.DeviceError, match=reason):
        chosen("old")
    devices_command()
    assert f"unusable: {reason}\n* 1: cpu" in capsys.readouterr().out


def test_an_embedded_device_with_64_bit_integers_is_used(install):
    mali = Fake("mali", version="OpenCL 3.0 v1.1", profile="EMBEDDED_PROFILE", extensions="cl_khr_icd cles_khr_int64")
    install(CPU, mali)
    assert devices.choose(None) == mali


def test_an_engine_logs_its_device(caplog):
    with caplog.at_level(logging.INFO, "clflow"), clflow.Engine() as engine:
        assert f"chose the device {engine.device.name} ({engine.device.platform})" in caplog.text


@pytest.mark.parametrize("own", [None, r"C:\gpu\one.dll;C:\gpu\two.dll"])
def test_on_windows_intels_wheel_joins_the_users_own_drivers(monkeypatch, tmp_path, own):
    library = tmp_path / "intelocl64.dll"
    library.touch()
    wheel = [mock.Mock(locate=lambda: library)]
    wheel[0].name = library.name
    monkeypatch.setattr(importlib.metadata, "files", lambda _: wheel)
    environment = {"POCL_CACHE_DIR": str(tmp_path)} | ({"OCL_ICD_FILENAMES": own} if own else {})
    with mock.patch.dict(os.environ, environment, clear=True), mock.patch("sys.platform", "win32"):
        with drivers.embedded_runtimes():
            assert os.environ["OCL_ICD_FILENAMES"] == (f"{own};{library}" if own else str(library))
        assert dict(os.environ) == environment


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep caches elsewhere")
def test_where_the_cache_is(monkeypatch, tmp_path):
    for name in ("CLFLOW_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    for variable, inside in (("HOME", ".cache/clflow"), ("XDG_CACHE_HOME", "clflow"), ("CLFLOW_CACHE_DIR", "")):
        monkeypatch.setenv(variable, str(tmp_path / variable))
        assert caches.cache_folder() == tmp_path / variable / inside


@pytest.mark.parametrize(
    ("system", "machine", "command"),
    [
        ("linux", "x86_64", "pip install intel-opencl-rt"),
        ("win32", "AMD64", "pip install intel-opencl-rt"),
        ("linux", "aarch64", "apt install pocl-opencl-icd"),
        ("darwin", "arm64", "conda install"),
    ],
)
def test_with_no_device_the_error_says_how_to_install_one(install, monkeypatch, system, machine, command):
    install()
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
        from clflow.runtime.opencl import devices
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
    pocls = sum("Portable" in device.platform for device in usable)
    assert (
        output.count("apt install gcc") == 1 + pocls and "no usable OpenCL device" in output and output.endswith("True")
    )


def test_presets_give_the_same_bytes_on_rusticl(usable):
    rusticl = [device for device in usable if device.platform == "rusticl"]
    others = [device for device in usable if device not in rusticl]
    if not (rusticl and others):
        pytest.skip("needs Rusticl and another runtime")
    frame, image = noise((1080, 1280), "uint8"), noise((480, 700, 3), "uint8")
    inputs = {"frame": frame, "image": image, "boxes": np.array([[10, 20, 300, 500], [600.5, 0, 1400, 90.25]])}
    inputs |= {"weights": noise((30, 17, 3, 3)), "bias": noise((30,))}
    with clflow.Engine(rusticl[0]) as mesa, clflow.Engine(others[0]) as other:
        for file in sorted({*ROOT.glob("pipelines/*.json")} - {ROOT / "pipelines" / "pipeline.schema.json"}):
            preset = clflow.Pipeline.preset(file.stem)
            given = {name: inputs[name] for name in preset.inputs}
            actual = mesa.run_sync(preset, given)
            for name, expected in other.run_sync(preset, given).items():
                assert_same(actual[name], expected, file.stem)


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
    assert all(executor.stats().builds for executor in pair._executors)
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
        await until(lambda: pair._executors[0].scheduler.load == 3)
        for _ in range(5):
            assert_same((await pair.run(SLOW_COPY, frame))["output"], frame)
    for result in await asyncio.gather(*stuck):
        assert_same(result["output"], frame)
    assert runs() == [before[0] + 3, before[1] + 5]


def test_a_device_that_rounds_floats_to_zero_is_passed_over(install):
    install(Fake("mobile", single_fp_config=cl.device_fp_config.ROUND_TO_ZERO), CPU)
    assert devices.choose(None) == CPU
    with pytest.raises(clflow.DeviceError, match="rounds floats towards zero"):
        devices.choose("gpu")


@pytest.mark.parametrize(
    ("variables", "names"),
    [
        ({}, "012"),
        ({"HIP_VISIBLE_DEVICES": "1"}, "1"),
        ({"HIP_VISIBLE_DEVICES": "2, 0"}, "20"),
        ({"HIP_VISIBLE_DEVICES": "1,7,0"}, "1"),
        ({"HIP_VISIBLE_DEVICES": ""}, ""),
        ({"HIP_VISIBLE_DEVICES": "-1"}, ""),
        # The driver has already left out the others.
        ({"HIP_VISIBLE_DEVICES": "3,4,5", "GPU_DEVICE_ORDINAL": "3,4,5"}, "012"),
    ],
)
def test_only_the_amd_gpus_that_hip_sees_are_listed(install, monkeypatch, variables, names):
    gpus = [Fake(name, vendor_id=0x1002) for name in "012"]
    install(mock.Mock(get_devices=lambda: gpus), Fake("another make's"), CPU)
    for name in ("HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"):
        monkeypatch.setenv(name, variables[name]) if name in variables else monkeypatch.delenv(name, raising=False)
    assert [device.name for device in clflow.devices()] == [*names, "another make's", "cpu"]


@pytest.mark.parametrize("has_cache", [True, False])
def test_with_no_temporary_folder_the_cache_serves_or_the_error_says_so(tmp_path, has_cache):
    (file := tmp_path / "file").touch()
    script = f"""
        import tempfile
        tempfile.tempdir = {str(file)!r}
        try:
            with clflow.Engine() as engine:
                print((engine.run_sync(T, x)["output"] == x.T).all(), engine.device.name)
        except clflow.DeviceError as error:
            print(error)
    """
    printed = run_script(script, os.environ | {"CLFLOW_CACHE_DIR": str((tmp_path if has_cache else file) / "cache")})
    if has_cache:
        assert printed == f"True {clflow.default_engine().device.name}"
    else:
        # A GPU's driver needs no folder.
        assert printed.startswith("True") or "name one in TMPDIR or CLFLOW_CACHE_DIR" in printed
