"""What docs/recipes.md gives in place of tools that look for ``checkpoint-N``."""

import json
import re
import shutil

import pytest
import torch
from transformers import GPT2LMHeadModel
from transformers.trainer_utils import get_last_checkpoint

import asyncckpt
from tests.cli.conftest import cli
from tests.integrations.trainers import make_trainer
from tests.release.test_docs import ROOT, python_blocks


def test_each_replacement_does_what_the_page_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = make_trainer(tmp_path / "out", max_steps=6, save_total_limit=2)
    trainer.train()
    run, head = trainer.checkpointer.path, trainer.model.lm_head.weight
    assert get_last_checkpoint(tmp_path / "out") is None
    assert trainer.has_checkpoint()

    def is_last(folder):
        return torch.equal(GPT2LMHeadModel.from_pretrained(folder).lm_head.weight, head)

    assert cli("export", run, "step-6", "--step", 6).code == 0
    assert is_last("step-6")
    for _ in range(2):
        assert cli("copy", run, "mirror").code == 0
    assert [each.step for each in asyncckpt.list_checkpoints("mirror")] == [6]

    evaluated = []
    names = {name: getattr(asyncckpt, name) for name in asyncckpt.__all__}
    names |= {"run": run, "seen": set(), "json": json}
    names["evaluate"] = lambda folder, step: evaluated.append((step, is_last(folder)))
    for _ in range(2):
        exec(python_blocks("docs/recipes.md")[-1], names)
    assert evaluated == [(4, False), (6, True)]

    reader = re.search("`(json.loads.*?)`", (ROOT / "docs/recipes.md").read_text())[1]
    state = eval(reader.replace("500", "4"), names)
    assert state["log_history"] == trainer.state.log_history[:4]

    pruned = asyncckpt.list_checkpoints(run)[0]
    shutil.rmtree(pruned.path)
    with pytest.raises(asyncckpt.CheckpointNotFoundError):
        asyncckpt.export(pruned, "model", overwrite=True)
