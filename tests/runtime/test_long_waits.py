"""A long wait is logged with its cause. Each wait here ends only once it has been."""

import threading
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch.distributed as dist

from asyncckpt import AsyncCheckpointer
from asyncckpt.save import monitor, status
from tests.runtime.helpers import Gate, Job, logged
from tests.runtime.loop import Loop, frozen, has, once, thaw
from tests.support.proxy import UPLOAD, FaultyProxy, Hold
from tests.support.ranks import run_ranks


@contextmanager
def impatient():
    with (
        mock.patch.object(status, "LONG_WAIT_SECONDS", 0.02),
        mock.patch.multiple(monitor, _IDLE_SECONDS=0.02, _MOVING_SECONDS=0.1),
        logged() as lines,
    ):
        yield lines


def wait_in_each_call(server, url):
    loop = Loop(url, storage_options=server.options, every=1)
    checkpointer = loop.checkpointer
    calls = {
        "save(2)": loop.step,
        "result()": lambda: loop.saves[-1].result(),
        "wait()": checkpointer.wait,
        "load()": checkpointer.load,
        "close()": checkpointer.close,
        "The exit": partial(checkpointer._run.drain, hurried=False),
    }
    cause = "waiting for rank 0" if dist.get_rank() else f"{url}, where no request has"
    with impatient() as lines:
        for name, call in calls.items():
            checkpointer.wait()
            with frozen(server):
                loop.step()
                is_logged = partial(has, lines, f"] {name} has waited", cause)
                once(is_logged, lambda: (dist.barrier(), thaw(server)))
                call()
            assert is_logged()


def test_a_wait_for_a_frozen_store_is_logged_on_each_rank(minio):
    try:
        run_ranks(2, wait_in_each_call, minio, minio.fresh_url())
    finally:
        thaw(minio)


@pytest.mark.parametrize(
    ("overlap", "call"), [(False, "save(1)"), (True, "The optimizer's step")]
)
def test_a_wait_for_a_window_is_logged(minio, overlap, call):
    hold = Hold()
    with FaultyProxy(minio) as proxy, impatient() as lines:
        options = {"storage_options": proxy.options, "host_memory": "1MiB"}
        loop = Loop(minio.fresh_url(), width=768, overlap=overlap, **options)
        proxy.inject(hold, method=UPLOAD, times=None)
        once(lambda: has(lines, f"{call} has waited", "writing"), hold.release.set)
        with loop.checkpointer:
            loop.checkpointer.save(1)
            loop.job.train()
            assert hold.release.is_set()


def test_pruning_and_on_commit_are_named(minio):
    hold, go_on = Hold(), threading.Event()
    with FaultyProxy(minio) as proxy, impatient() as lines:
        options = {"keep_last": 1, "storage_options": proxy.options}
        checkpointer = AsyncCheckpointer(
            Job(),
            minio.fresh_url(),
            on_commit=lambda saved: saved.step == 1 or go_on.wait(60),
            **options,
        )
        proxy.inject(hold, method="DELETE")
        once(lambda: has(lines, "close()", "deleting old"), hold.release.set)
        once(lambda: has(lines, "close()", "running on_commit"), go_on.set)
        with checkpointer:
            checkpointer.save(1)
            checkpointer.wait()
            checkpointer.save(2)
    assert go_on.is_set()


def wait_for_rank_2(path):
    rank = dist.get_rank()
    with impatient() as lines, AsyncCheckpointer(Job(), path) as checkpointer:
        with Gate() if rank == 2 else nullcontext():
            checkpointer.save(1)
            if rank == 2:
                dist.barrier()
                return
        once(lambda: has(lines, "committing", "waiting for rank 2."), dist.barrier)


def test_the_rank_that_is_still_writing_is_named(tmp_path):
    run_ranks(3, wait_for_rank_2, tmp_path)
