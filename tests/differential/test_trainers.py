"""With the mixin, ``Trainer`` and TRL's trainers resume as if they had never stopped.

That is more than they do by themselves, so the oracle is their uninterrupted run.
"""

import os
import warnings

import pytest
import transformers

from tests.differential.trainer_recipes import Recipe, draw, llama
from tests.faults.job import LONG, from_all, on_rank_0
from tests.integrations.trainers import (
    StopAt,
    Stopped,
    outcome,
    remove_step_folders,
    steps_of,
)
from tests.runtime.helpers import logged
from tests.support.ranks import run_ranks

FIRST = int(os.environ.get("ASYNCCKPT_SEED", "0"))
NAMED = {
    "adaptive entropy": Recipe("GRPO", {"use_adaptive_entropy": True}, saved_at=4),
    "inside a generation cycle": Recipe("GRPO", {"num_iterations": 2}, saved_at=3),
    "a reference model that follows": Recipe(
        "DPO", {"sync_ref_model": True, "ref_model_sync_steps": 2}, saved_at=4
    ),
}


def compare(recipe, folder, base):
    plain = recipe.trainer(folder / "plain", base, plain=True, save_strategy="no")
    plain.train()
    expected = outcome(plain)["weights"]
    with logged("WARNING") as warned:
        stopped = recipe.trainer(folder, base, StopAt(recipe.saved_at + 1))
        with pytest.raises(Stopped):
            stopped.train()
        # As on a new machine, only the checkpoint can bring their files back.
        on_rank_0(remove_step_folders, folder)
        resumed = recipe.trainer(folder, base, init_seed=1)
        resumed.train(resume_from_checkpoint=True)
    assert steps_of(resumed).trained[0] == recipe.saved_at + 1
    is_exact = outcome(resumed)["weights"] == expected
    outcomes = from_all((is_exact, warned))
    assert all(each == (True, []) for each in outcomes), outcomes


def sweep(folder, recipes):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    llama().save_pretrained(base := folder / "base")
    from_all(None)
    for name, recipe in recipes.items():
        try:
            compare(recipe, folder / str(name), base)
        except Exception as error:
            error.add_note(f"{name}: {recipe}")
            raise


def test_what_trl_keeps_beside_the_model_comes_back(tmp_path):
    run_ranks(2, sweep, tmp_path, NAMED, timeout=280)


@pytest.mark.timeout(7200)
@pytest.mark.parametrize(("ranks", "count"), [(0, 6), (2, 2)])
def test_a_resumed_trainer_ends_as_the_uninterrupted_one(tmp_path, ranks, count):
    seeds = range(
        FIRST + 1000 * ranks, FIRST + 1000 * ranks + count * (30 if LONG else 1)
    )
    run_ranks(
        ranks, sweep, tmp_path, {seed: draw(seed) for seed in seeds}, timeout=7000
    )
