"""Boxes from spreadsheets and `numpy.savetxt`."""

import numpy as np
import pytest

from clflow import InputError
from clflow.cli.reading.inputs import read_file
from tests.support import commands
from tests.support.common import assert_same, noise, pipeline
from tests.support.picture_files import encoded

cli = commands.cli
BOXES = np.float32([[10, 20.5, 110, 220], [0, 5, 1300.25, 40]])
CLEAN = "x1,y1,x2,y2\n10,20.5,110,220\n0,5,1300.25,40\n"
BARE = CLEAN.partition("\n")[2]


@pytest.fixture
def read(tmp_path):
    def read(content, name="boxes.csv", box_format="xyxy", **spec):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        stages = [{"op": "crop_resize", "boxes": "b", "height": 2, "width": 2, "box_format": box_format}]
        return read_file(str(tmp_path / name), pipeline(stages, x={"format": "rgb"}, b=spec), "b")

    return read


SAME = {
    "clean": CLEAN,
    "no header": BARE,
    "tabs": CLEAN.replace(",", "\t"),
    "aligned": CLEAN.replace(",", "   "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": '10,"20,5",110,220\n0,5,"1300,25",40',
    "thousands": '10,20.5,110,220\n0,5,"1,300.25",40',
    "European thousands": "10;20,5;110;220\n0;5;1.300,25;40",
    "French thousands": "10;20,5;110;220\n0;5;1\u202f300,25;40",
    "Windows": ("\ufeffsep=,\n" + CLEAN).replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Latin-1 title": ("Boîtes, caméra 2\n\n" + CLEAN).encode("latin-1"),
    "title and no header": "Boxes of 2024\n" + BARE,
    "empty rows and columns": "".join(f",{line},,\n,,,,\n\n" for line in CLEAN.splitlines()),
    "two files joined": "x1,y1,x2,y2\n10,20.5,110,220\nx1,y1,x2,y2\n0,5,1300.25,40\n# the end",
    "other names": "a,b,c,d\n" + BARE,
    "other columns": ",Label,Y min,X min,Y max,X max (px),width\n0,a cat,20.5,10,220,110,9\n1,dog,5,0,40,1300.25,9",
    "shares beside pixels": "x1_norm,y1_norm,x2_norm,y2_norm," + CLEAN.replace("\n", "\n.1,.2,.3,.4,", 2),
    "from zero": "x0,y0,x1,y1\n" + BARE,
    "corner and size": "x,y,w,h\n10,20.5,100,199.5\n0,5,1300.25,35",
    "MOTChallenge": "bb_left,bb_top,bb_width,bb_height\n10,20.5,100,199.5\n0,5,1300.25,35",
    "centre and size": "x_center,y_center,width,height\n60,120.25,100,199.5\n650.125,22.5,1300.25,35",
}


@pytest.mark.parametrize("name", SAME)
def test_a_table_as_people_save_it(read, name):
    assert_same(read(SAME[name]), BOXES)


@pytest.mark.parametrize("header", ["", "x1 y1 x2 y2", "x1,y1,x2,y2", "made in 2024\nfrom 1 2 3 4"])
@pytest.mark.parametrize("options", [{}, {"delimiter": ","}, {"fmt": "%8.3f"}], ids=range(3))
def test_savetxt(read, tmp_path, header, options):
    np.savetxt(tmp_path / "a.txt", BOXES, header=header, **options)
    assert_same(read(None, "a.txt"), BOXES)


def test_one_box_or_none(read):
    assert read("1\n2\n3\n4\n", dtype="int32").tolist() == [[1, 2, 3, 4]]
    assert read("x1,y1,x2,y2\n").shape == read("# x1 y1 x2 y2\n").shape == (0, 4)
    for empty in ("", "\ufeff\r\n", " \n\n", "# nothing found\n", '""\n'):
        assert read(empty).shape == read(empty, "boxes.txt").shape == (0, 4)
    assert read("", "boxes.json").shape == (0, 4)


def test_a_header_brings_boxes_to_the_stages_form_and_a_bare_table_is_in_it(read):
    assert_same(read(CLEAN, box_format="xywh"), np.float32([[10, 20.5, 100, 199.5], [0, 5, 1300.25, 35]]))
    assert read("x,y,w,h\n10,20,4,6", box_format="cxcywh").tolist() == [[12, 23, 4, 6]]
    assert_same(read(BARE, box_format="xywh"), BOXES)


@pytest.mark.parametrize(
    ("content", "name"),
    [("x1,y1,x2,y2\n0.1,0.2,0.5,1", "a.csv"), ("-0.01 0 1.02 1", "a.txt"), ("[[0.1, 0.2, 0.5, 1]]", "a.json")],
)
def test_values_from_0_to_1_are_not_taken_for_pixels_unasked(read, content, name):
    with pytest.raises(InputError, match="may be shares of the picture or pixels"):
        read(content, name)
    assert read("x1 (px),y1,x2,y2\n0,0,1,0.5").tolist() == [[0, 0, 1, 0.5]]


@pytest.mark.parametrize(
    "table",
    [
        "x1_norm,y1_norm,x2_norm,y2_norm\n0.25,0.5,0.75,1",
        "x_center (normalized);y_center (normalized);width;height\n0,5;0,75;0,5;0,5",
        "xn yn wn hn\n0.25 0.5 0.5 0.5",
        "left %,top %,right %,bottom %\n25,50,75,100",
    ],
    ids=range(4),
)
def test_shares_are_those_of_each_picture_as_the_stage_gets_it(cli, tmp_path, table):
    crop = {"op": "crop_resize", "boxes": "b", "height": 2, "width": 4, "filter": "nearest"}
    pipeline([{"op": "rotate", "input": "x", "degrees": 90}, crop], x={"format": "rgb"}, b={}).save("p.json")
    (tmp_path / "b.csv").write_text(table)
    (tmp_path / "in").mkdir()
    seen = noise((4, 8, 3), "uint8")
    for scale in (1, 2):
        (tmp_path / f"in/{scale}.png").write_bytes(encoded(np.rot90(seen.repeat(scale, 0).repeat(scale, 1))))
    cli("run", "p.json", "in", "b=b.csv", "-o", "run.npy")
    cli("stream", "p.json", "in", "b=b.csv", "-o", "stream.npy")
    assert_same(np.load("run.npy"), np.stack([seen[2:, 2:6]] * 2))
    assert_same(np.load("stream.npy")[:, 0], np.load("run.npy"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1,2O,3,4\n5,6,7,8", "line 1, column 2: expected a number, not '2O'"),
        ("x1,y1,x2,y2\n1,2,,4", "line 2, column 3: expected a number, not ''"),
        ("1,2,3,4\n5,6,7", "line 2, column 4"),
        ("1,2,3,4,0.9", "line 1 has 5 columns.*header"),
        ("x1,y1,x2,y2\n1,5,2,5,3,4", "line 2 has 6 cells, but the header names 4"),
        ("x1,y1,breadth,tallness\n1,2,3,4", "no known form"),
        ("x1,left,y1,x2,y2\n1,1,2,3,4", "columns 1 and 2 mean the same"),
        ("1;2;1.234;4", "1.234 may have a decimal mark or a thousands separator"),
        ('1,2,"1,234",4', "1,234 may have"),
        ("1.5;2,5;3;4", "2,5 is no number"),
        ("#DIV/0!,2,3,4\n5,6,7,8", "line 1, column 1: expected a number, not '#DIV/0!'"),
        ("name,x,y,w,h\ncat,1,2,3,4\nTotal,1,2,3,4", "line 3 says 'Total'"),
        ("x1_rel,y1_rel,x2_rel,y2_rel\n0,0,500,900", "says shares of the picture, from 0 to 1, but it holds 900"),
        ("Only a title", "no rows of numbers"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not text"),
    ],
    ids=range(15),
)
def test_what_is_wrong_or_ambiguous_is_named(read, content, cause):
    with pytest.raises(InputError, match=f"boxes.csv: .*{cause}"):
        read(content)


def test_a_workbook_or_a_dtype_too_narrow(read):
    with pytest.raises(InputError, match=r"save the sheet as \.csv"):
        read(b"PK\3\4", "boxes.xlsx")
    with pytest.raises(InputError, match="int32"):
        read(CLEAN, dtype="int32")
