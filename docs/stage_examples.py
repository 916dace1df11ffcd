"""The example of each stage in stages.md. Results are worked out apart from clflow; a test runs each one."""

import numpy as np

from docs import chance_examples
from docs.example import Example, one, u8

_GRID = [[1, 2, 3], [4, 5, 6]]
_SQUARE = [[1, 2], [3, 4]]
_DOUBLE = (
    "__kernel void twice(__global const uchar *x, __global uchar *y) { int i = get_global_id(0); y[i] = 2 * x[i]; }"
)

EXAMPLES = [
    one("HWC", [_GRID], "to_layout", {"layout": "NC4HW4"}, [[[[[1, 2, 3, 0], [4, 5, 6, 0]]]]]),
    one(
        "CHW",
        [[[1, 2]], [[11, 12]], [[21, 22]], [[31, 32]], [[41, 42]]],
        "to_image",
        {},
        [[[1, 11, 21, 31], [2, 12, 22, 32], [41, 0, 0, 0], [42, 0, 0, 0]]],
    ),
    one({"image": "argument", "shape": [5]}, [[[1, 2, 3, 4], [5, 0, 0, 0]]], "from_image", {}, [1, 2, 3, 4, 5]),
    Example(
        {"patch": ({}, u8([[7, 8]])), "canvas": ({}, u8(_GRID))},
        {"op": "blit", "input": "patch", "into": "canvas", "target_offset": [1, 0], "target_step": [1, 2]},
        u8([[1, 2, 3], [7, 5, 8]]),
    ),
    one("HWC", [_GRID], "permute", {"axes": ["C", "H", "W"]}, [[[1, 4]], [[2, 5]], [[3, 6]]]),
    one(None, _GRID, "transpose", {}, [[1, 4], [2, 5], [3, 6]]),
    one(
        "NHW",
        [_GRID],
        "space_to_batch",
        {"block": [2, 2], "padding": [[0, 0], [0, 1]]},
        [[[1, 3]], [[2, 0]], [[4, 6]], [[5, 0]]],
    ),
    one(
        "NHW",
        [[[1, 3]], [[2, 0]], [[4, 6]], [[5, 0]]],
        "batch_to_space",
        {"block": [2, 2], "crop": [[0, 0], [0, 1]]},
        [_GRID],
    ),
    one("CHW", [_SQUARE], "space_to_depth", {"block": 2}, [[[1]], [[2]], [[3]], [[4]]]),
    one("HWC", [[[1, 2, 3, 4]]], "depth_to_space", {"block": [1, 2], "order": "crd"}, [[[1, 3], [2, 4]]]),
    one(None, _GRID, "reshape", {"shape": [-1, 2]}, [[1, 2], [3, 4], [5, 6]]),
    one(
        None,
        [[1, 2, 3, 4], [5, 6, 7, 8]],
        "rearrange",
        {"pattern": "h (w p) -> w (h p)", "sizes": {"p": 2}},
        [[1, 2, 5, 6], [3, 4, 7, 8]],
    ),
    one("HW", _GRID, "slice", {"axes": {"H": [-1, None], "W": [0, 3, 2]}}, [[4, 6]]),
    one("HW", _GRID, "pad", {"axes": {"W": [2, 1]}, "mode": "reflect"}, [[3, 2, 1, 2, 3, 2], [6, 5, 4, 5, 6, 5]]),
    one("HW", _GRID, "flip", {"axes": ["W"]}, [[3, 2, 1], [6, 5, 4]]),
    one("HW", _GRID, "rotate", {"degrees": 90}, [[4, 1], [5, 2], [6, 3]]),
    Example(
        {"a": ({}, u8(_SQUARE)), "b": ({}, u8([[8], [9]]))},
        {"op": "concat", "inputs": ["a", "b"], "axis": 1},
        u8([[1, 2, 8], [3, 4, 9]]),
    ),
    one(None, np.float32([-3, 0.5, 1.5, 300, np.nan]), "cast", {"dtype": "uint8"}, [0, 0, 2, 255, 0]),
    one(
        "WC",
        [[0, 4], [8, 12]],
        "normalize",
        {"scale": 0.25, "mean": [1, 2], "std": 0.5},
        np.float32([[-2, -2], [2, 2]]),
    ),
    one(
        None,
        np.float32([0, 0.25, 0.75, 100]),
        "quantize",
        {"scale": 0.5, "zero_point": -3, "dtype": "int8"},
        np.int8([-3, -3, -1, 127]),
    ),
    one(
        None,
        np.int8([[1, 2, 3, 4]]),
        "dequantize",
        {"scale": [[0.5, 10]], "axis": 1, "block_size": 2},
        np.float32([[0.5, 1, 30, 40]]),
    ),
    Example(
        {"picture": ({}, u8([10, 100, 200])), "gain": ({}, np.array(1.5))},
        {"op": "map", "input": "picture", "expression": "clip(x * gain, 0, 255)", "dtype": "uint8"},
        u8([15, 150, 255]),
    ),
    one("CHW", [[[1, 9]], [[5, 9]]], "reduce", {"kind": "argmax", "axes": ["C"]}, np.int64([[1, 0]])),
    one(None, _GRID, "gather", {"indices": [2, 0], "axis": 1}, [[3, 1], [6, 4]]),
    one("HW", [[1, 0]], "lookup", {"table": [[0, 0, 0], [255, 128, 0]]}, [[[255, 128, 0], [0, 0, 0]]]),
    one(None, _SQUARE, "repeat", {"pattern": "h w -> h (w 2)"}, [[1, 1, 2, 2], [3, 3, 4, 4]]),
    one(
        {"format": "nv12"},
        [[16, 235], [126, 126], [128, 128]],
        "convert_color",
        {"to": "rgb"},
        [[[0, 0, 0], [255, 255, 255]], [[128, 128, 128], [128, 128, 128]]],
    ),
    one("HW", [[0, 100]], "resize", {"height": 1, "width": 4}, [[0, 25, 75, 100]]),
    one("HW", [[1, 2, 3, 4]], "center_crop", {"height": 3, "width": 2}, [[0, 0], [2, 3], [0, 0]]),
    one("HW", [[10, 30, 50, 70]], "letterbox", {"height": 3, "width": 2}, [[114, 114], [20, 60], [114, 114]]),
    Example(
        {"x": ({"layout": "HW"}, u8([[9, 9], [0, 100], [9, 9]])), "photo": ({"layout": "HW"}, u8([[0] * 4] * 2))},
        {"op": "unletterbox", "like": "photo"},
        u8([[0, 25, 75, 100]] * 2),
    ),
    Example(
        {"picture": ({"layout": "HW"}, u8([[0] * 3] * 2)), "mask": ({"layout": "HW"}, u8(_GRID))},
        {"op": "follow", "input": "mask", "like": "view", "fill": 255},
        u8([[255, 3, 2, 1], [255, 6, 5, 4]]),
        before=(
            {"op": "flip", "input": "picture", "axes": ["W"]},
            {"op": "pad", "axes": {"W": [1, 0]}, "name": "view"},
        ),
    ),
    Example(
        {"x": ({"format": "gray"}, u8([[10, 20, 30, 40]])), "boxes": ({}, np.float32([[0, 0, 2, 1], [0, 0, 4, 1]]))},
        {"op": "crop_resize", "input": "x", "boxes": "boxes", "height": 1, "width": 2},
        u8([[[[10], [20]]], [[[15], [35]]]]),
    ),
    one("HW", [[10, 20, 30]], "warp", {"matrix": [[1, 0, 0.5], [0, 1, 0]], "width": 4}, [[5, 15, 25, 15]]),
    Example(
        {"x": ({"layout": "HW"}, u8([[10, 20], [30, 40]])), "map": ({}, np.float32([[[1, 0], [0.5, 0.5], [-9, 0]]]))},
        {"op": "remap", "map": "map", "fill": 99},
        u8([[20, 25, 99]]),
    ),
    one("HW", [[1, 2, 3]], "windows", {"size": [1, 2]}, [[[[1], [2]]], [[[2], [3]]]]),
    one("HW", _GRID, "pad_to", {"multiple": 4, "align": "center"}, [[0] * 4, [1, 2, 3, 0], [4, 5, 6, 0], [0] * 4]),
    one("HW", np.float32([[0, 100]]), "gaussian_resize", {"height": 1, "width": 4}, np.float32([[25, 25, 75, 75]])),
    one("HW", [[0, 0, 80, 0]], "blur", {"size": [1, 3]}, [[0, 20, 40, 40]]),
    one(
        "HW",
        [[0, 0, 9, 0], [1, 0, 0, 0]],
        "morphology",
        {"kind": "dilate", "shape": "cross"},
        [[1, 9, 9, 9], [1, 1, 9, 0]],
    ),
    one(
        "HW",
        [[10, 40, 20]],
        "convolve",
        {"weights": [[-1, 1]], "dtype": "int16", "border": "edge"},
        np.int16([[0, 30, -20]]),
    ),
    one("HW", _GRID, "histogram", {"bins": 2, "range": [0, 5]}, np.int64([2, 3])),
    one("HW", [[50, 51, 52, 60]], "equalize", {}, [[0, 85, 170, 255]]),
    one(None, [[3, 9, 1, 9]], "top_k", {"k": 3, "give": "indices"}, np.int64([[1, 3, 0]])),
    one(
        None,
        np.float32([[0, 0, 4, 4, 0.5, 0], [0, 0, 4, 3, 0.75, 0], [0, 0, 4, 4, 0, 0.625]]),
        "nms",
        {"max_boxes": 3},
        np.float32([[0, 0, 4, 3, 0.75, 0], [0, 0, 4, 4, 0.625, 1], [0] * 6]),
    ),
    one(
        "HW",
        [[1, 2, 3]],
        "fit_canvas",
        {"tile": [2, 2], "canvases": [[2, 2], [2, 4], [4, 2]], "rule": "mllama", "filter": "nearest"},
        [[[[1], [2], [3], [0]], [[0], [0], [0], [0]]]],
    ),
    one("HW", [[1, 2, 3, 4]], "tiles", {"tile": [1, 2]}, [[[[[1], [2]]], [[[3], [4]]]]]),
    one(
        "HW",
        [[1, 2, 3, 4]],
        "pan_and_scan",
        {"height": 1, "width": 2, "min_crop": 1, "max_crops": 2, "filter": "nearest"},
        [[[[[1], [3]]], [[[1], [2]]], [[[3], [4]]]]],
    ),
    one("HW", [[1, 3], [5, 7]], "quarters", {"height": 1, "width": 1}, [[[[[n]]] for n in (1, 3, 5, 7, 4)]]),
    one("HW", _GRID, "full", {"layout": "NW"}, np.int64([[1, 1, 1]])),
    one("HW", _GRID, "sizes", {"units": [1, 2]}, np.int64([[2, 2]])),
    one("HW", _GRID, "positions", {"patch": 2}, np.int64([[[[0, 0], [1, 0]]]])),
    *chance_examples.EXAMPLES,
    one(None, [1, 2, 3], "kernel", {"function": "twice", "source": _DOUBLE}, [2, 4, 6]),
]


def pipeline_of(example):
    stages = [*example.before, example.stage]
    return {"inputs": {name: spec for name, (spec, _) in example.inputs.items()}, "stages": stages}
