"""Which of another tool's checkpoints a path means."""

import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from asyncckpt import (
    AsyncCheckpointer,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    UsageError,
    list_checkpoints,
    open_checkpoint,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def write(path, value):
    state = {"model": {"weight": torch.full((1, 1), float(value))}}
    if path.suffix:
        torch.save(state, path)
    else:
        dcp.save(state, checkpoint_id=path)


def value_of(checkpoint):
    return checkpoint.read("model/weight").item()


@pytest.mark.parametrize("name", ["step-{}", "global_step{}", "{}", "ckpt_{}.pt"])
def test_a_parent_means_its_highest_number(tmp_path, name):
    for number in (9, 100, 20):
        write(tmp_path / name.format(number), number)
    newest = open_checkpoint(tmp_path)
    assert (value_of(newest), newest.path) == (100, str(tmp_path / name.format(100)))


def test_a_step_is_chosen_among_them(tmp_path):
    for step in (9, 20):
        write(tmp_path / "checkpoint" / f"step-{step}", step)
    assert value_of(open_checkpoint(tmp_path, 9)) == 9
    with pytest.raises(CheckpointNotFoundError, match="no checkpoint of step 10"):
        open_checkpoint(tmp_path, 10)


def test_latest_wins_and_cannot_lead_outside(tmp_path):
    for folder in ("old/step_9", "old/step_20", "other"):
        write(tmp_path / folder, len(folder))
    (tmp_path / "old/latest").write_text("step_9\n")
    assert open_checkpoint(tmp_path / "old").step == 9
    os.symlink(tmp_path / "other", tmp_path / "old/link")
    for tag in ("../other", str(tmp_path / "other"), "step_10", "link"):
        (tmp_path / "old/latest").write_text(tag)
        with pytest.raises(DamagedCheckpointError, match=r"missing|symbolic link"):
            open_checkpoint(tmp_path / "old")


def test_an_unfinished_newest_one_is_not_passed_over(tmp_path):
    for step in (1, 2):
        write(tmp_path / f"step-{step}", step)
    (tmp_path / "step-2/.metadata").unlink()
    with pytest.raises(DamagedCheckpointError, match=r"step-2.*\.metadata"):
        open_checkpoint(tmp_path)
    (tmp_path / "step-3").mkdir()
    with pytest.raises(DamagedCheckpointError, match="step-3 should be the newest"):
        open_checkpoint(tmp_path)


def test_two_series_have_no_newest(tmp_path):
    write(tmp_path / "epoch_1", 1)
    write(tmp_path / "step_500", 2)
    with pytest.raises(UsageError, match="named in different ways"):
        open_checkpoint(tmp_path)


def test_weights_beside_them_are_not_passed_over_in_silence(tmp_path, caplog):
    write(tmp_path / "step_5", 5)
    torch.save({"weight": torch.ones(1, 1)}, tmp_path / "pytorch_model.bin")
    assert value_of(open_checkpoint(tmp_path)) == 5
    assert "also holds weights of its own" in caplog.text
    write(tmp_path / "last.pt", 6)
    with pytest.raises(UsageError, match=r"different ways \(last\.pt"):
        open_checkpoint(tmp_path)


def test_they_are_stale_beside_a_run_of_ours(tmp_path):
    write(tmp_path / "step_5", 5)
    model = nn.Linear(1, 1, bias=False)
    with AsyncCheckpointer({"model": model}, tmp_path / "async-checkpoints") as ours:
        assert (ours.load() or ours.load(tmp_path)).step == 5
        ours.save(6)
    with pytest.raises(CheckpointNotFoundError, match=r"Did you mean .*async-check"):
        open_checkpoint(tmp_path)


def test_retention_never_touches_them(tmp_path):
    write(tmp_path / "step-5", 5)
    with AsyncCheckpointer(
        {"model": nn.Linear(1, 1, False)}, tmp_path, keep_last=1
    ) as c:
        c.load(tmp_path / "step-5")
        for step in (6, 7):
            c.save(step)
    assert [checkpoint.step for checkpoint in list_checkpoints(tmp_path)] == [7]
    assert value_of(open_checkpoint(tmp_path / "step-5")) == 5


def test_another_save_in_its_place_is_not_taken_for_it(tmp_path):
    torch.save({"step": 1, "model": {"weight": torch.ones(1, 1)}}, tmp_path / "a.pt")
    checkpoint = open_checkpoint(tmp_path / "a.pt")
    torch.save({"step": 1, "model": {"weight": torch.zeros(1, 1)}}, tmp_path / "a.pt")
    with pytest.raises(CheckpointNotFoundError, match="replaced"):
        checkpoint.read("model/weight")


def test_a_shard_of_ours_is_not_taken_for_a_file_of_weights(tmp_path):
    with AsyncCheckpointer({"model": nn.Linear(1, 1)}, tmp_path) as checkpointer:
        folder = checkpointer.save(1).result().path
    with pytest.raises(UsageError, match="Give its folder"):
        open_checkpoint(f"{folder}/rank-00000-000.safetensors")


@pytest.mark.parametrize(
    "names",
    [["12345/log.txt"], ["epoch_1/a.png"], ["train.bin", "val.bin"], ["latest"],
     ["a.pt", "b.pt"], ["step-1/rank-00000-000.safetensors"]],
)  # fmt: skip
def test_stray_files_are_no_checkpoint(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("text")
    with pytest.raises(CheckpointNotFoundError):
        open_checkpoint(tmp_path)


def test_a_loops_files_side_by_side_are_one_checkpoint(tmp_path):
    optimizer = torch.optim.Adam((model := nn.Linear(1, 1)).parameters())
    model(torch.ones(1)).backward()
    optimizer.step()
    torch.save(model.state_dict(), tmp_path / "model.pt")
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    assert "optimizer/group_0/param_1/exp_avg" in open_checkpoint(tmp_path).names()


@pytest.mark.parametrize(
    "name",
    ["mp_rank_00_model_states.pt", "pytorch_model-00001-of-00002.bin", "__0_0.distcp"],
)
def test_one_file_of_several_is_not_taken_for_the_whole(tmp_path, name):
    write(tmp_path / name, 1)
    with pytest.raises(UsageError, match="Give its folder"):
        open_checkpoint(tmp_path / name)
