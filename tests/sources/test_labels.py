"""Masks of ids, from files and PIL images."""

import numpy as np
import pytest
from PIL import Image

from clflow import ClflowError, InputError
from clflow.sources import image
from tests.support.common import assert_same, noise, pipeline
from tests.support.picture_files import encoded, png, tiff

IDS = np.arange(20, dtype="uint8").reshape(4, 5) % 4
WIDE = IDS.astype("uint16") * 70


def with_palette(colours):
    picture = Image.fromarray(IDS)
    picture.putpalette(np.uint8(colours).tobytes())
    return picture


PALETTE = with_palette([[0, 0, 0], [128, 0, 0], [0, 128, 0], [128, 128, 0]])
MASKS = {
    "PIL image": (PALETTE, IDS),
    **{f"palette {kind}": (encoded(PALETTE, kind), IDS) for kind in ("PNG", "TIFF", "BMP", "GIF")},
    "palette with a clear colour": (encoded(PALETTE, transparency=0), IDS),
    "one bit": (encoded(IDS > 1), (IDS > 1).astype("uint8")),
    **{f"grey of {depth} bits": (png(IDS[..., None], depth), IDS) for depth in (2, 4, 8)},
    "grey saved as RGB": (encoded(np.dstack([IDS] * 3)), IDS),
    "grey and alpha": (png(np.dstack([IDS, IDS * 9]), 8), IDS),
    "16 bits": (encoded(WIDE), WIDE),
    "16 bits as RGB": (png(np.dstack([WIDE] * 3), 16), WIDE),
    "32 bits": (tiff(WIDE[..., None].astype("int32")), WIDE.astype("int32")),
    "PGM up to 3": (b"P5 5 4 3\n" + IDS.tobytes(), IDS),
    "PGM up to 300": (b"P5 5 4 300\n" + WIDE.astype(">u2").tobytes(), WIDE),
}


@pytest.mark.parametrize("name", MASKS)
def test_ids_arrive_unchanged_in_any_dtype_that_holds_them(name):
    source, expected = MASKS[name]
    assert_same(image(source, "labels"), expected)
    for dtype in ("uint8", "uint16", "int64", "float32"):
        assert_same(image(source, "labels", dtype=dtype), expected.astype(dtype))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (encoded(WIDE * 2), "from 0 to 420, do not fit.*never scaled"),
        (Image.fromarray(WIDE.astype("int32") * 2), "from 0 to 420, do not fit"),
        (encoded(noise((4, 5, 3), "uint8")), "colours, not ids"),
    ],
    ids=range(3),
)
def test_what_would_change_is_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        image(source, "labels", dtype="uint8")


def test_one_channel_with_no_format_never_gets_a_mask_as_greys(engine, tmp_path):
    def run(picture):
        (path := tmp_path / "mask.png").write_bytes(encoded(picture))
        return engine.run_sync(pipeline([{"op": "flip", "axes": []}], x={"layout": "HW", "dtype": "uint8"}), path)

    assert_same(run(PALETTE)["output"], IDS)
    assert_same(run(WIDE * 300)["output"], (WIDE * 300 >> 8).astype("uint8"))
    for ambiguous in (WIDE, with_palette([[level] * 3 for level in (0, 80, 160, 240)])):
        with pytest.raises(InputError, match="labels for the ids, or gray for the brightness"):
            run(ambiguous)


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_ids_are_never_mixed(engine, dtype):
    def run(*stages):
        described = pipeline([{"op": "flip", "axes": "W"}, *stages], x={"format": "labels", "dtype": dtype})
        return engine.run_sync(described, WIDE.astype(dtype))["output"]

    size = {"height": 8, "width": 15}
    assert_same(run({"op": "resize", **size}), WIDE[:, ::-1].repeat(2, 0).repeat(3, 1).astype(dtype))
    for stage in [
        {"op": "resize", **size, "convention": "torch", "antialias": False, "align_corners": True},
        {"op": "letterbox", **size, "fill": 0},
        {"op": "warp", "matrix": [[1, 0, 0.3], [0, 1, 0]]},
        {"op": "random_resized_crop", **size},
    ]:
        assert {*run(stage).flat} <= {*WIDE.flat}, stage
    for renamed in [{"op": "map", "expression": "where(x == 70, 0, x)"}, {"op": "morphology", "kind": "dilate"}]:
        assert {*run(renamed, {"op": "resize", **size}).flat} <= {*WIDE.flat}, renamed
    assert {*run({"op": "cast", "dtype": "float32"}, {"op": "resize", **size}).flat} - {*WIDE.flat}
    with pytest.raises(ClflowError, match="would pass for an id of the mask; give fill"):
        run({"op": "letterbox", **size})
