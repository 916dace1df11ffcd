"""torch, CuPy and JAX on an NVIDIA GPU. Without one, these are skipped; tests/runtime has the same on a stand-in."""

import asyncio
import gc
import os

import cv2
import numpy as np
import pytest

import clflow
from benchmarks.peers import opencv_camera
from clflow.runtime.cuda import driver
from tests.support.common import assert_same, noise, pipeline
from tests.support.engines import TRANSPOSE, assert_balanced, numbered

FLIP = pipeline([{"op": "flip", "axes": [0]}])
TO_RGB = pipeline([{"op": "convert_color", "to": "rgb"}], x={"format": "nv12"})
# About 20 ms of a GPU's clock, in which a run that did not wait would be over.
BUSY_CYCLES = 40_000_000


@pytest.fixture(scope="module")
def torch(engine):
    if "NVIDIA" not in engine.device.platform:
        pytest.skip("needs an NVIDIA GPU")
    pytest.importorskip("cuda.bindings")
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def cupy(torch):
    return pytest.importorskip("cupy")


@pytest.fixture(scope="module")
def jax(torch):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax")


def flipped(engine, inputs, **options):
    return engine.run_sync(FLIP, inputs, on_device="cuda", **options)["output"]


def on_bus(engine):
    stats = engine.stats()
    return stats.bytes_uploaded + stats.bytes_downloaded


def test_a_result_by_itself(engine, torch):
    assert_same(flipped(engine, numbered(1)).get(), numbered(1)[::-1])


async def test_torch_shares_a_result(engine, torch):
    result = await engine.run(FLIP, numbered(2), on_device="cuda")
    tensors = result.torch()["output"], torch.as_tensor(result["output"], device="cuda")
    for tensor in tensors:
        assert tensor.is_cuda and tensor.data_ptr() == result["output"].__cuda_array_interface__["data"][0]
        assert_same(tensor.cpu().numpy(), numbered(2)[::-1])
    assert torch.from_dlpack(flipped(engine, torch.zeros(0, 3, device="cuda"))).shape == (0, 3)


def test_torch_inputs_of_any_strides_stay_off_the_bus(engine, torch):
    whole = noise((12, 20, 7), "int16")
    tensor, before = torch.from_numpy(whole).cuda(), on_bus(engine)
    for cut in (np.s_[:], np.s_[2:9, 1:4], np.s_[::3, ::4, 1:2]):
        assert_same(flipped(engine, tensor[cut]).get(), whole[cut][::-1])
    assert_same(flipped(engine, tensor.permute(2, 0, 1)).get(), whole.transpose(2, 0, 1)[::-1])
    assert on_bus(engine) == before


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "bool"])
def test_torchs_other_dtypes_go_in_and_out(engine, torch, name):
    x = (torch.arange(60).reshape(6, 10) % 7).to(getattr(torch, name))
    target = torch.zeros(6, 10).to(x.dtype).cuda()
    engine.run_sync(FLIP, x, out={"output": target})
    for tensor in (torch.from_dlpack(flipped(engine, x.cuda())), target):
        assert tensor.dtype == x.dtype and torch.equal(tensor.cpu().float(), x.float().flip(0))


def test_cupy_in_and_out(engine, cupy):
    x = cupy.asarray(numbered(3))
    with cupy.cuda.Stream(non_blocking=True):
        for take in (cupy.from_dlpack, cupy.asarray):
            assert_same(take(flipped(engine, x[:, ::-1])).get(), numbered(3)[::-1, ::-1])
    engine.run_sync(FLIP, x, out={"output": x})
    assert_same(x.get(), numbered(3)[::-1])


def test_an_array_with_only_the_interface(engine, cupy):
    class Plain:
        def __init__(self, array):
            self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__

    assert_same(flipped(engine, Plain(cupy.asarray(numbered(4)))).get(), numbered(4)[::-1])


def test_jax_in_and_out(engine, jax):
    x = jax.device_put(numbered(5)) + 1
    assert_same(np.asarray(jax.dlpack.from_dlpack(flipped(engine, x)) + 1), numbered(5)[::-1] + 2)
    with pytest.raises(clflow.InputError, match="read-only"):
        engine.run_sync(FLIP, numbered(0), out={"output": x})


async def test_inputs_and_targets_follow_a_busy_stream(engine, torch):
    values, x, target = (torch.from_numpy(numbered(number)).cuda() for number in (6, 0, 0))
    for _ in range(2):
        x.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(BUSY_CYCLES)
            x.copy_(values)
            assert_same((await engine.run(FLIP, x))["output"], numbered(6)[::-1])
            torch.cuda._sleep(BUSY_CYCLES)
            target.zero_()
            await engine.run(FLIP, numbered(7), out={"output": target})
        torch.cuda.synchronize()
        assert_same(target.cpu().numpy(), numbered(7)[::-1])


def test_a_dropped_tensor_waits_for_a_stream_that_was_never_named(engine, torch):
    side, copies = torch.cuda.Stream(), torch.zeros(6, 6, 10, dtype=torch.int32, device="cuda")
    for _ in range(2):
        for number, copy in enumerate(copies):
            tensor = torch.from_dlpack(flipped(engine, numbered(number)))
            with torch.cuda.stream(side):
                torch.cuda._sleep(BUSY_CYCLES)
                copy.copy_(tensor)
            del tensor
        torch.cuda.synchronize()
        assert_same(copies.cpu().numpy(), np.stack([numbered(number)[::-1] for number in range(6)]))


@pytest.mark.parametrize("join", [True, False])
def test_lists_from_cuda_and_from_both_sides(engine, torch, join):
    tensors = [torch.from_numpy(numbered(number)).cuda() for number in range(4)]
    for items in (tensors, [tensors[0], numbered(1), *tensors[2:]]):
        rows = engine.run_sync(TRANSPOSE, items, on_device="cuda", join=join).torch()["output"]
        assert_same(np.stack([row.cpu().numpy() for row in rows]), np.stack([numbered(n).T for n in range(4)]))


def test_a_decoders_surface_with_a_pitch(engine, torch):
    surface = noise((12, 50), "uint8")
    expected = cv2.cvtColor(surface[:, :10].copy(), cv2.COLOR_YUV2RGB_NV12)
    nv12 = torch.from_numpy(surface).cuda()[:, :10]
    for given in (nv12, clflow.Frame(nv12, height=8, width=10), clflow.Frame((nv12[:8], nv12[8:]), height=8, width=10)):
        assert_same(engine.run_sync(TO_RGB, given)["output"], expected)


@pytest.mark.parametrize("newer_driver", [True, False])
def test_many_copies_with_and_without_a_pitch(engine, torch, monkeypatch, newer_driver):
    if not newer_driver:
        monkeypatch.setattr(driver.open_gpu(0), "_takes_batches", False)
    surfaces = [noise((12, width), "uint8") for width in (10, 50, 10, 64, 11)]
    expected = [cv2.cvtColor(each[:, :10].copy(), cv2.COLOR_YUV2RGB_NV12) for each in surfaces]
    given = [torch.from_numpy(each).cuda()[:, :10] for each in surfaces]
    assert_same(engine.run_sync(TO_RGB, given)["output"], np.stack(expected))


def test_targets_with_gaps_and_of_lists(engine, torch):
    canvas, expected = torch.zeros(3, 12, 21, dtype=torch.int32, device="cuda"), np.zeros((3, 12, 21), "int32")
    engine.run_sync(FLIP, numbered(1), out={"output": canvas[1, 1:11, 3:15:2].T})
    expected[1, 1:11, 3:15:2] = numbered(1)[::-1].T
    assert_same(canvas.cpu().numpy(), expected)
    engine.run_sync(FLIP, [*expected[::-1]], out={"output": canvas})
    assert_same(canvas.cpu().numpy(), expected[::-1, ::-1])


def test_pinned_frames_of_which_only_some_rows_are_uploaded(engine, torch):
    frames = engine.empty((3, 1620, 1920), "uint8")
    frames[:] = noise(frames.shape, "uint8")
    expected = np.concatenate([*map(opencv_camera, frames)])
    for given in (frames, [*frames]):
        engine.prepare_sync("camera_nv12", given, on_device="cuda")
        before = on_bus(engine)
        assert_same(engine.run_sync("camera_nv12", given, on_device="cuda")["tensor"].get(), expected)
        assert on_bus(engine) - before < frames.nbytes / 2


def decoded(torch, count):
    """Frames in one surface, each written late on a stream of the source's own."""
    values = torch.from_numpy(np.stack([*map(numbered, range(count))])).cuda()
    surface = torch.empty_like(values[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for frame in values:
            torch.cuda._sleep(BUSY_CYCLES // 10)
            yield surface.copy_(frame)


async def test_streams_from_cuda_and_from_the_host(engine, torch):
    for source in (decoded(torch, 20), map(numbered, range(20))):
        async with engine.stream(TRANSPOSE, source, on_device="cuda") as results:
            held = [result.torch()["output"] async for result in results]
        assert_same(torch.stack(held).cpu().numpy(), np.stack([numbered(number).T for number in range(20)]))


async def test_multiplex(engine, torch):
    sources, seen = {"a": decoded(torch, 10), "b": decoded(torch, 10), "host": map(numbered, range(10))}, 0
    async with engine.multiplex(TRANSPOSE, sources, batch=4, on_device="cuda") as results:
        async for result in results:
            for row, member in zip(result.torch()["output"].cpu().numpy(), result.members, strict=True):
                assert_same(row, numbered(member.index).T)
                seen += 1
    assert (seen, results.errors) == (30, {})


def growth_after_holding(engine, torch, measure):
    """Over the second of two rounds, in each of which tensors are held past their engine and then dropped."""

    def hold_and_drop():
        with clflow.Engine(context=engine.context) as own:
            held = [torch.from_dlpack(flipped(own, numbered(number))) for number in range(40)]
            assert_balanced(own)
        assert_same(torch.stack(held).cpu().numpy(), np.stack([numbered(number)[::-1] for number in range(40)]))

    readings = []
    for _ in range(2):
        hold_and_drop()
        gc.collect()
        readings.append(measure())
    return readings[1] - readings[0]


def test_a_tensor_outlives_its_engine_and_then_its_descriptor_is_closed(engine, torch):
    assert growth_after_holding(engine, torch, lambda: len(os.listdir("/proc/self/fd"))) < 20


@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="other workers change the GPU's free memory; use -n 0")
def test_a_tensor_outlives_its_engine_and_then_its_memory_is_freed(engine, torch):
    assert growth_after_holding(engine, torch, lambda: -torch.cuda.mem_get_info()[0]) < 40 << 20


async def test_cancelled_runs_spoil_nothing(engine, torch):
    async def one(number):
        x = numbered(number)
        inputs = [x, torch.from_numpy(x).cuda(), [x, torch.from_numpy(x).cuda()]][number % 3]
        return (await engine.run(FLIP, inputs, on_device="cuda")).torch()["output"]

    for start in range(0, 120, 12):
        tasks = {number: asyncio.create_task(one(number)) for number in range(start, start + 12)}
        for task in [*tasks.values()][::4]:
            await asyncio.sleep(start * 2e-6)
            task.cancel()
        await asyncio.wait(tasks.values())
        for number, task in tasks.items():
            assert task.cancelled() or (task.result().cpu().numpy() == numbered(number)[::-1]).all()


@pytest.mark.heavy
def test_an_accelerated_processor_keeps_pixels_on_the_gpu(engine, torch):
    transformers = pytest.importorskip("transformers")
    from clflow.integrations.transformers import accelerate

    original, picture = transformers.Qwen2VLImageProcessor(), torch.from_numpy(noise((3, 97, 150), "uint8"))
    expected, before = original([picture] * 2, return_tensors="pt"), on_bus(engine)
    actual = accelerate(original, engine)([picture.cuda()] * 2, return_tensors="pt", device="cuda")
    assert on_bus(engine) == before
    assert actual["pixel_values"].is_cuda and torch.equal(actual["image_grid_thw"], expected["image_grid_thw"])
    torch.testing.assert_close(actual["pixel_values"].cpu(), expected["pixel_values"], rtol=0, atol=1e-5)
