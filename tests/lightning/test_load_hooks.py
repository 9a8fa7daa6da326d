"""What the checkpoint hooks read and change of the weights."""

import torch
from lightning.pytorch import callbacks

from asyncckpt.integrations.lightning import AsyncCheckpoint
from tests.lightning.jobs import (
    make_trainer,
    module_class,
    our_warnings,
    weights,
)
from tests.lightning.test_options import fit, scripted

Module = module_class()


def evaluate(module, run):
    trainer = make_trainer(callbacks=[AsyncCheckpoint(run)])
    trainer.test(module, ckpt_path=run, verbose=False)


def read_every_weight(checkpoint):
    assert all(each.isfinite().all() for each in checkpoint["state_dict"].values())


def test_a_hook_that_only_reads_does_not_replace_the_average(tmp_path):
    class Reading(scripted({})):
        def on_load_checkpoint(self, checkpoint):
            read_every_weight(checkpoint)

    average = callbacks.EMAWeightAveraging(decay=0.8, use_buffers=False)
    trained = fit(tmp_path, Reading, others=[average])
    fresh = Reading()
    evaluate(fresh, tmp_path)
    assert fresh.tested == weights(trained)


def test_fit_warns_of_a_weight_that_a_hook_changed_in_place(tmp_path):
    class Shrinking(Module):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["net.pos.weight"] *= 0.5

    fit(tmp_path, Shrinking, trainer={"max_epochs": 1})
    with our_warnings() as warned:
        fit(tmp_path, Shrinking, trainer={"max_epochs": 2})
    assert ["['state_dict']" in each for each in warned] == [True]


def test_evaluation_takes_a_hooks_change_to_the_average(tmp_path):
    class Doubling(scripted({})):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["net.pos.weight"].data.mul_(2)

    average = callbacks.EMAWeightAveraging(decay=0.8, use_buffers=False)
    trained, fresh = fit(tmp_path, Doubling, others=[average]), Doubling()
    evaluate(fresh, tmp_path)
    assert torch.equal(fresh.net.pos.weight, 2 * trained.net.pos.weight)


def test_evaluation_takes_a_weight_that_a_save_hook_put_in_anothers_place(tmp_path):
    class Swapping(scripted({})):
        def __init__(self):
            super().__init__()
            self.register_buffer("shadow", torch.ones_like(self.net.pos.weight))

        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"]["net.pos.weight"] = self.shadow

    trained, fresh = fit(tmp_path, Swapping), Swapping()
    evaluate(fresh, tmp_path)
    assert torch.equal(fresh.net.pos.weight, trained.shadow)
