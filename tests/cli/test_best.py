"""``--step best``, and ``open_checkpoint(path, "best")``."""

import shutil

import pytest
import torch

from asyncckpt import (
    AsyncCheckpointer,
    Best,
    CheckpointNotFoundError,
    UsageError,
    open_checkpoint,
)
from tests.cli.conftest import cli, folder_of
from tests.load.test_read_state import Holder


def job(run, scores, *, resume=False, **options):
    model = torch.nn.Linear(2, 2)
    with AsyncCheckpointer({"model": model}, run, **options) as checkpointer:
        if resume:
            checkpointer.load()
        for step, score in scores.items():
            model.bias.data.fill_(torch.nan if score == 99 else step)
            checkpointer.save(step, metadata={} if score is None else {"acc": score})


@pytest.fixture
def run(tmp_path):
    scores = {1: 0.2, 2: 0.9, 3: 0.1, 4: 99, 5: None}
    job(tmp_path / "run", scores, keep_best=Best("acc", "max"), keep_last=9)
    return tmp_path / "run"


def test_every_command_takes_it(run, tmp_path):
    handle = AsyncCheckpointer({"model": torch.nn.Linear(2, 2)}, run)
    assert handle.load(Best("acc", "max")).step == 2  # Step 4 has diverged.
    best = ("--step", "best", "--json")
    assert cli("inspect", run, *best).json["step"] == 2
    assert [each["step"] for each in cli("verify", run, *best).json] == [2]
    assert cli("export", run, tmp_path / "out", *best).json["step"] == 2
    assert cli("copy", run, tmp_path / "copy", *best).json["step"] == 2
    assert cli("diff", run, tmp_path / "copy", *best).json["equal"]
    report = cli("diff", run, "--step", 1, *best).json
    assert (report["first"]["step"], report["second"]["step"]) == (1, 2)


@pytest.mark.parametrize("step", ["worst", "-1", "1.5"])
def test_any_other_word_is_wrong_usage(run, step):
    done = cli("inspect", run, "--step", step)
    assert (done.code, "or best" in done.err) == (2, True)
    with pytest.raises(UsageError, match="if not 'best'"):
        open_checkpoint(run, step)


def test_the_latest_rule_of_the_latest_job_counts(run):
    assert open_checkpoint(run, Best("acc", "min")).step == 3
    job(run, {6: 0.5}, resume=True)
    assert open_checkpoint(run, "best").step == 2
    job(run, {7: 0.5}, resume=True, keep_best=Best("acc"), keep_last=9)
    assert open_checkpoint(run, "best").step == 3
    job(run, {1: 0.7, 2: 0.6}, keep_best=Best("acc"))
    assert open_checkpoint(run, "best").metadata == {"acc": 0.6}


def test_a_run_without_a_rule_says_what_to_do(run):
    job(run, {1: 0.5})  # The earlier job's rule is not this one's.
    done = cli("inspect", run, "--step", "best")
    assert done.code == 3
    assert all(text in done.err for text in ("keep_best", "asyncckpt ls", "'acc'"))


def test_among_copies_a_better_one_is_named(run, tmp_path, caplog):
    for step in (2, 3):
        cli("copy", run, tmp_path / "copies", "--step", step)
    assert open_checkpoint(tmp_path / "copies", "best").step == 3
    assert "Step 2 has a better acc" in caplog.text


def test_one_checkpoint_is_not_its_own_best(run):
    with pytest.raises(UsageError, match="give the run's folder"):
        open_checkpoint(folder_of(run, 3), "best")


def test_another_tool_records_none(tmp_path):
    torch.save({"w": torch.ones(1)}, tmp_path / "ckpt_1.pt")
    with pytest.raises(CheckpointNotFoundError, match="Another tool"):
        open_checkpoint(tmp_path, "best")


def test_a_programs_own_trainer_is_not_taken_for_the_mixin(tmp_path):
    objects = {"trainer": Holder({"best": {"step": 1}})}
    with AsyncCheckpointer(objects, tmp_path, keep_best=Best("loss")) as checkpointer:
        checkpointer.save(2, metadata={"loss": 0.1})
    assert open_checkpoint(tmp_path, "best").step == 2


def test_a_trainers_best_that_was_deleted(tmp_path):
    class Progress(Holder):
        """Has the name of the mixin's."""

    progress = Progress({"best": {"step": 1}})
    with AsyncCheckpointer({"trainer": progress}, tmp_path) as checkpointer:
        checkpointer.save(1, metadata={"best_at_step_1": 5.0})
        checkpointer.save(2)
    assert open_checkpoint(tmp_path, "best").step == 1
    shutil.rmtree(folder_of(tmp_path, 1))
    with pytest.raises(CheckpointNotFoundError, match="of step 1, is not among"):
        open_checkpoint(tmp_path, "best")
