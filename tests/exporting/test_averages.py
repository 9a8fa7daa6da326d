"""Averaged weights as the model, against ``copy_to`` and ``save_pretrained``."""

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from asyncckpt import AsyncCheckpointer, export
from tests.exporting.helpers import assert_same_files, moe, scramble, tensors_in
from tests.exporting.test_diffusers import unet
from tests.exporting.test_files import Odd


def save(objects, run):
    with AsyncCheckpointer(objects, run) as checkpointer:
        return checkpointer.save(1).result()


def averaged(model):
    average = AveragedModel(model)
    for _ in range(3):
        average.update_parameters(scramble(model))
    return average


@pytest.mark.parametrize("build", [lambda: moe(tie_word_embeddings=True), unet])
def test_an_averaged_model_exports_as_the_model_in_it(build, tmp_path):
    average = averaged(model := build())
    checkpoint = save({"model": model, "swa": average}, tmp_path / "run")
    export(checkpoint, tmp_path / "ours", model="swa", original_format=True)
    average.module.save_pretrained(tmp_path / "theirs")
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")


def test_an_averaged_plain_module_keeps_its_buffers_and_extra_state(tmp_path):
    average = averaged(Odd())
    export(save({"swa": average}, tmp_path / "run"), tmp_path / "out", model="swa")
    expected = dict(average.module.state_dict())
    torch.testing.assert_close(tensors_in(tmp_path / "out"), expected, rtol=0, atol=0)
    average.head = nn.Linear(2, 2)
    export(save({"swa": average}, tmp_path / "more"), tmp_path / "all", model="swa")
    assert tensors_in(tmp_path / "all").keys() == average.state_dict().keys()
