"""The demo of the local tier, as a user runs it."""

import re
import subprocess
import sys

import pytest

from tests.support.programs import ROOT


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_demo_loses_a_node_and_only_a_few_steps(tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "examples/lose_a_node.py"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "from other nodes" in done.stdout
    lost, without = re.search(r"Steps lost: (\d+)\D+(\d+)", done.stdout).groups()
    assert int(lost) <= 6 < 80 <= int(without)
    assert "The resumed run equals the uninterrupted one" in done.stdout
    assert not list(tmp_path.iterdir())
