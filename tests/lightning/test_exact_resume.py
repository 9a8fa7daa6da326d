"""From each of its checkpoints, a job does just what the uninterrupted one did."""

import os

import pytest
import torch

from asyncckpt import list_checkpoints
from asyncckpt.integrations.lightning import AsyncCheckpoint
from tests.lightning.jobs import make_trainer, our_warnings, weights
from tests.lightning.scenes import SCENES

LONG = bool(os.environ.get("ASYNCCKPT_LONG"))
# Lightning opens all iterators at once, before the first epoch's hooks, and twice for a
# new loader. The callback opens each once, as its first batch is read.
OTHER_DRAWS = (
    "epoch_start_that_sets_what_nobody_saves",
    "data_module_that_counts_its_loaders",
    "counted_loaders_and_estimated_steps",
    "loader_built_anew_at_random",
    "loader_that_runs_out_first",
    "loaders_that_cycle",
    "stream_beside_a_loader_that_cycles",
)


def fit(name, seed, callback=None, ckpt_path=None):
    torch.manual_seed(seed)
    module, options, arguments = SCENES[name]()
    options["callbacks"] = options.get("callbacks", []) + [callback] * bool(callback)
    make_trainer(**options).fit(module, ckpt_path=ckpt_path, **arguments)
    return module


@pytest.mark.parametrize("name", SCENES)
def test_a_resume_is_exact(name, tmp_path):
    ends = {}

    class Watched(AsyncCheckpoint):
        def on_save_checkpoint(self, trainer, module, checkpoint):
            ends[len(ends)] = len(module.trace)

    with our_warnings() as warned:
        whole = fit(name, 0, Watched(tmp_path / "whole", every=1))
    assert not warned
    if name not in OTHER_DRAWS:
        plain = fit(name, 0)
        assert (whole.trace, weights(whole)) == (plain.trace, weights(plain))

    checkpoints = list(enumerate(list_checkpoints(tmp_path / "whole")))
    assert len(checkpoints) == len(ends) > 3
    for number, checkpoint in checkpoints if LONG else _some(checkpoints):
        callback = AsyncCheckpoint(tmp_path / str(number), every=1000)
        with our_warnings() as warned:
            resumed = fit(name, 1, callback, checkpoint.path)
        assert weights(resumed) == weights(whole), number
        if number < len(checkpoints) - 1:
            assert (resumed.trace, warned) == (whole.trace[ends[number] :], []), number
        else:
            assert not resumed.trace
            assert "trains no further" in "".join(warned)


def _some(checkpoints):
    """The second epoch's beginning and middle, and the job's end."""
    first = next(n for n, each in checkpoints if each.metadata["epoch"])
    return [checkpoints[n] for n in sorted({first, first + 1, len(checkpoints) - 1})]
