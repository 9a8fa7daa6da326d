"""Damage is always found, is passed over on all ranks alike, and is named."""

import itertools
import os
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from asyncckpt import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    MismatchError,
    list_checkpoints,
    open_checkpoint,
)
from asyncckpt.storage import Storage
from tests.faults.job import (
    LONG,
    Job,
    contents_of,
    copy_run,
    from_all,
    on_rank_0,
    outcome_of,
)
from tests.support.ranks import run_ranks


def flip(file, at=None):
    data = bytearray(file.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    file.write_bytes(data)


def cut(file):
    os.truncate(file, file.stat().st_size - 1)


def empty(file):
    os.truncate(file, 0)


def swap(one, other):
    data = one.read_bytes()
    one.write_bytes(other.read_bytes())
    other.write_bytes(data)


def harms(name, files):
    """Each takes the folder. Files change places with the next one of their kind."""
    for harm in (flip, cut, Path.unlink, *([empty] if LONG else [])):
        yield harm.__name__, lambda folder, harm=harm: harm(folder / name)
    later = [f for f in files if f > name and Path(f).suffix == Path(name).suffix]
    if later:
        yield "swap", lambda folder: swap(folder / name, folder / later[0])


def damage_each_file(folder):
    job, numbers, kinds = Job(hooks=True), itertools.count(), set()
    _, newest = map(Path, job.run(folder / "sound", [1, 2]))
    files = sorted(contents_of(newest))
    for name in files:
        for how, harm in harms(name, files):
            run = copy_run(folder / "sound", folder / str(next(numbers)))
            on_rank_0(harm, run / newest.name)
            loaded, by_step = job.load(run), job.load(run, 2)
            assert from_all(loaded.step) == from_all(1), (name, how, loaded)
            verified = on_rank_0(verdict_on, run)
            if (name, how) == ("manifest.json", "unlink"):  # then it does not exist
                assert isinstance(by_step, CheckpointNotFoundError)
                assert verified == "CheckpointNotFoundError"
                continue
            assert isinstance(by_step, DamagedCheckpointError), (name, how)
            assert verified == "DamagedCheckpointError", (name, how)
            assert newest.name in loaded.notes[0]
            if how != "swap":
                assert Path(name).stem in loaded.notes[0]
            kinds.add((name.split("-")[0] + Path(name).suffix, how))
    return kinds


def verdict_on(run):
    return type(outcome_of(lambda: open_checkpoint(run, 2).verify())).__name__


@pytest.mark.parametrize("ranks", [2, 3] if LONG else [2])
def test_all_ranks_pass_over_any_damage_to_any_file(tmp_path, ranks):
    kinds = run_ranks(ranks, damage_each_file, tmp_path, timeout=280)[0]
    assert kinds >= set(
        itertools.product(
            ["rank.safetensors", "rank.json", "hooks/rank.txt"],
            ["flip", "cut", "unlink", "swap"],
        )
    )


def test_no_bit_can_flip_unnoticed(job, tmp_path):
    (folder,) = map(Path, job.run(tmp_path, [1]))
    for file in sorted(folder.iterdir()):
        size = file.stat().st_size
        places = random.Random(0).sample(range(size), 300 if LONG else 6)
        for at in (0, 8, 14, size - 1, *places):
            flip(file, at)
            assert isinstance(job.load(tmp_path), DamagedCheckpointError), (file, at)
            flip(file, at)
    assert job.load(tmp_path).step == 1


def test_damage_late_in_a_large_file_is_found_by_every_reader(tmp_path):
    job = Job(width=1100)
    (folder,) = job.run(tmp_path, [1])
    checkpoint = open_checkpoint(folder)
    for file in Path(folder).glob("*.safetensors"):
        if file.stat().st_size > 4 << 20:
            flip(file, -1)
    assert isinstance(job.load(tmp_path), DamagedCheckpointError)
    assert isinstance(outcome_of(checkpoint.verify), DamagedCheckpointError)
    read = outcome_of(checkpoint.read, "model/0.weight")
    assert isinstance(read, DamagedCheckpointError)
    assert torch.equal(checkpoint.read("notes/t"), torch.full((3,), 1))


def test_files_of_two_checkpoints_cannot_be_mixed(job, tmp_path):
    _, second, third = map(Path, job.run(tmp_path, [1, 2, 3]))
    for name in sorted(os.listdir(third)):
        if (second / name).read_bytes() != (third / name).read_bytes():
            swap(second / name, third / name)
            assert job.load(tmp_path).step == 1
            swap(second / name, third / name)


def test_verify_finds_bytes_added_to_a_file(job, tmp_path):
    (folder,) = map(Path, job.run(tmp_path, [1]))
    for file in folder.iterdir():
        file.write_bytes(file.read_bytes() + b" ")
        with pytest.raises(DamagedCheckpointError, match=file.stem):
            open_checkpoint(tmp_path).verify()
        cut(file)


def test_the_fallback_is_logged_and_goes_as_far_back_as_it_must(job, tmp_path, caplog):
    _, second, third = map(Path, job.run(tmp_path, [1, 2, 3]))
    flip(second / "rank-00000.json")
    flip(third / "manifest.json")
    loaded = job.load(tmp_path)
    assert loaded.step == 1
    warnings = [r.message for r in caplog.records if r.levelname == "WARNING"]
    for number, folder in enumerate([third, second]):
        assert f"{folder} is damaged" in warnings[number]
        assert f"{folder} is damaged" in loaded.notes[number]
    assert [checkpoint.step for checkpoint in list_checkpoints(tmp_path)] == [1, 2]
    assert isinstance(job.load(tmp_path, third), DamagedCheckpointError)


@pytest.mark.parametrize("renamed", [False, True])
@pytest.mark.parametrize("pattern", ["manifest.json", "*.safetensors"])
def test_a_run_in_which_all_is_damaged_is_no_fresh_start(
    job, tmp_path, pattern, renamed
):
    for folder in map(Path, job.run(tmp_path, [1, 2])):
        for file in folder.glob(pattern):
            empty(file)
        if renamed:
            folder.rename(f"{folder}.kept")
    error = job.load(tmp_path)
    assert isinstance(error, DamagedCheckpointError)
    assert "Every checkpoint" in str(error)


def test_a_run_without_a_commit_is_a_fresh_start(job, tmp_path):
    assert job.load(tmp_path / "absent") is None
    assert not (tmp_path / "absent").exists()
    (folder,) = job.run(tmp_path, [1])
    Path(folder, "manifest.json").unlink()
    assert job.load(tmp_path) is None
    for error in job.load(tmp_path, folder), job.load(folder):
        assert isinstance(error, CheckpointNotFoundError)
        assert "never committed" in str(error)
    assert isinstance(job.load(tmp_path / "new", tmp_path), CheckpointNotFoundError)


def test_a_mismatch_is_no_reason_to_fall_back(job, tmp_path):
    job.run(tmp_path, [1])
    Job(width=8).run(tmp_path, [2])
    assert isinstance(job.load(tmp_path), MismatchError)


def before_reading(name, action):
    """Runs ``action`` once, just before a file whose name ends so is read."""
    read, actions = Storage.read, [action]

    def late_read(storage, file, limit):
        if file.endswith(name) and actions:
            actions.pop()()
        return read(storage, file, limit)

    return mock.patch.object(Storage, "read", late_read)


def test_a_running_job_that_prunes_does_not_make_the_run_look_empty(job, tmp_path):
    first, second = map(Path, job.run(tmp_path / "run", [1, 2]))
    hidden = second.rename(tmp_path / "hidden")

    def commit_and_prune():
        hidden.rename(second)
        shutil.rmtree(first)

    with before_reading("manifest.json", commit_and_prune):
        assert job.load(tmp_path / "run").step == 2


def test_one_that_is_pruned_under_the_reader_is_not_called_damaged(job, tmp_path):
    _, second = job.run(tmp_path, [1, 2])
    with before_reading("rank-00000.json", lambda: shutil.rmtree(second)):
        error = job.load(tmp_path)
    assert isinstance(error, CheckpointNotFoundError)
    assert "deleted" in str(error)


def test_the_fallback_does_not_cross_into_another_jobs_checkpoints(job, tmp_path):
    job.run(tmp_path / "old", [100])
    run = copy_run(tmp_path / "old", tmp_path / "run")
    (ours,) = job.run(run, [1])
    next(Path(ours).glob("*.safetensors")).write_bytes(b"")
    error = job.load(run)
    assert isinstance(error, DamagedCheckpointError)
    assert "another job's" in str(error)
    assert job.load(run, 100).step == 100


def test_a_commit_between_two_reads_does_not_make_the_run_look_empty(job, tmp_path):
    older, newer = (Path(f, "manifest.json") for f in job.run(tmp_path / "a", [1, 2]))
    draft, read = newer.rename(tmp_path / "draft"), Storage.read

    def racing(storage, name, limit):
        if draft.exists() and older.parent.name in name:
            draft.rename(newer)
            older.unlink()
        return read(storage, name, limit)

    with mock.patch.object(Storage, "read", racing):
        assert job.load(tmp_path / "a").step == 2
