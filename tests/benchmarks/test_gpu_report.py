"""``make gpu-report`` runs on a CPU too, so that it works when a GPU is at hand."""

import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from benchmarks.gpu import resume
from benchmarks.gpu.contenders import CONTENDERS
from benchmarks.gpu.pinned import Pinned
from benchmarks.gpu.report import Report
from benchmarks.gpu.runner import Runner
from benchmarks.gpu.sizes import SIZES
from tests.support.programs import ROOT


@pytest.mark.long
@pytest.mark.timeout(600)
def test_every_part_passes_and_is_in_the_report(tmp_path):
    report = tmp_path / "report.md"
    arguments = f"ARGS=--size tiny --seconds 900 --out {report} --scratch {tmp_path}"
    ended = subprocess.run(
        ["make", "gpu-report", f"PYTHON={sys.executable}", arguments],
        cwd=ROOT,
        env=os.environ | {"PIP_NO_INDEX": "1"},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    text = report.read_text()
    assert all(f"- passed {case}\n" in text for case in resume.CASES)
    assert all(f"\n| {name} |" in text for name in CONTENDERS)
    assert "rehearsal" in text
    assert os.listdir(tmp_path) == ["report.md"]


def test_pinned_memory_is_the_most_that_was_registered_at_once():
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, nbytes, flags: int(nbytes > 50),
        cudaHostUnregister=lambda address: 0,
    )
    pinned = Pinned()
    with pinned.watching(runtime):
        errors = [runtime.cudaHostRegister(n, n, 0) for n in (10, 20, 99)]
        runtime.cudaHostUnregister(20)
        runtime.cudaHostRegister(5, 5, 0)
    assert (errors, pinned.peak) == ([0, 0, 1], 30)


def test_it_goes_on_past_a_failure_and_says_what_it_had_no_time_for(tmp_path):
    report = Report(tmp_path / "report.md", SIZES["tiny"])
    runner = Runner(report, SIZES["tiny"], str(tmp_path), "")
    later = time.monotonic() + 60
    runner.run("Parts", "dies", lambda launch, _: launch(0, os._exit, 3), later, 60)
    runner.run("Parts", "late", lambda launch, _: launch(0, str), 0, 60)
    runner.run("Parts", "works", lambda launch, _: launch(0, str, 7)[0], later, 60)
    assert (tmp_path / "report.md").read_text().splitlines()[6:9] == [
        "- FAILED dies: rank 0 died",
        "- NOT RUN late: no time was left",
        "- passed works: 7",
    ]
