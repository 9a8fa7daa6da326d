import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "lightning_trainer.py"


def losses(folder, steps):
    command = [sys.executable, SCRIPT, "--samples=128", f"--steps={steps}"]
    folder.mkdir(exist_ok=True)
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "val_loss" in done.stdout
    return re.findall(r"step \d+: loss \S+", done.stdout)


@pytest.mark.long
def test_under_lightnings_own_launcher_a_second_run_goes_on_exactly(tmp_path):
    whole = losses(tmp_path / "whole", 11)
    assert len(whole) == 11
    assert losses(tmp_path / "run", 6) + losses(tmp_path / "run", 11) == whole
