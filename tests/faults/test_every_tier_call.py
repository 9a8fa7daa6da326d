"""Fails the Nth call to the tier's disk or to a peer, for every N."""

import itertools
import shutil
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest

from asyncckpt.distributed.link import Link, LinkError
from asyncckpt.errors import OutageError
from asyncckpt.storage.local import LocalBackend
from asyncckpt.tier import state
from tests.faults.injection import CAUSE, MODES, Injection, failing
from tests.faults.job import (
    LONG,
    copy_run,
    from_all,
    on_rank_0,
    outcome_of,
    whole_steps,
)
from tests.support.ranks import run_ranks
from tests.support.staging import window_if
from tests.tier.nodes import Cluster, local_step

SILENCE_SECONDS = 2.0


class TierBackend(LocalBackend):
    """Tells the tier's disk from the run's."""


@contextmanager
def failing_link(nth, mode):
    """Counts a rank's connects, sends and receives, as a client and as a server."""
    injection = Injection()

    def wrap(name):
        real = getattr(Link, name)

        def call(*args, **kwargs):
            if name == "__init__":  # The other end may never come.
                args = *args[:4], SILENCE_SECONDS, *args[5:]
            number = len(injection.calls)
            injection.calls.append(name)
            fails = number == nth or (mode == "for good" and injection.failed)
            if not fails or (mode == "late" and name != "__init__"):
                real(*args, **kwargs)
            if fails:
                injection.failed.append(name)
                raise LinkError(CAUSE)

        return call

    with mock.patch.multiple(
        Link, **{n: wrap(n) for n in ("__init__", "send", "receive")}
    ):
        yield injection


def start(cluster):
    checkpointer = cluster.start()
    checkpointer._run.local.tier.folder.storage._backend.__class__ = TierBackend
    return checkpointer


def durable_save(cluster, fault):
    """It commits, unless a file's only copy is lost on the way. Then the next does."""
    with start(cluster) as checkpointer:
        cluster.load(checkpointer)
        with fault as injection:
            saved = outcome_of(cluster.job.save, checkpointer, 3)
        if isinstance(saved, OutageError):
            assert max(from_all(injection.failed.count("read_into"))) > 1
            cluster.job.save(checkpointer, 3)
        else:
            assert saved.step == 3, saved
    assert on_rank_0(whole_steps, cluster.run) == [1, 3]
    assert cluster.resume().step == 3
    return injection, type(saved).__name__


def local_save(cluster, fault):
    """Nothing is raised, a checkpoint survives a node, and the next save works."""
    with start(cluster) as checkpointer:
        cluster.load(checkpointer)
        with fault as injection:
            cluster.steps(checkpointer, 3)
            checkpointer.wait()
        copies = checkpointer.metrics.get("checkpoint/local_replicas")
        reported = local_step(checkpointer)
        frozen = dict(checkpointer._run._process.runs)
        cluster.wipe(*cluster.nodes[1:2])
        found = cluster.resume()
        assert found.step in (2, 3)
        assert found.step == reported or not copies
        checkpointer._run._process.runs.update(frozen)
        cluster.steps(checkpointer, 4)
    assert cluster.resume().step == 4
    return injection, f"step {found.step}"


def load(cluster, fault):
    """It never fails and never mixes steps, and a later load still finds the newest."""
    cluster.wipe(*cluster.nodes[1:2])
    with start(cluster) as checkpointer, fault as injection:
        found = outcome_of(cluster.load, checkpointer)
    if isinstance(found, Exception):  # only the second pass of a window can
        assert cluster.job.has_window
        assert "has been overwritten" in str(found)
    assert cluster.resume().step == 2
    return injection, f"step {getattr(found, 'step', None)}"


def sweep(root, case, target, modes, has_window, stride):
    seen = Counter()
    with ExitStack() as stack:
        window = stack.enter_context(window_if(has_window))
        stack.enter_context(mock.patch.object(state, "_REST_FACTOR", 0))
        cluster = Cluster(root / "job", width=40 if window else 24, **window)
        cluster.train(1, 2)
        copy_run(cluster.root, root / "start")
        for mode, victim in itertools.product(modes, cluster.nodes):
            for nth in itertools.count(victim % stride, stride):
                on_rank_0(shutil.rmtree, cluster.root)
                copy_run(root / "start", cluster.root)
                own = nth if cluster.rank == victim else None
                fault = (
                    failing(own, mode, TierBackend)
                    if target == "disk"
                    else failing_link(own, mode)
                )
                try:
                    injection, result = case(cluster, fault)
                except BaseException as error:
                    error.add_note(f"Call {nth} of rank {victim} failed: {mode}.")
                    raise
                if not (failed := from_all(injection.failed)[victim]):
                    break
                seen.update([failed[0], result])
    return seen


# The ranks, what fails, and the share of calls that the short form takes.
SWEEPS = [(0, "disk", 3), (2, "disk", 19), (2, "link", 17)]


@pytest.mark.timeout(7200)
@pytest.mark.parametrize("has_window", [False, True] if LONG else [False])
@pytest.mark.parametrize(("ranks", "target", "stride"), SWEEPS)
@pytest.mark.parametrize("case", [durable_save, local_save, load])
def test_no_failure_in_the_tier_ends_training_or_harms_the_run(
    tmp_path, case, ranks, target, stride, has_window
):
    modes = (
        MODES if LONG else ["for good" if (ranks, target) == (2, "disk") else "once"]
    )
    modes = [mode for mode in modes if (mode, target) != ("passing", "link")]
    arguments = tmp_path, case, target, modes, has_window, 1 if LONG else stride
    seen = run_ranks(ranks, sweep, *arguments, timeout=7000)[0]
    print(dict(seen))
    calls = {"list", "read", "write"} if target == "disk" else {"send", "receive"}
    assert calls <= seen.keys() if LONG else calls & seen.keys()
