"""`Loader`: every good item once an epoch beside its label, and nothing left behind."""

import asyncio
import gc
import itertools
import logging
import os
import pathlib
import signal
import struct
import threading
import time
import tracemalloc
import zlib

import numpy as np
import pytest

import clflow
from clflow import InputError, Loader
from tests.support.common import assert_same, noise, pipeline
from tests.support.engines import assert_balanced, engine_in, finish_script, start_script
from tests.support.picture_files import encoded
from tests.support.pictures import opencv_resize, resizing

PICTURES = [noise((9 + k, 50 - k, 3), "uint8", k) for k in range(30)]
FILES = [encoded(picture) for picture in PICTURES]
SHRINK = resizing(7, 11, "nearest", format="rgb")
SHRUNK = np.stack([opencv_resize(picture, 7, 11, "nearest") for picture in PICTURES])
SAME = pipeline([{"op": "flip", "axes": []}])
BAD = {3: "cut", 4: "empty", 11: "missing", 20: "pixels", 29: "bytes"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """As ImageFolder with `loader=Path`: each item is a path and a label."""
    root = tmp_path_factory.mktemp("folder")
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + FILES[0][24:29]
    huge = FILES[0][:12] + header + struct.pack(">I", zlib.crc32(header)) + FILES[0][33:]
    for k, data in enumerate(FILES):
        if BAD.get(k) != "missing":
            (root / f"{k}.png").write_bytes({"cut": data[:200], "empty": b"", "pixels": huge}.get(BAD.get(k), data))
    with open(root / "29.png", "r+b") as sparse:
        sparse.truncate(3 << 30)
    return [(root / f"{k}.png", 100 + k) for k in range(30)]


def indices(batches):
    return [member.index for batch in batches for member in batch.members]


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "clflow-reader"]


def assert_nothing_left(engine):
    for thread in readers():
        thread.join(10)
    assert readers() == []
    assert_balanced(engine)


def test_shuffled_epochs_give_each_good_item_with_its_label_and_report_the_bad(engine, folder, caplog):
    loader, orders = Loader(folder, SHRINK, 8, shuffle=True, seed=5, errors="skip", engine=engine), []
    for _ in range(2):
        caplog.clear()
        batches = list(loader)
        assert [batch.index for batch in batches] == [*range(len(loader))] == [0, 1, 2, 3]
        orders.append(order := indices(batches))
        assert sorted(order) == sorted({*range(30)} - BAD.keys())
        assert_same(np.concatenate([batch["output"] for batch in batches]), SHRUNK[order])
        assert_same(np.concatenate([batch.extra[0] for batch in batches]), np.array(order) + 100)
        errors = {index: error for batch in batches for index, error in batch.errors.items()}
        assert errors.keys() == BAD.keys()
        for index, error in errors.items():
            assert error.item == index
            assert str(error).startswith(f"item {index} of the data set: input 'x': ")
            assert ("clflow.loader", logging.WARNING, f"skipped {error}") in caplog.record_tuples
    assert orders[0] != orders[1]


def test_the_order_follows_from_the_seed_and_the_epoch_alone(engine):
    def order(seed, epoch, batch_size=7):
        loader = Loader(np.arange(50)[:, None], SAME, batch_size, shuffle=True, seed=seed, engine=engine)
        loader.set_epoch(epoch)
        return indices(loader)

    assert order(1, 3) == order(1, 3, batch_size=50)
    assert len({tuple(each) for each in (order(1, 3), order(1, 4), order(2, 3), order(None, 3), order(None, 3))}) == 5


def test_draws_follow_the_item_and_not_its_batch(engine):
    flip = pipeline([{"op": "flip", "axes": ["W"], "p": 0.5}], x={"layout": "HW"})

    def flipped(epoch, **options):
        loader = Loader([np.uint8([[0, 1]])] * 64, flip, seed=3, engine=engine, **options)
        loader.set_epoch(epoch)
        return {each.index for batch in loader for each, row in zip(batch.members, batch["output"]) if row[0, 0]}

    assert flipped(2, batch_size=64) == flipped(2, batch_size=5, shuffle=True) != flipped(3)
    assert 16 < len(flipped(2)) < 48


def test_by_default_a_bad_item_raises_after_the_batches_before_it(engine, folder):
    batches = iter(Loader(folder, SHRINK, 2, engine=engine))
    assert_same(next(batches)["output"], SHRUNK[:2])
    with pytest.raises(InputError, match=r"item 3 of the data set: input 'x': .*3\.png") as caught:
        next(batches)
    assert caught.value.item == 3
    # `caught` keeps this frame until the collector runs, and later tests would find the epoch's reader.
    del batches


def test_a_batch_of_only_bad_items_is_empty_and_keeps_its_columns(engine, folder):
    (batch,) = Loader(folder[3:5], SHRINK, errors="skip", engine=engine)
    assert (len(batch["output"]), [len(column) for column in batch.extra], [*batch.errors]) == (0, [0], [0, 1])


async def test_async_passes_and_iterables(engine):
    items = ({"__key__": f"s{k}", "png" if k % 2 else "jpg": FILES[k], "cls": k} for k in range(7))
    loader = Loader(itertools.chain(items, [{"__key__": "none", "txt": b""}]), SHRINK, 3, errors="skip", engine=engine)
    batches = [batch async for batch in loader]
    assert_same(np.concatenate([batch["output"] for batch in batches]), SHRUNK[:7])
    assert batches[1].extra.keys() == {"__key__", "cls"}
    assert (batches[1].extra["__key__"], batches[1].extra["cls"].tolist()) == (["s3", "s4", "s5"], [3, 4, 5])
    assert "input 'x': the item has no such key, only '__key__', 'txt'" in str(batches[2].errors[7])
    with pytest.raises(TypeError):
        len(loader)


def test_cells_and_arrow_columns(engine):
    import pyarrow as pa

    cells = [{"bytes": data, "path": "/nowhere.png"} for data in FILES]
    columns = pa.chunked_array([FILES[:11], FILES[11:]]), pa.array(cells)
    for dataset in (cells, [{"photo": cell} for cell in cells], [[data, 0] for data in FILES], *columns):
        assert_same(np.concatenate([batch["output"] for batch in Loader(dataset, SHRINK, 16, engine=engine)]), SHRUNK)


def test_several_inputs_and_the_kinds_of_column(engine):
    gain = pipeline([{"op": "map", "expression": "x * gain"}], x={"layout": "HWC"}, gain={"dtype": "float32"})
    x = noise((3, 4, 5, 3))
    items = [(x[k], k + 1.0, k / 2, np.full(2, k), np.zeros(k), f"n{k}", 2**63 + k if k else -1) for k in range(3)]
    (batch,) = Loader(items, gain, engine=engine)
    assert_same(batch["output"], x * np.float32([1, 2, 3])[:, None, None, None])
    halves, equal, ragged, names, ids = batch.extra
    assert (halves.tolist(), equal.tolist()) == ([0, 0.5, 1], [[0, 0], [1, 1], [2, 2]])
    assert ([len(each) for each in ragged], names, ids) == ([0, 1, 2], ["n0", "n1", "n2"], [-1, 2**63 + 1, 2**63 + 2])
    with pytest.raises(InputError, match="item 0 of the data set: input 'gain': the item must be a dict, or a tuple"):
        list(Loader(x, gain, engine=engine))


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize(("count", "drop_last", "sizes"), [(7, False, [3, 3, 1]), (7, True, [3, 3]), (0, False, [])])
def test_drop_last(engine, form, count, drop_last, sizes):
    loader = Loader(form(FILES[:count]), SHRINK, 3, drop_last=drop_last, engine=engine)
    assert [len(batch["output"]) for batch in loader] == sizes
    assert form is iter or len(loader) == len(sizes)


def test_a_sampler_may_repeat_items_and_hears_of_the_epoch(engine, folder):
    class Sampler(list):
        def set_epoch(self, epoch):
            self.append(epoch)

    loader = Loader(folder, SHRINK, 4, sampler=Sampler([9, 3, 9, 3]), errors="skip", join=False, engine=engine)
    loader.set_epoch(6)
    first, second = loader
    assert (len(loader), first.extra[0].tolist(), indices([first, second])) == (2, [109, 109], [9, 9, 6])
    assert_same(second["output"][0], SHRUNK[6])


@pytest.mark.parametrize("decode", ["host", "device"])
def test_slow_files_are_read_on_several_threads(folder, monkeypatch, decode):
    threads, real = set(), os.open

    def slowly(path, *arguments, **options):
        if pathlib.Path(path).parent == folder[0][0].parent:
            threads.add(threading.get_ident())
            time.sleep(0.01)
        return real(path, *arguments, **options)

    monkeypatch.setattr(os, "open", slowly)
    with engine_in("device", decode=decode) as engine:
        (batch,) = Loader(folder, SHRINK, errors="skip", engine=engine)
    assert_same(batch["output"], SHRUNK[indices([batch])])
    assert batch.errors.keys() == BAD.keys()
    assert len(threads) > 2


@pytest.mark.parametrize("is_async", [False, True])
def test_leaving_early_stops_the_reading_which_is_never_far_ahead(is_async):
    read = []

    def endless():
        for k in itertools.count():
            read.append(k)
            yield FILES[k % 30]

    async def leave(loader):
        async for _ in loader:
            await asyncio.sleep(0.1)
            break

    with clflow.Engine() as engine:
        gc.disable()
        try:
            if is_async:
                asyncio.run(leave(Loader(endless(), SHRINK, 4, engine=engine)))
            else:
                any(time.sleep(0.1) is None for _ in Loader(endless(), SHRINK, 4, engine=engine))
            assert_nothing_left(engine)
        finally:
            gc.enable()
    assert len(read) <= 5 * 4


@pytest.mark.parametrize(
    ("form", "delivered"), [(lambda own: own, 8), (lambda own: map(own.__getitem__, range(30)), 10)]
)
def test_a_data_set_that_raises_does_so_in_its_place(form, delivered):
    class Failing(list):
        def __getitem__(self, index):
            return FILES[index] if index != 10 else 1 / 0

    with clflow.Engine() as engine:
        seen = []
        with pytest.raises(ZeroDivisionError) as caught:
            for batch in Loader(form(Failing(FILES)), SHRINK, 4, errors="skip", engine=engine):
                seen += indices([batch])
        assert seen == [*range(delivered)]
        assert delivered == 10 or caught.value.__notes__ == ["The data set raised it for item 10."]
        del batch
        assert_nothing_left(engine)


def test_ctrl_c_ends_an_epoch_and_the_process():
    child = start_script("""
        import itertools, pathlib, threading
        try:
            for batch in clflow.Loader(itertools.repeat(pathlib.Path("examples/cat.jpg")), "imagenet", 8):
                if not batch.index:
                    print("ready", flush=True)
        except KeyboardInterrupt:
            for thread in threading.enumerate():
                if thread.name == "clflow-reader":
                    thread.join()
            print("stopped")
    """)
    assert child.stdout.readline().strip() == "ready"
    child.send_signal(signal.SIGINT)
    assert finish_script(child) == ("stopped", "")


@pytest.mark.parametrize("count", [20_000, pytest.param(10**6, marks=[pytest.mark.heavy, pytest.mark.exhaustive])])
def test_memory_is_flat(engine, count):
    items, sizes = ((np.full((2, 2), k % 9, np.uint8) if k % 97 else None, k) for k in range(count)), []
    logging.disable()
    tracemalloc.start()
    try:
        for _ in Loader(items, SAME, 100, errors="skip", engine=engine):
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
        logging.disable(logging.NOTSET)
    quarter = len(sizes) // 4
    assert max(sizes[-quarter:]) < max(sizes[: 2 * quarter]) + 400_000


@pytest.mark.parametrize(
    ("dataset", "options", "cause"),
    [
        (pathlib.Path("photos"), {}, "for a folder, pass sorted"),
        (3, {}, "a sequence or an iterable, not int"),
        (iter([]), {"shuffle": True}, "need a data set with __len__"),
        ([], {"shuffle": True, "sampler": [0]}, "not both"),
        ([], {"batch_size": 0}, "batch_size must be a whole number from 1"),
        ([], {"errors": "ignore"}, "errors is 'raise' or 'skip'"),
    ],
)
def test_refusals(dataset, options, cause):
    with pytest.raises(InputError, match=cause):
        Loader(dataset, SHRINK, **options)


@pytest.mark.heavy
def test_an_image_folder_with_torchs_samplers(engine, tmp_path):
    import torch
    from torchvision.datasets import ImageFolder

    for k, data in enumerate(FILES):
        (tmp_path / str(k // 10)).mkdir(exist_ok=True)
        (tmp_path / str(k // 10) / f"{k:02}.png").write_bytes(data)
    dataset = ImageFolder(tmp_path, loader=pathlib.Path, target_transform=torch.tensor)
    for rank in range(2):
        sampler = torch.utils.data.DistributedSampler(dataset, 2, rank, seed=1)
        loader = Loader(dataset, SHRINK, 4, sampler=sampler, engine=engine)
        loader.set_epoch(3)
        batches, order = list(loader), list(sampler)
        assert sampler.epoch == 3
        assert_same(torch.cat([batch.torch()["output"] for batch in batches]).numpy(), SHRUNK[order])
        assert torch.cat([batch.extra[0] for batch in batches]).tolist() == [k // 10 for k in order]
    subset = torch.utils.data.Subset(dataset, [7, 2])
    assert_same(next(iter(Loader(subset, SHRINK, engine=engine)))["output"], SHRUNK[[7, 2]])


def test_items_that_give_other_than_one_row_never_lose_their_labels(engine):
    windows = pipeline([{"op": "windows", "size": 4, "edge": "drop"}], x={"format": "rgb"})
    items = [(PICTURES[0][:4, :8], "two"), (PICTURES[0][:2, :2], "none")]
    with pytest.raises(InputError, match=r"an item gives 2 rows.*join=False"):
        list(Loader(items, windows, engine=engine))
    (batch,) = Loader(items, windows, join=False, engine=engine)
    assert [*zip(map(len, batch["output"]), batch.extra[0])] == [(2, "two"), (0, "none")]


def test_a_batch_whose_items_are_all_bad_has_the_form_of_the_others(engine):
    (batch,) = Loader([(b"no picture", 1)], "imagenet", errors="skip", engine=engine)
    assert_same(batch["tensor"], np.empty((0, 3, 224, 224), "float32"))
    assert batch.geometry["tensor"].to_source(np.empty((0, 4)), item=[]).shape == (0, 4)
    masks = pipeline([{"op": "resize", "height": 7, "width": 11}], x={"format": "labels"})
    (batch,) = Loader([b"no picture"], masks, errors="skip", engine=engine)
    assert_same(batch["output"], np.empty((0, 7, 11), "uint8"))


def test_an_items_numbers_do_not_depend_on_its_batch(engine):
    gain = pipeline([{"op": "map", "input": "x", "expression": "x * gain", "dtype": "uint8"}], x={}, gain={})
    x = np.uint8([200])
    (batch,) = Loader([(x, 2), (x, 0.5)], gain, engine=engine)
    assert_same(batch["output"], np.uint8([x * 2, x * 0.5]))
