"""The `kernel` stage: a user's OpenCL C as a node of the graph."""

import numpy as np
import pyopencl.array as cla
import pytest

import clflow
from clflow import stages as s
from tests.support.common import assert_same, engine_with, noise
from tests.support.engines import MODES, engine_in, numbered

# One program, so one build, for most of the tests.
SOURCE = """
kernel void add(global const int *a, global const int *b, global int *sum) {
    sum[get_global_id(0)] = a[get_global_id(0)] + b[get_global_id(0)];
}
kernel void row_sums(global const int *x, global float *sums, int rows, int width, float gain, long bias) {
    int row = get_global_id(0), sum = 0;
    if (row >= rows) return;
    for (int k = 0; k < width; k++) sum += x[row * width + k];
    sums[row] = (sum + (bias >> 32)) * gain;
}
kernel void swap_lanes(read_only image2d_t x, write_only image2d_t y) {
    const sampler_t plain = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_NONE | CLK_FILTER_NEAREST;
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    write_imagef(y, at, read_imagef(x, plain, at).wzyx);
}
kernel void scratch(global const int *x, global int *y, local int *tile) {}
"""


def graph(*stages, outputs=None, **inputs):
    return clflow.Pipeline(inputs=inputs or {"x": clflow.Input()}, stages=stages, outputs=outputs)


def row_sums(**changes):
    fields = {
        "function": "row_sums",
        "output": clflow.Input(dtype="float32", shape=["h"]),
        "scalars": ["h", "w", 0.5, {"dtype": "int64", "value": 3 << 32}],
        "local_size": [4],
    }
    return graph(s.Kernel(source=SOURCE, **fields | changes), x=clflow.Input(shape=["h", "w"]))


@pytest.mark.parametrize("mode", MODES)
def test_it_runs_between_other_stages_on_pooled_memory(mode):
    add = s.Kernel(source=SOURCE, function="add", inputs=["flipped", "x"])
    pipeline = graph(s.Flip(axes=[0], name="flipped"), add, s.Flip(axes=[0]))
    with engine_in(mode) as engine:
        for shape in ((6, 10), (150, 256)):
            frame = numbered(3, shape)
            assert_same(engine.run_sync(pipeline, frame)["output"], frame + frame[::-1])
        assert engine.stats().kernel_launches == 6
        for _ in range(30):
            engine.run_sync(pipeline, frame)
        assert engine.stats().allocations < 20


def test_sizes_and_typed_scalars_reach_it_and_new_sizes_cost_no_build(engine):
    pipeline, builds = row_sums(), []
    for shape in ((7, 5), (13, 2), (1, 9)):
        frame = numbered(1, shape)
        assert_same(engine.run_sync(pipeline, frame)["output"], ((frame.sum(1) + 3) * 0.5).astype("float32"))
        builds.append(engine.stats().builds)
    assert len(set(builds)) == 1


def test_it_gets_dense_buffers_whatever_the_caller_passes(engine):
    pipeline, host = graph(s.Kernel(source=SOURCE, function="add", inputs=["x", "x"])), numbered(1, (12, 20))
    array = cla.to_device(engine.queue, host)
    for cut in (np.s_[::-1, 3:9], np.s_[2:5], np.s_[:]):
        for given in (host, array):
            assert_same(engine.run_sync(pipeline, given[cut])["output"], host[cut] * 2)
    engine.run_sync(pipeline, numbered(2), out={"output": array[::2, ::2]})
    host[::2, ::2] = numbered(2) * 2
    assert_same(array.get(), host)
    assert_same(engine.run_sync(pipeline, host[:0])["output"], host[:0])


def test_it_reads_and_writes_images(engine):
    output = clflow.Input(image="activation", layout="NCHW", shape=["n", 4, "h", "w"])
    swap = s.Kernel(source=SOURCE, function="swap_lanes", output=output)
    pipeline = graph(s.ToImage(), swap, s.FromImage(), x=clflow.Input(layout="NCHW", shape=["n", 4, "h", "w"]))
    tensor = noise((2, 4, 5, 7))
    assert_same(engine.run_sync(pipeline, tensor)["output"], tensor[:, ::-1])


def test_a_compile_error_shows_the_users_own_line(engine):
    source = "kernel void f(global int *x, global int *y) {\n    y[0] = 1;\n    y[1] = missing + x[0];\n}"
    with pytest.raises(clflow.PipelineError) as caught:
        engine.run_sync(graph(s.Kernel(source=source, function="f")), numbered(0))
    for part in ("(kernel)", "line 3:", "missing", "y[1] = missing + x[0];"):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"function": "absent"}, "no kernel absent, only: .*row_sums"),
        ({"scalars": [1]}, "takes 6 arguments, but .* make 3"),
        ({"scalars": ["h", "w", 2, 0]}, "argument 4 of row_sums is float, but gets an integer"),
        ({"scalars": ["h", "w", 0.5, 0]}, "argument 5 of row_sums is long, but gets a 4-byte"),
        ({"scalars": ["h", "depth", 0.5, 0]}, "names a size 'depth'"),
        ({"scalars": [1 << 40, "w", 0.5, 0]}, "not a value of int32"),
        ({"function": "add", "scalars": [1], "output": clflow.Input()}, "argument 2 of add is .*, but gets an integer"),
        ({"function": "swap_lanes", "scalars": []}, "argument 0 of swap_lanes is .*image2d_t, but gets a buffer"),
        ({"function": "scratch", "scalars": [1], "output": clflow.Input()}, "__local"),
        ({"local_size": [1 << 20]}, "groups of 1048576"),
        ({"local_size": [2, 2]}, "local_size has 2 entries"),
    ],
)
def test_a_call_that_does_not_fit_the_function_is_refused(engine, changes, message):
    with pytest.raises(clflow.PipelineError, match=message):
        engine.run_sync(row_sums(**changes), numbered(0))


def test_from_data_it_needs_permission(engine, tmp_path):
    row_sums().save(tmp_path / "own.json")
    with pytest.raises(clflow.PipelineError, match="allow_kernels"):
        engine.run_sync(tmp_path / "own.json", numbered(0))
    allowed = clflow.Pipeline.load(tmp_path / "own.json", allow_kernels=True)
    assert_same(engine.run_sync(allowed, numbered(0))["output"], ((numbered(0).sum(1) + 3) * 0.5).astype("float32"))


POINTERS = ["half", "ushort", "short", "float", "float4", "int", "uint", "uchar", "void", "pair"]
COPIES = "typedef struct { int a, b; } pair;" + "".join(
    f"""kernel void from_{type}(global const {type} *pixels, global uchar *y) {{
        for (int k = 0; k < 64; k++) y[k] = ((global const uchar *)pixels)[k];
    }}"""
    for type in POINTERS
)


@pytest.mark.parametrize(
    ("dtype", "refused"),
    [
        ("float16", {"float", "float4", "int"}),
        ("float32", {"half", "ushort", "short", "int"}),
        ("int32", {"half", "ushort", "short", "float", "float4"}),
        ("uint8", {"half", "short", "float", "float4", "int"}),
        ("float64", {"half", "ushort", "short", "float", "float4", "int", "uint"}),
    ],
)
def test_a_pointer_that_would_misread_its_tensor_is_refused_by_name(engine, dtype, refused):
    tensor, output = noise(64, "uint8").view(dtype), clflow.Input(dtype="uint8", shape=[64])
    for type in POINTERS:
        copy = graph(s.Kernel(source=COPIES, function=f"from_{type}", output=output, global_size=[1]))
        if type in refused:
            with pytest.raises(clflow.PipelineError, match=rf"argument 0 .* {type}\*, but gets {dtype} .*'pixels'"):
                engine.run_sync(copy, tensor)
        else:
            assert_same(engine.run_sync(copy, tensor)["output"], tensor.view("uint8"), type)


def test_the_outputs_pointer_is_checked_too(engine):
    with pytest.raises(clflow.PipelineError, match=r"argument 1 of row_sums is float\*, but gets int32 .*'sums'"):
        engine.run_sync(row_sums(output=clflow.Input(shape=["h"])), numbered(0))


PLACES = """
#define global_id get_global_id(0)
#define COLUMN global_id
// Its own MIN, idx and record must not clash with anything { that clflow adds.
#define MIN(a, b) ((a) > (b) ? (a) : (b))
kernel void unused(global int *y) { y[get_global_id(0)] = 1; }
__kernel void places(__global const int *restrict x, int __global *const y, const int h, int w, short record) {
    const int idx = get_global_id(1) * w + COLUMN;
    if (COLUMN >= w || get_global_id(1) >= h) return;
    x += idx;
    y[idx] = MIN(*x, record) + 100 * get_global_size(0);
    y[idx] += 10000 * (get_work_dim() + get_global_size(2) + get_global_id(5));
}
kernel void reversed_tiles(global const int *x, global int *y, int h, int w, short record) {
    local int tile[2][4];
    const int row = get_group_id(1) * get_local_size(1) + get_local_id(1), column = get_global_id(0);
    tile[get_local_id(1)][get_local_id(0)] = row < h && column < w ? x[row * w + column] : record;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (row < h && column < w)
        y[row * w + column] = tile[1 - get_local_id(1)][3 - get_local_id(0)] + 100 * get_num_groups(0);
}
"""
SHAPES = [(9, 21), (30, 17), (17, 530), (12, 24)]


def on_a_list(engine, items, **fields):
    """The results, and the launches that they took."""
    before = engine.stats().kernel_launches
    result = engine.run_sync(graph(s.Kernel(**fields), x=clflow.Input(shape=["h", "w"])), items, join=False)
    return result["output"], engine.stats().kernel_launches - before


@pytest.mark.parametrize("facts", [{}, {"kind": "gpu", "memory": "device"}])
def test_a_list_is_one_launch_in_which_each_item_has_its_own_places(facts):
    items = [noise(shape, "uint8").astype("int32") for shape in SHAPES]
    fields = {"source": PLACES, "global_size": ["w", "h"], "scalars": ["h", "w", {"dtype": "int16", "value": 7}]}
    with engine_with(facts) as engine:
        plain, launches = on_a_list(engine, items, function="places", **fields)
        tiled, more = on_a_list(engine, items, function="reversed_tiles", local_size=[4, 2], **fields)
    assert (launches, more) == (1, 1)
    for x, got, got_tiled in zip(items, plain, tiled, strict=True):
        h, w = x.shape
        assert_same(got, np.maximum(x, 7) + 100 * w + 30000)
        padded = np.pad(x, [(0, -h % 2), (0, -w % 4)], constant_values=7)
        tiles = padded.reshape(-1, 2, padded.shape[1] // 4, 4)[:, ::-1, :, ::-1].reshape(padded.shape)
        assert_same(got_tiled, tiles[:h, :w] + 100 * (padded.shape[1] // 4))


@pytest.mark.parametrize(
    "source",
    [
        "int at() { return get_global_id(0); } kernel void f(global int *x, global int *y) { y[at()] = -x[at()]; }",
        """#define AT get_global_id(0)
        int at() { return AT; } kernel void f(global int *x, global int *y) { y[at()] = -x[AT]; }""",
        """#define AT get_global_id(0)
        #define PLACE AT
        int at() { return PLACE; } kernel void f(global int *x, global int *y) { y[at()] = -x[AT]; }""",
        """kernel void g(global int *x, global int *y) { y[get_global_id(0)] = -x[get_global_id(0)]; }
        kernel void f(global int *x, global int *y) { g(x, y); }""",
        """kernel void f(global int *x, global int *y) {
            const int at = get_global_id(0), whole = get_global_size(0) / 16 * 16;
            if (at >= whole) y[at] = -x[at];
            else if (at % 16 == 0) ((global int16 *)y)[at / 16] = -((global int16 *)x)[at / 16];
        }""",
    ],
    ids=[
        "a helper asks",
        "a helper's macro asks",
        "through another macro",
        "it calls a kernel",
        "vectors that items would misalign",
    ],
)
def test_a_kernel_that_cannot_take_a_list_still_gives_each_item_its_result(engine, source):
    items = [numbered(1, shape) for shape in SHAPES]
    for got, x in zip(on_a_list(engine, items, source=source, function="f")[0], items, strict=True):
        assert_same(got, -x)
