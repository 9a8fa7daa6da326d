"""``maybe_save``: by steps, by time, and for a signal."""

import multiprocessing
import os
import signal
import threading
import time
from collections import Counter
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from asyncckpt import AsyncCheckpointer, UsageError
from asyncckpt.distributed.store import StoreClient
from asyncckpt.runtime import schedule
from tests.runtime.helpers import Job, logged, steps_in
from tests.support.programs import until
from tests.support.ranks import run_ranks

pytest_plugins = ["tests.support.programs"]


def test_every_counts_steps_even_if_some_are_skipped_or_repeated(tmp_path):
    job = Job()
    with AsyncCheckpointer(job, tmp_path, every=3) as checkpointer:
        saved = [s for s in (0, 1, 3, 3, 5, 7, 8) if checkpointer.maybe_save(s)]
        checkpointer.load(3)
        saved += [s for s in (3, 4, 5, 6) if checkpointer.maybe_save(s)]
    assert saved == steps_in(tmp_path) == [3, 7, 6]


def test_maybe_save_with_no_reason_ever_to_save_is_refused(tmp_path):
    with pytest.raises(UsageError, match="would never save"):
        AsyncCheckpointer(Job(), tmp_path).maybe_save(1)


def test_the_timer_runs_from_the_last_save(tmp_path, monkeypatch):
    clock = mock.Mock()
    monkeypatch.setattr(schedule, "time", clock)
    clock.monotonic.return_value = 0
    with AsyncCheckpointer(Job(), tmp_path, every=timedelta(minutes=10)) as c:
        for minute in range(1, 36):
            clock.monotonic.return_value = 60 * minute
            (c.save if minute == 14 else c.maybe_save)(minute)
            c.wait()
        assert not c.preempted
    assert steps_in(tmp_path) == [10, 14, 24, 34]


def test_the_handler_before_is_called_and_then_put_back(tmp_path):
    theirs = mock.Mock()
    original = signal.signal(signal.SIGUSR1, theirs)
    try:
        with AsyncCheckpointer(Job(), tmp_path, preemption_signals=["SIGUSR1"]) as c:
            assert not c.maybe_save(1)
            signal.raise_signal(signal.SIGUSR1)
            assert (theirs.call_count, c.preempted) == (1, False)
            assert c.maybe_save(2)
        assert c.preempted
        assert signal.getsignal(signal.SIGUSR1) is theirs
    finally:
        signal.signal(signal.SIGUSR1, original)


def test_a_job_that_trains_on_saves_again_for_a_new_signal_only(tmp_path):
    both = [signal.SIGUSR1, signal.SIGUSR2]
    with AsyncCheckpointer(Job(), tmp_path, preemption_signals=both) as checkpointer:
        for step, number in enumerate([both[0], both[0], both[1], both[1]]):
            signal.raise_signal(number)
            checkpointer.maybe_save(step)
        with mock.patch.object(schedule, "_SAME_SIGNAL_SECONDS", 0):
            signal.raise_signal(both[0])
            checkpointer.maybe_save(4)
            checkpointer.maybe_save(5)
    assert steps_in(tmp_path) == [0, 2, 4]


def test_a_signal_that_no_save_answered_draws_a_warning(tmp_path):
    with logged() as lines, AsyncCheckpointer(Job(), tmp_path, preemption_signals=10):
        signal.raise_signal(10)
    assert "no step was saved for it" in lines[0]


def accumulate(path):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    model = accelerator.prepare(torch.nn.Linear(2, 2))
    saved = []
    with AsyncCheckpointer(accelerator, path, preemption_signals=["SIGINT"]) as c:
        for _ in range(3):
            with accelerator.accumulate(model):
                signal.raise_signal(signal.SIGINT) if not saved else None
            saved.append(bool(c.maybe_save(1)))
    return saved


def test_a_signal_waits_for_the_end_of_an_accumulation(tmp_path):
    assert run_ranks(0, accumulate, tmp_path) == [[False, False, True]]


def train_until_preempted(path, signalled_at, in_lockstep):
    job, rank, step = Job(), dist.get_rank(), 0
    with AsyncCheckpointer(job, path, preemption_signals=[signal.SIGTERM]) as c:
        while not c.preempted:
            # Without collectives the ranks drift apart, and some must catch up.
            job.train() if in_lockstep else time.sleep(0.002 * (1 + rank))
            step += 1
            if step == signalled_at.get(rank):
                signal.raise_signal(signal.SIGTERM)
            c.maybe_save(step)
        signal.raise_signal(signal.SIGTERM)  # a second one must not cut the save short
    return step


def preempt_in_turn(path, cases):
    return [train_until_preempted(path / str(n), *case) for n, case in enumerate(cases)]


def test_a_signal_on_any_rank_commits_one_agreed_step(tmp_path):
    patterns = [{0: 3}, {2: 3}, {0: 5, 1: 2, 2: 4}]
    cases = [(at, lockstep) for at in patterns for lockstep in (True, False)]
    by_rank = run_ranks(3, preempt_in_turn, tmp_path, cases)
    assert by_rank[0] == by_rank[1] == by_rank[2]
    for number, step in enumerate(by_rank[0]):
        assert steps_in(tmp_path / str(number)) == [step]


def save_by_time(path):
    job, saved, step = Job(), [], 0
    # Only rank 0's clock counts.
    every = timedelta(seconds=0.05 if dist.get_rank() == 0 else 1000)
    while len(saved) < 3:
        job.train()
        step += 1
        if AsyncCheckpointer(job, path, every=every).maybe_save(step):
            saved.append(step)
    AsyncCheckpointer(job, path, every=every).close()
    return saved


def test_all_ranks_save_at_the_same_steps_by_time(tmp_path):
    assert run_ranks(2, save_by_time, tmp_path) == [steps_in(tmp_path)] * 2


def count_requests(path):
    job, requests, ask = Job(), Counter(), StoreClient._ask

    def counted(*args):
        requests[threading.current_thread().name] += 1
        return ask(*args)

    options = {"every": timedelta(hours=1), "preemption_signals": ["SIGTERM"]}
    with (
        AsyncCheckpointer(job, path, **options) as checkpointer,
        mock.patch.object(StoreClient, "_ask", counted),
    ):
        collectives = dist.group.WORLD._get_sequence_number_for_group
        before = collectives()
        if dist.get_rank() == 0:  # so it could not wait for the other rank either
            assert not any(checkpointer.maybe_save(step) for step in range(200))
            until(lambda: requests["asyncckpt-watch"])
        assert collectives() == before
        dist.barrier()
        assert collectives() == before + 1
        checkpointer.save(200).result()
        assert collectives() == before + 1
    assert requests["asyncckpt-save"]
    assert not requests["MainThread"]


def test_neither_a_step_nor_a_save_makes_a_collective_or_waits_on_the_store(tmp_path):
    run_ranks(2, count_requests, tmp_path)


def signal_the_group(path, stateful):
    kind = StatefulDataLoader if stateful else DataLoader
    loader = kind(range(40), num_workers=2, multiprocessing_context="fork")
    with AsyncCheckpointer(Job(), path, preemption_signals=["SIGTERM"]) as c:
        batches = iter(c.batches(loader) if stateful else loader)
        workers = set()
        for step in range(40):
            assert next(batches) == step
            if step in (0, 10):  # as a launcher does: from another process
                os.system(f"trap '' TERM; kill -s TERM -- -{os.getpid()}")
                workers.update(multiprocessing.active_children())
        assert c.maybe_save(40)
        for worker in workers:  # the loader's own way to end them still works
            worker.terminate()
            worker.join()
        assert [worker.exitcode for worker in workers] == [0, 0]


@pytest.mark.parametrize("stateful", [False, True])
def test_loader_workers_live_through_the_signal(stateful, launch, tmp_path):
    (process,) = launch(1, signal_the_group, tmp_path, stateful)
    assert process.wait() == 0, process.output
    assert steps_in(tmp_path) == [40]


def terminate_a_child(path):
    with AsyncCheckpointer(Job(), path, preemption_signals=["SIGTERM"]) as c:
        child = multiprocessing.get_context("fork").Process(
            target=time.sleep, args=[30]
        )
        child.start()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM
        assert not c.maybe_save(1)


def test_other_children_can_still_be_terminated(launch, tmp_path):
    (process,) = launch(1, terminate_a_child, tmp_path)
    assert process.wait() == 0, process.output


def test_two_handles_on_one_path_each_keep_their_interval(tmp_path):
    job = Job()
    with AsyncCheckpointer(job, tmp_path, every=4) as first:
        second = AsyncCheckpointer(job, tmp_path, every=3)
        for step in range(1, 10):
            first.maybe_save(step)
            second.maybe_save(step)
    assert steps_in(tmp_path) == [3, 4, 6, 8, 9]
