"""Cuts the power after every system call of some saves, and loads what is left."""

import itertools
import shutil

import pytest

from asyncckpt import Checkpoint
from tests.faults.disk import Disk, lay_out
from tests.faults.job import LONG, Job, outcome_of, whole_steps
from tests.support.ranks import run_ranks

RUN = "new/folders/run"
MANIFEST = "manifest.json"


def record(job, root, keeps, failing_fsync=None):
    root.mkdir()
    with Disk(root, mixtures=12 if LONG else 1).watching() as disk:
        for step, keep_last in enumerate(keeps, 1):
            if step == 2 and failing_fsync:
                disk.failing_fsync = disk.fsyncs + failing_fsync
            checkpointer = job.checkpointer(root / RUN, keep_last=keep_last)
            if isinstance(outcome_of(job.save, checkpointer, step), Checkpoint):
                disk.promise(step)
            if step == 2 and disk.fsyncs < (disk.failing_fsync or 0):
                return None
    return disk.images


def check(job, images, scratch):
    steps = set()
    # Files beside which no manifest lies are never read, so one such image will do.
    distinct = {}
    for image, promised in images.items():
        folders = tuple(n.removesuffix(MANIFEST) for n, _ in image if MANIFEST in n)
        read = tuple(file for file in image if file[0].startswith(folders))
        distinct[read, promised] = image
    for (_, promised), image in distinct.items():
        lay_out(image, scratch)
        sizes = {name: len(data) for name, data in image}
        manifests = sum(MANIFEST in name for name in sizes)
        found = whole_steps(scratch / RUN)
        assert len(found) == manifests, sizes
        assert max(found, default=0) >= promised, sizes
        loaded = job.load(scratch / RUN)
        assert (loaded.step if loaded else 0) == max(found, default=0), sizes
        steps.add(tuple(found))
        shutil.rmtree(scratch, ignore_errors=True)
    return steps


def cut_plain_saves(folder):
    job = Job(hooks=True)
    images = record(job, folder / "disk", [None, 1, 2, 1])
    return check(job, images, folder / "after")


def test_a_power_cut_at_any_moment_leaves_every_commit_whole(tmp_path):
    (steps,) = run_ranks(0, cut_plain_saves, tmp_path, timeout=280)
    assert {(), (1,), (1, 2), (2,), (2, 3), (2, 3, 4), (4,)} <= steps


def cut_after_failed_fsyncs(folder):
    job = Job(hooks=LONG)
    for nth in itertools.count(1):
        images = record(job, folder / str(nth), [None, 1, 1], nth)
        if images is None:
            break
        check(job, images, folder / "after")
    return nth - 1


@pytest.mark.timeout(1800)
def test_a_failed_fsync_before_the_power_cut_changes_nothing_about_that(tmp_path):
    (failures,) = run_ranks(0, cut_after_failed_fsyncs, tmp_path, timeout=1700)
    assert failures >= 8
