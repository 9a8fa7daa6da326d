"""Another tool's checkpoints in a run's own folder are not passed over in silence."""

import pytest
from accelerate import Accelerator
from torch import nn

from asyncckpt import AsyncCheckpointer
from tests.runtime.helpers import logged
from tests.support.accelerators import forget_accelerate


@pytest.fixture
def accelerator():
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(nn.Linear(1, 1))
    yield accelerator
    forget_accelerate()


@pytest.mark.parametrize("folder", ["", "checkpoint-500", "checkpoint_0", "step_20"])
def test_a_new_run_says_how_to_go_on_from_them(accelerator, tmp_path, folder):
    accelerator.save_state(tmp_path / folder)
    with logged() as lines, AsyncCheckpointer(accelerator, tmp_path) as checkpointer:
        assert checkpointer.load() is None
        checkpointer.save(1)
        assert checkpointer.load().step == 1
    assert sum("another tool" in line for line in lines) == 1


def test_other_files_draw_no_warning(accelerator, tmp_path):
    (tmp_path / "logs").mkdir()
    (tmp_path / "config.json").touch()
    with logged() as lines:
        assert AsyncCheckpointer(accelerator, tmp_path).load() is None
    assert not lines
