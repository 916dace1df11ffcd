"""The sizes that models resize pictures to. Each rule keeps its origin's order of operations, which ties depend on.

A rule takes the picture's height and width, then its fields. It gives a side of 0 where it has no size to give.
"""

from __future__ import annotations

import itertools
import math

from clflow import limits
from clflow.ir.sizes import column_rule, size_rule
from clflow.ir.tensor import ceil_div

Sides = tuple[int, int]
_NONE = (0, 0)
# Qwen's processors refuse a picture that is thinner than this.
_THINNEST = 200
_IDEFICS_LONGEST = 4096

_rule = size_rule(0, limits.EXTENT)
_sure_rule = size_rule(1, limits.EXTENT)
# These take a whole list's sizes at once, as numpy columns, so they choose by arithmetic and never branch on a size.
_list_rule = column_rule(1, limits.EXTENT, takes_ints=True)


def given(height: int, width: int, new_height: int, new_width: int) -> Sides:
    return new_height, new_width


def _pick(flag: bool, yes: int, no: int) -> int:
    return no + (yes - no) * flag


def _in_proportion(side: int, new: int, old: int) -> int:
    """`side` scaled by `new` / `old`, truncated, and at least 1."""
    scaled = side * new // old
    return scaled + (scaled == 0)


@_list_rule
def by_height(height: int, width: int, new_height: int) -> int:
    return _in_proportion(width, new_height, height)


@_list_rule
def fitted(height: int, width: int, most_height: int, most_width: int) -> Sides:
    tall = height * most_width > width * most_height
    new, old = _pick(tall, most_height, most_width), _pick(tall, height, width)
    return _in_proportion(height, new, old), _in_proportion(width, new, old)


@_sure_rule
def detr_fitted(height: int, width: int, most_height: int, most_width: int) -> Sides:
    """The ratio is rounded to a float first, so a side that should be whole may lose a pixel."""
    ratio = min(most_height / height, most_width / width)
    return int(height * ratio) or 1, int(width * ratio) or 1


def _like(height: int, width: int, short: int, long: int) -> Sides:
    """Two sides, the way round that the picture's are."""
    swap = (long - short) * (width < height)
    return short + swap, long - swap


@_list_rule
def by_shorter_side(height: int, width: int, side: int, cap: int | None) -> Sides:
    shorter = _pick(width < height, width, height)
    short, long = side, side * (height + width - shorter) // shorter
    if cap is not None:
        short, long = _pick(long > cap, _in_proportion(side, cap, long), side), _pick(long > cap, cap, long)
    return _like(height, width, short, long)


def _capped(height: int, width: int, side: int, cap: int | None, keeps: bool) -> Sides:
    short, long = sorted((height, width))
    exact = cap * short / long if cap is not None and long / short * side > cap else side
    if not (keeps and round(exact) == short):
        short, long = round(exact), int(exact * long / short)
    return _like(height, width, short or 1, long or 1)


@_sure_rule
def detr(height: int, width: int, side: int, cap: int | None) -> Sides:
    return _capped(height, width, side, cap, True)


@_sure_rule
def yolos(height: int, width: int, side: int, cap: int | None) -> Sides:
    return _capped(height, width, side, cap, height <= width)


@_rule
def vilt(height: int, width: int, side: int, cap: int) -> Sides:
    short: float = side
    long = max(height, width) * (side / min(height, width))
    if (longest := max(short, long)) > cap:
        short, long = short * (cap / longest), long * (cap / longest)
    return (int(short + 0.5), int(long + 0.5)) if height < width else (int(long + 0.5), int(short + 0.5))


@_rule
def paddleclas(height: int, width: int, side: int) -> Sides:
    scale = side / min(height, width)
    return round(height * scale), round(width * scale)


@_rule
def timm(height: int, width: int, new_height: int, new_width: int, fit: bool) -> Sides:
    ratio = (max if fit else min)(height / new_height, width / new_width)
    return round(height / ratio), round(width / ratio)


@_rule
def sam(height: int, width: int, side: int) -> Sides:
    scale = side / max(height, width)
    return int(height * scale + 0.5), int(width * scale + 0.5)


@_rule
def janus(height: int, width: int, side: int, least: int) -> Sides:
    scale = side / max(height, width)
    return max(round(height * scale), least), max(round(width * scale), least)


@_rule
def tvp(height: int, width: int, side: int) -> Sides:
    return _like(height, width, int(side * (min(height, width) / max(height, width))), side)


def _by_longer_side(height: int, width: int, side: int) -> Sides:
    aspect = width / height
    return (int(side / aspect), side) if width >= height else (side, int(side * aspect))


@_rule
def idefics2(height: int, width: int, cap: int, least: int) -> Sides:
    if max(height, width) > cap:
        height, width = _by_longer_side(height, width, cap)
    return max(height, least), max(width, least)


def _idefics3_within(height: int, width: int, side: int) -> Sides:
    short = min(_by_longer_side(height, width, side))
    height, width = _like(height, width, short + short % 2 or 1, side)
    return idefics2(height, width, _IDEFICS_LONGEST, 1)


@_rule
def idefics3(height: int, width: int, side: int, tile: int | None, most: int | None) -> Sides:
    size = _idefics3_within(height, width, side)
    while tile and most and side > tile and math.prod(idefics3_tiles(*size, tile)) > most:
        side -= tile
        size = _idefics3_within(height, width, side)
    return size


@_rule
def idefics3_tiles(height: int, width: int, tile: int) -> Sides:
    down, across = _by_longer_side(height, width, ceil_div(max(height, width), tile) * tile)
    return ceil_div(down, tile), ceil_div(across, tile)


@_rule
def donut(height: int, width: int, most_height: int, most_width: int) -> Sides:
    down, across = min(height, most_height), min(width, most_width)
    if (down, across) == (height, width) or height == width:
        return down, across
    return (down, int(width * down / height)) if height > width else (int(height * across / width), across)


@_rule
def pixtral(height: int, width: int, most_height: int, most_width: int) -> Sides:
    excess = max(height / most_height, width / most_width, 1)
    return math.floor(height / excess), math.floor(width / excess)


def unchanged(height: int, width: int) -> Sides:
    return height, width


@_rule
def dpt(height: int, width: int, new_height: int, new_width: int, multiple: int, fit: bool) -> Sides:
    scales = [new_height / height, new_width / width]
    if fit:
        scales = [min(scales, key=lambda scale: abs(1 - scale))] * 2
    return round(scales[0] * height / multiple), round(scales[1] * width / multiple)


def _in_budget(height: int, width: int, least: int, most: int, unit: int, frames: int = 1, fewest: int = 1) -> Sides:
    rows, columns = round(height / unit), round(width / unit)
    pixels = frames * rows * columns * unit * unit
    if pixels > most:
        excess = math.sqrt(frames * height * width / most)
        return max(math.floor(height / excess / unit), fewest), max(math.floor(width / excess / unit), fewest)
    if pixels < least:
        lack = math.sqrt(least / (frames * height * width))
        return math.ceil(height * lack / unit), math.ceil(width * lack / unit)
    return rows, columns


def _qwen_budget(height: int, width: int, least: int, most: int, unit: int, frames: int = 1) -> Sides:
    if max(height, width) / min(height, width) > _THINNEST:
        return _NONE
    return _in_budget(height, width, least, most, unit, frames)


def _frame_budget(least: int, *caps: int) -> int:
    """The pixels of one frame of a video. Its caps give way to a little more than the least."""
    return max(min(caps), int(least * 1.05))


@_rule
def qwen(
    height: int, width: int, least: int, most: int, unit: int, group: int | None, tokens: int | None, length: int
) -> Sides:
    if tokens:
        most = _frame_budget(least, most, int(tokens * unit * unit * 0.9) * (group or 1) // length)
    return _qwen_budget(height, width, least, most, unit)


@_rule
def glm(
    height: int, width: int, least: int, most: int, unit: int, group: int, tokens: int | None, length: int
) -> Sides:
    if tokens:
        most = _frame_budget(least, tokens * unit * unit, most // length) * length
    if min(height, width) < unit:
        scale = unit / min(height, width)
        height, width = int(height * scale), int(width * scale)
    return _qwen_budget(height, width, least, most, unit, ceil_div(length, group) * group)


@_rule
def paddleocr(height: int, width: int, least: int, most: int, unit: int) -> Sides:
    if height < unit:
        height, width = unit, round(width * unit / height)
    if width < unit:
        height, width = round(height * unit / width), unit
    return _qwen_budget(height, width, least, most, unit)


@_rule
def ovis(height: int, width: int, least: int, most: int, unit: int) -> Sides:
    short, long = sorted((height, width))
    short, long = (unit, round(unit / short * long)) if short < unit else (short, min(long, _THINNEST * short))
    return _in_budget(*_like(height, width, short, long), least, most, unit, fewest=0)


@_rule
def glm_image(height: int, width: int, least: int, most: int, unit: int) -> Sides:
    short, long = sorted((height, width))
    if short < unit or long / short > 4:
        return _NONE
    floor, cap = round(math.sqrt(least)), round(math.sqrt(most))
    scale = max(floor / short, 1.0)
    scale = cap / long if long * scale > cap else scale
    rows, columns = (max(round(side // 2 * scale / unit), 1) for side in (height, width))
    if (excess := max(rows, columns) * unit / cap) > 1:
        rows, columns = (max(math.floor(count * unit / excess / unit), 1) for count in (rows, columns))
    return rows, columns


@_rule
def siglip2(height: int, width: int, patch: int, most: int) -> Sides:
    def grid(scale: float) -> Sides:
        return max(math.ceil(height * scale / patch), 1), max(math.ceil(width * scale / patch), 1)

    # The search stops short of the best scale, and where it stops shows in the result.
    fits, overflows = 1e-5 / 10, 100.0
    while overflows - fits >= 1e-5:
        middle = (fits + overflows) / 2
        fits, overflows = (middle, overflows) if math.prod(grid(middle)) <= most else (fits, middle)
    return grid(fits)


@_rule
def gemma4(height: int, width: int, patch: int, most: int) -> Sides:
    scale = math.sqrt(most * patch * patch / (height * width))
    rows, columns = math.floor(scale * height / patch), math.floor(scale * width / patch)
    if rows and columns:
        return rows, columns
    return _like(height, width, 1, min(max(height, width) // min(height, width), most))


@_rule
def muse(height: int, width: int, patch: int, most: int) -> Sides:
    down, across = height / patch, width / patch
    if down * across > most:
        aspect = across / down
        down = (most / aspect) ** 0.5
        across = down * aspect
    # The set's own order breaks ties.
    near = set(itertools.product(*((math.floor(count), math.ceil(count)) for count in (down, across))))
    allowed = [grid for grid in near if 0 < grid[0] * grid[1] <= most]
    nearest = max(round(down), 1), max(round(across), 1)
    rows, columns = min(allowed, key=lambda grid: abs(grid[0] / grid[1] - height / width), default=nearest)
    return rows, columns


@_rule
def kimi(height: int, width: int, patch: int, most: int, cap: int) -> Sides:
    patches = max(height // patch, 1) * max(width // patch, 1)
    scale = min(math.sqrt(most / patches), cap / max(height, width), 1.0)
    return min(int(height * scale) or 1, cap), min(int(width * scale) or 1, cap)


@_rule
def nemotron(height: int, width: int, patch: int, most: int, least_pixels: int, unit: int) -> Sides:
    least, group = least_pixels // (patch * patch), max(unit // patch, 1)
    grid = [round(side / patch + 0.5) for side in (height, width)]
    scale = min(math.sqrt(most / math.prod(grid)), 1.0)
    grid = [math.floor(scale * count) for count in grid]
    if not all(grid):
        return _NONE
    if math.prod(grid) < least < most:
        scale = math.sqrt(least / math.prod(grid))
        grid = [math.ceil(scale * count) for count in grid]
    groups = [0, 0]
    for axis in range(2):
        groups[axis] = ceil_div(grid[axis], group)
        if groups[axis] * group * grid[1 - axis] > most:
            groups[axis] = grid[axis] // group or 1
        grid[axis] = groups[axis] * group
    return groups[0], groups[1]


@_rule
def paddledet(height: int, width: int, unit: int, longer: int | None, least: int | None, cap: int | None) -> Sides:
    scale = longer / max(height, width) if longer else max((least or 0) / min(height, width), 1.0)
    height, width = int(height * scale), int(width * scale)
    scale = min(cap / max(height, width, 1), 1.0) if cap else 1.0
    return round(int(height * scale) / unit) or 1, round(int(width * scale) / unit) or 1
