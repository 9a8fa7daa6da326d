"""Fails the Nth storage call, for every N, and checks the promises after each."""

import itertools
import os
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest

from asyncckpt import Checkpoint, CheckpointError, CommitUnknownError, StorageError
from asyncckpt.load import transfer
from asyncckpt.staging import host_memory
from asyncckpt.staging.buffers import pool
from asyncckpt.storage.local import LocalBackend
from asyncckpt.storage.objects import ObjectBackend
from tests.faults.injection import CAUSE, MODES, failing
from tests.faults.job import (
    LONG,
    UNTOUCHED,
    Job,
    copy_run,
    from_all,
    on_rank_0,
    outcome_of,
    whole_steps,
)
from tests.support.ranks import run_ranks
from tests.support.staging import tiny_window

LAYOUTS = [(0, MODES), (2, MODES if LONG else ["for good"])]
LAYOUTS += [(3, MODES)] if LONG else []
layouts = pytest.mark.parametrize(
    ("ranks", "modes"), LAYOUTS, ids=[f"{max(n, 1)} ranks" for n, _ in LAYOUTS]
)


def every_failure(job, modes, case, backend=LocalBackend):
    """Call ``case(number, fault, mode)`` until ``fault`` no longer strikes."""
    seen, numbers = Counter(), itertools.count()
    for mode, victim in itertools.product(modes, range(len(from_all(None)))):
        for nth in itertools.count():
            fault = failing(nth if job.rank == victim else None, mode, backend)
            try:
                injection, result = case(next(numbers), fault, mode)
            except AssertionError as error:
                error.add_note(f"Call {nth} of rank {victim} failed: {mode}.")
                raise
            failed = from_all(injection.failed)[victim]
            if len(from_all(injection.calls)[victim]) <= nth:
                break
            seen.update([*failed[:1], result])
    return seen


def name_of(outcome):
    names = from_all(type(outcome).__name__)
    assert len(set(names)) == 1, f"the ranks disagree: {names}"
    return names[0]


def through_a_window(sweep, *arguments, **options):
    with tiny_window() as window:
        return sweep(*arguments, width=40, **options, **window)


def fail_saves(folder, modes, **options):
    job = Job(hooks=True, **options)
    _, abandoned = job.run(folder / "start", [1, 7])
    on_rank_0(Path(abandoned, "manifest.json").unlink)

    def case(number, fault, mode):
        run = copy_run(folder / "start", folder / str(number))
        with job.checkpointer(run, keep_last=1) as checkpointer:
            assert checkpointer.load().step == 1
            with fault as injection:
                saved = outcome_of(job.save, checkpointer, 2)
            result, steps = name_of(saved), on_rank_0(whole_steps, run)
            if isinstance(saved, Checkpoint):
                assert steps in ([2], [1, 2])
            else:
                assert mode != "passing"
                assert isinstance(saved, StorageError)
                assert CAUSE in str(saved)
                unknown = isinstance(saved, CommitUnknownError)
                assert steps == [1] or (unknown and steps == [1, 2])
            job.become(UNTOUCHED)
            assert checkpointer.load().step == job.step_held() == steps[-1]
            job.save(checkpointer, 2)  # the same step again, and the pruning catches up
        spared = isinstance(saved, CommitUnknownError)
        assert on_rank_0(whole_steps, run)[-1] == 2
        assert len(os.listdir(run)) == 1 + spared
        return injection, result

    return every_failure(job, modes, case)


@layouts
@pytest.mark.timeout(1800)
def test_no_failure_in_a_save_or_its_pruning_loses_a_commit(tmp_path, ranks, modes):
    seen = run_ranks(ranks, fail_saves, tmp_path, modes, timeout=1700)[0]
    calls = {"list", "read", "write", "sync_folder", "commit", "delete"}
    assert {*calls, "remove_folder", "Checkpoint", "StorageError"} <= seen.keys()
    assert ("CommitUnknownError" in seen) == ("late" in modes)


@pytest.mark.parametrize(("ranks", "modes"), LAYOUTS if LONG else LAYOUTS[:1], ids=str)
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("overlap", [False, True] if LONG else [True])
def test_nor_does_one_in_a_save_through_a_window(tmp_path, ranks, modes, overlap):
    sweep = through_a_window, fail_saves, tmp_path, modes if LONG else ["once"]
    seen = run_ranks(ranks, *sweep, overlap=overlap, timeout=1700)[0]
    assert seen["write"] >= 8
    assert {"commit", "Checkpoint", "StorageError"} <= seen.keys()


def test_nor_does_one_in_a_bucket_that_copies_unchanged_files(minio):
    job, options = Job(width=512), {"storage_options": minio.options}
    run, steps = minio.fresh_url(), itertools.count(1)
    checkpointer = job.checkpointer(run, keep_last=1, **options)

    def case(number, fault, mode):
        # A sound save first, which prunes and is the source of the copy.
        before = job.save(checkpointer, next(steps))
        with fault as injection:
            saved = outcome_of(job.save, checkpointer, next(steps))
        newest = saved if isinstance(saved, Checkpoint) else before
        newest.verify()
        job.become(UNTOUCHED)
        assert checkpointer.load().step == job.step_held() == newest.step
        return injection, name_of(saved)

    seen = every_failure(job, MODES if LONG else ["for good"], case, ObjectBackend)
    assert {"copy", "commit", "delete", "Checkpoint", "StorageError"} <= seen.keys()
    assert whole_steps(run, **options) == [next(steps) - 1]


def short_of_memory():
    stack = ExitStack()
    stack.enter_context(
        mock.patch.object(host_memory, "has_memory", return_value=False)
    )
    stack.enter_context(mock.patch.object(pool, "take", return_value=None))
    stack.enter_context(mock.patch.object(transfer, "WINDOW_BYTES", 4096))
    return stack


def fail_loads(folder, modes, two_passes, **options):
    job, run = Job(hooks=True, **options), folder / "run"
    is_short = two_passes and not options
    _, newest = job.run(run, [1, 2])
    on_rank_0(os.rename, newest, run / "renamed")
    checkpointer = job.checkpointer(run)

    def case(number, fault, mode):
        job.become(UNTOUCHED)
        with fault as injection, short_of_memory() if is_short else ExitStack():
            loaded = outcome_of(checkpointer.load)
        result = name_of(loaded)
        if isinstance(loaded, Checkpoint):
            assert loaded.step == job.step_held() == 2
            return injection, result
        assert mode != "passing"
        assert CAUSE in str(loaded)  # so it is not None either
        if type(loaded) is CheckpointError and two_passes:
            assert "has been overwritten" in str(loaded)
            assert checkpointer.load().step == job.step_held() == 2
        else:
            assert isinstance(loaded, StorageError)
            assert job.step_held() == UNTOUCHED
        return injection, result

    return every_failure(job, modes, case)


@layouts
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("two_passes", [False, True], ids=["one pass", "two passes"])
def test_a_failing_store_never_gives_an_older_or_a_mixed_load(
    tmp_path, ranks, modes, two_passes
):
    seen = run_ranks(ranks, fail_loads, tmp_path, modes, two_passes, timeout=1700)[0]
    assert {"list", "read", "read_into", "StorageError"} <= seen.keys()
    assert ("CheckpointError" in seen) == two_passes


@layouts
@pytest.mark.timeout(1800)
def test_nor_does_it_through_a_window(tmp_path, ranks, modes):
    sweep = through_a_window, fail_loads, tmp_path, modes if LONG else ["once"], True
    seen = run_ranks(ranks, *sweep, timeout=1700)[0]
    assert {"read_into", "StorageError", "CheckpointError"} <= seen.keys()
