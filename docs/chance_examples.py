"""The examples of the random stages, for stages.md."""

from docs.example import Example, one, u8

_GRID = [[1, 2, 3], [4, 5, 6]]
_TWELVE = [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]]
_LEVELS = [[10, 100, 200]]
_RED = [[[200, 0, 0]]]
_DOT = [[0, 0, 0], [0, 130, 0], [0, 0, 0]]
_SUBSET = [{"op": "random_invert", "p": 1}, {"op": "color_jitter", "brightness": 0.5}]
_INVERT = [["Invert", 1, 0]]

EXAMPLES = [
    one("HW", _TWELVE, "random_resized_crop", {"height": 2, "width": 2, "filter": "nearest"}, [[2, 4], [10, 12]], 1),
    one("HW", _TWELVE, "random_crop", {"height": 2, "width": 2}, [[3, 4], [7, 8]], 0),
    one("HW", [[1, 2]], "random_resize", {"height": 2, "width": 2, "filter": "nearest"}, [[1, 1, 2, 2]] * 2),
    one("HW", _GRID, "random_rotation", {"degrees": 90, "expand": True}, [[3, 6], [2, 5], [1, 4]]),
    one("HW", _GRID, "random_affine", {"degrees": 180}, [[6, 5, 4], [3, 2, 1]]),
    one("HW", _LEVELS, "color_jitter", {"brightness": [0.5, 1.5]}, [[7, 72, 144]], 0),
    one("HWC", _RED, "random_grayscale", {"p": 1}, [[[60, 60, 60]]]),
    one("HW", _LEVELS, "random_invert", {"p": 1}, [[245, 155, 55]]),
    one("HW", _LEVELS, "random_solarize", {"p": 1, "threshold": 128}, [[10, 100, 55]]),
    one("HW", _LEVELS, "random_posterize", {"p": 1, "bits": 2}, [[0, 64, 192]]),
    one("HW", [[10, 20, 61]], "random_autocontrast", {"p": 1}, [[0, 50, 255]]),
    one("HW", _LEVELS, "random_equalize", {"p": 1}, _LEVELS),
    one("HW", _DOT, "random_adjust_sharpness", {"p": 1, "sharpness_factor": 0}, [[0, 0, 0], [0, 50, 0], [0, 0, 0]]),
    one("HW", [[0, 0, 100, 0, 0]], "gaussian_blur", {"size": [1, 3], "sigma": 1}, [[0, 27, 45, 27, 0]]),
    one("HW", _TWELVE, "random_erasing", {"p": 1}, [[1, 2, 3, 4], [5, 0, 7, 8], [9, 0, 11, 12]], 1),
    Example(
        {"a": ({}, u8([1, 2])), "b": ({}, u8([3, 4]))},
        {"op": "random_choice", "inputs": ["a", "b"], "weights": [0, 1]},
        u8([3, 4]),
    ),
    one("HW", _LEVELS, "random_subset", {"stages": _SUBSET, "count": 2}, [[123, 78, 28]]),
    one("HW", _LEVELS, "rand_augment", {}, [[25, 74, 127]], 2),
    one("HW", _LEVELS, "trivial_augment_wide", {}, [[0, 96, 192]], 5),
    one("HW", _LEVELS, "timm_rand_augment", {"ops": _INVERT, "num_layers": 1}, [[245, 155, 55]]),
    one("HW", _LEVELS, "timm_auto_augment", {"policy": [_INVERT]}, [[245, 155, 55]]),
    one("HW", _LEVELS, "timm_aug_mix", {"ops": _INVERT, "depth": 1}, [[55, 111, 172]], 1),
]
NOTES = {"random_resized_crop": "[Training](training.md) describes seeds and draws, for all the random stages."}
