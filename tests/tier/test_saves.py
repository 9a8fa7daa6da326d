"""Local saves go on beside a slow run, and no fault of the tier harms a save to it."""

import errno
import logging
import os
import signal
import threading
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from unittest import mock

import pytest

from asyncckpt import StorageError, UnsupportedStateError
from asyncckpt.distributed.link import Link
from asyncckpt.distributed.peers import job_store
from asyncckpt.staging.buffers import pool
from asyncckpt.storage import Storage
from asyncckpt.storage.local import LocalBackend
from asyncckpt.tier.folder import NodeFolder
from asyncckpt.tier.server import FileServer
from tests.faults.job import from_all, on_rank_0, outcome_of, whole_steps
from tests.faults.test_interrupts import our_threads
from tests.runtime.helpers import logged
from tests.runtime.loop import has, quick_to_notice
from tests.support.programs import until
from tests.support.staging import tiny_window
from tests.tier.nodes import (
    Cluster,
    Scenes,
    flip,
    is_tier,
    local_step,
    run_held,
    scenes_on,
)

scene = Scenes()


@contextmanager
def tier_fills_up(cluster, after):
    """Rank 1's folder takes so many more shards."""
    write, left = Storage.write, iter(range(after))

    def limited(storage, name, data):
        if is_tier(storage) and callable(name) and next(left, None) is None:
            raise StorageError("No space left on device")
        return write(storage, name, data)

    with (
        mock.patch.object(Storage, "write", limited) if cluster.rank else nullcontext()
    ):
        yield


def tier_unreadable():
    return mock.patch.object(Storage, "read_into", side_effect=StorageError("gone"))


@scene
def a_slow_run_holds_neither_the_buffer_nor_local_saves(root):
    cluster = Cluster(root)
    with cluster.start() as checkpointer:
        with run_held():
            cluster.job.become(1)
            pending = checkpointer.maybe_save(1)
            until(lambda: local_step(checkpointer) == 1)
            assert pool.idle_bytes
            for step in 2, 3, 4:
                cluster.job.become(step)
                assert checkpointer.maybe_save(step) is None
            until(lambda: local_step(checkpointer) == 4)
            assert not pending.done()
            assert cluster.held(0) == [1, 4]
        assert pending.result().step == 1
        assert checkpointer.metrics["checkpoint/local_steps_ahead"] == 3
        assert checkpointer.metrics["checkpoint/local_replicas"] == 1
    assert local_step(checkpointer) == 4
    assert cluster.job.load(cluster.run).step == 1
    assert cluster.resume().step == 4


@scene
def nor_does_it_hold_a_window(root):
    with tiny_window() as window:
        cluster = Cluster(root, width=40, **window)
        with cluster.start(overlap=True) as checkpointer, run_held():
            for step in 1, 2:
                cluster.steps(checkpointer, step)
                until(lambda step=step: local_step(checkpointer) == step)
        cluster.wipe(1)
        assert cluster.resume().step == 2
        assert cluster.job.load(cluster.run).step == 1


@scene
def local_saves_go_on_through_an_outage(root):
    cluster, pwritev = Cluster(root), os.pwritev

    def run_is_gone(fd, *args):
        if os.readlink(f"/proc/self/fd/{fd}").startswith(str(cluster.run)):
            raise OSError(errno.EIO, "gone")
        return pwritev(fd, *args)

    cluster.train(1)
    with cluster.start(max_outage=3600) as checkpointer, quick_to_notice():
        cluster.load(checkpointer)
        with mock.patch.object(os, "pwritev", run_is_gone), logged() as lines:
            cluster.steps(checkpointer, 2, durable=[2])
            until(lambda: has(lines, "has been down"))
            cluster.steps(checkpointer, 3, 4)
            until(lambda: local_step(checkpointer) == 4)
            from_all(None)
    assert on_rank_0(whole_steps, cluster.run) == [1, 2]
    assert cluster.resume().step == 4


@scene
def by_default_it_saves_by_a_share_of_time(root):
    cluster, step = Cluster(root), 0
    with cluster.start(local_every="50%", every=timedelta(hours=1)) as checkpointer:
        while not all(
            from_all(checkpointer.metrics.get("checkpoint/local_steps_ahead"))
        ):
            cluster.steps(checkpointer, step := step + 1 + (step == 998))
        assert 0 < checkpointer.metrics["checkpoint/time_lost_share"] <= 1
    (durable,) = on_rank_0(whole_steps, cluster.run)
    assert cluster.resume().step > durable


@scene
def a_preemption_ends_in_the_run(root):
    cluster, step = Cluster(root), 3
    with cluster.start(preemption_signals=["SIGUSR1"]) as checkpointer:
        cluster.steps(checkpointer, 1, 2, 3)
        checkpointer.wait()
        if cluster.rank:
            signal.raise_signal(signal.SIGUSR1)
        with tier_unreadable():  # It is uploaded from its buffer.
            while not checkpointer.preempted:
                cluster.steps(checkpointer, step := step + 1)
            checkpointer.wait()
    assert on_rank_0(whole_steps, cluster.run) == [1, step]
    cluster.wipe(0)
    assert cluster.resume().step == step


@scene
def a_full_tier_only_warns(root):
    cluster = Cluster(root)
    full = mock.patch.object(NodeFolder, "free_and_used", return_value=(1000, 0))
    with cluster.start() as checkpointer, logged(logging.WARNING) as lines:
        with full if cluster.rank else nullcontext():
            cluster.load(checkpointer)
            assert cluster.rank or has(
                lines, "needs", "node of rank 1", "room for 1000 B"
            )
            cluster.steps(checkpointer, 1, 2, 3, 4, durable=[3])
            checkpointer.wait()
        assert len(lines) == (0 if cluster.rank else 2)
        assert cluster.rank or has(
            lines, "Step 1 is not in the local tier", "1000 B free"
        )
        assert cluster.held(0) == []
        cluster.steps(checkpointer, 5)
    assert on_rank_0(whole_steps, cluster.run) == [1, 3]
    assert cluster.resume().step == 5


@scene
def a_save_that_could_not_land_holds_up_no_step(root):
    cluster = Cluster(root)
    with cluster.start() as checkpointer, tier_fills_up(cluster, after=1):
        with run_held():
            cluster.steps(checkpointer, 1, 2, 3)
            from_all(None)
        checkpointer.wait()
        assert local_step(checkpointer) is None
    assert cluster.resume().step == 1


@scene
def a_disk_that_dies_in_mid_save_costs_the_run_nothing(root):
    cluster = Cluster(root)
    with tier_fills_up(cluster, after=1), tier_unreadable():
        cluster.train(1)
    assert cluster.job.load(cluster.run).step == 1


@scene
def a_disk_that_hangs_in_the_drain_is_passed_over(root):
    cluster, read_into, go_on = Cluster(root), LocalBackend.read_into, threading.Event()

    def hanging(backend, *args):
        assert go_on.wait(120)
        return read_into(backend, *args)

    with cluster.start() as checkpointer, run_held() as run_goes_on:
        cluster.steps(checkpointer, 1)
        until(lambda: local_step(checkpointer))
        if cluster.rank:
            checkpointer._run.local.tier.folder.storage.timeout = 2
        with mock.patch.object(
            LocalBackend, "read_into", hanging if cluster.rank else read_into
        ):
            run_goes_on.set()
            checkpointer.wait()
        go_on.set()
    assert cluster.job.load(cluster.run).step == 1


@scene
def a_window_goes_on_into_the_run_where_the_tier_stops(root):
    with tiny_window() as window:
        cluster = Cluster(root, width=40, **window)
        for step in range(1, 5):
            with tier_fills_up(cluster, after=2 * step - 2):
                cluster.train(step, durable=[step])
            assert cluster.job.load(cluster.run).step == step


@scene
def a_file_that_is_damaged_before_its_upload_comes_from_its_replica(root):
    cluster = Cluster(root)
    with cluster.start() as checkpointer, run_held():
        cluster.steps(checkpointer, 1)
        until(lambda: local_step(checkpointer))
        cluster.each(0, "*/rank-00000-000.*", flip)
        cluster.each(1, "*/rank-00001-001.*", os.unlink)
    assert cluster.job.load(cluster.run).step == 1


@scene
def with_no_replica_that_save_is_lost_and_made_again(root):
    cluster = Cluster(root)
    cluster.train(1)
    with cluster.start(replicas=0) as checkpointer:
        cluster.load(checkpointer)
        with run_held():
            cluster.job.become(2)
            pending = checkpointer.save(2)
            until(lambda: local_step(checkpointer) == 2)
            cluster.each(1, "*/rank-00001-000.*", flip)
        until(pending.done)
        from_all(None)
        cluster.steps(checkpointer, 3, 4)
    with pytest.raises(StorageError, match="lost a file of step 2"):
        pending.result()
    assert on_rank_0(whole_steps, cluster.run) == [1, 4]


@scene
def a_folder_that_is_wiped_under_the_job_is_made_again(root):
    cluster = Cluster(root)
    with cluster.start() as checkpointer:
        cluster.steps(checkpointer, 1, 2)
        checkpointer.wait()
        cluster.wipe(0, 1)
        cluster.steps(checkpointer, 3)
    assert {p.stat().st_mode & 0o777 for p in root.glob("node-*/run-*")} == {0o700}
    assert cluster.resume().step == 3


@scene
def a_silent_peer_is_waited_for_once(root):
    cluster = Cluster(root)
    deaf = mock.patch.object(FileServer, "_listen")
    counted = mock.patch.object(
        Link, "__init__", autospec=True, side_effect=Link.__init__
    )
    with cluster.start() as checkpointer, logged() as lines:
        checkpointer._run.local.tier.folder.storage.timeout = 1.2
        with deaf if cluster.rank else nullcontext(), counted as links:
            cluster.steps(checkpointer, 1)
            checkpointer.wait()
            before = links.call_count
            cluster.steps(checkpointer, 2, 3)
            checkpointer.wait()
        opened = links.call_args_list[before:]
        assert cluster.rank or all("link/1 " in call.args[3] for call in opened)
        assert checkpointer.metrics["checkpoint/local_replicas"] == 0
    assert cluster.rank or has(lines, "lacks a copy", "GLOO_SOCKET_IFNAME")
    assert on_rank_0(whole_steps, cluster.run) == [1]
    assert cluster.resume().step == 3


@scene
def state_that_cannot_be_saved_is_still_an_error(root):
    cluster = Cluster(root)
    with cluster.start() as checkpointer:
        cluster.steps(checkpointer, 1)
        if cluster.rank:
            cluster.job.notes.state = {"bad": object()}
        first = outcome_of(checkpointer.maybe_save, 2)
        error = first or outcome_of(checkpointer.wait)
        assert isinstance(error, UnsupportedStateError)
        cluster.steps(checkpointer, 3)
    assert cluster.resume().step == 3


@scene
def a_first_save_that_fails_is_raised_and_made_again(root):
    cluster = Cluster(root)
    with cluster.start() as checkpointer:
        with mock.patch.object(
            Storage, "check_can_commit", side_effect=StorageError("no")
        ):
            until(checkpointer.maybe_save(1).done)
            from_all(None)
        cluster.steps(checkpointer, 2)
        assert isinstance(outcome_of(cluster.steps, checkpointer, 3), StorageError)
    assert on_rank_0(whole_steps, cluster.run) == [3]


@scene
def nothing_is_left_behind(root):
    cluster = Cluster(root)
    cluster.train(1)
    before = on_rank_0(job_store().num_keys), len(os.listdir("/proc/self/fd"))
    cluster.wipe(0)
    cluster.train(2, 3, 4, durable=[3])
    until(lambda: not our_threads(), our_threads)
    assert on_rank_0(job_store().num_keys) <= before[0]
    assert len(os.listdir("/proc/self/fd")) <= before[1]
    names = {path.name.partition("-")[0] for path in root.glob("node-*/run-*/*")}
    assert names == {"step", "run.txt", "durable.txt"}


def play(name, root):
    scene[name](root / name)
    return name


played, test_saves_go_on = scenes_on(2, scene, play)
