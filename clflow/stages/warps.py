"""Stages that read the picture wherever a matrix or a map says."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from clflow.errors import MismatchError
from clflow.fields import Fill, Name, Side, Word
from clflow.ir import index as ix
from clflow.ir import numbers, values
from clflow.ir.expr import Expr
from clflow.ir.index import Index, Indices
from clflow.ir.node import FromHost, Node, Reader
from clflow.ir.origin import Following
from clflow.ir.real import Real
from clflow.ir.tensor import TensorType
from clflow.ir.types import Type
from clflow.ir.warp_matrices import WarpMatrices, inverted
from clflow.stages import warp_coordinates
from clflow.stages.base import Stage
from clflow.stages.layout import to_layout
from clflow.stages.point_sampling import Arithmetic, Sampler
from clflow.stages.region import filler
from clflow.stages.resampling import picture_size

# From an output pixel's item, row and column, and a reader for each further tensor: its x and y in the source.
_Locate = Callable[[Index, Index, Index, Sequence[Reader]], Sequence[Real]]
_Filter = Annotated[Literal["nearest", "linear", "cubic"], Word]
_Border = Annotated[Literal["constant", "edge", "reflect"], Word]
_READS = {"nearest": 1, "linear": 4, "cubic": 16}
_FILTER = "How source pixels are mixed."
_BORDER = "What lies outside the picture, as in `pad`; `reflect` is OpenCV's `BORDER_REFLECT_101`."
_FILL = "The constant: a number, or one per channel."


def _matrix_or_name(given: Any) -> Any:
    if isinstance(given, str):
        return given
    try:
        matrix = np.array(given, np.float64)
    except (TypeError, ValueError, OverflowError):
        matrix = np.empty(0)
    if matrix.shape not in ((2, 3), (3, 3)):
        raise ValueError("expected 2 or 3 rows of 3 numbers, or the name of an input or stage that holds such matrices")
    if not np.isfinite(matrix).all():
        raise ValueError("the numbers must be finite")
    return matrix.tolist()


_Matrix = Annotated[Name | tuple[tuple[float, float, float], ...], BeforeValidator(_matrix_or_name)]


def _arithmetic(stage: Warp | Remap, type: TensorType) -> Arithmetic:
    """OpenCV 5 has new arithmetic for its cubic filter, and for the others only on the usual pixels."""
    if stage.convention != "opencv" or stage.filter == "cubic":
        return Arithmetic[stage.convention.upper()]
    usual = type.dtype.name in ("uint8", "uint16", "float16", "float32")
    return (
        Arithmetic.OPENCV if usual and (type.find("C") is None or type.size("C") in (1, 3, 4)) else Arithmetic.OPENCV4
    )


def _require_numbers(name: str, type: TensorType, fits: bool, form: str) -> None:
    if not fits or type.dtype.kind not in "iuf":
        raise MismatchError(f"expected numbers of shape {form}, but {name!r} is {type}")
    numbers.require_numeric(type.dtype)


def _tap_border(stage: Warp | Remap) -> str:
    """torch reflects the point itself, but for its cubic filter each tap."""
    if not (isinstance(stage, Remap) and stage.convention == "torch" and stage.border == "reflect"):
        return stage.border
    return "edge" if stage.filter != "cubic" else "reflect" if stage.align_corners else "symmetric"


def _sampled(
    stage: Warp | Remap, x: Node, count: int | None, size: tuple[int, int], locate: _Locate, *others: Node
) -> Node:
    """With a `count`, a batch of that many: all from one picture, or each from its own."""
    sampler = Sampler(
        *picture_size(x.type, stage.filter),
        x.type.dtype,
        _tap_border(stage),
        _arithmetic(stage, x.type),
    )
    sizes, shared = {}, False
    if count is not None:
        x, sizes = to_layout(x, "NHWC"), {0: count}
        shared = x.type.shape[0] == 1
        if not shared and x.type.shape[0] != count:
            raise MismatchError(
                f"makes {count} pictures, from one or from as many, but {x.type} holds {x.type.shape[0]}"
            )
    h, w = x.type.axis("H"), x.type.axis("W")
    type = x.type.resized(sizes | {h: size[0], w: size[1]})
    fill, reads = filler(type, stage.fill), _READS[stage.filter]
    sample: Callable[..., Expr] = getattr(sampler, stage.filter)

    def value(index: Indices, read: Reader, *readers: Reader) -> Expr:
        def pixels(row: Index, column: Index) -> Expr:
            return read(ix.replaced(index, {h: row, w: column} | ({0: ix.fixed(0)} if shared else {})))

        across, down = locate(ix.fixed(0) if count is None else index[0], index[h], index[w], readers)
        return sample(pixels, across, down, fill(index))

    return Node(type, (x, *others), value, reads=reads, resamples=True, filters=reads > 1)


def _replay(stage: Warp | Remap, tensors: Sequence[Node]) -> Callable[[Node, Following], Node]:
    return lambda mask, how: stage.model_copy(update={"filter": "nearest", "fill": how.fill}).build(mask, *tensors[1:])


def _prepared(given: Node, count: int, matrices: WarpMatrices) -> Node:
    """The entries that lead from output to source, in a row for each matrix."""
    dtype = np.dtype(matrices.dtype)

    def value(index: Indices, read: Reader) -> Expr:
        item = index[:1] if given.type.rank == 3 else ()
        places = ((*item, ix.fixed(at // 3), ix.fixed(at % 3)) for at in range(matrices.length))
        entries = [numbers.decode(read(place), given.type.dtype) for place in places]
        if not matrices.inverse:
            doubles = [Real(values.convert(entry, Type.F64)) for entry in entries]
            entries = [each.expr for each in inverted(doubles, lambda x: x.constant(1) / x.if_equal(0, x / x, x))]
        return values.choose(index[1], [numbers.encode(entry, dtype) for entry in entries])

    return Node(
        TensorType(dtype, (count, matrices.length)),
        (given,),
        value,
        stored=True,
        from_host=FromHost(matrices, given, cheap=True),
    )


class Warp(Stage):
    """Move the picture by an affine or a perspective matrix, as OpenCV's `warpAffine` and `warpPerspective` do.

    A matrix works on (x, y, 1), with the centres of pixels at whole numbers. K matrices give an NHWC batch of K: all
    from one picture, or each from its own in a batch of K. A matrix that has no inverse, and a point that is NaN or
    infinite, give the border.
    """

    op: Literal["warp"] = "warp"
    matrix: _Matrix = Field(
        description="2x3 or 3x3 numbers, or the name of an input or earlier stage that holds one such matrix, or K."
    )
    height: Side | None = Field(None, description="The result's height; by default, the picture's.")
    width: Side | None = Field(None, description="The result's width; by default, the picture's.")
    inverse: bool = Field(False, description="The matrix leads from the result to the picture, as `WARP_INVERSE_MAP`.")
    filter: _Filter = Field("linear", description=_FILTER)
    border: _Border = Field("constant", description=_BORDER)
    fill: Fill = Field(0, description=_FILL)
    convention: Annotated[Literal["opencv", "opencv4"], Word] = Field(
        "opencv", description="Whose arithmetic to match: OpenCV 5's, or OpenCV 4's, which samples at 32nds of a pixel."
    )

    def operands(self) -> tuple[str | None, ...]:
        return (self.input, self.matrix) if isinstance(self.matrix, str) else (self.input,)

    def placed_by(self) -> str | None:
        return self.matrix if isinstance(self.matrix, str) else None

    def _form(self, tensors: Sequence[Node]) -> tuple[int | None, int]:
        """How many matrices there are, if they make a batch, and the entries in each."""
        if not isinstance(self.matrix, str):
            return None, 3 * len(self.matrix)
        type = tensors[1].type
        # An empty list arrives as no boxes would.
        if type.shape == (0, 4):
            return 0, 6
        fits = type.rank in (2, 3) and type.shape[-2:] in ((2, 3), (3, 3))
        _require_numbers(self.matrix, type, fits, "(2, 3), (3, 3), (K, 2, 3) or (K, 3, 3)")
        return type.shape[0] if type.rank == 3 else None, 6 if type.shape[-2] == 2 else 9

    def build(self, *tensors: Node) -> Node:
        x, (count, length) = tensors[0], self._form(tensors)
        size = self.height or x.type.size("H"), self.width or x.type.size("W")
        older = _arithmetic(self, x.type) is Arithmetic.OPENCV4
        matrices, type = WarpMatrices(length, self.inverse, "f8" if older else "f4"), Type.F64 if older else Type.F32
        if isinstance(self.matrix, str):
            tables, known = [_prepared(tensors[1], 1 if count is None else count, matrices)], []
            origin = x.origin.per_box(self.matrix, matrices, several=count is not None)
        else:
            tables, known = [], list(map(values.parameter, matrices.entries(np.array(self.matrix))[0]))
            origin = x.origin.then(matrices.matrices(np.array(self.matrix))[0].tolist())

        def locate(item: Index, row: Index, column: Index, readers: Sequence[Reader]) -> Sequence[Real]:
            bits = known or [readers[0]((item, ix.fixed(at))) for at in range(length)]
            matrix = [Real(values.reinterpret(each, type)) for each in bits]
            if older:
                return warp_coordinates.by_opencv4(matrix, row, column, size, self.filter == "nearest")
            return warp_coordinates.by_opencv(matrix, row, column, size[1])

        result = _sampled(self, x, count, size, locate, *tables)
        result.origin = origin.resampled().repeated_by(x.type, _replay(self, tensors))
        return result


class Remap(Stage):
    """Read each pixel where a map says, as OpenCV's `remap` and torch's `grid_sample` do.

    K maps give an NHWC batch of K: all from one picture, or each from its own in a batch of K. A point that is NaN or
    infinite gives the border. A map is no matrix, so the result has no geometry.
    """

    op: Literal["remap"] = "remap"
    map: Name = Field(description="The name of an (H, W, 2) or (K, H, W, 2) input or earlier stage, of x and y.")
    filter: _Filter = Field("linear", description=_FILTER)
    border: _Border = Field("constant", description=_BORDER + " For `torch`, it is its `reflection`.")
    fill: Fill = Field(0, description=_FILL)
    convention: Annotated[Literal["opencv", "opencv4", "torch"], Word] = Field(
        "opencv",
        description="OpenCV 5's and 4's maps are in pixels. In `torch`'s, the picture runs from -1 to 1.",
    )
    align_corners: bool = Field(
        False, description="For `torch`: -1 and 1 are the centres of the outer pixels, not their edges."
    )

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if self.align_corners and self.convention != "torch":
            raise ValueError("align_corners goes with convention torch")
        return self

    def operands(self) -> tuple[str | None, ...]:
        return self.input, self.map

    def build(self, *tensors: Node) -> Node:
        x, places = tensors
        type, arithmetic = places.type, _arithmetic(self, x.type)
        _require_numbers(self.map, type, type.rank in (3, 4) and type.shape[-1] == 2, "(H, W, 2) or (K, H, W, 2)")

        def locate(item: Index, row: Index, column: Index, readers: Sequence[Reader]) -> Sequence[Real]:
            bits = (readers[0]((item, row, column, ix.fixed(at))[-type.rank :]) for at in range(2))
            point = [Real(numbers.to_float(each, type.dtype)) for each in bits]
            if arithmetic is Arithmetic.TORCH:
                pairs = zip(point, (x.type.size("W"), x.type.size("H")))
                border = "constant" if self.filter == "cubic" else self.border
                return [warp_coordinates.by_torch(*pair, border, self.align_corners) for pair in pairs]
            stepped = arithmetic is Arithmetic.OPENCV4 and self.filter != "nearest"
            return [warp_coordinates.in_steps(each) for each in point] if stepped else point

        count = type.shape[0] if type.rank == 4 else None
        result = _sampled(self, x, count, (type.shape[-3], type.shape[-2]), locate, places)
        result.origin = x.origin.unmapped("it was remapped").resampled().repeated_by(x.type, _replay(self, tensors))
        return result
