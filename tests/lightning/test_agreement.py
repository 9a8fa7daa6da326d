"""Ranks decide alike where each sees something else."""

import random

import numpy as np
import pytest
import torch
from lightning.pytorch.strategies import FSDPStrategy
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from asyncckpt.integrations.lightning import AsyncCheckpoint
from tests.lightning import layouts
from tests.lightning.jobs import (
    make_trainer,
    module_class,
)
from tests.lightning.scenes import Estimating, Manual
from tests.lightning.test_load_hooks import read_every_weight
from tests.lightning.test_options import steps
from tests.support.ranks import run_ranks


def validate_with_a_hook_that_reads(folder, layout):
    layouts.run(layout, max_epochs=1, callbacks=[AsyncCheckpoint(folder)])
    given = {"seed": 1, "ckpt_path": folder}
    plain = layouts.run(
        layout, "validate", callbacks=[AsyncCheckpoint(folder)], **given
    )
    module_class(layouts.PACKAGES[0]).on_load_checkpoint = (  # in this rank only
        lambda _, checkpoint: read_every_weight(checkpoint)
    )
    hooked = layouts.run(
        layout, "validate", callbacks=[AsyncCheckpoint(folder)], **given
    )
    return plain.result, hooked.result


@pytest.mark.parametrize("layout", ["fsdp2"])
def test_a_hook_that_only_reads_works_when_sharded(tmp_path, layout):
    for plain, hooked in run_ranks(
        2, validate_with_a_hook_that_reads, tmp_path, layout
    ):
        assert plain == hooked


def launch_with_a_download(folder, max_steps):
    class Downloading(Estimating):
        def prepare_data(self):  # Lightning calls it on rank 0 only.
            if not (folder / "cache").exists():
                (folder / "cache").write_text(str(random.random()))

    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    trainer = make_trainer(
        devices=2,
        strategy="ddp",
        max_steps=max_steps,
        callbacks=[AsyncCheckpoint(folder / "run", every=1)],
    )
    trainer.fit(Downloading())
    return trainer.global_step


def test_all_ranks_agree_on_building_the_loader_again(tmp_path):
    assert list(run_ranks(2, launch_with_a_download, tmp_path, 2)) == [2, 2]
    ends = run_ranks(2, launch_with_a_download, tmp_path, 4, timeout=60)
    assert list(ends) == [4, 4]


def step_a_small_weight_seldom(folder):
    class Gated(Manual):
        def configure_optimizers(self):
            named = list(self.trainer.model.named_parameters())
            return (
                torch.optim.AdamW([p for n, p in named if not n.endswith("gate")]),
                torch.optim.AdamW([p for n, p in named if n.endswith("gate")]),
            )

    class Inner(FSDPStrategy):
        """FSDP allows a backward pass in its forward only if the root holds nothing."""

        def _setup_model(self, model):
            options = {"use_orig_params": True, "device_id": torch.device("cpu")}
            policy = ModuleWrapPolicy([type(model.net)])
            return FullyShardedDataParallel(model, auto_wrap_policy=policy, **options)

    torch.manual_seed(0)
    callback = AsyncCheckpoint(folder, every=1, timeout=15, arrival_timeout=15)
    options = {"strategy": Inner(), "devices": 2, "max_epochs": 1}
    make_trainer(callbacks=[callback], **options).fit(Gated(samples=16))


def test_all_ranks_agree_on_pending_gradients_under_fsdp(tmp_path):
    run_ranks(2, step_a_small_weight_seldom, tmp_path, timeout=90)
    assert steps(tmp_path) == [3, 6]
