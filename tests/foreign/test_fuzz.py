"""However another tool's checkpoint is damaged, we give a value or our own error."""

import shutil
from pathlib import Path

import pytest

from tests.foreign import fuzzing

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.mark.parametrize(
    "rounds",
    [40, pytest.param(6000, marks=[pytest.mark.long, pytest.mark.timeout(900)])],
)
def test_damaged_checkpoints_give_a_value_or_our_error(rounds, tmp_path):
    seeds = ["deepspeed/*/zero*/global_step3", "dcp/*/dcp", "dcp/*/save_state"]
    for folder in (each for pattern in seeds for each in FIXTURES.glob(pattern)):
        shutil.copytree(folder, tmp_path / "-".join(folder.parts[-3:]))
    counts = fuzzing.run("tests.foreign.fuzzing_folders", tmp_path, 0, rounds)
    assert min(counts["value"], counts["DamagedCheckpointError"]) > rounds / 10
