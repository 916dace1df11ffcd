"""CUDA results, inputs and targets, on the stand-in driver. tests/integrations/test_cuda.py has the real one."""

import gc
import pickle
import threading

import cv2
import ml_dtypes
import numpy as np
import pytest

import clflow
from benchmarks.peers import opencv_camera
from clflow.runtime.cuda import dlpack, driver
from clflow.runtime.opencl import external
from tests.support import cuda
from tests.support.common import assert_same, engine_with, noise, pipeline, to_device
from tests.support.cuda import Tensor, consume
from tests.support.engines import TRANSPOSE, assert_balanced, engine_in, numbered

COPY = pipeline([{"op": "flip", "axes": [0]}])
TO_RGB = pipeline([{"op": "convert_color", "to": "rgb"}], x={"format": "nv12"})
BOTH = pipeline([{"op": "transpose", "name": "a"}, {"op": "flip", "input": "x", "axes": [0], "name": "b"}], ["a", "b"])
VIEWS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.transpose(2, 0, 1),
    "reversed": lambda a: a[::-1, :, ::-1],
    "rows": lambda a: a[2:9, 1:4],
    "sparse": lambda a: a[::3, ::-4, 1:3].transpose(1, 0, 2),
    "one plane": lambda a: a[:, :, 3:4],
}


@pytest.fixture(scope="module")
def gpus():
    with cuda.standing_in() as gpus:
        yield gpus


@pytest.fixture
def gpu(gpus):
    return gpus[0]


@pytest.fixture(scope="module")
def engine(gpus):
    with engine_in("device") as engine:
        yield engine
        gc.collect()
        assert_balanced(engine)


def moved(engine):
    stats = engine.stats()
    return stats.bytes_uploaded, stats.bytes_downloaded


async def test_a_result_is_shared_by_either_protocol_and_never_downloaded(engine):
    downloaded = moved(engine)[1]
    for result in (
        engine.run_sync(BOTH, numbered(1), on_device="cuda"),
        await engine.run(BOTH, numbered(1), on_device="cuda"),
    ):
        array = result["a"]
        assert (array.shape, array.dtype, array.ndim, array.nbytes, len(array)) == ((10, 6), np.int32, 2, 240, 10)
        for stream in (None, -1, 1, 2, 0x7F00):
            assert_same(consume(array, stream), numbered(1).T)
        interface = array.__cuda_array_interface__
        assert interface.pop("data") == (consume(array).ctypes.data, False)
        assert interface == {"version": 3, "shape": (10, 6), "typestr": "<i4", "strides": None, "stream": None}
        assert_same(result["b"].get(), numbered(1)[::-1])
        assert_same(consume(array[-2]), numbered(1).T[-2])
        assert_same(consume(array[3:7][1]), numbered(1).T[4])
        assert [row.get().tolist() for row in array[8:]] == numbered(1).T[8:].tolist()
    assert moved(engine)[1] == downloaded


def test_a_result_is_copied_on_request_on_the_gpu_or_to_the_host(engine):
    class Copying:
        def __dlpack_device__(self):
            return array.__dlpack_device__()

        def __dlpack__(self, **options):
            return array.__dlpack__(**options, copy=True)

    array = engine.run_sync(TRANSPOSE, numbered(1), on_device="cuda")["output"][2:]
    shared = consume(array)
    for copy in (consume(Copying()), np.from_dlpack(AsRequested(array, dl_device=(1, 0)))):
        assert_same(copy, numbered(1).T[2:])
        assert not np.shares_memory(copy, shared)


class AsRequested:
    def __init__(self, array, **options):
        self.array, self.options = array, options

    def __dlpack__(self, **_):
        return self.array.__dlpack__(**self.options)


def test_a_result_refuses_what_it_cannot_do(engine):
    array = engine.run_sync(TRANSPOSE, numbered(1), on_device="cuda")["output"]
    assert '"dltensor"' in repr(array.__dlpack__(stream=1, dl_device=(2, 0), copy=False))
    for error, attempt in [
        (BufferError, lambda: array.__dlpack__(dl_device=(2, 1))),
        (BufferError, lambda: array.__dlpack__(dl_device=(1, 0), copy=False)),
        (ValueError, lambda: array.__dlpack__(stream=-2)),
        (TypeError, lambda: np.asarray(array)),
        (TypeError, lambda: pickle.dumps(array)),
        (IndexError, lambda: array[10]),
        (IndexError, lambda: array[::2]),
    ]:
        with pytest.raises(error):
            attempt()
    image = pipeline([{"op": "to_image"}], x={"layout": "NCHW"})
    with pytest.raises(clflow.InputError, match="'output' is an OpenCL image"):
        engine.run_sync(image, noise((1, 4, 2, 2)), on_device="cuda")


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float16", "float64"])
def test_dtypes_cross_in_both_directions(engine, gpu, dtype):
    x = noise((5, 3), dtype)
    assert_same(consume(engine.run_sync(COPY, Tensor(gpu, x), on_device="cuda")["output"]), x[::-1])


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_a_result_is_an_input_in_its_own_dtype(engine, name):
    x = noise((5, 3)).astype(getattr(ml_dtypes, name))
    flipped = engine.run_sync(COPY, x, on_device="cuda")["output"]
    assert flipped.__cuda_array_interface__["typestr"] == f"<V{x.itemsize}"
    assert_same(engine.run_sync(COPY, flipped)["output"], x)


def test_empty_arrays(engine, gpu):
    empty, target = np.zeros((0, 3), "int32"), Tensor(gpu, np.zeros((3, 0), "int32"))
    assert consume(engine.run_sync(TRANSPOSE, Tensor(gpu, empty), on_device="cuda")["output"]).shape == (3, 0)
    assert engine.run_sync(TRANSPOSE, [empty] * 2, on_device="cuda")["output"].get().shape == (2, 3, 0)
    assert engine.run_sync(TRANSPOSE, empty, out={"output": target})["output"] is target


@pytest.mark.parametrize("view", [*VIEWS, "broadcast"])
def test_inputs_of_any_strides_stay_off_the_bus(engine, gpu, view):
    whole = noise((12, 20, 7), "int16")
    x = VIEWS[view](whole) if view in VIEWS else np.lib.stride_tricks.as_strided(whole, (12, 20, 7), (280, 0, 2))
    before = moved(engine)
    assert_same(consume(engine.run_sync(COPY, Tensor(gpu, x), on_device="cuda")["output"]), x[::-1])
    assert moved(engine) == before


@pytest.mark.parametrize("mode", ["native", "shared"])
def test_a_device_that_shares_the_hosts_memory(gpu, mode):
    with engine_in(mode) as engine:
        assert_same(engine.run_sync(TRANSPOSE, Tensor(gpu, numbered(1)))["output"], numbered(1).T)
        assert_same(consume(engine.run_sync(TRANSPOSE, numbered(2), on_device="cuda")["output"]), numbered(2).T)


def written_later(stream, number):
    """An array whose values come only when that stream gets to them."""
    array = np.zeros((6, 10), "int32")
    stream.enqueue(lambda: np.copyto(array, numbered(number)))
    return array


async def test_inputs_follow_the_stream_of_the_thread_that_brought_them(engine, gpu):
    side = gpu.current_stream.value = cuda.Stream(gpu)
    try:
        for number, wrap in enumerate([Tensor, cuda.OldTensor, lambda gpu, array: cuda.InterfaceOnly(array, side)]):
            result = await engine.run(TRANSPOSE, wrap(gpu, written_later(side, number)))
            assert_same(result["output"], numbered(number).T)
        result = await engine.run(TRANSPOSE, {"x": [Tensor(gpu, written_later(side, n)) for n in (4, 5)]})
        assert_same(result["output"], np.stack([numbered(4).T, numbered(5).T]))
    finally:
        del gpu.current_stream.value


@pytest.mark.parametrize("copy", [True, False])
async def test_a_stream_from_cuda_to_cuda(engine, gpu, kind, copy):
    def decoder():
        side, surface = cuda.Stream(gpu), np.zeros((6, 10), "int32")
        gpu.current_stream.value = side
        for number in range(30):
            surface = surface if copy else surface.copy()
            side.enqueue(lambda surface=surface, number=number: np.copyto(surface, numbered(number)))
            yield Tensor(gpu, surface)
        del gpu.current_stream.value

    before = moved(engine)
    async with engine.stream(TRANSPOSE, kind(decoder()), on_device="cuda", copy=copy) as results:
        held = [consume(result["output"]) async for result in results]
    assert_same(np.stack(held), np.stack([numbered(number).T for number in range(30)]))
    assert moved(engine) == before


def test_a_list_of_cuda_arrays_of_many_sizes_is_one_launch(engine, gpu):
    arrays = [numbered(n, (6 + n, 30 - n)) for n in range(5)]
    launches = engine.stats().kernel_launches
    result = engine.run_sync(TRANSPOSE, [Tensor(gpu, each) for each in arrays], on_device="cuda", join=False)
    assert engine.stats().kernel_launches == launches + 1
    for actual, given in zip(result["output"], arrays, strict=True):
        assert_same(consume(actual), given.T)


@pytest.mark.parametrize("place", ["cuda", "host"])
def test_a_list_of_large_frames_is_one_launch_though_they_have_a_plan_of_their_own(engine, gpu, place):
    frames = noise((3, 2430 if place == "cuda" else 1620, 1920), "uint8")
    given = [Tensor(gpu, each) if place == "cuda" else each for each in frames]
    engine.prepare_sync(TRANSPOSE, given[0], on_device="cuda")
    launches = engine.stats().kernel_launches
    result = engine.run_sync(TRANSPOSE, given, on_device="cuda")
    assert engine.stats().kernel_launches == launches + 1
    assert_same(consume(result["output"]), frames.transpose(0, 2, 1))


@pytest.mark.parametrize("join", [True, False])
def test_a_list_from_the_host_cuda_and_opencl_at_once(engine, gpu, join):
    items = [Tensor(gpu, numbered(0)), numbered(1), to_device(engine, numbered(2)), Tensor(gpu, numbered(3))]
    result = engine.run_sync(BOTH, items, on_device="cuda", join=join)
    for number in range(4):
        assert_same(consume(result["a"][number]), numbered(number).T)
        assert_same(consume(result["b"][number]), numbered(number)[::-1])


def test_camera_frames_with_pitches_and_planes(engine, gpu):
    surface = noise((12, 32), "uint8")
    nv12 = surface[:, :10]
    expected, sides = cv2.cvtColor(nv12.copy(), cv2.COLOR_YUV2RGB_NV12), {"height": 8, "width": 10}
    for given in [
        Tensor(gpu, nv12),
        clflow.Frame(Tensor(gpu, nv12), **sides),
        clflow.Frame(Tensor(gpu, surface.reshape(-1)), **sides, pitches=32),
        clflow.Frame((Tensor(gpu, nv12[:8]), Tensor(gpu, nv12[8:].copy().reshape(4, 5, 2))), **sides),
    ]:
        uploaded = moved(engine)[0]
        assert_same(engine.run_sync(TO_RGB, given)["output"], expected)
        assert_same(engine.run_sync(TO_RGB, [given] * 2)["output"], np.stack([expected] * 2))
        assert moved(engine)[0] == uploaded
    for data, message in [
        ((Tensor(gpu, nv12[:8]), nv12[8:]), "some on the host"),
        (Tensor(gpu, surface[:, :20:2]), "whole rows"),
        (Tensor(gpu, nv12[:9]), "plane 1 ends at"),
    ]:
        with pytest.raises(clflow.InputError, match=f"input 'x': .*{message}"):
            engine.run_sync(TO_RGB, clflow.Frame(data, **sides))


@pytest.mark.parametrize("facts", [{}, {"doubles": False}])
def test_boxes_in_cuda_crop_and_map_back(gpu, facts):
    crops = pipeline(
        [{"op": "crop_resize", "input": "x", "boxes": "b", "height": 4, "width": 5}], x={"format": "rgb"}, b={}
    )
    picture, boxes = noise((20, 30, 3), "uint8"), np.float32([[2, 3, 7, 7], [10, 11, 15, 15]])
    inputs = {"x": Tensor(gpu, picture), "b": Tensor(gpu, boxes[::-1].copy()[::-1])}
    with engine_with({"memory": "device", **facts}) as engine:
        result = engine.run_sync(crops, inputs, on_device="cuda")
    assert_same(consume(result["output"]), np.stack([picture[3:7, 2:7], picture[11:15, 10:15]]))
    np.testing.assert_allclose(result.geometry["output"].to_source([[0, 0, 5, 4]], item=1), boxes[1:])


@pytest.mark.parametrize("view", VIEWS)
async def test_a_cuda_target_of_any_strides_is_written_after_its_own_work(engine, gpu, view):
    canvas, expected = np.zeros((12, 20, 7), "int16"), np.full((12, 20, 7), 9, "int16")
    gpu.legacy.enqueue(lambda: canvas.fill(9))
    target = Tensor(gpu, VIEWS[view](canvas))
    x, downloaded = noise(target.shape, "int16"), moved(engine)[1]
    assert (await engine.run(COPY, x, out={"output": target}))["output"] is target
    VIEWS[view](expected)[...] = x[::-1]
    gpu.synchronize()
    assert_same(canvas, expected)
    assert moved(engine)[1] == downloaded


def test_cuda_targets_of_lists_of_inputs_and_beside_other_results(engine, gpu):
    joined = np.zeros((2, 10, 6), "int32")
    result = engine.run_sync(BOTH, [numbered(0), Tensor(gpu, numbered(1))], out={"a": Tensor(gpu, joined)})
    assert_same(joined, np.stack([numbered(0).T, numbered(1).T]))
    assert_same(result["b"][1], numbered(1)[::-1])
    square, on_host = Tensor(gpu, numbered(3, (8, 8))), np.zeros((8, 8), "int32")
    engine.run_sync(BOTH, square, out={"a": square, "b": on_host}, on_device="cuda")
    assert_same(square.array, numbered(3, (8, 8)).T)
    assert_same(on_host, numbered(3, (8, 8))[::-1])


def test_wrong_cuda_arguments_are_refused_by_name(engine, gpus):
    good, frozen = Tensor(gpus[0], np.zeros((10, 6), "int32")), np.zeros((10, 6), "int32")
    frozen.flags.writeable = False
    repeating = np.lib.stride_tricks.as_strided(good.array, (10, 6), (0, 4))
    for given, out, message in [
        (Tensor(gpus[1], numbered(0)), None, "they are on cuda:1, the engine on cuda:0"),
        ([numbered(0), Tensor(gpus[0], np.zeros(3, "complex128"))], None, "item 1 .* 'x': cannot read Tensor .* dtype"),
        (numbered(0), {"a": Tensor(gpus[0], numbered(0))}, r"'a': the output is int32\[10, 6\], but the target is"),
        (numbered(0), {"a": cuda.InterfaceOnly(frozen, gpus[0].legacy)}, "'a': it is read-only"),
        (numbered(0), {"a": Tensor(gpus[0], repeating)}, "'a': its strides make several elements share"),
        (numbered(0), {"a": good, "b": good}, "'b': it shares memory with out 'a'"),
    ]:
        with pytest.raises(clflow.InputError, match=message):
            engine.run_sync(BOTH, given, out=out)
    assert not good.array.any()


async def test_cuda_is_started_off_the_loop_and_prepare_takes_it(gpu, monkeypatch):
    threads = []
    monkeypatch.setattr(driver, "index_of_uuid", lambda uuid: threads.append(threading.current_thread()) or 0)
    with engine_in("device") as engine:
        await engine.run(TRANSPOSE, numbered(0), on_device="cuda")
        await engine.prepare(TRANSPOSE, Tensor(gpu, numbered(0)), on_device="cuda")
        plans = engine.stats().plans
        assert_same(
            consume(engine.run_sync(TRANSPOSE, Tensor(gpu, numbered(1)), on_device="cuda")["output"]), numbered(1).T
        )
        assert engine.stats().plans == plans
    assert len(threads) == 1 and threads[0] is not threading.current_thread()


def test_of_several_devices_only_those_that_share_are_used(gpu, monkeypatch):
    reasons = iter(["it is another vendor's", None])
    monkeypatch.setattr(external, "problem", lambda device: next(reasons))
    with engine_in("device") as one, engine_in("device", device=[one.device] * 2) as engine:
        for number in range(3):
            assert_same(
                engine.run_sync(TRANSPOSE, numbered(number), on_device="cuda")["output"].get(), numbered(number).T
            )


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "bool"])
def test_torch_reads_and_writes_the_same_capsules(engine, gpu, monkeypatch, name):
    import torch

    x = (torch.arange(12).reshape(3, 4) % 5).to(getattr(torch, name))
    result = engine.run_sync(COPY, Tensor(gpu, x.T), on_device="cuda")
    target = torch.zeros(4, 3).to(x.dtype)
    engine.run_sync(COPY, x.T, out={"output": Tensor(gpu, target)})
    monkeypatch.setattr(dlpack, "CUDA", 1)
    tensor = result.torch()["output"]
    assert tensor.dtype == x.dtype and tensor.is_contiguous()
    assert tensor.float().tolist() == target.float().tolist() == x.T.float().flip(0).tolist()
    assert tensor.data_ptr() == result["output"].__cuda_array_interface__["data"][0]


@pytest.mark.parametrize("batch", [(), (3,)])
def test_of_pinned_frames_only_the_rows_that_are_read_are_uploaded(gpu, batch):
    with engine_with({"memory": "device", "specialise_after": 0}) as engine:
        frames = engine.empty((*batch, 1620, 1920), "uint8")
        for seed in (0, 1):
            frames[:] = noise(frames.shape, "uint8", seed)
            actual = consume(engine.run_sync("camera_nv12", frames, on_device="cuda")["tensor"])
            assert_same(actual, np.concatenate([opencv_camera(frame) for frame in frames.reshape(-1, 1620, 1920)]))
        assert moved(engine) == (2 * frames.nbytes * 4 // 9, 0)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_a_list_of_pinned_frames_is_one_launch_on_the_rows_that_are_read(gpu, batch):
    with engine_with({"memory": "device"}) as engine:
        frames = engine.empty((3, *batch, 1620, 1920), "uint8")
        engine.prepare_sync("camera_nv12", frames[0], on_device="cuda")
        for seed in (0, 1):
            frames[:] = noise(frames.shape, "uint8", seed)
            actual = consume(engine.run_sync("camera_nv12", [*frames[::-1]], on_device="cuda")["tensor"])
            assert_same(actual, np.concatenate([*map(opencv_camera, frames[::-1].reshape(-1, 1620, 1920))]))
        assert moved(engine) == (2 * frames.nbytes * 4 // 9, 0)
        assert batch or engine.stats().kernel_launches <= 2 * 2


async def test_multiplex_from_cuda_and_the_host_to_cuda(engine, gpu):
    def decoder():
        side, surface = cuda.Stream(gpu), np.zeros((6, 10), "int32")
        gpu.current_stream.value = side
        for number in range(12):
            side.enqueue(lambda number=number: np.copyto(surface, numbered(number)))
            yield Tensor(gpu, surface)

    sources, seen = {"a": decoder(), "b": decoder(), "host": map(numbered, range(12))}, 0
    async with engine.multiplex(TRANSPOSE, sources, batch=4, on_device="cuda") as results:
        async for result in results:
            for row, member in enumerate(result.members):
                assert_same(consume(result["output"][row]), numbered(member.index).T)
                seen += 1
    assert (seen, results.errors) == (36, {})
