"""The tier's folder: who may own it, what ``ls`` and ``gc`` do there, and bad input."""

import os
import shutil
from unittest import mock

import pytest

from asyncckpt import AsyncCheckpointer, LocalTier, UsageError, open_checkpoint
from asyncckpt.staging import host_memory
from asyncckpt.storage import Location
from asyncckpt.tier.folder import NodeFolder, location_for
from tests.cli.conftest import cli
from tests.faults.job import Job
from tests.support.programs import until
from tests.tier.nodes import flip, local_step, run_held


def train(job, run, tier, *steps):
    with job.checkpointer(run, local=LocalTier(tier, every=1)) as checkpointer:
        for step in steps:
            job.become(step)
            checkpointer.maybe_save(step)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["s3://bucket/x"], "a folder on each node"),
        ([""], "empty"),
        (["x", "often"], "share of training time"),
        (["x", None], "must not be None"),
        (["x", 0], "whole number"),
        (["x", 1, -1], "replicas"),
        (["x", 1, True], "replicas"),
    ],
)
def test_a_wrong_argument_is_named(arguments, complaint):
    with pytest.raises(UsageError, match=complaint):
        LocalTier(*arguments)


def test_a_wrong_place_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    for local, complaint in (
        (str(tmp_path), "must be like LocalTier"),
        (LocalTier(tmp_path / "run" / "tier"), "inside the run's"),
        (LocalTier(tmp_path / "file"), "not a folder"),
        (LocalTier(tmp_path / "file" / "tier"), "is a file"),
    ):
        with pytest.raises(UsageError, match=complaint):
            AsyncCheckpointer(Job().source, tmp_path / "run", local=local)


def test_another_users_folder_or_a_link_is_refused(tmp_path):
    run, tier = tmp_path / "run", tmp_path / "tier"
    own = location_for(Location.parse(tier), Location.parse(run)).path
    os.makedirs(own)
    with (
        mock.patch.object(os, "geteuid", return_value=os.geteuid() + 1),
        pytest.raises(UsageError, match="belongs to another user"),
    ):
        train(Job(), run, tier, 1)
    os.rmdir(own)
    os.symlink(tmp_path, own)
    with pytest.raises(UsageError, match="not a folder"):
        train(Job(), run, tier, 1)


def test_each_run_has_a_private_folder(tmp_path):
    job, tier = Job(), tmp_path / "tier"
    train(job, tmp_path / "a", tier, 1, 2)
    train(job, tmp_path / "b", tier, 1, 3)
    assert [p.stat().st_mode & 0o777 for p in (tier, *tier.iterdir())] == [0o700] * 3
    assert job.load(tmp_path / "a", local=LocalTier(tier)).step == 2
    assert job.load(tmp_path / "b", local=LocalTier(tier)).step == 3


def test_one_that_is_wiped_in_mid_save_is_made_private_again(tmp_path):
    NodeFolder(Location.parse(tmp_path / "tier/run"), 10).note_complete("step")
    folders = [path for path in tmp_path.rglob("*") if path.is_dir()]
    assert [path.stat().st_mode & 0o777 for path in folders] == [0o700] * 3


def test_tmpfs_counts_as_memory(tmp_path):
    with mock.patch.object(host_memory, "usable", return_value=5):
        assert NodeFolder(Location.parse("/dev/shm"), 10).free_and_used()[0] == 5
        assert NodeFolder(Location.parse(__file__).parent, 10).free_and_used()[0] > 5


def test_the_tiers_buffers_come_out_of_host_memory(tmp_path):
    options = (
        Job()
        .checkpointer(tmp_path / "run", local=LocalTier(tmp_path), host_memory=8 << 20)
        ._options
    )
    assert (options.save.host_memory, options.tier_bytes) == (6 << 20, 1 << 20)


def test_a_single_nodes_checkpoint_is_an_ordinary_one(tmp_path):
    job = Job()
    train(job, tmp_path / "run", tmp_path / "tier", 1, 2)
    (folder,) = tmp_path.glob("tier/run-*/step-*")
    open_checkpoint(folder).verify()
    assert cli("copy", folder, tmp_path / "copy").code == 0
    assert job.load(tmp_path / "copy").step == 2
    assert b"follows" not in next(tmp_path.glob("copy/*/manifest.json")).read_bytes()


def test_ls_and_gc_show_and_free_what_a_job_has_left(tmp_path):
    job, tier = Job(), tmp_path / "tier"
    train(job, tmp_path / "a\x1b[2J", tier, 1, 2)
    (folder,) = tier.glob("run-*/step-*")
    killed = shutil.copytree(folder, str(folder).replace("00000002-", "00000003-"))
    os.unlink(f"{killed}/manifest.json")
    train(job, tmp_path / "b", tier, 7)
    flip(next(tier.glob("run-*/step-00000007-*/manifest.json")))

    def states(*command):
        return {save["step"]: save["state"] for save in cli(*command, "--json").json}

    assert states("ls", tier) == {2: "complete", 3: "uncommitted", 7: "damaged"}
    assert "a\\x1b[2J" in cli("ls", folder.parent).out
    assert states("gc", tier) == {2: "kept", 3: "abandoned", 7: "kept"}
    assert "--job-ended frees that too" in cli("gc", tier, "--delete").out
    assert "dry run" in cli("gc", tier, "--job-ended").out
    assert states("ls", tier) == {2: "complete", 7: "damaged"}
    assert states("gc", folder.parent, "--job-ended", "--delete") == {2: "deleted"}
    assert states("ls", tier) == {7: "damaged"}
    assert not folder.parent.exists()
    assert "That run had step 7" in cli("ls", tier).out


def test_gc_leaves_a_job_that_is_draining_alone(tmp_path):
    job, tier = Job(), tmp_path / "tier"
    with (
        job.checkpointer(tmp_path / "run", local=LocalTier(tier)) as checkpointer,
        run_held("write"),
    ):
        job.become(1)
        checkpointer.save(1)
        until(lambda: local_step(checkpointer))
        assert "saving right now" in cli("gc", tier, "--job-ended", "--delete").out
    assert job.load(tmp_path / "run").step == 1
