"""Wherever ``state_dict`` and ``load_state_dict`` resume a job exactly, so do we."""

import io
import logging
import os
import warnings
from collections import Counter

import pytest
import torch

from asyncckpt import AsyncCheckpointer
from tests.differential.recipes import STEPS, Job, draw
from tests.faults.job import LONG, from_all
from tests.runtime.helpers import logged
from tests.support.ranks import run_ranks
from tests.support.versions import is_older

# Another first seed gives other jobs.
FIRST = int(os.environ.get("ASYNCCKPT_SEED", "0"))
# Under FSDP these say that some of a module's own code could not run.
NEEDS_WHOLE_WEIGHTS = "needs whole weights"


def resumed_job(recipe, save, load):
    """Save in mid-run. Return what followed, and what follows a load."""
    job = Job(recipe, seed=0)
    job.train(0, recipe.saved_at)
    save(job)
    expected = job.train(recipe.saved_at, STEPS)
    if not recipe.rolled_back:
        job = Job(recipe, seed=1)
    load(job)
    return expected, job.train(recipe.saved_at, STEPS)


def by_torch(recipe):
    """The uninterrupted run, if torch resumes it exactly."""
    file = io.BytesIO()

    def save(job):
        random = torch.get_rng_state()
        torch.save([{k: v.state_dict() for k, v in job.source.items()}, random], file)

    def load(job):
        states, random = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        for name, state in states.items():
            job.source[name].load_state_dict(state)
        torch.set_rng_state(random)

    try:
        expected, resumed = resumed_job(recipe, save, load)
    except Exception:  # Some recipes cannot train, or be saved.
        expected, resumed = None, []
    return expected if all(from_all(expected == resumed)) else None


def by_us(recipe, path):
    def save(job):
        checkpointer = AsyncCheckpointer(job.source, path, overlap=recipe.overlap)
        pending.append(checkpointer.save(recipe.saved_at))

    def load(job):
        pending[0].result()
        with AsyncCheckpointer(job.source, path) as checkpointer:
            said.extend(checkpointer.load().notes)

    pending = []
    with logged(logging.WARNING) as said:
        went_on, resumed = resumed_job(recipe, save, load)
    return went_on, resumed, said


def compare(recipe, path):
    if (expected := by_torch(recipe)) is None:
        return "torch fails"
    went_on, resumed, said = by_us(recipe, path)
    assert went_on == expected, "the save changed the run"
    if any(NEEDS_WHOLE_WEIGHTS in line for lines in from_all(said) for line in lines):
        assert recipe.strategy == "fsdp2"
        return "exact" if all(from_all(resumed == expected)) else "warned"
    assert resumed == expected
    # A checkpointer that is built late cannot tell what such a rate began at.
    is_unknown = (recipe.optimizer, recipe.scheduler) == ("tensor rate", "plateau")
    if not (is_unknown or any(name == "freeze" for _, name in recipe.changes)):
        idle = [line for line in said if "non-finite" not in line]
        # On torch 2.9, a tensor rate can draw a needless note after a roll-back.
        is_excused = recipe.optimizer == "tensor rate" and is_older("torch", "2.10")
        assert not idle or (is_excused and recipe.rolled_back), idle
    return "exact"


def sweep(folder, strategy, count):
    warnings.simplefilter("ignore")
    outcomes = Counter()
    for seed in range(FIRST, FIRST + count):
        recipe = draw(seed, strategy)
        try:
            outcomes[compare(recipe, folder / str(seed))] += 1
        except Exception as error:
            error.add_note(f"seed {seed}: {recipe}")
            raise
    return outcomes


@pytest.mark.timeout(7200)
@pytest.mark.parametrize(
    ("strategy", "ranks", "count"),
    [("plain", 0, 100), ("ddp", 2, 20), ("fsdp2", 2, 12)],
)
def test_we_are_exact_wherever_torch_is(tmp_path, strategy, ranks, count):
    count *= 50 if LONG else 1
    outcomes = run_ranks(ranks, sweep, tmp_path, strategy, count, timeout=7000)[0]
    print(strategy, dict(outcomes))
    assert outcomes["exact"] > count / 2
