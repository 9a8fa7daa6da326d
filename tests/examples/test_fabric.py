import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "fabric_fsdp.py"


def losses(folder):
    command = [sys.executable, SCRIPT, "--samples=64", "--save-every=7"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return re.findall(r"step \d+: loss \S+", done.stdout)


@pytest.mark.long
def test_a_second_run_resumes_in_the_second_epoch_with_the_same_losses(tmp_path):
    whole = losses(tmp_path)
    assert len(whole) == 12
    assert losses(tmp_path) == whole[7:]
