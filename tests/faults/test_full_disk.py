"""A kill at any point leaves a disk with room for ``keep_last`` + 1 able to save."""

import errno
import os
import signal
from contextlib import contextmanager, suppress
from unittest import mock

import pytest

from asyncckpt import StorageError
from tests.faults.injection import failing
from tests.faults.job import Job, outcome_of, whole_steps
from tests.support.ranks import run_ranks

WIDTH, KEEP = 256, 2


def used(folder):
    """One writer may measure this while another deletes a checkpoint."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.path.getsize(os.path.join(parent, name))
    return total


@contextmanager
def disk_of(folder, nbytes):
    """A write fails as on a full disk, which a test has no right to mount."""
    pwritev = os.pwritev

    def limited(fd, buffers, offset):
        if used(folder) + sum(map(len, buffers)) > nbytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwritev(fd, buffers, offset)

    with mock.patch("os.pwritev", limited):
        yield


def train(path, size, saves, killed_at=None):
    """Resume and save. The last save is killed before its Nth storage call."""
    job = Job(width=WIDTH)

    def kill():
        os.kill(os.getpid(), signal.SIGKILL)

    with disk_of(path, size), job.checkpointer(path, keep_last=KEEP) as checkpointer:
        first = getattr(checkpointer.load(), "step", 0) + 1
        for step in range(first, first + saves - 1):
            job.save(checkpointer, step)
        with failing(killed_at, instead=kill) as injection:
            job.save(checkpointer, first + saves - 1)
    return len(injection.calls)


@pytest.fixture(scope="module")
def size(tmp_path_factory):
    """Room for one checkpoint more than are kept, and little else."""
    path = tmp_path_factory.mktemp("one")
    Job(width=WIDTH).run(path, [1])
    return int(used(path) * (KEEP + 1.1))


@pytest.mark.parametrize("saves", [1, KEEP + 1], ids=["first save", "full run"])
def test_the_next_job_saves_wherever_the_last_was_killed(tmp_path, size, saves):
    (calls,) = run_ranks(0, train, tmp_path / "whole", size, saves)
    for nth in range(calls):
        path = tmp_path / str(nth)
        with pytest.raises(AssertionError, match="died"):
            run_ranks(0, train, path, size, saves, nth)
        before = max(whole_steps(path), default=0) if path.exists() else 0
        run_ranks(0, train, path, size, KEEP + 2)
        assert whole_steps(path) == [before + KEEP + 1, before + KEEP + 2], nth


def test_a_disk_that_is_too_small_loses_no_kept_checkpoint(tmp_path, size):
    job = Job(width=WIDTH)
    with (
        disk_of(tmp_path, size * 0.8),
        job.checkpointer(tmp_path, keep_last=KEEP) as checkpointer,
    ):
        outcomes = [outcome_of(job.save, checkpointer, step) for step in (1, 2, 3, 4)]
    for error in outcomes[2:]:
        assert isinstance(error, StorageError)
        assert "disk is full" in str(error)
    assert whole_steps(tmp_path) == [1, 2]
