"""``maybe_save`` by time or by share, with real ranks: it never waits for a save."""

import math
import time
from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import torch.distributed as dist

from asyncckpt.runtime import trigger
from asyncckpt.runtime.budget import Budget
from tests.runtime.helpers import Gate, steps_in
from tests.runtime.loop import Loop
from tests.support.programs import until
from tests.support.proxy import UPLOAD, FaultyProxy, Trickle
from tests.support.ranks import run_ranks


def outrun_the_store(urls, options):
    steps = []
    for url, every in zip(urls, [timedelta(milliseconds=1), "99%"], strict=True):
        loop = Loop(url, storage_options=options, every=every)
        with loop.checkpointer:
            loop.until(lambda loop=loop: len(loop.saves) == 3)
        assert not any(
            s.result().metrics["checkpoint/wait_seconds"] for s in loop.saves
        )
        steps.append([save.step for save in loop.saves])
    return steps


def test_a_store_that_is_slower_than_the_interval_holds_up_no_step(minio):
    urls = [minio.fresh_url(), minio.fresh_url()]
    with FaultyProxy(minio) as proxy:
        proxy.inject(Trickle(0.2), method=UPLOAD, key="rank-00001", times=None)
        by_rank = run_ranks(2, outrun_the_store, urls, proxy.options)
    assert by_rank == [[steps_in(u, storage_options=minio.options) for u in urls]] * 2


def wait_for_the_poorest_rank(path):
    """Rank 0 can always afford a save, and rank 1 only after a second."""
    allowed = time.monotonic() + dist.get_rank()
    with (
        mock.patch.object(Budget, "due_at", return_value=allowed),
        mock.patch.object(trigger, "_decide", wraps=trigger._decide) as decide,
    ):
        loop = Loop(path, every="2%")
        loop.until(lambda: loop.saves)
        assert time.monotonic() > allowed
        assert decide.call_count < 6  # Rank 0 does not keep asking.
        loop.checkpointer.close()


def test_the_rank_with_the_highest_cost_sets_the_pace(tmp_path):
    run_ranks(2, wait_for_the_poorest_rank, tmp_path)


def catch_up_while_in_debt(path):
    allowed = time.monotonic() + 3600 * dist.get_rank()
    with mock.patch.object(Budget, "due_at", return_value=allowed) as due_at:
        loop = Loop(path, every="2%", max_outage=3600)
        run = loop.checkpointer._run
        loop.step()
        running = run.schedule._trigger
        loop.until(lambda: running._affordable_at > time.monotonic() + 600)
        if dist.get_rank():
            due_at.return_value = math.inf  # as while it measures a save's cost
        loop.step()
        dist.barrier()
        if dist.get_rank() == 0:
            run.saves.outage.note_down("it did not answer")
        loop.until(lambda: loop.saves)
        loop.checkpointer.close()


def test_no_ranks_budget_holds_back_the_save_after_an_outage(tmp_path):
    run_ranks(2, catch_up_while_in_debt, tmp_path)


def save_after_an_agreement(path):
    loop = Loop(path, every=timedelta(seconds=0.2))
    checkpointer = loop.checkpointer
    loop.step()
    until(lambda: checkpointer._run.schedule._boundaries.agreed)
    with checkpointer, Gate() if dist.get_rank() else nullcontext():
        pending = checkpointer.save(1)
        for _ in range(5):
            loop.step()
        assert not (loop.saves)
        assert not (pending.done())
        dist.barrier()


def test_an_explicit_save_replaces_one_that_the_ranks_had_agreed_on(tmp_path):
    run_ranks(2, save_after_an_agreement, tmp_path)
    assert steps_in(tmp_path) == [1]


def test_a_save_that_was_put_off_comes_once_the_one_before_has_landed(tmp_path):
    loop = Loop(tmp_path, every=timedelta(microseconds=1))
    with loop.checkpointer:
        with Gate():
            for _ in range(5):
                loop.step()
        loop.checkpointer.wait()
        loop.step()
    assert steps_in(tmp_path) == [1, 6]
