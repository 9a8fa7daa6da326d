"""Which checkpoints are the last N of a run. Each save's weight is its own one-hot."""

import shutil
from pathlib import Path

import pytest
import torch
from msgspec import UNSET

from asyncckpt import (
    AsyncCheckpointer,
    Best,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    LocalTier,
    UsageError,
    export,
    list_checkpoints,
    open_checkpoint,
)
from tests.cli.conftest import cli
from tests.exporting.helpers import rewrite_manifest, tensors_in


def job(run, *saves, resume=False, **options):
    """A save is a step, or a step and the number that tells it from another of that."""
    model = torch.nn.Linear(128, 1, bias=False)
    with AsyncCheckpointer({"model": model}, run, **options) as checkpointer:
        if resume is not False:
            checkpointer.load(resume)
        for save in saves:
            step, mark = save if isinstance(save, tuple) else (save, save)
            model.weight.data.zero_()[0, mark] = 1
            checkpointer.save(step, metadata={"loss": abs(step - 30)}).result()


def marks_in(folder):
    return tensors_in(folder)["weight"][0].nonzero().flatten().tolist()


@pytest.fixture
def run(tmp_path):
    job(tmp_path / "run", 10, 20, 30, 40, keep_best=Best("loss"), keep_last=9)
    return tmp_path / "run"


@pytest.fixture
def last(run):
    def averaged(count, source=run):
        export(source, run.parent / "out", last=count, overwrite=True)
        return marks_in(run.parent / "out")

    return averaged


def test_it_counts_back_from_the_checkpoint_that_is_given(run, last):
    assert [last(1), last(3)] == [[40], [20, 30, 40]]
    third = open_checkpoint(run, 30)
    assert last(2, third) == last(2, third.path) == [20, 30]


def test_it_never_takes_fewer(run, last):
    with pytest.raises(CheckpointNotFoundError, match="only 4: step 40, 30, 20, 10"):
        last(5)
    for wrong in (0, True, "2"):
        with pytest.raises(UsageError, match="last must be"):
            last(wrong)
    with pytest.raises(UsageError, match="counts back from one"):
        last(2, list_checkpoints(run))


def test_a_gap_that_retention_left_draws_a_warning(run, last, caplog):
    job(run, 50, resume=20)
    shutil.rmtree(open_checkpoint(run, 30).path)  # It was rolled back, so is no loss.
    assert last(3) == [10, 20, 50]
    job(run, 60, 70, resume=None)
    shutil.rmtree(open_checkpoint(run, 50).path)
    assert last(2) == [60, 70]
    assert "have been deleted" not in caplog.text
    assert last(3) == [20, 60, 70]
    assert "step 70, 60, 20, and saves between them" in caplog.text


def test_another_jobs_saves_do_not_count(run, last):
    job(run, 15, 45)
    assert last(2) == [15, 45]
    with pytest.raises(CheckpointNotFoundError, match="only 2"):
        last(3)
    job(run, 50, resume=40)
    assert last(3) == [30, 40, 50]


def test_of_a_step_saved_twice_the_later_counts(run, last):
    job(run, (40, 41), resume=None)
    assert last(2) == [30, 41]


def test_steps_that_were_rolled_back_do_not_count(run, last):
    job(run, 50, resume=20)
    assert last(3) == [10, 20, 50]
    job(run, 60, resume=None)
    shutil.rmtree(open_checkpoint(run, 50).path)  # The record outlives that save.
    Path(open_checkpoint(run, 40).path).rename(run / "kept")
    assert last(3) == [10, 20, 60]
    job(run, 70, resume=30)  # back to the first branch
    assert last(4) == [10, 20, 30, 70]


def test_a_roll_back_is_remembered_through_the_local_tier(run, last, tmp_path):
    tier = LocalTier(tmp_path / "tier", every=1, replicas=0)
    model = torch.nn.Linear(128, 1, bias=False)
    with AsyncCheckpointer({"model": model}, run, local=tier) as checkpointer:
        checkpointer.load(20)
        dropped = checkpointer.save(50).result()
        assert checkpointer.maybe_save(51) is None
    with AsyncCheckpointer({"model": model}, run, local=tier) as checkpointer:
        assert checkpointer.load().step == 51
        model.weight.data.zero_()[0, 60] = 1
        checkpointer.save(60)
    shutil.rmtree(dropped.path)
    assert last(3) == [10, 20, 60]


def test_without_a_record_falling_steps_show_a_roll_back(run, last):
    job(run, 25, (30, 31), resume=20)
    for checkpoint in list_checkpoints(run):
        rewrite_manifest(checkpoint, lambda _: {"abandoned": UNSET})
    assert last(4) == [10, 20, 25, 31]


def test_a_damaged_one_is_not_passed_over(run, last):
    Path(open_checkpoint(run, 20).path, "manifest.json").write_text("{}")
    assert last(2) == [30, 40]
    with pytest.raises(DamagedCheckpointError, match="step-00000020"):
        last(3)


def test_another_tools_series(tmp_path, last, caplog):
    (run := tmp_path / "theirs").mkdir()
    for step in (8, 9, 10, 100):
        state = {"weight": torch.eye(128)[[step]], "count": torch.tensor(step)}
        torch.save(state, run / f"ckpt_{step}.pt")  # which records no step
    (run / "log_50.txt").touch()
    assert last(3, run / "ckpt_10.pt") == [8, 9, 10]
    assert tensors_in(tmp_path / "out")["count"] == 10
    assert "have been deleted" not in caplog.text
    assert last(3, run) == [9, 10, 100]
    assert "have been deleted" in caplog.text
    with pytest.raises(CheckpointNotFoundError, match="only 4"):
        last(5, run)


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        ("--last 2", [30, 40]),
        ("--step 40 --step 10", [10, 40]),
        ("--step best --last 2", [20, 30]),
    ],
)
def test_the_command(run, tmp_path, arguments, steps):
    done = cli("export", run, tmp_path / "out", *arguments.split(), "--json")
    assert marks_in(tmp_path / "out") == [s["step"] for s in done.json["sources"]]
    assert (marks_in(tmp_path / "out"), done.json["step"]) == (steps, steps[-1])


def test_the_commands_words_and_refusals(run, tmp_path):
    out = tmp_path / "out"
    assert cli("export", run, out, "--last", 5).code == 3
    assert cli("export", run, out, "--step", 30, "--step", "best").code == 2
    assert "of the mean of steps 30, 40 to" in cli("export", run, out, "--last", 2).out
