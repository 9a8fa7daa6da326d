"""Where a job resumes, after each thing that can happen to its nodes and to its run."""

import shutil
import time
from contextlib import nullcontext
from datetime import timedelta
from unittest import mock

import pytest
import torch

from asyncckpt import CheckpointNotFoundError, StorageError
from asyncckpt.save import replicas
from asyncckpt.storage import Storage
from tests.faults.job import from_all, on_rank_0, outcome_of, whole_steps
from tests.faults.test_every_tier_call import failing_link
from tests.runtime.helpers import logged
from tests.runtime.loop import has
from tests.tier.nodes import (
    HARMS,
    Cluster,
    Scenes,
    flip,
    is_tier,
    local_step,
    run_held,
    scenes_on,
    served,
)

scene = Scenes()


@scene
def processes_died(cluster):
    cluster.train(1, 2, 3)
    assert on_rank_0(whole_steps, cluster.run) == [1]
    read_into = Storage.read_into

    def only_from_the_tier(storage, *args):
        assert is_tier(storage)
        read_into(storage, *args)

    with mock.patch.object(Storage, "read_into", only_from_the_tier), logged() as lines:
        found = cluster.resume()
    assert (found.step, served(found), found.notes) == (3, {"node"}, ())
    assert found.metrics["checkpoint/local_steps_ahead"] == 2
    assert cluster.rank or has(lines, "Loaded step 3", "local tier", "2 steps ahead")
    assert [cluster.held(node) for node in cluster.nodes] == [[3]] * 3
    cluster.train(4)
    assert on_rank_0(whole_steps, cluster.run) == [1]  # It had resumed the newest.


@scene
def any_one_node_was_replaced(cluster):
    cluster.train(1)
    for node in cluster.nodes:
        cluster.train(2 + node)
        cluster.wipe(node)
        found = cluster.resume()
        assert (found.step, served(found)) == (2 + node, {"node", "peer"})
        assert found.notes == ()
    with pytest.raises(CheckpointNotFoundError):  # This node has a part at most.
        found.verify()


@scene
def a_connection_that_breaks_once_is_made_again(cluster):
    cluster.train(1, 2)
    cluster.wipe(0)
    with failing_link(None if cluster.rank else 2, "once") as injection:
        assert cluster.resume().step == 2
    assert cluster.rank or injection.failed == ["receive"]


@scene
def two_replicas_cover_two_nodes(cluster):
    cluster.train(1, 2, replicas=2)
    cluster.wipe(0, 2)
    assert cluster.resume(replicas=2).step == 2


@scene
def ranks_moved_and_share_nodes(cluster):
    cluster.nodes = [0, 0, 1]
    cluster.train(1, 2)
    cluster.wipe(0)
    cluster.nodes = [2, 1, 2]
    assert cluster.resume().step == 2
    cluster.train(3)
    cluster.wipe(1)
    cluster.nodes = [2, 2, 2]
    found = cluster.resume()
    assert (found.step, served(found)) == (3, {"node"})


@scene
def a_damaged_file_comes_from_its_replica(cluster):
    cluster.train(1)
    files = "rank-00001-000.*", "rank-00001.json", "manifest.json", "hooks/*1/*/*"
    for step, (pattern, harm) in enumerate(
        zip(files, 2 * [*HARMS.values()], strict=False), 2
    ):
        cluster.train(step)
        cluster.each(1, f"*/{pattern}", harm)
        found = cluster.resume()
        assert (found.step, found.notes) == (step, ())
        assert "run" not in served(found)


@scene
def or_else_from_the_run(cluster):
    cluster.train(1, 2, durable=[2])
    for node in 1, 2:
        cluster.each(node, "*/rank-00001[-.]*", flip)
    found = cluster.resume()
    assert (found.step, served(found), found.notes) == (2, {"node", "run"}, ())
    assert found.path.startswith(str(cluster.run))
    found.verify()


@scene
def or_else_an_older_one_is_taken(cluster):
    cluster.train(1, 2)
    for node in 1, 2:
        cluster.each(node, "*/rank-00001-000.*", flip)
    found = cluster.resume()
    assert (found.step, served(found)) == (1, {"run"})
    assert has(found.notes, "Step 2", "does not match its hash")
    cluster.train(2, 3)  # The damaged one does not come back.
    assert [cluster.held(node) for node in cluster.nodes] == [[3]] * 3


@scene
def more_nodes_were_lost_than_replicas_cover(cluster):
    cluster.train(1, 2)
    cluster.wipe(0, 1)
    found = cluster.resume()
    assert (found.step, served(found)) == (1, {"run"})
    assert has(found.notes, "Step 2", "more nodes were lost", "rank 0")


@scene
def the_one_before_stays_until_the_replicas_are_made(cluster):
    cluster.train(1, 2)
    with mock.patch.object(replicas, "fetch", side_effect=StorageError("no way")):
        cluster.train(3, 4, 5)
    assert cluster.held(1)[0] == 2
    assert cluster.resume().step == 5
    cluster.wipe(0)
    found = cluster.resume()
    assert found.step == 2
    assert has(found.notes, "Step 5", "before its replicas were made")


@scene
def the_run_was_deleted(cluster):
    cluster.train(1, 2)
    on_rank_0(cluster.run.rename, cluster.root / "away")
    with logged() as lines:
        assert cluster.resume() is None
    assert cluster.rank or has(lines, "Step 2", "The run was deleted")
    on_rank_0((cluster.root / "away").rename, cluster.run)  # Its disk was mounted late.
    assert cluster.resume().step == 2
    on_rank_0(shutil.rmtree, cluster.run)
    cluster.train(1)
    assert [cluster.held(node) for node in cluster.nodes] == [[1]] * 3


@scene
def the_run_was_deleted_and_has_come_as_far_again(cluster):
    cluster.train(1, 2)
    on_rank_0(shutil.rmtree, cluster.run)
    cluster.job.run(cluster.run, [1])
    assert cluster.resume().step == 1
    assert [cluster.held(node) for node in cluster.nodes] == [[]] * 3


@scene
def its_newest_was_deleted(cluster):
    """Step 3 is saved while step 2 drains, so it names both saves to the run."""
    cluster.train(1)
    with cluster.start() as checkpointer:
        cluster.load(checkpointer)
        with run_held():
            cluster.steps(checkpointer, 2, 3, 4, durable=[2])
    cluster.delete_from_run(2)
    assert cluster.resume().step == 1


@scene
def it_was_rolled_back(cluster):
    cluster.train(1, 5, 6, durable=[5])
    with cluster.start() as checkpointer:
        assert cluster.load(checkpointer, 1).step == 1
        cluster.steps(checkpointer, 2, 3)
    assert on_rank_0(whole_steps, cluster.run) == [1, 5, 2]
    assert cluster.resume().step == 3


@scene
def it_was_carried_on_elsewhere(cluster):
    cluster.train(1, 9)
    cluster.nodes = [3, 4, 5]
    cluster.train(2, durable=[2])
    cluster.nodes = [0, 1, 2]
    found = cluster.resume()
    assert (found.step, served(found)) == (2, {"run"})


@scene
def the_later_of_two_jobs_counts_whatever_their_steps(cluster):
    cluster.nodes = [0, 0, 0]
    cluster.train(1, 7, 8, 9)
    cluster.nodes = [1, 1, 1]
    cluster.train(2)
    cluster.nodes = [0, 1, 1]
    assert cluster.resume().step == 2


@scene
def a_save_without_the_tier_is_not_undone(cluster):
    with cluster.start() as checkpointer:
        cluster.steps(checkpointer, 1, 2)
        cluster.job.save(cluster.job.checkpointer(cluster.run), 3)
        cluster.steps(checkpointer, 4, 5)
    assert cluster.resume().step == 5


@scene
def a_drain_that_never_arrived_is_made_up_for(cluster):
    cluster.train(1)
    commit = Storage.commit

    def only_in_the_tier(storage, *args):
        if not is_tier(storage):
            raise StorageError("killed")
        commit(storage, *args)

    with mock.patch.object(Storage, "commit", only_in_the_tier):
        assert isinstance(outcome_of(cluster.train, 2, 3, durable=[2]), StorageError)
    with logged() as lines:
        found = cluster.resume()
    assert found.step == 3
    assert has(found.notes, "step 2 never reached the run")
    assert cluster.rank or has(
        lines, "step 3 is only in the local tier", "never reached"
    )
    cluster.train(4, 5)
    assert on_rank_0(whole_steps, cluster.run) == [1, 4]


@scene
def restarts_do_not_put_off_a_timed_save(cluster):
    cluster.train(1, 2)
    options = {"every": timedelta(hours=1), "local_every": 10**6}
    later = mock.patch.object(time, "time", return_value=time.time() + 3600)
    with cluster.start(**options) as checkpointer:
        with later:
            cluster.load(checkpointer)
        assert any(
            any(from_all(bool(checkpointer.maybe_save(step))))
            for step in range(3, 9999)
        )


@scene
def the_last_finite_one_stays(cluster):
    with cluster.start() as checkpointer:
        cluster.steps(checkpointer, 1, 2)
        for step in 3, 4:
            cluster.job.model[1].weight.data.fill_(torch.nan)
            checkpointer.maybe_save(step)
    with cluster.start() as checkpointer:
        found = checkpointer.load()
        assert found.step == 4
        assert has(found.notes, "non-finite", "load(2)")
        assert cluster.load(checkpointer, 2).step == 2


@scene
def a_job_that_wakes_late_leaves_its_successor_alone(cluster):
    cluster.train(1)
    first = cluster.start()
    cluster.load(first)
    frozen = dict(first._run._process.runs)
    cluster.train(8, 9)
    first._run._process.runs.update(frozen)
    with first, logged() as lines:
        cluster.steps(first, 2)
        first.wait()
        assert local_step(first) == 1
    assert cluster.rank or has(lines, "a later job")
    assert cluster.resume().step == 9


@scene
def a_node_with_no_usable_folder_loads_from_its_peers(cluster):
    cluster.train(1, 2)
    broken = mock.patch.object(Storage, "write", side_effect=StorageError("no disk"))
    with broken if cluster.rank == 1 else nullcontext():
        assert cluster.resume().step == 2


def play(name, root):
    scene[name](Cluster(root / name))
    return name


played, test_the_job_resumes_where_it_should = scenes_on(3, scene, play)
