"""The benchmarks run, and notice wrong outputs. Nothing here looks at a time."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support.common import ROOT

pytestmark = pytest.mark.heavy


def benchmark(module, *arguments):
    return subprocess.run([sys.executable, "-m", module, *arguments], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.exhaustive
def test_compare_runs_the_other_checkout_and_goes_on_past_a_row_that_differs(tmp_path):
    for folder in ("clflow", "kernels", "pipelines"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    preset = tmp_path / "pipelines" / "camera_nv12.json"
    described = json.loads(preset.read_text())
    next(stage for stage in described["stages"] if stage["op"] == "letterbox")["fill"] = 0
    preset.write_text(json.dumps(described))
    done = benchmark("benchmarks.compare", tmp_path, "--rounds", "1", "--only", "run (camera_nv12 from 1080|imagenet)")
    assert "FAILED: run camera_nv12 from 1080x1920: the two outputs differ" in done.stdout, done.stderr
    assert "run imagenet from 1080x1920" in done.stdout and "and 1 failed" in done.stdout
    assert done.returncode == 1


@pytest.mark.parametrize("suite", [pytest.param("^cameras", marks=pytest.mark.exhaustive), "new_sizes"])
def test_a_quick_run_fills_its_table(suite):
    done = benchmark("benchmarks", "--quick", "--only", suite)
    assert "camera_nv12" in done.stdout and "  took " in done.stdout and "FAILED" not in done.stdout, done.stderr


def test_results_in_another_folder_leave_the_manual_alone(tmp_path, monkeypatch):
    from benchmarks.harness import report

    page = tmp_path / "performance.md"
    page.write_text(text := "<!-- results -->\nkept\n<!-- end of results -->\n")
    monkeypatch.setattr(report, "DOCS", tmp_path)
    shutil.copy(next(report.RESULTS.glob("*.json")), tmp_path)
    report.write(tmp_path)
    assert "Permutes" in (tmp_path / "README.md").read_text("utf-8")
    assert page.read_text() == text


@pytest.mark.parametrize(("itemsize", "marked", "count"), [(1, [0, 31], 1), (1, [31, 32, 69], 3), (8, [3, 4, 5], 2)])
def test_sectors_are_counted_once_each(itemsize, marked, count):
    from benchmarks.suites.blits import sectors

    assert sectors(np.isin(np.arange(70), marked), itemsize) == count
