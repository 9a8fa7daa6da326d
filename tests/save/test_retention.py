"""What retention keeps, and all that it must leave alone."""

import math
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncckpt import (
    AsyncCheckpointer,
    Best,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    UsageError,
    open_checkpoint,
)
from asyncckpt.save.retention import CommitRecord, Retention
from tests.faults.injection import failing
from tests.faults.job import LONG, Job, contents_of, copy_run, whole_steps

losses = st.sampled_from([0, 0.5, 1, 1.0, -2, math.inf, math.nan, None, "low"])
histories = st.lists(st.tuples(st.integers(0, 12), losses), min_size=1).map(
    lambda saves: [
        CommitRecord(str(serial), step, {} if loss is None else {"loss": loss})
        for serial, (step, loss) in enumerate(saves)
    ]
)
counts = st.integers(1, 4)
policies = st.builds(
    Retention,
    st.none() | counts,
    st.none() | counts,
    st.none()
    | st.builds(Best, st.just("loss"), st.sampled_from(["min", "max"]), counts),
)
thorough = settings(
    derandomize=True, database=None, deadline=None, max_examples=3000 if LONG else 150
)


def kept_by(policy, records):
    expired = {record.folder for record in policy.expired(records)}
    return [record for record in records if record.folder not in expired]


def deserves_to_stay(policy, records, at):
    """The rules as the manual words them, for one checkpoint at a time."""
    record, later = records[at], records[at + 1 :]
    if policy == Retention() or len(later) < (policy.last or 1):
        return True
    resaved = any(other.step == record.step for other in later)
    if policy.every and record.step % policy.every == 0 and not resaved:
        return True
    sign = -1 if policy.best and policy.best.mode == "max" else 1
    places = {
        i: (sign * loss, i)
        for i, loss in enumerate(r.metadata.get("loss") for r in records)
        if isinstance(loss, int | float) and not math.isnan(loss)
    }
    if policy == Retention(best=policy.best) and not places:
        return True
    if not policy.best or at not in places:
        return False
    return sum(place < places[at] for place in places.values()) < policy.best.count


@thorough
@given(policies, histories)
def test_a_checkpoint_stays_just_if_some_policy_keeps_it(policy, records):
    expected = [
        r for i, r in enumerate(records) if deserves_to_stay(policy, records, i)
    ]
    assert kept_by(policy, records) == expected


@thorough
@given(policies, histories)
def test_pruning_after_each_save_keeps_what_one_pruning_at_the_end_would(
    policy, records
):
    kept = []
    for record in records:
        kept = kept_by(policy, [*kept, record])
    assert kept == kept_by(policy, records)


@pytest.fixture
def job():
    return Job()


def resume(job, run, steps, which=None, **options):
    with job.checkpointer(run, **options) as checkpointer:
        checkpointer.load(which)
        for step in steps:
            job.save(checkpointer, step)


@pytest.mark.parametrize("store", ["disk", "minio", "gcs"])
def test_the_three_policies_add_up(job, tmp_path, request, store):
    run, options = tmp_path, None
    if store != "disk":
        server = request.getfixturevalue(store)
        run, options = server.fresh_url(), server.options
    policies = {"keep_last": 2, "keep_every": 4, "keep_best": Best("loss")}
    with job.checkpointer(run, storage_options=options, **policies) as checkpointer:
        for step, loss in enumerate([5, 1, math.nan, 3, 1, 4, 4], 1):
            job.save(checkpointer, step, loss=loss)
        assert checkpointer.load("best").step == job.step_held() == 2
    assert whole_steps(run, storage_options=options) == [2, 4, 6, 7]


def test_nothing_is_deleted_by_default(job, tmp_path):
    first, _ = job.run(tmp_path, [1, 2])
    Path(first, "manifest.json").unlink()
    before = contents_of(tmp_path)
    job.run(tmp_path, [3])
    assert before.items() < contents_of(tmp_path).items()


def test_a_restarted_job_prunes_what_it_saved_before(job, tmp_path):
    job.run(tmp_path / "old", [1, 2, 3])
    run = copy_run(tmp_path / "old", tmp_path / "run")
    resume(job, run, [4], keep_last=2)
    assert whole_steps(run) == [3, 4]


@pytest.mark.parametrize("start", ["afresh", "weights only", "another run", "misfit"])
def test_a_new_job_in_an_old_folder_destroys_nothing(job, tmp_path, caplog, start):
    *_, unfinished = job.run(tmp_path / "old", [100, 200, 300])
    Path(unfinished, "manifest.json").unlink()
    run = copy_run(tmp_path / "old", tmp_path / "run")
    before = contents_of(run)
    if start == "misfit":
        job = Job(width=8)
    with job.checkpointer(run, keep_last=1, keep_best=Best("loss")) as checkpointer:
        if start == "weights only":
            checkpointer.load(only=["model"])
        elif start == "another run":
            checkpointer.load(tmp_path / "old")
        elif start == "misfit":
            checkpointer.load(strict=False)
        for step in (1, 2):
            job.save(checkpointer, step, loss=1 / step)
    assert caplog.text.count("did not resume from") == 1
    assert before.items() < contents_of(run).items()
    assert whole_steps(run) == [100, 200, 2]
    assert job.load(copy_run(run, tmp_path / "restarted")).step == 2


def test_best_means_the_best_of_this_job(job, tmp_path):
    with job.checkpointer(tmp_path / "old") as checkpointer:
        job.save(checkpointer, 1, loss=0.1)
    run = copy_run(tmp_path / "old", tmp_path / "run")
    with job.checkpointer(run) as checkpointer:
        job.save(checkpointer, 2, loss=0.5)
        job.save(checkpointer, 3, loss=0.7)
    for path in (run, copy_run(run, tmp_path / "restarted")):
        assert job.load(path, "best", keep_best=Best("loss")).step == 2
    absent = job.load(run, "best", keep_best=Best("accuracy", "max"))
    assert isinstance(absent, CheckpointNotFoundError)
    assert "'accuracy'" in str(absent)


@pytest.mark.parametrize("name", ["keep me", "{}.bak", "step-00000000-000000-{token}"])
def test_a_renamed_checkpoint_is_neither_deleted_nor_counted(job, tmp_path, name):
    _, second = map(Path, job.run(tmp_path, [1, 2]))
    renamed = second.rename(
        tmp_path / name.format(second.name, token=second.name[-16:])
    )
    job.run(tmp_path, [3], keep_last=2)
    assert sorted(whole_steps(tmp_path)) == [1, 2, 3]
    job.run(tmp_path, [4], keep_last=1)
    assert whole_steps(tmp_path) == [2, 4]
    assert (
        job.load(tmp_path, 2).path == job.load(tmp_path, renamed).path == str(renamed)
    )


def test_what_else_lies_in_the_run_is_left_alone(job, tmp_path):
    for name in ["config.yaml", "logs/events", "step-00000001/x", "a/manifest.json"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    before = contents_of(tmp_path)
    job.run(tmp_path, [1, 2], keep_last=1)
    assert before.items() < contents_of(tmp_path).items()
    assert whole_steps(tmp_path) == [2]


def test_its_own_unfinished_saves_are_swept(job, tmp_path):
    _, unfinished = job.run(tmp_path / "old", [1, 2])
    Path(unfinished, "manifest.json").unlink()
    run = copy_run(tmp_path / "old", tmp_path / "run")
    resume(job, run, [2], keep_last=5)
    assert [name[:20] for name in sorted(os.listdir(run))] == [
        "step-00000001-000001",
        "step-00000002-000003",
    ]


def test_a_save_that_began_later_is_not_swept(job, tmp_path):
    (first,) = map(Path, job.run(tmp_path, [1]))
    later = tmp_path / f"step-00000009-000009-{first.name[-16:]}"
    replace = os.replace

    def commit(*args):
        later.mkdir()  # as a second process of the same lineage would
        replace(*args)

    with mock.patch.object(os, "replace", commit):
        job.run(tmp_path, [2], keep_last=1)
    assert whole_steps(tmp_path) == [2]
    assert later.exists()


@pytest.mark.parametrize("pattern", ["manifest.json", "*-000.safetensors"])
def test_a_checkpoint_known_to_be_damaged_does_not_count(job, tmp_path, pattern):
    *_, newest = job.run(tmp_path, [1, 2, 3])
    next(Path(newest).glob(pattern)).write_bytes(b"")
    resume(job, tmp_path, [4], keep_last=2)
    steps = [int(name[5:13]) for name in sorted(os.listdir(tmp_path))]
    assert steps == [2, 3, 4]


@pytest.mark.parametrize("policy", [{"keep_last": 2}, {"keep_best": Best("loss")}])
def test_one_that_lost_its_manifest_stands_in_for_no_other(job, tmp_path, policy):
    with job.checkpointer(tmp_path, keep_every=1) as checkpointer:
        losses = {1: 0.1, 2: 0.5, 3: 0.2, 4: 0.9}
        saved = [job.save(checkpointer, s, loss=loss) for s, loss in losses.items()]
    for checkpoint in saved[0], saved[3]:
        Path(checkpoint.path, "manifest.json").unlink()
    job.run(tmp_path, [5], **policy)
    assert whole_steps(tmp_path) == [3, 5]


def test_a_folder_that_cannot_be_deleted_holds_up_no_other(job, tmp_path, caplog):
    (first,) = job.run(tmp_path, [1])
    unlink = os.unlink

    def guarded(path, **options):
        if str(path).startswith(first):
            raise PermissionError(13, "Permission denied")
        unlink(path, **options)

    with mock.patch.object(os, "unlink", guarded):
        job.run(tmp_path, [2, 3, 4], keep_last=1)
    assert "Permission denied" in caplog.text
    assert whole_steps(tmp_path) == [1, 4]


def test_after_a_roll_back_the_lower_step_is_newest_whatever_the_clocks_say(
    job, tmp_path
):
    job.run(tmp_path / "old", [100, 200, 300])
    run = copy_run(tmp_path / "old", tmp_path / "run")
    with mock.patch("time.time", return_value=1e9):  # this node's clock is years behind
        resume(job, run, [150], which=100, keep_last=2)
    for path in run.rglob("*"):
        stamp = 1e9 if "00000150" in str(path) else 2e9
        os.utime(path, (stamp, stamp))
    restarted = shutil.copytree(run, tmp_path / "restarted")
    assert whole_steps(restarted) == [300, 150]
    assert job.load(restarted).step == 150
    job.run(restarted, [160], keep_last=2)
    assert whole_steps(restarted) == [150, 160]


def test_of_a_step_saved_twice_the_later_save_counts(job, tmp_path):
    *_, again, _ = job.run(tmp_path, [10, 20, 10, 11], keep_every=10)
    assert whole_steps(tmp_path) == [20, 10, 11]
    assert job.load(tmp_path, 10).path == again


@pytest.mark.parametrize("option", ["keep_last", "keep_every", "keep_best"])
@pytest.mark.parametrize("value", [0, -1, 1.5, True, "2"])
def test_a_policy_that_makes_no_sense_is_refused(job, tmp_path, option, value):
    with pytest.raises(UsageError, match=option):
        job.checkpointer(tmp_path, **{option: value})


def test_the_best_is_loaded_without_a_policy_that_deletes(job, tmp_path):
    with job.checkpointer(tmp_path) as checkpointer:
        for step, loss in enumerate([3, 1, 2], 1):
            job.save(checkpointer, step, loss=loss)
        with pytest.raises(UsageError, match=r"load\(Best"):
            checkpointer.load("best")
    assert job.load(tmp_path, Best("loss")).step == 2
    assert job.load(tmp_path, Best("loss", "max")).step == 1


@pytest.mark.parametrize(("keep_last", "kept"), [(None, [1, 2, 3]), (1, [3])])
def test_a_misspelt_metric_draws_one_warning(job, tmp_path, caplog, keep_last, kept):
    with job.checkpointer(tmp_path, keep_last=keep_last, keep_best=Best("los")) as c:
        for step in (1, 2, 3):
            job.save(c, step, loss=1)
    assert (
        caplog.text.count("for 'los' in its metadata. The keys there are: 'loss'") == 1
    )
    assert whole_steps(tmp_path) == kept


def test_a_further_job_in_the_same_process_destroys_nothing(job, tmp_path, caplog):
    job.run(tmp_path, [1, 2], keep_last=1)
    job.run(tmp_path, [3], keep_last=1)  # the same job, with a new handle
    assert "did not resume from" not in caplog.text
    job.run(tmp_path, [1, 2], keep_last=1)
    assert "did not resume from" in caplog.text
    assert whole_steps(tmp_path) == [3, 2]
    resume(job, tmp_path, [2], keep_last=1)
    assert whole_steps(tmp_path) == [3, 2]


def test_damage_that_verify_found_counts_as_known(job, tmp_path):
    _, second = job.run(tmp_path, [1, 2])
    next(Path(second).glob("*.safetensors")).write_bytes(b"")
    with pytest.raises(DamagedCheckpointError):
        open_checkpoint(second).verify()
    job.run(tmp_path, [3], keep_last=2)
    assert [int(name[5:13]) for name in sorted(os.listdir(tmp_path))] == [1, 2, 3]


def test_saving_the_last_step_again_after_close_keeps_the_best(tmp_path):
    model, best = torch.nn.Linear(2, 2), Best("loss", mode="min")
    with AsyncCheckpointer({"model": model}, tmp_path, keep_best=best) as checkpointer:
        for step, loss in ((1, 0.1), (2, 0.9)):
            checkpointer.save(step, metadata={"loss": loss})
    checkpointer.save(2, metadata={"loss": 0.9}).result()
    assert checkpointer.load("best").metadata["loss"] == 0.1


def test_empty_folders_that_cannot_be_removed_cost_no_more_with_each_save(tmp_path):
    """A hierarchical bucket keeps them, unless the job may delete folders."""
    job, calls = Job(), []
    with (
        mock.patch.object(os, "rmdir"),
        job.checkpointer(tmp_path, keep_last=1) as checkpointer,
    ):
        for step in range(12):
            with failing(None) as injection:
                job.save(checkpointer, step)
            calls.append(len(injection.calls))
    assert len(list(tmp_path.iterdir())) == 12
    assert calls[-1] == calls[4]
