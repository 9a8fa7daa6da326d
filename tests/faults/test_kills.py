"""kill -9 at any moment loses no commit, and never leads to a wrong load.

With ASYNCCKPT_LONG=1 there are 200 kills. `pytest -s` shows where they landed.
"""

import json
import os
import random
import signal
import time
from collections import Counter

import pytest
from torch.distributed import TCPStore

from asyncckpt import list_checkpoints
from tests.faults import doomed
from tests.faults.job import LONG
from tests.support.programs import supervised, torchrun, until

KILLS = 24 if LONG else 4
SEEDS = range(2 if LONG else 1)
RESTARTS = 2 if LONG else 1

pytest_plugins = ["tests.support.programs"]
pytestmark = pytest.mark.timeout(1800 if LONG else 300)


# The short form has a window on disk only.
PLACES = [("disk", True), ("minio", False)]
PLACES += [("disk", False), ("minio", True)] if LONG else []


@pytest.fixture(params=PLACES, ids=lambda p: p[0] + "-window" * p[1])
def place(request, tmp_path):
    """The strategy, the run's path and storage options, and if it has a window."""
    store, has_window = request.param
    if store == "disk":
        return "fsdp2", str(tmp_path / "run"), None, has_window
    minio = request.getfixturevalue("minio")
    return "ddp", minio.fresh_url(), minio.options, has_window


def run_to_end(processes):
    for process in processes:
        assert process.wait() == 0, process.output


def landing(events):
    """The phase that rank 0 was in at the kill, from one job's events."""
    inside = set()
    for rank, event, *details in events:
        if event == "kill" and 0 not in details[0]:
            break
        if rank == 0 and event in ("enter", "leave"):
            inside ^= {details[0]}
    return next((phase for phase in doomed.PHASES if phase in inside), "between")


def judge(trace, place, launch, kills):
    """Hold every load and step in the trace against a run with no checkpointer."""
    events = doomed.read_trace(trace)
    steps = max(event[2] for event in events if event[1] == "step")
    oracle = trace.with_name("uninterrupted")
    run_to_end(launch(2, doomed.uninterrupted, oracle, place[0], steps))
    truth = {(rank, step): rest for rank, _, step, *rest in doomed.read_trace(oracle)}
    safe, jobs = 0, []
    for rank, event, *details in events:
        if (rank, event) == (0, "start"):
            jobs.append([])
        if jobs:
            jobs[-1].append([rank, event, *details])
        if event == "committed":
            safe = max(safe, details[0])
        elif event == "step":
            assert details[1:] == truth[rank, details[0]], f"step {details[0]} differs"
        elif event == "loaded":
            step, digest = details
            assert step >= safe, f"step {safe} was committed, and is lost"
            assert not step or digest == truth[rank, step][1], "a wrong load"
            safe = step
    killed = [job for job in jobs if any(event[1] == "kill" for event in job)]
    assert len(killed) == kills
    _, path, options, _ = place
    assert [c.step for c in list_checkpoints(path, storage_options=options)] == [steps]
    if options is None:
        assert len(os.listdir(path)) == 1, "the dead jobs' folders were not swept"
    landed = Counter(map(landing, killed))
    print(f"\n{kills} kills landed in {dict(landed)}")
    return landed


@pytest.mark.parametrize("seed", SEEDS)
def test_a_killed_job_resumes_exactly_from_its_last_commit(
    seed, place, launch, tmp_path
):
    trace, (_, path, options, _) = tmp_path / "trace", place
    run_to_end(launch(2, doomed.train, trace, *place, None))
    for number in range(KILLS):
        doom = doomed.fate(seed, number)
        processes = launch(2, doomed.train, trace, *place, doom)
        until(
            lambda ranks=processes: any(rank.code is not None for rank in ranks),
            lambda ranks=processes: ranks[0].output,
        )
        # A launcher takes a moment to notice, in which the other rank goes on.
        time.sleep(random.Random(number).uniform(0, 0.2))
        victim = processes[doom["victims"][0]]
        assert victim.wait() == -signal.SIGKILL, victim.output
        for process in processes:
            process.signal(signal.SIGKILL)
            process.wait()
        found = list_checkpoints(path, storage_options=options)
        assert found, f"nothing is left after {doom}"
        for checkpoint in found:
            checkpoint.verify()
    run_to_end(launch(2, doomed.train, trace, *place, None))
    landed = judge(trace, place, launch, KILLS)
    assert landed["write"] + landed["commit"] + landed["prune"] >= KILLS // 3
    assert landed["prune"] or not LONG


@pytest.mark.skipif(
    not hasattr(TCPStore, "list_keys"),
    reason="torch 2.9 cannot be made to forget a dead job's gloo addresses",
)
@pytest.mark.parametrize(
    "place", PLACES if LONG else PLACES[:1], indirect=True, ids=str
)
def test_torchrun_restarts_a_killed_job_from_its_last_commit(place, launch, tmp_path):
    trace, log = tmp_path / "trace", tmp_path / "log"
    run_to_end(launch(2, doomed.train, trace, *place, None))
    dooms = [doomed.fate("torchrun", number + 1) for number in range(RESTARTS)]
    orders = json.dumps([str(trace), *place, dooms])
    command = torchrun(f"--max-restarts={RESTARTS}", "-m", doomed.__name__, orders)
    with supervised(command, log) as launcher:
        assert launcher.wait() == 0, log.read_text()
    judge(trace, place, launch, RESTARTS)
