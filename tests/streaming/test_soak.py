"""A short soak. `python -m benchmarks.soaks.runs` runs long ones."""

import subprocess
import sys

import pytest

from tests.support.common import ROOT

pytest.importorskip("psutil")
from benchmarks.soaks import runs as soak


def test_a_short_soak_is_right_and_flat():
    command = [sys.executable, "-m", "benchmarks.soaks.runs", "--frames", "10000"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout


def test_the_soak_notices_a_leak():
    flat = dict.fromkeys(soak.ALLOWED, 100_000)
    assert soak.growth([flat] * 20) == []
    assert soak.growth([flat | {"rss_kb": 100_000 + 1000 * step} for step in range(20)]) == [
        "rss_kb grew from 107,000 to 117,000"
    ]
